"""The controller's end: it looks for other processes' requests, and answers them."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from tunery.api.steering.helm import Helm
from tunery.api.steering.requests import ANSWERED, ASKED, Request, encode_reply
from tunery.model import layout
from tunery.model.errors import InputError, NotLiveError, TuneryError

if TYPE_CHECKING:
    from tunery.storage.location import Storage

_QUICKEST, _SLOWEST, _SLOWEST_IN_A_BUCKET = 0.002, 0.2, 2.0

Handlers = Mapping[str, Callable[..., object]]


class Inbox:
    """`place` is the sweep's folder, or its mirror. `more` are verbs besides the helm's."""

    def __init__(self, place: str, epoch: int, helm: Helm, more: Handlers | None = None) -> None:
        self._place = place
        self._epoch = epoch
        own = (helm.add_trial, helm.stop_trial, helm.stop, helm.update)
        self._handlers = {method.__name__: method for method in own} | dict(more or {})
        self._storage: Storage | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tunery-inbox", daemon=True)
        self._thread.start()

    def close(self, wait: bool = True) -> None:
        self._closed.set()
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        pause = slowest = _SLOWEST_IN_A_BUCKET if "://" in self._place else _SLOWEST
        while not self._closed.wait(pause):
            # Requests come in runs, as under ask and tell.
            pause = min(1.1 * pause, slowest)
            with suppress(OSError):
                for name in self._names():
                    self._answer(name)
                    pause = _QUICKEST

    def _names(self) -> list[str]:
        if self._storage is None:
            # Most sweeps never get a request, and so never load this.
            if not ("://" in self._place or os.path.isdir(f"{self._place}/{layout.REQUESTS}")):
                return []
            from tunery.storage.location import Storage

            self._storage = Storage(self._place).below(layout.REQUESTS)
        return [name for name in self._storage.names() if name.endswith(ASKED)]

    def _answer(self, name: str) -> None:
        assert self._storage is not None
        data = self._storage.read(name)
        self._storage.remove_files(name)
        reply: object
        try:
            reply = self._obey(Request(*json.loads(data)))
        except TuneryError as error:
            reply = error
        except Exception as error:  # Whatever is in the file, the sweep goes on.
            reply = InputError(f"the request could not be understood ({type(error).__name__}).")
        self._storage.write(name.removesuffix(ASKED) + ANSWERED, encode_reply(reply))

    def _obey(self, request: Request) -> object:
        if request.epoch != self._epoch:
            raise NotLiveError("the sweep has just been run anew, and nothing was changed. Retry.")
        if (handler := self._handlers.get(request.verb)) is None:
            raise NotLiveError("this sweep runs its own trials. Only an Oracle's hands them out.")
        return handler(*request.arguments)
