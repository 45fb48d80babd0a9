"""A sweep that this process runs, with its controller in a background thread.

The caller's thread only waits and shows progress, so Ctrl-C never lands in the middle of a commit.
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
from tunery.targets.provenance import recording_provenance

if TYPE_CHECKING:
    from tunery.runtime.job_role import Chief

T = TypeVar("T")


class LiveSweep(ControllerSource):
    """A running sweep, and the `SweepSource` for its results. Creating one starts the sweep.

    Attributes:
        mirror: The URL of the record's mirror, if this is a launch's first job. Otherwise None.
        location: The sweep's path or URL, in the short form for messages.
        notices: Messages for the user that have not been shown yet.
        done: Resolves when the sweep and its callbacks have ended, with any error that ended it.
        is_watched: True while a progress display is showing the notices.
        ended_before: The number of trial endings that earlier runs recorded.
        tried_before: The number of trials that had ended or were paused when this run began.
        steering: Makes changes to the sweep from any thread.
    """

    def __init__(
        self, plan: Plan, target: PreparedTarget, folder: Path, chief: "Chief | None" = None
    ) -> None:
        self.folder = folder
        self.mirror = chief.role.home.shown if chief else None
        self.location = short_path(self.mirror or folder)
        self.plan = plan
        self.notices = deque([plan.warning] if plan.warning else [])
        self.done: Future[None] = Future()
        # Mark it as running, so that a cancelled `await` can't cancel it.
        self.done.set_running_or_notify_cancel()
        self.is_watched = False
        # This resolves before `done`, which also waits for the callbacks.
        self._controller_done: Future[None] = Future()
        self._dispatcher = dispatcher_for(plan, folder, self._notify_at_once)
        with ExitStack() as cleanup:
            backend = self._make_backend(target, chief)
            self._controller = build_controller(
                plan, backend, folder, cleanup, self.notices.append, self._dispatcher, chief
            )
            self._engine = self._controller.engine
            self.scheduler = self._engine.scheduler
            self.ended_before = len(self._engine.sweep_state.endings)
            counts = self._engine.sweep_state.counts
            self.tried_before = counts["paused"] + sum(counts[status] for status in ENDED)
            self._warnings_shown = len(self._engine.sweep_state.warnings)
            # With one worker, nothing needs serving while the searcher works. But a user's own
            # searcher still gets a thread, since it may call a service that never answers.
            if plan.search.learns and (plan.options.workers != 1 or plan.search.recorded.is_own):
                self._controller.search_in_background(cleanup)
            opened, home = self._engine.sweep_state.opened, chief.role.home if chief else None
            cleanup.enter_context(
                recording_provenance(target, folder, opened.sweep, opened.epoch, home)
            )
            self._cleanup = cleanup.pop_all()
        self.steering = Steering(plan, self._controller, self._commit_change)
        url = chief.role.home.url if chief else str(folder)
        self._inbox = RequestInbox(url, self._engine.sweep_state.epoch, self.steering)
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
        return (
            self._controller.now
            if not self._controller_done.done()
            else self._engine.sweep_state.time
        )

    def take_notices(self) -> Iterator[str]:
        """Yield the notices and the recorded warnings that have not been shown yet."""
        while self.notices:
            yield self.notices.popleft()
        warnings = self._engine.sweep_state.warnings[self._warnings_shown :]
        self._warnings_shown += len(warnings)
        yield from warnings

    def begin_shutdown(self, reason: str, ending: Ending, grace: float = SAVE_GRACE) -> None:
        """Ask the sweep to end, and give its trials `grace` seconds to save.

        This is safe in a signal handler. A `grace` of 0 also drops the callbacks' pending events.
        """
        if self._dispatcher and not grace:
            self._dispatcher.dismiss()
        self._controller.submit(lambda: self._engine.begin_shutdown(Closed(reason, ending), grace))

    def stop(self) -> None:
        """End the sweep, and wait until its running trials have saved."""
        self.begin_shutdown("the sweep was stopped by the user", "stopped")
        is_callback = self._dispatcher is not None and self._dispatcher.is_calling
        (self._controller_done if is_callback else self.done).result()

    def leave(self) -> None:
        """Interrupt the sweep because the program is exiting, and wait until it has ended."""
        self.begin_shutdown("the program that started the sweep exited", "interrupted")
        self.done.exception()

    def _make_backend(self, target: PreparedTarget, chief: "Chief | None") -> Backend:
        if self.plan.executor.is_one_machine:
            return LocalBackend(self.plan, target, self.folder, self.notices.append)
        from tunery.runtime.remote_backend import RemoteBackend

        return RemoteBackend(self.plan, target, self.folder, self.notices.append, chief)

    def _commit_change(self, change: Callable[[], T]) -> T:
        """Call `change` in the controller's thread, and return its result once it is committed."""
        answer: Future[T] = Future()

        def request() -> None:
            if not self._engine.is_closing:
                result = change()
                self._controller.flush()
                answer.set_result(result)

        self._controller.submit(request)
        wait([answer, self._controller_done], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        if not answer.done():
            raise NotLiveError("the sweep has ended. Run it again on the same `path` to go on.")
        return answer.result()

    def _run(self) -> None:
        """Run the controller to its end, clean up, and resolve `done`.

        This is the thread's body.
        """
        failure: BaseException | None = None
        try:
            with self._cleanup:
                self._controller.run()
        except OSError as error:
            cause = (
                f"{error.strerror or error}. Finished trials are safe. Fix the cause and run it "
                "again, and it will resume"
                if os.path.exists(self.folder)
                else "its folder was moved or removed while it ran. To resume, give its new `path`"
            )
            failure = SweepError(f"the sweep in {self.mirror or self.folder} can't go on: {cause}.")
        except BaseException as error:
            failure = error
        self._controller_done.set_result(None)
        self._inbox.close()
        if self._dispatcher:
            self._dispatcher.wait()
        atexit.unregister(self.leave)
        if failure:
            self.done.set_exception(failure)
        else:
            self.done.set_result(None)

    def _notify_at_once(self, notice: str) -> None:
        """Print a notice now if no display will, since `tn.start` may never be waited for."""
        if self.is_watched:
            self.notices.append(notice)
        else:
            print(notice, file=sys.stderr)
