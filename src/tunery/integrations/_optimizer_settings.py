"""Lets a new config win over what restored torch optimizers and LR schedulers remember.

No parameter's name is needed: a setting has changed if this attempt's code built it differently
than the code that wrote the checkpoint did.
"""

import copy
from collections.abc import Sequence
from typing import Any

Settings = dict[str, list[Any]]


def settings_of(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> Settings:
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in _groups_of(optimizers)
    ]
    return copy.deepcopy({"groups": groups, "schedules": [s.state_dict() for s in schedulers]})


def apply_changes(
    optimizers: Sequence[Any], schedulers: Sequence[Any], then: Settings, now: Settings
) -> None:
    """`then` and `now` are the settings as built, before any training or restoring."""
    # Groups that were added during the training have nothing to be compared with.
    for group, old, new in zip(_groups_of(optimizers), then["groups"], now["groups"], strict=False):
        for key in old.keys() & new.keys() & group.keys() - {"lr"}:
            group[key] = _merged(group[key], old[key], new[key])
        old_base, new_base = _base_rate(old), _base_rate(new)
        if old_base != new_base:
            # Scaled, so that a warm-up or a decay keeps its place.
            group["lr"] = group["lr"] / old_base * new_base if old_base else new["lr"]
    for scheduler, old, new in zip(schedulers, then["schedules"], now["schedules"], strict=False):
        if _differ(old, new):
            state = _merged(scheduler.state_dict(), old, new)
            if "_last_lr" in state:
                state["_last_lr"] = [group["lr"] for group in scheduler.optimizer.param_groups]
            scheduler.load_state_dict(state)


def _groups_of(optimizers: Sequence[Any]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _base_rate(group: dict[str, Any]) -> float:
    return float(group.get("max_lr") or group.get("initial_lr") or group.get("lr") or 0)


def _merged(restored: Any, old: Any, new: Any) -> Any:
    if type(restored) is type(old) is type(new) is dict:
        shared = restored.keys() & old.keys() & new.keys()
        return restored | {key: _merged(restored[key], old[key], new[key]) for key in shared}
    if type(restored) is type(old) is type(new) is list and len(restored) == len(old) == len(new):
        return [_merged(*each) for each in zip(restored, old, new, strict=True)]
    return copy.deepcopy(new) if _differ(old, new) else restored


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() != new.keys() or any(_differ(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(_differ, old, new))
    if hasattr(old, "tolist") and hasattr(new, "tolist"):
        return _differ(old.tolist(), new.tolist())
    # Other objects are unequal to their own copies, and would be reset at each pause.
    return isinstance(new, int | float | str | None) and bool(old != new)
