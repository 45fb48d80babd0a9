"""Runs attempts of a command, and reads their metrics from what the program writes."""
