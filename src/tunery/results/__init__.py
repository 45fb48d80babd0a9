"""The results of a sweep, live or ended: `Sweep`, `Trial` and the sources of their data.

Read sweep.py first. The Python API, the command line and the dashboard all read sweeps through
here.
"""
