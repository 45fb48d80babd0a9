"""Runs `tunery import optuna`, which turns a stored Optuna study into a sweep."""

import sys
from argparse import Namespace
from importlib.util import find_spec

from tunery.display.text import printable, short_path, write
from tunery.model.errors import not_installed
from tunery.results.opening import absolute_folder


def import_optuna(arguments: Namespace) -> int:
    """Run `tunery import optuna`: add the trials that the sweep lacks, and say how many."""
    if find_spec("optuna") is None:
        raise not_installed("Optuna", "optuna")
    from tunery.optuna._recording import import_study
    from tunery.optuna._sources import opened_study

    folder = absolute_folder(arguments.path)
    with opened_study(arguments.source, arguments.study) as study:
        imported = import_study(study, folder)
    write([printable(imported.summary(short_path(folder)))], sys.stdout)
    return 0
