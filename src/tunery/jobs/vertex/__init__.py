"""Vertex AI as a job service, and Cloud Build as its image builder. Read `service.py` first."""
