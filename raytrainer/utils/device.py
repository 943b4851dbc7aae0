"""The host, CUDA, and any other device of torch's.

How a batch gets to its device.
"""

from __future__ import annotations

import contextlib
import gc
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch

from raytrainer.utils import validation

T = TypeVar("T")
Move = Callable[[Any], Any]  # Takes a tensor, or any other part of a batch.
# CUDA errors that say something of the code, and nothing of the device.
_MISTAKES = ("device-side assert", "out of memory", "invalid", "capture", "too many resources")


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def move(self, value: Any) -> Any:
        return value.to(self._device) if hasattr(value, "to") else value

    def send(self, carry: Callable[[Move], T]) -> Callable[[], T]:
        """Have `carry` move a batch's parts. Call the result, once, when the batch is needed."""
        return partial(carry, self.move)


class CudaCopyStream(CopyStream):
    """A thread pins the tensors and a stream copies them, while the training goes on."""

    def __init__(self, device: torch.device, copying: Any) -> None:
        super().__init__(device)
        self._copying, self._computing = copying, torch.cuda.current_stream(device)
        self._thread = ThreadPoolExecutor(1, "raytrainer-upload")

    def send(self, carry: Callable[[Move], T]) -> Callable[[], T]:
        sent = self._thread.submit(self._carry, carry)

        def receive() -> T:
            batch, copied = sent.result()
            self._computing.wait_event(copied)
            return batch

        return receive

    def _carry(self, carry: Callable[[Move], T]) -> tuple[T, Any]:
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._copying)
        return carry(self._upload), self._copying.record_event()

    def _upload(self, value: Any) -> Any:
        if not hasattr(value, "to"):
            return value
        if not _is_plain(value):
            # Nobody knows what tensors its `to` makes, so they must belong to the step's stream.
            with torch.cuda.stream(self._computing):
                return self.move(value)
        dense = value.clone() if 0 in value.stride() else value  # Pinning keeps the strides.
        there = dense.pin_memory().to(self._device, non_blocking=True)
        there.record_stream(self._computing)
        return there


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.requires_grad)


class Accelerator:
    """A device of which nothing is known, such as `"mps"`."""

    on_host = False
    backend = "gloo"  # The best of torch's for sums between such devices.
    repeats = True  # Its usual kernels give the same bits each time.

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def uuid(self) -> str | None:
        return None

    @property
    def identity(self) -> object:
        """Equal on two workers if the `backend` would refuse them as sharing a device."""
        return None

    def select(self) -> None:
        """Make it this thread's default among its kind."""

    def selected(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        """Its own generator. The host's is seeded already."""
        torch.manual_seed(seed)

    def keeping_generators(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[])

    def lane(self) -> CopyStream | None:
        """A new way for batches to get there, unless they are there already."""
        return CopyStream(self.device)

    def wait(self) -> None:
        """Until all that it was given is done."""

    def lasting_fault(self) -> RuntimeError | None:
        """One after which it does no more work for this process. Asking waits for nothing."""
        return None

    def is_broken(self, error: BaseException) -> bool:
        """Whether the device is to blame for `error`, so that another might do better."""
        return False

    def free_cache(self) -> None:
        """Give back the memory that no tensor uses."""


class CpuAccelerator(Accelerator):
    on_host = True

    def seed(self, seed: int) -> None:
        pass

    def lane(self) -> None:
        return None


class CudaAccelerator(Accelerator):
    """AMD's GPUs go by this name too."""

    backend = "nccl"
    repeats = False

    @property
    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.device).uuid)

    @property
    def identity(self) -> object:
        return os.environ.get("NCCL_HOSTID") or socket.gethostname(), self.uuid

    def select(self) -> None:
        torch.cuda.set_device(self.device)

    def selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def seed(self, seed: int) -> None:
        torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)

    def keeping_generators(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng(devices=[self.device])

    def lane(self) -> CopyStream:
        return CudaCopyStream(self.device, self._copying)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def lasting_fault(self) -> RuntimeError | None:
        try:
            torch.cuda.current_stream(self.device).query()
        except RuntimeError as fault:
            return fault
        return None

    def is_broken(self, error: BaseException) -> bool:
        error = self.lasting_fault() or error  # cuBLAS, cuDNN and NCCL have words of their own.
        what = str(error).partition("\n")[0]
        return isinstance(error, torch.AcceleratorError) and not any(m in what for m in _MISTAKES)

    def free_cache(self) -> None:
        gc.collect()  # An optimizer and its scheduler refer to each other.
        with contextlib.suppress(torch.AcceleratorError):
            torch.cuda.empty_cache()

    @cached_property
    def _copying(self) -> Any:
        """One for all lanes, since torch keeps freed memory apart for each stream."""
        return torch.cuda.Stream(self.device)


@cache
def accelerator_for(device: torch.device) -> Accelerator:
    return {"cpu": CpuAccelerator, "cuda": CudaAccelerator}.get(device.type, Accelerator)(device)


def choose_device(wanted: str | torch.device, index: int | None = None) -> torch.device:
    """`index` is a launcher's hint. A GPU that the script has selected goes before it."""
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(wanted)
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        validation.refuse("device", str(wanted), "this machine has no GPU that torch can use")
    if device.index is not None:
        return device
    selected = torch.cuda.current_device()
    return torch.device("cuda", selected or (index or 0) % torch.cuda.device_count())


def gpu_named(name: str) -> torch.device:
    """Ray names a GPU by its entry in the machine's list of visible ones; torch by its place."""
    visible = os.environ.get("HIP_VISIBLE_DEVICES") if torch.version.hip else None
    if not (visible := visible or os.environ.get("CUDA_VISIBLE_DEVICES")):
        return torch.device("cuda", int(name))
    return torch.device("cuda", [entry.strip() for entry in visible.split(",")].index(name))
