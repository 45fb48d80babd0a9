"""The public classes for Azure Batch AI's parameter sweeps, under their original names.

They are defined in `tunery.formats`. See docs/batch-ai.md.
"""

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
