"""The parser of the command line: the commands, and the arguments and flags that each takes.

To add a command, declare it in `_build` with the name of a module in this package. Then define a
function with the command's name in that module.
"""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NoReturn

from tunery.model.errors import InputError, under, unknown
from tunery.model.options import GOALS, OPTIONS
from tunery.model.values import Json
from tunery.version import __version__

# The flags for a sweep file's keys that are not options. Each has a metavar (None for a switch) and
# a help text.
_TARGET_FLAGS: dict[str, tuple[str | None, str]] = {
    "function": ("TARGET", "file.py:name or package.module:name"),
    "command": ("TEXT", "the program to run, with placeholders"),
    "space": ("MAPPING", "the parameters to tune"),
    "directory": ("DIR", "the folder in which trials run"),
    "shell": (None, "run the command with /bin/sh"),
    "env": ("MAPPING", "variables to add to the command's environment"),
    "args": ("STYLE", "how {args} is written, such as flags or hydra"),
    "base_config": ("FILE", "the config file that is copied and patched for {trial.config}"),
    "metrics": ("MAPPING", "a regex or a file for each metric"),
    "step_metric": ("METRIC", "the metric that counts steps"),
    "checkpoints": ("GLOB", "the checkpoint files that the script saves in {trial.dir}"),
    "on_resume": ("ARGS", "arguments to add when there is a checkpoint, such as --resume"),
    "own_folders": ("FOLDER", "a fixed output folder of the script, kept apart for each trial"),
    "capture": ("LIBRARY", "a tracking library, such as wandb, whose calls go to the sweep"),
}
# A flag with one of these metavars keeps its value as text. Other values are parsed as YAML.
_TEXT_METAVARS = {
    "TARGET",
    "TEXT",
    "STYLE",
    "FILE",
    "METRIC",
    "GLOB",
    "DIR",
    "MODE",
    "TIME",
    "URL",
    "ADDRESS",
    "HOSTS",
}

ONE_RUN_OPTIONS = ("fresh", "retry_failed", "on_change")
"""The flags that apply to one run. A written file or a suggested command leaves them out."""
_PAIR_FLAGS = ("budget", "confirm", "resources", "stop", "env")
"""The flags for mappings that also take `NAME=VALUE`, and may be repeated."""
_ONE_LINE_EXAMPLE = "--minimize val_loss -- python train.py --lr tune:1e-5..1e-1"
_TUNE_HELP = f"""\
To tune a script in one line, write tune: in place of each value:
  %(prog)s {_ONE_LINE_EXAMPLE}

  tune:1..4        an integer
  tune:0.0..0.5    any number in that range
  tune:1e-5..1e-1  on a log scale, as the ends differ by a factor of 100 or more
  tune:8..64:log   on the scale that :log or :lin names
  tune:adam,sgd    one of these"""

_COMMANDS_WITH_JSON = (
    *("plan", "status", "best", "trials", "show", "explain", "compare"),
    *("add", "launch", "jobs"),
)
_AddCommand = Callable[[str, str, str], ArgumentParser]
"""Adds a command, given its name, its module in this package, and its help."""

# The flags of `tunery launch`, by heading. Each has its name, its metavar and its help text.
_LAUNCH_FLAGS = {
    "where": (
        ("--target", "NAME", "vertex (the default), azureml, kubernetes, slurm, ray or local"),
        ("--set", "KEY=VALUE", "an argument of the target, as in project=mine or env.DEBUG=1"),
        ("--num-jobs", "N", "how many copies of the job share one sweep (1)"),
        ("--storage", "URL", "a bucket or folder that the jobs and this machine reach"),
        ("--label", "KEY=VALUE", "a label for the jobs"),
        ("--service-account", "NAME", "the account that the jobs run as"),
    ),
    "each job's machines (by default one, with a T4 in a cloud and one CPU elsewhere)": (
        ("--machine", "PRESET", "such as CPU, T4_1X, V100_4X or TPU"),
        ("--cpus", "N", "at least N CPUs, in place of --machine"),
        ("--gpus", "N", "N GPUs; choose their kind with --set accelerator=NAME"),
        ("--tpus", "N", "N TPU chips"),
        ("--memory", "SIZE", "at least this much memory, as in 16GB"),
        ("--worker-count", "N", "more machines besides the first (0)"),
        (
            "--worker-machine",
            "PRESET",
            "the preset of those machines, if it is not the first one's",
        ),
        ("--distribution", "MODE", "auto sets up what the framework needs (the default); or none"),
    ),
    "the image, on vertex, azureml and kubernetes": (
        ("--image", "NAME", "the name that the image is pushed to"),
        ("--requirements", "FILE", "packages to install in it"),
        ("--parent-image", "NAME", "the base image"),
        ("--cache-from", "NAME", "an image whose layers may be reused"),
        ("--build-bucket", "NAME", "build with Cloud Build, uploading through this bucket"),
    ),
}
_FOLLOW_HELP = "print the jobs' output until they end; exit 1 unless they succeed"


