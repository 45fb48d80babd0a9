"""Choosing an image builder, and building an image unless the registry already has it.

This file has the builders that run on this machine: Docker, Podman and Buildah.
"""

import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable
from typing import Protocol

from tunery.images.context import LABEL, BuildContext
from tunery.images.registry import (
    ImageReference,
    Repository,
    containers_files,
    docker_files,
    login_for,
    parse_reference,
)
from tunery.model.errors import InputError, unknown
from tunery.model.secrets import Redactor, secrets_in
from tunery.storage.temporary import temporary_folder

PROGRAMS = ("docker", "podman", "buildah")


_LOG_TAIL_LINES = 30
_INFO_TIMEOUT = 60
# "STEP 2/9: RUN" from Buildah, "Step 2/9 : RUN" from Docker, and "#6 [2/9] RUN" from BuildKit.
_STEP = re.compile(r"(?:STEP |Step |#\d+ \[ ?)(\d+/\d+)(?: ?:|\]) ((?:FROM|COPY|RUN) .*)")
_BUILDKIT = {"BUILDKIT_PROGRESS": "plain", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}


_DENIED = r"denied|unauthorized|authentication required|no basic auth|forbidden|invalid username"
_UNREACHABLE = (
    r"no such host|connection refused|i/o timeout|unreachable|server misbehaving|dial tcp"
)
_NO_TLS = r"HTTP response to HTTPS|x509:"
_PULLING = (
    r"initializing source|resolve source metadata|pull access denied|manifest for .* not found"
)
_BUILD_FIXES = {
    r"no space left on device": "The disk is full. Remove images that you no longer need.",
    r"exec format error": (
        "This machine can't run {platform} programs. Install QEMU's emulators (qemu-user-static), "
        "or set DOCKER_DEFAULT_PLATFORM to the platform of the jobs' machines."
    ),
    _PULLING: (
        "The parent image can't be pulled. Check its name and tag, that it is made for "
        "{platform}, and that you are logged in to its registry."
    ),
    r"NewConnectionError|ProxyError": (
        "pip can't reach its package index. Check the network, or name another index in the "
        "requirements file."
    ),
    r"No matching distribution|ResolutionImpossible|Invalid requirement": (
        "pip can't install the requirements in that parent image. Fix the line that it names."
    ),
}
"""Advice for a failed build, by a pattern in its output. The first match wins."""


class Builder(Protocol):
    """A program or cloud service that builds an image and pushes it to a registry."""

    @property
    def title(self) -> str: ...

    def check(self, image: str) -> None:
        """Raise if the image could not be pushed, as far as that can be known beforehand."""

    def has(self, image: str, digest: str) -> bool:
        """Return True if the registry has the image, built from the context with this digest."""

    def build(
        self, context: BuildContext, image: str, cache_from: str | None, say: Callable[[str], None]
    ) -> None:
        """Build the image and push it. `say` is called with each line of progress."""


def local_builder(name: str | None = None) -> Builder | None:
    """Return the first builder that works on this machine, or None if none does.

    With `name`, return that builder, or raise if it doesn't work.
    """
    if name is None:
        return next(
            (builder for builder in map(LocalBuilder, PROGRAMS) if not builder.problem()), None
        )
    if name not in PROGRAMS:
        raise InputError(unknown("builder", name, PROGRAMS))
    if problem := (program := LocalBuilder(name)).problem():
        raise InputError(f"{problem}. Fix that, or name another builder.")
    return program


class ImageService(Protocol):
    """A job service that runs images. It may also have a `builder(bucket)` method."""

    @property
    def title(self) -> str: ...


def choose_builder(service: ImageService, bucket: str | None, name: str | None = None) -> Builder:
    """Return a local builder, or else the service's own builder, such as Cloud Build.

    Giving `bucket` selects the service's builder, and giving `name` selects a local one.
    """
    service_builder: Callable[[str | None], Builder] | None = getattr(service, "builder", None)
    if bucket and not service_builder:
        raise InputError(
            f"{service.title} builds no images, so it has no use for a bucket. Remove that, and "
            "Docker, Podman or Buildah will build here."
        )
    if bucket and name:
        raise InputError(f"{name} builds here, and a bucket is for the cloud. Give only one.")
    if not bucket and (local := local_builder(name)):
        return local
    if service_builder:
        return service_builder(bucket)
    problems = "; ".join(filter(None, (LocalBuilder(program).problem() for program in PROGRAMS)))
    raise InputError(f"nothing here can build an image: {problems}. Install or start one of them.")


def publish(
    context: BuildContext,
    image: str,
    builder: Builder,
    cache_from: str | None,
    say: Callable[[str], None],
) -> str:
    """Build and push the image unless it is up to date, and return its name with its tag."""
    image = context.image_in(image)
    if builder.has(image, context.digest):
        say(f"Nothing has changed, so the image {image} is used again.")
    else:
        say(f"Building {image} with {builder.title}.")
        builder.build(context, image, cache_from or image, say)
    return image


