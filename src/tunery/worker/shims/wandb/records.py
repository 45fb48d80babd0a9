"""`wandb.config` and `wandb.summary`."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from .. import channel

_DEFAULTS_FILE = "config-defaults.yaml"


class _Record(MutableMapping[str, Any]):
    """Its entries are attributes too."""

    def __init__(self) -> None:
        vars(self)["_items"] = {}  # Scripts look for it there, where W&B has it.

    @property
    def _items(self) -> dict[str, Any]:
        items: dict[str, Any] = vars(self)["_items"]
        return items

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._items[name] = value

    def __delitem__(self, name: str) -> None:
        del self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._items:
            raise AttributeError(f"wandb's {type(self).__name__.lower()} has no {name!r}")
        return self._items[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self[name] = value

    def __repr__(self) -> str:
        return repr(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint must load without this module. An OrderedDict can have attributes too."""
        attributes = {name: v for name, v in self.items() if not hasattr(OrderedDict, str(name))}
        return OrderedDict, (), attributes, None, iter(self.items())

    def __copy__(self) -> _Record:
        return self._with({**vars(self), "_items": self.as_dict()})

    def __deepcopy__(self, memo: dict[int, Any]) -> _Record:
        return self._with(copy.deepcopy(vars(self), memo))

    def _with(self, state: dict[str, Any]) -> _Record:
        twin = type(self)()
        vars(twin).update(state)
        return twin

    def as_dict(self) -> dict[str, Any]:
        return dict(self._items)

    _as_dict = as_dict


class Config(_Record):
    """As in a W&B sweep, the trial's values win over whatever the script sets."""

    def __init__(self) -> None:
        super().__init__()
        self._swept: dict[str, Any] | None = None

    @property
    def _items(self) -> dict[str, Any]:
        if self._swept is None:  # The worker imports this module too, outside any script.
            self._swept = channel.trial_config()
            super()._items.update(self._swept)
        return super()._items

    def __setitem__(self, name: str, value: Any) -> None:
        items = self._items
        if name not in (self._swept or ()):
            items[name] = value

    def update(  # type: ignore[override]
        self, given: Any = None, allow_val_change: object = None, **named: Any
    ) -> None:
        super().update(_as_mapping(given), **named)

    def setdefaults(self, given: Any) -> None:
        self.update({name: v for name, v in _as_mapping(given).items() if name not in self})

    def persist(self) -> None:
        pass

    def _start(self, options: Mapping[str, Any]) -> None:
        """Takes the defaults given to `init`. Only these reach inside a swept group."""
        defaults = _as_mapping(options.get("config"))
        kept = set(options.get("config_include_keys") or defaults)
        kept -= set(options.get("config_exclude_keys") or ())
        from_file = {}
        if os.path.isfile(_DEFAULTS_FILE):
            with suppress(ImportError):
                from_file = _read(_DEFAULTS_FILE)
        given = {name: value for name, value in defaults.items() if name in kept}
        self._items.update(_merged({**from_file, **given}, channel.trial_config()))


class Summary(_Record):
    """The last value of each log, and whatever the script sets."""

    def __init__(self) -> None:
        super().__init__()
        self._send: Callable[..., None] = channel.send

    def __setitem__(self, name: str, value: Any) -> None:
        self._items[name] = value
        self._send({name: value}, amends=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Record:
        return self._with({**vars(self), "_items": copy.deepcopy(self._items, memo)})


def _merged(defaults: Any, swept: Any) -> Any:
    if not (isinstance(defaults, Mapping) and isinstance(swept, dict)):
        return swept
    return {**defaults, **{name: _merged(defaults.get(name), v) for name, v in swept.items()}}


def _as_mapping(given: Any) -> dict[str, Any]:
    """From a mapping, a YAML file, a dataclass, absl's flags, or a namespace such as argparse's."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return dict(given)
    if isinstance(given, (str, os.PathLike)):
        return _read(given)
    if dataclasses.is_dataclass(given):
        return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
    for conversion in ("flag_values_dict", "to_dict", "_asdict"):
        if hasattr(type(given), conversion):
            return dict(getattr(given, conversion)())
    return {name: value for name, value in vars(given).items() if not name.startswith("__")}


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, encoding="utf-8") as file:
        written = import_module("yaml").safe_load(file) or {}
    written.pop("wandb_version", None)
    return {
        name: entry["value"] if isinstance(entry, dict) and "value" in entry else entry
        for name, entry in written.items()
    }
