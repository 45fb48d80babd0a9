"""What Google's REST APIs have in common."""

from datetime import UTC, datetime
from typing import NamedTuple

PROJECT, REGION = "test-project", "us-central1"
TOKEN = "a-made-up-token"
PAGE = 3


class Call(NamedTuple):
    query: dict
    body: dict | bytes
    headers: dict


class ApiError(Exception):
    def __init__(self, code, message, details=(), headers=None):
        super().__init__(message)
        self.code, self.headers = code, headers or {}
        self.body = {"error": {"code": code, "message": message, "details": list(details)}}


def require(condition, message):
    if not condition:
        raise ApiError(400, message)


def now():
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def page(key, items, token):
    """Return one page of `items`, and leave out an empty list.

    The first page is empty even though more follow, as Google's may be.
    """
    if not token:
        return {"nextPageToken": "0"} if items else {}
    start, end = int(token), int(token) + PAGE
    return {key: items[start:end]} | ({"nextPageToken": str(end)} if end < len(items) else {})
