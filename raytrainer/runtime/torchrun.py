"""Runs a job under a launcher, torchrun or Ray Train, which has started the worker processes.

Rank 0 is also the driver. A sync request asks all ranks to pause between optimizer steps and agree
on whether to stop, save or validate.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pickle
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrainer.control.coordinator import StopRequest, SyncDecision, SyncRequest
from raytrainer.distributed import default_group, nccl_environment
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.distributed.rendezvous import Rendezvous, choose_interface, forget_nccl_errors
from raytrainer.errors import TrainingError
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.job import Job, JobFinished
from raytrainer.runtime.local import LocalBackend, LocalControlClient
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking import events as ev
from raytrainer.tracking.recorder import EventBatch, Recorder
from raytrainer.utils.device import accelerator_for, choose_device
from raytrainer.utils.machine import imported_module

_calls = itertools.count()


def is_launched() -> bool:
    """Return whether a launcher such as torchrun has started this process."""
    if dist.is_available() and dist.is_initialized():
        return True
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _ray_train() -> Any:
    """Return the `ray.train` module if this process is a Ray Train worker, else None."""
    train = imported_module("ray.train")
    try:
        return train if train and train.get_context().get_world_size() else None
    except RuntimeError:
        return None


def _local_rank() -> int | None:
    """Return the launcher's local rank. Under Ray Train, which selects the GPU, return None."""
    names = () if _ray_train() else ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


