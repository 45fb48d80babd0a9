"""Image names, registry logins, and a small client for container registries.

The client finds out whether a push would be accepted, and reads an image's label. Docker and the
other builders can't do either without pushing or pulling a whole image.
"""

import base64
import json
import os
import re
import ssl
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urljoin, urlsplit
from urllib.request import Request, urlopen

from tunery.model.errors import InputError

DOCKER_HUB = "docker.io"

_HOST = r"(?:[A-Za-z0-9](?:[A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REST = re.compile(
    rf"(?P<path>{_PART}(?:/{_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_MAX_PATH_LENGTH = 255


_HUB_ALIAS = "https://index.docker.io/v1/"
"""The name under which Docker stores its login for Docker Hub."""
_HELPER_TIMEOUT = 60


_TIMEOUT = 20
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MALFORMED_REPLY = (HTTPException, ValueError, LookupError, TypeError)


class ImageReference(NamedTuple):
    """The parts of an image's name: `registry/path:tag@digest`."""

    registry: str
    path: str
    tag: str | None
    digest: str | None

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    def __str__(self) -> str:
        """Return the full name. Podman and Buildah don't take a short name to mean Docker Hub."""
        tag, digest = self.tag and f":{self.tag}", self.digest and f"@{self.digest}"
        return f"{self.repository}{tag or ''}{digest or ''}"


def parse_reference(text: str) -> ImageReference:
    """Split an image's name into its parts. A name with no registry is on Docker Hub."""
    registry, slash, rest = text.partition("/")
    if not slash or not (registry == "localhost" or re.search("[.:]", registry)):
        registry, rest = DOCKER_HUB, text
    match = _REST.fullmatch(rest)
    if not match or not re.fullmatch(_HOST, registry) or len(match["path"]) > _MAX_PATH_LENGTH:
        shown = re.sub(r"[^/]*:[^/]*@(?!sha256:)", "", text)  # It may hold a password.
        raise InputError(
            f"{shown!r} is no image's name. Write it as registry.example.com/team/name, in small "
            "letters and without https://, and perhaps with a :tag."
        )
    path = match["path"]
    if registry == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return ImageReference(registry, path, match["tag"], match["digest"])


@dataclass(frozen=True)
class Login:
    """The credentials for a registry."""

    user: str | None
    """None if the secret is a refresh token, which is traded for an access token."""
    secret: str = field(repr=False)


