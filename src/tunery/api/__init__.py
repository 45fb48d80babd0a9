"""The public functions and classes, which wire the other parts together."""
