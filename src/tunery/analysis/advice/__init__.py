"""Plain advice on a sweep, given only where its data supports it."""

from typing import TYPE_CHECKING

from tunery.analysis.advice.bounds import at_bounds
from tunery.analysis.advice.early_ranks import misleading_early_ranks
from tunery.analysis.advice.evidence import History
from tunery.analysis.advice.noise import within_noise
from tunery.analysis.ranking import leaders

if TYPE_CHECKING:
    from tunery.engine.sweep_state import SweepState


def advice_on(sweep_state: "SweepState", history: History) -> list[str]:
    """Sentences. It reads at most a few hundred histories.

    There is none where objectives are traded off, or for a population, whose members are copies
    of one another and have had many configs.
    """
    spec = sweep_state.spec
    if len(spec.objectives) != 1 or sweep_state.children:
        return []
    settled = [trial for trial in sweep_state.trials if trial.status not in ("pending", "running")]
    sound = [trial for trial in settled if trial.status != "failed" and trial.score is not None]
    lost = [trial for trial in settled if trial.status == "failed" or trial.score is None]
    ranked = leaders(sound, spec, len(sound))
    return [
        *at_bounds(ranked, lost, spec),
        *misleading_early_ranks(sound, spec, history),
        *within_noise(ranked, spec, history),
    ]
