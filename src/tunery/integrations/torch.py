"""Helpers for PyTorch. Importing them does not import it."""

import atexit
import bisect
import math
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunery.model.errors import InputError
from tunery.numerics.goodput import best_batch, gain
from tunery.worker import calls

__all__ = ["AdaptiveBatches", "Batches", "distribute", "set_lr"]

# In a parameter group, so that it travels with a pickle and with a state dict alike.
_APPLIED = "tunery_lr"

# Wherever torch keeps a rate. Some schedules go on from the group's `lr`, others work it out
# afresh from the rest, and SequentialLR turns from one kind to the other, so all must change.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "_last_lr")

# In a parameter group, so that it travels with a pickle and with a state dict alike.
_MEMORY = "tunery_batches"
_SMOOTHING = 0.999
_MAX_NOISE = 1e9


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


def distribute(model: Any, backend: str | None = None, **options: Any) -> Any:
    """Joins the trial's other replicas, and returns the model in a `DistributedDataParallel`.

    Put the model on its device first: the backend is NCCL for a GPU, and otherwise gloo. `options`
    go to the wrapper. Train through the wrapper, but evaluate and save the model itself.

    In a trial without `replicas`, or outside a sweep, the process is a group by itself.
    """
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    if not dist.is_initialized():
        backend = backend or ("nccl" if any(p.is_cuda for p in model.parameters()) else "gloo")
        if "WORLD_SIZE" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave_group)
    return DistributedDataParallel(model, **options)


def _leave_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


class Batches:
    """Splits each global batch of a dataset among the replicas, the same batches for any number.

    `parallel` is what `distribute` returned. Each replica's gradient is weighted by its share, so
    a loss that is a mean over the samples gives the whole batch's gradient however unevenly it
    divides. `options` go to the `DataLoader`.
    """

    def __init__(
        self, parallel: Any, dataset: Any, batch_size: int, *, shuffle: bool = True, **options: Any
    ) -> None:
        if not hasattr(parallel, "register_comm_hook"):
            raise InputError(
                f"{type(self).__name__} needs the result of distribute(model), "
                f"not a {type(parallel).__name__}."
            )
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise InputError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}.")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"a {type(dataset).__name__} can't be split by position. Give a dataset with a "
                "length and an index, such as a TensorDataset."
            )
        self._dataset = dataset
        self._size = int(batch_size)
        self._shuffle = shuffle
        self._drops_last = options.pop("drop_last", False)
        self._options = options
        self._group = parallel.process_group
        self._rank, self._replicas = self._group.rank(), self._group.size()
        self._weight = 1 / self._replicas

        # torch checks the hook's annotations against its own classes, so it must have none.
        parallel.register_comm_hook(None, lambda _, bucket: self._reduce(bucket))

    def epoch(self, number: int) -> Iterator[Any]:
        """This replica's part of each batch. The trial's seed and `number` settle the order."""
        import torch
        from torch.utils.data import DataLoader

        # Not the global generator, which each replica draws from at a pace of its own.
        seed = random.Random(f"{calls.trial().seed} {number}").getrandbits(62)
        generator = torch.Generator().manual_seed(seed)
        count, size = len(self._dataset), self._next_size()
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        batches = [each for each in order.split(size) if len(each) == size or not self._drops_last]
        shares = [batch[self._rank :: self._replicas].tolist() for batch in batches]
        # One with no share still has to join in the exchange, so it takes a sample of no weight.
        loader = DataLoader(
            self._dataset,
            batch_sampler=[share or [0] for share in shares],
            generator=generator.manual_seed(seed + 1 + self._rank),
            **self._options,
        )
        try:
            for batch, share, loaded in zip(batches, shares, loader, strict=True):
                self._weight = len(share) / len(batch)
                yield loaded
                self._after_update(len(batch))
        finally:
            self._weight = 1 / self._replicas

    def _next_size(self) -> int:
        return self._size

    def _after_update(self, samples: int) -> None:
        pass

    def _reduce(self, bucket: Any) -> Any:
        import torch.distributed as dist

        work = dist.all_reduce(bucket.buffer().mul_(self._weight), group=self._group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])


