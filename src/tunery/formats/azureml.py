"""Azure ML sweep jobs, as its CLI (v2) reads them."""

import math
import os
from collections.abc import Mapping

from tunery.formats.azureml_command import Script, code_folder
from tunery.formats.azureml_section import Section
from tunery.formats.azureml_space import read_space
from tunery.formats.translation import Translation, is_grid
from tunery.model.errors import InputError
from tunery.model.values import Json
from tunery.space.plain import brief

IS_YAML_1_1 = True

_SEARCH = ("search_space", "sampling_algorithm", "objective", "early_termination", "limits")
_LABELS = ("$schema", "name", "display_name", "experiment_name", "description", "tags")
# A job that was fetched from the service has these too.
_STATE = ("properties", "id", "status", "creation_context", "log_files")
_CLOUD = ("compute", "identity", "queue_settings", "resources", "services")
_TRIAL_CLOUD = ("environment", "resources")
# Azure ML keeps these folders of each trial.
_KEPT_FOLDERS = ("outputs", "logs")
_SLACKS = ("slack_factor", "slack_amount")
_POLICIES = {
    "bandit": _SLACKS,
    "median_stopping": (),
    "truncation_selection": ("truncation_percentage", "exclude_finished_jobs"),
}
_LIMITS = {
    "max_total_trials": "trials",
    "max_concurrent_trials": "workers",
    "timeout": "timeout",
    "trial_timeout": "trial_timeout",
}
_DEFAULT_TRIALS = 1000
_PROCESS_COUNTS = ("process_count_per_instance", "worker_count")
_LONE_TORCH_PROCESS = {
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "{trial.port}",
    "WORLD_SIZE": "1",
    **dict.fromkeys(("RANK", "LOCAL_RANK", "NODE_RANK"), "0"),
}


def recognises(data: Mapping[str, Json]) -> bool:
    keys = {key.lower() for key in data}
    has_own_key = bool(keys & {"search_space", "sampling_algorithm"}) or {"type", "trial"} <= keys
    return has_own_key or "azuremlschemas" in str(data.get("$schema"))


def translate(data: Mapping[str, Json], flags: Mapping[str, Json]) -> Translation:
    job, into = Section(data), Translation()
    if "type" in job and job.text("type").lower() != "sweep":
        raise InputError(
            f"it is {brief(job.get('type'))}, and only a job of `type: sweep` can be run. If this "
            "job has a sweep step, put that in a file of its own.",
            job.key_of("type"),
        )
    job.allow("type", "trial", "inputs", "outputs", *_SEARCH, *_LABELS, *_STATE, *_CLOUD)
    base = _read_sampling(job, into)
    read_space(job, base, is_grid(flags.get("search", into.data["search"])), into)
    if "function" not in flags:
        _read_trial(job, flags, into)
    _read_objective(job, into)
    _read_policy(job, into)
    _read_limits(job, into)
    return into


def _read_sampling(job: Section, into: Translation) -> float:
    """Gives the base of logarithms."""
    written, key = job.require("sampling_algorithm"), job.key_of("sampling_algorithm")
    sampling = Section({"type": written} if isinstance(written, str) else written, key)
    kind = sampling.word("type", ("random", "grid", "bayesian"))
    sampling.allow("type", *(("rule", "seed", "logbase") if kind == "random" else ()))
    if "rule" in sampling:
        kind = sampling.word("rule", ("random", "sobol"))
    into.put("search", "auto" if kind == "bayesian" else kind, key)
    if "seed" in sampling:
        into.put("seed", sampling.whole("seed", least=0), sampling.key_of("seed"))
    if sampling.get("logbase") in (None, "e"):
        return math.e
    if (base := sampling.number("logbase")) <= 0 or base == 1:
        raise InputError("must be `e`, or a base such as 10.", sampling.key_of("logbase"))
    return base


