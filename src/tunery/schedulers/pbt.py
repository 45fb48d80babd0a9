"""The `pbt` scheduler, population based training, and the base class that it shares with `pb2`.

A population of trials, its members, trains side by side and is ranked at each interval. A member
among the worst is stopped, and a child of one of the best takes its place. The child starts from
the checkpoint of that donor (exploit), with a changed copy of the donor's config (explore).

The paper is "Population Based Training of Neural Networks" (Jaderberg et al., 2017).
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
"""An error message, to follow the scheduler's name."""

Mutation = Scalar | Callable[[], Json]
"""What a parameter's new values are drawn from: a range, a choice or a user's function."""
_TRIES = 50
"""How many random changes of a config are tried against the constraints."""

Factor = Annotated[float, Meta(gt=0, lt=1e9)]


@dataclass(kw_only=True)
class PopulationScheduler(ComparingScheduler, ABC):
    """Decides which member is replaced, and by whose child. Subclasses choose a child's config."""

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
            raise InputError(
                f"has no default on this clock. Give it in units of {self.time_attr}.",
                ("perturbation_interval",),
            )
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
        """Under `synch`, the position at which the members next pause to be compared."""
        self._ranking = Ranking()
        """Members by their latest result. A child has none until it has trained for itself."""
        self._idle = Ranking()
        """Members without a slot, the least trained first."""
        self._positions: dict[int, Step] = {}
        self._leaving: set[int] = set()
        """The members that have been told to pause or stop, and have yet to do so."""
        self._replaced: dict[int, str] = {}
        """The members that a child has replaced, each with the reason to stop it."""
        self._diverged: set[int] = set()
        self._scored: set[int] = set()
        self._missing: str | None = None
        """A description of what a report lacked, if one lacked the clock or the objective."""
        self._has_warned = False
        self._size: int | None = None
        self._founders: list[int] = []
        """The members that have no parent."""
        self._finished = 0
        self._has_judged = self._has_completed = False

    @abstractmethod
    def _explore(self, donor: TrialState, rng: Random) -> Config:
        """Return the config for a child of the donor."""

    def _refuse_length_change(self, mutated: Iterable[str]) -> None:
        """Refuse to change a parameter that `max_steps` is computed from."""
        length = self.context.length
        if clash := set(mutated).intersection(Length(length).expression.names if length else ()):
            raise InputError(
                f"{min(clash)} sets `max_steps`, and a trial's length can't change as it trains. "
                "Leave it out here, or give `max_steps` as a number."
            )

    def share_done(self) -> float | None:
        """Return the share of the population's steps that are done, or None if that is unknown."""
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
                self._add_member(fact)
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
                self._missing, self._size = None, fact.spec.expected
            case facts.Warned(text):
                self._has_warned |= text.startswith(self.name)

    def _check_report(self, report: facts.Reported) -> None:
        """Note whether the trial has diverged, and whether its report lacks a needed metric."""
        metric, metrics = self._objective.metric, report.metrics
        if metric in metrics:
            self._scored.add(report.trial)
            is_sound = as_score(metrics[metric]) is not None
            (self._diverged.discard if is_sound else self._diverged.add)(report.trial)
            # Without `require_attrs`, the engine warns of a missing clock.
            if self.require_attrs and self.time_attr not in ("step", "time", *metrics):
                self._missing = f"trial {report.trial} reported without {self.time_attr!r}"
        elif report.trial not in self._scored:
            is_late = self.time_attr == "step" and report.step > self._first_stop + self._interval
            if is_late:
                self._missing = (
                    f"trial {report.trial} has got to step {report.step} with no {metric!r}"
                )

    def _add_member(self, created: facts.Created) -> None:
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
        """Note that a member runs to `meeting`, and drop outdated results from the ranking."""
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
            # In a round, all are compared with the same members, including the replaced ones.
            if not (self._replaced.pop(trial, None) and self.synch):
                self._ranking.discard(trial)
            if not self._positions:  # The trials of an extension start a new population.
                self._meeting, self._ranking = self._first_stop, Ranking()

    def decide(self, view: View, rng: Random) -> Decision | None:
        if warning := self._check_comparable():
            return warning
        for trial, reason in self._replaced.items():
            if trial not in self._leaving:
                return Stop(trial, reason)
        if waiting := view.waiting:
            if not waiting.resumable:
                raise SweepError(f"{self.name} {NEEDS_CHECKPOINTS}")
            return self._pause_for_round(waiting) if self.synch else self._judge(waiting, view, rng)
        if not view.has_room:
            return None
        if view.can_create:
            return Create()
        if self._needs_founders:
            # The space is used up, so the remaining founders are variations of earlier ones.
            founder = view.trial(rng.choice(self._founders))
            return Create(self._customised(self._explore(founder, rng)))
        return self._serve_round(view, rng) if self.synch else self._serve()

    @property
    def _needs_founders(self) -> bool:
        """True if the population has started, but has fewer founders than it should."""
        return 0 < len(self._founders) < (self._size or 0)

    def _check_comparable(self) -> Warn | None:
        """Return a warning if trials can't be compared. Under `require_attrs`, it may raise."""
        if self._missing and self.require_attrs:
            fix = "Report it, or set `require_attrs` to false"
            raise SweepError(f"{self.name} can't compare trials: {self._missing}. {fix}.")
        if self._has_warned:
            return None
        if self._missing:
            return Warn(f"{self.name} ignores some reports: {self._missing}.")
        has_missed = self._has_completed and not self._has_judged
        if has_missed and self.time_attr == "step" and not self.warning:
            return Warn(
                f"{self.name} has had nothing to compare: a trial ended before its first interval. "
                "Report the objective, with a `state`, at each step."
            )
        return None

    # Asynchronous

    def _judge(self, trial: TrialState, view: View, rng: Random) -> Decision:
        """Replace, pause or continue a member that has finished an interval."""
        top, bottom = self._quantiles()
        if trial.id in bottom and (child := self._exploit(trial, top, view, rng)):
            return child
        behind = sum(self._idle.loss(other) <= trial.position for other in self._idle)
        if self._needs_founders or behind > len(self._leaving):
            return Suspend(trial.id, f"it gave another member its turn at {self._where(trial)}")
        # Any member may be among the best by the time another arrives, so each keeps a checkpoint.
        return Run(trial.id, trial.position + self._interval, save=True)

    def _serve(self) -> Run | None:
        """Run the least trained idle member for an interval, if there is one."""
        if not self._idle:
            return None
        trial = self._idle[0]
        return Run(trial, max(self._positions[trial] + self._interval, self._first_stop))

    # Synchronous

    def _pause_for_round(self, trial: TrialState) -> Suspend:
        return Suspend(trial.id, f"it waits at {self._where(trial)} for the other members")

    def _serve_round(self, view: View, rng: Random) -> Decision | None:
        """Run a member to the comparison. Once all are there, replace the worst and go on."""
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
        """Return the best members and the worst. One that diverged is always among the worst."""
        members = list(self._ranking)
        sound = self._ranking.count_below(math.inf)
        size = min(math.ceil(sound * self.quantile_fraction), sound // 2)
        return members[: min(max(size, 1), sound)], members[sound - size :]

    def _exploit(self, trial: TrialState, top: list[int], view: View, rng: Random) -> Create | None:
        """Replace the trial with a child of a better one in `top`. Return None if none can be."""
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
        """Tell whether the trial is still a member, and has a checkpoint with a finite score."""
        if trial.latest is None or trial.status in ENDED or trial.id in self._replaced:
            return False
        return as_score(trial.latest.metrics.get(self._objective.metric)) is not None

    def _customised(self, config: Config) -> Config:
        """Return the config after `custom_explore_fn`, if there is one, has changed it."""
        customise: Callable[[Config], object] | None = self.custom_explore_fn
        if customise is None:
            return config
        if not isinstance(customised := customise(copied(config)), dict):
            raise SweepError("`custom_explore_fn` must return the config.")
        return customised

    def _changes(self, donor: TrialState, config: Config) -> str:
        """Format how a child's config differs from its donor's, such as ", with lr 0.1"."""
        before, after = (
            flatten(compared, self.context.space.paths) for compared in (donor.config, config)
        )
        changed = [
            f"{name} {_brief(value)}" for name, value in after.items() if before.get(name) != value
        ]
        return f", with {', '.join(changed)}" if changed else ""


@dataclass(kw_only=True)
class Pbt(PopulationScheduler):
    """A population whose children get randomly scaled or redrawn copies of their donor's values."""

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
            self._mutations = _read_mutations(self.hyperparam_mutations or (), self.context.space)
            self._refuse_length_change(self._mutations)

    def _explore(self, donor: TrialState, rng: Random) -> Config:
        def change(values: dict[str, Json]) -> dict[str, Json]:
            mutations = (
                (name, mutation) for name, mutation in self._mutations.items() if name in values
            )
            return {name: self._mutate(values[name], mutation, rng) for name, mutation in mutations}

        return vary(donor.config, self.context.space, rng, change)

    def _mutate(self, value: Json, mutation: Mutation, rng: Random) -> Json:
        """Return a value that is redrawn, multiplied by a factor, or next in a list."""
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


def _brief(value: Json) -> str:
    return format_number(value) if isinstance(value, float) else str(value)


def _read_mutations(value: object, space: Space) -> dict[str, Mutation]:
    """Parse `hyperparam_mutations` into a mutation for each dotted name.

    It is a list of names in the space, or a mapping of names to parameters or functions.
    """
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        return {str(name): domain_of(str(name), space) for name in value}
    if not isinstance(value, Mapping):
        raise InputError(f"must be a list of parameters' names, or a mapping, not {value!r}.")
    entries = dict(dotted(value))
    try:
        mutation_space = Space(
            {name: entry for name, entry in entries.items() if not callable(entry)}
        )
    except InputError as error:
        error.key = error.key[1:]
        raise
    space.objects.update(mutation_space.objects)
    mutations: dict[str, Mutation] = {
        name: domain_of(name, mutation_space) for name in mutation_space.names
    }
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
    """Return the space's parameter with this dotted name, or raise `InputError`."""
    if name not in space.names:
        raise InputError(unknown("parameter", name, space.names))
    return space.block.leaves[space.names.index(name)]


def domain_of(name: str, space: Space) -> Scalar:
    """Return the range or choice with this dotted name, or raise `InputError`."""
    domain = leaf_of(name, space).domain
    if not isinstance(domain, Scalar) or isinstance(domain, Constant):
        raise InputError(f"{name!r} is not a range or a choice, so it has no other values.")
    return domain


def dotted(entries: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the entries of nested mappings, each with its dotted name."""
    for name, entry in entries.items():
        if isinstance(entry, Mapping):
            yield from dotted(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def vary(
    config: Config, space: Space, rng: Random, change: Callable[[dict[str, Json]], dict[str, Json]]
) -> Config:
    """Return the config with the values that `change` gives, by dotted name.

    `change` is called again while the result breaks a constraint. If no allowed result is found,
    the config is returned as it was.
    """
    values = flatten(config, space.paths)
    for _ in range(_TRIES):
        point = [rng.random() for _ in range(space.dimensions)]
        changed = change(values)
        if space.allows(varied := space.reconcile(values | changed, point)):
            return varied

    # Random draws never meet an equality, so move the changed parameters until the constraints
    # hold.
    def config_at(point: Point) -> Config:
        drawn = flatten(space.decode(point), space.paths)
        moved = {name: drawn[name] for name in changed if name in drawn}
        return space.reconcile(values | moved, point)

    start = [rng.random() if share is None else share for share in space.encode(varied)]
    found = Region(space, config_at).repair(start, rng)
    return config_at(found) if found and space.allows(config_at(found)) else config


def _scaled(value: float, factor: float) -> float:
    """Multiply a value that has no bounds by a factor. A whole number moves by at least one."""
    if isinstance(value, float):
        return float(f"{value * factor:.12g}")
    change = value * (factor - 1)
    return value + (round(change) or (change > 0) - (change < 0))
