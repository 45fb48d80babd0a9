"""Numerical routines for the searchers, schedulers and analyses. They know nothing of sweeps.

The modules can be read in any order, and `ranking.py` is the most used. `ranking`, `front`, `sobol`
and `goodput` load without numpy, which keeps the start of a sweep fast.
"""
