"""One pausing workload on Ray Tune. Arguments: the workload and the set-up."""

import pickle
import sys
from pathlib import Path

import psutil
import ray
from pausing_training import MAX_STEPS, PBT_INTERVAL, TRIALS, WORKERS, Attempt
from ray import tune
from ray.tune.schedulers import HyperBandScheduler, PopulationBasedTraining

SPACE = {"x": tune.uniform(0, 1)}
SCHEDULERS = {
    "pbt": PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=PBT_INTERVAL,
        hyperparam_mutations=SPACE,
        log_config=False,
    ),
    "hyperband": HyperBandScheduler(max_t=MAX_STEPS["hyperband"]),
}


class Training(tune.Trainable):
    """A class, unlike a function, saves a checkpoint only when Ray asks for one."""

    def setup(self, config: dict[str, float]) -> None:
        self._attempt = Attempt(config["x"])

    def reset_config(self, new_config: dict[str, float]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, float]:
        return self._attempt.train()

    def save_checkpoint(self, folder: str) -> None:
        Path(folder, "state").write_bytes(pickle.dumps(self._attempt.state))

    def load_checkpoint(self, folder: str) -> None:
        self._attempt = Attempt(self.config["x"], pickle.loads(Path(folder, "state").read_bytes()))


if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
    sys.exit("Ray probes outside addresses. Run benchmarks/pausing.py, which isolates it.")

workload, setup = sys.argv[1:]
ray.init(address="local", num_cpus=WORKERS, include_dashboard=False, object_store_memory=100 << 20)
results = tune.Tuner(
    Training,
    param_space=SPACE,
    tune_config=tune.TuneConfig(
        metric="loss",
        mode="min",
        scheduler=SCHEDULERS[workload],
        num_samples=TRIALS[workload],
        reuse_actors=setup == "reuse",
    ),
    run_config=tune.RunConfig(
        storage_path=str(Path("sweep").resolve()),
        stop={"training_iteration": MAX_STEPS[workload]},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        verbose=0,
    ),
).fit()
ray.shutdown()
assert results.num_terminated == TRIALS[workload], results.errors
