"""A row for each validation or epoch's end. Only the last row can still change.

Nothing here looks at the earlier rows again, so a long history slows no step.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from raytrainer.checkpoint import codec
from raytrainer.control.monitor import Monitor, Row
from raytrainer.record.events import HistoryChanged
from raytrainer.record.outbox import EventBuffer
from raytrainer.state.position import Progress


class History:
    def __init__(self, bests: Sequence[Monitor], outbox: EventBuffer) -> None:
        self.rows: list[Row] = []  # Always this very list, which users see.
        self._monitors, self._outbox = bests, outbox
        self.load_state_dict([])

    def row_at(self, step: int) -> Row:
        """The last row if it is of this step, else an empty one."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {}

    @property
    def ends_best(self) -> bool:
        """Whether the last row is a new best in any of `bests`."""
        return any(monitor.cost(self.rows[-1]) < cost for monitor, cost in self._bests.items())

    def write(self, at: Progress, values: Row) -> Row:
        if not self.row_at(at.step):
            self._append({"epoch": at.last_epoch, "step": at.step})
        row = self.rows[-1]
        row.update(values)
        self.names.update(row)
        self._outbox.announce(HistoryChanged(start=len(self.rows) - 1, rows=(dict(row),)))
        return row

    def announce(self) -> None:
        """The record may be ahead of this history, or behind it."""
        self._outbox.announce(HistoryChanged(start=0, rows=tuple(map(dict, self.rows))))

    def encoded(self) -> str:
        """`state_dict` as the codec's JSON."""
        self._encoded += map(_encode, self.rows[len(self._encoded) : -1])
        return f"[{', '.join([*self._encoded, *map(_encode, self.rows[-1:])])}]"

    def state_dict(self) -> list[Row]:
        return self.rows

    def load_state_dict(self, state: list[Row]) -> None:
        rows = [dict(row) for row in state]
        self.rows.clear()
        self.names = {name for row in rows for name in row}
        self._bests = dict.fromkeys(self._monitors, math.inf)  # Of all rows but the last.
        self._encoded: list[str] = []
        for row in rows:
            self._append(row)

    def _append(self, row: Row) -> None:
        if self.rows:
            self._bests = {m: min(cost, m.cost(self.rows[-1])) for m, cost in self._bests.items()}
        self.rows.append(row)


def _encode(row: Row) -> str:
    return json.dumps(codec.pack(row)[0])
