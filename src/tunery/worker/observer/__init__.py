"""Records which files a trial loads, so that an edit to them counts as a change of code.

This folder goes on the `PYTHONPATH` of a trial's programs. Read `_tunery_observer.py` first.
"""
