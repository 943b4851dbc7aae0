"""Writes a run's events to files in the run's folder: metrics, media, progress and the log.

The loggers read the metrics and media that they export from those files.
"""

from __future__ import annotations

import errno
import json
import threading
import time
from collections import defaultdict
from dataclasses import asdict
from datetime import datetime
from typing import Any

from raytrainer.errors import CheckpointError
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.text import printable
from raytrainer.tracking import events as ev
from raytrainer.tracking.media_store import MediaStore
from raytrainer.tracking.run_status import RunStatus
from raytrainer.tracking.step_tables import BatchSplitLog, HyperparameterChanges, LoggedValueFilter
from raytrainer.tracking.tables import SCHEMAS, TableWriter, last_step, read_history

_SYSTEM_SAMPLE_SECONDS = 10.0
_LOG_PART_BYTES = 2 << 20
_MAX_UNWRITTEN_LINES = 100_000
_HistoryEntry = tuple[int, float, str]  # A history row's step, time and JSON line.


class RunWriter:
    """Writes events to a run's folder: metric tables, history, `live.json`, media files and log.

    `add` only buffers. `flush` writes, and may be called from another thread.
    """

    def __init__(self, files: Files, log_file: bool) -> None:
        self._files = files
        self._log_file = log_file
        self._lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._rows: dict[str, list[Any]] = defaultdict(list)
        self._dirty: set[str] = set()  # The files and tables that need writing.
        self._log_lines: list[str] = []
        self._remote_log: bytes | None = None  # The log's last part, where appending fails.
        self._last_system_sample = 0.0
        self._hyperparameters = HyperparameterChanges()
        with wrap_storage_errors(files, "read"):
            self._tables = {name: TableWriter(files, name) for name in SCHEMAS}
            self._value_filter, self.media_store = LoggedValueFilter(files), MediaStore(files)
            self._batch_splits = BatchSplitLog(files)
            # Rows are kept encoded, so that a long history is not encoded at each flush.
            self._history = list(map(_history_entry, read_history(files)))
            self.status = RunStatus.from_json(files.read_json(layout.LIVE))
            self.last_step = last_step(files)

    @property
    def backlog(self) -> int:
        """The number of steps that are buffered but not yet written."""
        return len(self._rows[layout.STEPS])

    def add(self, event: ev.Event) -> str | None:
        """Buffer an event, for the next `flush` to write to the run's files.

        Returns a warning for the user the first time that a limit on stored media makes it drop an
        image, histogram or text. Otherwise returns None.
        """
        warning = None
        with self._lock:
            self.status.apply(event)
            self._dirty.add(layout.LIVE)
            match event:
                case ev.StepsDone():
                    # A step that is done again after a crash keeps its first value.
                    new_steps = [step for step in event.steps if step.step > self.last_step]
                    for step, values in zip(event.steps, event.hyperparameters, strict=False):
                        if step.step > self.last_step:
                            rows = self._hyperparameters.new_rows(step.step, values)
                            self._rows[layout.HYPERPARAMETERS] += rows
                    self._rows[layout.STEPS] += new_steps
                    self.last_step = new_steps[-1].step if new_steps else self.last_step
                    if new_steps and self._batch_splits.add(new_steps[0].step, event.batch_splits):
                        self._dirty.add(layout.BATCH_SPLITS)
                case ev.ValuesLogged():
                    self._rows[layout.VALUES] += self._value_filter.new_rows(event.rows)
                case ev.MediaLogged():
                    warning = self.media_store.add(event.name, event.kind, event.data, event.step)
                case ev.TextLogged():
                    data = event.text.encode(errors="backslashreplace")
                    warning = self.media_store.add(event.name, "text", data, event.step)
                case ev.HistoryChanged():
                    times = {step: when for step, when, _ in self._history[event.start :]}
                    self._history[event.start :] = [
                        _history_entry({**row, "time": times.get(row["step"], time.time())})
                        for row in event.rows
                    ]
                    self._dirty.add(layout.HISTORY)
                case ev.WorkerReport() if (
                    time.monotonic() - self._last_system_sample > _SYSTEM_SAMPLE_SECONDS
                ):
                    self._sample_system()
            line = _log_line(event) if self._log_file else None
            if line and len(self._log_lines) < _MAX_UNWRITTEN_LINES:
                self._log_lines.append(line)
        return warning

    def flush(self, *, only_metrics: bool = False) -> None:
        """Write the buffered events to the run's files.

        On a storage error, this raises `CheckpointError` and keeps the unwritten data for the next
        call. With `only_metrics`, `live.json` and `experiment.log` are left for a later call.
        """
        with self._flush_lock:
            with self._lock:
                deferred = self._dirty & {layout.LIVE} if only_metrics else set()
                dirty, self._dirty = self._dirty - deferred, deferred
                lines, self._log_lines = (
                    ([], self._log_lines) if only_metrics else (self._log_lines, [])
                )
                history = list(self._history)
                status = asdict(self.status) if layout.LIVE in dirty else {}
            try:
                with wrap_storage_errors(self._files, "write the record of"):
                    self._write(dirty, history, status, lines)
            except CheckpointError:
                with self._lock:
                    self._dirty |= dirty
                    self._log_lines[:0] = lines
                raise

    def _write(
        self, dirty: set[str], history: list[_HistoryEntry], live: dict[str, Any], lines: list[str]
    ) -> None:
        """Write the run's changed files, new table rows and new log lines to storage.

        `dirty` names the changed files. Each name is removed once stored, so that after an error
        `dirty` holds what is left to write.
        """
        # If the run was deleted, a later run in the same folder must not find these files.
        if dirty and not self._files.exists(layout.RUN):
            raise FileNotFoundError(f"it has no {layout.RUN}")
        if layout.BATCH_SPLITS in dirty:
            self._files.write(layout.BATCH_SPLITS, json.dumps(self._batch_splits.entries).encode())
            dirty.remove(layout.BATCH_SPLITS)
        self.media_store.write(self._rows[layout.MEDIA_INDEX])
        for name, table in self._tables.items():
            with self._lock:
                rows = self._rows.pop(name, [])
            if rows or name in dirty:
                dirty.add(name)
                table.append(rows)
                dirty.remove(name)
        if layout.HISTORY in dirty:
            self._files.write(layout.HISTORY, "".join([line for _, _, line in history]).encode())
            dirty.remove(layout.HISTORY)
        if layout.LIVE in dirty:
            self._files.write(layout.LIVE, json.dumps(live).encode())
            dirty.remove(layout.LIVE)
        if lines:
            self._append_log("".join(lines).encode(errors="backslashreplace"))

    def _sample_system(self) -> None:
        """Buffer a table row for each CPU, memory and GPU reading, averaged over the workers.

        Nothing is buffered until every worker has reported.
        """
        if len(self.status.workers) < self.status.world_size:
            return
        self._last_system_sample = time.monotonic()
        values = defaultdict(list)
        for worker in self.status.workers.values():
            for name, value in worker["readings"].items():
                values[name].append(value)
        self._rows[layout.SYSTEM] += [
            (self.status.step, time.time(), name, sum(readings) / len(readings))
            for name, readings in values.items()
        ]

    def _append_log(self, data: bytes) -> None:
        """Append `data` to the run's `experiment.log`.

        On storage that cannot append, the file is rewritten instead. Once it is large, its contents
        move to a numbered file, which keeps the rewrites small.
        """
        if self._files.is_local and self._remote_log is None:
            try:
                with open((self._files / layout.LOG).root, "ab") as log:
                    log.write(data)
                return
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):
                    raise
        # Object stores cannot append, also when mounted. So the log is rewritten, in parts.
        if self._remote_log is None:
            exists = self._files.exists(layout.LOG)
            self._remote_log = self._files.read(layout.LOG) if exists else b""
        if len(self._remote_log) > _LOG_PART_BYTES:
            parts = sum(name.startswith(layout.LOG) for name in self._files.list_names())
            self._files.write(f"{layout.LOG}.{parts}", self._remote_log)
            self._remote_log = b""
        self._files.write(layout.LOG, self._remote_log + data)
        self._remote_log += data


