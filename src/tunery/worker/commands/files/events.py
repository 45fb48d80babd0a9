"""Reads the scalars in TensorBoard's event files."""

import os
import struct
from collections.abc import Iterator
from typing import Any

from tunery.model.errors import not_installed
from tunery.worker.commands.evaluations import AmbiguousObjectiveError
from tunery.worker.commands.metric_parser import MetricRow
from tunery.worker.commands.numbers import Count

STEP = "global_step"
"""The counter that holds an event's step."""

# A record is the length of its event and a checksum, then the event and another checksum.
_HEAD = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_CLOCK_SLACK = 1.0
"""Seconds by which an event's time may be early. TensorFlow rounds some times down."""


def is_event_file(path: str) -> bool:
    return "tfevents" in os.path.basename(path)


class EventSource:
    """Reads the scalars of torch's `SummaryWriter`, tensorboardX and `tf.summary`.

    Events from before `since`, in seconds since 1970, are skipped.
    """

    def __init__(self, path: str, since: float = 0.0) -> None:
        try:
            # tensorboardX has this class too, but it imports torch, which takes seconds.
            from tensorboard.compat.proto.event_pb2 import Event
        except ImportError:
            missing = not_installed("TensorBoard", "tensorboard")
            raise AmbiguousObjectiveError(f"{path} can't be read. {missing}".rstrip(".")) from None
        self._event_type = Event
        self._since = since - _CLOCK_SLACK
        self._buffer = bytearray()
        self._scalar_tags: set[str] = set()
        """A writer may say what kind a tag is only in its first event."""

    def feed(self, data: bytes) -> list[MetricRow]:
        self._buffer += data
        rows = []
        for event in self._events():
            metrics = dict(self._scalars(event))
            if metrics and event.wall_time >= self._since:
                rows.append(MetricRow(metrics, {STEP: Count(event.step)}))
        return rows

    def finish(self) -> list[MetricRow]:
        return []

    def _events(self) -> Iterator[Any]:
        from google.protobuf.message import DecodeError

        while len(self._buffer) >= _HEAD.size:
            end = _HEAD.size + _HEAD.unpack_from(self._buffer)[0]
            if len(self._buffer) < end + _CHECKSUM_BYTES:
                return
            record = bytes(self._buffer[_HEAD.size : end])
            del self._buffer[: end + _CHECKSUM_BYTES]
            try:
                yield self._event_type.FromString(record)
            except DecodeError:
                raise ValueError("it has a damaged record") from None

    def _scalars(self, event: Any) -> Iterator[tuple[str, float]]:
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name == "scalars":
                self._scalar_tags.add(value.tag)
            if value.HasField("simple_value"):
                yield value.tag, value.simple_value
            elif value.tag in self._scalar_tags:
                from tensorboard.util.tensor_util import make_ndarray

                if (array := make_ndarray(value.tensor)).size == 1:
                    yield value.tag, float(array.item())
