"""Ray's Jobs API as a job service, for launches. Read `service.py` first."""
