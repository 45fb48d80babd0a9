"""The local executor, which runs attempts in worker processes on this machine."""
