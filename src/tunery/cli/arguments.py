"""The commands, and the arguments and flags that each takes."""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

from tunery.model.errors import InputError, under, unknown
from tunery.model.options import GOALS, OPTIONS
from tunery.model.values import Json
from tunery.version import __version__

_TARGET_FLAGS: dict[str, tuple[str | None, str]] = {
    "function": ("TARGET", "file.py:name or package.module:name"),
    "command": ("TEXT", "the program to run, with placeholders"),
    "space": ("MAPPING", "the parameters"),
    "shell": (None, "run the command with /bin/sh"),
    "env": ("MAPPING", "variables to add to the command's environment"),
    "args": ("STYLE", "how {args} is written, such as flags or hydra"),
    "base_config": ("FILE", "the config that {trial.config} is a patched copy of"),
    "metrics": ("MAPPING", "a regex or a file for each metric"),
    "step_metric": ("METRIC", "the metric that counts steps"),
    "checkpoints": ("GLOB", "what the script saves by itself in {trial.dir}"),
    "own_folders": ("FOLDER", "one that the script writes by a fixed path, to be each trial's own"),
    "capture": ("LIBRARY", "a tracking library, such as wandb, whose calls go to the sweep"),
}
# Any other value is read as it would be in a YAML file.
_TAKEN_AS_TEXT = {"TARGET", "TEXT", "STYLE", "FILE", "METRIC", "GLOB", "DIR", "MODE", "TIME"}

_WITH_JSON = ("plan", "status", "best", "trials", "show", "add", "launch", "jobs")
_Add = Callable[[str, str, str], ArgumentParser]
"""Adds a command, given its name, its module in this package, and its help."""

# By heading: each flag, the word for its value and its help.
_LAUNCH = {
    "where": (
        ("--target", "NAME", "vertex (the default), azureml, kubernetes, slurm, ray or local"),
        ("--set", "KEY=VALUE", "an argument of the target, as in project=mine or env.DEBUG=1"),
        ("--num-jobs", "N", "clones that share one sweep (1)"),
        ("--storage", "URL", "a bucket or folder that the jobs and this machine reach"),
        ("--label", "KEY=VALUE", "a label for the jobs"),
        ("--service-account", "NAME", "whom the jobs run as"),
    ),
    "each job's machines (by default one, with a T4 in a cloud and one CPU elsewhere)": (
        ("--machine", "PRESET", "such as CPU, T4_1X, V100_4X or TPU"),
        ("--cpus", "N", "or else: at least N CPUs"),
        ("--gpus", "N", "N GPUs, whose kind is --set accelerator=NAME"),
        ("--tpus", "N", "N TPU chips"),
        ("--memory", "SIZE", "at least this much memory, as in 16GB"),
        ("--worker-count", "N", "more machines besides the first (0)"),
        ("--worker-machine", "PRESET", "for those, if they differ from the first"),
        ("--distribution", "MODE", "auto sets up what the framework needs (the default); or none"),
    ),
    "the image, on vertex, azureml and kubernetes": (
        ("--image", "NAME", "where it is pushed"),
        ("--requirements", "FILE", "packages to install in it"),
        ("--parent-image", "NAME", "what it starts from"),
        ("--cache-from", "NAME", "an image whose layers may be used again"),
        ("--build-bucket", "NAME", "have Cloud Build make it, through this bucket"),
    ),
}
_FOLLOW = "print the jobs' output until they end; exit 1 unless they succeed"


_TAKEN_AS_TEXT |= {"URL", "ADDRESS"}


class _AddObjective(argparse.Action):
    """Both flags fill one list, since the first objective as written is the score."""

    def __call__(self, _: object, found: argparse.Namespace, metric: Any, flag: Any = None) -> None:
        found.objectives = [*found.objectives, (self.dest, metric)]


def _add_sweep_flags(command: argparse.ArgumentParser) -> None:
    flags = command.add_argument_group("flags that overrule the file's keys")
    command.set_defaults(objectives=[])
    for name, placeholder, about in _sweep_flags():
        if name in GOALS:
            flags.add_argument(flag_of(name), action=_AddObjective, metavar=placeholder, help=about)
        elif name in OPTIONS and OPTIONS[name].is_repeatable:
            flags.add_argument(flag_of(name), action="append", metavar=placeholder, help=about)
        elif placeholder:
            flags.add_argument(flag_of(name), metavar=placeholder, help=about)
        else:
            flags.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=about)


