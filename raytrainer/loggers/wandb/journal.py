"""Numbers the rows that a run sends to W&B, and stores them before they are sent.

W&B keeps a list of rows, and on a resume tells only how long that list is. The journal is the same
list, so that length says exactly which rows are still to be sent.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raytrainer.loggers.run_reader import (
    MetricPoint,
    ReadCursor,
    read_media_index,
    read_unsent_metrics,
)
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.utils import validation

_PART_VALUES = 5000  # A file is rewritten until it holds this many values.

# A row has a `step`, a `time`, and either `values` by name or one `media` item.
JournalRow = dict[str, Any]


@dataclass(frozen=True)
class _JournalPart:
    """Holds one file of the journal. The field names are that file's keys."""

    run_id: str  # The id of the W&B run.
    first: int = 0  # The number of rows in the earlier files.
    cursor: dict[str, Any] = field(default_factory=dict)  # How much of the run it has got to.
    rows: list[JournalRow] = field(default_factory=list)


class Journal:
    """Appends a run's metrics and media to numbered files as W&B rows, and reads them back.

    Its methods raise `DamagedError` if one of those files is damaged or missing.
    """

    def __init__(self, run: Files) -> None:
        self._run = run
        stems = (name.removesuffix(".json") for name in run.list_names(layout.WANDB_JOURNAL))
        numbers = [int(stem) for stem in stems if stem.isdecimal()]
        self._number = max(numbers, default=0)
        if numbers:
            self._last = self._read(self._number)
        else:
            self._write(0, _JournalPart(uuid.uuid4().hex))

    @property
    def run_id(self) -> str:
        """The id of the W&B run that the rows belong to."""
        return self._last.run_id

    def extend(self, every_steps: int) -> None:
        """Append what the run has recorded since the last call."""
        cursor = ReadCursor(**self._last.cursor)
        for points, next_cursor, _ in read_unsent_metrics(self._run, cursor, every_steps):
            self._append(_to_rows(points), cursor := next_cursor)
        for items, end in read_media_index(self._run, cursor):
            rows = [
                {"step": item.pop("step"), "time": item.pop("time"), "media": item}
                for item in items
            ]
            self._append(rows, replace(cursor, media=end))

    def rows_from(self, start: int) -> Iterator[tuple[int, JournalRow]]:
        """Yield the rows from the index `start` on, each with its index."""
        number = self._number
        while (self._last if number == self._number else self._read(number)).first > start:
            number -= 1
        for current in range(number, self._number + 1):
            part = self._last if current == self._number else self._read(current)
            yield from ((i, row) for i, row in enumerate(part.rows, part.first) if i >= start)

    def _append(self, rows: list[JournalRow], cursor: ReadCursor) -> None:
        """Store rows, and the position in the run that they lead to, in one atomic write."""
        if not rows:
            return
        number, part = self._number, self._last
        if sum(len(row.get("values", "*")) for row in part.rows) >= _PART_VALUES:
            number, part = number + 1, _JournalPart(part.run_id, part.first + len(part.rows))
        self._write(number, replace(part, cursor=asdict(cursor), rows=[*part.rows, *rows]))

    def _write(self, number: int, part: _JournalPart) -> None:
        """Store the journal's last file."""
        self._run.write(_part_path(number), json.dumps(vars(part)).encode())
        self._number, self._last = number, part

    def _read(self, number: int) -> _JournalPart:
        """Read one of the journal's files."""
        try:
            return self._run.parse(_part_path(number), _parse_part, validation.STATE_BYTES)
        except FileNotFoundError:
            raise DamagedError(f"{self._run / _part_path(number)} is missing") from None


def _part_path(number: int) -> str:
    """Return the path of a journal's file, relative to the run's folder."""
    return f"{layout.WANDB_JOURNAL}/{number:06d}.json"


def _parse_part(data: bytes) -> _JournalPart:
    """Parse a journal's file, or raise `ValueError`."""
    try:
        part = _JournalPart(**json.loads(data))
        ReadCursor(**part.cursor)
        if part.run_id.isalnum() and part.first >= 0 and all("step" in row for row in part.rows):
            return part
    except (TypeError, AttributeError):
        pass
    raise ValueError("a value is of the wrong kind")


def _to_rows(points: Iterable[MetricPoint]) -> list[JournalRow]:
    """Merge neighbouring points of the same step into rows."""
    rows: list[JournalRow] = []
    for name, value, step, time in points:
        if not rows or rows[-1]["step"] != step or name in rows[-1]["values"]:
            rows.append({"step": step, "time": time, "values": {}})
        rows[-1]["values"][name] = value
    return rows
