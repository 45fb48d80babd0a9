"""A callback that reports, pauses and resumes the `Trainer` of Hugging Face Transformers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from tunery.integrations._training import (
    Settings,
    Training,
    apply_changes,
    is_in_trial,
    locals_of,
    require_one_process,
    settings_of,
)
from tunery.integrations._versions import require_supported
from tunery.model.errors import InputError
from tunery.worker import calls

__all__ = ["TuneryCallback"]

require_supported(transformers)


class TuneryCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each evaluation during `Trainer.train` as a step, and pauses and resumes training.

    It takes no arguments. Pass it to the `Trainer`'s constructor, and set an `eval_strategy`. The
    training must run in one process. A checkpoint is in the Trainer's own format, so
    `from_pretrained` can load it. Outside a sweep, the callback does nothing.

    Example:
        ```python
        from tunery.integrations.transformers import TuneryCallback

        def train(config):
            args = TrainingArguments(learning_rate=config["lr"], eval_strategy="epoch")
            trainer = Trainer(
                model=build_model(),
                args=args,
                train_dataset=train_set,
                eval_dataset=valid_set,
                callbacks=[TuneryCallback()],
            )
            trainer.train()

        tn.run(train, space, minimize="eval_loss", trials=20, max_steps=3)
        ```
    """

    def __init__(self) -> None:
        self._trainer: Any = None
        self._training: Training | None = None
        self._built: Settings = {}
        self._logs: dict[str, Any] = {}
        self._evaluated_at = 0
        self._progress: list[dict[str, Any]] = []

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not is_in_trial():
            return
        trainer = self._trainer = locals_of(Trainer.__init__)["self"]
        # Wrap the Trainer's methods, since no callback event comes early enough to resume, or late
        # enough to save a whole step.
        for name, wrapper in (
            ("train", self._train),
            ("_load_optimizer_and_scheduler", self._load_optimizer),
            ("_load_rng_state", self._load_generators),
            ("_maybe_log_save_evaluate", self._end_step),
        ):
            setattr(trainer, name, partial(wrapper, getattr(trainer, name)))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training:
            self._built = self._built or settings_of(*self._optimizers_and_schedulers())
        elif is_in_trial():
            raise InputError(
                "TuneryCallback was added too late to resume the training. In place of "
                "`add_callback`, write Trainer(..., callbacks=[TuneryCallback()])."
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Restore the other callbacks only now, or `eval_on_start` would use up their patience at
        # each resume.
        if self._progress:
            for callback, attributes in zip(
                self._stateful_callbacks(), self._progress, strict=False
            ):
                vars(callback).update(attributes)
            self._progress = []

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._logs.update(logs or {})

    def _train(
        self, train: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **more: Any
    ) -> Any:
        """Wrap `Trainer.train`, so that it resumes from the trial's checkpoint."""
        require_one_process(self._trainer.args.world_size)
        if self._trainer.args.eval_strategy == "no":
            raise InputError(
                "TuneryCallback reports evaluations, and this training has none. Set "
                "eval_strategy='epoch' or 'steps' in its TrainingArguments."
            )
        training = self._training = Training()
        if training.checkpoint and training.is_over:
            return self._load_ended(training.checkpoint)
        if training.checkpoint:
            self._progress = training.saved["progress"]
            resume_from_checkpoint = str(training.checkpoint)
        with _own_output_folder(self._trainer.args):
            return train(resume_from_checkpoint, *args, **more)

    def _load_ended(self, folder: Path) -> Any:
        """Load a training that has ended. `train` can't, as it takes a step before it can stop."""
        trainer = self._trainer
        trainer._load_from_checkpoint(str(folder))
        trainer.state = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
            trainer._load_best_model()
        return TrainOutput(trainer.state.global_step, math.nan, {})

    def _load_optimizer(self, load: Callable[[Any], None], checkpoint: Any) -> None:
        """Load the optimizer and its scheduler, and then apply the settings that have changed."""
        self._built = settings_of(*self._optimizers_and_schedulers())
        load(checkpoint)
        if self._training and self._training.checkpoint:
            apply_changes(
                *self._optimizers_and_schedulers(), self._training.saved["built"], self._built
            )

    def _load_generators(self, load: Callable[[Any], None], checkpoint: Any) -> None:
        """Load the random state. A child then replaces its donor's state with its own."""
        load(checkpoint)
        if self._training and self._training.is_child:
            self._training.restore_generators()

    def _end_step(self, end_step: Callable[..., None], *args: Any, **more: Any) -> None:
        """Let the Trainer log, save and evaluate. If it evaluated, report a step."""
        trainer, training = self._trainer, self._training
        evaluates = trainer.control.should_evaluate
        end_step(*args, **more)
        if not evaluates or training is None or training.is_over:
            return
        logs, self._logs = self._logs, {}
        before, done = self._evaluated_at, trainer.state.global_step
        self._evaluated_at = done
        training.report(
            logs,
            has_ended=trainer.control.should_training_stop,
            extra_state=self._extra_state,
            save=self._save,
            # The next evaluation, at the same interval, would come after the training's end.
            may_be_last=2 * done - before > trainer.state.max_steps,
        )
        trainer.control.should_training_stop |= training.is_over

    def _save(self, folder: Path) -> None:
        """Write a checkpoint in the Trainer's format.

        The Trainer's own routine can't be used. It writes only to `output_dir`, which it also
        prunes and pushes.
        """
        # The Trainer's whole routine writes only to `output_dir`, and prunes and pushes that.
        trainer = self._trainer
        trainer.save_model(str(folder), _internal_call=True)
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer._save_scaler(str(folder))
        trainer._save_rng_state(str(folder))
        trainer.state.save_to_json(str(folder / TRAINER_STATE_NAME))

    def _extra_state(self) -> dict[str, Any]:
        progress = [
            callback.state().get("attributes", {}) for callback in self._stateful_callbacks()
        ]
        return {"built": self._built, "progress": progress}

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        kind = transformers.trainer_callback.ExportableState
        return [callback for callback in callbacks if isinstance(callback, kind)]

    def _optimizers_and_schedulers(self) -> tuple[list[Any], list[Any]]:
        return [self._trainer.optimizer], [self._trainer.lr_scheduler]


@contextmanager
def _own_output_folder(arguments: Any) -> Iterator[None]:
    """Point `output_dir` at the trial's own folder during the block.

    In a shared folder, the Trainer would prune other trials' checkpoints, or load one as its best.
    """
    given, own = arguments.output_dir, calls.trial().dir
    if not Path(given).resolve().is_relative_to(own.resolve()):
        arguments.output_dir = str(own)
    try:
        yield
    finally:
        arguments.output_dir = given
