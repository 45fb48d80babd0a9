"""`tn.share`: data that is written once for a machine, and mapped by every trial on it."""

import mmap
import pickle
import sys
from pathlib import Path
from typing import Any, Generic, TypeVar

from tunery.worker import folders

T = TypeVar("T")

_ALIGNMENT = 64


class Shared(Generic[T]):
    """A handle to large data. A trial's function refers to it, and calls `get()`."""

    def __init__(self, obj: T) -> None:
        self._obj = obj
        self._file: str | None = None

    def get(self) -> T:
        """The data. Arrays are mapped, and a trial that writes to one changes only its own view."""
        if self._file is not None:
            self._obj, self._file = _read(self._file), None
        return self._obj

    def __reduce__(self) -> tuple[Any, ...]:
        return share, (self.get(),)


def share(obj: T) -> Shared[T]:
    """Wraps large data, so that it travels once to a machine and no trial copies it."""
    return Shared(obj)


def write_shared(handle: Shared[Any], file: Path) -> tuple[Any, ...]:
    """Writes the data to a file, and returns how to pickle the handle as a reference to it."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            return _tensor_as_array(obj) or super().reducer_override(obj)

    buffers: list[pickle.PickleBuffer] = []
    with file.open("wb") as out:
        Pickler(out, protocol=5, buffer_callback=buffers.append).dump(handle.get())
        spans = []
        for buffer in buffers:
            out.write(bytes(-out.tell() % _ALIGNMENT))
            spans.append((out.tell(), out.write(buffer.raw())))
    file.with_suffix(".spans").write_bytes(pickle.dumps(spans))
    return _refer, (file.name,)


def _tensor_as_array(obj: Any) -> tuple[Any, ...] | None:
    """A tensor pickles its bytes inline, where they can't be mapped. An array doesn't."""
    torch = sys.modules.get("torch")
    if torch is None or type(obj) is not torch.Tensor:
        return None
    try:
        return torch.from_numpy, (obj.numpy(),)
    except (TypeError, RuntimeError):
        return None


def _refer(name: str) -> Shared[Any]:
    handle: Shared[Any] = Shared(None)
    handle._file = str(folders.scratch / name)
    return handle


def _read(file: str) -> Any:
    spans = pickle.loads(Path(file).with_suffix(".spans").read_bytes())
    with open(file, "rb") as source:
        view = memoryview(mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(view, buffers=[view[start : start + size] for start, size in spans])
