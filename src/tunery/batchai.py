"""Azure Batch AI's parameter sweeps under their original names. See docs/batch-ai.md."""

from tunery.formats.batchai import ParameterSweep
from tunery.formats.batchai_parameters import (
    DictParameter,
    DiscreteParameter,
    FileParameter,
    NumericParameter,
    Substitution,
)

__all__ = [
    "DictParameter",
    "DiscreteParameter",
    "FileParameter",
    "NumericParameter",
    "ParameterSweep",
    "Substitution",
]
