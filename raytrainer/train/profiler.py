"""Records a `torch.profiler` trace of chosen steps on each worker, without any collective."""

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
from raytrainer.control.recovery_config import COLLECTIVE_ACTIVITIES
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.timers import ActivityTimer

SpanStarts = list[tuple[int, str]]  # When each span began, in nanoseconds, and its name.


class Profiler:
    """Records `torch.profiler` traces of chosen steps, and stores them in the run's folder.

    A failure to do so is only a warning. `guard` is called before each write, and raises if this
    worker has been replaced and may no longer write.
    """

    def __init__(
        self,
        steps: range | None,
        run: Files,
        device: torch.device,
        timer: ActivityTimer,
        event_buffer: EventBuffer,
        guard: Callable[[], None],
    ) -> None:
        self.accepted_request: TraceRequest | None = None
        self._ranges = [steps] if steps else []
        self._run, self._device, self._guard = run, device, guard
        self._timer, self._event_buffer = timer, event_buffer
        self._trace: _Trace | None = None

    def accept_request(self, request: TraceRequest, done: int) -> None:
        """Schedule a requested trace for the steps that follow step `done`."""
        self.accepted_request = request
        self._ranges.append(range(done + 1, done + 1 + request.steps))
        if self._event_buffer.rank == 0:
            self._warn_on_error(lambda: self._run.remove(layout.PROFILE_REQUEST))

    def before_step(self, step: int) -> None:
        """Start or continue a profiler trace, if `step` is among the steps to be profiled."""
        if self._ranges and self._is_chosen(step):
            self._warn_on_error(lambda: self._begin(step))
            if self._trace is None:  # One warning is enough.
                self._ranges = [steps for steps in self._ranges if step not in steps]

    def after_step(self, done: int) -> None:
        """After step number `done`, stop and store any profiler trace that ends with that step."""
        if self._trace is not None:
            self._trace.last = done
            if not self._is_chosen(done + 1):
                self.close()

    def close(self) -> None:
        """Stop and store the trace in progress, if there is one."""
        trace, self._trace = self._trace, None
        if trace is not None:
            self._warn_on_error(lambda: self._store(trace))

    def _is_chosen(self, step: int) -> bool:
        """Return whether a step is to be traced."""
        return any(step in steps for steps in self._ranges)

    def _begin(self, step: int) -> None:
        """Start a profiler trace unless one is running, and mark in it where `step` begins."""
        self._trace = self._trace or _Trace(step, self._device, self._timer)
        self._trace.mark(step)

    def _store(self, trace: _Trace) -> None:
        """Stop a trace, write it to the run's folder, and tell the user where it is."""
        rank, steps = self._event_buffer.rank, f"{trace.first}-{max(trace.last, trace.first)}"
        name = f"{layout.PROFILES}/steps-{steps}-worker-{rank}.json"
        self._run.write(name, trace.end(rank), guard=self._guard)
        self._event_buffer.note(f"The traces of steps {steps} are in {self._run / layout.PROFILES}")

    def _warn_on_error(self, work: Callable[[], None]) -> None:
        """Run `work`, and log a warning instead of raising if it fails."""
        try:
            work()
        except Exception as error:
            self._event_buffer.log(
                "WARNING", f"{PROFILE_FAILED_PREFIX} at {time.strftime('%X')}: {error}"
            )


class _Trace:
    """Wraps a running torch profiler, and adds tracks for the steps and the worker's activity."""

    def __init__(self, first: int, device: torch.device, timer: ActivityTimer) -> None:
        if torch._C._autograd._profiler_enabled():  # A second one would end it, or crash.
            raise RuntimeError("another torch.profiler is running")
        self.first = self.last = first
        kinds = {ProfilerActivity.CPU} if device.type == "cpu" else supported_activities()
        self._profile = profile(activities=kinds, acc_events=True)
        self._profile.start()
        self._steps: SpanStarts = []
        self._timer, self._activities = timer, [(time.time_ns(), timer.activity)]
        timer.switch_log = self._activities

    def mark(self, step: int) -> None:
        """Record the time at which a step begins, unless the step is being retried."""
        if not self._steps or self._steps[-1][1] != f"step {step}":  # A retry adds nothing.
            self._steps.append((time.time_ns(), f"step {step}"))

    def end(self, rank: int) -> bytes:
        """Stop the profiler, and return the trace in Chrome's JSON format."""
        self._timer.switch_log, ended = None, time.time_ns()
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(str(path := Path(folder, "trace.json")))
            trace = json.loads(path.read_text(errors="replace"))
        activities = [
            (began, "waiting" if name in COLLECTIVE_ACTIVITIES else name)
            for began, name in self._activities
        ]
        for track, (title, starts) in enumerate(
            [("steps", self._steps), ("activity", activities)], 1
        ):
            place = {"pid": os.getpid(), "tid": -track % 2**31}
            label = {"name": f"worker {rank}: {title}"}
            trace["traceEvents"] += [
                {"ph": "M", "name": "thread_name", "args": label, **place},
                *(span | place for span in _spans(starts, ended, trace["baseTimeNanoseconds"])),
            ]
        return json.dumps(trace).encode()


def _spans(starts: SpanStarts, ended: int, base: int) -> list[dict[str, Any]]:
    """Turn named start times into Chrome trace events, each lasting until the next one starts.

    The last one lasts until `ended`. Times are whole microseconds, so that no two events overlap.
    """
    times = [(began - base) // 1000 for began in (*(began for began, _ in starts), ended)]
    return [
        {"ph": "X", "cat": "raytrainer", "name": name, "ts": start, "dur": end - start}
        for (_, name), start, end in zip(starts, times, times[1:], strict=False)
    ]
