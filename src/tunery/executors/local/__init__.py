"""Runs attempts in processes on this machine."""
