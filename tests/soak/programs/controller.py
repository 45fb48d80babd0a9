"""Run the sweep in `options.json`, and log every event that Tunery says is on the disk."""

import json
import sys

from model import log_event

import tunery as tn

SCRIPT = "-S with_placeholders.py {trial.id} {x} {child} {trial.until}"
TARGETS = {
    "state": "with_calls.py:with_state",
    "save": "with_calls.py:with_save",
    "calls": tn.Command(f"{sys.executable} with_calls.py"),
    "placeholders": tn.Command(f"{sys.executable} {SCRIPT} {{trial.save}} {{trial.load}}"),
    "self-saved": tn.Command(
        f"{sys.executable} {SCRIPT} {{trial.dir}}/checkpoint- {{trial.load}}",
        checkpoints="checkpoint-*",
    ),
}


class Witness:
    def on_sweep_start(self, sweep):
        log_event("opened")

    def on_trial_report(self, trial, metrics):
        log_event("reported", trial=trial.id, serial=metrics["serial"])

    def on_trial_end(self, trial):
        if trial.status in ("completed", "stopped", "failed"):
            outcome = [trial.status, trial.config, trial.step, trial.score, trial.attempts]
            log_event("ended", trial=trial.id, outcome=outcome)


with open("options.json") as file:
    options = json.load(file)
target, space = TARGETS[options.pop("target")], {"x": tn.Float(0, 1), "child": options.pop("child")}
try:
    tn.run(target, space, minimize="loss", callbacks=[Witness()], quiet=True, **options)
except tn.TuneryError as error:
    sys.exit(str(error))