class _AddObjective(argparse.Action):
    """Collects `--minimize` and `--maximize` in one list, in the order given.

    The order matters, because the first objective is the score.
    """

    def __call__(
        self, _: object, namespace: argparse.Namespace, metric: Any, flag: Any = None
    ) -> None:
        namespace.objectives = [*namespace.objectives, (self.dest, metric)]


def _add_sweep_flags(command: argparse.ArgumentParser) -> None:
    """Add a flag to `command` for each key of a sweep file."""
    flags = command.add_argument_group("flags that override the file's keys")
    command.set_defaults(objectives=[])
    for name, placeholder, help_text in _sweep_flags():
        if name in GOALS:
            flags.add_argument(
                flag_of(name), action=_AddObjective, metavar=placeholder, help=help_text
            )
        elif name == "confirm":
            bare: dict[str, Any] = {"nargs": "?", "const": "true", "action": "append"}
            flags.add_argument(flag_of(name), metavar=placeholder, help=help_text, **bare)
        elif name in _PAIR_FLAGS or (name in OPTIONS and OPTIONS[name].is_repeatable):
            flags.add_argument(flag_of(name), action="append", metavar=placeholder, help=help_text)
        elif placeholder:
            flags.add_argument(flag_of(name), metavar=placeholder, help=help_text)
        else:
            flags.add_argument(flag_of(name), action=argparse.BooleanOptionalAction, help=help_text)


def settings_from(arguments: argparse.Namespace) -> dict[str, Json]:
    """Return the sweep flags that were given, as the keys and values of a sweep file."""
    settings: dict[str, Json] = {}
    for goal, metric in arguments.objectives:
        is_list = metric.startswith("[") and metric.endswith("]")
        given = _parse_flag_value(goal, metric) if is_list else metric
        settings.setdefault(goal, []).extend(given if isinstance(given, list) else [given])
    for name, metavar, _ in _sweep_flags():
        value = getattr(arguments, name)
        is_text = metavar in _TEXT_METAVARS or (metavar == "ARGS" and str(value)[:1] != "[")
        if name in _PAIR_FLAGS and value is not None:
            value = _merged_mappings(name, value)
        elif metavar and not is_text and value is not None:
            value = _parse_flag_value(name, value)
        if value is not None:
            settings[name] = value
    if (hosts := settings.pop("hosts", None)) is not None:
        settings["executor"] = _ssh_executor(hosts, settings.get("executor", "ssh"))
    return settings


def _ssh_executor(hosts: str, executor: Json) -> Json:
    """Return the `executor` that `--hosts` stands for, with the arguments of `--executor`."""
    given = executor if isinstance(executor, dict) else {"name": executor}
    if (name := given.get("name", "ssh")) != "ssh":
        raise InputError(f"it is for the ssh executor, not {name}. Leave one out.", ("--hosts",))
    return given | {"name": "ssh", "hosts": [host.strip() for host in hosts.split(",")]}


def _merged_mappings(name: str, texts: list[str]) -> Json:
    """Merge the values of a repeated flag. Each is `NAME=VALUE`, or a mapping in YAML."""
    merged: dict[str, Json] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if equals and key.isidentifier():
            merged[key] = value if name == "env" else _parse_flag_value(name, value)
        elif isinstance(parsed := _parse_flag_value(name, text), dict):
            merged |= parsed
        else:
            return parsed  # The option's own check explains what is wrong with it.
    return merged


