"""A space and options that have been checked against each other. Making one writes nothing."""

import glob
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from tunery.analysis.ranking import leaders
from tunery.api import algorithms
from tunery.api.recorded import Recorded
from tunery.core.proposals import Proposer
from tunery.model.configs import config_key, flatten
from tunery.model.errors import InputError, under
from tunery.model.facts import Created, Opened
from tunery.model.options import Options
from tunery.model.resources import Demand
from tunery.model.seeds import uniform_point
from tunery.model.spaces.grid import Grid
from tunery.model.spaces.space import Space
from tunery.model.spec import Spec, Target
from tunery.model.values import Config, Json

_DEFAULT_TRIALS = 100
_MOST_WARM_STARTS = 10
_TRIES_TO_COMPLETE = 1000


class Plan:
    """`directory` is where trials run, and what relative paths start from."""

    def __init__(self, space: Mapping[str, object], options: Options, directory: Path) -> None:
        self.options = options
        self.directory = directory
        self.space = Space(space, options.constraints, partial(_list_files, directory))
        self.demand = Demand(options.resources or {}, self.space.names)
        self._search = algorithms.resolve_search(options)
        self._scheduler = algorithms.resolve_scheduler(options)
        self._seed = random.SystemRandom().randrange(2**31)
        algorithms.check_executor(options)

        self._trials = options.trials
        if self._trials is None and options.timeout is None and self._search.name != "grid":
            self._trials = _DEFAULT_TRIALS
        self._promising = self._warm_start()
        self._size = self._count_configs()

        spec = self.spec(Target("", ""))
        with under("scheduler"):
            algorithms.build_scheduler(spec.scheduler).observe(_opening(spec))
        if next(self.configs(spec), None) is None:
            raise InputError("no config was found that meets them. Loosen one.", ("constraints",))

    def spec(self, target: Target, earlier: Spec | None = None) -> Spec:
        """The spec for a new sweep, or for going on with an `earlier` one."""
        options, scheduler = self.options, self._scheduler
        if earlier and earlier.scheduler.automatic and scheduler.automatic:
            scheduler = earlier.scheduler
        seed = options.seed if options.seed is not None else earlier.seed if earlier else self._seed
        initial = self._initial(seed)
        limits = [limit for limit in (self._trials, self._size) if limit is not None]
        return Spec(
            target=target,
            space=self.space.describe(),
            paths=self.space.paths,
            constraints=options.constraints,
            initial=initial,
            objectives=options.objectives,
            score=options.score,
            search=self._search,
            scheduler=scheduler,
            seed=seed,
            trials=self._trials,
            expected=min(limits, default=None),
            max_steps=options.max_steps,
            timeout=options.timeout,
            trial_timeout=options.trial_timeout,
            workers=options.workers,
            resources=options.resources or {},
            retries=options.retries,
            abort_after=options.abort_after,
            keep=options.keep,
        )

    def configs(self, spec: Spec) -> Iterator[Config]:
        """What a new sweep would try, in order."""
        proposer = Proposer(algorithms.build_searcher(spec.search, self.space, spec.seed))
        proposer.observe(_opening(spec))
        count = 0
        while count != spec.trials and (proposal := proposer.propose()):
            count += 1
            proposer.observe(Created(count, proposal.config, 0, proposal.origin, proposal.position))
            yield proposal.config

    def complete(self, given: Mapping[str, object], seed: int, purpose: str) -> Config:
        """A config with the `given` values, and others drawn so that the constraints hold."""
        for attempt in range(_TRIES_TO_COMPLETE):
            point = uniform_point(seed, purpose, attempt, self.space.dimensions)
            if self.space.allows(config := self.space.complete(given, point)):
                return config
        constraints = "; ".join(self.options.constraints)
        raise InputError(f"it breaks the constraints ({constraints}). Change it, or them.")

    def _initial(self, seed: int) -> tuple[Config, ...]:
        configs = []
        for index, given in enumerate(self.options.initial):
            with under("initial", index):
                configs.append(self.complete(given, seed, f"initial {index}"))
        for index, given in enumerate(self._promising):
            # The earlier sweep's space may have had values that this one lacks.
            with suppress(InputError):
                configs.append(self.complete(given, seed, f"warm start {index}"))
        return tuple(configs)

    def _warm_start(self) -> list[dict[str, Json]]:
        """The best configs of an earlier sweep, as far as they concern this space."""
        if self.options.warm_start is None:
            return []
        with under("warm_start"):
            earlier = Recorded(Path(self.options.warm_start).expanduser().absolute())
        count = min(_MOST_WARM_STARTS, max(1, (self._trials or _DEFAULT_TRIALS) // 5))
        with earlier.reading() as ledger:
            ranked = leaders(ledger.trials, ledger.spec, count)
        return [flatten(trial.config, self.space.paths) for trial in ranked]

    def _count_configs(self) -> int | None:
        if self._search.name != "grid":
            return Grid(self.space, every_value=True).size if self.space.finite else None
        grid = Grid(self.space)
        if (
            not (self.options.initial or self._promising)
            or grid.size is None
            or grid.size > 100_000
        ):
            return grid.size
        initial = self._initial(self._seed if self.options.seed is None else self.options.seed)
        return len({config_key(config) for config in (*initial, *grid)})


def _opening(spec: Spec) -> Opened:
    return Opened(epoch=1, spec=spec, release="", date="", follows=0)


def _list_files(directory: Path, pattern: str) -> list[str]:
    if "://" in pattern:
        raise InputError(f"{pattern!r} is a URL. Give a glob over local files.")
    matches = glob.glob(os.path.expanduser(pattern), root_dir=directory, recursive=True)
    return [match for match in matches if (directory / match).is_file()]
