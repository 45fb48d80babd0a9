"""For the trainings beside this file, which tests copy into a project.

Each takes a `case`: `short` ends by itself after 3 steps, `long` would outlast `max_steps`, and
`early` is ended by the framework's early stopping.
"""

import hashlib

import tunery as tn


def trained(what):
    """Leaves a line for each piece of training, so that a repeat shows."""
    with open(f"trained-{tn.trial().id}", "a") as file:
        file.write(f"{what}\n")


def digest(arrays):
    return hashlib.sha256(repr([array.tolist() for array in arrays]).encode()).hexdigest()