def _parse_flag_value(name: str, text: str) -> Json:
    """Parse a flag's value as YAML. An error names the flag."""
    from tunery.formats.yaml_reader import parse_value

    with under(flag_of(name)):
        return parse_value(text)


def flags_given(arguments: argparse.Namespace, leaving_out: Container[str | None]) -> list[str]:
    """Return the sweep flags that were given, as words for a new command line.

    `leaving_out` has the names of the options to omit.
    """
    words = [word for goal, metric in arguments.objectives for word in (flag_of(goal), metric)]
    for name, _, _ in _sweep_flags():
        if (value := getattr(arguments, name)) is not None and name not in leaving_out:
            flag = flag_of(name if value is not False else f"no_{name}")
            for each in value if isinstance(value, list) else [value]:
                words += [flag] if isinstance(each, bool) else [flag, each]
    return words


def flag_of(name: str) -> str:
    """Return the flag for an option's name, such as `--max-steps` for `max_steps`."""
    return f"--{name.replace('_', '-')}"


def _sweep_flags() -> Iterator[tuple[str, str | None, str]]:
    """Yield each sweep flag's name, its metavar (None for a switch) and its help text."""
    for name, option in OPTIONS.items():
        yield name, option.metavar, option.help + "; repeatable" * option.is_repeatable
        if name == "executor":
            yield "hosts", "HOSTS", "run trials on these machines over SSH, as in lab1,lab2"
    for name, (metavar, help_text) in _TARGET_FLAGS.items():
        yield name, metavar, help_text


