"""The real coordinator and metrics actors under many simulated workers.

A simulated worker is a real worker's link and outbox, with their threads, and no training. They
all share one process, so every time here includes their waiting for each other. The actors' CPU
time does not, and the cost of a larger run is worked out from that.
"""

import os
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import harness
import processes
import report

from raytrainer.control.coordinator import DriverCommand, SyncRequest
from raytrainer.control.recovery import beat_seconds
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.recorder import RecorderConfig
from raytrainer.tracking.timers import ActivityTimer

CALL, GENERATION, STALL_SECONDS = "scale", 1, 600
REPORT_SECONDS = 2.0
STEPS_A_SECOND = 100
FLOOD_LOT = 100
LARGER = 1024


class Simulated:
    def __init__(self, rank, workers, contacts):
        from raytrainer.runtime.ray.worker_client import RayControlClient

        self.link = RayControlClient(str(rank), contacts, ActivityTimer(), threading.Event())
        self.outbox = EventBuffer(CALL, self.link.send)
        self.outbox.seat(rank, GENERATION)
        self._rank = rank
        self._due = time.monotonic() + REPORT_SECONDS * rank / workers
        self.outbox.report = self._report
        self._listening = self.link.listen(GENERATION, lambda: None)

    def reading(self):
        readings = dict.fromkeys(("cpu_percent", "memory_mb", "gpu_percent", "gpu_power_w"), 1.0)
        phases = {"loading": 0.1, "computing": 1.7, "waiting": 0.2}
        return ev.WorkerReport(
            rank=self._rank, host="simulated", device="cpu", seconds=phases, readings=readings
        )

    def close(self):
        self._listening.set()
        self.outbox.close()

    def _report(self):
        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + REPORT_SECONDS
        return self.reading()


