"""`run` and `run_cloudtuner`: their arguments, and the jobs that they make."""

import inspect
import json
import re

import pytest

import tunery as tn
import tunery.cloud as tfc
from tunery.cloud import COMMON_MACHINE_CONFIGS as MACHINES
from tunery.cloud import AcceleratorType, DockerConfig, MachineConfig
from tunery.jobs.service import Machine
from tunery.model.errors import InputError
from tunery.model.launched_job import launched_job_in
from tunery.model.resources import Request


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def test_names_order_and_defaults_are_tensorflow_clouds():
    assert defaults(tfc.run) == [
        ("entry_point", None),
        ("requirements_txt", None),
        ("docker_config", "auto"),
        ("distribution_strategy", "auto"),
        ("chief_config", "auto"),
        ("worker_config", "auto"),
        ("worker_count", 0),
        ("entry_point_args", None),
        ("stream_logs", False),
        ("job_labels", None),
        ("service_account", None),
    ]
    assert defaults(tfc.run_cloudtuner) == [("num_jobs", 1)]
    docker = ["image", "parent_image", "cache_from", "image_build_bucket"]
    assert defaults(DockerConfig) == [(name, None) for name in docker]
    assert MachineConfig() == MachineConfig(8, 30, AcceleratorType.NVIDIA_TESLA_P100, 1)
    assert MACHINES["CPU"] == MachineConfig(4, 15, AcceleratorType("CPU"), 0)
    assert MACHINES["V100_4X"] == MachineConfig(16, 60, AcceleratorType.NVIDIA_TESLA_V100, 4)
    assert MACHINES["TPU"] == MachineConfig(None, None, AcceleratorType.TPU_V3, 8)
    gpus = {f"{gpu}_{n}X" for gpu in ("K80", "P100", "P4", "V100", "T4") for n in (1, 4)}
    assert set(MACHINES) == {"CPU", "TPU", "K80_8X", *gpus}
    assert all(getattr(tfc, name) for name in tfc.__all__)


@pytest.mark.parametrize("flag", ["TF_KERAS_RUNNING_REMOTELY", "TUNERY_REMOTE"])
def test_inside_a_job_nothing_is_launched(monkeypatch, flag):
    monkeypatch.setenv(flag, "")
    assert tfc.remote() is False
    monkeypatch.setenv(flag, "1")
    assert tfc.remote() is True
    assert tfc.run("missing.py", of_a_later_release=1) is None
    assert tfc.run_cloudtuner(0) is None


def test_run_gives_one_job(cloud, script, project):
    project.write("needs.txt", "left-pad")
    result = tfc.run(
        script,
        "needs.txt",
        DockerConfig("registry.example.com/mine:1"),
        None,
        entry_point_args=["--name", "a b", 3],
        job_labels={"team": "vision"},
        service_account="trainer",
        target="kubernetes",
        docker_base_image="example.com/base:2",
        docker_image_bucket_name="builds",
    )
    image = "registry.example.com/mine:1"
    assert result == {"job_id": "id1", "docker_image": image, "sweep_url": None}
    [job], [(context, built, cache_from)] = cloud.jobs, cloud.builds
    assert job.argv[3:] == ["--distribution=none", "--", "train.py", "--name", "a b", "3"]
    assert (job.image, built, cache_from, cloud.bucket) == (image, image, image, "builds")
    assert (job.labels, job.service_account) == ({"team": "vision"}, "trainer")
    assert job.resources == Request(cpus=1)
    assert job.is_restartable
    assert launched_job_in(job.env) is None
    assert "FROM example.com/base:2" in context.dockerfile


def test_jobs_share_one_image_and_one_sweep(cloud, launch):
    result = launch(3, chief_config=MACHINES["CPU"], storage="memory://bucket/runs")
    assert cloud.calls == ["check", "check builder", "build", "submit", "submit", "submit"]
    assert result["job_ids"] == ["id1", "id2", "id3"]
    assert {job.image for job in cloud.jobs} == {result["docker_image"]}
    launched = [launched_job_in(job.env) for job in cloud.jobs]
    assert [(j.index, j.count, j.cpus) for j in launched] == [(0, 3, 4), (1, 3, 4), (2, 3, 4)]
    [group] = {job.group for job in cloud.jobs}
    assert result["sweep_url"] == f"memory://bucket/runs/{group}"
    assert all(re.fullmatch(f"{group}-[0-2]", job.name) for job in cloud.jobs)

    assert launch(3)["docker_image"] == result["docker_image"]
    tuners = {job.env["TUNERY_TUNER_ID"] for job in cloud.jobs}
    assert len(tuners) == 6
    assert not any("chief" in tuner for tuner in tuners)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import tunery as tn\ntn.run(f, {}, path='runs/mlp/')", "mlp"),
        ("import tunery.cloud\ntunery.start(f, {}, path=pathlib.Path('a/b'))", "b"),
        ("from tunery import Oracle as O\nO({}, path='asked')", "asked"),
        ("CloudTuner(build, study_id='study_1')", "study_1"),
        ("import tunery as tn\nother.run(path='no')\ntn.run(f, {}, path=f'{now}')", "launch-.*"),
        ("import tunery as tn\ntn.run(f, {}, path='..')", "launch-.*"),
    ],
)
def test_the_sweep_url_has_the_scripts_name_for_it(cloud, launch, project, code, name):
    project.write("train.py", code)
    url = launch(2)["sweep_url"]
    assert re.fullmatch(f"memory://bucket/runs/{name}", url)
    assert url.endswith(launched_job_in(cloud.jobs[1].env).announced)


