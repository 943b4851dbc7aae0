"""Sets up a worker's process, whether on Ray, under a launcher, or in the caller's own.

This includes torch's process-wide settings, which a worker copies from the driver.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any, Self

import torch
from torch.backends import cuda, mha
from torch.utils.data._utils import signal_handling

from raytrainer.data.loader_workers import reporting_lost_batches
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.torch_process_group import TorchProcessGroup
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.machine import imported_module
from raytrainer.utils.process_lock import TORCH_LOCK
from raytrainer.utils.seeding import preserve_rng_state

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
_COMPILERS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")


def _backend_switch(path: str) -> _Switch:
    """Return a getter and a setter for the attribute `path` of `torch.backends`."""
    owner, _, name = f"backends.{path}".rpartition(".")
    holder = attrgetter(owner)(torch)
    return partial(getattr, holder, name), partial(setattr, holder, name)


def _get_determinism() -> tuple[bool, bool]:
    """Return whether torch requires deterministic algorithms, and whether it only warns."""
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_determinism(value: tuple[bool, bool]) -> None:
    """Set torch's deterministic mode, and the cuBLAS workspace that it needs."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


_BACKENDS = """
    cudnn.allow_tf32 cudnn.enabled cudnn.benchmark cudnn.deterministic mkldnn.enabled
    mkldnn.deterministic
    fp32_precision cudnn.fp32_precision cudnn.conv.fp32_precision cudnn.rnn.fp32_precision
    cuda.matmul.fp32_precision cuda.matmul.allow_fp16_accumulation
    cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction
    mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision
"""
_AUTOCAST: dict[str, _Switch] = {  # Each thread has its own.
    "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    **{
        f"autocast dtype on {kind}": (
            partial(torch.get_autocast_dtype, kind),
            partial(torch.set_autocast_dtype, kind),
        )
        for kind in ("cpu", "cuda")
    },
}
# Where two of them set the same thing, the coarser comes first.
_SWITCHES: dict[str, _Switch] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "determinism": (_get_determinism, _set_determinism),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{path: _backend_switch(path) for path in _BACKENDS.split()},
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    "plain attention": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "attention's sums": (
        cuda.fp16_bf16_reduction_math_sdp_allowed,
        cuda.allow_fp16_bf16_reduction_math_sdp,
    ),
    "attention's fast path": (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    **_AUTOCAST,
}


