"""A worker's events, sent a few times a second by a thread, never by the step."""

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

_PERIOD = 0.25
_SECONDS = 60.0
_RECENT_STEPS = 16_000
_UNSENT_LINES = 10_000
_UNSENT_BYTES = 32 << 20
_NO_RECORDER = "none"  # A token that makes any recorder look new.


class _Taken(NamedTuple):
    step: ev.StepRecord
    cuts: ev.Cuts
    hyperparameters: ev.Hyperparameters


Row = _Taken | ev.StepValues


class EventBuffer:
    """Every worker remembers the recent steps, so that they outlive worker 0 or the recorder."""

    def __init__(self, call: str, send: Callable[[EventBatch], str | None]) -> None:
        self.rank = 0
        self.step_seconds = 0.0  # For so long steps may wait, while there is nothing else to send.
        self.report: Callable[[], ev.Event | None] = lambda: None
        self._call, self._send = call, send
        self._generation = 0
        self._token: str | None = None
        self._was_replaced = False  # The recorder, in this generation.
        self._queue: deque[ev.Event | Row] = deque()
        self._sent: dict[type, deque[Any]] = {
            kind: deque(maxlen=_RECENT_STEPS) for kind in (_Taken, ev.StepValues)
        }
        self._shown_bytes = 0  # Since it last waited for them to leave.
        # A new recorder is told these again, since the driver must act on them: a lost start
        # would leave a resumed run unrecorded, and a lost pause would hang it.
        self._started: dict[type, ev.Event] = {}
        self._paused: list[ev.Event] = []
        self._warnings: dict[str, ev.LogLine] = {}
        self._history: list[dict[str, Any]] = []
        self._suspected: set[str] = set()
        self._sending = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_sending, name="raytrainer-outbox", daemon=True).start()

    def seat(self, rank: int, generation: int) -> None:
        with self._sending:
            if rank == 0 and self.rank != 0:
                self._token = None  # So that the steps that the old worker 0 owed are sent.
            elif rank == 0 and self._was_replaced:
                # The new recorder dropped what it was sent, if it had heard of this generation.
                self._token = _NO_RECORDER
            self._was_replaced = False
            self.rank, self._generation = rank, generation

    @property
    def full(self) -> bool:
        return len(self._queue) > 2 * _UNSENT_LINES

    def announce(self, event: ev.Event) -> None:
        """An event that all workers know of. Worker 0 speaks for them."""
        if self.rank == 0:
            self._queue.append(event)
            if isinstance(event, ev.SettingsResolved | ev.RunStarted):
                self._started = {**self._started, type(event): event}
            self._paused = [event] if isinstance(event, ev.TrialPaused) else self._paused
            if isinstance(event, ev.HistoryChanged):
                self._history[event.start :] = event.rows

    def step(
        self,
        step: ev.StepRecord,
        cuts: ev.Cuts = (),
        hyperparameters: ev.Hyperparameters | None = None,
    ) -> None:
        taken = _Taken(step, cuts, hyperparameters or {})
        (self._queue if self.rank == 0 else self._sent[_Taken]).append(taken)

    def values(self, values: ev.StepValues) -> None:
        (self._queue if self.rank == 0 else self._sent[ev.StepValues]).append(values)

    def put(self, event: ev.Event) -> None:
        """This worker's own text. A flood of it is cut off rather than allowed to grow."""
        if len(self._queue) < _UNSENT_LINES:
            self._queue.append(event)

    def show(self, event: ev.MediaLogged) -> None:
        """A flood of pictures waits for the recorder."""
        self.put(event)
        self._shown_bytes += len(event.data)
        if self._shown_bytes > _UNSENT_BYTES:
            self._shown_bytes = 0
            self.flush()

    def log(self, level: str, text: str) -> None:
        text = text[: validation.TEXT_LENGTH]
        self.put(ev.LogLine(rank=self.rank, level=level, text=text, time=time.time()))

    def note(self, text: str, level: str = "NOTE") -> None:
        """Tell the user once, on behalf of all workers."""
        if self.rank == 0:
            self.log(level, text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Of something that may change the result. It stays with the run, once for each topic."""
        text = text[: validation.TEXT_LENGTH]
        said = self._warnings.get(topic := topic or text)
        if said is None or said.text != text:
            event = ev.LogLine(
                rank=self.rank, level="WARNING", text=text, time=time.time(), topic=topic
            )
            self._warnings = {**self._warnings, topic: event}
            self._queue.append(event)

    def suspect(self, text: str) -> None:
        """Before work that may take the process down. Only news is worth the wait."""
        self.announce(ev.FailureHint(text=text))
        if self.rank == 0 and text not in self._suspected:
            self._suspected.add(text)
            self.flush()

    def flush(self, seconds: float = _SECONDS) -> None:
        """Wait, within bounds, until the recorder has everything so far."""
        self._insist(False, seconds)

    def store(self) -> None:
        """Wait until everything so far is in storage, or raise `CheckpointError`."""
        if not (self._insist(False, _SECONDS) and self._insist(True, _SECONDS)):
            raise CheckpointError(
                f"Cannot store the run's metrics: the recorder has taken none for {_SECONDS:g} s"
            )

    def close(self) -> None:
        self._closed.set()

    def _keep_sending(self) -> None:
        sent = 0.0
        while not self._closed.wait(_PERIOD):
            if report := self.report():
                self.put(report)
            due = time.monotonic() - sent >= self.step_seconds
            if due or not all(isinstance(item, tuple) for item in list(self._queue)):
                sent = time.monotonic()
                self._deliver(False)

    def _insist(self, durable: bool, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (delivered := self._deliver(durable)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return delivered

    def _deliver(self, durable: bool) -> bool:
        with self._sending:
            items = [] if durable else list(self._queue)  # That may raise, with the events taken.
            if not items and not durable:
                return True
            events: list[ev.Event] = []
            for is_row, group in groupby(items, lambda item: isinstance(item, tuple)):
                run: list[Any] = list(group)
                events += _as_events(run) if is_row else run
            token = self._send(
                EventBatch(self._call, self._generation, events, self._token, durable)
            )
            if token is not None and token != self._token:
                if self.rank == 0:
                    events[:0] = _as_events(self._recent())
                lost = (e for e in self._warnings.values() if self._token and e not in events)
                warnings = [replace(event, shown=True) for event in lost]
                if self.rank == 0 and self._token and self._history:
                    # It goes first, or a logger might read the history with a gap.
                    events.insert(0, ev.HistoryChanged(start=0, rows=tuple(self._history)))
                events = [*self._started.values(), *warnings, *events, *self._paused]
                again = EventBatch(self._call, self._generation, events, token, durable)
                token = token if self._send(again) == token else None
            if token is None:
                return False
            self._was_replaced |= self._token not in (None, _NO_RECORDER, token)
            self._token = token
            for _ in items:
                if isinstance(item := self._queue.popleft(), tuple):
                    self._sent[type(item)].append(item)
            return True

    def _recent(self) -> list[Row]:
        """In order and once each, also when a rollback made us do some of them twice."""
        steps = {row.step.step: row for row in reversed(list(self._sent[_Taken]))}
        values = {row[:2]: row for row in reversed(list(self._sent[ev.StepValues]))}
        return [*(steps[key] for key in sorted(steps)), *(values[key] for key in sorted(values))]


def _as_events(rows: list[Row]) -> list[ev.Event]:
    events: list[ev.Event] = []
    for cuts, run in groupby((r for r in rows if isinstance(r, _Taken)), lambda row: row.cuts):
        steps, _, hyperparameters = zip(*run, strict=True)
        events.append(ev.StepsDone(steps=steps, batch_splits=cuts, hyperparameters=hyperparameters))
    if values := tuple(row for row in rows if isinstance(row, ev.StepValues)):
        events.append(ev.ValuesLogged(rows=values))
    return events
