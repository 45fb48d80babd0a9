"""Helpers for training frameworks. Each module imports its framework, so none is loaded here."""
