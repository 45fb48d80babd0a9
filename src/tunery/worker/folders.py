"""The folders that this machine's workers use. `process.prepare` sets them at start-up.

A pickled runner looks them up here and holds no path of its own, so any machine can load it.
"""

from pathlib import Path

SCRATCH_VARIABLE = "TUNERY_SCRATCH"
"""The environment variable that gives `scratch` to the processes that a trial spawns."""

scratch = Path()
"""The executor's temporary folder, with the setup file, shared data and sockets."""
directory = Path()
"""The sweep's working directory, even if a trial has changed its own."""
