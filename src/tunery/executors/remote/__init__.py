"""Runs attempts on other machines, through an agent on each."""
