"""Azure Machine Learning as a job service. Read `service.py` first."""
