"""Runs a Ray Tune program on Tunery with no line changed: `python -m tunery.ray script.py`."""

import argparse
import os
import runpy
import sys


def main() -> None:
    """Run a script or a module as Python would. Importing this package has set up the aliases."""
    parser = argparse.ArgumentParser(
        prog="python -m tunery.ray", description="Run a Ray Tune program on Tunery."
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("program", help="the script, or with -m the module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own arguments")
    given = parser.parse_args()
    sys.argv[:] = sys.argv[sys.argv.index(given.program, 1) :]
    if given.is_module:
        runpy.run_module(given.program, run_name="__main__", alter_sys=True)
    elif not os.path.isfile(given.program):
        parser.error(f"there is no file {given.program}")
    else:
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(given.program))]
        runpy.run_path(os.path.abspath(given.program), run_name="__main__")


if __name__ == "__main__":
    main()
