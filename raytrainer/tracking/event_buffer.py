"""Buffers a worker's events and sends them from a background thread, so no step waits.

The recorder is the object, or on Ray the actor, that writes events to the run's files. A generation
is the set of workers between two changes of membership.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from raytrainer.errors import CheckpointError
from raytrainer.tracking import events as ev
from raytrainer.tracking.recorder import EventBatch
from raytrainer.utils import validation

_SEND_INTERVAL_SECONDS = 0.25
_TIMEOUT_SECONDS = 60.0
_MAX_RECENT_STEPS = 16_000
_MAX_UNSENT_EVENTS = 10_000
_MAX_UNSENT_MEDIA_BYTES = 32 << 20
_NO_RECORDER = "none"  # A token that makes any recorder look new.


class _BufferedStep(NamedTuple):
    """A finished step's measurements, with the settings that are needed to replay the step."""

    step: ev.StepRecord
    batch_splits: ev.BatchSplits
    hyperparameters: ev.Hyperparameters


# Both are tuples, which is how the queue tells them from events.
_Row = _BufferedStep | ev.StepValues


class EventBuffer:
    """Queues a worker's metrics, logs and other events, and sends them a few times a second.

    They go to the `Recorder`, which writes the run's files. Every rank keeps the recent steps'
    metrics, so that these survive the loss of rank 0 or of the recorder. The `send` argument
    delivers one `EventBatch`, and returns the result of `Recorder.receive`.
    """

    def __init__(self, call: str, send: Callable[[EventBatch], str | None]) -> None:
        self.rank = 0
        # Steps may wait this long while there is nothing else to send.
        self.step_delay_seconds = 0.0
        # The sending thread polls this for the worker's system stats.
        self.poll_report: Callable[[], ev.Event | None] = lambda: None
        self._call, self._send = call, send
        self._generation = 0
        self._token: str | None = None  # Identifies the recorder that took the last batch.
        self._recorder_was_replaced = False  # This is reset for each generation.
        self._queue: deque[ev.Event | _Row] = deque()
        self._recent_rows: dict[type, deque[Any]] = {
            row_type: deque(maxlen=_MAX_RECENT_STEPS) for row_type in (_BufferedStep, ev.StepValues)
        }
        self._media_bytes = 0  # The bytes of media queued since media last caused a flush.
        # A new recorder is sent these again, since the driver must act on them: a lost start
        # would leave a resumed run unrecorded, and a lost pause would hang it.
        self._start_events: dict[type, ev.Event] = {}
        self._pause_events: list[ev.Event] = []
        self._warnings: dict[str, ev.LogLine] = {}
        self._history: list[dict[str, Any]] = []
        self._flushed_hints: set[str] = set()
        self._send_lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(
            target=self._send_periodically, name="raytrainer-event-buffer", daemon=True
        ).start()

    def assign_rank(self, rank: int, generation: int) -> None:
        """Set this worker's rank after workers have joined or left.

        If this worker is now rank 0 and recent events may have been lost, it sends them again with
        its next message. `generation` numbers the successive sets of workers.
        """
        with self._send_lock:
            if rank == 0 and self.rank != 0:
                self._token = None  # Resend the steps that the former rank 0 may not have sent.
            elif rank == 0 and self._recorder_was_replaced:
                # The new recorder may have discarded the resent events as stale, if it had
                # already heard from the new set of workers.
                self._token = _NO_RECORDER
            self._recorder_was_replaced = False
            self.rank, self._generation = rank, generation

    @property
    def is_full(self) -> bool:
        """Whether so many events are unsent that the caller should flush before adding more."""
        return len(self._queue) > 2 * _MAX_UNSENT_EVENTS

    def announce(self, event: ev.Event) -> None:
        """Queue an event that is the same on all ranks. Ranks other than 0 discard the event."""
        if self.rank == 0:
            self._queue.append(event)
            if isinstance(event, ev.SettingsResolved | ev.RunStarted):
                self._start_events = {**self._start_events, type(event): event}
            if isinstance(event, ev.TrialPaused):
                self._pause_events = [event]
            if isinstance(event, ev.HistoryChanged):
                self._history[event.start :] = event.rows

    def record_step(
        self,
        step: ev.StepRecord,
        batch_splits: ev.BatchSplits = (),
        hyperparameters: ev.Hyperparameters | None = None,
    ) -> None:
        """Queue a finished optimizer step's metrics, to be sent for writing to the run's files.

        Only rank 0 sends them. Other ranks keep a copy, in case rank 0 is lost.
        """
        row = _BufferedStep(step, batch_splits, hyperparameters or {})
        (self._queue if self.rank == 0 else self._recent_rows[_BufferedStep]).append(row)

    def record_values(self, values: ev.StepValues) -> None:
        """Queue a step's user-logged numbers, to be sent for writing to the run's files.

        Only rank 0 sends them. Other ranks keep a copy, in case rank 0 is lost.
        """
        (self._queue if self.rank == 0 else self._recent_rows[ev.StepValues]).append(values)

    def put(self, event: ev.Event) -> None:
        """Queue this rank's own event, such as a log line, or drop it if the queue is full."""
        if len(self._queue) < _MAX_UNSENT_EVENTS:
            self._queue.append(event)

    def log_media(self, event: ev.MediaLogged) -> None:
        """Queue a logged image or histogram, to be sent for writing to the run's files.

        To bound the memory use, this blocks after every 32 MB of media until the queue is
        delivered.
        """
        self.put(event)
        self._media_bytes += len(event.data)
        if self._media_bytes > _MAX_UNSENT_MEDIA_BYTES:
            self._media_bytes = 0
            self.flush()

    def log(self, level: str, text: str) -> None:
        """Queue a line for the run's log from this rank, truncating long text."""
        text = text[: validation.TEXT_LENGTH]
        self.put(ev.LogLine(rank=self.rank, level=level, text=text, time=time.time()))

    def note(self, text: str, level: str = "NOTE") -> None:
        """Log a message to the user on rank 0 only, on behalf of all ranks."""
        if self.rank == 0:
            self.log(level, text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Warn the user of something that may change the training result.

        The last warning on each `topic` is stored with the run, and shown in the run's summary.
        """
        text = text[: validation.TEXT_LENGTH]
        previous = self._warnings.get(topic := topic or text)
        if previous is None or previous.text != text:
            event = ev.LogLine(
                rank=self.rank, level="WARNING", text=text, time=time.time(), topic=topic
            )
            self._warnings = {**self._warnings, topic: event}
            self._queue.append(event)

    def hint_failure(self, text: str) -> None:
        """Report in advance what to tell the user if the next operation crashes this worker.

        `text` names the likely cause. Only rank 0 sends it, and only the first call with a given
        `text` waits for delivery.
        """
        self.announce(ev.FailureHint(text=text))
        if self.rank == 0 and text not in self._flushed_hints:
            self._flushed_hints.add(text)
            self.flush()

    def flush(self, seconds: float = _TIMEOUT_SECONDS) -> None:
        """Send all queued events to the run's `Recorder`, retrying for up to `seconds`."""
        self._deliver_with_retries(seconds, durable=False)

    def send_recent_steps(self) -> None:
        """On rank 0, try once to send the recent steps' metrics now.

        That includes those that a former rank 0 may not have sent.
        """
        if self.rank == 0:
            self._deliver(durable=False, even_if_empty=True)

    def persist(self) -> None:
        """Send this worker's queued events, and wait until the run's metrics are in storage.

        Raises `CheckpointError` if that times out.
        """
        if not self._deliver_with_retries(_TIMEOUT_SECONDS, durable=True):
            raise CheckpointError(
                "Cannot store the run's metrics: the recorder has accepted none for "
                f"{_TIMEOUT_SECONDS:g} s"
            )

    def close(self) -> None:
        """Stop the sending thread, without flushing."""
        self._closed.set()

    def _send_periodically(self) -> None:
        """Send the queued events a few times a second, until `close` is called.

        While only per-step metrics are queued, sends are at least `step_delay_seconds` apart.
        """
        last_sent = 0.0
        while not self._closed.wait(_SEND_INTERVAL_SECONDS):
            if report := self.poll_report():
                self.put(report)
            steps_are_due = time.monotonic() - last_sent >= self.step_delay_seconds
            if steps_are_due or not all(isinstance(item, tuple) for item in list(self._queue)):
                last_sent = time.monotonic()
                self._deliver(durable=False)

    def _deliver_with_retries(self, seconds: float, *, durable: bool) -> bool:
        """Send the queued events to the run's `Recorder`, retrying for up to `seconds`.

        With `durable`, the recorder also writes the run's metrics to storage. Returns whether the
        request succeeded in time.
        """
        deadline = time.monotonic() + seconds
        while not (delivered := self._deliver(durable)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return delivered

    def _deliver(self, durable: bool, even_if_empty: bool = False) -> bool:
        """Send the queued events to the run's `Recorder` once, and return whether it accepted them.

        The recorder replies with a token that identifies it. A changed token means that the
        recorder was replaced, so the recent events that its predecessor may have lost are sent
        again.

        With `durable`, the recorder also writes the run's metrics to storage. If that fails, this
        raises `CheckpointError`, and the recorder keeps the events for its next attempt.
        """
        with self._send_lock:
            items = list(self._queue)
            if not (items or durable or even_if_empty):
                return True
            events: list[ev.Event] = []
            for is_row, group in groupby(items, lambda item: isinstance(item, tuple)):
                consecutive: list[Any] = list(group)
                events += _as_events(consecutive) if is_row else consecutive
            batch = EventBatch(self._call, self._generation, events, self._token, durable)
            token = self._send_batch(batch, len(items))
            if token is None or token == batch.token:
                return token is not None
            batch = replace(batch, events=self._with_lost_events(events), token=token)
            return self._send_batch(batch, len(items)) == token

    def _send_batch(self, batch: EventBatch, queued: int) -> str | None:
        """Send a batch that holds the first `queued` items, and return the recorder's token.

        The items leave the queue if the recorder has taken them, even if it could not store them.
        """
        try:
            token = self._send(batch)
        except CheckpointError:
            self._mark_delivered(batch.token, queued)
            raise
        if token is not None and token == batch.token:
            self._mark_delivered(token, queued)
        return token

    def _mark_delivered(self, token: str | None, queued: int) -> None:
        """Remove from the queue the first `queued` items, which the recorder `token` has taken."""
        self._recorder_was_replaced |= self._token not in (None, _NO_RECORDER, token)
        self._token = token
        for _ in range(queued):
            if isinstance(item := self._queue.popleft(), tuple):
                self._recent_rows[type(item)].append(item)

    def _with_lost_events(self, events: list[ev.Event]) -> list[ev.Event]:
        """Return `events` together with the earlier ones that a new recorder may lack."""
        if self.rank == 0:
            events = [*_as_events(self._rows_to_resend()), *events]
        lost = (e for e in self._warnings.values() if self._token and e not in events)
        warnings = [replace(event, shown=True) for event in lost]
        if self.rank == 0 and self._token and self._history:
            # The history goes first, or a logger might read the history with a gap.
            events = [ev.HistoryChanged(start=0, rows=tuple(self._history)), *events]
        return [*self._start_events.values(), *warnings, *events, *self._pause_events]

    def _rows_to_resend(self) -> list[_Row]:
        """Return the recent steps' metrics and user-logged values, to send again after a failure.

        Each kind is in step order, without duplicates.
        """
        steps = {row.step.step: row for row in reversed(list(self._recent_rows[_BufferedStep]))}
        values = {row[:2]: row for row in reversed(list(self._recent_rows[ev.StepValues]))}
        return [*(steps[key] for key in sorted(steps)), *(values[key] for key in sorted(values))]


def _as_events(rows: list[_Row]) -> list[ev.Event]:
    """Pack step records into `StepsDone` events, and logged values into one `ValuesLogged`."""
    events: list[ev.Event] = []
    for batch_splits, group in groupby(
        (row for row in rows if isinstance(row, _BufferedStep)), lambda row: row.batch_splits
    ):
        steps, _, hyperparameters = zip(*group, strict=True)
        events.append(
            ev.StepsDone(steps=steps, batch_splits=batch_splits, hyperparameters=hyperparameters)
        )
    if values := tuple(row for row in rows if isinstance(row, ev.StepValues)):
        events.append(ev.ValuesLogged(rows=values))
    return events
