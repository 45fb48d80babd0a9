"""A job service that runs detached processes on this machine. Read `service.py` first."""
