"""The image builder that uses Google's Cloud Build, and the bucket that feeds it.

Vertex AI uses it when the user names a bucket, or when no local builder works.
"""

import json
import os
import re
import tarfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunery.images.builders import build_fix, copy_error
from tunery.images.context import LABEL, BuildContext
from tunery.images.registry import Login, Repository, parse_reference
from tunery.jobs.service import ServiceError
from tunery.jobs.vertex.account import ONCE, CloudLogReader, GoogleAccount, call, sdk
from tunery.jobs.vertex.preflight import require_permissions
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor, secrets_in
from tunery.model.units import format_duration
from tunery.model.values import Json
from tunery.storage.temporary import temporary_folder

DEADLINE = 3600.0
"""The seconds that a build may spend queued and running, in total."""
_SDK = "google.cloud.devtools.cloudbuild_v1"
_DOCKER = "gcr.io/cloud-builders/docker"
_GOOGLE_REGISTRY = re.compile(r"(\w+\.)?gcr\.io|[\w-]+-docker\.pkg\.dev")
_LOG_TAIL_LINES = 30
_PROGRESS = {"PENDING": "is pending", "QUEUED": "is queued", "WORKING": "is running"}
_FAILURES = {
    "FAILURE": "failed",
    "INTERNAL_ERROR": "failed through a fault of Google's",
    "TIMEOUT": "reached its time limit",
    "EXPIRED": "waited too long in the queue",
    "CANCELLED": "was cancelled",
}
_PUSH_FIX = "Check that the repository exists, and that Cloud Build's account may push to it."
_FIXES = {
    "PUSH_FAILED": _PUSH_FIX,
    "PUSH_NOT_AUTHORIZED": _PUSH_FIX,
    "FETCH_SOURCE_FAILED": "Check that Cloud Build's account may read the bucket.",
}


class StagingBucket:
    """The bucket through which a build's files reach Cloud Build."""

    def __init__(self, account: GoogleAccount, bucket: str | None, region: str) -> None:
        self._account = account
        self._region = region
        self._bucket_name = bucket and bucket.removeprefix("gs://").removesuffix("/")
        if bucket and not re.fullmatch(
            r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", self._bucket_name or ""
        ):
            raise InputError(f"{bucket!r} is not a bucket's name. Give one, with no path.")

    @property
    def bucket(self) -> str:
        return self._bucket_name or f"{re.sub('[.:]', '_', self._account.project)}_cloudbuild"

    def check(self) -> None:
        """Raise if the bucket doesn't exist and the user may not create it."""
        if not self._exists():
            require_permissions(self._account, ["storage.buckets.create"], "roles/storage.admin")

    def upload(self, context: BuildContext, name: str) -> None:
        """Upload the context as the archive `name`, and create the bucket if it is missing."""
        with temporary_folder() as folder:
            archive = _pack(context, folder)
            if not self._exists():
                self._create()
            blob = self._client.bucket(self.bucket).blob(name)
            call(f"write to gs://{self.bucket}", lambda: blob.upload_from_filename(archive, **ONCE))

    def remove(self, name: str) -> None:
        """Delete the archive, and ignore any failure to do so."""
        blob = self._client.bucket(self.bucket).blob(name)
        with suppress(ServiceError, OSError):
            call(f"tidy gs://{self.bucket}", lambda: blob.delete(**ONCE))

    def _exists(self) -> bool:
        if not self._bucket_name:
            # Anyone can take a name that is so easy to guess, so it has to be the project's own.
            return self._is_ours()
        try:
            bucket = self._client.bucket(self.bucket)
            return bool(call(f"look at gs://{self.bucket}", lambda: bucket.exists(**ONCE)))
        except ServiceError as refusal:
            if refusal.status != 403:
                raise
            return True  # One may write to a bucket without the right to see its settings.

    def _is_ours(self) -> bool:
        """Return True if the bucket exists and belongs to the user's project."""

        def names() -> list[str]:
            return [bucket.name for bucket in self._client.list_buckets(prefix=self.bucket, **ONCE)]

        return self.bucket in call("list buckets", names)

    def _create(self) -> None:
        try:
            call(
                f"create gs://{self.bucket}",
                lambda: self._client.create_bucket(self.bucket, location=self._region, **ONCE),
            )
        except ServiceError as refusal:
            if refusal.status != 409:
                raise
            if not self._is_ours():
                raise InputError(
                    f"the bucket {self.bucket} belongs to another project. Name one of your own "
                    "for the build."
                ) from None

    @cached_property
    def _client(self) -> Any:
        client = sdk("google.cloud.storage").Client
        return client(project=self._account.project, **self._account.client_arguments("storage"))


