"""Carries the values that a trial is to use if it asks for them with `tn.suggest`.

These values are the trial's *hints*. They are kept apart from its config, which gains only what the
trial draws. A *request* is a config together with its hints, as a searcher or the user gives it.
Trials with equal requests draw equal values.
"""

from tunery.model.values import Config, Json

Hints = dict[str, Json]

HINTS = ""
"""The key of a request's hints. No parameter can have this name."""
PROPOSED = "proposed"
"""Values by name. Each is used only if it is in the range that the trial asks for."""
GIVEN = "given"
"""The user's own values by name. A number is used even if it is out of range."""
VARIANT = "variant"
"""Any value. It makes the random draws differ from those of an otherwise equal request."""


def request_of(config: Config, hints: Hints) -> Config:
    return config | {HINTS: hints} if hints else config


def split_request(request: Config) -> tuple[Config, Hints]:
    """Return a request's config and its hints."""
    if HINTS not in request:
        return request, {}
    return {name: value for name, value in request.items() if name != HINTS}, request[HINTS]


def hinted_values(hints: Hints) -> dict[str, Json]:
    return {**hints.get(PROPOSED, {}), **hints.get(GIVEN, {})}