def _history_entry(row: dict[str, Any]) -> _HistoryEntry:
    """Return the step, the time and the JSON line of one row of the run's metric history."""
    return row["step"], row["time"], json.dumps(row) + "\n"


def _log_line(event: ev.Event) -> str | None:
    """Format an event as a line of `experiment.log`.

    Returns `None` for types of event that do not appear in that file, such as `StepsDone`.
    """
    when, rank, level = time.time(), None, "INFO"
    match event:
        case ev.LogLine():
            when, rank, level, text = event.time, event.rank, event.level, event.text
        case ev.TextLogged():
            rank, text = event.rank, f"step {event.step}, {event.name}: {event.text}"
        case ev.RunStarted():
            text = f"Run started at step {event.step} on {event.workers} workers ({event.device})"
        case ev.SplitEnded():
            text = f"Epoch {event.epoch}, step {event.step}: {json.dumps(event.metrics)}"
        case ev.CheckpointSaved():
            text = f"Saved step {event.step}"
        case ev.WorkersChanged():
            text = f"{event.reason}; workers: {event.workers}"
        case ev.RunEnded():
            text = f"Run ended as {event.status}: {event.reason}"
        case _:
            return None
    stamp = datetime.fromtimestamp(when).astimezone().isoformat(timespec="milliseconds")
    source = "driver" if rank is None else f"rank {rank}"
    body = printable(text).replace("\n", "\n    ")
    return f"{stamp} [{source}] {level} {body}\n"
