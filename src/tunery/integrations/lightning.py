"""A callback that reports, pauses and resumes a PyTorch Lightning training."""

import importlib
import importlib.util
from typing import Any

from tunery.integrations._training import (
    Settings,
    Training,
    apply_changes,
    is_in_trial,
    require_one_process,
    settings_of,
)
from tunery.integrations._versions import MINIMUMS, require_supported

__all__ = ["TuneryCallback"]

_CHECKPOINT_FILE = "model.ckpt"


def _callback_classes() -> list[Any]:
    """Return the `Callback` class of each Lightning package that is installed.

    Lightning is published under two names, and a trainer accepts only its own package's callbacks.
    """
    names = ["lightning.pytorch", "pytorch_lightning"]
    installed = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [importlib.import_module(name).Callback for name in installed or names]


class TuneryCallback(*_callback_classes()):  # type: ignore[misc]
    """Reports each epoch's logged metrics as a step, and pauses and resumes `Trainer.fit`.

    It takes no arguments. The training must run in one process. A checkpoint holds `model.ckpt`.
    Outside a sweep, the callback does nothing.

    Example:
        ```python
        from tunery.integrations.lightning import TuneryCallback

        def train(config):
            trainer = lightning.Trainer(max_epochs=20, callbacks=[TuneryCallback()])
            trainer.fit(Model(config["lr"]), train_loader, val_loader)

        tn.run(train, space, minimize="val_loss", trials=20, max_steps=20)
        ```
    """

    def __init__(self) -> None:
        self._training: Training | None = None
        self._built: Settings = {}
        self._reported: dict[str, Any] = {}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not is_in_trial():
            return
        # Both packages may be installed, and only the trainer's own release matters.
        names = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__)
        require_supported(importlib.import_module(next(name for name in names if name in MINIMUMS)))
        require_one_process(trainer.world_size)
        training = self._training = Training()
        self._built = settings_of(*_optimizers_and_schedulers(trainer))
        if training.checkpoint:
            # Do what `ckpt_path=` does. The trainer restores its loops and optimizers next.
            trainer._checkpoint_connector._restore_modules_and_callbacks(
                training.checkpoint / _CHECKPOINT_FILE, weights_only=False
            )
            trainer.should_stop = training.is_over

        # Wrap the epoch's end. Every hook runs before some of it, such as ReduceLROnPlateau's step.
        end_epoch = trainer.fit_loop.on_advance_end

        def end_epoch_and_report() -> None:
            end_epoch()
            self._report(trainer, training)

        trainer.fit_loop.on_advance_end = end_epoch_and_report

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._training is None or not self._training.checkpoint:
            return
        apply_changes(
            *_optimizers_and_schedulers(trainer), self._training.saved["built"], self._built
        )
        # The checkpoint is from between epochs, so the loops have none to finish.
        epoch_loop = trainer.fit_loop.epoch_loop
        for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        self._training.restore_generators()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        vars(trainer.fit_loop).pop("on_advance_end", None)

    def _report(self, trainer: Any, training: Training) -> None:
        """Report the metrics that were logged in this epoch."""
        # In an epoch with no validation, Lightning keeps the same tensor objects. Skip those.
        earlier, self._reported = self._reported, dict(trainer.callback_metrics)
        training.report(
            {name: new for name, new in self._reported.items() if new is not earlier.get(name)},
            has_ended=trainer.should_stop and trainer.fit_loop._can_stop_early,
            extra_state=lambda: {"built": self._built},
            save=lambda folder: trainer.save_checkpoint(
                folder / _CHECKPOINT_FILE, weights_only=False
            ),
            may_be_last=_is_at_limit(trainer),
        )
        trainer.should_stop |= training.is_over


def _is_at_limit(trainer: Any) -> bool:
    """Return whether the trainer has reached its `max_epochs` or its `max_steps`."""
    limits = ((trainer.current_epoch, trainer.max_epochs), (trainer.global_step, trainer.max_steps))
    return any(limit is not None and 0 <= limit <= done for done, limit in limits)


def _optimizers_and_schedulers(trainer: Any) -> tuple[list[Any], list[Any]]:
    return trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs]
