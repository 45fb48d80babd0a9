"""Population based training (Jaderberg et al., 2017): who is replaced, by whom, with what config.

An exploit stops a poor member and makes a child of a good one, which starts from that donor's
checkpoint. How the child's config is explored is left to subclasses.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Annotated, Any

from msgspec import Meta

from tunery.model import facts
from tunery.model.errors import InputError, SweepError, under, unknown
from tunery.model.interfaces import Create, Decision, Run, Stop, Suspend, View, Warn
from tunery.model.registry import argument
from tunery.model.trials import ENDED, TrialState, as_score
from tunery.model.units import format_number
from tunery.model.user_values import accepts, plain
from tunery.model.values import Config, Json, Step, copied, flatten
from tunery.numerics.ranking import Ranking
from tunery.schedulers.base import ComparingScheduler, NonNegative, Positive
from tunery.space.blocks import Leaf
from tunery.space.domains import Categorical, Constant, Point, Scalar
from tunery.space.lengths import Length
from tunery.space.region import Region
from tunery.space.space import Space

NEEDS_CHECKPOINTS = (
    "moves weights between attempts, and a trial had nothing to save. Give every tn.report a "
    "`state` or `save`, or give the command {trial.until}, {trial.save} and {trial.load}."
)

Mutation = Scalar | Callable[[], Json]
_TRIES = 50

Factor = Annotated[float, Meta(gt=0, lt=1e9)]


@dataclass(kw_only=True)
class PopulationScheduler(ComparingScheduler, ABC):
    perturbation_interval: Positive | None = argument(
        None, "How often a member is judged and saved"
    )
    burn_in_period: NonNegative = argument(0, "No member is replaced before this")
    quantile_fraction: Annotated[float, Meta(ge=0, le=0.5)] = argument(
        0.25, "The share that counts as the best, and as the worst"
    )
    custom_explore_fn: Any = argument(
        None, "In Python: a function that changes a child's config last of all"
    )
    require_attrs: bool = argument(True, "Halt if reports lack the clock or the objective")
    synch: bool = argument(
        False, "All members pause at each interval, and are compared at the same step"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        max_steps = self._require_max_steps()
        if self.perturbation_interval is None and self.time_attr != "step":
            raise InputError(f"give it, in units of {self.time_attr}.", ("perturbation_interval",))
        if self.custom_explore_fn is not None and not accepts(self.custom_explore_fn, {}):
            raise InputError("must be a function of a config alone.", ("custom_explore_fn",))
        self.perturbation_interval = self.perturbation_interval or max(1, max_steps // 10)
        self._interval = self.perturbation_interval
        self._first_stop: Step = max(self._interval, self.burn_in_period)
        is_burning = self.burn_in_period > self._interval
        self._check_start(
            "burn_in_period" if is_burning else "perturbation_interval", self._first_stop
        )
        if self.time_attr == "step":
            self._first_stop = max(self._first_stop, self.context.min_steps or 0)
        self._meeting = self._first_stop
        """Under `synch`, where the members pause to be compared."""
        self._ranking = Ranking()
        """Members by their latest result. A child has none until it has trained for itself."""
        self._idle = Ranking()
        """Members without a slot, the least trained first."""
        self._positions: dict[int, Step] = {}
        self._leaving: set[int] = set()
        self._replaced: dict[int, str] = {}
        """Those that have a child in their place, with the reason to stop them."""
        self._diverged: set[int] = set()
        self._scored: set[int] = set()
        self._lack: str | None = None
        self._has_warned = False
        self._size: int | None = None
        self._founders: list[int] = []
        self._finished = 0
        self._has_judged = self._has_completed = False

    @abstractmethod
    def _explore(self, donor: TrialState, rng: Random) -> Config: ...

    def _keep_length(self, mutated: Iterable[str]) -> None:
        """Refuse to change a parameter that `max_steps` is computed from."""
        length = self.context.length
        if clash := set(mutated).intersection(Length(length).expression.names if length else ()):
            raise InputError(
                f"{min(clash)} sets `max_steps`, and a trial's length can't change as it trains. "
                "Leave it out here, or give `max_steps` as a number."
            )

    def share_done(self) -> float | None:
        if self.time_attr != "step" or not self._size:
            return None
        steps = sum(at for trial, at in self._positions.items() if trial not in self._replaced)
        return (self._finished + steps / self._require_max_steps()) / self._size

    def observe(self, fact: facts.Fact) -> None:
        match fact:
            case facts.Reported():
                self._check_report(fact)
            case facts.Reached(trial):
                self._positions[trial], self._has_judged = fact.position, True
                is_sound = trial not in self._diverged
                self._ranking.add(trial, self._objective.loss(fact.score if is_sound else None))
            case facts.Created():
                self._welcome(fact)
            case facts.Granted():
                self._idle.discard(fact.trial)
                if fact.memo is not None:
                    self._begin_round(fact.memo["meeting"], fact.trial)
            case facts.Halted(trial) if fact.outcome != "interrupted":
                self._leaving.add(trial)
            case facts.Ended(trial):
                self._leaving.discard(trial)
                self._note_ending(fact)
            case facts.Reopened(trial):
                self._positions[trial] = 0
                self._idle.add(trial, 0)
            case facts.Opened():
                self._lack, self._size = None, fact.spec.expected
            case facts.Warned(text):
                self._has_warned |= text.startswith(self.name)

    def _check_report(self, report: facts.Reported) -> None:
        metric, metrics = self._objective.metric, report.metrics
        if metric in metrics:
            self._scored.add(report.trial)
            is_sound = as_score(metrics[metric]) is not None
            (self._diverged.discard if is_sound else self._diverged.add)(report.trial)
            # Without `require_attrs`, the engine's own notice says it.
            if self.require_attrs and self.time_attr not in ("step", "time", *metrics):
                self._lack = f"trial {report.trial} reported without {self.time_attr!r}"
        elif report.trial not in self._scored:
            is_late = self.time_attr == "step" and report.step > self._first_stop + self._interval
            if is_late:
                self._lack = (
                    f"trial {report.trial} has got to step {report.step} with no {metric!r}"
                )

    def _welcome(self, created: facts.Created) -> None:
        self._positions[created.trial] = created.memo["position"] if created.parent else 0
        self._idle.add(created.trial, self._positions[created.trial])
        if created.parent is None:
            self._founders.append(created.trial)
        else:
            self._scored.add(created.trial)
            child = f"trial {created.trial}, a child of trial {created.parent}"
            reason = f"{created.memo['because']}, so {child}, took its place"
            self._replaced[created.memo["replaces"]] = reason

    def _begin_round(self, meeting: Step, trial: int) -> None:
        if meeting != self._meeting:
            self._meeting = meeting
            for member in list(self._ranking):
                if member not in self._positions or self._positions[member] < meeting:
                    self._ranking.discard(member)
        self._ranking.discard(trial)

    def _note_ending(self, ended: facts.Ended) -> None:
        trial = ended.trial
        self._has_completed |= ended.status == "completed"
        if ended.status == "paused":
            self._idle.add(trial, self._positions[trial])
        elif ended.status in ENDED:
            del self._positions[trial]
            self._finished += trial not in self._replaced
            self._idle.discard(trial)
            # In a round, all are compared with the same field, which includes the replaced.
            if not (self._replaced.pop(trial, None) and self.synch):
                self._ranking.discard(trial)
            if not self._positions:  # Those of an extension start a population of their own.
                self._meeting, self._ranking = self._first_stop, Ranking()

    def decide(self, view: View, rng: Random) -> Decision | None:
        if complaint := self._complaint():
            return complaint
        for trial, reason in self._replaced.items():
            if trial not in self._leaving:
                return Stop(trial, reason)
        if waiting := view.waiting:
            if not waiting.resumable:
                raise SweepError(f"{self.name} {NEEDS_CHECKPOINTS}")
            return self._meet(waiting) if self.synch else self._judge(waiting, view, rng)
        if not view.has_room:
            return None
        if view.can_create:
            return Create()
        if self._is_short_handed:
            # The space is used up, so the rest begin as variations on those that it gave.
            founder = view.trial(rng.choice(self._founders))
            return Create(self._customised(self._explore(founder, rng)))
        return self._serve_round(view, rng) if self.synch else self._serve()

    @property
    def _is_short_handed(self) -> bool:
        return 0 < len(self._founders) < (self._size or 0)

    def _complaint(self) -> Warn | None:
        if self._lack and self.require_attrs:
            fix = "Report it, or set `require_attrs` to false"
            raise SweepError(f"{self.name} can't compare trials: {self._lack}. {fix}.")
        if self._has_warned:
            return None
        if self._lack:
            return Warn(f"{self.name} passes some reports over: {self._lack}.")
        has_missed = self._has_completed and not self._has_judged
        if has_missed and self.time_attr == "step" and not self.warning:
            return Warn(
                f"{self.name} has had nothing to compare: a trial ended before its first interval. "
                "Report the objective, with a `state`, at each step."
            )
        return None

    # Asynchronous

    def _judge(self, trial: TrialState, view: View, rng: Random) -> Decision:
        top, bottom = self._quantiles()
        if trial.id in bottom and (child := self._exploit(trial, top, view, rng)):
            return child
        behind = sum(self._idle.loss(other) <= trial.position for other in self._idle)
        if self._is_short_handed or behind > len(self._leaving):
            return Suspend(trial.id, f"it gave another member its turn at {self._where(trial)}")
        # Any member may be among the best by the time another arrives, so each keeps a checkpoint.
        return Run(trial.id, trial.position + self._interval, save=True)

    def _serve(self) -> Run | None:
        if not self._idle:
            return None
        trial = self._idle[0]
        return Run(trial, max(self._positions[trial] + self._interval, self._first_stop))

    # Synchronous

    def _meet(self, trial: TrialState) -> Suspend:
        return Suspend(trial.id, f"it waits at {self._where(trial)} for the other members")

    def _serve_round(self, view: View, rng: Random) -> Decision | None:
        if not self._idle:
            return None
        next_up = self._idle[0]
        if self._positions[next_up] < self._meeting:
            return Run(next_up, self._meeting, memo={"meeting": self._meeting})
        if view.running:
            return None
        top, bottom = self._quantiles()
        for member in filter(self._positions.__contains__, bottom):
            if child := self._exploit(view.trial(member), top, view, rng):
                return child
        meeting = max(self._meeting + self._interval, *self._positions.values())
        return Run(next_up, meeting, memo={"meeting": meeting})

    # Exploiting

    def _quantiles(self) -> tuple[list[int], list[int]]:
        """The best and the worst members. Those that have diverged are always among the worst."""
        members = list(self._ranking)
        sound = self._ranking.count_below(math.inf)
        size = min(math.ceil(sound * self.quantile_fraction), sound // 2)
        return members[: min(max(size, 1), sound)], members[sound - size :]

    def _exploit(self, trial: TrialState, top: list[int], view: View, rng: Random) -> Create | None:
        ranking = self._ranking
        better = (other for other in top if ranking.loss(other) < ranking.loss(trial.id))
        donors = [donor for donor in map(view.trial, better) if self._can_donate(donor)]
        if not donors:
            return None
        donor = rng.choice(donors)
        assert donor.latest is not None
        config = self._customised(self._explore(donor, rng))
        verdict = f"{self._result(trial)} was among the worst of {len(ranking)}"
        if ranking.loss(trial.id) == math.inf:
            verdict = f"its {self._objective.metric} was NaN or infinite"
        at = donor.latest.step if self.time_attr == "step" else donor.latest.position
        source = f"trial {donor.id} at {self._at(at)}"
        return Create(
            config,
            parent=donor.id,
            reason=f"it replaces trial {trial.id}, from {source}{self._changes(donor, config)}",
            memo={
                "replaces": trial.id,
                # Never ahead of its donor in the queue, or children could keep that from running.
                "position": max(donor.latest.position, self._positions[donor.id]),
                "loss": ranking.loss(donor.id),
                "because": verdict,
            },
        )

    def _can_donate(self, trial: TrialState) -> bool:
        if trial.latest is None or trial.status in ENDED or trial.id in self._replaced:
            return False
        return as_score(trial.latest.metrics.get(self._objective.metric)) is not None

    def _customised(self, config: Config) -> Config:
        customise: Callable[[Config], object] | None = self.custom_explore_fn
        if customise is None:
            return config
        if not isinstance(customised := customise(copied(config)), dict):
            raise SweepError("`custom_explore_fn` must return the config.")
        return customised

    def _changes(self, donor: TrialState, config: Config) -> str:
        before, after = (flatten(each, self.context.space.paths) for each in (donor.config, config))
        changed = [f"{k} {_brief(v)}" for k, v in after.items() if before.get(k) != v]
        return f", with {', '.join(changed)}" if changed else ""


def _brief(value: Json) -> str:
    return format_number(value) if isinstance(value, float) else str(value)


def read_mutations(given: object, space: Space) -> dict[str, Mutation]:
    """From a list of names in the space, or a mapping of names to parameters or functions."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple):
        return {str(name): domain_of(str(name), space) for name in given}
    if not isinstance(given, Mapping):
        raise InputError(f"must be a list of parameters' names, or a mapping, not {given!r}.")
    entries = dict(dotted(given))
    try:
        own = Space({name: entry for name, entry in entries.items() if not callable(entry)})
    except InputError as error:
        error.key = error.key[1:]
        raise
    space.objects.update(own.objects)
    mutations: dict[str, Mutation] = {name: domain_of(name, own) for name in own.names}
    for name, entry in entries.items():
        if callable(entry) and not accepts(entry):
            raise InputError("must be a function with no arguments, which draws a value.", (name,))
    mutations |= {name: entry for name, entry in entries.items() if callable(entry)}
    for name in mutations:
        if name not in space.names:
            cause = unknown("parameter", name, space.names)
            raise InputError(f"{cause} If it is new, add it to the space.")
    return mutations


