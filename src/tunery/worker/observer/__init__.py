"""Notes which files a trial loads. This folder goes on the `PYTHONPATH` of a trial's programs."""
