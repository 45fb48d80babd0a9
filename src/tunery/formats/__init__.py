"""Readers of sweep files."""
