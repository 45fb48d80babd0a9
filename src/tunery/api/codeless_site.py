"""What a simulation and an Oracle have in common: they start no process and load no code."""

from contextlib import ExitStack

from tunery.controller.ports import Executor
from tunery.model.spec import Target


class CodelessSite:
    """Most of a `Site`."""

    def __init__(self, target: Target, executor: Executor) -> None:
        self.target = target
        self._executor = executor

    def start(self, cleanup: ExitStack) -> Executor:
        return self._executor

    def check(self) -> None:
        pass

    def hold(self, lock: int) -> None:
        pass
