"""Forecasts of how trials will end, which the default scheduler and searcher both use."""
