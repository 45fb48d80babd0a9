"""Reads a script's output: bytes into lines, lines into metrics, and metrics into steps."""

from tunery.worker.output_lines import LineSplitter
from tunery.worker.output_metrics import MetricParser
from tunery.worker.output_steps import StepCounter

__all__ = ["LineSplitter", "MetricParser", "StepCounter"]
