"""What a scheduler of your own is written with. docs/own-scheduler.md says which fields to use."""

from tunery.model.decisions import Create, Decision, Release, Run, Stop, Suspend, Warn
from tunery.model.facts import Created, Ended, Fact, Granted, Opened, Reached, Reported, Warned
from tunery.model.interfaces import Left, Scheduler, View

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
