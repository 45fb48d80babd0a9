"""Helpers for PyTorch. Importing them does not import it."""

import math
from collections.abc import Iterator
from typing import Any

from tunery.integrations._torch_replicas import AdaptiveBatches, Batches, distribute
from tunery.model.errors import InputError

__all__ = ["AdaptiveBatches", "Batches", "distribute", "set_lr"]

# In a parameter group, so that it travels with a pickle and with a state dict alike.
_APPLIED = "tunery_lr"

# Wherever torch keeps a rate. Some schedules go on from the group's `lr`, others work it out
# afresh from the rest, and SequentialLR turns from one kind to the other, so all must change.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "_last_lr")


def set_lr(optimizer: Any, lr: float, scheduler: Any = None) -> None:
    """Gives an optimizer and its LR scheduler (or a list of them) a new base learning rate.

    Restored ones keep the rate that they were saved with, which under PBT is the donor's. Call
    this before the training loop, after any restoring, and on a fresh start too.

    Every rate is scaled by one factor, floors such as `eta_min` included, so the schedule keeps its
    place and shape, and parameter groups keep their ratios. An unchanged `lr` changes no rate.

    The first call settles what `lr` stands for: whichever base or peak rate already equals it, or
    else the first group's base rate (its `max_lr`, under OneCycleLR and CyclicLR).
    """
    new = float(lr)
    if not 0 < new < math.inf:
        raise InputError(f"set_lr needs a finite learning rate above 0, not {lr!r}.")
    groups = optimizer.param_groups
    schedulers = list({id(each): each for each in _unnested(scheduler)}.values())
    if any(each.optimizer.param_groups is not groups for each in schedulers):
        raise InputError(
            "set_lr was given the scheduler of another optimizer. Save and restore the two "
            "together, as in state=(model, optimizer, scheduler)."
        )
    old = groups[0].get(_APPLIED) or _built_with(groups, schedulers, new)
    if old != new:
        _rescale(optimizer, schedulers, old, new)
    groups[0][_APPLIED] = new


def _unnested(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, list | tuple):
        for each in scheduler:
            yield from _unnested(each)
    elif scheduler is not None:
        yield scheduler
        yield from _unnested(getattr(scheduler, "_schedulers", None))


def _built_with(groups: list[dict[str, Any]], schedulers: list[Any], new: float) -> float:
    """The rate that `new` takes the place of, in an optimizer that `set_lr` has not seen."""
    if "initial_lr" not in groups[0] and any(each.last_epoch > 0 for each in schedulers):
        raise InputError(
            f"{type(schedulers[0]).__name__} doesn't remember the learning rate that it began "
            "with. Call set_lr on a fresh start too, before the training loop."
        )
    rates = [
        *(peak for each in schedulers for peak in getattr(each, "max_lrs", ())),
        *(group["max_lr"] for group in groups if "max_lr" in group),
        *(group.get("initial_lr", group["lr"]) for group in groups),
    ]
    # A tensor compares in its own precision, in which 0.1 is still 0.1.
    if any(rate == new for rate in rates):
        return new
    if not any(rates):
        raise InputError("set_lr can't scale a rate of 0. Build the optimizer with one above 0.")
    return float(next(filter(None, rates)))


def _rescale(optimizer: Any, schedulers: list[Any], old: float, new: float) -> None:
    def scaled(rate: Any) -> Any:
        if isinstance(rate, list):
            return [scaled(each) for each in rate]
        # In this order `old` becomes exactly `new`.
        value = float(rate) / old * new
        return rate.clone().fill_(value) if _is_tensor(rate) else value

    holders: list[tuple[dict[str, Any], tuple[str, ...]]]
    holders = [(group, _GROUP_RATES) for group in optimizer.param_groups]
    holders += [(vars(each), _SCHEDULER_RATES) for each in schedulers]
    # For groups that are added later. A state dict leaves it out, so it may be the new one already.
    if optimizer.defaults.get("lr") == old:
        holders.append((optimizer.defaults, ("lr",)))

    # All are read before any is written, since groups can share one tensor.
    updates = [
        (holder, key, scaled(holder[key]))
        for holder, keys in holders
        for key in keys
        if holder.get(key) is not None
    ]
    for holder, key, rate in updates:
        if key == "lr" and _is_tensor(rate):
            holder[key].copy_(rate)  # A compiled or captured step holds on to this very tensor.
        else:
            holder[key] = rate


def _is_tensor(rate: object) -> bool:
    return hasattr(rate, "fill_")