class Crowd:
    """The two actors, the workers, and a driver that gives orders and fetches the events."""

    def __init__(self, count):
        import ray

        from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob, pack
        from raytrainer.runtime.ray.service_actors import MetricsActor, StepCoordinator
        from raytrainer.runtime.ray.worker_client import ServiceHandles

        self._get, self.received, self._step = ray.get, Counter(), 0
        self._coordinator = ray.remote(StepCoordinator).options(max_concurrency=100_000).remote()
        self._metrics = ray.remote(MetricsActor).remote()
        origin = ImportPaths.here(with_sources=False)
        recording = RecorderConfig(CALL, Files.at(harness.folder() / "run"))
        payload = PickledJob(origin, *pack(recording, None, {}))
        ray.get(self._metrics.open.remote(CALL, payload, active=True, started=False))
        ray.get(self._metrics.exchange.remote([ev.WorkersChanged(workers=count, reason="Start")]))
        self._orders = DriverCommand(CALL, GENERATION, frozenset(map(str, range(count))))
        ray.get(self.direct())
        actors = self._coordinator, self._metrics
        contacts = ServiceHandles(
            CALL, *actors, origin.node, beat_seconds(count, STALL_SECONDS), STALL_SECONDS
        )
        self.workers = [Simulated(rank, count, contacts) for rank in range(count)]
        self._closed = threading.Event()
        self._driver = threading.Thread(target=self._drive, daemon=True)
        self._driver.start()

    def direct(self, **changes):
        self._orders = replace(self._orders, **changes)
        return self._coordinator.direct.remote(self._orders, STALL_SECONDS / 2)

    def fetch(self):
        for event in self._get(self._metrics.exchange.remote([])):
            self.received[type(event)] += 1

    def close(self):
        self._closed.set()
        self._driver.join()
        for worker in self.workers:
            worker.close()

    def _drive(self):
        while not self._closed.wait(0.25):
            for _ in range(STEPS_A_SECOND // 4):
                self._step += 1
                step = ev.StepRecord(self._step, 1, time.time(), 1.0, 0.1, 1.0, 64, 1.0, False)
                self.workers[0].outbox.step(step)
            self.fetch()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "The actors do not answer"
        time.sleep(0.002)


def cpu_seconds(name):
    (process,) = processes.actors(os.getpid(), name)
    return sum(process.cpu_times()[:2])


def at_rest(crowd, seconds):
    """What the ordinary traffic costs each actor."""
    names = "StepCoordinator", "MetricsActor"
    before, began = [cpu_seconds(name) for name in names], time.monotonic()
    reports = crowd.received[ev.WorkerReport]
    time.sleep(seconds)
    elapsed = time.monotonic() - began
    shares = [(cpu_seconds(name) - was) / elapsed for name, was in zip(names, before, strict=True)]
    return {"shares": shares, "reports": (crowd.received[ev.WorkerReport] - reports) / elapsed}


def meeting(crowd):
    """An order is in force as soon as one worker has heard it, since its vote calls all."""
    links = [worker.link for worker in crowd.workers]
    ask = partial(links[0].verdict, [SyncRequest()])
    began = time.perf_counter()
    assert not ask().regroup
    ordered = time.perf_counter()
    crowd.direct(regroup=True)
    wait_until(lambda: any(link.meet for link in links))
    assert ask().regroup
    decided = time.perf_counter()
    wait_until(lambda: all(link.meet for link in links))
    heard = time.perf_counter()
    crowd.direct(regroup=False)
    wait_until(lambda: not any(link.meet for link in links))
    time.sleep(0.3)
    return {"asked": ordered - began, "ordered": decided - ordered, "heard": heard - ordered}


def flood(crowd, lot, seconds):
    """Events a second, when every worker sends `lot` of them as soon as the last have arrived."""
    began, sent = time.perf_counter(), []

    def send(worker):
        while time.perf_counter() - began < seconds:
            for _ in range(lot):
                worker.outbox.put(worker.reading())
            worker.outbox.flush(seconds=300)
            sent.append(lot)

    threads = [threading.Thread(target=send, args=(worker,)) for worker in crowd.workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(sent) / (time.perf_counter() - began)


def simulate(workers, seconds, repeats):
    with harness.local_ray():
        crowd = Crowd(workers)
        wait_until(lambda: crowd.received[ev.WorkerReport] >= 2 * workers)
        rest = at_rest(crowd, seconds)
        meetings = [meeting(crowd) for _ in range(repeats)]
        floods = [flood(crowd, lot, seconds / 2) for lot in (1, FLOOD_LOT)]
        harness.record(**rest, meetings=meetings, floods=floods)
        crowd.close()


def show(workers, found):
    def ms(name):
        return report.spread([each[name] * 1e3 for each in found["meetings"]], 1)

    (coordinator, metrics), (singly, in_lots) = found["shares"], found["floods"]
    report.table(
        [f"{workers:,} workers", "measured"],
        [
            ["a meeting's verdict, ms", ms("asked")],
            ["from the driver's order to its verdict, ms", ms("ordered")],
            ["until every worker has heard the order, ms", ms("heard")],
            ["ordinary reports a second", f"{found['reports']:,.0f}"],
            ["the coordinator's share of a core", f"{coordinator:.0%}"],
            ["the metrics actor's share of a core", f"{metrics:.0%}"],
            ["most events a second, one to a call", f"{singly:,.0f}"],
            [f"most events a second, {FLOOD_LOT} to a call", f"{in_lots:,.0f}"],
        ],
    )
    if workers < LARGER:
        beats = (LARGER / beat_seconds(LARGER, STALL_SECONDS)) / (
            workers / beat_seconds(workers, STALL_SECONDS)
        )
        reports = LARGER / REPORT_SECONDS
        heard = [each["heard"] * 1e3 * LARGER / workers for each in found["meetings"]]
        report.table(
            [f"{LARGER:,} workers", "in proportion to the calls"],
            [
                ["until every worker has heard an order, ms", report.spread(heard, 0)],
                ["ordinary reports a second", f"{reports:,.0f}"],
                ["the coordinator's share of a core", f"{coordinator * beats:.0%}"],
                ["the metrics actor's share", f"{metrics * reports / found['reports']:.0%}"],
            ],
        )


def main():
    parser = report.parser(__doc__, repeats=9)
    parser.add_argument("--workers", type=int, default=256, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=10, help="of ordinary traffic, and floods")
    options = parser.parse_args()
    show(options.workers, *harness.launch("control_plane:simulate", **vars(options)).records)


if __name__ == "__main__":
    main()
