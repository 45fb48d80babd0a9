"""Algorithms that decide how far each trial runs."""
