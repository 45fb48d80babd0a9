"""A callback that reports, pauses and resumes a Keras 3 training, on any backend."""

from pathlib import Path
from typing import Any

import keras

from tunery.integrations._training import Training, is_in_trial, locals_of
from tunery.integrations._versions import require_supported
from tunery.model.errors import InputError

__all__ = ["TuneryCallback"]

require_supported(keras)

_MODEL, _WEIGHTS = "model.keras", "model.weights.h5"

# The attributes that Keras's own callbacks build up in a fit, and reset at the start of the next.
_CALLBACK_STATE = {
    keras.callbacks.EarlyStopping: ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.History: ("epoch", "history"),
}


class TuneryCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Reports each epoch's logs as a step, and pauses and resumes `Model.fit`.

    It takes no arguments. The model must be built before `fit`. A checkpoint holds `model.keras`,
    or `model.weights.h5` if the model can't be saved whole. Outside a sweep, the callback does
    nothing.

    Example:
        ```python
        from tunery.integrations.keras import TuneryCallback

        def train(config):
            model = build_model(config)
            model.fit(x, y, epochs=20, validation_split=0.2, callbacks=[TuneryCallback()])

        tn.run(train, space, minimize="val_loss", trials=20, max_steps=20)
        ```
    """

    def __init__(self) -> None:
        super().__init__()
        self._training: Training | None = None
        self._others: list[Any] = []
        self._built_rates: list[float] = []

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if is_in_trial():
            # Run last, so that a checkpoint includes what the other callbacks did in its epoch.
            callback_list = locals_of(keras.callbacks.CallbackList.set_model)["self"]
            self._others = [each for each in callback_list.callbacks if each is not self]
            callback_list.callbacks = [*self._others, self]

    def on_train_begin(self, logs: Any = None) -> None:
        if not is_in_trial():
            return
        if not self.model.built:
            raise InputError(
                "TuneryCallback can't resume a model that is not built. Begin it with a "
                "keras.Input, or call it on a batch before `fit`."
            )
        training = self._training = Training()
        self._built_rates = [float(rate.numpy()) for rate in _rates_of(self.model)]
        if training.checkpoint:
            self._load(training.checkpoint, training.saved)
            if training.is_child:
                _reseed(self.model, training.new_seed())
            # Set the first epoch in the same way as Keras's BackupAndRestore.
            epoch = self.params["epochs"] if training.is_over else training.saved["epoch"] + 1
            self.model._initial_epoch = epoch
            training.restore_generators()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._training is None:
            return
        shuffles = getattr(_data_adapter(), "_epoch", None)
        self._training.report(
            logs or {},
            has_ended=self.model.stop_training or epoch + 1 >= self.params["epochs"],
            extra_state=lambda: self._extra_state(epoch, shuffles),
            save=self._save,
        )
        self.model.stop_training |= self._training.is_over

    def on_train_end(self, logs: Any = None) -> None:
        if self._training:
            self.model._initial_epoch = None

    def _save(self, folder: Path) -> None:
        """Save the whole model if Keras can, and otherwise its weights."""
        try:
            self.model.save(folder / _MODEL)
        except (NotImplementedError, TypeError):  # Some part of the model has no config.
            (folder / _MODEL).unlink(missing_ok=True)
            self.model.save_weights(folder / _WEIGHTS)

    def _extra_state(self, epoch: int, shuffles: int | None) -> dict[str, Any]:
        """Return the state that a resumed fit needs and that Keras doesn't save."""
        return {
            "epoch": epoch,
            "built_rates": self._built_rates,
            "shuffles": shuffles,
            "seeds": [seed.numpy() for seed in _seeds_of(self.model)],
            "progress": [
                {name: getattr(callback, name) for name in names}
                for callback, names in self._stateful_callbacks()
            ],
        }

    def _load(self, folder: Path, saved: dict[str, Any]) -> None:
        """Restore the model, the random state and the other callbacks from a checkpoint."""
        model = self.model
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(folder / (_MODEL if (folder / _MODEL).exists() else _WEIGHTS))
        if saved["shuffles"] is not None:
            _data_adapter()._epoch = saved["shuffles"]
        for seed, value in zip(_seeds_of(model), saved["seeds"], strict=False):
            seed.assign(value)
        for (callback, _), progress in zip(
            self._stateful_callbacks(), saved["progress"], strict=False
        ):
            vars(callback).update(progress)
        # Keras loads a plain learning rate, but no other optimizer setting. So only the rate has to
        # be rescaled when the config has changed.
        rates = zip(_rates_of(model), saved["built_rates"], self._built_rates, strict=False)
        for rate, old, new in rates:
            if old != new:
                rate.assign(float(rate.numpy()) / old * new if old else new)

    def _stateful_callbacks(self) -> list[tuple[Any, tuple[str, ...]]]:
        """Return each other callback that has state, with the attributes that hold it."""
        return [
            (callback, names)
            for callback in self._others
            for kind, names in _CALLBACK_STATE.items()
            if isinstance(callback, kind)
        ]


def _data_adapter() -> Any:
    """Return the running fit's data adapter.

    It seeds each shuffle of arrays with its own epoch count, which starts at 0 in each fit.
    """
    return locals_of(keras.Model.fit)["epoch_iterator"].data_adapter


def _rates_of(model: Any) -> list[Any]:
    """Return the learning rates that are variables. A schedule is left out."""
    optimizers = getattr(model.optimizer, "optimizers", [model.optimizer])
    rates = [getattr(optimizer, "learning_rate", None) for optimizer in optimizers]
    return [rate for rate in rates if isinstance(rate, keras.Variable)]


def _reseed(model: Any, seed: int) -> None:
    """Reseed the random layers and the shuffling, so that a child differs from its donor."""
    for number, variable in enumerate(_seeds_of(model)):
        if tuple(variable.shape) == (2,) and "seed" in variable.name:
            variable.assign([seed + number, 0])
    if hasattr(adapter := _data_adapter(), "_epoch"):
        adapter._epoch = seed


def _seeds_of(model: Any) -> list[Any]:
    """Return the states of random layers such as dropout, which Keras doesn't save."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]
