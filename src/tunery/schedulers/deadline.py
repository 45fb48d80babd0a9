"""Whether the `timeout` or the `budget` leaves only just enough to train a trial in full."""

from tunery.model.interfaces import View
from tunery.model.trials import TrialState
from tunery.model.values import Step

# A slot may not be free at once, and the first steps say only so much of the pace.
_CAUTION = 2


def presses(trial: TrialState, end: Step | None, view: View) -> bool:
    """Tell whether the trial must go on now, if it is to reach `end` at all."""
    if end is None or not trial.position:
        return False
    left, needed = view.left, trial.seconds_at(view.now) * (end / trial.position - 1)
    if left.seconds < _CAUTION * needed or left.worker_seconds < _CAUTION * needed * view.slots:
        return True
    return lacks_trainings(trial, end, view)


def lacks_trainings(trial: TrialState, end: Step | None, view: View) -> bool:
    """Tell whether the next grants, of a training at most for each slot, could leave too little."""
    return end is not None and view.left.trainings < 1 - trial.position / end + view.slots
