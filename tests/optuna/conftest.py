import pytest

from tunery.optuna._mirror import close_idle_mirrors


@pytest.fixture(autouse=True)
def closed_sweeps():
    """A study that was only asked for trials keeps its sweep open until its process exits."""
    yield
    close_idle_mirrors()
