"""The names of the files and folders of a sweep, on disk and in `storage`.

Every path is relative, so that the sweep's folder can be moved.
"""

RUNS = "tunery-runs"
"""The parent folder of sweeps that have no `path`."""

RECORD = "sweep.db"
RECORD_COPY = "sweep-copy.db"
"""A copy of the record for readers, on a network file system."""
LOCK = "sweep.lock"
SWEEP_FILE = "sweep.yaml"
"""The sweep file that is equivalent to a one-line command."""
TRIALS = "trials"
EARLIER = "earlier"
"""Holds the sweeps that `fresh` has set aside."""
UNRECORDED = "unrecorded"
"""Holds the files of trials that are not in the record."""
JOBS = "jobs"
"""Holds the logs of jobs."""
TOKEN = "token"
"""The file with the secret that a lent machine needs in order to join."""
REQUESTS = "requests"
"""Holds the requests of other processes to a live sweep's controller."""
CONTROLLER = "controller-"
"""The name prefix of a folder that exists while a controller with hosts runs."""
MAILBOX = "mailbox"
"""Holds the messages between the controller and hosts, in the sweep's storage location."""

# A launched sweep's storage location also has these, and `EARLIER`.
SEGMENTS = "record"
CLAIMS = "claims"
POINTER = "sweep-name"
"""A file that replaces the two above. It names the location that has them."""
LAUNCHES = "tunery-launches"
"""Holds the files of each launch. It is beside the sweeps' locations."""


def storage_prefix_of(sweep: str) -> str:
    """Return the subfolder for a sweep's id, within its storage location.

    The sweeps that `fresh` has set aside share that location, so each needs its own subfolder.
    """
    return sweep[:12]


def log_of(trial: int, rank: int = 0) -> str:
    return f"{TRIALS}/{trial}/log-{rank}.txt" if rank else f"{TRIALS}/{trial}/log.txt"


def work_of(trial: int) -> str:
    return f"{TRIALS}/{trial}/work"


def earlier_work_of(trial: int) -> str:
    """Return the folder for what was in `work` when a trial with `on_resume` started over."""
    return f"{TRIALS}/{trial}/earlier-work"


def restored_of(trial: int) -> str:
    """Return the file that names the last attempt for which replicas have prepared `work`."""
    return f"{TRIALS}/{trial}/restored"


def attempt_of(trial: int) -> str:
    """Return the file that names the last attempt to use this copy of `work`, with `storage`."""
    return f"{TRIALS}/{trial}/attempt"


def config_of(trial: int, suffix: str) -> str:
    return f"{TRIALS}/{trial}/config{suffix}"


def checkpoints_of(trial: int | str) -> str:
    return f"{TRIALS}/{trial}/checkpoints"
