"""Runs attempts whose configs name a mount root."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tunery.model.mounts import with_roots
from tunery.transport.messages import Finished
from tunery.worker.link import Link

if TYPE_CHECKING:
    from tunery.worker.process import Runner


@dataclass(frozen=True)
class MountedRunner:
    inner: "Runner"

    def check(self) -> Finished:
        return self.inner.check()

    def run(self, link: Link) -> Finished:
        link.start = replace(link.start, config=with_roots(link.start.config, os.environ))
        return self.inner.run(link)
