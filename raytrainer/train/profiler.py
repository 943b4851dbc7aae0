"""Traces of chosen steps, one from each worker. No worker waits for another because of them."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from raytrainer.control.coordinator import PROFILE_FAILED_PREFIX, TraceRequest
from raytrainer.control.recovery import COLLECTIVE_PHASES
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.timers import ActivityTimer

Marks = list[tuple[int, str]]  # When each span began, in nanoseconds, and its name.


class Profiler:
    """`guard` raises if this worker may write nothing. A trace that fails is only a warning."""

    def __init__(
        self,
        steps: range | None,
        run: Files,
        device: torch.device,
        activity: ActivityTimer,
        outbox: EventBuffer,
        guard: Callable[[], None],
    ) -> None:
        self.served: TraceRequest | None = None
        self._ranges = [steps] if steps else []
        self._run, self._device, self._guard = run, device, guard
        self._activity, self._outbox = activity, outbox
        self._trace: _Trace | None = None

    def serve(self, request: TraceRequest, done: int) -> None:
        """Trace the steps after the one that is `done`."""
        self.served = request
        self._ranges.append(range(done + 1, done + 1 + request.steps))
        if self._outbox.rank == 0:
            self._trying(lambda: self._run.remove(layout.PROFILE_REQUEST))

    def before(self, step: int) -> None:
        if self._ranges and self._wants(step):
            self._trying(lambda: self._begin(step))
            if self._trace is None:  # One warning is enough.
                self._ranges = [steps for steps in self._ranges if step not in steps]

    def after(self, done: int) -> None:
        if self._trace is not None:
            self._trace.last = done
            if not self._wants(done + 1):
                self.close()

    def close(self) -> None:
        """Store what there is."""
        trace, self._trace = self._trace, None
        if trace is not None:
            self._trying(lambda: self._store(trace))

    def _wants(self, step: int) -> bool:
        return any(step in steps for steps in self._ranges)

    def _begin(self, step: int) -> None:
        self._trace = self._trace or _Trace(step, self._device, self._activity)
        self._trace.mark(step)

    def _store(self, trace: _Trace) -> None:
        rank, steps = self._outbox.rank, f"{trace.first}-{max(trace.last, trace.first)}"
        name = f"{layout.PROFILES}/steps-{steps}-worker-{rank}.json"
        self._run.write(name, trace.end(rank), guard=self._guard)
        self._outbox.note(f"The traces of steps {steps} are in {self._run / layout.PROFILES}")

    def _trying(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._outbox.log(
                "WARNING", f"{PROFILE_FAILED_PREFIX} at {time.strftime('%X')}: {error}"
            )


class _Trace:
    """torch's own, with a track for the steps and one for what the worker was doing."""

    def __init__(self, first: int, device: torch.device, activity: ActivityTimer) -> None:
        if torch._C._autograd._profiler_enabled():  # A second one would end it, or crash.
            raise RuntimeError("another torch.profiler is running")
        self.first = self.last = first
        kinds = {ProfilerActivity.CPU} if device.type == "cpu" else supported_activities()
        self._profile = profile(activities=kinds, acc_events=True)
        self._profile.start()
        self._steps: Marks = []
        self._activity, self._phases = activity, [(time.time_ns(), activity.phase)]
        activity.switch_log = self._phases

    def mark(self, step: int) -> None:
        if not self._steps or self._steps[-1][1] != f"step {step}":  # Else it is tried again.
            self._steps.append((time.time_ns(), f"step {step}"))

    def end(self, rank: int) -> bytes:
        """In Chrome's format."""
        self._activity.switch_log, ended = None, time.time_ns()
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
            trace = json.loads(path.read_text(errors="replace"))
        phases = [
            (at, "waiting" if name in COLLECTIVE_PHASES else name) for at, name in self._phases
        ]
        for track, (title, marks) in enumerate([("steps", self._steps), ("activity", phases)], 1):
            place = {"pid": os.getpid(), "tid": -track % 2**31}
            label = {"name": f"worker {rank}: {title}"}
            trace["traceEvents"] += [
                {"ph": "M", "name": "thread_name", "args": label, **place},
                *(span | place for span in _spans(marks, ended, trace["baseTimeNanoseconds"])),
            ]
        return json.dumps(trace).encode()


def _spans(marks: Marks, ended: int, base: int) -> list[dict[str, Any]]:
    """In whole microseconds, so that rounding makes none overlap the next."""
    times = [(at - base) // 1000 for at in (*(at for at, _ in marks), ended)]
    return [
        {"ph": "X", "cat": "raytrainer", "name": name, "ts": start, "dur": end - start}
        for (_, name), start, end in zip(marks, times, times[1:], strict=False)
    ]
