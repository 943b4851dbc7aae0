"""Measures the real coordinator and metrics actors under many simulated workers, for `scale.py`.

A simulated worker has a real worker's control client and event buffer, with their threads, and does
no training. All share one process, so every latency includes their waiting for each other. The
actors' CPU time does not, and the cost for 1,024 workers is extrapolated from it. There is no
baseline.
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
from raytrainer.control.recovery_config import heartbeat_interval
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.recorder import RecorderConfig
from raytrainer.tracking.timers import ActivityTimer

# CALL is the ID of the simulated `fit` call, and GENERATION that of its one set of workers.
CALL, GENERATION, STALL_SECONDS = "scale", 1, 600
REPORT_SECONDS = 2.0
STEPS_PER_SECOND = 100
FLOOD_BATCH_SIZE = 100
EXTRAPOLATED_WORKERS = 1024


class SimulatedWorker:
    """Sends heartbeats and periodic reports like a real worker, without training."""

    def __init__(self, rank, workers, handles):
        from raytrainer.runtime.ray.worker_client import RayControlClient

        self.control_client = RayControlClient(
            str(rank), handles, ActivityTimer(), threading.Event()
        )
        self.event_buffer = EventBuffer(CALL, self.control_client.send)
        self.event_buffer.assign_rank(rank, GENERATION)
        self._rank = rank
        self._next_report_time = time.monotonic() + REPORT_SECONDS * rank / workers
        self.event_buffer.poll_report = self._report_if_due
        self._stop_listening = self.control_client.start_heartbeats(GENERATION, lambda: None)

    def make_report(self):
        """Return a worker report of typical size, with made-up values."""
        readings = dict.fromkeys(("cpu_percent", "memory_mb", "gpu_percent", "gpu_power_w"), 1.0)
        phases = {"loading": 0.1, "computing": 1.7, "waiting": 0.2}
        return ev.WorkerReport(
            rank=self._rank, host="simulated", device="cpu", seconds=phases, readings=readings
        )

    def close(self):
        """Stop the heartbeats, and close the event buffer."""
        self._stop_listening.set()
        self.event_buffer.close()

    def _report_if_due(self):
        """Return a report if one is due, or else None."""
        if time.monotonic() < self._next_report_time:
            return None
        self._next_report_time = time.monotonic() + REPORT_SECONDS
        return self.make_report()


class SimulatedRun:
    """Runs the two actors, the simulated workers, and a driver thread that fetches events."""

    def __init__(self, count):
        import ray

        from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob, pack
        from raytrainer.runtime.ray.service_actors import MetricsActor, StepCoordinator
        from raytrainer.runtime.ray.worker_client import ServiceHandles

        self._get, self.received, self._step = ray.get, Counter(), 0
        self._coordinator = ray.remote(StepCoordinator).options(max_concurrency=100_000).remote()
        self._metrics = ray.remote(MetricsActor).remote()
        import_paths = ImportPaths.capture(with_sources=False)
        recorder_config = RecorderConfig(CALL, Files.at(harness.folder() / "run"))
        payload = PickledJob(import_paths, *pack(recorder_config, None, {}))
        ray.get(self._metrics.open.remote(CALL, payload, active=True, started=False))
        ray.get(self._metrics.exchange.remote([ev.WorkersChanged(workers=count, reason="Start")]))
        self._command = DriverCommand(CALL, GENERATION, frozenset(map(str, range(count))))
        ray.get(self.send_command())
        actors = self._coordinator, self._metrics
        handles = ServiceHandles(
            CALL,
            *actors,
            import_paths.node,
            heartbeat_interval(count, STALL_SECONDS),
            STALL_SECONDS,
        )
        self.workers = [SimulatedWorker(rank, count, handles) for rank in range(count)]
        self._closed = threading.Event()
        self._driver = threading.Thread(target=self._drive, daemon=True)
        self._driver.start()

    def send_command(self, **changes):
        """Send the coordinator the driver command with `changes`, and return the call's ref."""
        self._command = replace(self._command, **changes)
        return self._coordinator.set_command.remote(self._command, STALL_SECONDS / 2)

    def fetch_events(self):
        """Fetch the pending events from the metrics actor, and count them by type."""
        for event in self._get(self._metrics.exchange.remote([])):
            self.received[type(event)] += 1

    def close(self):
        """Stop the driver thread and the simulated workers."""
        self._closed.set()
        self._driver.join()
        for worker in self.workers:
            worker.close()

    def _drive(self):
        """Emit step records from rank 0 and fetch the events, four times a second."""
        while not self._closed.wait(0.25):
            for _ in range(STEPS_PER_SECOND // 4):
                self._step += 1
                step = ev.StepRecord(self._step, 1, time.time(), 1.0, 0.1, 1.0, 64, 1.0, False)
                self.workers[0].event_buffer.record_step(step)
            self.fetch_events()


def wait_until(condition):
    """Poll until `condition()` is true, and fail after five minutes."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "The actors do not answer"
        time.sleep(0.002)


def cpu_seconds(name):
    """Return the CPU seconds that the actor called `name` has used."""
    (process,) = processes.actors(os.getpid(), name)
    return sum(process.cpu_times()[:2])


def measure_ordinary_load(run, seconds):
    """Return each actor's share of a core, and the reports per second, in ordinary traffic."""
    names = "StepCoordinator", "MetricsActor"
    before, start = [cpu_seconds(name) for name in names], time.monotonic()
    reports = run.received[ev.WorkerReport]
    time.sleep(seconds)
    elapsed = time.monotonic() - start
    shares = [
        (cpu_seconds(name) - cpu_before) / elapsed
        for name, cpu_before in zip(names, before, strict=True)
    ]
    return {"shares": shares, "reports": (run.received[ev.WorkerReport] - reports) / elapsed}


def measure_control_sync(run):
    """Return the seconds that a decision takes, and that a driver command takes to spread.

    A command takes effect as soon as one worker has received it, since that worker's step status
    calls all ranks to a control sync.
    """
    clients = [worker.control_client for worker in run.workers]
    request_decision = partial(clients[0].request_decision, [SyncRequest()])
    start = time.perf_counter()
    assert not request_decision().regroup
    commanded = time.perf_counter()
    run.send_command(regroup=True)
    wait_until(lambda: any(client.wants_sync for client in clients))
    assert request_decision().regroup
    decided = time.perf_counter()
    wait_until(lambda: all(client.wants_sync for client in clients))
    received = time.perf_counter()
    run.send_command(regroup=False)
    wait_until(lambda: not any(client.wants_sync for client in clients))
    time.sleep(0.3)
    return {
        "decision": commanded - start,
        "command_to_decision": decided - commanded,
        "command_to_all": received - commanded,
    }


def measure_event_throughput(run, batch_size, seconds):
    """Return the events per second when each worker sends `batch_size` of them at a time.

    A worker sends its next batch as soon as the last has arrived.
    """
    start, sent = time.perf_counter(), []

    def send(worker):
        while time.perf_counter() - start < seconds:
            for _ in range(batch_size):
                worker.event_buffer.put(worker.make_report())
            worker.event_buffer.flush(seconds=300)
            sent.append(batch_size)

    threads = [threading.Thread(target=send, args=(worker,)) for worker in run.workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(sent) / (time.perf_counter() - start)


def simulate(workers, seconds, repeats):
    """Start a simulated run on a local Ray, and record all the measurements."""
    with harness.local_ray():
        run = SimulatedRun(workers)
        wait_until(lambda: run.received[ev.WorkerReport] >= 2 * workers)
        load = measure_ordinary_load(run, seconds)
        syncs = [measure_control_sync(run) for _ in range(repeats)]
        floods = [
            measure_event_throughput(run, batch_size, seconds / 2)
            for batch_size in (1, FLOOD_BATCH_SIZE)
        ]
        harness.record(**load, syncs=syncs, floods=floods)
        run.close()


def print_results(workers, results):
    """Print the measurements, and their extrapolation to a larger run."""

    def ms(name):
        return report.spread([sync[name] * 1e3 for sync in results["syncs"]], 1)

    (coordinator, metrics), (singly, batched) = results["shares"], results["floods"]
    report.table(
        [f"{workers:,} workers", "measured"],
        [
            ["a control sync's decision, ms", ms("decision")],
            ["from the driver's command to its decision, ms", ms("command_to_decision")],
            ["until every worker has received the command, ms", ms("command_to_all")],
            ["ordinary reports a second", f"{results['reports']:,.0f}"],
            ["the coordinator's share of a core", f"{coordinator:.0%}"],
            ["the metrics actor's share of a core", f"{metrics:.0%}"],
            ["most events a second, one to a call", f"{singly:,.0f}"],
            [f"most events a second, {FLOOD_BATCH_SIZE} to a call", f"{batched:,.0f}"],
        ],
    )
    if workers < EXTRAPOLATED_WORKERS:
        heartbeat_ratio = (
            EXTRAPOLATED_WORKERS / heartbeat_interval(EXTRAPOLATED_WORKERS, STALL_SECONDS)
        ) / (workers / heartbeat_interval(workers, STALL_SECONDS))
        reports = EXTRAPOLATED_WORKERS / REPORT_SECONDS
        received = [
            sync["command_to_all"] * 1e3 * EXTRAPOLATED_WORKERS / workers
            for sync in results["syncs"]
        ]
        report.table(
            [f"{EXTRAPOLATED_WORKERS:,} workers", "in proportion to the calls"],
            [
                ["until every worker has received a command, ms", report.spread(received, 0)],
                ["ordinary reports a second", f"{reports:,.0f}"],
                ["the coordinator's share of a core", f"{coordinator * heartbeat_ratio:.0%}"],
                ["the metrics actor's share", f"{metrics * reports / results['reports']:.0%}"],
            ],
        )
