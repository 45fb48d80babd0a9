"""What `wandb.init` returns."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from .. import channel
from ..inert import Inert, refuse_private
from .records import Config, Summary


def generate_id(length: int = 8) -> str:
    return uuid.uuid4().hex[:length]


class Artifact(Inert):
    def download(self, *arguments: Any, **keywords: Any) -> str:
        raise RuntimeError(
            "a trial can't download from W&B. Download the artifact once, and read it from disk."
        )

    def get_path(self, *arguments: Any, **keywords: Any) -> Artifact:
        return self

    get_entry = get_path
    checkout = file = download


class Run:
    disabled = offline = resumed = False
    starting_step = 0
    sweep_id = "tunery"
    url = _attach_id = None

    def __init__(
        self,
        config: Config,
        summary: Summary,
        options: Mapping[str, Any],
        on_finish: Callable[[Run], None],
        first: Run | None,
    ) -> None:
        """`first` is the first run that the script started, unless this is it."""
        self.config, self.summary = config, summary
        given = options.get("id") or (first is None and os.environ.get("WANDB_RUN_ID"))
        self.id = str(given or generate_id())
        self._key: str = f"{self.id} {options.get('name')}"
        self._is_inner = first is not None and first.id != self.id
        if first and not self._is_inner:
            self._key = first._key
        summary._send = self._send
        self.name = options.get("name") or self.id
        self.project = options.get("project") or "uncategorized"
        self.entity = options.get("entity") or "local"
        self.group, self.job_type, self.notes = map(options.get, ("group", "job_type", "notes"))
        self.tags = tuple(options.get("tags") or ())
        self.path = f"{self.entity}/{self.project}/{self.id}"
        self.start_time = time.time()
        self.step = 0
        self._root = os.path.abspath(options.get("dir") or os.environ.get("WANDB_DIR") or ".")
        self._on_finish = on_finish
        self._own_name = generate_id()
        self._summaries: dict[str, list[str]] = {}
        self._seen: dict[str, _Statistics] = {}

    @property
    def dir(self) -> str:
        """Where W&B has it. It is made only for a script that asks."""
        folder = os.path.join(self._root, "wandb", f"run-{self.id}", "files")
        os.makedirs(folder, exist_ok=True)
        return folder

    def log(
        self, data: Mapping[str, Any], step: Any = None, commit: bool | None = None, **_: Any
    ) -> None:
        """Calls that share a W&B step are one row, in which the objective counts once."""
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log takes a dict, such as {'loss': 0.3}.")
        if step is not None:
            self.step = int(step)
        row = f"{self._own_name} {self.step}"
        if commit or (commit is None and step is None):
            self.step += 1
        self.summary._items.update(data)
        numbers = channel.numbers_in(data)
        given = None if step is None else int(step)
        self._send({**numbers, **self._summarised(numbers)}, row=row, step=given)

    def define_metric(self, name: str, *_: Any, summary: str | None = None, **__: Any) -> Inert:
        """With `summary="min"`, a sweep may name its metric as `loss.min`."""
        if summary:
            self._summaries[name] = summary.replace(" ", "").split(",")
        return Inert()

    def finish(self, *arguments: Any, **keywords: Any) -> None:
        self._on_finish(self)

    def use_artifact(self, *arguments: Any, **keywords: Any) -> Artifact:
        return Artifact()

    def use_model(self, *arguments: Any, **keywords: Any) -> str:
        return Artifact().download()

    def restore(self, *arguments: Any, **keywords: Any) -> None:
        """As W&B does for a file that the run lacks."""

    def get_url(self) -> None:
        return None

    def project_name(self) -> str:
        return str(self.project)

    def _send(self, metrics: Mapping[str, Any], **options: Any) -> None:
        channel.send(metrics, run=self._key, is_inner=self._is_inner, **options)

    def _label(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *error: object) -> None:
        self.finish()

    def __getattr__(self, name: str) -> Any:
        refuse_private(name)
        return Inert()

    def _summarised(self, numbers: Mapping[str, float]) -> dict[str, float]:
        found = {}
        for name, value in numbers.items():
            asked = [kinds for glob, kinds in self._summaries.items() if fnmatchcase(name, glob)]
            if asked and value == value:
                so_far = self._seen.setdefault(name, _Statistics(value)).add(value)
                found.update({f"{name}.{k}": so_far[k] for k in asked[-1] if k in so_far})
        return found


class _Statistics:
    def __init__(self, first: float) -> None:
        self._least = self._most = first
        self._total, self._count = 0.0, 0

    def add(self, value: float) -> dict[str, float]:
        self._least, self._most = min(self._least, value), max(self._most, value)
        self._total, self._count = self._total + value, self._count + 1
        mean = self._total / self._count
        return {"min": self._least, "max": self._most, "mean": mean, "last": value}
