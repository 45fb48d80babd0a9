"""Answers `tn.suggest` in a trial's own process, without waiting for the controller.

A name gets the first of these that there is: its value in the declared space, the value that the
trial drew before, the user's own value, the searcher's proposal if that is in range, and a random
draw that depends only on the trial's request and the name.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from tunery.model.choices import as_given, literal_of
from tunery.model.errors import InputError
from tunery.model.hints import GIVEN, PROPOSED
from tunery.model.secrets import Redactor, has_credential, secrets_in
from tunery.model.seeds import uniform_point
from tunery.model.user_values import number, plain, short_repr, whole_number
from tunery.model.values import Config, Json, config_key, flatten, revive
from tunery.space.domains import Scalar
from tunery.space.draws import compiled, conflict, domain_of
from tunery.space.parameters import Choice, Float, Int, Normal, Value, as_entry
from tunery.transport.messages import Draw, Start

Drawable = Float | Int | Normal | Choice


class Drawer:
    """Chooses the values of one attempt, and sends each to the controller.

    Args:
        start: The message that began the attempt.
        config: The declared values, as the record has them.
        objects: What stands in `config` for the values that JSON can't hold.
        send: Sends a draw.
    """

    def __init__(
        self,
        start: Start,
        config: Config,
        objects: Mapping[str, object],
        send: Callable[[Draw], None],
    ) -> None:
        self._start, self._objects, self._send = start, objects, send
        self._declared = flatten(config, start.declared)
        self._groups = {
            ".".join(path[:end]) for path in start.declared for end in range(1, len(path))
        }
        self._earlier = dict(_by_dotted_name(config)) | start.drawn
        self._asked: dict[str, Draw] = {}
        self._lock = threading.RLock()

    def suggest(self, name: object, written: object) -> Any:
        name, parameter = checked(name, written)
        domain = domain_of(parameter)
        if name in self._groups:
            raise InputError(f"{name!r} is a group in `space`. Give tn.suggest another name.")
        if name in self._declared:
            with suppress(InputError):
                if isinstance(parameter, Choice):
                    return _object_for(compiled(domain).accept(self._declared[name]), parameter)
            return revive({name: self._declared[name]}, self._objects)[name]
        with self._lock:
            if (draw := self._asked.get(name)) is None:
                draw = Draw(name, self._value(name, parameter, compiled(domain)), domain)
                if isinstance(parameter, Choice):
                    _refuse_secrets(name, domain["choice"])
                    draw.literal = literal_of(_object_for(draw.value, parameter))
                self._send(draw)
                self._asked[name] = draw
            elif cause := conflict(name, draw.domain, domain):
                raise InputError(f"{cause}.")
        return _object_for(draw.value, parameter) if isinstance(parameter, Choice) else draw.value

    def _value(self, name: str, parameter: Drawable, domain: Scalar) -> Json:
        hints = self._start.hints
        if name in self._earlier and self._start.keeps_draws:
            return _fixed(name, self._earlier[name], parameter, domain)
        # A trial that starts over may have edited code, whose range no longer has the value.
        with suppress(KeyError, InputError):
            return domain.accept(self._earlier[name])
        if name in hints.get(GIVEN, ()):
            return _fixed(name, hints[GIVEN][name], parameter, domain)
        with suppress(KeyError, InputError):
            return domain.accept(hints[PROPOSED][name])
        return domain.quantile(uniform_point(self._start.draw_seed, name, 0, 1)[0])


def default_value(name: object, written: object) -> Any:
    """Return what `tn.suggest` gives outside a sweep: the first choice, or a range's middle."""
    _, parameter = checked(name, written)
    if isinstance(parameter, Choice):
        return as_given(next(iter(parameter.values)))
    return compiled(domain_of(parameter)).quantile(0.5)


def checked(name: object, written: object) -> tuple[str, Drawable]:
    """Return the arguments of `tn.suggest` in their full form, or raise `InputError`."""
    if not isinstance(name, str) or not name:
        raise InputError(
            f"tn.suggest needs a name first, not {short_repr(name)}. "
            'Call it as in tn.suggest("lr", tn.Float(0, 1)).'
        )
    try:
        is_listed = isinstance(written, list | tuple | range) or hasattr(written, "ndim")
        parameter = as_entry(written) if is_listed else written
        if isinstance(parameter, Value):
            parameter = Choice([parameter.value], when=parameter.when)
        if not isinstance(parameter, Drawable):
            raise InputError(
                f"it draws from a Float, an Int, a Normal, a Choice or a list, not from "
                f"{short_repr(written)}. For several values, call it once for each."
            )
        if parameter.when is not None:
            raise InputError("it takes no `when`. Call it under an `if` instead.")
    except InputError as error:
        raise InputError(f"tn.suggest({name!r}, ...): {error.message}") from None
    return plain(name), parameter


def _by_dotted_name(config: Config, prefix: str = "") -> Iterator[tuple[str, Json]]:
    """Yield all that a config holds. That of an imported trial may have values for any name."""
    for name, value in config.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _by_dotted_name(value, f"{prefix}{name}.")


def _fixed(name: str, value: Json, parameter: Drawable, domain: Scalar) -> Json:
    """Return a value that the trial has to use. A number may be outside the range."""
    try:
        if isinstance(parameter, Choice):
            return domain.accept(value)
        if isinstance(parameter, Int):
            return whole_number(value, "the value")
        with suppress(InputError):
            return domain.accept(value)
        return float(number(value, "the value"))
    except InputError as error:
        raise InputError(f"this trial's value for {name!r} can't be used: {error}") from None


def _object_for(value: Json, choice: Choice) -> Any:
    """Return the value that the user listed, given its recorded form."""
    keys = list(map(config_key, domain_of(choice)["choice"]))
    return as_given(list(choice.values)[keys.index(config_key(value))])


def _refuse_secrets(name: str, choices: list[Json]) -> None:
    texts = [str(choice) for choice in choices if isinstance(choice, str | list | dict)]
    hide = Redactor(secrets_in(os.environ)).text if texts else str
    if any(has_credential(name, text) or hide(text) != text for text in texts):
        raise InputError(
            f"a choice of {name!r} holds a password or a token, and choices are recorded as they "
            "are. Choose among names, and look the secret up by its name."
        )
