"""Puts the parts of a sweep together, starts it, and waits for it or steers it."""
