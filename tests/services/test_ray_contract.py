"""The tests that every executor must pass, run on a real Ray cluster."""

import pytest

from support.executor_contract import ExecutorContract, SurvivesLosses
from support.ray_cluster import ray_cluster
from support.sweeping import Sweeping

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ray_cluster(tmp_path_factory.getbasetemp()) as cluster:
        yield cluster


class TestRay(ExecutorContract, SurvivesLosses):
    @pytest.fixture
    def sweeping(self, project, cluster):
        project.enter(cluster)
        return Sweeping(project, {"executor": cluster.executor})

    @pytest.fixture
    def leftovers(self, cluster):
        return cluster.leftovers

    @pytest.fixture
    def lose_machine(self, cluster):
        return cluster.lose_machine
