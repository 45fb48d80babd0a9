"""Algorithms that choose which configs to try."""
