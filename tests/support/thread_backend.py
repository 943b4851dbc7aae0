"""A back end that runs `workers=N` on simulated processes, without Ray.

The real `Controller` and `WorkerGroup` supervise real `Worker`s, so recovery takes the decisions
that it takes on Ray. This file stands in for the actors and for the calls between them.
"""

import contextlib
import io
import itertools
import logging
import uuid
from collections import deque
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import torch
from ray import cloudpickle
from ray.exceptions import RayError
from thread_group import ThreadWorld, simulation
from thread_processes import current_process, deadlock

from raytrainer.checkpoint.peer_rpc import PeerServer
from raytrainer.control.coordinator import Coordinator, DriverCommand, Heartbeat
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import CheckpointError
from raytrainer.launch import Launch
from raytrainer.runtime.job import JobFinished
from raytrainer.runtime.local import LocalControlClient
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.ray import backend, job_pickling, nodes, recovery_controller, resources
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.placement import PlacementGroups, WorkerSlot
from raytrainer.runtime.ray.worker_actor import WorkerInfo
from raytrainer.runtime.ray.worker_group import ActorPool, WorkerGroup
from raytrainer.runtime.worker import Worker
from raytrainer.tracking.log_capture import capturing_prints, copying_logs
from raytrainer.tracking.recorder import Recorder
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.error_sync import WorkerFailure

_CPU = torch.device("cpu")
_NODE = "threads"
_TICK_SECONDS = 0.02
_ray_backend = Launch._backend


def install(monkeypatch):
    """Run every call with `workers` on threads, until the test ends. A sweep's trial keeps Ray."""

    def choose_backend(launch, *arguments):
        if not launch._settings.workers or launch._pool is not None:
            return _ray_backend(launch, *arguments)
        return ThreadBackend(launch._settings)

    monkeypatch.setattr(Launch, "_backend", choose_backend)


class ThreadBackend:
    """Runs one call on CPU workers that are simulated processes of one machine."""

    def __init__(self, settings):
        self._settings = settings
        self._driver = None

    def run(self, job, session):
        peers = PeerLayout.of(job.config)
        least, most = resources.worker_bounds(self._settings.workers)
        spec = resources.ResourceSpec(
            least, most, {"CPU": 1.0}, threads=1, bundle_size=peers.tensor
        )
        spec = resources.with_standby(spec, self._settings.recovery.standby_workers, None)
        load = _job_loader(job)
        setup = ProcessSetup.from_driver(
            self._settings.threads or 1, job.config.deterministic, _CPU
        )
        self._driver = driver = ThreadDriverClient(session)
        with contextlib.ExitStack() as stack:
            # torch's settings and the log level are not swapped. With the driver's equal to the
            # workers', it does not matter in which order the workers apply and undo theirs.
            stack.enter_context(setup.applied(_CPU, lambda error: None))
            stack.callback(logging.root.setLevel, logging.root.level)
            logging.root.setLevel(min(logging.root.level, logging.INFO))
            stack.enter_context(_without_ray())
            scheduler = stack.enter_context(simulation())
            pool = ThreadActorPool(scheduler, driver, most)
            workers = ThreadWorkerGroup(pool, most, load, setup)
            recovery = self._settings.recovery
            return recovery_controller.Controller(
                pool, spec, workers, driver, session, recovery, job.config
            ).run()

    def close(self, last, short_wait):
        return self._driver.close(last, short_wait) if self._driver else ()


class ThreadDriverClient(DriverClient):
    """The driver's side of the coordinator and the recorder, which are plain objects here."""

    def __init__(self, session):
        self.session = session
        self.coordinator, self.recorder = Coordinator(), Recorder(session.recording)
        self.command, self.health = DriverCommand(session.recording.call), []
        self.groups = {}  # Each group that is in use, with the number of its generation.
        if session.folder is not None and session.folder.is_written:
            self.recorder.activate()
        self.send_command()

    @property
    def has_news(self):
        """Whether the session wants something that the coordinator has not been told."""
        return self._wanted() != self.command

    def send_command(self, **changes):
        self.command = replace(self.command, **changes)
        self.coordinator.set_command(self.command)
        for group, generation in self.groups.items():
            if self.coordinator.heartbeat_reply(generation).abort:
                group.abort()

    def tick(self):
        self.session.check_lock()
        self.recorder.add(self.session.take_posted())
        self.session.show(self.recorder.drain())
        self.send_command(**vars(self._wanted()))

    def catch_up(self):
        self.tick()

    def close(self, last, short_wait):
        if self.session.has_lost_lock:
            self.recorder.abandon()
        return self.recorder.close(last, short_wait)

    def _wanted(self):
        session = self.session
        stop = self.command.stop or session.stop_request()
        return replace(
            self.command, stop=stop, decided_step=session.decided_step, trace=session.trace
        )


