"""Where things are in a sweep's folder. Every path is relative, so that the folder can move."""

RUNS = "tunery-runs"
"""Where a sweep with no `path` gets its folder."""

RECORD = "sweep.db"
RECORD_COPY = "sweep-copy.db"
LOCK = "sweep.lock"
TRIALS = "trials"
EARLIER = "earlier"
UNRECORDED = "unrecorded"
"""For files of trials that the record doesn't know."""
JOBS = "jobs"
TOKEN = "token"
REQUESTS = "requests"
"""For a live sweep's controller, from other processes."""
CONTROLLER = "controller-"
"""It begins the name of an empty file, which is there while a controller with hosts runs."""
MAILBOX = "mailbox"
"""In the sweep's place in `storage`, if it has one."""

# A launched sweep's place in `storage` also has these, and `EARLIER`.
SEGMENTS = "record"
CLAIMS = "claims"
POINTER = "sweep-name"
"""In place of them: a file with the name of the place that has them."""
LAUNCHES = "tunery-launches"
"""Beside the sweeps' places."""


def storage_prefix_of(sweep: str) -> str:
    """In the sweep's place in `storage`, which the sweeps that `fresh` set aside have too."""
    return sweep[:12]


def log_of(trial: int, rank: int = 0) -> str:
    return f"{TRIALS}/{trial}/log-{rank}.txt" if rank else f"{TRIALS}/{trial}/log.txt"


def work_of(trial: int) -> str:
    return f"{TRIALS}/{trial}/work"


def attempt_of(trial: int) -> str:
    """With `storage`: a file with the number of the last attempt that used this copy of `work`."""
    return f"{TRIALS}/{trial}/attempt"


def config_of(trial: int, suffix: str) -> str:
    return f"{TRIALS}/{trial}/config{suffix}"


def checkpoints_of(trial: int | str) -> str:
    return f"{TRIALS}/{trial}/checkpoints"