def settings_from(arguments: argparse.Namespace) -> dict[str, Json]:
    """The flags that were given, as the keys of a sweep file."""
    settings: dict[str, Json] = {}
    for goal, metric in arguments.objectives:
        is_list = metric.startswith("[") and metric.endswith("]")
        given = _as_in_yaml(goal, metric) if is_list else metric
        settings.setdefault(goal, []).extend(given if isinstance(given, list) else [given])
    for name, placeholder, _ in _sweep_flags():
        value = getattr(arguments, name)
        if placeholder and placeholder not in _TAKEN_AS_TEXT and value is not None:
            value = _as_in_yaml(name, value)
        if value is not None:
            settings[name] = value
    return settings


def _as_in_yaml(name: str, text: str) -> Json:
    from tunery.formats.yaml_reader import parse_value

    with under(flag_of(name)):
        return parse_value(text)


def flags_given(arguments: argparse.Namespace, leaving_out: Container[str | None]) -> list[str]:
    """As they would be typed again."""
    words = [word for goal, metric in arguments.objectives for word in (flag_of(goal), metric)]
    for name, _, _ in _sweep_flags():
        if (value := getattr(arguments, name)) is not None and name not in leaving_out:
            flag = flag_of(name if value is not False else f"no_{name}")
            for each in value if isinstance(value, list) else [value]:
                words += [flag] if isinstance(each, bool) else [flag, each]
    return words


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _sweep_flags() -> Iterator[tuple[str, str | None, str]]:
    """Yield each flag's name, the word for its value (None for a switch) and its help."""
    for name, option in OPTIONS.items():
        yield name, option.metavar, option.help + "; repeatable" * option.is_repeatable
    for name, (metavar, about) in _TARGET_FLAGS.items():
        yield name, metavar, about


class _Parser(ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = _build()
    if not words:
        parser.print_help()
        parser.exit()
    if words[0] not in commands and not words[0].startswith("-"):
        raise InputError(unknown("command", words[0], commands))
    # argparse would read what follows, and drop a second `--`.
    end = words.index("--") if words[0] == "launch" and "--" in words else len(words)
    arguments, extra = parser.parse_known_args(words[:end])
    arguments.passed_on = list(words[end + 1 :])
    if flag := next((word for word in extra if word.startswith("-")), None):
        known = commands[arguments.name]._option_string_actions
        message = unknown("flag", flag.partition("=")[0], known)
        if arguments.name == "launch":
            message = message.partition(" Use one of")[0] + " The script's own flags go after `--`."
        raise InputError(message)
    if hasattr(arguments, "values"):
        arguments.values += extra  # argparse takes only those that come before any flag.
    elif extra:
        commands[arguments.name].error(f"{extra[0]!r} is one argument too many")
    if getattr(arguments, "file", "") is None and arguments.space is None:
        commands[arguments.name].error("the following arguments are required: FILE")
    return arguments


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog="tunery",
        description="Finds good hyperparameters with little compute, and never loses work.",
    )
    parser.add_argument("--version", action="version", version=f"tunery {__version__}")
    group = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def add(name: str, module: str, about: str) -> ArgumentParser:
        command = group.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        command.set_defaults(module=module)
        if name in _WITH_JSON:
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    def on_file(name: str, module: str, about: str) -> ArgumentParser:
        command = add(name, module, about)
        command.usage = "%(prog)s FILE [flags]"
        about = "a sweep in YAML, JSON or TOML; not needed with --space"
        command.add_argument("file", metavar="FILE", nargs="?", help=about)
        _add_sweep_flags(command)
        return command

    def on_folder(name: str, module: str, about: str) -> ArgumentParser:
        command = add(name, module, about)
        command.add_argument("folder", metavar="DIR", help="the sweep's folder")
        return command

    on_file("run", "run", "run a sweep, or go on with it")
    plan = on_file("plan", "run", "check a sweep file and show what would run")
    plan.add_argument("--limit", metavar="N", type=int, help="show at most N trials")
    on_file("convert", "convert", "print a sweep file in Tunery's own form")
    _add_looking(on_folder)
    _add_steering(on_folder)
    _add_worker_flags(add("worker", "worker", "lend this machine to a sweep"))
    add_commands(add)
    add("schema", "schema", "print a JSON Schema of sweep files, for editors")
    return parser, dict(group.choices)


