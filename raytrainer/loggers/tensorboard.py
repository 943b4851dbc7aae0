"""Exports a run's stored metrics and media as event files in the run's `tensorboard` folder."""

from __future__ import annotations

import json
import struct
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from raytrainer.loggers.run_reader import (
    MediaItem,
    MetricPoint,
    ReadCursor,
    read_unsent_media,
    read_unsent_metrics,
)
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.text import as_markdown_code
from raytrainer.tracking.dispatch import SyncingLogger
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

_SUFFIX = ".raytrainer"
_MAX_FILE_BYTES = 1 << 20


@check_argument_names
@dataclass(frozen=True, kw_only=True)
class TensorBoard:
    """Logs a run to TensorBoard. Pass it in the `Trainer`'s `loggers`.

    View the runs with `tensorboard --logdir STORAGE_PATH`.

    Attributes:
        every_steps: The interval, in steps, at which the `step/...` values are logged.
    """

    every_steps: int = 10

    def __post_init__(self) -> None:
        validation.check_integer("TensorBoard.every_steps", self.every_steps)


class TensorBoardLogger(SyncingLogger):
    """Writes a run's metrics and media to TensorBoard event files, resuming where it stopped."""

    name = "TensorBoard"
    exit_seconds = 60.0

    def __init__(self, settings: TensorBoard, run: Files, warn: Callable[[str], None]) -> None:
        self._run, self._folder = run, run / layout.TENSORBOARD
        self._every_steps = settings.every_steps
        self._file_data = b""
        self._file_name = ""

    def catch_up(self, running: bool) -> None:
        if not (stored_cursor := self._run.read_json(layout.TENSORBOARD_CURSOR)):
            self._file_name = ""
            for name in self._folder.list_names():  # Without a cursor, their contents are unknown.
                if name.endswith(_SUFFIX):
                    self._folder.remove(name)
        cursor = ReadCursor(**stored_cursor)
        for points, next_cursor, _ in read_unsent_metrics(self._run, cursor, self._every_steps):
            cursor = self._send(
                [_encode_record(p, simple_value=p.value) for p in points], next_cursor
            )
        for item, next_cursor in read_unsent_media(self._run, cursor):
            self._send([_encode_record(item, **_summary_fields(item))] if item else [], next_cursor)

    def _send(self, records: list[bytes], cursor: ReadCursor) -> ReadCursor:
        """Write encoded TensorBoard events, then store and return `cursor`.

        `cursor` marks how much of the run has been exported once these events are written.
        """
        if records:
            self._append(b"".join(records))
        self._run.write_json(layout.TENSORBOARD_CURSOR, asdict(cursor))
        return cursor

    def _append(self, records: bytes) -> None:
        """Append records to the current event file, and start a new file once it is large."""
        if not self._file_name or len(self._file_data) > _MAX_FILE_BYTES:
            self._file_name = f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"
            self._file_data = b""
        if self._folder.is_local and self._file_data:
            # A running TensorBoard keeps the file open, and would not see it replaced.
            with open((self._folder / self._file_name).root, "ab") as file:
                file.write(records)
        else:
            self._folder.write(self._file_name, self._file_data + records)
        self._file_data += records


def _encode_record(source: MetricPoint | MediaItem, **value: Any) -> bytes:
    """Encode one metric point or media item as a TFRecord for a TensorBoard event file.

    `source` gives the tag, step and time, and `value` the fields of TensorBoard's summary value.
    """
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=source.time, step=source.step)
    event.summary.value.add(tag=source.name, **value)
    body = event.SerializeToString()
    parts = (len(body).to_bytes(8, "little"), body)
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)


def _summary_fields(item: MediaItem) -> dict[str, Any]:
    """Return the fields of TensorBoard's summary value for an image, a text or a histogram."""
    if item.kind == "image":
        width, height = struct.unpack(">II", item.data[16:24])  # A PNG's header.
        return {"image": {"width": width, "height": height, "encoded_image_string": item.data}}
    if item.kind == "text":
        text = {"dtype": "DT_STRING", "string_val": [as_markdown_code(item.data.decode()).encode()]}
        return {"tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    histogram = json.loads(item.data)
    edges, counts = histogram["edges"], histogram["counts"]
    sums = {"num": sum(counts), "sum": histogram["sum"], "sum_squares": histogram["squares"]}
    bins = {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": counts}
    return {"histo": sums | bins}
