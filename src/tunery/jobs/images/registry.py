"""Two questions to a registry that no builder asks without pulling or pushing a whole image."""

import base64
import json
import re
import ssl
from contextlib import suppress
from email.message import Message
from http.client import HTTPException
from typing import Any, Literal, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import Request, urlopen

from tunery.jobs.images.logins import Login
from tunery.jobs.images.references import DOCKER_HUB, Reference

_TIMEOUT = 20
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_ODD_REPLY = (HTTPException, ValueError, LookupError, TypeError)


class _Reply(NamedTuple):
    status: int
    headers: Message
    body: bytes
    url: str
    """Where it came from, after any redirect."""


class _Untrusted(Exception):
    """It takes a certificate or a setting that only the builder may have."""


class Repository:
    def __init__(self, image: Reference, login: Login | None) -> None:
        host = "registry-1.docker.io" if image.registry == DOCKER_HUB else image.registry
        self._url = f"https://{host}/v2/{image.path}/"
        self._image = image
        self._login = login
        self._authorization: str | None = None

    def access(self) -> Literal["granted", "denied", "missing", "unknown"]:
        """Whether a push would be taken. An `OSError` means that the registry can't be reached."""
        try:
            reply = self._ask("POST", "blobs/uploads/")
        except (_Untrusted, *_ODD_REPLY):
            return "unknown"
        if reply.status == 202:
            with suppress(OSError, _Untrusted, *_ODD_REPLY):
                upload = urljoin(self._url, reply.headers["Location"])
                if urlsplit(upload)[:2] == urlsplit(self._url)[:2]:
                    _send("DELETE", upload, self._authorization)
            return "granted"
        if reply.status in (401, 403):
            return "denied"
        return "missing" if reply.status == 404 and b"NAME_UNKNOWN" in reply.body else "unknown"

    def label(self, name: str) -> str | None:
        """None too if that can't be told."""
        with suppress(OSError, _Untrusted, *_ODD_REPLY):
            manifest = self._read(f"manifests/{self._image.tag}")
            if "manifests" in manifest:  # An index, in which attestations follow the image.
                manifest = self._read(f"manifests/{manifest['manifests'][0]['digest']}")
            return str(
                self._read(f"blobs/{manifest['config']['digest']}")["config"]["Labels"][name]
            )
        return None

    def _read(self, path: str) -> Any:
        return json.loads(self._ask("GET", path).body)

    def _ask(self, method: str, path: str) -> _Reply:
        try:
            reply = _send(method, self._url + path, self._authorization)
        except ssl.SSLError:  # It speaks no TLS.
            self._url, self._authorization = self._url.replace("https:", "http:", 1), None
            reply = _send(method, self._url + path, None)
        if reply.status == 401 and not self._authorization:
            # Anyone on the way may have written such a challenge, and named the token's server.
            is_verified = urlsplit(reply.url)[:2] == ("https", urlsplit(self._url).netloc)
            if self._login and not is_verified:
                raise _Untrusted
            self._authorization = self._answer(reply.headers.get("WWW-Authenticate", ""))
            reply = _send(method, self._url + path, self._authorization)
        return reply

    def _answer(self, challenge: str) -> str | None:
        login, basic = self._login, None
        if login and login.user is not None:
            basic = f"Basic {base64.b64encode(f'{login.user}:{login.secret}'.encode()).decode()}"
        if not challenge.lower().startswith("bearer"):
            return basic
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        scope = f"repository:{self._image.path}:pull,push"
        query = {"service": fields.get("service", ""), "scope": scope}
        if login and login.user is None:
            query |= {"grant_type": "refresh_token", "refresh_token": login.secret}
            form = urlencode(query | {"client_id": "tunery"}).encode()
            reply = _send("POST", fields["realm"], None, form)
        else:
            reply = _send("GET", f"{fields['realm']}?{urlencode(query)}", basic)
        if reply.status in (401, 403):
            return None
        granted = json.loads(reply.body)
        return f"Bearer {granted.get('token') or granted['access_token']}"


def _send(method: str, url: str, authorization: str | None, form: bytes | None = None) -> _Reply:
    scheme = urlsplit(url).scheme
    if scheme != "https" and (scheme != "http" or authorization or form):
        raise _Untrusted
    request = Request(url, form, {"Accept": ", ".join(_MANIFESTS)}, method=method)
    if authorization:
        # Blobs are often served by a bucket, which must not see it.
        request.add_unredirected_header("Authorization", authorization)
    try:
        with urlopen(request, timeout=_TIMEOUT) as response:
            return _Reply(response.status, response.headers, response.read(), response.url)
    except HTTPError as error:
        with error:
            return _Reply(error.code, error.headers, error.read(), error.url)
    except URLError as error:
        if isinstance(error.reason, ssl.SSLCertVerificationError):
            raise _Untrusted from None
        raise (error.reason if isinstance(error.reason, OSError) else error) from None
