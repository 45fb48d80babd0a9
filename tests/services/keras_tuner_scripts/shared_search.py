"""A search as it was written for TensorFlow Cloud, with a note of what each job did and saw."""

import json
import os
import time
from pathlib import Path

import keras
import keras_tuner
import numpy as np

from tunery.integrations.keras_tuner import CloudTuner

ME = os.environ["KERASTUNER_TUNER_ID"]
X = np.linspace(-1, 1, 32, dtype="float32")[:, None]


class Regressor(keras_tuner.HyperModel):
    def build(self, hp):
        model = keras.Sequential([keras.Input((1,))])
        for layer in range(hp.Int("layers", 1, 2)):
            model.add(keras.layers.Dense(hp.Int(f"units_{layer}", 2, 8, step=2)))
        model.add(keras.layers.Dense(1))
        hp.Choice("optimizer", ["adam", "sgd"])
        momentum = hp.Float("momentum", 0.1, 0.9, parent_name="optimizer", parent_values=["sgd"])
        model.compile(keras.optimizers.SGD(momentum=momentum) if momentum else "adam", "mse")
        return model

    def fit(self, hp, model, *args, **kwargs):
        Path(f"began-{ME}").touch()
        while len([*Path().glob("began-*")]) < 2:  # Or the quicker job might do it all.
            time.sleep(0.01)
        kwargs["batch_size"] = hp.Int("batch", 8, 32)
        with open("trained", "a") as file:
            file.write(json.dumps(hp.values) + "\n")
        return model.fit(*args, **kwargs)


initial = [{"optimizer": "sgd", "layers": 2}, {"optimizer": "adam", "layers": 1}]
tuner = CloudTuner(
    Regressor(),
    project_id="unused",
    region="us-central1",
    objective="val_loss",
    max_trials=6,
    study_id="regressor",
    options={"initial": initial},
    directory="models",
    overwrite=True,
)
tuner.search(X, 3 * X, validation_data=(X, 3 * X), epochs=2, verbose=0)
tuner.results_summary()
seen = {
    "values": [hp.values for hp in tuner.get_best_hyperparameters(6)],
    "losses": [model.evaluate(X, 3 * X, verbose=0) for model in tuner.get_best_models(6)],
}
Path(f"seen-{ME}").write_text(json.dumps(seen))
