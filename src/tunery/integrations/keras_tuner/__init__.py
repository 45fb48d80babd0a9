"""Tunery's search for a KerasTuner hypermodel, on one machine or across a launch's jobs."""

from tunery.integrations.keras_tuner._oracle import CloudOracle
from tunery.integrations.keras_tuner._tuner import CloudTuner

__all__ = ["CloudOracle", "CloudTuner"]