def test_machines(cloud, launch):
    def asked(**given):
        launch(**given)
        job = cloud.jobs[-1]
        return job.resources, job.machine, job.chief

    t4, cpu = MACHINES["T4_1X"], MACHINES["CPU"]
    three = Request(8, 1, 30 * 2**30, replicas=3), Machine(None, "NVIDIA_TESLA_T4", None, True)
    assert asked(chief_config=t4, worker_config=t4, worker_count=2) == (*three, None)
    first = Request(4, 0, 15 * 2**30), Machine(is_exact=True)
    assert asked(chief_config=cpu, worker_config=t4, worker_count="2") == (*three, first)
    assert asked(chief_config=cpu, worker_config=t4) == (*first, None)
    tpu = MachineConfig(None, None, "TPU_V9", 4, "ct9", "2x2")
    on_tpu = Request(tpus=4), Machine("ct9", "TPU_V9", "2x2", True), None
    with pytest.warns(UserWarning, match="`chief_config` is not used"):
        assert asked(chief_config=cpu, worker_config=tpu, worker_count=1) == on_tpu
    assert asked(target={"name": "kubernetes", "accelerator": "NVIDIA_L4"})[0].gpus == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_jobs": 0}, "num_jobs: must be a whole number, 1 or more"),
        ({"num_jobs": 1.5}, "num_jobs: must be a whole number"),
        ({"num_jobs": 2, "storage": None}, "storage: 2 jobs share a sweep through it"),
        ({"storage": "runs"}, "runs is a folder of this machine, which jobs on Fake can't reach"),
        ({"storage": "s4://bucket"}, "storage: s4://bucket is no bucket's address"),
        ({"entry_point": "trian.py"}, "entry_point: there is no file .* Did you mean train.py"),
        ({"entry_point": "."}, "is a folder"),
        ({"entry_point": "notes.txt"}, "notes.txt can't be launched"),
        ({"entry_point": "broken.py"}, "broken.py:2: 'return' outside function"),
        ({"requirements_txt": "none.txt"}, "requirements_txt: there is no file"),
        ({"docker_config": "image"}, "docker_config: must be 'auto' or a DockerConfig"),
        ({"docker_config": DockerConfig("Not An Image")}, "docker_config.image: "),
        ({"distribution_strategy": "mirrored"}, "distribution_strategy: must be 'auto'"),
        ({"chief_config": "T4_1X"}, "chief_config: must be 'auto' or a MachineConfig"),
        ({"chief_config": MACHINES["TPU"]}, "chief_config: can't be a TPU"),
        ({"worker_config": MACHINES["TPU"], "worker_count": 2}, "worker_count: must be 1 for a"),
        ({"worker_count": -1}, "worker_count: must be a whole number, 0 or more"),
        ({"entry_point_args": "--fast"}, "entry_point_args: must be a list"),
        ({"entry_point_args": ["a", None]}, r"entry_point_args\[1\]: must be text"),
        ({"stream_logs": "yes"}, "stream_logs: must be True or False"),
        ({"job_labels": {"run": 1}}, "job_labels: keys and values must be text"),
        ({"target": "vertx"}, "target: unknown target 'vertx'. Did you mean 'vertex'"),
        ({"target": {"project": "p"}}, "target: must be a name"),
        ({"target": {"name": "vertex", "regoin": "x"}}, "target.regoin: .* Did you mean 'region'"),
        ({"target": {"name": "kubernetes", "image": "x"}}, "a launch builds its own image"),
    ],
)
def test_a_bad_value_is_refused_before_anything_is_built(cloud, launch, project, given, message):
    project.write("notes.txt", "")
    project.write("broken.py", "x = 1\nreturn x")
    with pytest.raises(ValueError, match=message) as raised:
        launch(**given)
    assert isinstance(raised.value, tn.TuneryError)
    assert set(cloud.calls) <= {"check"}


@pytest.mark.parametrize(
    "given",
    [
        {"accelerator_type": AcceleratorType.NO_ACCELERATOR},
        {"accelerator_type": "T4", "accelerator_count": 0},
        {"accelerator_type": 4},
        {"accelerator_count": 1.5},
        {"cpu_cores": None},
        {"memory": "30GB"},
        {"machine_type": ""},
    ],
)
def test_a_machine_that_exists_nowhere_is_refused_at_once(given):
    with pytest.raises(ValueError, match=r"^\w+: must be") as raised:
        MachineConfig(**given)
    assert isinstance(raised.value, tn.TuneryError)


