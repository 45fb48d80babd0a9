"""What a scheduler of your own is written with. docs/own-scheduler.md says which fields to use."""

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
