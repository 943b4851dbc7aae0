"""Defines `TrainWorker`, the Ray actor that trains, evaluates or predicts as one rank."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta

import ray
import torch
import torch.distributed as dist

from raytrainer.checkpoint.contents import fits_safetensors
from raytrainer.distributed import nccl_environment
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.errors import ConfigError
from raytrainer.model.build import on_cpu
from raytrainer.runtime.job import SMALL_WEIGHTS, Generation, Job, JobFinished, Outcome
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.ray import crash_trace
from raytrainer.runtime.ray.job_pickling import PickledJob, PortableTensors
from raytrainer.runtime.ray.process_reset import ProcessSnapshot
from raytrainer.runtime.ray.side_effects import SideEffectDetector
from raytrainer.runtime.ray.worker_client import RayControlClient, ServiceHandles
from raytrainer.runtime.worker import Worker
from raytrainer.tracking.log_capture import ForkRelay, capturing_prints, copying_logs
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.error_sync import WorkerFailure
from raytrainer.utils import machine
from raytrainer.utils.device import accelerator_for, device_for_gpu_id

_NEVER = timedelta(days=30)  # The driver, not a collective's timeout, decides what is a stall.


@dataclass(frozen=True)
class WorkerArgs:
    """Holds the actor handles, torch settings and log level that a worker needs for one job."""

    services: ServiceHandles
    setup: ProcessSetup
    log_level: int
    step_seconds: float  # How long the event buffer may hold back step events.
    wants_weights: bool  # Return weights even if they are large and in a checkpoint.
    may_be_reused: bool  # The worker outlives this job, and may serve another.


@dataclass(frozen=True)
class WorkerInfo:
    """Holds the node id and core count that a worker reports once its model and data are built.

    `is_presharded` says whether each worker reads its own share of the training data.
    """

    node: str
    cores: int
    is_presharded: bool  # Each worker reads its own training data, so their count must not change.


@dataclass(frozen=True)
class RankAssignment:
    """Holds a worker's rank in a new process group, and how to reach the other ranks."""

    generation: Generation
    rank: int
    size: int
    store: tuple[str, int]
    threads: int


