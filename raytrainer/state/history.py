"""Keeps the run's metric history, and the best value so far of each monitored metric."""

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
    """Keeps the run's metric history, with one row for each validation or epoch end.

    Only the last row can change. Earlier rows are never read again, so a long history does not slow
    training down.
    """

    def __init__(self, monitors: Sequence[Monitor], event_buffer: EventBuffer) -> None:
        self.rows: list[Row] = []  # Users see this list, so it is never replaced.
        self._monitors, self._event_buffer = monitors, event_buffer
        self.load_state_dict([])

    def row_at(self, step: int) -> Row:
        """Return the newest row of metrics if it was written at `step`, or else an empty dict."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == step else {}

    @property
    def last_is_best(self) -> bool:
        """Return whether the newest row of metrics has a new best of any monitored metric."""
        return any(monitor.cost(self.rows[-1]) < cost for monitor, cost in self._best_costs.items())

    def write(self, progress: Progress, values: Row) -> Row:
        """Add metrics to the current step's history row, and return that row.

        The row is created if needed, and is announced in a `HistoryChanged` event.
        """
        if not self.row_at(progress.step):
            self._append({"epoch": progress.last_epoch, "step": progress.step})
        row = self.rows[-1]
        row.update(values)
        self.names.update(row)
        self._event_buffer.announce(HistoryChanged(start=len(self.rows) - 1, rows=(dict(row),)))
        return row

    def report_all(self) -> None:
        """Send the whole metric history in a `HistoryChanged` event, to replace the logged one.

        After a resume or a lost worker, the run's logs may have more or fewer rows of metrics than
        this object has.
        """
        self._event_buffer.announce(HistoryChanged(start=0, rows=tuple(map(dict, self.rows))))

    def to_json(self) -> str:
        """Return the metric history as the JSON that a checkpoint stores.

        The JSON of every row but the last is cached, since those rows cannot change.
        """
        self._encoded += map(_encode_row, self.rows[len(self._encoded) : -1])
        return f"[{', '.join([*self._encoded, *map(_encode_row, self.rows[-1:])])}]"

    def state_dict(self) -> list[Row]:
        """Return the list of history rows, each a dict of metrics, without copying it."""
        return self.rows

    def load_state_dict(self, state: list[Row]) -> None:
        """Replace the metric history with a saved one, and recompute the best metric values."""
        rows = [dict(row) for row in state]
        self.rows.clear()
        self.names = {name for row in rows for name in row}
        # The best values and the cached JSON cover all rows but the last.
        self._best_costs = dict.fromkeys(self._monitors, math.inf)
        self._encoded: list[str] = []
        for row in rows:
            self._append(row)

    def _append(self, row: Row) -> None:
        """Append a row of metrics to the history, which makes the previous row final.

        Only now does that previous row count toward the stored best value of each monitored metric,
        because the last row can still change.
        """
        if self.rows:
            self._best_costs = {
                m: min(cost, m.cost(self.rows[-1])) for m, cost in self._best_costs.items()
            }
        self.rows.append(row)


def _encode_row(row: Row) -> str:
    """Return one history row as JSON."""
    return json.dumps(nested_state.pack(row)[0])
