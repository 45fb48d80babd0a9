"""Assembling a sweep from its parts, starting it, and waiting for it or steering it.

To follow `tn.run`, read start.py, plan.py, live_sweep.py and startup.py, in that order. `tn.Oracle`
is in ask_tell.py and oracle_sweep.py. The files named job_* and shared_* are for sweeps that the
jobs of a launch share.
"""
