"""The life cycle of trials, as a pure machine: events in, facts out."""
