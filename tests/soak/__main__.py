"""Run sweeps under random faults until enough processes have been killed. This is `make soak`."""

import argparse
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

from soak.ordeal import FaultySweep

# The disk that fills is a small tmpfs, mounted where only these processes see it.
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
MOUNT = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs"]


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, help="repeats the sweeps and the odds, not the timing")
    parser.add_argument("--only", type=int, metavar="N", help="run only the Nth sweep of the seed")
    parser.add_argument("--has-own-mounts", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.has_own_mounts and _can_mount():
        again = [sys.executable, "-m", "soak", *sys.argv[1:], "--has-own-mounts"]
        os.execvp(OWN_MOUNTS[0], [*OWN_MOUNTS, *again])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    root, disk = Path(tempfile.mkdtemp(prefix="soak-")), None
    if arguments.has_own_mounts:
        (disk := root / "disk").mkdir()
        subprocess.run([*MOUNT, disk], check=True)
    else:
        print("No disk will fill: that needs `unshare` and user namespaces.")
    print(f"Seed {seed}", flush=True)
    failures = soak(
        root, disk, seed, arguments.kills, [arguments.only] if arguments.only else count(1)
    )
    if disk:
        subprocess.run(["umount", disk], check=True)
    if failures:
        sys.exit(f"{failures} failed. Their folders and evidence are in {root}.")
    shutil.rmtree(root)


def soak(root, disk, seed, kills, numbers):
    """Run the sweeps with these numbers, and return how many failed."""
    faults, statuses, killed, failures, sweeps = Counter(), Counter(), 0, 0, 0
    began = time.monotonic()
    for number in numbers:
        sweep = FaultySweep(root / str(number), disk, seed, number)
        try:
            trials = sweep.run(most_kills=kills - killed)
        except Exception:
            failures, verdict = failures + 1, f"FAILED\n{traceback.format_exc(limit=-1)}"
        else:
            statuses.update(trial.status for trial in trials)
            excused = (f"\n    trial {t.id}: {t.reason}" for t in trials if t.status == "failed")
            verdict = "ok" + "".join(excused)
            shutil.rmtree(root / str(number))
        faults, killed, sweeps = faults + sweep.faults, killed + sweep.kills, sweeps + 1
        name = f"{sweep.scheduler}, {sweep.options['target']}"
        print(f"{number:3} {name:28} {sweep.faults.total():3} faults  {verdict}", flush=True)
        # A sweep that can't even begin would otherwise be tried for ever.
        if killed >= kills or failures > kills // 10:
            break

    seconds = time.monotonic() - began
    cpu = sum(sum(resource.getrusage(who)[:2]) for who in (0, resource.RUSAGE_CHILDREN))
    print(f"\n{killed} kills in {sweeps} sweeps, {seconds:.0f} s (at least {cpu:.0f} s of CPU)")
    for counts in (faults, statuses):
        print(", ".join(f"{name}: {amount}" for name, amount in sorted(counts.items())))
    return failures


def _can_mount():
    if not shutil.which(OWN_MOUNTS[0]):
        return False
    with tempfile.TemporaryDirectory() as folder:
        return not subprocess.run([*OWN_MOUNTS, *MOUNT, folder], capture_output=True).returncode


main()
