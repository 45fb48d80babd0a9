"""Conclusions drawn from a sweep's trials, for the results API, the command and the dashboard.

Nothing here changes a sweep. Read `outcomes.py` first, which finds the best trials.
"""
