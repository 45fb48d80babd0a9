"""Elastic trials: how many replicas each one has, and when that changes."""
