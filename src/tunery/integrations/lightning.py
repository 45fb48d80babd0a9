"""A callback for PyTorch Lightning."""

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

__all__ = ["TuneryCallback"]

_FILE = "model.ckpt"


def _callback_classes() -> list[Any]:
    """Lightning comes under two names, and a trainer takes only the callbacks of its own."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    installed = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [importlib.import_module(name).Callback for name in installed or names]


class TuneryCallback(*_callback_classes()):  # type: ignore[misc]
    """Reports each epoch's logged metrics as a step, and pauses and resumes `Trainer.fit`.

    A checkpoint holds `model.ckpt`. Outside a sweep it does nothing.
    """

    def __init__(self) -> None:
        self._training: Training | None = None
        self._built: Settings = {}
        self._reported: dict[str, Any] = {}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not is_in_trial():
            return
        require_one_process(trainer.world_size)
        training = self._training = Training()
        self._built = settings_of(*_optimizing(trainer))
        if training.checkpoint:
            # What `ckpt_path=` does. The trainer restores its loops and optimizers next.
            trainer._checkpoint_connector._restore_modules_and_callbacks(
                training.checkpoint / _FILE, weights_only=False
            )
            trainer.should_stop = training.is_over

        # Every hook comes before a part of the epoch's end, such as ReduceLROnPlateau's step.
        end_epoch = trainer.fit_loop.on_advance_end

        def end_epoch_and_report() -> None:
            end_epoch()
            self._report(trainer, training)

        trainer.fit_loop.on_advance_end = end_epoch_and_report

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._training is None or not self._training.checkpoint:
            return
        apply_changes(*_optimizing(trainer), self._training.saved["built"], self._built)
        # The checkpoint is from between epochs, so the loops have none to finish.
        epoch_loop = trainer.fit_loop.epoch_loop
        for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        self._training.restore_generators()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        vars(trainer.fit_loop).pop("on_advance_end", None)

    def _report(self, trainer: Any, training: Training) -> None:
        # Through epochs with no validation, Lightning keeps the last one's very tensors.
        earlier, self._reported = self._reported, dict(trainer.callback_metrics)
        training.report(
            {name: new for name, new in self._reported.items() if new is not earlier.get(name)},
            has_ended=trainer.should_stop and trainer.fit_loop._can_stop_early,
            extra_state=lambda: {"built": self._built},
            save=lambda folder: trainer.save_checkpoint(folder / _FILE, weights_only=False),
            may_be_last=_is_at_limit(trainer),
        )
        trainer.should_stop |= training.is_over


def _is_at_limit(trainer: Any) -> bool:
    limits = ((trainer.current_epoch, trainer.max_epochs), (trainer.global_step, trainer.max_steps))
    return any(limit is not None and 0 <= limit <= done for done, limit in limits)


def _optimizing(trainer: Any) -> tuple[list[Any], list[Any]]:
    return trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs]
