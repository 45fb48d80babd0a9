"""Kubernetes as a job service. Read `service.py` first."""
