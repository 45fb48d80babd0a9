"""Images with Tunery, the user's libraries and the user's files."""

from tunery.images.builders import Builder, choose_builder, local_builder, publish
from tunery.images.context import LABEL, BuildContext, Recipe, extras_for

__all__ = [
    "LABEL",
    "BuildContext",
    "Builder",
    "Recipe",
    "choose_builder",
    "extras_for",
    "local_builder",
    "publish",
]
