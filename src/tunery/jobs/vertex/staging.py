"""The bucket through which a build's context reaches Cloud Build."""

import re
import tarfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunery.jobs.images import Context
from tunery.jobs.images.failures import not_copied
from tunery.jobs.service import Refusal
from tunery.jobs.vertex.account import ONCE, Account, call, sdk
from tunery.jobs.vertex.preflight import require_permissions
from tunery.model.errors import InputError
from tunery.storage.temporary import temporary_folder


class Staging:
    def __init__(self, account: Account, bucket: str | None, region: str) -> None:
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

    def upload(self, context: Context, name: str) -> None:
        with temporary_folder() as folder:
            archive = _pack(context, folder)
            if not self._exists():
                self._create()
            blob = self._client.bucket(self.bucket).blob(name)
            call(f"write to gs://{self.bucket}", lambda: blob.upload_from_filename(archive, **ONCE))

    def remove(self, name: str) -> None:
        blob = self._client.bucket(self.bucket).blob(name)
        with suppress(Refusal, OSError):
            call(f"tidy gs://{self.bucket}", lambda: blob.delete(**ONCE))

    def _exists(self) -> bool:
        if not self._given:
            # Anyone can take a name that is so easy to guess, so it has to be the project's own.
            return self._is_ours()
        try:
            bucket = self._client.bucket(self.bucket)
            return bool(call(f"look at gs://{self.bucket}", lambda: bucket.exists(**ONCE)))
        except Refusal as refusal:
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
        except Refusal as refusal:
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


def _pack(context: Context, folder: Path) -> str:
    files, archive = folder / "context", folder / "context.tgz"
    try:
        context.write(files)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            for path in sorted(files.iterdir()):
                tar.add(path, path.name)
    except OSError as error:
        raise not_copied(folder, error) from None
    return str(archive)
