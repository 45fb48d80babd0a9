"""Forecasts of how trials will end, which the default scheduler and searcher both use.

Read `sample.py` first, which collects learning curves. `rungs.py` chooses the steps at which they
are compared, `trust.py` measures how well early values predict final ones, and `forecast.py` puts
these together.
"""