def leaf_of(name: str, space: Space) -> Leaf:
    if name not in space.names:
        raise InputError(unknown("parameter", name, space.names))
    return space.block.leaves[space.names.index(name)]


def domain_of(name: str, space: Space) -> Scalar:
    domain = leaf_of(name, space).domain
    if not isinstance(domain, Scalar) or isinstance(domain, Constant):
        raise InputError(f"{name!r} is no range or choice, so it has nothing to change to.")
    return domain


def dotted(entries: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, entry in entries.items():
        if isinstance(entry, Mapping):
            yield from dotted(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def vary(
    config: Config, space: Space, rng: Random, change: Callable[[dict[str, Json]], dict[str, Json]]
) -> Config:
    """The config with `change`'s dotted values, or as it was if none meet the constraints."""
    values = flatten(config, space.paths)
    for _ in range(_TRIES):
        point = [rng.random() for _ in range(space.dimensions)]
        changed = change(values)
        if space.allows(varied := space.reconcile(values | changed, point)):
            return varied

    # Chance never meets an equality, so move the changed parameters until the constraints hold.
    def config_at(point: Point) -> Config:
        drawn = flatten(space.decode(point), space.paths)
        moved = {name: drawn[name] for name in changed if name in drawn}
        return space.reconcile(values | moved, point)

    start = [rng.random() if share is None else share for share in space.encode(varied)]
    found = Region(space, config_at).repair(start, rng)
    return config_at(found) if found and space.allows(config_at(found)) else config


@dataclass(kw_only=True)
class Pbt(PopulationScheduler):
    name = "pbt"

    hyperparam_mutations: Any = argument(
        None, "What may change during training: names, or a mapping to parameters"
    )
    resample_probability: Annotated[float, Meta(ge=0, le=1)] = argument(
        0.25, "The chance that a value is drawn anew"
    )
    perturbation_factors: Annotated[tuple[Factor, ...], Meta(min_length=1)] = argument(
        (1.2, 0.8), "A number that isn't drawn anew is multiplied by one of these"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hyperparam_mutations and not self.custom_explore_fn:
            raise InputError(
                "pbt must be told which parameters a trained model can change. Add "
                "`hyperparam_mutations`, as in {name: pbt, hyperparam_mutations: [lr]}."
            )
        with under("hyperparam_mutations"):
            self._mutations = read_mutations(self.hyperparam_mutations or (), self.context.space)
            self._keep_length(self._mutations)

    def _explore(self, donor: TrialState, rng: Random) -> Config:
        def change(values: dict[str, Json]) -> dict[str, Json]:
            mutations = ((name, each) for name, each in self._mutations.items() if name in values)
            return {name: self._mutate(values[name], each, rng) for name, each in mutations}

        return vary(donor.config, self.context.space, rng, change)

    def _mutate(self, value: Json, mutation: Mutation, rng: Random) -> Json:
        is_redrawn = rng.random() < self.resample_probability
        if isinstance(mutation, Categorical):
            if is_redrawn or mutation.share(value) is None:
                return mutation.quantile(rng.random())
            return mutation.scaled(value, rng.choice((0.5, 2)))  # To a neighbour in the list.
        if is_redrawn or type(value) not in (int, float):
            return plain(mutation()) if callable(mutation) else mutation.quantile(rng.random())
        factor = rng.choice(self.perturbation_factors)
        if isinstance(mutation, Scalar):
            return mutation.scaled(value, factor)
        return _scaled(value, factor)


def _scaled(value: float, factor: float) -> float:
    """For a function, which has no bounds. A whole number moves by at least one."""
    if isinstance(value, float):
        return float(f"{value * factor:.12g}")
    change = value * (factor - 1)
    return value + (round(change) or (change > 0) - (change < 0))