class _StoreChannel:
    """Passes messages between ranks through the launcher's `dist.Store`, without collectives.

    Metric and log events go to rank 0. A request to pause and agree on stopping or saving goes to
    all ranks.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store, self._received_count = store, 0
        self.sync_requested = False

    def send(self, events: Sequence[ev.Event]) -> None:
        """Put metric and log events into the `dist.Store`, for rank 0 to record."""
        key = f"mail/{self._store.add('mail', 1)}"
        self._store.set(key, pickle.dumps(events))  # type: ignore[arg-type]

    def receive(self) -> list[ev.Event]:
        """Remove and return, in order, the events that other ranks have put in the `dist.Store`."""
        events = []
        while self._store.check([key := f"mail/{self._received_count + 1}"]):
            events += pickle.loads(self._store.get(key))
            self._store.delete_key(key)
            self._received_count += 1
        return events

    def request_sync(self) -> None:
        """Ask all ranks, through the `dist.Store`, to pause and agree on stopping or saving."""
        self._store.set("alarm", "")

    def poll_sync_request(self) -> None:
        """Set `sync_requested` if any rank has asked for a joint decision to stop or save."""
        self.sync_requested = self._store.check(["alarm"])


class _TorchrunControlClient(LocalControlClient):
    """Tells a rank under torchrun or Ray Train when to stop or save, and sends its metrics.

    Metric and log events go to rank 0. These launchers cannot replace a single worker, so the whole
    run stops if one worker is asked to leave.
    """

    def __init__(
        self,
        session: DriverSession,
        recorder: Recorder,
        channel: _StoreChannel,
        files: Files | None,
        rank: int,
    ):
        super().__init__(session, recorder)
        self._channel, self._files, self._rank = channel, files, rank

    @property
    def wants_sync(self) -> bool:
        return self._channel.sync_requested or super().wants_sync

    @property
    def is_leaving(self) -> bool:  # type: ignore[override]
        return self._session.stop_request() is not None

    def request_sync(self) -> None:
        self._channel.request_sync()

    def request_decision(self, requests: Sequence[SyncRequest]) -> SyncDecision:
        # A leaving worker cannot be replaced, so the run stops.
        stop = StopRequest("interrupted", "another worker was asked to stop")
        return super().request_decision(
            [replace(r, stop=r.stop or stop) if r.leaving else r for r in requests]
        )

    def send(self, batch: EventBatch) -> str | None:
        if self._rank == 0:
            return super().send(batch)
        if batch.token is not None:
            self._channel.send(batch.redacted().events)
        return "mail"

    def report(self, paused: ev.TrialPaused) -> None:
        if train := _ray_train():
            checkpoint = None
            if self._rank == 0 and self._files and paused.folder:
                folder = self._files / layout.CHECKPOINTS / paused.folder
                checkpoint = train.Checkpoint(folder.root, folder.fs)
            train.report(paused.row, checkpoint, delete_local_checkpoint_after_upload=False)


class TorchrunBackend(LocalBackend):
    """Runs a job as one rank of the workers that torchrun or Ray Train has started."""

    def __init__(
        self,
        device: str | torch.device,
        threads: int | None,
        deterministic: bool,
        stall_seconds: float,
    ) -> None:
        super().__init__(choose_device(device, _local_rank()), threads, deterministic)
        accelerator = accelerator_for(self._device)
        accelerator.set_current()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"raytrainer/{attempt}/{next(_calls)}"
        if dist.is_initialized():
            world: Any = dist.group.WORLD
            shared, self.rank, size = world.get_group_store(), world.rank(), world.size()
        else:
            shared, self.rank, size = next(dist.rendezvous("env://"))
        if accelerator.backend == "nccl":
            forget_nccl_errors(shared)
        store = dist.PrefixStore(prefix, shared)
        choose_interface(store, self.rank, size)
        if not dist.is_initialized():
            default_store = dist.PrefixStore("default", store)
            with nccl_environment.applied(outlives_peers=False):
                dist.init_process_group(
                    accelerator.backend, store=default_store, rank=self.rank, world_size=size
                )
            # The default group stays for later trainer calls, as a script's own would.
            atexit.register(_destroy_default_group)
        self._channel = _StoreChannel(store)
        self._files: Files | None = None
        rendezvous = Rendezvous(
            rank=self.rank,
            size=size,
            store=lambda: store,
            address=None,
            only_gloo=not default_group.uses_nccl(),
            outlives_peers=False,
            timeout=timedelta(seconds=stall_seconds),
        )
        self._group = self._setup.make_process_group(rendezvous, self._device, self._timer)
        self._group.connect()

    def check_peers(self, peers: PeerLayout) -> None:
        """Raise `ConfigError` on all ranks unless they form whole sets of `peers`.

        This is a collective, since the machines may differ in their number of processes.
        """
        if peers.size > 1:
            own = os.environ.get("LOCAL_WORLD_SIZE", "")
            for count in self._group.all_gather_object(int(own) if own.isdigit() else None):
                peers.check_launcher(self._group.size, count)

    def broadcast_name(self, given: str | None) -> str:
        """Broadcast the run's name from rank 0, and return it. This is a collective.

        The name is `given`, or a generated one if the user gave none. Under Ray Train the default
        is instead the experiment's name, which stays the same after a restart of the workers.
        """
        train = _ray_train()
        name = given or (
            train.get_context().get_experiment_name() if train else layout.generate_name()
        )
        return self._group.broadcast_object(name)

    def is_restarted(self) -> bool:
        """Return whether torchrun or Ray Train has restarted the script after a failure."""
        was_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        return was_restarted or self.restart_point() is not None

    def restart_point(self) -> Any:
        """Return Ray Train's latest checkpoint, or None if it has none or Ray Train is not in use.

        A restart resumes from this checkpoint if rank 0 is now on another machine, without the
        run's local files.
        """
        return train.get_checkpoint() if (train := _ray_train()) else None

    def barrier(self) -> None:
        """Wait for all ranks, so that the run's files are complete before any script reads them."""
        with contextlib.suppress(GroupBrokenError):
            self._group.all_gather_object(None)

    def close_group(self) -> None:
        """Close the process group that this back end created. torch's default group stays."""
        self._group.close()

    def run(self, job: Job, session: DriverSession) -> JobFinished:
        self._files = job.files
        try:
            finished = super().run(job, session)
            if job.kind != "predict":
                return finished
            parts = self._group.all_gather_object(finished.predictions)
            return replace(
                finished, predictions=[part for rank_parts in parts for part in rank_parts]
            )
        except GroupBrokenError as error:
            raise TrainingError(f"Another worker is gone: {error}") from None

    def _make_control_client(
        self, session: DriverSession, recorder: Recorder
    ) -> LocalControlClient:
        return _TorchrunControlClient(session, recorder, self._channel, self._files, self.rank)

    def _pauses_after_rows(self, session: DriverSession) -> bool:
        return _ray_train() is not None

    def _tick(self, session: DriverSession, recorder: Recorder) -> None:
        with contextlib.suppress(dist.DistError):  # The store's host may have finished first.
            self._channel.poll_sync_request()
            if self.rank == 0:
                recorder.add(self._channel.receive())
        super()._tick(session, recorder)


def _destroy_default_group() -> None:
    """Destroy torch's default process group, if it still exists."""
    if dist.is_initialized():
        dist.destroy_process_group()
