"""Prepares a function or a command to run as trials, and detects when its code has changed.

This runs in the controller's process. Read `preparation.py` first. It leads to `functions.py` and
`commands.py`, which both return a `PreparedTarget`.
"""
