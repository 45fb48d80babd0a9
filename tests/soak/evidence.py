"""The log of what trials, callbacks and readers observed, and the checks of a sweep against it."""

import json
import math
from collections import defaultdict
from itertools import pairwise

import tunery as tn
from soak.programs import model
from tunery.record.reader import RecordReader

ENDED = ("completed", "stopped", "failed")
MOST_KILLS = 3


class Evidence:
    """A file of JSON events, to which all the processes of a sweep append."""

    def __init__(self, project):
        self._file = project / "evidence.jsonl"
        self._file.write_text("")

    @property
    def size(self):
        return self._file.stat().st_size

    def add(self, event, **details):
        with self._file.open("a") as file:
            file.write(json.dumps({"event": event, **details}) + "\n")

    def of(self, *events):
        entries = map(json.loads, self._file.read_text().split("\n")[:-1])
        return [entry for entry in entries if entry["event"] in events]

    def log_recorded_state(self, folder):
        """Log what a reader sees while no controller runs. Later runs must never undo it."""
        if not self.of("opened", "started"):
            return
        damaged = {entry["trial"] for entry in self.of("damaged")}
        for trial in tn.load(folder).trials:
            if trial.status in ENDED:
                self.add("ended", trial=trial.id, outcome=outcome_of(trial))
            elif trial.checkpoint and owner_of(trial.checkpoint) not in damaged:
                self.add("saved", trial=trial.id, step=len(past_of(trial)))


def outcome_of(trial):
    return [trial.status, trial.config, trial.step, trial.score, trial.attempts]


def owner_of(checkpoint):
    return int(checkpoint.parents[1].name)


def past_of(trial):
    """Return the values of `x` that the trial's checkpoint was trained with, one for each step."""
    files = list(trial.checkpoint.rglob("past.json"))
    return model.load(files[0].parent) if files else trial.restore()


def check(evidence, folder, options):
    """Check an ended sweep against the evidence, and return its trials."""
    sweep = tn.load(folder)
    trials = list(sweep.trials)
    assert "budget" in sweep.reason or "population" in sweep.reason, sweep.reason
    assert sum(trial.parent is None for trial in trials) == options["trials"], "wrong budget"
    _check_nothing_was_lost(evidence, folder, trials)
    _check_nothing_ran_again(evidence, trials, options)
    for trial in trials:
        _check_trial(evidence, trial, options["max_steps"])
    _check_checkpoints(evidence, folder, trials, options)
    if all(trial.status != "failed" for trial in trials):
        assert sweep.best.status == "completed", "no trial was trained in full"
    return trials


def _check_nothing_was_lost(evidence, folder, trials):
    for entry in evidence.of("ended"):
        found = outcome_of(trials[entry["trial"] - 1])
        assert found == entry["outcome"], f"{entry} has become {found}"
    reader = RecordReader(folder)
    recorded = {(r.trial, r.metrics["serial"]) for t in trials for r in reader.reports(t.id)}
    for entry in evidence.of("reported"):
        assert (entry["trial"], entry["serial"]) in recorded, f"{entry} is not in the record"


def _check_nothing_ran_again(evidence, trials, options):
    assert not evidence.of("overlapped"), f"attempts ran at once: {evidence.of('overlapped')}"
    ended, saved_step = set(), defaultdict(int)
    for entry in evidence.of("loaded", "saved", "ended"):
        trial = entry["trial"]
        if entry["event"] == "ended":
            ended.add(trial)
            continue
        assert trial <= len(trials), f"trial {trial} ran, and is not in the record"
        has_run = entry["event"] == "loaded"
        assert not (has_run and trial in ended), f"trial {trial} ran after it had ended"
        if has_run and entry["step"] < saved_step[trial]:
            # Otherwise `keep` may take a paused trial's checkpoint.
            is_kept = options["keep"] == "all" and not _damage_to(trials[trial - 1], evidence)
            assert not is_kept, f"trial {trial} went back to before step {saved_step[trial]}"
        saved_step[trial] = max(saved_step[trial], entry["step"])


def _damage_to(trial, evidence):
    """Return the damage that may affect a trial. A child's checkpoint may be in any ancestor."""
    return [e for e in evidence.of("damaged") if trial.parent or e["trial"] == trial.id]


def _check_trial(evidence, trial, max_steps):
    assert trial.status in ENDED, f"trial {trial.id} was left {trial.status}"
    if trial.status == "failed":
        assert _may_fail(trial, evidence), f"trial {trial.id} failed: {trial.reason}"
        return
    assert trial.status == "stopped" or trial.step == max_steps, f"trial {trial.id} ended early"
    history = trial.history
    steps = [entry["step"] for entry in history]
    first = (steps[0] if steps else trial.step + 1) if trial.parent else 1
    assert steps == list(range(first, trial.step + 1)), f"trial {trial.id} has steps {steps}"
    lengths = [entry["metrics"]["length"] for entry in history]
    assert lengths == steps, f"trial {trial.id} had trained {lengths} at steps {steps}"
    for earlier, later in pairwise(entry["metrics"]["total"] for entry in history):
        assert math.isclose(later - earlier, trial.config["x"]), f"trial {trial.id} changed model"


def _may_fail(trial, evidence):
    """Return True if the trial was killed repeatedly, or lost files while it was running."""
    if "times in a row" in trial.reason:
        return len(evidence.of("killed")) >= MOST_KILLS
    starts = [entry for entry in evidence.of("started") if entry["trial"] == trial.id]
    last_pids = set(starts[-1]["pids"]) if starts else set()
    return any(last_pids & set(entry["pids"]) for entry in _damage_to(trial, evidence))


def _check_checkpoints(evidence, folder, trials, options):
    held = {trial.checkpoint: trial for trial in trials if trial.checkpoint}
    stored = set(folder.glob("trials/*/checkpoints/*"))
    damaged = {entry["trial"] for entry in evidence.of("damaged")}
    for checkpoint, trial in held.items():
        if owner_of(checkpoint) not in damaged:
            past = past_of(trial)
            is_final = len(past) == trial.step or model.loss_of(past) == trial.score
            assert is_final or trial.status != "completed", f"{checkpoint} is stale"
    assert not any(path.name.startswith("draft") for path in stored), f"drafts are left: {stored}"
    if options["keep"] != "all":
        # One that is left paused may hold its latest beside its best.
        most = options["keep"] * (2 if options["score"] == "best" else 1)
        # A worker may be killed between publishing one and saying so.
        assert len(stored) <= most + len(evidence.of("killed")), f"too many are left: {stored}"
