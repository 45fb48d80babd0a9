"""The public names for writing a scheduler of your own. See docs/own-scheduler.md."""

from tunery.model.facts import Created, Ended, Fact, Granted, Opened, Reached, Reported, Warned
from tunery.model.interfaces import (
    Create,
    Decision,
    Left,
    Release,
    Run,
    Scheduler,
    Stop,
    Suspend,
    View,
    Warn,
)

__all__ = [
    "Create",
    "Created",
    "Decision",
    "Ended",
    "Fact",
    "Granted",
    "Left",
    "Opened",
    "Reached",
    "Release",
    "Reported",
    "Run",
    "Scheduler",
    "Stop",
    "Suspend",
    "View",
    "Warn",
    "Warned",
]
