"""The built-in `tensorboard` callback.

Each trial is one TensorBoard run, with its scalars and hyperparameters.
"""

import math
import struct
import time
from pathlib import Path
from typing import Any

from tunery.callbacks.logger import Logger, as_text, whole_step
from tunery.model.trials import ENDED
from tunery.results.trial import Trial


class TensorBoard(Logger):
    """A logger that appends to TensorBoard's event files itself.

    It uses no `SummaryWriter`, since each of those holds a thread and several file descriptors, and
    thousands of trials may be paused.
    """

    def __init__(self, logdir: Path) -> None:
        super().__init__()
        self._logdir = logdir
        # TensorBoard reads a run's files in order of name.
        self._file_name = f"events.out.tfevents.{time.time():.6f}.tunery"
        self._attempts: dict[int, int] = {}

    def on_trial_start(self, trial: Trial) -> None:
        from tensorboardX.summary import hparams

        super().on_trial_start(trial)
        values = {
            name: value if isinstance(value, int | float) else as_text(value)
            for name, value in self.parameters_of(trial).items()
        }
        # With no summary of the experiment, TensorBoard takes its columns from all the runs, and
        # not just from the first, which may lack a conditional parameter.
        _, session, _ = hparams(values, {})
        self._write(trial, summary=session)

    def log(self, trial: Trial, numbers: dict[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        if trial.status == "running" and self._attempts.get(trial.id) != trial.attempts:
            # A START event makes TensorBoard drop the steps that the new attempt repeats.
            self._attempts[trial.id] = trial.attempts
            saved = self.translator.sweep_state.trial(trial.id).starts[-1]
            first = 0 if saved is None else whole_step(math.floor(saved) + 1)
            self._write(trial, step=first, session_log=SessionLog(status=SessionLog.START))
        if values := [Summary.Value(tag=name, simple_value=v) for name, v in numbers.items()]:
            self._write(trial, step=whole_step(trial.step), summary=Summary(value=values))

    def on_trial_end(self, trial: Trial) -> None:
        from tensorboardX.proto.api_pb2 import Status
        from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData, SessionEndInfo
        from tensorboardX.summary import hparams

        self._attempts.pop(trial.id, None)
        if trial.status not in ENDED:
            return
        self.log_outcome(trial)
        status = Status.Value("STATUS_FAILURE" if trial.status == "failed" else "STATUS_SUCCESS")
        info = SessionEndInfo(status=status, end_time_secs=self.translator.timestamp)
        _, _, end = hparams({}, {})
        content = HParamsPluginData(session_end_info=info).SerializeToString()
        end.value[0].metadata.plugin_data.content = content
        self._write(trial, summary=end)

    def _write(self, trial: Trial, **fields: Any) -> None:
        """Append an event with these fields to the trial's event file."""
        file = self._logdir / self.sweep_name / f"trial-{trial.id:04}" / self._file_name
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as out:
            head = b"" if out.tell() else self._encode_event(file_version="brain.Event:2")
            out.write(head + self._encode_event(**fields))

    def _encode_event(self, **fields: Any) -> bytes:
        """Encode an event as a TFRecord: its length and then its bytes, each with a checksum."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=self.translator.timestamp, **fields).SerializeToString()
        parts = (struct.pack("<Q", len(event)), event)
        return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