class CloudBuild:
    """A `Builder` that has Cloud Build build and push the image."""

    title = "Cloud Build"

    def __init__(self, account: GoogleAccount, staging: StagingBucket, poll: float) -> None:
        self._account = account
        self._staging = staging
        self._poll = poll

    def check(self, image: str) -> None:
        request = {"project_id": self._account.project, "page_size": 1}
        call("list builds", lambda: self._client.list_builds(request, **ONCE))
        permissions = [f"cloudbuild.builds.{verb}" for verb in ("create", "get", "update")]
        require_permissions(self._account, permissions, "roles/cloudbuild.builds.editor")
        self._staging.check()
        # The build pushes under its own account, so the user's permission says nothing.
        # Only check that the repository exists. gcr.io creates one on the first push.
        if not parse_reference(image).registry.endswith("gcr.io"):
            with suppress(OSError):
                if self._repository(image).access() == "missing":
                    raise InputError(
                        f"there is no repository for {image}. Make it with `gcloud artifacts "
                        "repositories create`."
                    )

    def has(self, image: str, digest: str) -> bool:
        return self._repository(image).label(LABEL) == digest

    def build(
        self, context: BuildContext, image: str, cache_from: str | None, say: Callable[[str], None]
    ) -> None:
        tag = f"tunery-{uuid.uuid4().hex}"
        source = {"bucket": self._staging.bucket, "object": f"source/{tag}.tgz"}
        body = _request(image, cache_from, context.platform)
        body |= {"source": {"storageSource": source}, "tags": [tag]}
        self._staging.upload(context, source["object"])
        try:
            build = self._wait_for(self._start(body, tag), say)
        except BaseException:
            self._cancel(tag)
            raise
        finally:
            self._staging.remove(source["object"])
        if _status(build) != "SUCCESS":
            raise InputError(self._explain(build, context.platform))

    def _start(self, body: Json, tag: str) -> str:
        """Start the build, unless an earlier try already did, and return its id."""
        build = sdk(_SDK).Build.from_json(json.dumps(body))

        def create_if_missing() -> Any:
            for earlier in self._builds_with_tag(tag):
                return earlier
            request = {"project_id": self._account.project, "build": build}
            return self._client.create_build(request, **ONCE).metadata.build

        return str(call("start a build", create_if_missing).id)

    def _wait_for(self, build_id: str, say: Callable[[str], None]) -> Any:
        """Wait for the build to end, reporting its progress, and return it."""
        request = {"project_id": self._account.project, "id": build_id}
        deadline, reported = time.monotonic() + DEADLINE, None
        while True:
            build = call("read a build", lambda: self._client.get_build(request, **ONCE))
            if (status := _status(build)) == "SUCCESS" or status in _FAILURES:
                return build
            if status != reported:
                say(
                    f"The build {_PROGRESS.get(status, f'has the status {status}')}: "
                    f"{build.log_url}"
                )
                reported = status
            if time.monotonic() > deadline:
                raise InputError(
                    f"the build took more than {format_duration(DEADLINE)}, and is cancelled. Run "
                    f"again, or put slow steps in a parent image. Its log: {build.log_url}"
                )
            time.sleep(self._poll)

    def _cancel(self, tag: str) -> None:
        """Cancel the build.

        It is found by its tag, because the call that created it may never have returned.
        """

        def cancel() -> None:
            for build in self._builds_with_tag(tag):
                request = {"project_id": self._account.project, "id": build.id}
                self._client.cancel_build(request, **ONCE)

        with suppress(ServiceError, OSError):
            call("cancel a build", cancel)

    def _builds_with_tag(self, tag: str) -> Any:
        request = {"project_id": self._account.project, "filter": f'tags="{tag}"'}
        return self._client.list_builds(request, **ONCE)

    def _explain(self, build: Any, platform: str) -> str:
        """Return the error message for a failed build, with the end of its log."""
        source = f'resource.type="build" AND resource.labels.build_id="{build.id}"'
        try:
            output = CloudLogReader(self._account).read_tail(
                source, build.create_time, _LOG_TAIL_LINES
            )
        except (ServiceError, OSError) as error:
            output = f"Its log can't be read: {error}\n"
        kind = getattr(build.failure_info.type_, "name", "")
        is_step = kind == "USER_BUILD_STEP"
        fix = build_fix(output, platform) if is_step else _FIXES.get(kind, "Run again.")
        detail = (build.failure_info.detail or build.status_detail).removesuffix(".")
        cause = f"the build {_FAILURES[_status(build)]}{detail and f' ({detail})'}"
        text = f"{cause}. {fix}\n{output}Its whole log: {build.log_url}"
        return Redactor(secrets_in(os.environ)).text(text)

    def _repository(self, image: str) -> Repository:
        reference = parse_reference(image)
        is_googles = _GOOGLE_REGISTRY.fullmatch(reference.registry)
        login = Login("oauth2accesstoken", self._account.token()) if is_googles else None
        return Repository(reference, login)

    @cached_property
    def _client(self) -> Any:
        client = sdk(_SDK).CloudBuildClient
        return client(transport="rest", **self._account.client_arguments("cloudbuild"))


def _pack(context: BuildContext, folder: Path) -> str:
    """Write the context as an archive in `folder`, and return the archive's path."""
    files, archive = folder / "context", folder / "context.tgz"
    try:
        context.write(files)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            for path in sorted(files.iterdir()):
                tar.add(path, path.name)
    except OSError as error:
        raise copy_error(folder, error) from None
    return str(archive)


def _request(image: str, cache_from: str | None, platform: str) -> dict[str, Json]:
    """Return the build's steps and options, as REST JSON."""
    steps: list[Json] = []
    flags = [f"--platform={platform}", f"--tag={image}"]
    if cache_from:
        cache = str(parse_reference(cache_from))
        steps.append({"name": _DOCKER, "args": ["pull", cache], "allowFailure": True})
        flags += [f"--cache-from={cache}", "--build-arg=BUILDKIT_INLINE_CACHE=1"]
    return {
        "steps": [*steps, {"name": _DOCKER, "args": ["build", *flags, "."]}],
        "images": [image],
        # These end the build even if no process is left to cancel it.
        "timeout": "3600s",
        "queueTtl": "3600s",
        # Use the default machine, because a new project has no quota for a larger one.
        "options": {"logging": "CLOUD_LOGGING_ONLY"},
    }


def _status(build: Any) -> str:
    return str(getattr(build.status, "name", build.status))
