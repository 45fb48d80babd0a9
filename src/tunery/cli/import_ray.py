"""Runs `tunery import ray`, which makes a sweep from the result folder of a real Ray Tune."""

import sys
from argparse import Namespace

from tunery.display.text import printable, short_path, write
from tunery.model.errors import InputError
from tunery.model.spec import Objective
from tunery.results.opening import absolute_folder
from tunery.runtime.importing import import_trials


def import_ray(arguments: Namespace) -> int:
    """Run `tunery import ray`: read the trials, add those that are new, and say how many."""
    # Imported late, since that package puts its names in Ray's place for the whole process.
    from tunery.tune.importing import read_results

    objectives = [Objective(metric, goal) for goal, metric in arguments.objectives]
    if not objectives:
        raise InputError(
            "Ray's folder doesn't say which metric was tuned. Give --minimize or --maximize."
        )
    source, folder = absolute_folder(arguments.source), absolute_folder(arguments.path)
    if folder.resolve().is_relative_to(source.resolve()):
        raise InputError(f"the import never changes {source}. Give a PATH outside it.")
    trials, space = read_results(source, objectives)
    imported = import_trials(folder, objectives, trials, space)
    write([imported.summary(printable(short_path(folder)))], sys.stdout)
    return 0
