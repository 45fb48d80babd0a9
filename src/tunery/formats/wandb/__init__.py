"""Weights & Biases sweep files."""

from tunery.formats.wandb.sweep import recognises, translate

__all__ = ["IS_YAML_1_1", "recognises", "translate"]

IS_YAML_1_1 = True
