"""The main function of a launched job, which runs the user's script or sweep file."""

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
from tunery.cloud._inside.tpu import has_tpu
from tunery.cloud._script import LibraryUsage
from tunery.model.errors import InputError, TuneryError
from tunery.model.launched_job import RANK, REPLICAS, launched_job_in
from tunery.model.secrets import Redactor, secrets_in

_BAD_INPUT = 2


TERMINATED = 128 + signal.SIGTERM
_INTERRUPTED = 128 + signal.SIGINT
_HERE = os.path.dirname(__file__) + os.sep
_INTERNAL_PATHS = (str(Path(__file__).parents[2]) + os.sep, "<string>")


def main() -> int:
    """Run the entry point, tell the launch's other jobs that it ended, and return its status."""
    parser = argparse.ArgumentParser("python -m tunery.cloud._inside", allow_abbrev=False)
    parser.add_argument("--distribution", choices=("auto", "none"), default="auto")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- ENTRY ARGS")
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the script or sweep file to run")
    launched_job = None
    try:
        launched_job = launched_job_in(os.environ)
        status = _run(command, is_distributed=options.distribution == "auto")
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
    """Prepare this process, run the entry point, and return its exit status."""
    machines = distribution.machines_in(os.environ)
    os.environ.update({RANK: str(machines.rank), REPLICAS: str(len(machines.peers))})
    file = Path(command[0])
    if not file.is_file():
        raise InputError(
            f"the job has no {file} in {Path.cwd()}. See that no ignore file leaves it out, or "
            "that the job's machines share that folder."
        )
    if not has_tpu():  # A TPU's runtime has its own signal handlers.
        faulthandler.enable()
    if not sys.flags.safe_path:
        del sys.path[0]  # `-m` put the working directory there.
    is_script = file.suffix == ".py"
    if is_script:
        sys.path.insert(0, str(file.resolve().parent))
    if not is_script or (usage := LibraryUsage.of(file)).runs_trials:
        # Trials run in other processes, which find their peers without the job's TF_CONFIG.
        os.environ.pop("TF_CONFIG", None)
    else:
        distribution.wait_for_names(machines)
        if is_distributed:
            distribution.set_up(usage, machines)
            if count := distribution.torchrun_process_count(usage, machines):
                return distribution.run_with_torchrun(count, command, machines)
    return run_script(command) if is_script else run_sweep_file(command)


def run_script(command: list[str]) -> int:
    """Run a script in this process as `python` would, and return its exit status."""
    # runpy would remove the script's module before its threads and atexit handlers are done.
    loader = SourceFileLoader("__main__", os.path.abspath(command[0]))
    module = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(module)
    names.update(__file__=loader.path, __loader__=loader, __builtins__=builtins)
    sys.argv = list(command)
    source = loader.get_data(loader.path)
    return _status_of(lambda: exec(compile(source, loader.path, "exec"), names))


def run_sweep_file(command: list[str]) -> int:
    """Run a sweep file with `tunery run` in this process, and return the exit status."""
    sys.argv = ["tunery", "run", *command]
    status = _status_of(lambda: runpy.run_module("tunery", run_name="__main__"))
    # `tunery run` has one status for every signal. A job has no keyboard, so it was SIGTERM.
    return TERMINATED if status == _INTERRUPTED else status


def _status_of(program: Callable[[], object]) -> int:
    """Call `program`, print any error, and return the status that Python would exit with."""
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
        _print_error(error)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _print_error(error: BaseException) -> None:
    """Print the error's traceback, with secrets hidden and without the launcher's frames.

    The user is shown only the end of the log, so the cause must come last and with few frames.
    """
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    if advice := distribution.keras_advice_for(error):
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
