"""The folders of this machine's workers. A runner names none, so that any machine can load it."""

from pathlib import Path

SCRATCH_VARIABLE = "TUNERY_SCRATCH"
"""Tells the processes that a trial spawns where `scratch` is."""

scratch = Path()
directory = Path()
"""The sweep's working directory, whatever a trial has changed its own to."""
