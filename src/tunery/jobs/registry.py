"""The job services by name."""

from tunery.model.registry import Catalogue

JOB_SERVICES = Catalogue(
    "executor",
    "jobs",
    {
        "slurm": "slurm.service.Slurm",
        "kubernetes": "kubernetes.service.Kubernetes",
        "vertex": "vertex.service.Vertex",
        "azureml": "azureml.service.AzureML",
    },
)

TARGETS = Catalogue(
    "target",
    "jobs",
    {**JOB_SERVICES.places, "ray": "ray_jobs.service.RayJobs", "local": "local.service.Local"},
)
