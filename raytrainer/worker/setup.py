"""The one set-up of a worker's process: on Ray, under a launcher, or in the caller's own."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Self

import torch
from torch.utils.data._utils import signal_handling

from raytrainer.comm.group import ProcessGroup
from raytrainer.comm.rendezvous import Rendezvous
from raytrainer.comm.torch_group import TorchProcessGroup
from raytrainer.control.process_locks import TORCH
from raytrainer.data.lost_batches import reporting_lost_batches
from raytrainer.data.seeding import preserved
from raytrainer.devices.kinds import kind_of
from raytrainer.record.activity import ActivityTimer
from raytrainer.worker.torch_settings import TorchSettings


@dataclass(frozen=True)
class ProcessSetup:
    settings: TorchSettings
    shared_memory: bool

    @classmethod
    def of_driver(cls, threads: int | None, deterministic: bool, device: torch.device) -> Self:
        """What the script and its environment have chosen."""
        settings = TorchSettings.of_script()
        if threads:
            settings = settings.with_threads(threads)
        if deterministic and not kind_of(device).repeats:
            settings = settings.reproducible()
        return cls(settings, shared_memory=os.environ.get("RAYTRAINER_SHARED_MEMORY") != "0")

    def group(
        self, rendezvous: Rendezvous, device: torch.device, activity: ActivityTimer
    ) -> ProcessGroup:
        """It has yet to connect."""
        if rendezvous.size == 1:
            return ProcessGroup()
        return TorchProcessGroup(rendezvous, device, activity, self.shared_memory)

    @contextlib.contextmanager
    def applied(
        self, device: torch.device, on_loader_death: Callable[[Exception], None]
    ) -> Iterator[None]:
        """Afterwards the process is as it was."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(TORCH.held(brief=True))
            undo.enter_context(self.settings.applied())
            undo.enter_context(reporting_lost_batches())
            undo.enter_context(kind_of(device).selected())
            undo.enter_context(preserved(device))
            undo.enter_context(torch.enable_grad())
            if not faulthandler.is_enabled():  # So that a crash in native code names its line.
                faulthandler.enable(2, all_threads=False)
                undo.callback(faulthandler.disable)
            if threading.current_thread() is threading.main_thread():
                undo.enter_context(_diverting_loader_deaths(on_loader_death))
            yield


@contextlib.contextmanager
def _diverting_loader_deaths(report: Callable[[Exception], None]) -> Iterator[None]:
    """torch raises a loader process's death from a signal, so also in the middle of an update."""
    signal_handling._set_SIGCHLD_handler()
    torchs = signal.getsignal(signal.SIGCHLD)
    if not callable(torchs):  # The user's code has taken it out.
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            torchs(number, frame)
        except RuntimeError as error:
            report(error)

    signal.signal(signal.SIGCHLD, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torchs)
