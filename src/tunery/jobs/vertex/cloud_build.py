"""Building and pushing an image with Cloud Build."""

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

from tunery.images.builders import (
    build_fix,
    copy_error,
)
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


class StagingBucket:
    def __init__(self, account: GoogleAccount, bucket: str | None, region: str) -> None:
        self._account = account
        self._region = region
        self._given = bucket and bucket.removeprefix("gs://").removesuffix("/")
        if bucket and not re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", self._given or ""):
            raise InputError(f"{bucket!r} is not a bucket's name. Give one, with no path.")

    @property
    def bucket(self) -> str:
        return self._given or f"{re.sub('[.:]', '_', self._account.project)}_cloudbuild"

    def check(self) -> None:
        if not self._exists():
            require_permissions(self._account, ["storage.buckets.create"], "roles/storage.admin")

    def upload(self, context: BuildContext, name: str) -> None:
        with temporary_folder() as folder:
            archive = _pack(context, folder)
            if not self._exists():
                self._create()
            blob = self._client.bucket(self.bucket).blob(name)
            call(f"write to gs://{self.bucket}", lambda: blob.upload_from_filename(archive, **ONCE))

    def remove(self, name: str) -> None:
        blob = self._client.bucket(self.bucket).blob(name)
        with suppress(ServiceError, OSError):
            call(f"tidy gs://{self.bucket}", lambda: blob.delete(**ONCE))

    def _exists(self) -> bool:
        if not self._given:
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
        def names() -> list[str]:
            return [each.name for each in self._client.list_buckets(prefix=self.bucket, **ONCE)]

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


def _pack(context: BuildContext, folder: Path) -> str:
    files, archive = folder / "context", folder / "context.tgz"
    try:
        context.write(files)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            for path in sorted(files.iterdir()):
                tar.add(path, path.name)
    except OSError as error:
        raise copy_error(folder, error) from None
    return str(archive)


DEADLINE = 3600.0
"""For queueing and building together."""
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


class CloudBuild:
    title = "Cloud Build"

    def __init__(self, account: GoogleAccount, staging: StagingBucket, poll: float) -> None:
        self._account = account
        self._staging = staging
        self._poll = poll

    def check(self, image: str) -> None:
        asked = {"project_id": self._account.project, "page_size": 1}
        call("list builds", lambda: self._client.list_builds(asked, **ONCE))
        permissions = [f"cloudbuild.builds.{verb}" for verb in ("create", "get", "update")]
        require_permissions(self._account, permissions, "roles/cloudbuild.builds.editor")
        self._staging.check()
        # The push is the build's own, so only a missing repository tells. gcr.io makes its own.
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
            build = self._await(self._start(body, tag), say)
        except BaseException:
            self._cancel(tag)
            raise
        finally:
            self._staging.remove(source["object"])
        if _status(build) != "SUCCESS":
            raise InputError(self._explain(build, context.platform))

    def _start(self, body: Json, tag: str) -> str:
        build = sdk(_SDK).Build.from_json(json.dumps(body))

        def create_if_missing() -> Any:
            for earlier in self._tagged(tag):
                return earlier
            asked = {"project_id": self._account.project, "build": build}
            return self._client.create_build(asked, **ONCE).metadata.build

        return str(call("start a build", create_if_missing).id)

    def _await(self, number: str, say: Callable[[str], None]) -> Any:
        asked = {"project_id": self._account.project, "id": number}
        deadline, told = time.monotonic() + DEADLINE, None
        while True:
            build = call("read a build", lambda: self._client.get_build(asked, **ONCE))
            if (status := _status(build)) == "SUCCESS" or status in _FAILURES:
                return build
            if status != told:
                say(
                    f"The build {_PROGRESS.get(status, f'has the status {status}')}: "
                    f"{build.log_url}"
                )
                told = status
            if time.monotonic() > deadline:
                raise InputError(
                    f"the build took more than {format_duration(DEADLINE)}, and is cancelled. Run "
                    f"again, or put slow steps in a parent image. Its log: {build.log_url}"
                )
            time.sleep(self._poll)

    def _cancel(self, tag: str) -> None:
        """By its tag, since it may have been made by a call that never returned."""

        def cancel() -> None:
            for build in self._tagged(tag):
                asked = {"project_id": self._account.project, "id": build.id}
                self._client.cancel_build(asked, **ONCE)

        with suppress(ServiceError, OSError):
            call("cancel a build", cancel)

    def _tagged(self, tag: str) -> Any:
        asked = {"project_id": self._account.project, "filter": f'tags="{tag}"'}
        return self._client.list_builds(asked, **ONCE)

    def _explain(self, build: Any, platform: str) -> str:
        source = f'resource.type="build" AND resource.labels.build_id="{build.id}"'
        try:
            output = CloudLogReader(self._account).end(source, build.create_time, _LOG_TAIL_LINES)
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


def _request(image: str, cache_from: str | None, platform: str) -> dict[str, Json]:
    steps: list[Json] = []
    flags = [f"--platform={platform}", f"--tag={image}"]
    if cache_from:
        cache = str(parse_reference(cache_from))
        steps.append({"name": _DOCKER, "args": ["pull", cache], "allowFailure": True})
        flags += [f"--cache-from={cache}", "--build-arg=BUILDKIT_INLINE_CACHE=1"]
    return {
        "steps": [*steps, {"name": _DOCKER, "args": ["build", *flags, "."]}],
        "images": [image],
        # These end it even if no one is left to cancel it.
        "timeout": "3600s",
        "queueTtl": "3600s",
        # No larger machine, which a new project has no quota for.
        "options": {"logging": "CLOUD_LOGGING_ONLY"},
    }


def _status(build: Any) -> str:
    return str(getattr(build.status, "name", build.status))
