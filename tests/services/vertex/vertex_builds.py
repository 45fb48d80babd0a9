"""Cloud Build, from the bucket to the registry."""

import pytest

from tunery.images.builders import choose_builder, publish
from tunery.images.context import BuildContext, ImageRecipe
from tunery.jobs.vertex import cloud_build
from tunery.model.errors import InputError

from support.google_cloud.server import HANG_UP
from support.google_cloud.wire import ApiError


@pytest.fixture(scope="module")
def context():
    return BuildContext(
        ImageRecipe(files={"train.py": b"print(1)"}, parent="parent.invalid/python:3")
    )


@pytest.fixture
def image(google):
    return f"{google.endpoint.removeprefix('http://')}/team/train:1"


@pytest.fixture
def build(vertex, context, image):
    def build(say=print, bucket="builds"):
        vertex().builder(bucket).build(context, image, None, say)

    return build


def test_an_image_is_built_once_through_faults(vertex, google, context, image):
    builder = choose_builder(vertex(), "gs://builds/")
    builder.check(image)
    assert not google.builds.buckets
    google.faults["create_bucket"] = [HANG_UP]
    google.faults["upload"] = [ApiError(503, "Try again.")]
    google.faults["create_build"] = [ApiError(429, "Slow down."), HANG_UP]
    google.faults["get_build"] = [None, ApiError(500, "Internal error.")]
    google.builds.course = ["STATUS_UNKNOWN", "PENDING", "QUEUED", "WORKING", "WORKING", "SUCCESS"]
    said = []
    assert publish(context, image, builder, "cache.invalid/train:0", said.append) == image

    [build] = google.builds.builds.values()
    pull, make = build["steps"]
    assert (pull["args"], pull["allowFailure"]) == (["pull", "cache.invalid/train:0"], True)
    assert "--cache-from=cache.invalid/train:0" in make["args"]
    assert (google.images[image] / "train.py").read_text() == "print(1)"
    assert said[2:] == [
        f"The build is {state}: {build['logUrl']}" for state in ("pending", "queued", "running")
    ]
    assert google.builds.buckets == {"builds": {}}
    publish(context, image, builder, None, said.append)
    assert len(google.builds.builds) == 1
    assert not builder.has(image, "another")


def test_the_default_bucket_has_to_be_the_projects_own(google, build):
    google.builds.foreign_buckets.add("test-project_cloudbuild")
    with pytest.raises(InputError, match="test-project_cloudbuild belongs to another project"):
        build(bucket=None)
    assert "upload" not in google.calls
    google.builds.foreign_buckets.clear()
    build(bucket=None)
    build(bucket=None)
    assert list(google.builds.buckets) == ["test-project_cloudbuild"]


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        ("FAILURE", "USER_BUILD_STEP", r"failed \(step 0\). pip can't install the requirements"),
        ("FAILURE", "PUSH_NOT_AUTHORIZED", "account may push to it"),
        ("INTERNAL_ERROR", None, "a fault of Google's. Run again"),
        ("TIMEOUT", None, "reached its time limit"),
        ("EXPIRED", None, "waited too long in the queue"),
        ("CANCELLED", None, "was cancelled"),
    ],
)
def test_a_failure_shows_the_end_of_its_log(google, build, status, kind, message):
    google.builds.course = ["WORKING", status]
    google.builds.failure = {"type": kind, "detail": "step 0"} if kind else {}
    google.builds.output = [*map(str, range(40)), "ERROR: No matching distribution found for x"]
    with pytest.raises(InputError, match=message) as caught:
        build()
    _, *lines, link = str(caught.value).splitlines()
    assert lines == google.builds.output[-30:]
    assert link.startswith("Its whole log: https://")


def test_a_build_that_is_given_up_is_cancelled(google, build, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    google.builds.course = ["WORKING"]
    with pytest.raises(KeyboardInterrupt):
        build(interrupt)
    monkeypatch.setattr(cloud_build, "DEADLINE", 0.05)
    with pytest.raises(InputError, match=r"took more than .*, and is cancelled"):
        build()
    assert [each["status"] for each in google.builds.builds.values()] == ["CANCELLED"] * 2
    assert google.builds.buckets == {"builds": {}}


def test_check_names_what_is_missing(vertex, google, image):
    with pytest.raises(InputError, match="not a bucket's name"):
        vertex().builder("gs://builds/folder")
    builder = vertex().builder("builds")
    with pytest.raises(InputError, match="there is no repository for"):
        builder.check(image.replace("team", "absent"))
    for permission in ("storage.buckets.create", "cloudbuild.builds.create"):
        google.denied = {permission}
        with pytest.raises(InputError, match=f"you lack {permission}"):
            builder.check(image)
    google.denied = {"storage.buckets.create"}
    google.faults["get_bucket"] = [ApiError(403, "You lack storage.buckets.get.")]
    builder.check(image)
