"""The resources that a sweep finds inside a Slurm job or a container."""

import pytest

import tunery as tn
from tunery.executors.local import machine


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step/task",
            {"job/memory.max": "5000", "job/step/memory.max": "max", "job/cpu.max": "100 100"},
        ),
        (
            "3:cpu,cpuacct:/job/step\n2:memory:/job/step\n0::/",
            {
                "memory/job/memory.limit_in_bytes": "5000",
                "cpu/job/cpu.cfs_quota_us": "100",
                "cpu/job/cpu.cfs_period_us": "100",
            },
        ),
        ("0::/not/mounted/here", {"memory.max": "5000", "cpu.max": "100 100"}),
    ],
    ids=["version 2", "version 1", "container"],
)
def test_the_limits_of_every_enclosing_cgroup_count(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    found = machine.capacity()
    assert (found.cpus, found.memory) == (1, 5000)


def test_a_trial_in_a_slurm_job_gets_an_amd_gpu_and_no_slurm_ranks(project, monkeypatch):
    def train(config):
        import os

        assert (os.environ["CUDA_VISIBLE_DEVICES"], os.getenv("SLURM_NTASKS")) == ("0,1", None)
        return 1.0

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    sweep = tn.run(train, {"x": [1]}, minimize="loss", resources={"gpus": 2}, quiet=True)
    assert [trial.status for trial in sweep.trials] == ["completed"]
