"""Sets up a worker's process, whether on Ray, under torchrun, or in the caller's own.

This includes torch's process-wide settings, which a worker copies from the driver. A "switch" is
one such setting, such as TF32 or the default dtype, with its getter and setter.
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
_INDUCTOR = "torch._inductor.config"
_COMPILERS = ("torch._dynamo.config", "torch._functorch.config", _INDUCTOR)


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
_AUTOCAST: dict[str, _Switch] = {  # Each thread has its own autocast settings.
    "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    **{
        f"autocast dtype on {kind}": (
            partial(torch.get_autocast_dtype, kind),
            partial(torch.set_autocast_dtype, kind),
        )
        for kind in ("cpu", "cuda")
    },
}
# Where two switches set the same thing, the coarser comes first.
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
    """Holds torch's process-wide settings, such as TF32, for workers to copy from the script."""

    switches: dict[str, Any]
    compilers: dict[str, dict[str, Any]]  # What differs from the defaults, by module.

    @classmethod
    def current(cls) -> Self:
        """Return torch's process-wide settings, such as TF32, as they are in this process now."""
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
        """Return torch's process-wide settings, such as TF32, as the user's script chose them.

        If a `fit` on another thread has changed them for its duration, the earlier values are used.
        """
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
        """Return a copy of these settings that makes torch use deterministic kernels.

        An operation without such a kernel only warns, unless the user had set torch to raise.
        """
        is_enabled, warn_only = self.switches["determinism"]
        changes = {"cudnn.benchmark": False, "cudnn.deterministic": True}
        return replace(
            self,
            switches=self.switches | changes | {"determinism": (True, warn_only or not is_enabled)},
        )

    def abortable(self) -> Self:
        """Return a copy under which a blocked kernel launch lets another thread abort NCCL.

        A launch blocks while the GPU's queue is full, as it is behind a dead peer. Inductor's
        static launcher holds the GIL meanwhile, and Triton's own does not.
        """
        inductor = self.compilers.get(_INDUCTOR, {}) | {"use_static_cuda_launcher": False}
        inductor.pop("use_static_triton_launcher", None)  # It is another name for the same entry.
        return replace(self, compilers=self.compilers | {_INDUCTOR: inductor})

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Apply these torch settings during the block, and restore the earlier ones afterwards."""
        with contextlib.ExitStack() as undo:
            _outer_settings.append((threading.get_ident(), before := self.current()))
            undo.callback(_outer_settings.pop)
            undo.callback(_set_switches, before.switches)
            _set_switches(self.switches)
            for name, changes in self.compilers.items():
                undo.enter_context(importlib.import_module(name).patch(changes))
            yield


# Each trainer call in progress has an entry, outermost first: its thread and the earlier settings.
_outer_settings: list[tuple[int, TorchSettings]] = []


def unrestored_torch_state() -> list[Any]:
    """Return the global torch state that is not reset after a job, such as hooks and modes.

    `TorchSettings.applied` does not restore this state. Comparing the values from before and after
    a job shows whether the user's code has changed it.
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
    """Return the current value of each process-wide torch setting in `_SWITCHES`, by name."""
    return {name: _read_switch(get) for name, (get, _) in _SWITCHES.items()}


def _set_switches(switches: dict[str, Any]) -> None:
    """Apply each process-wide torch setting whose value is known and differs from the current."""
    for name, value in switches.items():
        get, put = _SWITCHES[name]
        if value is not None and value != _read_switch(get):
            put(value)


def _read_switch(get: Callable[[], Any]) -> Any:
    """Return the value of a process-wide torch setting, or None if torch refuses to report it."""
    try:
        return get()
    except RuntimeError:  # The per-operator settings that this one covers disagree.
        return None


@dataclass(frozen=True)
class ProcessSetup:
    """Holds the process-wide settings that each worker copies from the driver.

    These are torch's settings, such as TF32, and whether collectives may use shared memory.
    """

    settings: TorchSettings
    shared_memory: bool

    @classmethod
    def from_driver(cls, threads: int | None, deterministic: bool, device: torch.device) -> Self:
        """Capture the driver's torch settings, adjusted for `threads` and `deterministic`."""
        settings = TorchSettings.of_script()
        if threads:
            settings = settings.with_threads(threads)
        if deterministic and not accelerator_for(device).is_deterministic:
            settings = settings.reproducible()
        return cls(settings, shared_memory=os.environ.get("RAYTRAINER_SHARED_MEMORY") != "0")

    def make_process_group(
        self, rendezvous: Rendezvous, device: torch.device, timer: ActivityTimer
    ) -> ProcessGroup:
        """Return a not yet connected process group, with the rank and size in `rendezvous`."""
        if rendezvous.size == 1:
            return ProcessGroup()
        return TorchProcessGroup(rendezvous, device, timer, self.shared_memory)

    @contextlib.contextmanager
    def applied(
        self, device: torch.device, on_loader_death: Callable[[Exception], None]
    ) -> Iterator[None]:
        """Set this process up for training during the block, and restore it afterwards.

        This takes the lock on torch's global state, applies the torch settings, selects `device`,
        enables gradients, and passes the death of a DataLoader process to `on_loader_death`.
        """
        with contextlib.ExitStack() as undo:
            undo.enter_context(TORCH_LOCK.acquire(brief=True))
            undo.enter_context(self.settings.applied())
            undo.enter_context(reporting_lost_batches())
            undo.enter_context(accelerator_for(device).as_current())
            undo.enter_context(preserve_rng_state(device))
            undo.enter_context(torch.enable_grad())
            if not faulthandler.is_enabled():  # It makes a crash in native code name its line.
                faulthandler.enable(2, all_threads=False)
                undo.callback(faulthandler.disable)
            if threading.current_thread() is threading.main_thread():
                undo.enter_context(_diverting_loader_deaths(on_loader_death))
            yield


@contextlib.contextmanager
def _diverting_loader_deaths(report: Callable[[Exception], None]) -> Iterator[None]:
    """Call `report` with the error when a DataLoader subprocess dies during the block.

    torch would raise that error from a signal handler, possibly during an optimizer update.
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
