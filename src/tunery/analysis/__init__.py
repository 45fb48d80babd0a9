"""Conclusions drawn from a sweep's trials."""
