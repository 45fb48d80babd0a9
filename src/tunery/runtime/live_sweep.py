"""A sweep that this process runs, in a thread of its own.

The caller's thread only waits and draws, so Ctrl-C never lands in the middle of a commit.
"""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tunery.display.text import short_path
from tunery.engine.engine import SAVE_GRACE
from tunery.model.errors import NotLiveError, SweepError
from tunery.model.facts import Closed, Ending
from tunery.model.trials import ENDED
from tunery.runtime.backends import Backend, LocalBackend
from tunery.runtime.plan import Plan
from tunery.runtime.startup import ControllerSource, build_controller, dispatcher_for
from tunery.runtime.steering import RequestInbox, Steering
from tunery.targets.prepared import PreparedTarget

if TYPE_CHECKING:
    from tunery.runtime.job_role import Chief

T = TypeVar("T")


class LiveSweep(ControllerSource):
    def __init__(
        self, plan: Plan, target: PreparedTarget, folder: Path, chief: "Chief | None" = None
    ) -> None:
        self.folder = folder
        self.mirror = chief.role.home.shown if chief else None
        self.location = short_path(self.mirror or folder)
        self.plan = plan
        self.notices = deque([plan.warning] if plan.warning else [])
        self.done: Future[None] = Future()
        # Running, so that a cancelled `await` can't cancel it.
        self.done.set_running_or_notify_cancel()
        self.is_watched = False
        # Before `done`, which also waits for the callbacks.
        self._left: Future[None] = Future()
        self._dispatcher = dispatcher_for(plan, folder, self._notify_at_once)
        with ExitStack() as cleanup:
            backend = self._backend(target, chief)
            self._controller = build_controller(
                plan, backend, folder, cleanup, self.notices.append, self._dispatcher, chief
            )
            self._engine = self._controller.engine
            self.scheduler = self._engine.scheduler
            self.ended_before = len(self._engine.sweep_state.endings)
            counts = self._engine.sweep_state.counts
            self.tried_before = counts["paused"] + sum(counts[status] for status in ENDED)
            self._warned = len(self._engine.sweep_state.warnings)
            # A lone worker has nothing to be served meanwhile, but a service may never answer.
            if plan.search.learns and (plan.options.workers != 1 or plan.search.recorded.is_own):
                self._controller.search_in_background(cleanup)
            self._cleanup = cleanup.pop_all()
        self.steering = Steering(plan, self._engine, self._ask)
        place = chief.role.home.url if chief else str(folder)
        self._inbox = RequestInbox(place, self._engine.sweep_state.epoch, self.steering)
        atexit.register(self.leave)
        threading.Thread(target=self._run, name="tunery", daemon=True).start()

    @property
    def objects(self) -> Mapping[str, object]:
        return self.plan.space.objects

    @property
    def is_live(self) -> bool:
        return not self.done.done()

    @property
    def now(self) -> float:
        return self._controller.now if not self._left.done() else self._engine.sweep_state.time

    def take_notices(self) -> Iterator[str]:
        while self.notices:
            yield self.notices.popleft()
        warnings = self._engine.sweep_state.warnings[self._warned :]
        self._warned += len(warnings)
        yield from warnings

    def begin_shutdown(self, reason: str, ending: Ending, grace: float = SAVE_GRACE) -> None:
        """Safe in a signal handler. With no `grace`, the callbacks get none either."""
        if self._dispatcher and not grace:
            self._dispatcher.dismiss()
        self._controller.submit(lambda: self._engine.begin_shutdown(Closed(reason, ending), grace))

    def stop(self) -> None:
        self.begin_shutdown("the sweep was stopped by the user", "stopped")
        is_callback = self._dispatcher is not None and self._dispatcher.is_calling
        (self._left if is_callback else self.done).result()

    def leave(self) -> None:
        self.begin_shutdown("the program that started the sweep exited", "interrupted")
        self.done.exception()

    def _backend(self, target: PreparedTarget, chief: "Chief | None") -> Backend:
        if self.plan.executor.is_one_machine:
            return LocalBackend(self.plan, target, self.folder, self.notices.append)
        from tunery.runtime.remote_backend import RemoteBackend

        return RemoteBackend(self.plan, target, self.folder, self.notices.append, chief)

    def _ask(self, change: Callable[[], T]) -> T:
        """Makes a change in the controller's thread, and returns once it is committed."""
        answer: Future[T] = Future()

        def request() -> None:
            if not self._engine.is_closing:
                result = change()
                self._controller.flush()
                answer.set_result(result)

        self._controller.submit(request)
        wait([answer, self._left], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        if not answer.done():
            raise NotLiveError("the sweep has ended. Run it again on the same `path` to go on.")
        return answer.result()

    def _run(self) -> None:
        failure: BaseException | None = None
        try:
            with self._cleanup:
                self._controller.run()
        except OSError as error:
            cause = (
                f"{error.strerror or error}. Finished trials are safe. Mend the cause and run it "
                "again, and it will resume"
                if os.path.exists(self.folder)
                else "its folder was moved or removed while it ran. To resume, give its new `path`"
            )
            failure = SweepError(f"the sweep in {self.mirror or self.folder} can't go on: {cause}.")
        except BaseException as error:
            failure = error
        self._left.set_result(None)
        self._inbox.close()
        if self._dispatcher:
            self._dispatcher.wait()
        atexit.unregister(self.leave)
        if failure:
            self.done.set_exception(failure)
        else:
            self.done.set_result(None)

    def _notify_at_once(self, notice: str) -> None:
        """A sweep from `tn.start` may never be waited for."""
        if self.is_watched:
            self.notices.append(notice)
        else:
            print(notice, file=sys.stderr)