class _Parser(ArgumentParser):
    """An `ArgumentParser` that raises `InputError` for a bad command line, and does not exit."""

    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, without the program's name.

    In the result, `name` is the command and `module` is the module that defines it. `passed_on` has
    the script's words, which follow `--`. With no words, this prints the help and exits.
    """
    parser, commands = _build()
    if not words:
        parser.print_help()
        parser.exit()
    if words[0] not in commands and not words[0].startswith("-"):
        raise InputError(unknown("command", words[0], commands))
    # Keep the script's own arguments from argparse, which would parse them and drop a second `--`.
    passes_on = words[0] in commands and "[-- " in (commands[words[0]].usage or "")
    end = words.index("--") if passes_on and "--" in words else len(words)
    arguments, extra = parser.parse_known_args(_with_dashed_values_joined(words[:end]))
    arguments.passed_on = list(words[end + 1 :])
    if hasattr(arguments, "file"):
        _check_sweep_source(arguments, extra, has_command=end < len(words))
    if flag := next((word for word in extra if word.startswith("-")), None):
        known = [*commands[arguments.name]._option_string_actions]
        if arguments.name == "import":
            known += ["--study"] if arguments.tool == "optuna" else map(flag_of, GOALS)
        message = unknown("flag", flag.partition("=")[0], known)
        if arguments.name in ("launch", "init") or arguments.passed_on:
            message = message.partition(" Use one of")[0] + " The script's own flags go after `--`."
        raise InputError(message)
    if hasattr(arguments, "values"):
        arguments.values += extra  # argparse takes only those that come before any flag.
    elif extra:
        commands[arguments.name].error(f"{extra[0]!r} is one argument too many")
    if arguments.name == "import":
        arguments.name = arguments.module  # No function can be called `import`.
    return arguments


def _check_sweep_source(arguments: argparse.Namespace, extra: list[str], has_command: bool) -> None:
    """Raise unless the sweep is given in one way: as a file, as `--space`, or after `--`."""
    example = f"as in `tunery {arguments.name} {_ONE_LINE_EXAMPLE}`"
    if any("tune:" in word for word in (arguments.file or "", *extra)):
        raise InputError(f"the command to tune must come after `--`, {example}.")
    if has_command and not arguments.passed_on:
        raise InputError(f"nothing follows `--`. Put the command there, {example}.")
    if any(word.startswith("-") for word in extra):
        return  # The caller reports the unknown flag, whose value argparse took for the file.
    if has_command and (other := arguments.file or arguments.command or arguments.function):
        raise InputError(
            f"both {other!r} and a command after `--` say what to run. Give only one of them."
        )
    has_flags = arguments.space or arguments.function or arguments.command
    if not (has_command or extra or arguments.file is not None or has_flags):
        raise InputError(f"give a sweep FILE, or a command after `--`, {example}.")


def _with_dashed_values_joined(words: Sequence[str]) -> list[str]:
    """Join `--on-resume` and `--sort` to their values, which argparse could take for flags."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] in (["--on-resume"], ["--sort"]) and "--" not in (*joined, word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    """Build the main parser. Return it, and each command's parser by name."""
    parser = _Parser(
        prog="tunery",
        description="Finds good hyperparameters with little compute, and never loses work.",
        epilog=f"To start, try: tunery run {_ONE_LINE_EXAMPLE}",
    )
    parser.add_argument("--version", action="version", version=f"tunery {__version__}")
    group = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")

    def add(name: str, module: str, help_text: str) -> ArgumentParser:
        command = group.add_parser(
            name, help=help_text, description=f"{help_text[0].upper()}{help_text[1:]}."
        )
        command.set_defaults(module=module)
        if name in _COMMANDS_WITH_JSON:
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    def add_file_command(name: str, module: str, help_text: str) -> ArgumentParser:
        command = add(name, module, help_text)
        command.usage = "%(prog)s [FILE] [flags] [-- COMMAND]"
        command.description = f"{command.description}\n\n{_TUNE_HELP}"
        command.formatter_class = argparse.RawDescriptionHelpFormatter
        help_text = "a sweep in YAML, JSON or TOML; not needed with a COMMAND or --space"
        command.add_argument("file", metavar="FILE", nargs="?", help=help_text)
        _add_sweep_flags(command)
        return command

    def add_folder_command(name: str, module: str, help_text: str) -> ArgumentParser:
        command = add(name, module, help_text)
        command.add_argument("folder", metavar="DIR", help="the sweep's folder")
        return command

    add_file_command("run", "run", "run a sweep, or resume it")
    plan = add_file_command("plan", "run", "check a sweep file and show what would run")
    plan.add_argument("--limit", metavar="N", type=int, help="show at most N trials")
    add_file_command("check", "check", "run a few steps of one trial, and test that it resumes")
    add_file_command("convert", "convert", "print a sweep file in Tunery's own format")
    _add_init_flags(add("init", "init", "print a sweep file from a script's own arguments"))
    _add_result_commands(add_folder_command)
    _add_decision_commands(add, add_folder_command)
    _add_control_commands(add_folder_command)
    _add_import_sources(add("import", "", "make a sweep from another tool's results"))
    _add_worker_flags(add("worker", "worker", "lend this machine to a sweep"))
    _add_launch_commands(add)
    add("schema", "schema", "print a JSON Schema of sweep files, for editors")
    return parser, dict(group.choices)


def _add_init_flags(command: ArgumentParser) -> None:
    """Add the arguments of `tunery init`."""
    command.usage = "%(prog)s SCRIPT [flags] [-- ARGS]"
    command.add_argument("script", metavar="SCRIPT", help="a Python file. ARGS are passed to it")
    command.set_defaults(objectives=[])
    for goal in GOALS:
        help_text = f"the metric to {goal}; by default it is guessed"
        command.add_argument(flag_of(goal), action=_AddObjective, metavar="METRIC", help=help_text)
    help_text = "how long the script may take to parse its arguments (2m)"
    command.add_argument("--timeout", metavar="TIME", default="2m", help=help_text)


