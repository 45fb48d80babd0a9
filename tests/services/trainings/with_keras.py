"""A Keras training for test_framework_callbacks.py."""

import keras
import numpy as np
from shared import digest, trained

import tunery as tn
from tunery.integrations.keras import TuneryCallback


class Watch(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        trained(epoch)
        self.lr = float(self.model.optimizer.learning_rate.numpy())

    def on_epoch_end(self, epoch, logs=None):
        logs.update(score=logs["val_loss"], lr=self.lr, decay=self.model.optimizer.weight_decay)


class Unsavable(keras.layers.Layer):
    def call(self, inputs):
        return inputs

    def get_config(self):
        raise NotImplementedError


def train(config):
    case = config["case"]
    keras.utils.set_random_seed(0)
    x = np.random.normal(size=(24, 4))
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([4]), *layers, *[Unsavable()] * (case == "short")])
    model.compile(keras.optimizers.AdamW(config["lr"], weight_decay=config["decay"]), "mse")
    callbacks = [TuneryCallback(), Watch()]
    if case == "early":
        callbacks += [
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=100),
            keras.callbacks.EarlyStopping(min_delta=100, patience=2, restore_best_weights=True),
        ]
    else:
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2 if epoch else lr)
        callbacks.insert(0, halve)
    epochs = 3 if case == "short" else 100
    fitted = model.fit(x, x.sum(1), 8, epochs, 0, callbacks, validation_split=0.3)
    model.evaluate(x, x.sum(1), callbacks=callbacks, verbose=0)
    tn.note(model=digest(model.get_weights()), history=fitted.history["val_loss"])
