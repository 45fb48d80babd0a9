"""Image builders, tested with fake programs that record their calls and a fake registry."""

import base64
import json
import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pytest

import tunery as tn
from tunery.images.builders import choose_builder, local_builder, publish
from tunery.images.context import LABEL, BuildContext, ImageRecipe
from tunery.jobs.containers import ContainerService
from tunery.jobs.registry import JOB_SERVICES
from tunery.model.errors import InputError, SweepError

PROGRAM = """#!/bin/sh
echo "${0##*/} $*" >> "$NOTES/calls"
for last; do :; done
[ "$1" = build ] && /bin/cp -R "$last" "$NOTES/context" && echo "#5 [2/8] COPY libraries/ /opt/"
[ -f "$NOTES/${0##*/}-$1" ] && /bin/cat "$NOTES/${0##*/}-$1" >&2 && exit 1
exit 0
"""
HELPER = """#!/bin/sh
echo '{"Username": "me", "Secret": "right"}'
"""


def basic(password):
    return base64.b64encode(f"me:{password}".encode()).decode()


class Registry(BaseHTTPRequestHandler):
    def answer(self):
        path, given = self.path.partition("?")[0], self.headers["Authorization"]
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        here = self.server.tokens_at
        self.server.logins.append(given or form)
        if self.server.moved_to and path != "/token":
            return self.reply(302, Location=self.server.moved_to + self.path)
        documents = {
            "/v2/team/a/manifests/v1": {"manifests": [{"digest": "sha256:m"}]},
            "/v2/team/a/manifests/sha256:m": {"config": {"digest": "sha256:c"}},
        }
        if path == "/token":
            is_known = given == f"Basic {basic('right')}" or form.get("refresh_token") == ["right"]
            return self.reply(200, {"token": "pass"}) if is_known else self.reply(401)
        if path == "/bucket":
            return self.reply(400 if given else 200, {"config": {"Labels": {LABEL: "abc"}}})
        if given != "Bearer pass":
            return self.reply(401, **{"WWW-Authenticate": f'Bearer realm="{here}/token"'})
        if path.endswith("blobs/sha256:c"):
            return self.reply(307, Location=f"{here}/bucket")
        if path == "/v2/team/a/blobs/uploads/":
            return self.reply(202, Location="/v2/team/a/blobs/uploads/1")
        return (
            self.reply(200, documents[path])
            if path in documents
            else self.reply(404, "NAME_UNKNOWN")
        )

    do_GET = do_POST = do_DELETE = answer

    def reply(self, status, body=None, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def handle(self):
        is_tls = isinstance(self.connection, ssl.SSLSocket)
        if is_tls or self.connection.recv(1, 2) != b"\x16":  # This byte begins a TLS handshake.
            return super().handle()
        with suppress(OSError):
            self.connection.recv(65536)
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        return None

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("a registry's certificate takes openssl")
    file = tmp_path_factory.mktemp("tls") / "registry.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=r"
    )
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    file.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    return file


@contextmanager
def serving(certificate=None):
    with HTTPServer(("127.0.0.1", 0), Registry) as server:
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(certificate)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.name = f"127.0.0.1:{server.server_port}"
        server.url = server.tokens_at = f"{'https' if certificate else 'http'}://{server.name}"
        server.logins, server.moved_to = [], None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def registry(certificate):
    with serving(certificate) as server:
        yield server.name


