"""Fixtures for the Vertex AI cases, which run against a fake Google Cloud."""

import socket
from functools import partial

import pytest

from tunery.jobs.vertex.service import Vertex
from tunery.storage import service_calls

from support.google_cloud.server import credentials, google_cloud
from support.google_cloud.wire import PROJECT


@pytest.fixture
def google(project, tmp_path_factory, monkeypatch):
    assert not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()), (
        "run these through test_vertex_jobs.py, in a network with only loopback"
    )
    folder = tmp_path_factory.mktemp("google")
    for name, value in credentials(folder).items():
        monkeypatch.setenv(name, value)
    for name in ("GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(service_calls, "PAUSES", (0.001,) * len(service_calls.PAUSES))
    with google_cloud(folder) as google:
        google.images["train"] = project.folder
        yield google


@pytest.fixture
def vertex(google):
    """Return a function that creates a Vertex AI service."""
    return partial(Vertex, project=PROJECT, endpoint=google.endpoint, image="train", poll=0.01)
