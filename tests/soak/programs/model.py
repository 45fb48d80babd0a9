"""The fake model that every target trains. It is the list of its `x` at each step so far."""

import fcntl
import json
import os
import time

STEP_SECONDS = 0.01


def log_event(event, **details):
    """One write for each line, so that lines are whole and in their true order."""
    with open("evidence.jsonl", "ab", buffering=0) as file:
        file.write(json.dumps({"event": event, **details}).encode() + b"\n")


def begin(trial, child):
    """Returns a lock, which is held for as long as any process of the attempt lives."""
    log_event("started", trial=trial, pids=[os.getpid(), os.getppid()])
    lock = open(f"locks/{trial}", "w")  # noqa: SIM115
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log_event("overlapped", trial=trial)
    if child != "none":
        os.set_inheritable(lock.fileno(), True)
        silent = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        options = {"file_actions": silent, "setsid": child == "detached"}
        os.posix_spawnp("sleep", ["sleep", "600"], os.environ, **options)
    return lock


def loss_of(past):
    return abs(past[-1] - 0.3) + 1 / len(past)


def train_step(past, x):
    time.sleep(STEP_SECONDS)
    past.append(x)
    return {
        "loss": loss_of(past),
        "length": len(past),
        "total": sum(past),
        "serial": time.monotonic_ns() // 1000,
    }


def save(folder, past):
    """Slowly, so that kills land in the middle."""
    text = json.dumps(past)
    with open(f"{folder}/past.json", "w") as file:
        file.write(text[:-1])
        file.flush()
        time.sleep(STEP_SECONDS)
        file.write(text[-1])


def load(folder):
    with open(f"{folder}/past.json") as file:
        return json.load(file)
