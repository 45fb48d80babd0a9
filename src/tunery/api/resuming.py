"""What running again on the same path means, given what has changed since."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from tunery.api.scheduler_choice import POPULATIONS
from tunery.engine.sweep_state import SweepState
from tunery.model.errors import FolderError
from tunery.model.options import Options
from tunery.model.spec import Spec, aim_of
from tunery.model.trials import ENDED
from tunery.targets.comparing import compare

_MOST_SHOWN = 3
# With any of these changed, old scores and new ones could not be compared.
_IDENTITY: dict[str, Callable[[Spec], object]] = {
    "target": lambda spec: spec.target.name,
    "objective": lambda spec: aim_of(spec.objectives) if spec.objectives else "none",
    "`score`": lambda spec: spec.score,
    "`max_steps`": lambda spec: str(spec.length or spec.max_steps or "none"),
    "scheduler": lambda spec: spec.scheduler.name,
}


def resumed_spec(sweep_state: SweepState, new: Spec, options: Options, folder: Path) -> Spec | None:
    """Returns the spec to go on with, or None if the old sweep is set aside.

    Raises if it may be neither continued nor set aside.
    """
    target, edits = compare(sweep_state.spec.target, sweep_state.code, new.target)
    if _starts_anew(sweep_state, new, edits, options, folder):
        return None
    return replace(new, target=target)


def _starts_anew(
    sweep_state: SweepState, new: Spec, edits: list[str], options: Options, folder: Path
) -> bool:
    old = sweep_state.spec
    # An argument that a later release has added is no difference.
    arguments = [key for key in old.scheduler.arguments if key != "require_attrs"]
    is_edited = (old.space, old.constraints) != (new.space, new.constraints)
    identity = _IDENTITY | {f"scheduler `{k}`": _argument(k) for k in arguments}
    differences = [name for name, read in identity.items() if read(old) != read(new)]
    if not sweep_state.has_results:
        # There is nothing to protect, and the old configs may be why nothing worked.
        # Failures run again in any case. Trials that ended with NaN would not.
        has_nan = sweep_state.counts["completed"] or sweep_state.counts["stopped"]
        return bool(differences or is_edited or (has_nan and edits))
    _check_repeats(old, new, folder)
    is_set_aside = options.on_change == "fresh" and bool(edits)
    if not (is_set_aside or options.on_change == "continue"):
        _check_storage(sweep_state, new, folder)
    if differences:
        name, read = differences[0], identity[differences[0]]
        raise FolderError(
            f"{folder} holds a sweep with another {name}: {read(old)}, not {read(new)}. "
            "Nothing was changed. Give another `path`, with `warm_start` set to this one to learn "
            "from it; or use `fresh` to set the old sweep aside."
        )
    is_unfinished = any(trial.status not in ENDED for trial in sweep_state.trials)
    if is_edited and is_unfinished and old.scheduler.name in POPULATIONS:
        raise FolderError(
            f"the population in {folder} is half trained, and its members' configs are those of "
            "another space. Nothing was changed. Undo the edit until it has finished, give "
            "another `path`, or use `fresh` to set it aside."
        )
    if not edits or options.on_change == "continue":
        return False
    if is_set_aside:
        return True
    more = f" and {len(edits) - _MOST_SHOWN} more" if len(edits) > _MOST_SHOWN else ""
    where = f" ({', '.join(edits[:_MOST_SHOWN])}{more})" if old.target.parts else ""
    raise FolderError(
        f"the code or the command of {new.target.name} has changed since the trials in {folder} "
        f"ran{where}, so old and new scores may not be comparable. Set `on_change` (--on-change) "
        "to `continue` to keep them together, or to `fresh` to set the old ones aside."
    )


def _check_repeats(old: Spec, new: Spec, folder: Path) -> None:
    """It may be raised, and earlier configs then get their further runs."""
    mend = "give another `path`, with `warm_start` set to this one; or use `fresh`."
    if new.repeats < old.repeats:
        raise FolderError(
            f"{folder} holds a sweep with `repeats` of {old.repeats}, not {new.repeats}, and with "
            f"fewer runs a lucky config could beat its others. Nothing was changed. Keep it; "
            f"or {mend}"
        )
    if new.repeats > old.repeats and new.scheduler.automatic and old.scheduler.name != "fifo":
        raise FolderError(
            f"{folder} holds a sweep that stopped trials early, and with `repeats` all would run "
            f"in full. Nothing was changed. To repeat its best configs, {mend}"
        )


def _check_storage(sweep_state: SweepState, new: Spec, folder: Path) -> None:
    old = sweep_state.spec.storage
    if old is None or (new.storage and new.storage.url == old.url):
        return
    if not all((folder / path).exists() for path in sweep_state.holders):
        raise FolderError(
            f"some checkpoints of {folder} are only in {old.url}. Nothing was changed. Set "
            "`storage` to that. If they are lost, set `on_change` to `continue`."
        )


def _argument(key: str) -> Callable[[Spec], object]:
    return lambda spec: spec.scheduler.arguments.get(key)
