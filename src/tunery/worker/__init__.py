"""Code that runs in a trial's process, and the template that those are forked from."""
