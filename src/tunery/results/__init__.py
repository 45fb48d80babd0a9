"""Reading a sweep, live or ended: `Sweep`, `Trial` and the sources of their data."""
