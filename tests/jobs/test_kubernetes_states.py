"""Which pending pods count as stuck, in states that the tests' real cluster can't produce."""

import pytest

from tunery.jobs.kubernetes.service import Kubernetes
from tunery.jobs.kubernetes.states import PendingExplainer
from tunery.jobs.service import Job
from tunery.model.resources import Request


def old_pod(**status):
    metadata = {"uid": "a", "creationTimestamp": "2020-01-01T00:00:00Z"}
    return {"metadata": metadata, "spec": {}, "status": status}


def unschedulable(why):
    message = (
        f"0/1 nodes are available: 1 {why}. preemption: 0/1 nodes are available: 1 Preemption is "
        "not helpful for scheduling."
    )
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return old_pod(conditions=[condition | {"message": message}])


def waiting(reason, message):
    state = {"waiting": {"reason": reason, "message": message}}
    return old_pod(containerStatuses=[{"image": "i", "state": state}])


@pytest.fixture
def explainer():
    return PendingExplainer(lambda reason: [], 300, {})


@pytest.mark.parametrize(
    ("pod", "is_stuck"),
    [
        (unschedulable("node(s) had untolerated taint(s)"), False),
        (unschedulable("node(s) had untolerated taint {karpenter.sh/disrupted: }"), False),
        (unschedulable("node(s) had untolerated taint {node-role.kubernetes.io/master: }"), True),
        (unschedulable("Insufficient cpu"), True),
        (waiting("ErrImagePull", "unexpected EOF"), False),
        (waiting("ErrImagePull", "authorization failed: 503 Service Unavailable"), False),
        (waiting("ErrImagePull", "not found"), True),
        (waiting("CreateContainerError", "context deadline exceeded"), False),
        (waiting("CreateContainerConfigError", "failed to sync secret cache: timed out"), False),
        (waiting("CreateContainerConfigError", 'secret "keys" not found'), True),
    ],
)
def test_only_a_cause_that_cannot_pass_makes_an_old_pod_stuck(explainer, pod, is_stuck):
    assert explainer.of_pod(pod).is_stuck == is_stuck


def test_a_node_that_returns_gets_time_to_offer_its_gpus(explainer):
    explainer.of_pod(unschedulable("node(s) had untolerated taint(s)"))
    assert not explainer.of_pod(unschedulable("Insufficient nvidia.com/gpu")).is_stuck


def pod_spec(**arguments):
    job = Job(name="a-0", group="a", argv=["true"], resources=Request())
    return Kubernetes(image="i", **arguments).request(job)["items"][0]["spec"]["template"]["spec"]


def test_a_spot_pod_saves_within_the_notice_that_gke_gives():
    assert pod_spec(spot=True)["terminationGracePeriodSeconds"] == 15
    assert pod_spec()["terminationGracePeriodSeconds"] == 28


def test_the_users_own_shared_memory_is_kept():
    mounts = [{"name": "mine", "mountPath": "/dev/shm"}]
    spec = pod_spec(pod={"containers": [{"name": "main", "volumeMounts": mounts}]})
    assert spec["containers"][0]["volumeMounts"] == mounts
    assert pod_spec()["containers"][0]["volumeMounts"][0]["mountPath"] == "/dev/shm"
