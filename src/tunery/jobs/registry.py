"""The job services by name.

`JOB_SERVICES` can be a sweep's executor. `TARGETS` can be the target of a launch.
"""

from tunery.model.registry import Registry

JOB_SERVICES = Registry(
    "executor",
    "jobs",
    {
        "slurm": "slurm.service.Slurm",
        "kubernetes": "kubernetes.service.Kubernetes",
        "vertex": "vertex.service.Vertex",
        "azureml": "azureml.service.AzureML",
    },
)

TARGETS = Registry(
    "target",
    "jobs",
    {**JOB_SERVICES.classes, "ray": "ray_jobs.service.RayJobs", "local": "local.service.Local"},
)
