"""Callbacks, estimators and helpers that connect Tunery to other libraries, one in each module."""
