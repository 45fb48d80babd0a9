"""Checks, for a `Plan`, that options which are each valid also work together."""

from tunery.model.errors import InputError
from tunery.model.options import Options
from tunery.model.resources import Demand
from tunery.model.spec import Algorithm, Stopping
from tunery.model.units import counted
from tunery.model.user_values import accepts


def check_can_draw(search: Algorithm, scheduler: Algorithm) -> None:
    """Raise if a sweep without a space has an algorithm that needs declared parameters."""
    if not search.follows_draws:
        cause = f"the search {search.name} knows only declared parameters"
    elif scheduler.name in ("pbt", "pb2"):
        cause = f"{scheduler.name} changes only declared parameters"
    else:
        return
    raise InputError(
        f"there is none, and {cause}. Declare them in `space`. tn.suggest then returns "
        "their values.",
        ("space",),
    )


def check_budget(options: Options, demand: Demand) -> None:
    """Raise if the budget counts GPU hours, and the trials ask for no GPU."""
    if options.budget and options.budget.gpu_hours and not demand.recorded.get("gpus"):
        raise InputError(
            "trials ask for no GPU, so none would be counted. Set `resources` to {gpus: 1} or a "
            "fraction, or use `hours`.",
            ("budget", "gpu_hours"),
        )


def check_confirm(options: Options, changes_on_another_clock: bool) -> None:
    """Raise if the `confirm` option can't work with the other options."""
    if (confirm := options.confirm) is None:
        return
    runs = confirm.most_runs(has_baseline=bool(options.initial))
    if not options.objectives:
        cause = "it compares configs by a metric. Set `minimize` or `maximize`."
    elif changes_on_another_clock:
        cause = (
            "a population's schedule can be repeated only if its `time_attr` is `step`. "
            "Set that, or remove `confirm`."
        )
    elif options.budget and (trainings := options.budget.trainings) and trainings < runs + 1:
        cause = (
            f"its {runs} fresh runs are part of the budget of {counted(trainings, 'training')}, "
            "and would leave none for the search. Raise the budget, or lower `top` or `seeds`."
        )
    else:
        return
    raise InputError(cause, ("confirm",))


def check_stop(options: Options, is_population: bool) -> None:
    """Raise if the `stop` option can't work with the other options."""
    if callable(stop := options.stop):
        if not accepts(stop, 1, {}):
            fix = "Write `def stop(trial_id, metrics):`, and return true to stop that trial."
            raise InputError(f"it is called with two arguments. {fix}", ("stop",))
    elif stop != Stopping() and not options.objectives:
        raise InputError("these rules watch a metric. Set `minimize` or `maximize`.", ("stop",))
    elif stop.target is not None and len(options.objectives) > 1:
        fix = "Use `plateau`, which watches the Pareto front."
        raise InputError(
            f"it is one score, and there are several objectives. {fix}", ("stop", "target")
        )
    elif stop.plateau and is_population:
        fix = "Use `target` or `trial_plateau`."
        raise InputError(f"a population trains as one, so it has none. {fix}", ("stop", "plateau"))