class TrainWorker:
    """Runs one rank of a `fit`, `evaluate` or `predict` as a Ray actor, by wrapping a `Worker`.

    The actor can be reused for later jobs.
    """

    def __init__(self, worker: str) -> None:
        self._id = worker
        self._leaving = threading.Event()
        self._worker: Worker | None = None
        self._address = ray.util.get_node_ip_address()
        self._snapshot = ProcessSnapshot()
        self._side_effects: SideEffectDetector | None = None
        self._relay = ForkRelay()
        gpus = ray.get_gpu_ids()
        self._gpu = str(gpus[0]) if gpus else None
        machine.keep_freed_memory()
        crash_trace.enable(worker)
        signal.signal(signal.SIGTERM, lambda *_: self._leaving.set())

    def prepare(
        self, payload: PickledJob, worker_args: WorkerArgs, slot_index: int
    ) -> WorkerInfo | WorkerFailure | None:
        """Build the job's model and data, and return this worker's `WorkerInfo` or its failure.

        Returns None if this process must be replaced by a new one: an earlier job has left lasting
        changes such as a monkey patch, or the user's modules fail on a second import.
        """
        self.finish()
        self._reimports = payload.import_paths.reimports
        if self._side_effects is None:
            self._side_effects = SideEffectDetector() if worker_args.may_be_reused else None
        elif self._side_effects.has_side_effects():
            return None
        self._worker_args, self._timer = worker_args, ActivityTimer()
        self._client = RayControlClient(self._id, worker_args.services, self._timer, self._leaving)
        self._set_environment()

        def load() -> Job:
            job, data = payload.load(self._device)
            return replace(job, data=data)  # type: ignore[no-any-return]

        try:
            self._device = self._choose_device()
        except Exception as error:
            return WorkerFailure.from_error(
                error, slot_index, 0, lost=isinstance(error, torch.AcceleratorError)
            )
        setup = worker_args.setup
        if self._gpu is not None:
            setup = replace(setup, settings=setup.settings.abortable())
        self._worker = worker = Worker(load, setup, self._device, self._client, self._timer)
        worker.event_buffer.step_delay_seconds = worker_args.step_seconds
        with self._capturing_output(worker):
            failure = worker.prepare(slot_index)
        if failure is not None:
            if self._snapshot.is_reimport_error(worker.error):
                return None
            worker.flush()
            return failure
        gc.collect()
        # Without this, each full collection would walk all of torch while the peers wait.
        gc.freeze()
        is_presharded = any(
            loader.is_presharded
            for name, loader in worker.components.loaders.items()
            if name == "train"
        )
        node = ray.get_runtime_context().get_node_id()
        return WorkerInfo(node, machine.usable_cores(), is_presharded)

    def train(self, assignment: RankAssignment) -> Outcome:
        """Join a process group at the assigned rank, run the job, and return how that ended."""
        worker = self._worker
        assert worker is not None
        torch.set_num_threads(assignment.threads)
        group = self._worker_args.setup.make_process_group(
            self._rendezvous(assignment), self._device, self._timer
        )
        with self._timer("starting"), self._capturing_output(worker):
            stop_heartbeats = self._client.start_heartbeats(
                assignment.generation.number, group.abort
            )
            try:
                outcome = worker.run(assignment.generation, group)
            finally:
                group.close()
                stop_heartbeats.set()
        if isinstance(outcome, JobFinished | WorkerFailure) or self._leaving.is_set():
            worker.flush()
        return (
            self._trim_result(outcome, assignment.rank)
            if isinstance(outcome, JobFinished)
            else outcome
        )

    def is_usable(self) -> bool:
        """Return whether this waiting worker has not been told to leave."""
        return not self._leaving.is_set()

    def finish(self) -> None:
        """Close the current job and reset this process, so that the actor can serve another job."""
        if self._worker is not None:
            self._worker.close()
            self._worker = None
            self._snapshot.restore(modules=self._reimports)
            if "torch._inductor.compile_fx" in sys.modules:
                torch.compiler.reset()
            gc.unfreeze()
            # Without this, cloudpickle would find a script's classes again, as they were left.
            gc.collect()
            gc.freeze()
            accelerator_for(self._device).empty_cache()

    def _set_environment(self) -> None:
        """Set Gloo's and NCCL's network interface, and NCCL's options for surviving failures."""
        if interface := machine.interface_of(self._address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ.update(nccl_environment.FAULT_TOLERANT)

    def _choose_device(self) -> torch.device:
        """Select and return the GPU that Ray has assigned, or the CPU if there is none."""
        if self._gpu is None:
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise ConfigError(
                f"Ray gave a worker on {self._address} a GPU, but torch finds none there. Install "
                "a CUDA build of torch, or use device='cpu'."
            )
        accelerator = accelerator_for(device_for_gpu_id(self._gpu))
        accelerator.set_current()
        accelerator.synchronize()  # An earlier job may have left it unusable.
        return accelerator.device

    def _rendezvous(self, assignment: RankAssignment) -> Rendezvous:
        """Return the rank, world size and store with which to form the new process group."""

        def store() -> dist.Store:
            prefix = f"{self._client.call}/{assignment.generation.number}"
            return dist.PrefixStore(prefix, dist.TCPStore(*assignment.store, timeout=_NEVER))

        return Rendezvous(
            rank=assignment.rank,
            size=assignment.size,
            store=store,
            address=None if "GLOO_SOCKET_IFNAME" in self._snapshot.environment else self._address,
            timeout=_NEVER,
        )

    @contextlib.contextmanager
    def _capturing_output(self, worker: Worker) -> Iterator[None]:
        """Forward this worker's prints and log records to the driver during the block."""
        with (
            self._relay.relaying_to(worker.event_buffer.log) as sink,
            capturing_prints(sink),
            copying_logs(sink, self._worker_args.log_level),
        ):
            yield

    def _trim_result(self, finished: JobFinished, rank: int) -> JobFinished:
        """Drop from a worker's result the metrics history and weights the driver does not need.

        Only rank 0 sends the history and the weights. It omits large weights if the driver can read
        them from a checkpoint.
        """
        if rank != 0 or finished.weights is None:
            return replace(finished, history=[] if rank else finished.history, weights=None)
        weights = finished.weights
        size = sum(value.nbytes for value in weights.values() if fits_safetensors(value))
        if size > SMALL_WEIGHTS and not self._worker_args.wants_weights:
            return replace(finished, weights=None)
        return replace(finished, weights=PortableTensors(on_cpu(weights)))
