"""Runs `tunery confirm`, which trains a sweep's best configs again on fresh seeds."""

import signal
import sys
from argparse import Namespace

from tunery.analysis.confirmation import confirmation_of
from tunery.cli.main import FAILED, INTERRUPTED
from tunery.display.summary import summary
from tunery.display.text import short_path, write
from tunery.model.errors import InputError
from tunery.results.opening import absolute_folder
from tunery.results.status import raise_if_failed
from tunery.runtime.confirming import start_confirming
from tunery.runtime.waiting import watch


def confirm(arguments: Namespace) -> int:
    """Run `tunery confirm`: add the fresh runs that are missing, and print the summary."""
    folder = absolute_folder(arguments.folder)
    location = short_path(folder)
    counts = {"top": arguments.top, "seeds": arguments.seeds}
    given = {name: count for name, count in counts.items() if count is not None}
    try:
        running = start_confirming(
            folder, given, arguments.on_change, arguments.retry_failed, arguments.quiet
        )
    except InputError as error:
        if error.key[:1] == ("confirm",):
            error.key = (f"--{error.key[-1]}",)
        raise
    running.location = location  # The working directory is now that of the trials.
    if interruption := watch(running):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        raise_if_failed(running)
    with running.reading() as sweep_state:
        lines = summary(sweep_state, location, False, None, running.reports)
        write(lines, sys.stderr if interruption else sys.stdout)
        found = confirmation_of(sweep_state.trials, sweep_state.spec)
    return INTERRUPTED if interruption else 0 if found and found.winner else FAILED