def _add_import_sources(command: ArgumentParser) -> None:
    """Add the tools that `tunery import` reads. Each has a module and a function of one name."""
    tools = command.add_subparsers(dest="tool", required=True, metavar="TOOL")
    optuna = tools.add_parser("optuna", help="an Optuna study")
    optuna.add_argument("source", metavar="SOURCE", help="a storage URL, or a journal file")
    optuna.add_argument("--study", metavar="NAME", help="the study, if there are several")
    ray = tools.add_parser("ray", help="a Ray Tune experiment")
    ray.add_argument("source", metavar="FOLDER", help="the experiment's result folder")
    ray.set_defaults(objectives=[])
    for goal in GOALS:
        help_text = f"the metric to {goal}"
        ray.add_argument(flag_of(goal), action=_AddObjective, metavar="METRIC", help=help_text)
    for name, tool in tools.choices.items():
        tool.add_argument("path", metavar="PATH", help="the sweep's folder, new or imported before")
        tool.set_defaults(module=f"import_{name}")


def _add_result_commands(add: _AddCommand) -> None:
    """Add the commands that only read a sweep's folder."""
    add("status", "results", "show a sweep's progress, and why trials failed")
    add("best", "results", "show the best trial")
    trials = add("trials", "results", "list the trials")
    trials.add_argument("--format", choices=("table", "json", "csv"), default="table")
    help_text = "list only the trials that no other trial beats on every objective"
    trials.add_argument("--pareto", action="store_true", help=help_text)
    help_text = "sort by these columns, as in score or -lr,step; a score sorts best first"
    trials.add_argument("--sort", metavar="COLUMNS", help=help_text)
    help_text = "list only the trials for which this holds, as in 'lr < 0.01 and val_acc > 0.9'"
    trials.add_argument("--where", metavar="CONDITION", help=help_text)
    help_text = "show only these columns, as in trial,score,lr"
    trials.add_argument("--columns", metavar="COLUMNS", help=help_text)
    show = add("show", "results", "show the details of one trial")
    logs = add("logs", "results", "print a trial's output")
    for command in (show, logs):
        command.add_argument("id", metavar="ID", type=int, help="the trial's id")
    logs.add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the trial ends"
    )
    logs.add_argument(
        "--rank", metavar="N", type=int, default=0, help="the replica whose output to print (0)"
    )
    report = add("report", "dashboard", "write the dashboard's views as one HTML file")
    report.add_argument("-o", "--output", metavar="FILE", required=True, help="where to write it")
    trace = add("timeline", "results", "write what ran when, as a Chrome trace")
    trace.add_argument("-o", "--output", metavar="FILE", help="where to write it (stdout)")


def _add_decision_commands(add: _AddCommand, add_folder_command: _AddCommand) -> None:
    """Add the commands that help to choose a model, and to take it out of the sweep."""
    confirm = add_folder_command("confirm", "confirm", "run the best configs again on fresh seeds")
    confirm.add_argument("--top", metavar="N", type=int, help="how many configs (3)")
    confirm.add_argument("--seeds", metavar="N", type=int, help="how many runs of each (5)")
    help_text = "after an edit to the code: error or continue"
    modes = ("error", "continue")
    confirm.add_argument(
        "--on-change", metavar="MODE", choices=modes, default="error", help=help_text
    )
    help_text = "run the failed fresh runs again"
    confirm.add_argument("--retry-failed", action="store_true", help=help_text)
    confirm.add_argument("--quiet", action="store_true", help="show no progress")
    explain = add_folder_command("explain", "explain", "say what a sweep found and what to do next")
    explain.add_argument("--next", metavar="FILE", help="write the sweep file to run next")
    compare = add("compare", "compare", "show what differs between trials, or between sweeps")
    help_text = "a sweep as DIR, or a trial as DIR:ID. A bare ID is a trial of the DIR before it"
    compare.add_argument("items", metavar="ITEM", nargs="+", help=help_text)
    export = add_folder_command("export", "export", "write a trial's model and config to a folder")
    export.add_argument("-o", "--output", metavar="FOLDER", required=True, help="a new folder")
    export.add_argument("--trial", metavar="ID", type=int, help="the trial's id (the best)")