def docker_files() -> list[Path]:
    """Return the files in which Docker keeps its logins."""
    return [Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")]


def containers_files() -> list[Path]:
    """Return the files in which Podman and Buildah look for logins, in their order."""
    if only := os.environ.get("REGISTRY_AUTH_FILE"):
        return [Path(only)]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    first = Path(runtime, "containers") if runtime else Path(f"/run/containers/{os.getuid()}")
    return [first / "auth.json", Path(config, "containers/auth.json"), *docker_files()]


def login_for(image: ImageReference, files: Iterable[Path]) -> Login | None:
    """Return the first login in the files that applies to the image, or None."""
    for file in files:
        # What can't be read here, the builder can't read either.
        with suppress(OSError, ValueError, LookupError, AttributeError, subprocess.SubprocessError):
            if login := _find_login(image, json.loads(file.read_bytes())):
                return login
    return None


def _find_login(image: ImageReference, config: dict[str, Any]) -> Login | None:
    server = _HUB_ALIAS if image.registry == DOCKER_HUB else image.registry
    if helper := config.get("credHelpers", {}).get(server) or config.get("credsStore"):
        return _login_from_helper(helper, server)
    entries = {_scope(key): entry for key, entry in config.get("auths", {}).items()}
    scopes = [scope for scope in entries if f"{image.repository}/".startswith(f"{scope}/")]
    if not scopes:
        return None
    entry = entries[max(scopes, key=len)]
    if token := entry.get("identitytoken"):
        return Login(None, token)
    user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
    return Login(user, password)


def _scope(key: str) -> str:
    """Return the registry, and any path prefix, that a key of `auths` applies to.

    The key is either a registry's URL, or a registry's name with an optional path.
    """
    scope = key.partition("://")[2].partition("/")[0] or key
    return DOCKER_HUB if scope == "index.docker.io" else scope


def _login_from_helper(helper: str, server: str) -> Login:
    """Get the login for `server` from one of Docker's credential helpers."""
    done = subprocess.run(
        [f"docker-credential-{helper}", "get"],
        input=server.encode(),
        capture_output=True,
        timeout=_HELPER_TIMEOUT,
        check=True,
    )
    answer = json.loads(done.stdout)
    return Login(None if answer["Username"] == "<token>" else answer["Username"], answer["Secret"])


class _Reply(NamedTuple):
    status: int
    headers: Message
    body: bytes
    url: str
    """The URL that the reply came from, after any redirect."""


class _Untrusted(Exception):
    """The connection is not secure without a certificate or setting that the builder may have."""


class Repository:
    """A client for one image's repository in a registry."""

    def __init__(self, image: ImageReference, login: Login | None) -> None:
        host = "registry-1.docker.io" if image.registry == DOCKER_HUB else image.registry
        self._url = f"https://{host}/v2/{image.path}/"
        self._image = image
        self._login = login
        self._authorization: str | None = None

    def access(self) -> Literal["granted", "denied", "missing", "unknown"]:
        """Return whether a push would be accepted, by starting an upload and cancelling it.

        Raise `OSError` if the registry can't be reached.
        """
        try:
            reply = self._request("POST", "blobs/uploads/")
        except (_Untrusted, *_MALFORMED_REPLY):
            return "unknown"
        if reply.status == 202:
            with suppress(OSError, _Untrusted, *_MALFORMED_REPLY):
                upload = urljoin(self._url, reply.headers["Location"])
                if urlsplit(upload)[:2] == urlsplit(self._url)[:2]:
                    _send("DELETE", upload, self._authorization)
            return "granted"
        if reply.status in (401, 403):
            return "denied"
        return "missing" if reply.status == 404 and b"NAME_UNKNOWN" in reply.body else "unknown"

    def label(self, name: str) -> str | None:
        """Return the value of the image's label, or None if it is missing or can't be read."""
        with suppress(OSError, _Untrusted, *_MALFORMED_REPLY):
            manifest = self._read(f"manifests/{self._image.tag}")
            if "manifests" in manifest:  # An index, in which attestations follow the image.
                manifest = self._read(f"manifests/{manifest['manifests'][0]['digest']}")
            return str(
                self._read(f"blobs/{manifest['config']['digest']}")["config"]["Labels"][name]
            )
        return None

    def _read(self, path: str) -> Any:
        return json.loads(self._request("GET", path).body)

    def _request(self, method: str, path: str) -> _Reply:
        """Send a request to the repository, and log in if the registry asks for that."""
        try:
            reply = _send(method, self._url + path, self._authorization)
        except ssl.SSLError:  # The registry doesn't use TLS.
            self._url, self._authorization = self._url.replace("https:", "http:", 1), None
            reply = _send(method, self._url + path, None)
        if reply.status == 401 and not self._authorization:
            # The challenge names the server that gets the login, so it must not be forgeable.
            is_verified = urlsplit(reply.url)[:2] == ("https", urlsplit(self._url).netloc)
            if self._login and not is_verified:
                raise _Untrusted
            self._authorization = self._answer_challenge(reply.headers.get("WWW-Authenticate", ""))
            reply = _send(method, self._url + path, self._authorization)
        return reply

    def _answer_challenge(self, challenge: str) -> str | None:
        """Return the Authorization header that answers the challenge, or None if there is none."""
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
    """Send one HTTP request. Credentials are never sent without TLS."""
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
