"""The files that a glob matches. Only a URL loads fsspec or a cloud's client."""

import glob
import os
import re
from pathlib import Path

from tunery.model.errors import InputError

_CREDENTIALS = re.compile(
    r"://[^/@]*:.*@|[?&;](?:sig|signature|\w*token|x-(?:amz|goog)-[\w-]+|\w*key(?:id)?)=",
    re.IGNORECASE,
)


def list_files(directory: Path, pattern: str) -> list[str]:
    """Paths as the pattern writes them: URLs, absolute, or relative to `directory`."""
    pattern = pattern.removeprefix("file://")
    if "://" not in pattern:
        matches = glob.glob(os.path.expanduser(pattern), root_dir=directory, recursive=True)
        return [match for match in matches if (directory / match).is_file()]
    if _CREDENTIALS.search(pattern):
        raise InputError(
            "the URL holds a password, key or SAS token, which would be recorded with the sweep. "
            "Take it out, and set AZURE_STORAGE_SAS_TOKEN, AWS_SECRET_ACCESS_KEY or the like."
        )
    return _list_url(pattern)


def _list_url(pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    from tunery.storage.cloud_clients import CloudStore

    scheme, _, rest = pattern.partition("://")
    bucket, _, path = rest.partition("/")
    if not path or glob.has_magic(bucket):
        raise InputError(
            f"{pattern!r} must name one bucket, and files in it, as in '{scheme}://data/**/*.csv'."
        )
    try:
        fits = re.compile(glob_translate(path)).match
    except ValueError:
        fix = "Write it like 'data/**/*.csv'."
        raise InputError(f"in {pattern!r}, ** must stand alone between slashes. {fix}") from None
    folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    is_deep = "**" in path or "/" in path[len(folder) + 1 :]
    found = CloudStore(scheme.lower(), bucket).files(folder, is_deep)
    return [f"{scheme}://{bucket}/{file}" for file in found if fits(file)]