def _read_trial(job: Section, flags: Mapping[str, Json], into: Translation) -> None:
    if isinstance(job.get("trial"), str):
        raise InputError(
            "it refers to a component. Write that component's `command` and `code` here.",
            job.key_of("trial"),
        )
    trial = job.section("trial")
    trial.allow("command", "code", "environment_variables", "distribution", *_TRIAL_CLOUD)
    script = Script(job, into.data["space"], into)
    env = {**script.variables(trial), "MLFLOW_TRACKING_URI": "{trial.dir}/mlruns"}
    if "command" in flags:
        into.taken |= {"command", "shell"}
    else:
        env = _launch_variables(job, trial) | env
    into.put("command", script.command(trial, flags.get("command")), trial.key_of("command"))
    into.put("shell", True, trial.key_of("command"))
    if isinstance(flags.get("env"), Mapping):
        env |= flags["env"]
        into.taken.add("env")
    into.put("env", env, trial.key_of("environment_variables"))
    into.put("capture", "mlflow", trial.key)
    own = [os.path.normpath(os.path.join(code_folder(trial), name)) for name in _KEPT_FOLDERS]
    into.put("own_folders", own, trial.key)
    places = [(job, _CLOUD), (trial, _TRIAL_CLOUD)]
    if cloud := [each.key_of(n) for each, names in places for n in names if n in each]:
        listed = ", ".join(".".join(map(str, key)) for key in cloud)
        into.warn(f"passed over {listed}: trials run here, or where `executor` says.")


def _launch_variables(job: Section, trial: Section) -> dict[str, str]:
    """Refuses a trial of several processes, which would train otherwise as one."""
    distribution = trial.section("distribution")
    counts = [(each.section("resources"), "instance_count") for each in (job, trial)]
    for section, name in (*counts, *((distribution, name) for name in _PROCESS_COUNTS)):
        if name in section and section.whole(name, least=1) > 1:
            raise InputError(
                "a trial is started as one process here. Remove this, and if you need several, "
                "start them in the command, as with `torchrun --nproc-per-node 2`.",
                section.key_of(name),
            )
    return _LONE_TORCH_PROCESS if str(distribution.get("type")).lower() == "pytorch" else {}


def _read_objective(job: Section, into: Translation) -> None:
    job.require("objective")
    objective = job.section("objective")
    objective.allow("goal", "primary_metric")
    goal = objective.word("goal", ("minimize", "maximize"))
    into.put(goal, objective.text("primary_metric"), objective.key_of("primary_metric"))
    into.put("score", "best", objective.key)


def _read_policy(job: Section, into: Translation) -> None:
    policy = job.section("early_termination")
    if "early_termination" not in job:
        into.put("scheduler", "fifo", ())
        return
    name = policy.word("type", _POLICIES)
    timing = ("evaluation_interval", "delay_evaluation")
    policy.allow("type", *timing, *_POLICIES[name])
    arguments: dict[str, Json] = {n: policy.whole(n, least=0) for n in timing if n in policy}
    for argument in filter(policy.__contains__, _POLICIES[name]):
        is_switch = argument == "exclude_finished_jobs"
        arguments[argument] = policy.get(argument) if is_switch else policy.number(argument)
    # The SDK writes 0 for whatever was not set.
    given = {argument: value for argument, value in arguments.items() if value != 0}
    if arguments.keys() & _SLACKS and not given.keys() & _SLACKS:
        given["slack_amount"] = 0
    into.put("scheduler", {"name": name, **given}, policy.key)
    into.origins |= {("scheduler", argument): policy.key_of(argument) for argument in given}


def _read_limits(job: Section, into: Translation) -> None:
    limits = job.section("limits")
    limits.allow(*_LIMITS)
    into.put("trials", _DEFAULT_TRIALS, limits.key)
    for name, option in _LIMITS.items():
        if name in limits:
            into.put(option, limits.whole(name, least=1), limits.key_of(name))
