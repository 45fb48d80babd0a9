"""The services that run jobs: Slurm, Kubernetes, Vertex AI, Azure ML, Ray and this machine.

Executors use them to start a sweep's workers, and `tunery.cloud` uses them to launch scripts. Read
`service.py` first. It defines the interface that each subpackage implements.
"""
