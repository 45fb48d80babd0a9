"""Compares a trial that was paused and resumed with one that ran straight, for `tunery check`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from tunery.model.values import Step

Verdict = Literal["same", "differs", "random", "starts_over", "ends", "other_steps"]
"""What resuming did.

- `same`: it gave the values of the straight run.
- `differs`: it gave others, although the two runs agreed before the pause.
- `random`: it gave others, and the two runs differed before the pause too.
- `starts_over`: it trained from the beginning.
- `ends`: it gave no new step, although the straight run did.
- `other_steps`: it gave only steps that the straight run did not.
"""

_CLEARLY = 3
"""A distance counts as clearly smaller than another if it is smaller by this factor."""


@dataclass(frozen=True)
class Reading:
    """The objective at one step. A script's reading also has the line that it came from."""

    step: Step
    value: float | None
    line: str = ""
    counters: dict[str, float] = field(default_factory=dict)


def judge(
    before: Sequence[Reading], after: Sequence[Reading], straight: Sequence[Reading], saved: Step
) -> Verdict:
    """Say what resuming did.

    Args:
        before: The readings up to the pause.
        after: The readings after resuming.
        straight: The readings of the run that was not paused.
        saved: The step of the checkpoint.
    """
    expected = {reading.step: reading for reading in straight}
    if any(reading.step < saved for reading in after):
        return "starts_over"
    if not (new := [reading for reading in after if reading.step > saved]):
        return "ends"
    if not (shared := [reading for reading in new if reading.step in expected]):
        return "starts_over" if _distance(new[:1], before) == 0 else "other_steps"
    to_straight = _distance(shared, [expected[reading.step] for reading in shared])
    if to_straight == 0:
        return "same"
    early = [reading for reading in before if reading.step in expected and reading.step <= saved]
    noise = _distance(early, [expected[reading.step] for reading in early])
    to_start = _distance(new, before)
    # Counters alone prove nothing, since Keras counts its epochs from 1 again after loading.
    first = before[0].counters
    counts_anew = bool(first) and new[0].counters == first and to_start < to_straight
    is_near_start = noise > 0 and max(noise, to_start) * _CLEARLY < to_straight
    if _distance(new[:1], before) == 0 or counts_anew or is_near_start:
        return "starts_over"
    return "random" if noise else "differs"


def _distance(readings: Sequence[Reading], others: Sequence[Reading]) -> float:
    """Return the mean difference between the values of two runs, in order. NaN equals NaN."""
    pairs = [(one.value, other.value) for one, other in zip(readings, others, strict=False)]
    differences = (
        0 if a == b or (a != a and b != b) else abs((a or 0) - (b or 0)) for a, b in pairs
    )
    return fmean(differences) if pairs else 0
