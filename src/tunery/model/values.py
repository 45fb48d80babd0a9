"""The plain values that configs and metrics are made of."""

from typing import Any

Json = Any
Config = dict[str, Json]
"""Nested as the space is. A class or function stands in it as the text `module:name`."""
Metrics = dict[str, Json]
Step = int | float
