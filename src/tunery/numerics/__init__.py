"""Numerical routines that know nothing of sweeps."""
