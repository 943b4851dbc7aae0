"""Keeps the run's history: its rows of metrics, and the best value of each monitor."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from raytrainer.control.early_stopping import Monitor, Row
from raytrainer.progress import Progress
from raytrainer.serialization import nested_state
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import HistoryChanged


class History:
    """Keeps a row of metrics for each validation or epoch's end. Only the last row can change.

    Earlier rows are never read again, so a long history slows no step.
    """

    def __init__(self, monitors: Sequence[Monitor], event_buffer: EventBuffer) -> None:
        self.rows: list[Row] = []  # Users see this list, so it is never replaced.
        self._monitors, self._event_buffer = monitors, event_buffer
        self.load_state_dict([])

    def row_at(self, step: int) -> Row:
        """Return the last row if it belongs to this step, or else an empty row."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {}

    @property
    def last_is_best(self) -> bool:
        """Return whether the last row is a new best for any of the monitors."""
        return any(monitor.cost(self.rows[-1]) < cost for monitor, cost in self._best_costs.items())

    def write(self, progress: Progress, values: Row) -> Row:
        """Merge values into the current step's row, report the change, and return the row."""
        if not self.row_at(progress.step):
            self._append({"epoch": progress.last_epoch, "step": progress.step})
        row = self.rows[-1]
        row.update(values)
        self.names.update(row)
        self._event_buffer.announce(HistoryChanged(start=len(self.rows) - 1, rows=(dict(row),)))
        return row

    def report_all(self) -> None:
        """Report the entire history, since the run's record may be ahead of it or behind it."""
        self._event_buffer.announce(HistoryChanged(start=0, rows=tuple(map(dict, self.rows))))

    def to_json(self) -> str:
        """Return the rows as the JSON that a checkpoint stores. Finished rows are encoded once."""
        self._encoded += map(_encode_row, self.rows[len(self._encoded) : -1])
        return f"[{', '.join([*self._encoded, *map(_encode_row, self.rows[-1:])])}]"

    def state_dict(self) -> list[Row]:
        """Return the rows, by reference."""
        return self.rows

    def load_state_dict(self, state: list[Row]) -> None:
        """Replace the rows with saved ones, and recompute the best values."""
        rows = [dict(row) for row in state]
        self.rows.clear()
        self.names = {name for row in rows for name in row}
        # These cover all rows but the last.
        self._best_costs = dict.fromkeys(self._monitors, math.inf)
        self._encoded: list[str] = []
        for row in rows:
            self._append(row)

    def _append(self, row: Row) -> None:
        """Start a new row, and count the one before it toward the best values."""
        if self.rows:
            self._best_costs = {
                m: min(cost, m.cost(self.rows[-1])) for m, cost in self._best_costs.items()
            }
        self.rows.append(row)


def _encode_row(row: Row) -> str:
    """Return one history row as JSON."""
    return json.dumps(nested_state.pack(row)[0])