class LocalBuilder:
    """A `Builder` that runs Docker, Podman or Buildah on this machine."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.title = name.capitalize()

    def problem(self) -> str | None:
        """Return why the program can't build, or None if it can."""
        if not shutil.which(self._name):
            return f"{self.title} is not installed"
        try:
            done = subprocess.run(
                [self._name, "info"], capture_output=True, errors="replace", timeout=_INFO_TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired):
            return f"{self.title} does not answer"
        last_line = done.stderr.strip().rpartition("\n")[2].rstrip(".")
        return f"{self.title} does not work ({last_line})" if done.returncode else None

    def check(self, image: str) -> None:
        target = parse_reference(image)
        try:
            access = self._repository(target).access()
        except OSError as error:
            raise InputError(
                f"the registry {target.registry} can't be reached: {error.strerror or error}. "
                "Check the image's name and the network."
            ) from None
        if access == "denied":
            raise InputError(f"{target.registry} denies the push. {login_fix(target, self._name)}")
        if access == "missing":
            raise InputError(f"{target.registry} has no repository for {target.path}. Create it.")

    def has(self, image: str, digest: str) -> bool:
        return self._repository(parse_reference(image)).label(LABEL) == digest

    def build(
        self, context: BuildContext, image: str, cache_from: str | None, say: Callable[[str], None]
    ) -> None:
        target = parse_reference(image)
        flags = [f"--platform={context.platform}", f"--tag={target}"]
        flags += self._cache_flags(parse_reference(cache_from or image), target)
        with temporary_folder() as folder:
            try:
                context.write(folder)
            except OSError as error:
                raise copy_error(str(folder), error) from None
            if output := self._run(["build", *flags, str(folder)], say):
                fix = build_fix(output, context.platform)
                raise InputError(f"{self.title} could not build the image. {fix}\n{output}")
        say(f"Pushing {image}.")
        if output := self._run(["push", str(target)], say):
            fix = push_fix(output, target, self._name)
            raise InputError(f"{self.title} could not push {image}. {fix}\n{output}")

    def _repository(self, image: ImageReference) -> Repository:
        files = docker_files() if self._name == "docker" else containers_files()
        return Repository(image, login_for(image, files))

    def _cache_flags(self, cache: ImageReference, target: ImageReference) -> list[str]:
        """Return the flags that make the build reuse the layers of `cache`."""
        if self._name == "docker":
            return [f"--cache-from={cache}", "--build-arg=BUILDKIT_INLINE_CACHE=1"]
        # Podman and Buildah push each layer under its own tag, so only fill a separate repository.
        is_separate = not (cache.tag or cache.digest) and cache.repository != target.repository
        flags = ["--layers", f"--cache-from={cache.repository}"]
        return [*flags, f"--cache-to={cache.repository}"] if is_separate else flags

    def _run(self, arguments: list[str], say: Callable[[str], None]) -> str | None:
        """Run the program and report its steps.

        Return None if it succeeds, or else the end of its output.
        """
        hide = Redactor(secrets_in(os.environ)).text
        last: deque[str] = deque(maxlen=_LOG_TAIL_LINES)
        with subprocess.Popen(
            [self._name, *arguments],
            env=os.environ | _BUILDKIT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process:
            try:
                for line in process.stdout or ():
                    last.append(hide(line.rstrip()))
                    if step := _STEP.match(last[-1]):
                        say(f"Step {step[1]}: {step[2]}")
            except BaseException:
                process.terminate()
                raise
        if not process.returncode:
            return None
        return "\n".join([*last, f"(exit status {process.returncode})"])


def copy_error(folder: object, error: OSError) -> InputError:
    """Return the error for a failure to write the build's files to `folder`."""
    return InputError(
        f"the image's files can't be copied to {folder}: {error.strerror}. Make room there, or set "
        "TMPDIR."
    )


def build_fix(output: str, platform: str) -> str:
    """Return advice for a failed build. A refusal from prepare.sh is returned as the advice."""
    if refusal := re.search(r"^(?:#\d+ [\d.]+ )?tunery: (.)(.*)", output, re.MULTILINE):
        return refusal[1].upper() + refusal[2]
    fixes = (fix for sign, fix in _BUILD_FIXES.items() if re.search(sign, output, re.IGNORECASE))
    return next(fixes, "Fix what its output names, and run again.").format(platform=platform)


def push_fix(output: str, image: ImageReference, program: str) -> str:
    """Return advice for a failed push."""
    if re.search(_NO_TLS, output):
        return (
            f"{image.registry} has no certificate that {program} trusts. Install its certificate, "
            f"or list it among {program}'s insecure registries."
        )
    if re.search(_DENIED, output, re.IGNORECASE):
        return login_fix(image, program)
    if re.search(_UNREACHABLE, output, re.IGNORECASE):
        return f"{image.registry} can't be reached. Check its name and the network, and run again."
    return "Fix what its output names, and run again."


def login_fix(image: ImageReference, program: str) -> str:
    """Return advice on how to log in to the image's registry."""
    command = f"{program} login {image.registry}"
    if image.registry.endswith((".pkg.dev", "gcr.io")):
        command = f"gcloud auth configure-docker {image.registry}"
    elif image.registry.endswith(".azurecr.io") and program == "docker":
        command = f"az acr login --name {image.registry.partition('.')[0]}"
    return f"Run `{command}` as someone who may push to {image.path}, or name another repository."
