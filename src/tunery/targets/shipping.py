"""Pickles a function for the workers. What the user's script defines goes by value."""

import functools
import inspect
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from tunery.model.errors import InputError
from tunery.worker.sharing import Shared, spill


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, scratch: Path | None) -> None:
        super().__init__(file, protocol=5)
        self._scratch = scratch
        self._shared = 0
        self.definitions: dict[str, object] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Shared) and self._scratch:
            self._shared += 1
            return spill(obj, self._scratch / f"shared-{self._shared}.pkl")
        is_in_script = isinstance(obj, type | FunctionType) and obj.__module__ == "__main__"
        if is_in_script and obj.__qualname__.isidentifier():
            self.definitions[obj.__qualname__] = obj
        return super().reducer_override(obj)


def ship(
    target: object, objects: Mapping[str, object], by_value: Iterable[ModuleType], scratch: Path
) -> bytes:
    """What `worker.loading.load` takes. Shared data is written to `scratch`."""
    file = io.BytesIO()
    pickler = _Pickler(file, scratch)
    with ExitStack() as stack:
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler.dump((target, dict(objects)))
        except OSError:
            raise
        except Exception as error:
            raise InputError(_explain((target, *objects.values()), error)) from None
        pickler.dump(dict(pickler.definitions))
    return file.getvalue()


def _explain(roots: Iterable[object], error: Exception) -> str:
    culprit = next((root for root in roots if not _pickles(root)), None)
    name, seen = "", {id(culprit)}
    while True:
        parts = ((step, part) for step, part in _parts(culprit) if id(part) not in seen)
        step, part = next(((s, part) for s, part in parts if not _pickles(part)), ("", None))
        if not step:
            break
        # A function's own variable is the nearest thing that the user can find by name.
        name = name + step if step[0] in ".[" else step
        culprit = part
        seen.add(id(part))
    holder = f"the variable `{name.lstrip('.')}`" if name else "it"
    return (
        f"the function can't be sent to a worker: {holder} is a {type(culprit).__name__}, which "
        f"can't be pickled ({error}). Create it inside the function."
    )


def _parts(obj: Any) -> Iterator[tuple[str, object]]:
    if isinstance(obj, FunctionType):
        with suppress(ValueError):
            variables = inspect.getclosurevars(obj)
            yield from {**variables.nonlocals, **variables.globals}.items()
        yield from ((name, p.default) for name, p in inspect.signature(obj).parameters.items())
    elif isinstance(obj, functools.partial):
        yield from {"func": obj.func, "args": obj.args, **obj.keywords}.items()
    elif isinstance(obj, MethodType):
        yield from (("self", obj.__self__), (obj.__name__, obj.__func__))
    elif isinstance(obj, dict | list | tuple):
        items = obj.items() if isinstance(obj, dict) else enumerate(obj)
        yield from ((f"[{key!r}]", item) for key, item in items)
    elif hasattr(obj, "__dict__"):
        yield from ((f".{name}", value) for name, value in vars(obj).items() if name[:2] != "__")


def _pickles(obj: object) -> bool:
    try:
        _Pickler(io.BytesIO(), None).dump(obj)
    except Exception:
        return False
    return True
