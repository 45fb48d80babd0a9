"""Helpers for PyTorch: changing a restored learning rate, and training on several replicas.

Importing this module does not import torch.
"""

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

# The key for the last `lr` that `set_lr` was given. It is stored in a parameter group, so that both
# a pickle and a state dict keep it.
_LAST_LR_KEY = "tunery_lr"

# Every place where torch keeps a rate. All must change: some schedules continue from the group's
# `lr`, others compute it from the rest, and SequentialLR switches between the two kinds.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "_last_lr")

# The key for the measurements of `AdaptiveBatches`. They are in a parameter group for that reason
# too.
_STATE_KEY = "tunery_batches"
_SMOOTHING = 0.999
_MAX_NOISE = 1e9


def set_lr(optimizer: Any, lr: float, scheduler: Any = None) -> None:
    """Give an optimizer and its LR scheduler a new base learning rate, in place.

    A restored optimizer keeps the rate that it was saved with, which under PBT is the donor's. Call
    this before the training loop, after any restoring. Call it on a fresh start too.

    Every rate is scaled by one factor, including floors such as `eta_min`. So the schedule keeps
    its position and shape, and parameter groups keep their ratios. An unchanged `lr` changes no
    rate.

    The first call decides which rate `lr` refers to. It is any base or peak rate that already
    equals `lr`. If none does, it is the first group's base rate, or its `max_lr` under OneCycleLR
    and CyclicLR.

    Args:
        optimizer: A torch optimizer.
        lr: The new base learning rate. It must be finite and above 0.
        scheduler: The optimizer's LR scheduler, or a list of them. None if it has none.

    Example:
        ```python
        def train(config):
            model, optimizer, scheduler = tn.restore() or build(config)
            set_lr(optimizer, config["lr"], scheduler)
            for _ in tn.steps():
                loss = train_epoch(model, optimizer, scheduler)
                tn.report({"loss": loss}, state=(model, optimizer, scheduler))
        ```
    """
    new = float(lr)
    if not 0 < new < math.inf:
        raise InputError(f"set_lr needs a finite learning rate above 0, not {lr!r}.")
    groups = optimizer.param_groups
    schedulers = list({id(each): each for each in _all_schedulers(scheduler)}.values())
    if any(each.optimizer.param_groups is not groups for each in schedulers):
        raise InputError(
            "set_lr was given the scheduler of another optimizer. Save and restore the two "
            "together, as in state=(model, optimizer, scheduler)."
        )
    old = groups[0].get(_LAST_LR_KEY) or _original_rate(groups, schedulers, new)
    if old != new:
        _rescale(optimizer, schedulers, old, new)
    groups[0][_LAST_LR_KEY] = new


def _all_schedulers(scheduler: Any) -> Iterator[Any]:
    """Yield each scheduler, including those inside a list or inside another scheduler."""
    if isinstance(scheduler, list | tuple):
        for each in scheduler:
            yield from _all_schedulers(each)
    elif scheduler is not None:
        yield scheduler
        yield from _all_schedulers(getattr(scheduler, "_schedulers", None))


def _original_rate(groups: list[dict[str, Any]], schedulers: list[Any], new: float) -> float:
    """Return the rate that `new` replaces, in an optimizer that `set_lr` has not seen before."""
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
    """Multiply every learning rate in the optimizer and the schedulers by `new / old`."""

    def scaled(rate: Any) -> Any:
        if isinstance(rate, list):
            return [scaled(each) for each in rate]
        # In this order `old` becomes exactly `new`.
        value = float(rate) / old * new
        return rate.clone().fill_(value) if _is_tensor(rate) else value

    holders: list[tuple[dict[str, Any], tuple[str, ...]]]
    holders = [(group, _GROUP_RATES) for group in optimizer.param_groups]
    holders += [(vars(each), _SCHEDULER_RATES) for each in schedulers]
    # Groups that are added later use this default. A state dict leaves it out, so it may already be
    # the new rate.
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
            holder[key].copy_(rate)  # A compiled or captured step refers to this same tensor.
        else:
            holder[key] = rate


def _is_tensor(rate: object) -> bool:
    return hasattr(rate, "fill_")


