"""Finds the loops around a running call in the user's code.

A session uses them to tell where a report is within its step, and so when to save. It reads
bytecode, because the code may have no source.
"""

import dis
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from tunery.worker.libraries import is_library

Position = Literal["last", "earlier", "inner"]
"""Where a report is in its step: at the end, before other statements, or in an inner loop."""

_JUMPS = frozenset(dis.hasjrel)
_ENDS_A_LOOP = frozenset({"zip", "islice", "takewhile", "stop", "exit"})
"""Names of functions that can end a loop early without a `break`."""


class Operation(NamedTuple):
    """One bytecode instruction."""

    offset: int
    name: str
    argument: object
    target: int | None
    """The offset that it jumps to, or None if it is no jump."""


class Loop(NamedTuple):
    """The bytecode offsets of a loop. `end` is exclusive."""

    start: int
    end: int
    is_for: bool

    def holds(self, offset: int) -> bool:
        return self.start <= offset < self.end


class StepLoop:
    """The `for` statement that iterates over `tn.steps()`. Create it at the first step."""

    def __init__(self) -> None:
        frame = next(filter(is_user_frame, callers()), None)
        # Keep only the frame's id. Keeping the frame would keep its variables alive.
        self._frame_id, self._start = id(frame), frame.f_lasti if frame else -1
        self._positions: dict[tuple[int, bool], Position] = {}
        self._always_comes_back: dict[int, bool] = {}

    def position_of_report(self) -> Position:
        """Return where the running report is in its step.

        If the loop is not a plain `for` statement, the report counts as the last statement.
        """
        if (frame := self._find_frame()) is None:
            return "last"
        key = (frame.f_lasti, next(filter(is_user_frame, callers()), None) is frame)
        if key not in self._positions:
            self._positions[key] = self._position(frame, is_direct=key[1])
        return self._positions[key]

    def always_comes_back(self) -> bool:
        """Return True if every step is sure to reach the running call, unless it raises."""
        if (frame := self._find_frame()) is None:
            return False
        if (offset := frame.f_lasti) not in self._always_comes_back:
            self._always_comes_back[offset] = self._is_unavoidable(frame.f_code, offset)
        return self._always_comes_back[offset]

    def _find_frame(self) -> FrameType | None:
        return next((frame for frame in callers() if id(frame) == self._frame_id), None)

    def _loop_in(self, code: CodeType) -> Loop | None:
        return next((loop for loop in _loops(code) if loop.start == self._start), None)

    def _position(self, frame: FrameType, is_direct: bool) -> Position:
        if (loop := self._loop_in(frame.f_code)) is None:
            return "last"
        if any(other.is_for and other.start > loop.start for other in loops_around(frame)):
            return "inner"
        following = _operation_after(frame)
        is_last = following.target == loop.start and following.name == "JUMP_BACKWARD"
        return "last" if is_direct and is_last else "earlier"

    def _is_unavoidable(self, code: CodeType, call: int) -> bool:
        """Return True if no jump, return or handler can skip the offset `call` in a step."""
        operations, loop = _operations(code), self._loop_in(code)
        if loop is None or _ENDS_A_LOOP.intersection(code.co_names):
            return False
        if any(operation.name == "CHECK_EXC_MATCH" for operation in operations):
            return False
        for offset, name, _, target in operations:
            if not loop.start < offset < loop.end:
                continue
            if name.startswith("RETURN_") or (target is not None and not loop.holds(target)):
                return False
            if offset < call and target is not None and not loop.start < target <= call:
                return False
        return True


def loops_around(frame: FrameType) -> list[Loop]:
    """Return the loops that the frame is in, the outermost first."""
    around = [loop for loop in _loops(frame.f_code) if loop.holds(frame.f_lasti)]
    # One `while` may jump back to two places, so only the outermost counts.
    first_while = next((loop for loop in around if not loop.is_for), None)
    return [loop for loop in around if loop.is_for or loop is first_while]


def is_in_reporting_loop(frame: FrameType) -> bool:
    """Return True if the frame is in a loop that mentions `report`."""
    return any(
        operation.argument == "report" and loop.holds(operation.offset)
        for loop in loops_around(frame)
        for operation in _operations(frame.f_code)
    )


def is_user_frame(frame: FrameType) -> bool:
    """Return True if the frame runs the user's code, and not a library's."""
    file = frame.f_code.co_filename
    return not (is_library(file) or file.startswith("<frozen "))


def callers() -> Iterator[FrameType]:
    """Yield the frames from the caller's outward, as far as the trial's function or script."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != "tunery.worker.function":
        yield frame
        frame = frame.f_back


def user_frames() -> list[FrameType]:
    """Return the running frames of the user's code, the outermost first."""
    return [frame for frame in callers() if is_user_frame(frame)][::-1]


def may_be_in_a_fold() -> bool:
    """Return True if the running report is in a nested loop, with a result to come after it.

    Cross-validation has that shape. A library's `fit` that calls back counts as one loop.
    """
    frames = [
        frame
        for frame in callers()
        if not frame.f_globals.get("__name__", "").startswith("tunery.")
    ]
    user_loops = [
        (frame, loops_around(frame)) for frame in reversed(frames) if is_user_frame(frame)
    ]
    if sum(len(loops) for _, loops in user_loops) + (len(user_loops) < len(frames)) < 2:
        return False
    for frame, loops in user_loops:
        if loops:
            return _gives_result(frame.f_code, loops[0].end)
        # If the call's value is returned unchanged, the next frame decides.
        is_tail_call = _operation_after(frame).name == "RETURN_VALUE"
        if not is_tail_call and _gives_result(frame.f_code, frame.f_lasti + 1):
            return True
    return False


@cache
def _operations(code: CodeType) -> list[Operation]:
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname != "EXTENDED_ARG"
    ]
    offsets = [instruction.offset for instruction in instructions]
    return [
        Operation(
            instruction.offset,
            instruction.opname,
            instruction.argval,
            offsets[bisect_left(offsets, instruction.argval)]
            if instruction.opcode in _JUMPS
            else None,
        )
        for instruction in instructions
    ]


@cache
def _loops(code: CodeType) -> list[Loop]:
    loops: dict[int, Loop] = {}
    for offset, name, _, target in _operations(code):
        if name == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # Handlers come last there, and their jumps back are not loops.
        if name == "FOR_ITER" and target is not None:
            loops[offset] = Loop(offset, target, is_for=True)
        elif target is not None and target <= offset:
            loop = loops.get(target)
            loops[target] = loop if loop and loop.is_for else Loop(target, offset + 1, False)
    return sorted(loops.values())


def _operation_after(frame: FrameType) -> Operation:
    rest = (
        operation for operation in _operations(frame.f_code) if operation.offset > frame.f_lasti
    )
    return next(operation for operation in rest if operation.name not in ("POP_TOP", "NOP"))


def _gives_result(code: CodeType, after: int) -> bool:
    """Return True if the code reports or returns a computed value from offset `after` on."""
    operations = _operations(code)
    return any(
        operation.argument == "report"
        or (operation.name == "RETURN_VALUE" and last.name != "LOAD_CONST")
        for last, operation in pairwise(operations)
        if operation.offset >= after
    )
