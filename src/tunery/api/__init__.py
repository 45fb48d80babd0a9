"""The public ways to run a sweep: `run`, `start`, `load`, `simulate`, `Oracle` and `Client`."""