def test_an_unknown_keyword_is_a_type_error(script):
    with pytest.raises(TypeError, match="Did you mean 'worker_count'"):
        tfc.run_cloudtuner(entry_point=script, workers_count=1)
    with pytest.raises(TypeError, match="call `run_cloudtuner`"):
        tfc.run(script, num_jobs=2)


def test_a_folder_that_the_pods_mount_is_storage(cloud, launch):
    pod = {"containers": [{"volumeMounts": [{"name": "runs", "mountPath": "/not/here"}]}]}
    launch(2, target={"name": "kubernetes", "pod": pod}, storage="/not/here")
    assert launched_job_in(cloud.jobs[0].env).storage == "/not/here"


@pytest.mark.parametrize("fault", [OSError("no answer"), InputError("over quota")])
def test_a_failed_submission_names_the_jobs_that_run(cloud, launch, command, fault):
    cloud.faults["submit", 3] = fault
    with pytest.raises(
        tn.TuneryError, match=f"job 3 of 5 could not be submitted: {fault}"
    ) as error:
        launch(5)
    assert "are running: id1, id2." in str(error.value)
    command(*re.search("`tunery (.*)`", str(error.value))[1].split())
    assert cloud.cancelled == ["id1", "id2"]


def test_ctrl_c_names_the_jobs_that_run(cloud, launch, capsys):
    cloud.faults["submit", 2] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        launch(3)
    assert re.search(r"running: id1. `tunery jobs launch-\S+ --cancel`", capsys.readouterr().err)


def test_a_service_that_is_down_or_refuses_leaves_nothing(cloud, launch, state_home):
    cloud.faults = {("check", 1): OSError("timed out"), ("submit", 1): InputError("no quota")}
    with pytest.raises(tn.TuneryError, match="Fake can't be reached: timed out"):
        launch()
    assert not cloud.builds
    with pytest.raises(ValueError, match=r"^no quota$"):
        launch()
    assert not list(state_home.rglob("*.json"))


def test_a_record_that_cannot_be_saved_stops_nothing(launch, project, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(project / "train.py"))
    assert launch(2)["job_ids"] == ["id1", "id2"]
    assert capsys.readouterr().err.count("won't know of this launch") == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["vertex", "azureml", "kubernetes", "slurm", "ray", "local"])
def test_a_dry_run_needs_nothing_and_writes_nothing(project, script, state_home, target):
    project.write("data/a.txt", "a")
    project.write(".env", "KEY=1")
    before = sorted(project.folder.rglob("*"))
    arguments = ["--api-key", "sesame-sesame"]
    shown = tfc.run_cloudtuner(
        2, entry_point=script, entry_point_args=arguments, target=target, dry_run=True
    )
    assert list(shown) == ["dockerfile", "files", "requests"]
    assert (shown["dockerfile"] is None) == (target in ("slurm", "ray", "local"))
    assert shown["files"] == ["data/a.txt"] * (target not in ("slurm", "local")) + [script]
    first, second = map(json.dumps, shown["requests"])
    assert "--api-key" in first
    assert first != second
    assert "sesame" not in json.dumps(shown)
    assert sorted(project.folder.rglob("*")) == before
    assert not state_home.exists()


def test_a_dry_run_warns_of_what_a_real_one_would_lack(script):
    with pytest.warns(UserWarning, match="a real launch would be refused") as warned:
        tfc.run_cloudtuner(2, entry_point=script, target="kubernetes", dry_run=True)
    assert [re.search(r"\. (\S+):", str(each.message))[1] for each in warned] == [
        "docker_config.image",
        "storage",
    ]
    assert {each.filename for each in warned} == {__file__}


def test_on_vertex(script):
    def machines(**given):
        [request] = tfc.run(script, dry_run=True, **given)["requests"]
        return [
            list(pool["machineSpec"].values()) for pool in request["jobSpec"]["workerPoolSpecs"]
        ]

    t4 = ["n1-standard-8", "NVIDIA_TESLA_T4", 1]
    assert machines(storage="/gcs/bucket/runs") == [t4]
    assert machines(chief_config=MACHINES["CPU"], worker_count=2) == [["n1-standard-4"], t4]
    assert machines(chief_config=MachineConfig(16, 14.4, "CPU", 0)) == [["n1-highcpu-16"]]
    assert machines(worker_config=MACHINES["TPU"], worker_count=1) == [["cloud-tpu", "TPU_V3", 8]]
    a100 = MachineConfig(machine_type="a2-highgpu-1g")
    assert machines(chief_config=a100) == [["a2-highgpu-1g", "NVIDIA_TESLA_A100", 1]]
    assert machines(target={"name": "vertex", "machine": "n1-highmem-2"}) == [["n1-highmem-2"]]
    with pytest.warns(UserWarning, match="NVIDIA_Z900"):
        assert machines(chief_config=MachineConfig(accelerator_type="NVIDIA_Z900"))
    with pytest.raises(ValueError, match="has no machine with 7 cores"):
        machines(chief_config=MachineConfig(cpu_cores=7))
    with pytest.raises(ValueError, match="service_account"):
        machines(service_account="someone")