class ThreadControlClient(LocalControlClient):
    """A worker's side of the coordinator and the recorder. A dead worker gets no further."""

    machine = _NODE

    def __init__(self, worker_id, driver, process):
        self.call, self.generation = driver.command.call, 0
        self._id, self._driver, self._process = worker_id, driver, process

    @property
    def wants_sync(self):
        self._process.wait(lambda: True)  # A lone worker has no collective in which to give way.
        return self._reply_unless_aborted().wants_sync

    @property
    def is_leaving(self):
        return self._process.got_sigterm

    @property
    def trace_request(self):
        return self._driver.coordinator.heartbeat_reply(self.generation).trace

    def request_sync(self):
        self._driver.coordinator.record_heartbeat(
            Heartbeat(self._id, self.generation, urgent_sync=True)
        )

    def request_decision(self, requests):
        for seconds in itertools.chain([0.0], itertools.repeat(_TICK_SECONDS)):
            self._process.wait(lambda: False, seconds)
            self._reply_unless_aborted()
            if decision := self._driver.coordinator.decide(self.generation, requests):
                return decision

    def raise_if_replaced(self):
        self._process.stop_if_dead()
        if not self._driver.coordinator.may_write(self._id, self.generation):
            raise CheckpointError("This worker has been replaced, and may write nothing")

    def send(self, batch):
        self._process.stop_if_dead()
        return self._driver.recorder.receive(batch)

    def _reply_unless_aborted(self):
        reply = self._driver.coordinator.heartbeat_reply(self.generation)
        if reply.abort:
            raise GroupBrokenError("The group was aborted")
        return reply


class ThreadWorker:
    """Does on a simulated process what the actor `TrainWorker` does on Ray."""

    def __init__(self, worker_id, pool):
        self._pool, self._activity = pool, ActivityTimer()
        self._client = ThreadControlClient(worker_id, pool.driver, current_process())
        self._worker = None

    def prepare(self, load, setup, rank):
        self._shared_memory = setup.shared_memory
        self._worker = worker = Worker(load, setup, _CPU, self._client, self._activity)
        with self._capturing_output():
            failure = worker.prepare(rank)
        if failure is not None:
            worker.flush()
            return failure
        train = worker.components.loaders.get("train")
        return WorkerInfo(_NODE, 1, train is not None and train.is_presharded)

    def train(self, assignment):
        worker, groups = self._worker, self._pool.driver.groups
        self._client.generation = number = assignment.generation.number
        world = ThreadWorld(assignment.size, self._shared_memory)
        group = self._pool.worlds.setdefault(number, world).group(assignment.rank, self._activity)
        groups[group] = number
        self._pool.driver.send_command()  # The generation may have been aborted already.
        with self._activity("starting"), self._capturing_output(), contextlib.closing(group):
            outcome = worker.run(assignment.generation, group)
        del groups[group]
        if isinstance(outcome, JobFinished | WorkerFailure) or self._client.is_leaving:
            worker.flush()
        if isinstance(outcome, JobFinished) and assignment.rank != 0:
            outcome = replace(outcome, history=[], weights=None)
        elif isinstance(outcome, JobFinished) and outcome.weights is not None:
            outcome = replace(outcome, weights=job_pickling.PortableTensors(outcome.weights))
        return cloudpickle.loads(cloudpickle.dumps(outcome))

    def is_usable(self):
        return True

    def finish(self):
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()

    @contextlib.contextmanager
    def _capturing_output(self):
        sink = self._worker.event_buffer.log
        with capturing_prints(sink), copying_logs(sink):
            yield


@dataclass(eq=False)
class _ActorCall:
    actor: "ThreadActor"
    method: str
    arguments: tuple
    is_done: bool = False
    result: object = None

    @property
    def has_ended(self):
        return self.is_done or self.actor.process.is_dead