@dataclass(frozen=True)
class TorchSettings:
    """Holds torch's process-wide settings, which a script sets where no worker would see it."""

    switches: dict[str, Any]
    compilers: dict[str, dict[str, Any]]  # What differs from the defaults, by module.

    @classmethod
    def current(cls) -> Self:
        """Return the settings that are in force in this process."""
        modules = filter(None, map(imported_module, _COMPILERS))
        changed = {
            module.__name__: module._get_dict(ignored_prefixes=["_"], skip_default=True)
            for module in modules
        }
        return cls(
            _read_switches(), {name: entries for name, entries in changed.items() if entries}
        )

    @classmethod
    def of_script(cls) -> TorchSettings:
        """Return the current settings, without what a call in another thread has applied."""
        current, thread = cls.current(), threading.get_ident()
        for caller, before in _outer_settings[:1]:
            if caller != thread:
                local = {name: current.switches[name] for name in _AUTOCAST}
                return replace(before, switches=before.switches | local)
        return current

    def with_threads(self, threads: int) -> Self:
        """Return a copy with another number of intra-op threads."""
        return replace(self, switches=self.switches | {"threads": threads})

    def reproducible(self) -> Self:
        """Return a copy that selects deterministic kernels, and warns where there is none."""
        on, warn_only = self.switches["determinism"]
        changes = {"cudnn.benchmark": False, "cudnn.deterministic": True}
        return replace(
            self, switches=self.switches | changes | {"determinism": (True, warn_only or not on)}
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Set the process up for training during the block, and restore it afterwards."""
        with contextlib.ExitStack() as undo:
            _outer_settings.append((threading.get_ident(), before := self.current()))
            undo.callback(_outer_settings.pop)
            undo.callback(_set_switches, before.switches)
            _set_switches(self.switches)
            for name, changes in self.compilers.items():
                undo.enter_context(importlib.import_module(name).patch(changes))
            yield


# For each call in progress, outermost first: its thread, and the settings that it found.
_outer_settings: list[tuple[int, TorchSettings]] = []


def unrestored_torch_state() -> list[Any]:
    """Return the global torch state that `TorchSettings.applied` does not restore.

    Comparing two results shows whether a call's code has left hooks or modes behind.
    """
    holders = (vars(sys.modules[f"torch.{n}"]) for n in ("nn.modules.module", "optim.optimizer"))
    hooks = [
        list(entries)
        for holder in holders
        for name, entries in holder.items()
        if name.startswith("_global_") and name.endswith("_hooks")
    ]
    flushes_denormals = sys.float_info.min / 2 == 0
    modes = [
        torch.get_default_device(),
        torch.is_anomaly_enabled(),
        torch.is_inference_mode_enabled(),
        *map(torch.is_autocast_enabled, ("cpu", "cuda")),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.__future__.get_swap_module_params_on_conversion(),
        torch.__future__.get_overwrite_module_params_on_conversion(),
        torch.backends.quantized.engine,
    ]
    compilers = {
        (module, name): value
        for module, changes in TorchSettings.current().compilers.items()
        for name, value in changes.items()
        if value != sys.modules[module]._config[name].default  # Compiling sets some defaults.
    }
    return [hooks, modes, flushes_denormals, compilers]


def _read_switches() -> dict[str, Any]:
    """Return the current value of each switch, by name."""
    return {name: _read_switch(get) for name, (get, _) in _SWITCHES.items()}


def _set_switches(switches: dict[str, Any]) -> None:
    """Set each switch whose value is known and differs from the current one."""
    for name, value in switches.items():
        get, put = _SWITCHES[name]
        if value is not None and value != _read_switch(get):
            put(value)


def _read_switch(get: Callable[[], Any]) -> Any:
    """Return a switch's value, or None if torch refuses to report it."""
    try:
        return get()
    except RuntimeError:  # The finer switches below it disagree.
        return None


@dataclass(frozen=True)
class ProcessSetup:
    """Holds the driver's choices that each worker applies to its own process."""

    settings: TorchSettings
    shared_memory: bool

    @classmethod
    def from_driver(cls, threads: int | None, deterministic: bool, device: torch.device) -> Self:
        """Capture the setup that the script and its environment have chosen."""
        settings = TorchSettings.of_script()
        if threads:
            settings = settings.with_threads(threads)
        if deterministic and not accelerator_for(device).is_deterministic:
            settings = settings.reproducible()
        return cls(settings, shared_memory=os.environ.get("RAYTRAINER_SHARED_MEMORY") != "0")

    def make_process_group(
        self, rendezvous: Rendezvous, device: torch.device, timer: ActivityTimer
    ) -> ProcessGroup:
        """Return a process group for the rendezvous, not yet connected."""
        if rendezvous.size == 1:
            return ProcessGroup()
        return TorchProcessGroup(rendezvous, device, timer, self.shared_memory)

    @contextlib.contextmanager
    def applied(
        self, device: torch.device, on_loader_death: Callable[[Exception], None]
    ) -> Iterator[None]:
        """Afterwards the process is as it was."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(TORCH_LOCK.acquire(brief=True))
            undo.enter_context(self.settings.applied())
            undo.enter_context(reporting_lost_batches())
            undo.enter_context(accelerator_for(device).as_current())
            undo.enter_context(preserve_rng_state(device))
            undo.enter_context(torch.enable_grad())
            if not faulthandler.is_enabled():  # So that a crash in native code names its line.
                faulthandler.enable(2, all_threads=False)
                undo.callback(faulthandler.disable)
            if threading.current_thread() is threading.main_thread():
                undo.enter_context(_diverting_loader_deaths(on_loader_death))
            yield


@contextlib.contextmanager
def _diverting_loader_deaths(report: Callable[[Exception], None]) -> Iterator[None]:
    """Pass the death of a DataLoader process to `report` during the block.

    torch would raise it from a signal handler, possibly in the middle of an update.
    """
    signal_handling._set_SIGCHLD_handler()
    torch_handler = signal.getsignal(signal.SIGCHLD)
    if not callable(torch_handler):  # The user's code has removed torch's handler.
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            torch_handler(number, frame)
        except RuntimeError as error:
            report(error)

    signal.signal(signal.SIGCHLD, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torch_handler)
