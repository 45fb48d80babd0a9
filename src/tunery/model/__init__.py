"""The data types and pure functions that all other packages share. Nothing here does I/O.

Read `facts.py` first. Then read `interfaces.py` for schedulers and searchers, and `options.py` and
`spec.py` for a sweep's settings.
"""