def distribute(model: Any, backend: str | None = None, **options: Any) -> Any:
    """Connect to the trial's other replicas, and wrap a model for distributed training.

    Put the model on its device first. Train through the wrapper, but evaluate and save the model
    itself. In a trial without `replicas`, or outside a sweep, the process forms a group of one.

    Args:
        model: The torch module to train.
        backend: The backend of `torch.distributed`. None chooses NCCL for a model on a GPU, and
            otherwise gloo.
        **options: More arguments for `DistributedDataParallel`.

    Returns:
        The model, wrapped in a `DistributedDataParallel`.

    Example:
        ```python
        model = build_model(config)
        parallel = distribute(model)
        loss_fn(parallel(x), y).backward()
        ```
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
    """Splits each batch of a dataset among the replicas.

    The batches are the same for any number of replicas. Each replica's gradient is weighted by its
    share of the batch. So a loss that is a mean over the samples gives the whole batch's gradient,
    even if the shares are uneven.

    Args:
        parallel: The wrapped model that `distribute` returned.
        dataset: A dataset that has a length and can be indexed.
        batch_size: The number of samples in a batch, over all replicas.
        shuffle: Whether each epoch has a new random order.
        **options: More arguments for the `DataLoader`, such as `drop_last`.

    Example:
        ```python
        parallel = distribute(model)
        batches = Batches(parallel, dataset, batch_size=64)
        for epoch in tn.steps():
            for x, y in batches.epoch(epoch):
                optimizer.zero_grad()
                loss_fn(parallel(x), y).backward()
                optimizer.step()
        ```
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
        """Iterate over one epoch of the dataset.

        Args:
            number: The epoch's number. With the trial's seed, it decides the order of the samples.

        Yields:
            This replica's part of each batch.
        """
        import torch
        from torch.utils.data import DataLoader

        # Avoid the global generator, since each replica draws from it at its own pace.
        seed = random.Random(f"{calls.trial().seed} {number}").getrandbits(62)
        generator = torch.Generator().manual_seed(seed)
        count, size = len(self._dataset), self._next_size()
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        batches = [each for each in order.split(size) if len(each) == size or not self._drops_last]
        shares = [batch[self._rank :: self._replicas].tolist() for batch in batches]
        # A replica with no share must still join the all-reduce, so it gets a sample with weight 0.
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
        """Return the batch size for the next epoch."""
        return self._size

    def _after_update(self, samples: int) -> None:
        """Do nothing. A subclass can use this to measure the update on a batch of `samples`."""

    def _reduce(self, bucket: Any) -> Any:
        """Sum a bucket of gradients over the replicas, each weighted by its share of the batch."""
        import torch.distributed as dist

        work = dist.all_reduce(bucket.buffer().mul_(self._weight), group=self._group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])


