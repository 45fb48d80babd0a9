"""Fakes of the Google APIs that Tunery calls. They know nothing of its code."""
