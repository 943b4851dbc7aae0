"""Copies a run's files to TensorBoard event files in its `tensorboard` folder."""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from raytrainer import checks
from raytrainer.loggers.points import Cursor, unsent
from raytrainer.record.couriers import Mirror
from raytrainer.storage import layout
from raytrainer.storage.files import Files

_SUFFIX = ".raytrainer"
_FILE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TensorBoard:
    """View with `tensorboard --logdir STORAGE_PATH`."""

    every_steps: int = 10

    def __post_init__(self) -> None:
        checks.whole("TensorBoard.every_steps", self.every_steps)


class TensorBoardMirror(Mirror):
    name = "TensorBoard"
    exit_seconds = 60.0

    def __init__(self, settings: TensorBoard, run: Files, warn: Callable[[str], None]) -> None:
        self._run, self._folder = run, run / layout.TENSORBOARD
        self._every_steps = settings.every_steps
        self._data = b""
        self._name = ""

    def catch_up(self, running: bool) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        if not (noted := self._run.read_json(layout.TENSORBOARD_CURSOR)):
            self._name = ""
            for name in self._folder.names():  # Nobody knows what these hold.
                if name.endswith(_SUFFIX):
                    self._folder.remove(name)
        for points, cursor, _ in unsent(self._run, Cursor(**noted), self._every_steps):
            records = io.BytesIO()
            for point in points:
                event = Event(wall_time=point.time, step=point.step)
                event.summary.value.add(tag=point.name, simple_value=point.value)
                body = event.SerializeToString()
                for part in (len(body).to_bytes(8, "little"), body):
                    records.write(part + masked_crc32c(part).to_bytes(4, "little"))
            if points:
                self._append(records.getvalue())
            self._run.write_json(layout.TENSORBOARD_CURSOR, asdict(cursor))

    def _append(self, records: bytes) -> None:
        if not self._name or len(self._data) > _FILE_BYTES:
            self._name, self._data = f"events.out.tfevents.{time.time():.6f}{_SUFFIX}", b""
        if self._folder.local and self._data:
            # A running TensorBoard keeps the file open, and would not see it replaced.
            with open((self._folder / self._name).root, "ab") as file:
                file.write(records)
        else:
            self._folder.write(self._name, self._data + records)
        self._data += records
