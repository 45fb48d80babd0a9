"""What a launched job does around its entry point. Real frameworks are in tests/services."""

import json
import os
import socket
import sys
from pathlib import Path
from unittest.mock import MagicMock, call

import pytest

import tunery as tn
from tunery.cloud import wait_for_tpu
from tunery.cloud._inside import distribution, tpu
from tunery.cloud._inside.distribution import machines_in, wait_for_names
from tunery.cloud._script import LibraryUsage
from tunery.model.launched_job import LaunchedJob

INSIDE = ("-m", "tunery.cloud._inside")
SECOND_OF_TWO = {"TUNERY_RANK": "1", "TUNERY_PEERS": "127.0.0.1:7001,127.0.0.1:7002"}
ALONE, PAIR = machines_in({}), machines_in(SECOND_OF_TWO)
NODE = json.dumps({"tpu_node_name": "node", "zone": "z", "project": "p"})


def cluster(kind, index, **pools):
    return json.dumps({"cluster": pools, "task": {"type": kind, "index": index}})


@pytest.fixture
def environ(monkeypatch, tmp_path):
    """Provide the environment of a machine without a TPU."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(tpu, "_PCI_DEVICES", tmp_path / "pci")
    return os.environ


@pytest.fixture
def tf(monkeypatch, environ):
    monkeypatch.setitem(sys.modules, "tensorflow", MagicMock())
    return sys.modules["tensorflow"]


@pytest.fixture
def usage_of(tmp_path):
    def read(source):
        (tmp_path / "script.py").write_text(source)
        return LibraryUsage.of(tmp_path / "script.py")

    return read


def test_a_script_runs_as_python_would_run_it(project):
    project.write("code/beside.py", "")
    script = """
        import atexit, faulthandler, os, pickle, sys
        import beside

        class Own: ...

        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
        print(__name__, __file__, __spec__, sys.argv, sys.path)
        print(faulthandler.is_enabled(), os.environ.get("TUNERY_REPLICAS"), file=sys.stderr)
        sys.exit(7)
    """
    command = project.write("code/a.py", script).relative_to(project.folder), "--", "-h", "a b"
    inside = project.python(*INSIDE, "--distribution=auto", "--", *command, status=7)
    assert inside.stdout == project.python(*command, status=7).stdout
    assert inside.stderr == "True 1\n"


def test_a_failure_is_short_and_hides_secrets(project):
    project.write("a.py", "import os, tunery\ntunery.Float(os.environ['MY_TOKEN'], 1)")
    error = project.python(*INSIDE, "--", "a.py", env={"MY_TOKEN": "hunter22"}, status=1).stderr
    assert error.count('File "') == 1
    assert 'a.py", line 2' in error
    assert "[hidden]" in error.splitlines()[-1]
    error = project.python(*INSIDE, "--", "b.py", status=2).stderr
    assert error.startswith("error: the job has no b.py in ")


@pytest.mark.parametrize(("status", "announced"), [(3, ["3"]), (143, [])])
def test_the_first_job_announces_its_end_unless_it_may_come_back(project, status, announced):
    launched = LaunchedJob(
        launch="l", index=0, count=2, announced="l", storage=str(project / "shared")
    )
    project.write("a.py", f"raise SystemExit({status})")
    project.python(*INSIDE, "--", "a.py", env=launched.variables(), status=status)
    assert [file.read_text() for file in project.folder.rglob("exited")] == announced


def test_a_sweep_file_is_run_with_its_flags_and_its_trials_inherit_no_cluster(project):
    project.write("s.yaml", "command: sh -c 'echo loss={x}$TF_CONFIG$RANK'\nspace: {x: [1, 2]}")
    env = {"TF_CONFIG": cluster("worker", 0, worker=["127.0.0.1:1", "127.0.0.1:2"])}
    project.python(*INSIDE, "--", "s.yaml", "--minimize", "loss", "--path", "out", env=env)
    assert {trial.score for trial in tn.load("out").trials} == {1, 2}


@pytest.mark.parametrize(
    ("flag", "more", "expected"),
    [
        ("auto", "", "['MultiWorkerMirroredStrategy'] late 1"),
        ("none", "", "[] None None"),
        ("auto", "from tunery import run as sweep", "[] None None"),
    ],
)
def test_a_framework_is_set_up_once_the_script_imports_it(project, flag, more, expected):
    fake_tensorflow = """
        import os, types

        made, seen = [], None
        def make():
            global seen
            seen = os.environ.get("SETTING")
            made.append("MultiWorkerMirroredStrategy")

        def space(**names): return types.SimpleNamespace(**names)
        distribute = space(MultiWorkerMirroredStrategy=make, experimental_set_strategy=id)
        compat = space(v1=space(reset_default_graph=None), v2=space(compat=space(v1=space())))
    """
    project.write("site-packages/tensorflow.py", fake_tensorflow)
    project.write("helper.py", f"import tensorflow as tf\n{more}")
    script = """
        import importlib.util, os, sys

        assert importlib.util.find_spec("tensorflow") and "tensorflow" not in sys.modules
        os.environ["SETTING"] = "late"
        from helper import tf
        assert type(tf.__loader__) is type(tf.__spec__.loader) is type(__loader__)
        assert os.environ["TUNERY_REPLICAS"] == "2"
        print(tf.made, tf.seen, os.environ.get("RANK"))
    """
    project.write("a.py", script)
    env = SECOND_OF_TWO | {"PYTHONPATH": str(project / "site-packages")}
    done = project.python(*INSIDE, f"--distribution={flag}", "--", "a.py", env=env)
    assert done.stdout.strip() == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"TUNERY_RANK": "2", "TUNERY_PEERS": "a:1,b:2,[::1]:3", "TF_CONFIG": "{}"},
        {
            "CLUSTER_SPEC": cluster(
                "workerpool1", 1, workerpool1=["b:2", "[::1]:3"], workerpool0=["a:1"]
            )
        },
        {"CLUSTER_SPEC": cluster("worker", 1, worker=["b:2", "[::1]:3"], chief=["a:1"])},
        {"TF_CONFIG": cluster("worker", 2, worker=["a:1", "b:2", "[::1]:3"])},
    ],
)
def test_each_service_names_the_machines(variables):
    rank, peers = machines_in(variables)
    assert (rank, [(p.host, p.port) for p in peers]) == (2, [("a", 1), ("b", 2), ("::1", 3)])


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"TUNERY_RANK": "1", "TUNERY_PEERS": "a:1"}, "no rank 1 among 1"),
        ({"TUNERY_RANK": "0", "TUNERY_PEERS": "a"}, "'a' is not host:port"),
        ({"CLUSTER_SPEC": "[]"}, "from CLUSTER_SPEC: Expected `object`"),
        ({"TF_CONFIG": cluster("ps", 0, ps=["a:1"])}, "not its chief or a worker"),
    ],
)
def test_garbled_machines_are_refused(variables, cause):
    with pytest.raises(tn.TuneryError, match=cause):
        machines_in(variables)


def test_names_are_awaited_but_not_for_ever(monkeypatch, capsys):
    look_up = MagicMock(side_effect=[[], socket.gaierror, socket.gaierror, [], [], socket.gaierror])
    monkeypatch.setattr(distribution.socket, "getaddrinfo", look_up)
    pods = machines_in({"TUNERY_RANK": "0", "TUNERY_PEERS": "a:1,b:1"})
    wait_for_names(pods, interval=0)
    assert [each.args[0] for each in look_up.call_args_list] == ["a", "b", "b", "b"]
    assert capsys.readouterr().err == "Waiting for the job's other machines: b.\n"
    wait_for_names(pods, patience=0)
    assert "Going on without an address for b." in capsys.readouterr().err


def test_the_variables_suit_the_script(environ, usage_of):
    distribution.set_up(usage_of("import torch"), ALONE)
    assert "LOCAL_RANK" not in environ
    distribution.set_up(usage_of("import torch.distributed"), ALONE)
    assert (environ["WORLD_SIZE"], environ.get("TF_CONFIG")) == ("1", None)

    environ.clear()
    distribution.set_up(usage_of("import lightning"), PAIR)
    assert (environ["NODE_RANK"], environ["MASTER_PORT"]) == ("1", "7001")
    assert "LOCAL_RANK" not in environ
    assert machines_in(environ) == PAIR

    own = cluster("worker", 0, chief=["127.0.0.1:7001"], worker=["127.0.0.1:7002"])
    environ["TF_CONFIG"] = own
    distribution.set_up(usage_of(""), PAIR)
    assert environ["TF_CONFIG"] == own


@pytest.mark.parametrize(
    ("source", "job", "gpus", "processes"),
    [
        ("import torch.distributed as dist", ALONE, "0,1,2", 3),
        ("from torch import nn\nnn.parallel.DistributedDataParallel", PAIR, "0", 1),
        ("import torch.distributed", ALONE, "0", None),
        ("import torch", ALONE, "0,1", None),
        ("from torch import distributed, multiprocessing as mp\nmp.spawn", ALONE, "0,1", None),
        ("import torch.distributed\nfrom tunery import *\nOracle()", ALONE, "0,1", None),
    ],
)
def test_torch_has_a_process_for_each_gpu(environ, usage_of, source, job, gpus, processes):
    environ["CUDA_VISIBLE_DEVICES"] = gpus
    assert distribution.torchrun_process_count(usage_of(source), job) == processes


@pytest.mark.parametrize(
    ("job", "gpus", "kind", "arguments"),
    [
        (PAIR, 4, "MultiWorkerMirroredStrategy", ()),
        (ALONE, 2, "MirroredStrategy", ()),
        (ALONE, 1, "OneDeviceStrategy", ("/gpu:0",)),
        (ALONE, 0, "OneDeviceStrategy", ("/cpu:0",)),
    ],
)
def test_the_strategy_suits_the_machines(tf, usage_of, job, gpus, kind, arguments):
    tf.config.list_physical_devices.return_value = ["GPU"] * gpus
    usage = usage_of(
        "import tunery.cloud as tfc, tensorflow as tf\ntfc.run()\ntf.distribute.Strategy"
    )
    assert not usage.runs_trials
    distribution.set_tensorflow_strategy(usage, job)
    strategy = getattr(tf.distribute, kind)
    strategy.assert_called_once_with(*arguments)
    tf.distribute.experimental_set_strategy.assert_called_once_with(strategy.return_value)


@pytest.mark.parametrize(
    "line",
    [
        "tf.distribute.MirroredStrategy()",
        "tf.distribute.experimental.TPUStrategy()",
        "from tunery.cloud import wait_for_tpu",
        "tf.config.experimental.set_memory_growth(gpu, True)",
    ],
)
def test_a_script_that_sets_tensorflow_up_is_left_to_it(tf, usage_of, capsys, line):
    distribution.set_tensorflow_strategy(usage_of(f"import tensorflow as tf\n{line}"), PAIR)
    assert not tf.mock_calls
    assert ("MultiWorkerMirroredStrategy()" in capsys.readouterr().err) == ("config" in line)


def test_a_tpu_node_is_awaited_and_used(tf, environ, usage_of, monkeypatch):
    monkeypatch.setattr(tpu.time, "sleep", sleep := MagicMock())
    assert wait_for_tpu() is None
    environ["TPU_CONFIG"] = NODE
    make = tf.distribute.cluster_resolver.TPUClusterResolver
    workers = make.return_value.cluster_spec.return_value.as_dict
    workers.side_effect = [ValueError("no such node"), {"worker": []}, {"worker": ["tpu:8470"]}]
    distribution.set_tensorflow_strategy(usage_of(""), PAIR)
    assert make.call_args_list == [call(tpu="node", zone="z", project="p")] * 3
    tf.tpu.experimental.initialize_tpu_system.assert_called_once_with(make.return_value)
    tf.distribute.TPUStrategy.assert_called_once_with(make.return_value)

    sleep.reset_mock()
    workers.side_effect = [ValueError("first"), last := OSError("no quota"), *[{}] * 38]
    with pytest.raises(RuntimeError, match=r"after 40 tries, 10 s apart.*no quota") as caught:
        wait_for_tpu()
    assert caught.value.__cause__ is last
    assert sleep.call_args_list == [call(10)] * 39


def test_a_tpu_vm_is_known_by_its_chips(tf):
    def plug_in(model):
        (device := Path(tpu._PCI_DEVICES, model)).mkdir(parents=True)
        (device / "vendor").write_text("0x1ae0\n")
        (device / "device").write_text(f"{model}\n")

    plug_in("0x0042")  # A network card.
    assert wait_for_tpu() is None
    plug_in("0x0063")
    make = tf.distribute.cluster_resolver.TPUClusterResolver
    assert wait_for_tpu() is make.return_value
    make.assert_called_once_with(tpu="local")


def test_bad_waits_for_a_tpu_are_refused(environ, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for config, arguments, cause in [
        (NODE, {"tries": 0}, "tries: must be"),
        (NODE, {"interval": "1"}, "interval: must be"),
        ("{}", {}, "missing required field `tpu_node_name`"),
        (NODE, {}, "TensorFlow is not installed"),
    ]:
        environ["TPU_CONFIG"] = config
        with pytest.raises(tn.TuneryError, match=cause):
            wait_for_tpu(**arguments)
