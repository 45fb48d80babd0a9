"""Running Slurm's commands, and telling a passing fault from a refusal."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress

from tunery.jobs.service import JobStatus, Phase
from tunery.model.errors import InputError

_TIMEOUT = 60.0

_TRANSIENT = re.compile(
    r"timed out|unable to contact|temporarily|zero bytes|connection (refused|reset|failure)"
    r"|communication|standby mode|try again|unexpected message|i/o error|MaxSubmitJob|GrpSubmitJob",
    re.IGNORECASE,
)
# The first would hide jobs from us, or make a command wait. The masks name this machine's GPUs.
_NEVER_PASSED = re.compile(
    r"(SQUEUE|SCANCEL|SACCT|SINFO)_.*|SBATCH_(WAIT|ARRAY_INX|ERROR)"
    r"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
_OF_THIS_JOB = re.compile(r"(SLURMD?|SRUN|PMIX?|SBATCH_(CPU|MEM)_BIND)(_.*)?|TMPDIR")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class SlurmRefusal(OSError):
    """Slurm understood, and said no."""


def require(*programs: str) -> None:
    for program in programs:
        if shutil.which(program) is None:
            raise InputError(
                f"Slurm's `{program}` is not on the PATH. Run this on a login node of the "
                "cluster, or load Slurm's module first."
            )


def call(
    *argv: str, script: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            argv,
            input=script,
            env={**inherited(os.environ), **(env or {})},
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_TIMEOUT,
            start_new_session=True,  # Ctrl-C must not cut a submission in two.
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"{argv[0]} gave no answer in {_TIMEOUT:g}s") from None
    if done.returncode == 0:
        return done
    message = _error_text(done.stderr) or f"{argv[0]} ended with status {done.returncode}"
    is_transient = done.returncode < 0 or _TRANSIENT.search(message)
    raise OSError(message) if is_transient else SlurmRefusal(message)


def inherited(environment: Mapping[str, str]) -> dict[str, str]:
    """What Slurm's commands get, and so the jobs. `srun` would obey an enclosing job's settings."""
    is_in_job = "SLURM_JOB_ID" in environment
    return {
        name: value
        for name, value in environment.items()
        if not _NEVER_PASSED.fullmatch(name)
        and not (is_in_job and _OF_THIS_JOB.fullmatch(name) and name not in _OF_THE_CLUSTER)
    }


def _error_text(errors: str) -> str:
    preamble = r"^(s[a-z]+: )?(error: )?(Batch job submission failed: |allocation failure: )?"
    lines = (re.sub(preamble, "", line).strip(" .") for line in errors.splitlines())
    return "; ".join(dict.fromkeys(line for line in lines if line and not line.startswith("Try ")))


# A field with no width is never cut short. The JSON output is of no use: it needs a plugin, and
# changes with each release.
QUEUE_FORMAT = "JobID:|,State:|,exit_code:|,Partition:|,Name:|,Reason:"
_ACCOUNTING_FORMAT = "JobIDRaw,State,ExitCode,Partition,JobName,Reason"

_ENDINGS: dict[str, tuple[Phase, str]] = {
    "COMPLETED": ("succeeded", "it finished"),
    "CANCELLED": ("cancelled", "it was cancelled"),
    "TIMEOUT": ("failed", "it reached its time limit"),
    "DEADLINE": ("failed", "it reached its deadline"),
    "OUT_OF_MEMORY": ("failed", "it ran out of memory"),
    "NODE_FAIL": ("failed", "its node failed"),
    "BOOT_FAIL": ("failed", "its node failed to boot"),
    "PREEMPTED": ("failed", "it was preempted"),
}
# COMPLETING hides how the job ended, so that is waited out.
_RUNNING = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING")
# Not PartitionConfig or InvalidAccount, which Slurm may show for a moment before the true reason,
# nor PartitionNodeLimit, which may mean only that nodes are down.
_NEVER_CLEARS = re.compile(
    r"PartitionTimeLimit|BadConstraints|DependencyNeverSatisfied|InvalidQOS"
    r"|(Account|QOS)NotAllowed|MaxMemPerLimit|QOSMin\w+|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?"
)


def read_statuses(output: str, group: str) -> list[JobStatus]:
    return sorted(_statuses(output, group), key=lambda job: int(job.id))


def final_statuses(gone: list[JobStatus], group: str) -> list[JobStatus]:
    """Of jobs that left the queue between two polls."""
    recorded = {}
    if gone:
        numbers = ",".join(job.id for job in gone)
        layout = ("--allocations", "--noheader", "--parsable2", f"--format={_ACCOUNTING_FORMAT}")
        with suppress(OSError):
            output = call("sacct", f"--jobs={numbers}", *layout).stdout
            recorded = {job.id: job for job in read_statuses(output, group) if job.has_ended}
    unknown = "Slurm has no record of how"
    return [recorded.get(job.id, JobStatus(job.name, job.id, "failed", unknown)) for job in gone]


def _statuses(output: str, group: str) -> Iterator[JobStatus]:
    for line in output.splitlines():
        fields = [field.strip() for field in line.split("|", 5)]
        if len(fields) < 6 or not fields[0].isdigit() or not fields[4].startswith(group):
            continue
        number, state, code, partitions, name, reason = fields
        state, _, canceller = state.partition(" by ")
        if state == "FAILED":
            yield JobStatus(name, number, "failed", _failure(code, reason))
        elif state in _ENDINGS:
            phase, cause = _ENDINGS[state]
            yield JobStatus(name, number, phase, cause + (canceller and f" by user {canceller}"))
        elif state in _RUNNING:
            yield JobStatus(name, number, "running")
        elif state == "PENDING":
            # With several partitions, the reason is that of only one.
            is_stuck = "," not in partitions and bool(_NEVER_CLEARS.fullmatch(reason))
            yield JobStatus(name, number, "queued", "" if reason == "None" else reason, is_stuck)
        else:
            yield JobStatus(name, number, "queued", state.lower())


def _failure(code: str, reason: str) -> str:
    if reason == "JobLaunchFailure":
        return "it could not be launched"
    # `squeue` gives a raw wait status in older releases, and `status:signal` in newer ones.
    with suppress(ValueError):
        status, number = map(int, code.split(":")) if ":" in code else divmod(int(code), 256)
        if number:
            return f"it was killed by {signal.Signals(number & 0x7F).name}"
        if status:
            return f"it exited with status {status}"
    return "it failed" if reason in ("", "None") else f"it failed ({reason})"
