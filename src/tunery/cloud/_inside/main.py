"""A launched job's process, from its arguments to its exit status."""

import argparse
import builtins
import faulthandler
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from tunery.cloud._inside import distribution
from tunery.cloud._inside.distribution import keras_advice_for, machines_in, set_up, wait_for_names
from tunery.cloud._inside.tpu import has_tpu
from tunery.cloud._script import LibraryUsage
from tunery.model.errors import InputError, TuneryError
from tunery.model.launched_job import RANK, REPLICAS, launched_job_in
from tunery.model.secrets import Redactor, secrets_in

_BAD_INPUT = 2


def main() -> int:
    parser = argparse.ArgumentParser("python -m tunery.cloud._inside", allow_abbrev=False)
    parser.add_argument("--distribution", choices=("auto", "none"), default="auto")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- ENTRY ARGS")
    given = parser.parse_args()
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("name the script or sweep file to run")
    launched_job = None
    try:
        launched_job = launched_job_in(os.environ)
        status = _run(command, is_distributed=given.distribution == "auto")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        status = _BAD_INPUT
    # After SIGTERM the service may start the job again, so the others are to wait for it.
    if launched_job and status != TERMINATED:
        from tunery.runtime.job_notices import announce_exit

        announce_exit(status)
    distribution.exit_now_if_jax_would_hang(status)
    return status


def _run(command: list[str], is_distributed: bool) -> int:
    machines = machines_in(os.environ)
    os.environ.update({RANK: str(machines.rank), REPLICAS: str(len(machines.peers))})
    file = Path(command[0])
    if not file.is_file():
        raise InputError(
            f"the job has no {file} in {Path.cwd()}. See that no ignore file leaves it out, or "
            "that the job's machines share that folder."
        )
    if not has_tpu():  # Its runtime has handlers of its own.
        faulthandler.enable()
    if not sys.flags.safe_path:
        del sys.path[0]  # `-m` put the working directory there.
    is_script = file.suffix == ".py"
    if is_script:
        sys.path.insert(0, str(file.resolve().parent))
    if not is_script or (usage := LibraryUsage.of(file)).runs_trials:
        # Trials are other processes, which meet by themselves and must not inherit a cluster.
        os.environ.pop("TF_CONFIG", None)
    else:
        wait_for_names(machines)
        if is_distributed:
            set_up(usage, machines)
            if count := distribution.torchrun_process_count(usage, machines):
                return distribution.run_with_torchrun(count, command, machines)
    return run_script(command) if is_script else run_sweep_file(command)


TERMINATED = 128 + signal.SIGTERM
_INTERRUPTED = 128 + signal.SIGINT
_HERE = os.path.dirname(__file__) + os.sep
_INTERNAL_PATHS = (str(Path(__file__).parents[2]) + os.sep, "<string>")


def run_script(command: list[str]) -> int:
    # Not runpy, which takes the script's module away again before threads and atexit are done.
    loader = SourceFileLoader("__main__", os.path.abspath(command[0]))
    module = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(module)
    names.update(__file__=loader.path, __loader__=loader, __builtins__=builtins)
    sys.argv = list(command)
    source = loader.get_data(loader.path)
    return _status_of(lambda: exec(compile(source, loader.path, "exec"), names))


def run_sweep_file(command: list[str]) -> int:
    sys.argv = ["tunery", "run", *command]
    status = _status_of(lambda: runpy.run_module("tunery", run_name="__main__"))
    # It has one status for every signal, and a job has no keyboard.
    return TERMINATED if status == _INTERRUPTED else status


def _status_of(program: Callable[[], object]) -> int:
    try:
        program()
    except SystemExit as exit:
        if exit.code == TERMINATED:
            from tunery.runtime.job_notices import terminated

            terminated.set()  # Now, since the script's Oracles close as its frames are freed.
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except BaseException as error:
        _show(error)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _show(error: BaseException) -> None:
    """The user is shown the end of the log, so the cause comes last and with few frames."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    if advice := keras_advice_for(error):
        error.add_note(advice)
    sys.stdout.flush()
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return
    details = traceback.TracebackException(type(error), error, trace)
    stack = details.stack
    while (
        isinstance(error, TuneryError) and stack and stack[-1].filename.startswith(_INTERNAL_PATHS)
    ):
        stack.pop()
    sys.stderr.write(Redactor(secrets_in(os.environ)).text("".join(details.format())))
