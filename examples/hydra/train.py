"""An ordinary Hydra script that fits a polynomial to a noisy sine wave."""

import logging

import hydra
import numpy as np
from omegaconf import DictConfig

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg: DictConfig) -> None:
    rng = np.random.default_rng(cfg.seed)
    points = rng.uniform(-1, 1, 1000)
    features = np.polynomial.legendre.legvander(points, cfg.model.degree)
    targets = np.sin(4 * points) + rng.normal(0, 0.1, len(points))
    weights = velocity = np.zeros(cfg.model.degree + 1)

    for epoch in range(1, cfg.epochs + 1):
        for batch in rng.permutation(800).reshape(-1, 50):
            gradient = features[batch].T @ (features[batch] @ weights - targets[batch]) / len(batch)
            velocity = cfg.optimizer.momentum * velocity - cfg.lr * gradient
            weights = weights + velocity
        loss = np.abs(features[800:] @ weights - targets[800:]).mean()
        log.info("epoch %d: val_loss=%.5f", epoch, loss)


if __name__ == "__main__":
    main()
