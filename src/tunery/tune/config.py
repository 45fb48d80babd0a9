"""Defines the objects in which a Ray Tune program gives its settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from tunery.tune._refusals import UsageError, check_mode, not_supported, refuse_given, refuse_others

__all__ = [
    "CLIReporter",
    "CheckpointConfig",
    "FailureConfig",
    "JupyterNotebookReporter",
    "PlacementGroupFactory",
    "ProgressReporter",
    "RunConfig",
    "SyncConfig",
    "TuneConfig",
]


@dataclass
class TuneConfig:
    """How to search: the metric, the number of samples, the searcher and the scheduler."""

    mode: str | None = None
    metric: str | None = None
    search_alg: Any = None
    scheduler: Any = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool | None = False
    """It has no effect. Each trial gets a process of its own, which starts in milliseconds."""
    trial_name_creator: Callable[[Any], str] | None = None
    trial_dirname_creator: Callable[[Any], str] | None = None
    chdir_to_trial_dir: bool = True

    def __post_init__(self) -> None:
        check_mode(self.mode)


@dataclass
class CheckpointConfig:
    """Which checkpoints each trial keeps, and when a `Trainable` class writes one."""

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = "max"
    checkpoint_frequency: int | None = 0
    checkpoint_at_end: bool | None = None

    def __post_init__(self) -> None:
        if self.num_to_keep is not None and self.num_to_keep < 1:
            raise UsageError(f"`num_to_keep` must be None, or 1 or more, not {self.num_to_keep}.")
        if self.checkpoint_score_order not in ("min", "max"):
            raise UsageError('`checkpoint_score_order` must be "min" or "max".')


@dataclass
class FailureConfig:
    """How often a failed trial is tried again, or whether it ends the experiment."""

    max_failures: int = 0
    fail_fast: bool | str = False

    def __post_init__(self) -> None:
        if self.fail_fast and self.max_failures:
            raise UsageError("`fail_fast` allows no retry. Set `max_failures` to 0.")
        if isinstance(self.fail_fast, str) and self.fail_fast.lower() != "raise":
            raise UsageError(f'`fail_fast` must be a bool or "raise", not {self.fail_fast!r}.')


class SyncConfig:
    """Ray's settings for copying files between machines. Tunery copies a trial's files itself."""

    def __init__(self, **settings: Any) -> None:
        if settings.get("syncer") == "auto":
            del settings["syncer"]
        harmless = "sync_period sync_timeout sync_artifacts sync_artifacts_on_checkpoint"
        refuse_others("SyncConfig", settings, f"{harmless} sync_on_checkpoint sync_to_driver")


@dataclass
class RunConfig:
    """Where an experiment is stored, when its trials stop, and what is told of their results."""

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: object = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    sync_config: SyncConfig | None = None
    verbose: int | None = None
    stop: Any = None
    callbacks: Sequence[Any] | None = None
    progress_reporter: object = None
    log_to_file: bool | str | Sequence[str] = False
    local_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        refuse_given("RunConfig", storage_filesystem=self.storage_filesystem)
        self.failure_config = self.failure_config or FailureConfig()
        self.checkpoint_config = self.checkpoint_config or CheckpointConfig()


class ProgressReporter:
    """Ray's progress display. It is accepted, and Tunery shows its own display instead."""

    def __init__(self, *columns: Any, **settings: Any) -> None:
        pass

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        """Do nothing, since Tunery chooses its own columns."""

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        """Do nothing, since Tunery chooses its own columns."""


class CLIReporter(ProgressReporter):
    """Ray's display for terminals."""


class JupyterNotebookReporter(ProgressReporter):
    """Ray's display for notebooks."""


@dataclass
class PlacementGroupFactory:
    """The resources of a trial. Only one bundle is supported, since a trial starts no actors."""

    bundles: list[dict[str, float]] = field(default_factory=list)
    strategy: str = "PACK"

    def __post_init__(self) -> None:
        if len(self.bundles) != 1:
            raise UsageError(not_supported("a PlacementGroupFactory without exactly one bundle"))

    @property
    def required_resources(self) -> dict[str, float]:
        return dict(self.bundles[0])


def bundle_of(resources: Any) -> dict[str, float]:
    """Return a trial's resources by Ray's names, such as `CPU`, from any of their forms."""
    if isinstance(resources, PlacementGroupFactory):
        resources = resources.required_resources
    if not isinstance(resources, Mapping | None):
        what = f"a {type(resources).__name__} as a trial's resources"
        raise UsageError(not_supported(what, 'Give amounts, as in {"cpu": 2, "gpu": 1}.'))
    amounts: dict[str, Any] = dict(resources or {"CPU": 1})
    amounts |= amounts.pop("custom_resources", None) or {}
    for name in ("extra_cpu", "extra_gpu", "extra_memory"):
        refuse_given("a trial's resources", **{name: amounts.pop(name, 0)})
    bundle = {k.upper() if k in ("cpu", "gpu") else k: v for k, v in amounts.items() if v}
    return bundle or {"CPU": 1}