class Machine:
    """A fake machine. Its fake programs are the only ones on the PATH."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, name, text=PROGRAM):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def fail(self, command, output):
        (self.folder / command.replace(" ", "-")).write_text(output)

    def log_in(self, **config):
        (self.folder / "config.json").write_text(json.dumps(config))

    def calls(self, verb):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line.split() for line in lines if line.split()[1] == verb]


@pytest.fixture
def machine(tmp_path, monkeypatch, registry, certificate):
    machine = Machine(tmp_path / "bin")
    machine.folder.mkdir()
    for name in ("PATH", "NOTES", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(machine.folder))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(machine.folder / "config.json"))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("DOCKER_DEFAULT_PLATFORM", raising=False)
    (machine.folder / "calls").touch()
    machine.install("docker")
    machine.log_in(auths={registry: {"auth": basic("right")}})
    return machine


@pytest.fixture(scope="module")
def context():
    return BuildContext(ImageRecipe())


@dataclass(kw_only=True)
class Cluster(ContainerService):
    title = "Cluster"

    def check(self, job):
        if self.spot:
            raise InputError("it has no spot machines.")

    def warnings(self, job):
        return []

    def statuses(self, group):
        return []

    def submit(self, job):
        raise SweepError(f"submitted {job.image}")

    def cancel(self, jobs):
        pass


class Cloud(Cluster):
    def builder(self, bucket):
        return f"its own, with {bucket}"


def test_the_first_builder_that_works_is_chosen(machine):
    machine.install("buildah")
    assert choose_builder(Cloud(), None).title == "Docker"
    assert choose_builder(Cloud(), None, "buildah").title == "Buildah"
    assert choose_builder(Cloud(), "b") == "its own, with b"
    machine.fail("docker info", "Is the docker daemon running?")
    assert choose_builder(Cluster(), None).title == "Buildah"
    (machine.folder / "buildah").unlink()
    assert choose_builder(Cloud(), None) == "its own, with None"
    for service, bucket, name, message in [
        (Cluster(), None, None, r"daemon running\?\); Podman is not installed"),
        (Cloud(), None, "podman", "Podman is not installed"),
        (Cloud(), None, "podmen", "Did you mean 'podman'"),
        (Cluster(), "b", None, "Cluster builds no images"),
        (Cloud(), "b", "docker", "Give only one"),
    ]:
        with pytest.raises(InputError, match=message):
            choose_builder(service, bucket, name)


def test_docker_builds_for_the_jobs_platform_and_pushes(machine, registry, context):
    said = []
    image = publish(context, f"{registry}/team/a", local_builder(), None, said.append)
    [build] = machine.calls("build")
    assert image == f"{registry}/team/a:{context.digest}"
    assert {"--platform=linux/amd64", f"--tag={image}", f"--cache-from={image}"} < set(build)
    assert machine.calls("push") == [["docker", "push", image]]
    assert (machine.folder / "context/Dockerfile").read_text() == context.dockerfile
    assert not Path(build[-1]).exists()
    assert said == [
        *(f"Building {image} with Docker.", "Step 2/8: COPY libraries/ /opt/", f"Pushing {image}.")
    ]


def test_podman_fills_only_a_repository_that_is_meant_as_a_cache(machine, registry, context):
    machine.install("podman")
    for cache in (None, f"{registry}/a", f"{registry}/b:old", f"{registry}/b"):
        local_builder("podman").build(context, f"{registry}/a:1", cache, lambda _: None)
    flags = [[word for word in call if "--cache" in word] for call in machine.calls("build")]
    a, b = (f"--cache-from={registry}/{name}" for name in "ab")
    assert flags == [[a], [a], [b], [b, f"--cache-to={registry}/b"]]


@pytest.mark.parametrize(
    ("command", "output", "fix"),
    [
        ("build", "#7 0.2 tunery: the parent image has no pip.", r"\. The parent image has no pip"),
        ("build", "exec /bin/sh: exec format error", "can't run linux/amd64 programs"),
        ("build", "failed to resolve source metadata for x", "parent image can't be pulled"),
        ("build", "ERROR: No matching distribution found", "pip can't install"),
        ("push", "denied: requested access to the resource is denied", "Run `docker login 127"),
        ("push", "server gave HTTP response to HTTPS client", "insecure registries"),
        ("push", "dial tcp: i/o timeout", "can't be reached"),
    ],
)
def test_a_failure_has_advice_and_the_end_of_the_output(
    machine, registry, context, monkeypatch, command, output, fix
):
    monkeypatch.setenv("INDEX_TOKEN", "not-for-logs")
    machine.fail(f"docker {command}", "early\n" + "noise not-for-logs\n" * 99 + output)
    with pytest.raises(InputError, match=f"Docker could not {command} .*{fix}") as raised:
        local_builder().build(context, f"{registry}/a:1", None, lambda _: None)
    assert output in str(raised.value)
    assert not any(word in str(raised.value) for word in ("early", "not-for-logs"))


def test_the_registry_is_asked_with_the_builders_login(machine, registry):
    builder, image = local_builder(), f"{registry}/team/a:v1"
    machine.install("docker-credential-vault", HELPER)
    wrong = {registry: {"auth": basic("wrong")}}
    for login in (
        {"auths": {f"https://{registry}/v1/": {"auth": basic("right")}}},
        {"auths": wrong | {f"{registry}/team": {"auth": basic("right")}}},
        {"auths": {registry: {"identitytoken": "right"}}},
        {"auths": wrong, "credHelpers": {registry: "vault"}},
        {"credsStore": "vault"},
    ):
        machine.log_in(**login)
        builder.check(image)
    assert builder.has(image, "abc")
    assert not builder.has(image, "abd")
    assert not builder.has(f"{registry}/team/a:v2", "abc")
    with pytest.raises(InputError, match="has no repository for team/b"):
        builder.check(f"{registry}/team/b")
    for login in ({}, {"auths": wrong}, {"credsStore": "lost"}, {"auths": 3}):
        machine.log_in(**login)
        with pytest.raises(InputError, match=f"denies the push. Run `docker login {registry}`"):
            builder.check(image)


@pytest.mark.parametrize("login", [{"auth": basic("right")}, {"identitytoken": "right"}])
@pytest.mark.parametrize("case", ["no TLS", "tokens by TLS", "redirected", "tokens without TLS"])
def test_no_login_is_sent_over_plain_http_or_to_a_server_named_over_it(
    machine, certificate, login, case
):
    with serving() as plain, serving(certificate) as secure:
        asked = plain if case in ("no TLS", "tokens by TLS") else secure
        plain.tokens_at = plain.url if case == "no TLS" else secure.url
        secure.tokens_at = plain.url
        secure.moved_to = plain.url if case == "redirected" else None
        machine.log_in(auths={asked.name: login})
        local_builder().check(f"{asked.name}/team/a:v1")
        assert not local_builder().has(f"{asked.name}/team/a:v1", "abc")
        assert asked.logins
        assert not any(plain.logins + secure.logins)


@pytest.fixture
def sweep(project, monkeypatch):
    load = JOB_SERVICES.load
    monkeypatch.setattr(
        JOB_SERVICES, "load", lambda name: Cluster if name == "kubernetes" else load(name)
    )

    def run(**arguments):
        command = tn.Command("/bin/echo {x}")
        options = {"trials": 1, "workers": 1, "storage": str(project / "storage")}
        executor = {"name": "kubernetes", **arguments}
        tn.run(command, {"x": [1]}, executor=executor, path=project / "sweep", **options)

    return run


def test_an_executor_builds_its_image_before_the_first_job(
    sweep, project, machine, registry, capsys
):
    project.write("needs.txt", "six")
    build = {"parent_image": "r.invalid/parent", "requirements": "needs.txt"}
    with pytest.raises(SweepError, match=rf"submitted {registry}/team/a:\w{{20}}"):
        sweep(image=f"{registry}/team/a", build=build, python="python3")
    built = machine.folder / "context"
    assert len(machine.calls("build")) == 1
    assert (built / "Dockerfile").read_text().startswith("FROM r.invalid/parent\n")
    assert 'RUN ["python3", "-m", "pip"' in (built / "Dockerfile").read_text()
    assert (built / "libraries/tunery/requirements/1/requirements.txt").read_text() == "six\n"
    assert not any((built / "project/app").iterdir())
    assert "Step 2/8" in capsys.readouterr().err


def test_an_executor_builds_nothing_unasked_or_while_something_is_wrong(
    sweep, project, machine, registry
):
    image = f"{registry}/team/a"
    for arguments, message in [
        ({"image": None}, "executor.image: `build` needs a place"),
        ({"image": "A B"}, "executor.image: 'A B' is no image's name"),
        ({"build": {"parent": "a"}}, "executor.build.parent: .* Did you mean 'parent_image'"),
        ({"build": {"parent_image": "A"}}, "executor.build.parent_image: 'A' is no image's"),
        ({"build": {"builder": "kaniko"}}, "executor.build.builder: unknown builder"),
        ({"build": {"requirements": "lost.txt"}}, r"executor.build: .*lost\.txt can't be read"),
        ({"spot": True}, "no spot machines"),
        ({"image": f"{registry}/team/b"}, "executor.image: .* has no repository"),
    ]:
        with pytest.raises(InputError, match=message):
            sweep(**{"image": image, "build": True, **arguments})
        assert not (project / "sweep").exists()
    with pytest.raises(SweepError, match="submitted None"):
        sweep(image=image)
    assert machine.calls("build") == []
