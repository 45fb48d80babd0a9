"""The ways to write `{args}`."""

import json
from collections.abc import Mapping

from tunery.command.braces import as_text
from tunery.command.hydra import override_value
from tunery.model.values import Config, Json

# As W&B's agent writes them: Python's `str` of each value, and a group as one dict.
_WANDB_WORDS = {
    "wandb": ("--{name}={value}",),
    "wandb_no_equals": ("--{name}", "{value}"),
    "wandb_no_hyphens": ("{name}={value}",),
    "wandb_append_hydra": ("+{name}={value}",),
    "wandb_override_hydra": ("++{name}={value}",),
    "wandb_no_boolean_flags": ("--{name}={value}",),
}
STYLES = ("flags", "hydra", *_WANDB_WORDS, "wandb_json")


def written_args(style: str | None, flat: Mapping[str, Json], nested: Config) -> list[str]:
    """`flat` and `nested` are the same active parameters."""
    if style == "wandb_json":
        return [json.dumps(nested)]
    values = nested if style in _WANDB_WORDS else flat
    return [word for name, value in values.items() for word in _words(style, name, value)]


def _words(style: str | None, name: str, value: Json) -> list[str]:
    is_switch = isinstance(value, bool) or (value is None and style == "flags")
    if is_switch and style in ("flags", "wandb_no_boolean_flags"):
        return [f"--{name}"] if value else []
    if style in _WANDB_WORDS:
        return [word.format(name=name, value=value) for word in _WANDB_WORDS[style]]
    if style == "hydra":
        return [f"{name}={override_value(value)}"]
    return [f"--{name}={as_text(name, value)}"]