def _add_control_commands(add: _AddCommand) -> None:
    """Add the commands that can change a sweep."""
    added = add("add", "control", "have a live sweep run a config next")
    help_text = "values as in a sweep file; the other parameters are sampled"
    added.add_argument("values", metavar="NAME=VALUE", nargs="*", help=help_text)
    added.add_argument("--name", dest="label", metavar="TEXT", help="a label for the trial")
    stop = add("stop", "control", "stop a live sweep, or one of its trials")
    stop.add_argument("id", metavar="ID", type=int, nargs="?", help="the trial's id")
    change = add("set", "control", "change a live sweep's trials, workers or space")
    help_text = (
        "trials=N, workers=N, or a parameter as in space.lr=1e-4..1e-2 or space.act=relu,gelu"
    )
    change.add_argument("values", metavar="NAME=VALUE", nargs="+", help=help_text)
    shown = add("dashboard", "dashboard", "serve a live page and the REST API")
    help_text = "the port to listen on; 0 picks a free one (8642, or a free one if that is taken)"
    shown.add_argument("--port", metavar="N", type=int, help=help_text)
    help_text = "the address to listen on; 0.0.0.0 lets other machines in (127.0.0.1)"
    shown.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help=help_text)
    clean = add("clean", "control", "remove checkpoints that the sweep no longer needs")
    clean.add_argument("--keep", metavar="N", type=int, default=1, help="keep the best N (1)")
    help_text = "also remove the checkpoints of unfinished trials, which would then start over"
    clean.add_argument("--unfinished", action="store_true", help=help_text)


def _add_worker_flags(command: ArgumentParser) -> None:
    """Add the arguments of `tunery worker`."""
    help_text = "the host:port of the sweep's `listen`; or its folder, or its place in `storage`"
    help_text += " ($TUNERY_ADDRESS)"
    command.add_argument("address", metavar="ADDRESS", nargs="?", help=help_text)
    command.add_argument("--cpus", metavar="N", type=float, help="lend N CPUs (all)")
    command.add_argument("--gpus", metavar="N", type=float, help="lend the first N GPUs (all)")
    command.add_argument("--tpus", metavar="N", type=int, help="lend N TPU chips (none)")
    command.add_argument("--memory", metavar="SIZE", help="lend this much memory (all)")
    help_text = "give up when no controller has answered for this long (10m)"
    command.add_argument("--patience", metavar="TIME", default="10m", help=help_text)
    help_text = "the time that trials get to save after Ctrl-C, SIGTERM or SIGUSR1 (30s)"
    command.add_argument("--notice", metavar="TIME", default="30s", help=help_text)
    command.add_argument("--lease", help=argparse.SUPPRESS)


def _add_launch_commands(add: _AddCommand) -> None:
    """Add `tunery launch` and `tunery jobs`."""
    launch = add("launch", "launch", "run a script as jobs on a cluster or in a cloud")
    launch.usage = "%(prog)s SCRIPT [flags] [-- ARGS]"
    help_text = "a script, a notebook or a sweep file. ARGS are passed to it"
    launch.add_argument("script", metavar="SCRIPT", help=help_text)
    launch.add_argument("-f", "--follow", action="store_true", help=_FOLLOW_HELP)
    help_text = "show what would be built and submitted, without doing it"
    launch.add_argument("--dry-run", action="store_true", help=help_text)
    for heading, flags in _LAUNCH_FLAGS.items():
        group = launch.add_argument_group(heading)
        for flag, word, help_text in flags:
            if word == "KEY=VALUE":
                help_text += "; repeatable"
                group.add_argument(flag, metavar=word, help=help_text, action="append", default=[])
            else:
                group.add_argument(flag, metavar=word, help=help_text)
    launch.set_defaults(target="vertex", num_jobs="1", worker_count="0", distribution="auto")

    jobs = add("jobs", "launch", "list, follow or cancel what was launched")
    help_text = "a launch's id, the last characters of that id, or the id of one of its jobs"
    jobs.add_argument("launch", metavar="LAUNCH", nargs="?", help=help_text)
    actions = jobs.add_mutually_exclusive_group()
    help_text = f"{_FOLLOW_HELP}. Without LAUNCH, it follows the latest launch"
    actions.add_argument("-f", "--follow", action="store_true", help=help_text)
    actions.add_argument("--cancel", action="store_true", help="end all the jobs of LAUNCH")
    help_text = "list the latest N launches (10)"
    jobs.add_argument("--limit", metavar="N", type=int, default=10, help=help_text)