class AdaptiveBatches(Batches):
    """`Batches` whose size is chosen before each epoch, from `batch_size` up to `most`.

    It takes the size with the best goodput, going by the gradient noise and the time of an update,
    and multiplies the learning rate of each `optimizer.step()` by AdaScale's gain. What it has
    learned is kept in the optimizer, so restore that first. Report `metrics` with your own.
    """

    def __init__(
        self,
        parallel: Any,
        dataset: Any,
        batch_size: int,
        *,
        optimizer: Any,
        most: int,
        shuffle: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(parallel, dataset, batch_size, shuffle=shuffle, **options)
        if not hasattr(most, "__index__") or most < batch_size:
            raise InputError(f"`most` must be a whole number, {batch_size} or more, not {most!r}.")
        self._first, self._most = self._size, min(int(most), len(dataset))
        self._optimizer = optimizer
        self._device = parallel.device
        self._rates: list[Any] = []
        self._own_squares: list[Any] = []
        self._mean_squares: list[Any] = []
        self._changes: list[Any] = []
        self._earlier: dict[Any, Any] = {}
        """A lone replica's last gradient, by parameter."""
        self._earlier_samples = 0
        self._seconds: list[float] = []
        self._clock = 0.0
        optimizer.register_step_pre_hook(self._raise_rates)
        optimizer.register_step_post_hook(self._restore_rates)

    @property
    def metrics(self) -> dict[str, float]:
        """`noise_scale`, in samples, and the `batch_size` of the last epoch."""
        return {"noise_scale": self._noise, "batch_size": self._memory["size"]}

    @property
    def _memory(self) -> dict[str, Any]:
        group = self._optimizer.param_groups[0]
        # Under PBT, a donor may have begun with another size.
        if group.get(_MEMORY, {}).get("first") != self._first:
            sums = {"signal": 0.0, "variance": 0.0}
            group[_MEMORY] = {"first": self._first, "size": self._first, "seconds": {}, **sums}
        memory: dict[str, Any] = group[_MEMORY]
        return memory

    @property
    def _noise(self) -> float:
        """The two moving averages began at zero together, so their ratio has no bias from that."""
        signal, variance = self._memory["signal"], self._memory["variance"]
        return float(variance / max(signal, variance / _MAX_NOISE)) if variance > 0 else 0.0

    # The size

    def _next_size(self) -> int:
        import torch
        import torch.distributed as dist

        memory = self._memory
        size = memory["size"]
        if timings := memory["seconds"].get(self._replicas):
            # A step at a time, since the cost of a size that hasn't been tried is a guess.
            most = min(self._most, 2 * size)
            size = best_batch(self._noise, self._first, size, most, _time_of_update(timings))
        # Each has timings of its own, and rank 0's decide.
        chosen = torch.tensor(size, device=self._device)
        dist.broadcast(chosen, dist.get_global_rank(self._group, 0), group=self._group)
        memory["size"] = int(chosen)
        self._seconds, self._clock = [], time.perf_counter()
        return int(chosen)

    def _time_update(self, samples: int) -> None:
        began, self._clock = self._clock, time.perf_counter()
        if samples == self._memory["size"]:
            bisect.insort(self._seconds, self._clock - began)
            timings = self._memory["seconds"].setdefault(self._replicas, {})
            timings[samples] = self._seconds[len(self._seconds) // 2]

    # The noise

    def _reduce(self, bucket: Any) -> Any:
        self._own_squares.append(_square(bucket.buffer()))
        if self._replicas > 1:
            return super()._reduce(bucket).then(self._note_mean)
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if parameter in self._earlier:
                self._changes.append(_square(gradient - self._earlier[parameter]))
            self._earlier[parameter] = gradient.clone()
        return super()._reduce(bucket)

    def _note_mean(self, reduced: Any) -> Any:
        self._mean_squares.append(_square(reduced.value()))
        return reduced.value()

    def _after_update(self, samples: int) -> None:
        if self._own_squares:
            measure = self._across_replicas if self._replicas > 1 else self._across_updates
            if estimate := measure(samples):
                self._learn(samples, *estimate)
        self._own_squares, self._mean_squares, self._changes = [], [], []
        self._time_update(samples)

    def _across_replicas(self, samples: int) -> tuple[float, float] | None:
        """One sample's variance, and the squared norm of the whole batch's gradient."""
        import torch
        import torch.distributed as dist

        parts = sum(self._own_squares) * self._weight, sum(self._mean_squares) / self._replicas
        dist.all_reduce(squares := torch.stack(parts), group=self._group)
        of_parts, of_whole = squares.tolist()
        count = min(self._replicas, samples)
        return ((of_parts - of_whole) * samples / (count - 1), of_whole) if count > 1 else None

    def _across_updates(self, samples: int) -> tuple[float, float] | None:
        earlier, self._earlier_samples = self._earlier_samples, samples
        if not (earlier and self._changes):
            return None
        variance = float(sum(self._changes)) / (1 / earlier + 1 / samples)
        return variance, float(sum(self._own_squares))

    def _learn(self, samples: int, variance: float, square: float) -> None:
        if not math.isfinite(variance + square):
            return  # An overflow in mixed precision, whose update is skipped too.
        memory, kept = self._memory, _SMOOTHING ** (samples / self._first)
        for name, value in (("signal", square - variance / samples), ("variance", variance)):
            memory[name] = kept * memory[name] + (1 - kept) * value

    # The gain. It is there only during a step, so schedules and checkpoints never see it.

    def _raise_rates(self, optimizer: Any, *_: object) -> None:
        factor = gain(self._noise, self._first, self._memory["size"])
        self._rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    def _restore_rates(self, optimizer: Any, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate


def _square(gradient: Any) -> Any:
    return gradient.float().square().sum()


def _time_of_update(timings: Mapping[int, float]) -> Callable[[int], float]:
    """A line through the sizes that were tried. With only one, others are taken to cost no more."""
    sizes, seconds = list(timings), list(timings.values())
    slope = max(statistics.linear_regression(sizes, seconds).slope, 0) if len(sizes) > 1 else 0
    base = max(statistics.fmean(seconds) - slope * statistics.fmean(sizes), 0)
    return lambda size: base + slope * size