def _add_looking(add: _Add) -> None:
    add("status", "results", "show how a sweep stands, and why trials failed")
    add("best", "results", "show the best trial")
    trials = add("trials", "results", "list the trials")
    trials.add_argument("--format", choices=("table", "json", "csv"), default="table")
    about = "only those that no other beats on every objective"
    trials.add_argument("--pareto", action="store_true", help=about)
    show = add("show", "results", "show all about one trial")
    logs = add("logs", "results", "print a trial's output")
    for command in (show, logs):
        command.add_argument("id", metavar="ID", type=int, help="the trial's id")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the trial ends")
    logs.add_argument("--rank", metavar="N", type=int, default=0, help="of that replica (0)")
    report = add("report", "dashboard", "write the dashboard's views as one HTML file")
    report.add_argument("-o", "--output", metavar="FILE", required=True, help="where to write it")
    trace = add("timeline", "results", "write what ran when, as a Chrome trace")
    trace.add_argument("-o", "--output", metavar="FILE", help="where to write it (stdout)")


def _add_steering(add: _Add) -> None:
    added = add("add", "control", "have a live sweep run a config next")
    about = "as in a sweep file; the other parameters are drawn"
    added.add_argument("values", metavar="NAME=VALUE", nargs="*", help=about)
    added.add_argument("--name", dest="label", metavar="TEXT", help="a note to know the trial by")
    stop = add("stop", "control", "stop a live sweep, or one of its trials")
    stop.add_argument("id", metavar="ID", type=int, nargs="?", help="the trial's id")
    change = add("set", "control", "raise a live sweep's budget, or change its workers")
    change.add_argument("values", metavar="NAME=N", nargs="+", help="trials=N or workers=N")
    shown = add("dashboard", "dashboard", "serve a live page and the REST API")
    about = "0 for any free one (8642, or else any)"
    shown.add_argument("--port", metavar="N", type=int, help=about)
    about = "the address to listen at; 0.0.0.0 lets other machines in (127.0.0.1)"
    shown.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help=about)
    clean = add("clean", "control", "remove checkpoints that the sweep no longer needs")
    clean.add_argument("--keep", metavar="N", type=int, default=1, help="keep the best N (1)")
    about = "also those of unfinished trials, which would then start over"
    clean.add_argument("--unfinished", action="store_true", help=about)


def _add_worker_flags(command: ArgumentParser) -> None:
    about = "the host:port of the sweep's `listen`; or its folder, or its place in `storage`"
    about += " ($TUNERY_ADDRESS)"
    command.add_argument("address", metavar="ADDRESS", nargs="?", help=about)
    command.add_argument("--cpus", metavar="N", type=float, help="lend N CPUs (all)")
    command.add_argument("--gpus", metavar="N", type=float, help="lend the first N GPUs (all)")
    command.add_argument("--tpus", metavar="N", type=int, help="lend N TPU chips (none)")
    command.add_argument("--memory", metavar="SIZE", help="lend this much memory (all)")
    about = "give up when no controller has answered for this long (10m)"
    command.add_argument("--patience", metavar="TIME", default="10m", help=about)
    about = "the time that trials get to save after Ctrl-C, SIGTERM or SIGUSR1 (30s)"
    command.add_argument("--notice", metavar="TIME", default="30s", help=about)
    command.add_argument("--lease", help=argparse.SUPPRESS)


def add_commands(add: Callable[[str, str, str], ArgumentParser]) -> None:
    launch = add("launch", "launch", "run a script as jobs on a cluster or in a cloud")
    launch.usage = "%(prog)s SCRIPT [flags] [-- ARGS]"
    about = "a script, a notebook or a sweep file. ARGS are passed to it"
    launch.add_argument("script", metavar="SCRIPT", help=about)
    launch.add_argument("-f", "--follow", action="store_true", help=_FOLLOW)
    about = "build and submit nothing, and show what would be"
    launch.add_argument("--dry-run", action="store_true", help=about)
    for heading, flags in _LAUNCH.items():
        group = launch.add_argument_group(heading)
        for flag, word, about in flags:
            if word == "KEY=VALUE":
                about += "; repeatable"
                group.add_argument(flag, metavar=word, help=about, action="append", default=[])
            else:
                group.add_argument(flag, metavar=word, help=about)
    launch.set_defaults(target="vertex", num_jobs="1", worker_count="0", distribution="auto")

    jobs = add("jobs", "launch", "list, follow or cancel what was launched")
    about = "a launch's id or the end of that, or the id of one of its jobs"
    jobs.add_argument("launch", metavar="LAUNCH", nargs="?", help=about)
    doing = jobs.add_mutually_exclusive_group()
    about = f"{_FOLLOW}. By default, those of the latest launch"
    doing.add_argument("-f", "--follow", action="store_true", help=about)
    doing.add_argument("--cancel", action="store_true", help="end all the jobs of LAUNCH")
    about = "list the latest N launches (10)"
    jobs.add_argument("--limit", metavar="N", type=int, default=10, help=about)
