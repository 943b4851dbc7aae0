"""Finds the workers of one generation that have stopped getting anywhere."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence

from raytrainer.control.coordinator import WorkerHealth
from raytrainer.control.recovery import Recovery, all_workers_stuck, find_hung_workers
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.session import DriverSession

_GRACE_SECONDS = 10.0  # For an abort to free those who only waited.


class HangDetector:
    """On GPUs a worker waits for its peers inside a kernel, so the group is aborted first."""

    def __init__(
        self, recovery: Recovery, link: DriverClient, session: DriverSession, gpus: bool
    ) -> None:
        self._recovery, self._link, self._session = recovery, link, session
        self._entangled_until = math.inf if gpus else 0.0
        self._quiet_until = 0.0
        self.jam = ""  # What was seen, if the group was aborted because all stood still.

    def find(self, ranks: Mapping[str, int]) -> dict[int, str]:
        """The reason for each rank to be replaced, of the workers that are still busy."""
        now, stall = time.monotonic(), self._recovery.stall_seconds
        if self._link.orders.aborted:
            self._entangled_until = min(self._entangled_until, now + min(stall, _GRACE_SECONDS))
        if now < self._quiet_until:
            return {}
        health = [each for each in self._link.health if each.heartbeat.worker in ranks]
        found = {}
        for each in find_hung_workers(self._recovery, health, now < self._entangled_until):
            rank, beat = ranks[each.heartbeat.worker], each.heartbeat
            silent = each.silent_seconds >= stall
            what, seconds = (
                ("silent", each.silent_seconds) if silent else (beat.phase, beat.seconds)
            )
            found[rank] = f"Worker {rank} stalled: it has been {what} for {seconds:.0f} s"
            self._warn(found[rank], [each, *(h for h in health if h is not each)], ranks)
            self._quiet_until = now + stall
        all_heard = len(health) == len(ranks)
        if (
            not (found or self._link.orders.aborted)
            and all_heard
            and all_workers_stuck(self._recovery, health)
        ):
            seconds = min(each.heartbeat.seconds for each in health)
            self.jam = f"The workers stalled: none has got on for {seconds:.0f} s"
            self._warn(f"{self.jam}. A kernel or a link between them may hang.", health, ranks)
            self._link.direct(aborted=True)
        return found

    def _warn(self, text: str, health: Sequence[WorkerHealth], ranks: Mapping[str, int]) -> None:
        beats = [each.heartbeat for each in health if each.heartbeat.stacks]
        stacks = [f"Worker {ranks[beat.worker]}:\n{beat.stacks}" for beat in beats[:3]]
        self._session.say("\n".join([text, *stacks]), "WARNING")
