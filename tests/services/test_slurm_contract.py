"""The tests that every executor must pass, run on a real Slurm cluster."""

import pytest

from support.executor_contract import ExecutorContract, SurvivesLosses
from support.slurm_cluster import slurm_cluster
from support.sweeping import Sweeping

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster() as cluster:
        yield cluster


class TestSlurm(ExecutorContract, SurvivesLosses):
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
