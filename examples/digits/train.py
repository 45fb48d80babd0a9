"""A small network on the handwritten digits that ship with scikit-learn, one epoch at a time."""

from typing import Any

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import tunery as tn


def train(config: dict[str, Any]) -> None:
    images, labels = load_digits(return_X_y=True)
    train_images, held_out_images, train_labels, held_out_labels = train_test_split(
        images / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )

    model = tn.restore()  # None, unless the trial was interrupted and is going on.
    if model is None:
        model = MLPClassifier(
            hidden_layer_sizes=[config["width"]] * config["layers"],
            solver=config["optimizer"],
            learning_rate_init=config["lr"],
            momentum=config.get("momentum", 0.0),
            alpha=config["weight_decay"],
            batch_size=64,
        )

    for _ in tn.steps():
        model.partial_fit(train_images, train_labels, classes=range(10))
        tn.report({"accuracy": model.score(held_out_images, held_out_labels)}, state=model)
