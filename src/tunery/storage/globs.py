"""Listing the files that a glob matches, on this machine or in a bucket.

The controller uses this for `tn.Files` when it plans a sweep. fsspec and the cloud clients are
imported only if the pattern is a URL.
"""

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
    """Return the files that match `pattern`.

    The paths have the same form as the pattern: URLs, absolute, or relative to `directory`.
    """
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
        is_match = re.compile(glob_translate(path)).match
    except ValueError:
        fix = "Write it like 'data/**/*.csv'."
        raise InputError(f"in {pattern!r}, ** must stand alone between slashes. {fix}") from None
    # List only the folder that comes before the first wildcard.
    folder = re.split(r"[*?[]", path)[0].rpartition("/")[0]
    is_deep = "**" in path or "/" in path[len(folder) + 1 :]
    found = CloudStore(scheme.lower(), bucket).files(folder, is_deep)
    return [f"{scheme}://{bucket}/{file}" for file in found if is_match(file)]