class AdaptiveBatches(Batches):
    """`Batches` that choose their own size before each epoch.

    It picks the size with the best goodput, which is training progress per second. It estimates
    that from the gradient noise and the time of an update. In each `optimizer.step()`, it
    multiplies the learning rate by AdaScale's gain.

    Its measurements are stored in the optimizer, so restore the optimizer first.

    Args:
        parallel: The wrapped model that `distribute` returned.
        dataset: A dataset that has a length and can be indexed.
        batch_size: The first and smallest batch size, over all replicas.
        optimizer: The optimizer that trains the model.
        most: The largest batch size.
        shuffle: Whether each epoch has a new random order.
        **options: More arguments for the `DataLoader`.

    Example:
        ```python
        batches = AdaptiveBatches(parallel, dataset, 32, optimizer=optimizer, most=1024)
        for epoch in tn.steps():
            for x, y in batches.epoch(epoch):
                optimizer.zero_grad()
                loss_fn(parallel(x), y).backward()
                optimizer.step()
            tn.report({"loss": evaluate(model), **batches.metrics}, state=(model, optimizer))
        ```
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
        """The previous gradient of each parameter. It is kept only if there is one replica."""
        self._earlier_samples = 0
        self._seconds: list[float] = []
        self._clock = 0.0
        optimizer.register_step_pre_hook(self._raise_rates)
        optimizer.register_step_post_hook(self._restore_rates)

    @property
    def metrics(self) -> dict[str, float]:
        """The `noise_scale`, in samples, and the last epoch's `batch_size`, for `tn.report`."""
        return {"noise_scale": self._noise, "batch_size": self._state["size"]}

    @property
    def _state(self) -> dict[str, Any]:
        """The measurements so far, which are stored in the optimizer's first parameter group."""
        group = self._optimizer.param_groups[0]
        # Under PBT, a donor may have begun with another size.
        if group.get(_STATE_KEY, {}).get("first") != self._first:
            sums = {"signal": 0.0, "variance": 0.0}
            group[_STATE_KEY] = {"first": self._first, "size": self._first, "seconds": {}, **sums}
        state: dict[str, Any] = group[_STATE_KEY]
        return state

    @property
    def _noise(self) -> float:
        """The gradient noise scale, in samples.

        Both moving averages start at zero together, so their ratio needs no bias correction.
        """
        signal, variance = self._state["signal"], self._state["variance"]
        return float(variance / max(signal, variance / _MAX_NOISE)) if variance > 0 else 0.0

    # Choosing the batch size

    def _next_size(self) -> int:
        import torch
        import torch.distributed as dist

        state = self._state
        size = state["size"]
        if timings := state["seconds"].get(self._replicas):
            # At most double the size, since the cost of an untried size is a guess.
            most = min(self._most, 2 * size)
            size = best_batch(self._noise, self._first, size, most, _time_of_update(timings))
        # The replicas' timings differ, so all use rank 0's choice.
        chosen = torch.tensor(size, device=self._device)
        dist.broadcast(chosen, dist.get_global_rank(self._group, 0), group=self._group)
        state["size"] = int(chosen)
        self._seconds, self._clock = [], time.perf_counter()
        return int(chosen)

    def _time_update(self, samples: int) -> None:
        """Time the last update, and keep this epoch's median time for a full batch."""
        began, self._clock = self._clock, time.perf_counter()
        if samples == self._state["size"]:
            bisect.insort(self._seconds, self._clock - began)
            timings = self._state["seconds"].setdefault(self._replicas, {})
            timings[samples] = self._seconds[len(self._seconds) // 2]

    # Measuring the gradient noise

    def _reduce(self, bucket: Any) -> Any:
        """Reduce a bucket, and collect the squared norms that the noise estimate needs."""
        self._own_squares.append(_squared_norm(bucket.buffer()))
        if self._replicas > 1:
            return super()._reduce(bucket).then(self._note_mean)
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if parameter in self._earlier:
                self._changes.append(_squared_norm(gradient - self._earlier[parameter]))
            self._earlier[parameter] = gradient.clone()
        return super()._reduce(bucket)

    def _note_mean(self, reduced: Any) -> Any:
        self._mean_squares.append(_squared_norm(reduced.value()))
        return reduced.value()

    def _after_update(self, samples: int) -> None:
        if self._own_squares:
            measure = self._across_replicas if self._replicas > 1 else self._across_updates
            if estimate := measure(samples):
                self._update_averages(samples, *estimate)
        self._own_squares, self._mean_squares, self._changes = [], [], []
        self._time_update(samples)

    def _across_replicas(self, samples: int) -> tuple[float, float] | None:
        """Estimate one sample's gradient variance by comparing the replicas' gradients.

        Return it with the squared norm of the batch's gradient, or None if only one replica had
        samples.
        """
        import torch
        import torch.distributed as dist

        parts = sum(self._own_squares) * self._weight, sum(self._mean_squares) / self._replicas
        dist.all_reduce(squares := torch.stack(parts), group=self._group)
        of_parts, of_whole = squares.tolist()
        count = min(self._replicas, samples)
        return ((of_parts - of_whole) * samples / (count - 1), of_whole) if count > 1 else None

    def _across_updates(self, samples: int) -> tuple[float, float] | None:
        """Estimate the same from two consecutive gradients. Return None until there are two."""
        earlier, self._earlier_samples = self._earlier_samples, samples
        if not (earlier and self._changes):
            return None
        variance = float(sum(self._changes)) / (1 / earlier + 1 / samples)
        return variance, float(sum(self._own_squares))

    def _update_averages(self, samples: int, variance: float, square: float) -> None:
        """Add one estimate to the moving averages of the gradient's signal and variance."""
        if not math.isfinite(variance + square):
            return  # An overflow in mixed precision, whose update is skipped too.
        state, kept = self._state, _SMOOTHING ** (samples / self._first)
        for name, value in (("signal", square - variance / samples), ("variance", variance)):
            state[name] = kept * state[name] + (1 - kept) * value

    # Applying the gain. It lasts only for a step, so schedules and checkpoints never see it.

    def _raise_rates(self, optimizer: Any, *_: object) -> None:
        factor = gain(self._noise, self._first, self._state["size"])
        self._rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * factor

    def _restore_rates(self, optimizer: Any, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate


def _squared_norm(gradient: Any) -> Any:
    return gradient.float().square().sum()


def _time_of_update(timings: Mapping[int, float]) -> Callable[[int], float]:
    """Fit a line that predicts the seconds of an update from its batch size.

    If only one size has been tried, every size is assumed to take the same time.
    """
    sizes, seconds = list(timings), list(timings.values())
    slope = max(statistics.linear_regression(sizes, seconds).slope, 0) if len(sizes) > 1 else 0
    base = max(statistics.fmean(seconds) - slope * statistics.fmean(sizes), 0)
    return lambda size: base + slope * size
