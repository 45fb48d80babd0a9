"""The public ways to run a sweep: `run`, `start`, `load`, `simulate`, `Oracle` and `Client`.

Read entry.py first. The work behind these names is done in `tunery.runtime`.
"""
