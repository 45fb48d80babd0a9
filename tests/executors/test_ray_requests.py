"""The part of the Ray executor that needs no Ray."""

from concurrent.futures import Future

import pytest

from tunery.executors.ray import connecting
from tunery.executors.ray.provider import RayProvider
from tunery.jobs.ray_jobs.bundles import bundle_for, why_unschedulable
from tunery.model.errors import InputError
from tunery.model.resources import Request

NODES = [{"CPU": 16, "memory": 8e9}, {"CPU": 4, "GPU": 2, "memory": 8e9, "fast": 1}]


@pytest.mark.parametrize(
    ("shape", "custom", "reason"),
    [
        (Request(cpus=4, replicas=5), {}, None),
        (Request(cpus=0.5, gpus=1 / 3, replicas=6), {}, None),
        (
            Request(cpus=0.5, gpus=0.4, replicas=5),
            {},
            "0.4 GPUs, and the Ray cluster has room for 4",
        ),
        (Request(cpus=8, gpus=1), {}, "8 CPUs and 1 GPU, and no one Ray node has all that"),
        (Request(memory=10**10), {}, "10 GB of memory, and the largest Ray node has 8 GB"),
        (Request(), {"fast": 2}, "2 of 'fast', and the largest Ray node has 1"),
    ],
)
def test_a_request_is_measured_against_idle_nodes(shape, custom, reason):
    found = why_unschedulable(bundle_for(shape, custom), shape.replicas, NODES)
    assert found.endswith(reason) if reason else found is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "http://head:8265"}, "address: .* ray://HOST:10001"),
        ({"address": "head"}, "address: .* HOST:6379"),
        ({"resources": {"GPU": 1}}, "resources.GPU: .* `gpus`"),
        ({"resources": {"fast": 0}}, "resources.fast: 0 is too little"),
        ({"idle": -1}, "idle: -1 is not a duration"),
    ],
)
def test_a_wrong_argument_is_named_with_its_fix(arguments, message):
    with pytest.raises(InputError, match=message):
        RayProvider(**arguments)


@pytest.mark.parametrize(("address", "is_client"), [("ray://head", True), ("head:6379", False)])
def test_a_timeout_mentions_ray_client_only_if_it_is_used(address, is_client, monkeypatch):
    monkeypatch.setattr(connecting, "_ATTACH_WAIT", 0)
    with pytest.raises(InputError, match="did not answer") as refusal:
        connecting.await_answer(
            connecting.RaySettings(address, {}, {}, reuses_connection=False), Future()
        )
    assert ("GRPC_ENABLE_FORK_SUPPORT=0" in str(refusal.value)) == is_client
