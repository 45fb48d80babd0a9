"""Behaviour that only Ray has. The contract suite covers what all executors share."""

import json
import os
import signal
import textwrap
from pathlib import Path

import pytest

import tunery
from tunery.model.errors import InputError
from tunery.model.resources import Request

from support.job_contract import JobContract, LaunchContract, jobs_on
from support.project import wait_until
from support.ray_cluster import ADDRESS, DASHBOARD, ray_cluster, ray_network

pytestmark = pytest.mark.services

ROOT = Path(__file__).parents[2]
PRELUDE = f"""
import functools, json, os, signal, socket, sys, time
import tunery as tn

def run(train, space={{"x": [1, 2]}}, ray={{"address": "{ADDRESS}"}}, **options):
    usual = dict(minimize="loss", search="grid", scheduler="fifo", workers=2, quiet=True)
    options = usual | options
    return tn.run(train, space, executor={{"name": "ray", **ray}}, path="sweep", **options)

def refusal(*arguments, **options):
    try:
        run(*arguments, **options)
    except tn.TuneryError as error:
        print(error)

def plain(config):
    return config["x"]

def losses(sweep):
    print(json.dumps([trial.metrics["loss"] for trial in sweep.trials]))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ray_cluster(tmp_path_factory.getbasetemp(), has_dashboard=True) as cluster:
        yield cluster


@pytest.fixture
def on_cluster(project, cluster):
    project.enter(cluster)
    yield cluster
    wait_until(lambda: not cluster.leftovers())


@pytest.fixture
def no_cluster(project):
    with ray_network() as place:
        project.enter(place)
        yield place


@pytest.fixture
def jobs(project, on_cluster):
    # The address that is given has to win over the one in the environment.
    project.env = project.env | {"RAY_ADDRESS": "http://127.0.0.1:1"}
    kind = "tunery.jobs.ray_jobs.service:RayJobs"
    with jobs_on(project, kind, on_cluster.home, address=DASHBOARD, notice=3) as jobs:
        yield jobs


def write(project, source):
    return project.write("tune.py", PRELUDE + textwrap.dedent(source))


def script(project, source, **options):
    return project.python(write(project, source), **options).stdout


def test_a_ray_of_its_own_is_silent_outlasts_ctrl_c_and_is_shut_down(project, no_cluster):
    project.write(
        "train.py",
        """
        import signal, time
        import tunery as tn

        def train(config):
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
            for step in tn.steps():
                tn.report({"loss": 1.0}, save=lambda folder: (folder / "state").touch())
                open("began", "w").close()
                time.sleep(0.05)
        """,
    )
    project.write(
        "sweep.yaml",
        """
        function: train.py:train
        space: {x: [1]}
        minimize: loss
        max_steps: 100000
        scheduler: fifo
        executor: ray
        path: sweep
        """,
    )
    running = project.spawn_tunery("run", "sweep.yaml")
    wait_until(lambda: (project / "began").exists() or running.poll() is not None, timeout=150)
    assert running.poll() is None, running.communicate()
    assert "raylet" in [process.name() for process in project.processes()]

    os.killpg(running.pid, signal.SIGINT)
    said = "".join(running.communicate(timeout=120))

    assert running.returncode == 130, said
    assert "raylet" not in said
    assert "INFO" not in said
    assert list((project / "sweep").rglob("state"))
    # That one holds the network.
    wait_until(lambda: [process.name() for process in project.processes()] == ["cat"])


def test_the_users_own_connection_is_used_and_left_open(project, on_cluster):
    out = script(
        project,
        f"""
        import ray
        ray.init("{ADDRESS}", log_to_driver=False, runtime_env={{"env_vars": {{"BASE": "10"}}}})
        losses(run(lambda config: int(os.environ["BASE"]) + config["x"], ray={{}}))
        print(ray.get(ray.put("still connected")))
        states = {{group["state"] for group in ray.util.placement_group_table().values()}}
        print(states)
        """,
    )
    assert out.splitlines() == ["[11, 12]", "still connected", "{'REMOVED'}"]


def test_ray_client_carries_a_sweep(project, on_cluster):
    out = script(project, "losses(run(plain, ray={'address': 'ray://127.0.0.2:10001'}))")
    assert json.loads(out) == [1, 2]


def test_shared_data_and_shares_of_a_gpu_reach_nodes_with_no_shared_disk(project, on_cluster):
    out = script(
        project,
        """
        import numpy
        data, here = tn.share(numpy.arange(5_000_000)), os.getcwd()

        def train(config):
            assert not os.path.exists(here)
            assert os.environ["CUDA_VISIBLE_DEVICES"] in ("0", "1")
            return int(data.get()[-config["x"]])

        losses(run(train, ray={}, resources={"gpus": 0.5}))
        print("ray" in sys.modules)
        """,
        env={"RAY_ADDRESS": ADDRESS},
    )
    assert out.splitlines() == ["[4999999, 4999998]", "False"]


def test_calls_that_fail_are_repeated_without_losing_or_doubling_a_report(project, on_cluster):
    faults = {"num_failures": 30, "req_failure_prob": 10, "resp_failure_prob": 10}
    faults = {"CoreWorkerService.grpc_client.PushTask": faults | {"in_flight_failure_prob": 0}}
    out = script(
        project,
        """
        def train(config):
            for step in tn.steps():
                tn.report({"loss": step})

        sweep = run(train, {"x": list(range(10))}, max_steps=5, retries=0)
        print(json.dumps([[row["step"] for row in trial.history] for trial in sweep.trials]))
        """,
        env={"RAY_testing_rpc_failure": json.dumps(faults)},
    )
    histories = json.loads(out)
    assert len(histories[0]) == 5
    assert histories == histories[:1] * 10


def test_a_killed_controller_leaves_nothing_that_its_trials_started(project, on_cluster):
    write(
        project,
        """
        def train(config):
            os.system("setsid sleep 1000 & echo started")
            time.sleep(1000)

        run(train, {"x": [1]})
        """,
    )
    running = project.spawn("tune.py")
    wait_until(lambda: "sleep" in on_cluster.process_names())
    running.kill()
    running.communicate()
    wait_until(lambda: "sleep" not in on_cluster.process_names())


def test_a_request_that_no_node_meets_is_refused_with_both_figures(project, on_cluster):
    out = script(project, "refusal(plain, resources={'gpus': 3})")
    assert "a trial asks for 3 GPUs, and the largest Ray node has 2" in out
    assert not (project / "sweep").exists()


def test_a_node_without_tunery_is_sent_it(project, on_cluster):
    on_cluster.add_node('--resources={"bare": 1}', hidden=Path(tunery.__file__).parent)
    out = script(
        project,
        f"""
        def train(config):
            assert "tunery-code-" in tn.__file__
            return config["x"]

        losses(run(train, ray={{"address": "{ADDRESS}", "resources": {{"bare": 1}}}}, workers=1))
        """,
    )
    assert json.loads(out) == [1, 2]


def test_a_node_without_tunerys_dependencies_says_which(project, on_cluster):
    (lacking := on_cluster.home / "lacking").mkdir()
    (lacking / "msgspec.py").write_text("raise ModuleNotFoundError(\"No module named 'msgspec'\")")
    ray = {"address": ADDRESS, "runtime_env": {"env_vars": {"PYTHONPATH": str(lacking)}}}
    out = script(project, f"refusal(plain, ray={ray}, workers=1)")
    assert "can't run Tunery: No module named 'msgspec'. Run `pip install tunery`" in out


@pytest.mark.parametrize("address", ["127.0.0.2:6379", "ray://127.0.0.2:10001"])
def test_a_cluster_that_is_not_there_is_an_error(project, no_cluster, address):
    out = script(project, f"refusal(plain, ray={{'address': '{address}'}})")
    assert f"no Ray cluster answers at {address} (Connection refused)" in out
    assert not (project / "sweep").exists()


def test_the_autoscaler_adds_a_node_takes_it_back_and_refuses_too_much(project, no_cluster):
    no_cluster.start_autoscaler({"CPU": 1, "GPU": 1})
    write(
        project,
        """
        losses(run(plain, resources={"gpus": 1}, workers=1))
        os.rename("sweep", "first")
        sys.stdout.flush()
        refusal(plain, resources={"gpus": 2}, workers=1)
        """,
    )
    assert len(no_cluster.look()["nodes"]) == 1
    first, second = project.python("tune.py").stdout.splitlines()
    assert json.loads(first) == [1, 2]
    assert "2 GPUs, and " in second
    assert "Ray can add no node that would do" in second
    wait_until(lambda: len(no_cluster.look()["nodes"]) == 1)


def test_the_example_cluster_meets_rays_schema():
    from importlib.util import find_spec

    import jsonschema
    import yaml

    schema = Path(find_spec("ray").origin).parent / "autoscaler/ray-schema.json"
    config = yaml.safe_load((ROOT / "examples/ray/cluster.yaml").read_text())
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert config["head_node_type"] in config["available_node_types"]


class TestRayJobs(JobContract, LaunchContract):
    target = "ray"

    def test_a_job_gets_its_gpu_and_tunery_and_starts_again_when_killed(self, jobs):
        source = """
            import tunery
            tell(gpus=os.environ["CUDA_VISIBLE_DEVICES"], tunery=tunery.__file__)
            if is_first("run"):
                os.kill(os.getpid(), signal.SIGKILL)
        """
        jobs.submit("a", source, resources=Request(gpus=2, memory=10**9), is_restartable=True)
        assert jobs.ended("a").phase == "succeeded"
        first, _ = jobs.told("a")
        assert sorted(first["gpus"].split(",")) == ["0", "1"]
        assert "py_modules_files" in first["tunery"]

    @pytest.mark.parametrize("spot", [False, True])
    def test_a_job_without_gpus_sees_none_and_may_print_any_bytes(self, jobs, spot):
        source = """
            tell(gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
            wait_for("told")
            os.write(1, b"caf\\xe9 au lait\\n")
            wait_for("read")
        """
        jobs.call("submit", jobs.job("a", source), spot=spot)
        assert jobs.told("a") == [{"gpus": ""}]
        (jobs.signs / "told").touch()
        said = "au lait" if spot else "not UTF-8"
        wait_until(lambda: said in jobs.call("logs", jobs.status("a"), None))
        (jobs.signs / "read").touch()
        assert jobs.ended("a").phase == "succeeded"

    def test_on_spot_nodes_a_job_outlives_its_node_and_can_be_cancelled(self, jobs, on_cluster):
        source = """
            signal.signal(signal.SIGTERM, lambda *_: (is_first("warned"), sys.exit(143)))
            tell(node=socket.gethostname())
            wait_for("never")
        """
        jobs.call("submit", jobs.job("a", source, is_restartable=True), spot=True, notice=60)
        on_cluster.lose_machine(jobs.told("a")[0]["node"])
        first, second = jobs.told("a", 2)
        assert first != second
        jobs.call("cancel", [jobs.status("a")])
        assert jobs.ended("a").phase == "cancelled"
        assert (jobs.signs / "warned").exists()

    def test_what_cannot_run_is_refused_with_its_cause(self, jobs, project):
        large = jobs.job("large", resources=Request(gpus=3))
        with pytest.raises(InputError, match="a job asks for 3 GPUs, and the largest Ray node"):
            jobs.call("check", large)
        jobs.call("check", large, autoscaling=True)
        with pytest.raises(InputError, match=r"no Ray dashboard answers at http://127.0.0.1:1\."):
            jobs.call("check", large, address=None)
        with pytest.raises(InputError, match=r"refuses the request: .*pip.*Check `runtime_env`"):
            jobs.call("submit", large, runtime_env={"pip": 3})
        assert jobs.call("statuses", jobs.group) == []

        ask = f"""
            from tunery.jobs.ray_jobs.service import RayJobs
            RayJobs(address="{DASHBOARD}").statuses("a")
        """
        wrong = {"RAY_AUTH_TOKEN": "another-made-up-one"}
        errors = project.python(project.write("ask.py", ask), env=wrong, status=1).stderr
        assert "did not accept this machine's token" in errors
