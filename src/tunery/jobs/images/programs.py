"""Docker, Podman and Buildah as builders."""

import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable

from tunery.jobs.images.context import Context
from tunery.jobs.images.dockerfile import LABEL
from tunery.jobs.images.failures import build_mend, login_mend, not_copied, push_mend
from tunery.jobs.images.logins import containers_files, docker_files, login_for
from tunery.jobs.images.references import Reference, parse_reference
from tunery.jobs.images.registry import Repository
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor, secrets_in
from tunery.storage.temporary import temporary_folder

_LAST_LINES = 30
_PATIENCE = 60
# "STEP 2/9: RUN" from Buildah, "Step 2/9 : RUN" from Docker, and "#6 [2/9] RUN" from BuildKit.
_STEP = re.compile(r"(?:STEP |Step |#\d+ \[ ?)(\d+/\d+)(?: ?:|\]) ((?:FROM|COPY|RUN) .*)")
_BUILDKIT = {"BUILDKIT_PROGRESS": "plain", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}


class Program:
    def __init__(self, name: str) -> None:
        self._name = name
        self.title = name.capitalize()

    def fault(self) -> str | None:
        """Why it can't build, if so."""
        if not shutil.which(self._name):
            return f"{self.title} is not installed"
        try:
            done = subprocess.run(
                [self._name, "info"], capture_output=True, errors="replace", timeout=_PATIENCE
            )
        except (OSError, subprocess.TimeoutExpired):
            return f"{self.title} does not answer"
        said = done.stderr.strip().rpartition("\n")[2].rstrip(".")
        return f"{self.title} does not work ({said})" if done.returncode else None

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
            raise InputError(f"{target.registry} denies the push. {login_mend(target, self._name)}")
        if access == "missing":
            raise InputError(f"{target.registry} has no repository for {target.path}. Create it.")

    def has(self, image: str, digest: str) -> bool:
        return self._repository(parse_reference(image)).label(LABEL) == digest

    def build(
        self, context: Context, image: str, cache_from: str | None, say: Callable[[str], None]
    ) -> None:
        target = parse_reference(image)
        flags = [f"--platform={context.platform}", f"--tag={target}"]
        flags += self._caching(parse_reference(cache_from or image), target)
        with temporary_folder() as folder:
            try:
                context.write(folder)
            except OSError as error:
                raise not_copied(str(folder), error) from None
            if output := self._run(["build", *flags, str(folder)], say):
                mend = build_mend(output, context.platform)
                raise InputError(f"{self.title} could not build the image. {mend}\n{output}")
        say(f"Pushing {image}.")
        if output := self._run(["push", str(target)], say):
            mend = push_mend(output, target, self._name)
            raise InputError(f"{self.title} could not push {image}. {mend}\n{output}")

    def _repository(self, image: Reference) -> Repository:
        files = docker_files() if self._name == "docker" else containers_files()
        return Repository(image, login_for(image, files))

    def _caching(self, cache: Reference, target: Reference) -> list[str]:
        if self._name == "docker":
            return [f"--cache-from={cache}", "--build-arg=BUILDKIT_INLINE_CACHE=1"]
        # These keep each layer under a tag of its own, which only a repository apart should get.
        is_apart = not (cache.tag or cache.digest) and cache.repository != target.repository
        flags = ["--layers", f"--cache-from={cache.repository}"]
        return [*flags, f"--cache-to={cache.repository}"] if is_apart else flags

    def _run(self, arguments: list[str], say: Callable[[str], None]) -> str | None:
        """The end of the output, if it fails."""
        hide = Redactor(secrets_in(os.environ)).text
        last: deque[str] = deque(maxlen=_LAST_LINES)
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
