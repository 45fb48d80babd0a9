"""Tunes a linear model of the digits with Ray Tune's API: ASHA, and a checkpoint at each epoch."""

import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier


def train(config: dict[str, float], images: Any, labels: Any) -> None:
    model = SGDClassifier(learning_rate="constant", random_state=0, **config)
    for _ in range(16):
        model.partial_fit(images[:1200], labels[:1200], classes=range(10))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.pkl").write_bytes(pickle.dumps(model))
            accuracy = model.score(images[1200:], labels[1200:])
            tune.report({"accuracy": accuracy}, checkpoint=tune.Checkpoint.from_directory(folder))


ray.init(num_cpus=2, include_dashboard=False)
images, labels = load_digits(return_X_y=True)
results = tune.Tuner(
    tune.with_parameters(train, images=images / 16, labels=labels),
    param_space={"eta0": tune.loguniform(1e-4, 1), "alpha": tune.loguniform(1e-6, 0.1)},
    tune_config=tune.TuneConfig(
        metric="accuracy",
        mode="max",
        num_samples=int(sys.argv[1]),
        search_alg=BasicVariantGenerator(random_state=0),
        scheduler=ASHAScheduler(max_t=16),
        reuse_actors=sys.argv[2] == "reuse",
    ),
).fit()
print(results.get_best_result().metrics["accuracy"])