class ThreadActor:
    """Takes `actor.method.remote(...)` as Ray does, and runs the calls on a `ThreadWorker`.

    A replacement starts only once the driver waits for it or has formed a group without it. So an
    elastic run first shrinks and then grows, as it does where a start takes seconds.
    """

    def __init__(self, worker_id, pool):
        self.is_awaited = False
        self._id, self._pool, self._calls = worker_id, pool, deque()
        self.process = pool.scheduler.spawn(f"worker {worker_id}", self._serve)

    def __getattr__(self, method):
        def remote(*arguments):
            self._calls.append(call := _ActorCall(self, method, arguments))
            return call

        return SimpleNamespace(remote=remote)

    def _serve(self):
        process, driver = self.process, self._pool.driver
        process.wait(lambda: self.is_awaited or not driver.command.aborted)
        worker = ThreadWorker(self._id, self._pool)
        try:
            while process.wait(lambda: bool(self._calls)):
                call = self._calls.popleft()
                call.result = getattr(worker, call.method)(*call.arguments)
                process.stop_if_dead()
                call.is_done = True
        finally:
            worker.finish()


class _FixedPlacement(PlacementGroups):
    def __init__(self):
        pass

    def misplaced(self, draining):
        return []


class _PlacedSlot(WorkerSlot):
    placed = True


class ThreadActorPool(ActorPool):
    """Holds the actors of one call, and what they share."""

    def __init__(self, scheduler, driver, count):
        self.scheduler, self.driver = scheduler, driver
        self.worlds = {}  # By the number of their generation.
        self.generations = itertools.count(1)
        self.node, self.placement, self.store_address = _NODE, _FixedPlacement(), ("", 0)
        self.slots = [_PlacedSlot(None, bundle) for bundle in range(count)]
        for slot in self.slots:
            self.start_worker(slot)

    def grow(self, workers):
        for bundle in range(len(self.slots), workers):
            self.slots.append(_PlacedSlot(None, bundle))
            self.start_worker(self.slots[-1])

    def start_worker(self, slot):
        if slot.actor is not None:
            slot.actor.process.kill()
        slot.worker = f"{slot.bundle}-{uuid.uuid4().hex[:6]}"
        slot.actor = ThreadActor(slot.worker, self)


class ThreadWorkerGroup(WorkerGroup):
    """Runs the workers whenever the controller waits for them, and raises at a deadlock."""

    def __init__(self, pool, *arguments):
        super().__init__(pool, *arguments)
        self._scheduler, self._driver = pool.scheduler, pool.driver
        self._was_blocked = False

    def collect(self, members, seconds):
        calls = [member.rpc for member in members]
        if seconds:
            for call in calls:
                call.actor.is_awaited = True
            self._run_workers(calls, min(seconds, _TICK_SECONDS))
        results = {}
        for member, call in zip(members, calls, strict=True):
            if call.has_ended:
                member.rpc = None
                results[member] = (
                    call.result if call.is_done else RayError("its process was killed")
                )
        return results

    def _run_workers(self, calls, seconds):
        driver, processes = self._driver, [call.actor.process for call in calls]
        woken = self._scheduler.wait(
            lambda: any(call.has_ended for call in calls) or driver.has_news, seconds
        )
        is_blocked = bool(calls) and not woken and all(each.is_blocked for each in processes)
        if is_blocked and self._was_blocked:  # The controller has had its chance to free them.
            raise deadlock(processes)
        self._was_blocked = is_blocked


def _job_loader(job):
    """Return a function that gives a new copy of the job, as a Ray worker would receive it."""
    stream, arrays = job_pickling.pack(replace(job, data={}), job.data, backend._named_parts(job))

    def load():
        buffers = [array.copy() for array in arrays]
        reader = job_pickling._FreshClassUnpickler(io.BytesIO(stream), buffers=buffers)
        return replace(reader.load(), data=reader.load())

    return load


@contextlib.contextmanager
def _without_ray():
    """Answer what the controller would ask Ray, and have a peer server die with its worker."""
    start_server = PeerServer.__init__

    def start_mortal_server(server, *arguments):
        start_server(server, *arguments)
        current_process().on_death.append(server.close)

    no_trace = SimpleNamespace(poll=lambda seconds: "")
    with (
        mock.patch.object(nodes, "alive", return_value={_NODE: {"CPU": 1.0}}),
        mock.patch.object(nodes, "draining", set),
        mock.patch.object(recovery_controller, "CrashTrace", return_value=no_trace),
        mock.patch.object(recovery_controller, "_describe_free_resources", return_value=""),
        mock.patch.object(PeerServer, "__init__", start_mortal_server),
    ):
        yield
