"""Copies a run's files to TensorBoard event files in its `tensorboard` folder."""

from __future__ import annotations

import json
import struct
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from raytrainer.loggers.run_reader import MediaItem, MetricPoint, ReadCursor, unsent, unsent_media
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import as_code
from raytrainer.tracking.dispatch import SyncingLogger
from raytrainer.utils import validation

_SUFFIX = ".raytrainer"
_FILE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TensorBoard:
    """View with `tensorboard --logdir STORAGE_PATH`."""

    every_steps: int = 10

    def __post_init__(self) -> None:
        validation.whole("TensorBoard.every_steps", self.every_steps)


class TensorBoardLogger(SyncingLogger):
    name = "TensorBoard"
    exit_seconds = 60.0

    def __init__(self, settings: TensorBoard, run: Files, warn: Callable[[str], None]) -> None:
        self._run, self._folder = run, run / layout.TENSORBOARD
        self._every_steps = settings.every_steps
        self._data = b""
        self._name = ""

    def catch_up(self, running: bool) -> None:
        if not (noted := self._run.read_json(layout.TENSORBOARD_CURSOR)):
            self._name = ""
            for name in self._folder.names():  # Nobody knows what these hold.
                if name.endswith(_SUFFIX):
                    self._folder.remove(name)
        cursor = ReadCursor(**noted)
        for points, following, _ in unsent(self._run, cursor, self._every_steps):
            cursor = self._send([_record(p, simple_value=p.value) for p in points], following)
        for item, following in unsent_media(self._run, cursor):
            self._send([_record(item, **_shown(item))] if item else [], following)

    def _send(self, records: list[bytes], cursor: ReadCursor) -> ReadCursor:
        if records:
            self._append(b"".join(records))
        self._run.write_json(layout.TENSORBOARD_CURSOR, asdict(cursor))
        return cursor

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


def _record(of: MetricPoint | MediaItem, **value: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=of.time, step=of.step)
    event.summary.value.add(tag=of.name, **value)
    body = event.SerializeToString()
    parts = (len(body).to_bytes(8, "little"), body)
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)


def _shown(item: MediaItem) -> dict[str, Any]:
    """The fields of its summary."""
    if item.kind == "image":
        width, height = struct.unpack(">II", item.data[16:24])  # A PNG's header.
        return {"image": {"width": width, "height": height, "encoded_image_string": item.data}}
    if item.kind == "text":
        text = {"dtype": "DT_STRING", "string_val": [as_code(item.data.decode()).encode()]}
        return {"tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    found = json.loads(item.data)
    edges, counts = found["edges"], found["counts"]
    sums = {"num": sum(counts), "sum": found["sum"], "sum_squares": found["squares"]}
    bins = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": counts}
    return {"histo": sums | bins}
