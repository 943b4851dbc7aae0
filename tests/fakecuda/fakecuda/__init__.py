"""Simulated GPUs for torch. Importing this installs them."""

from fakecuda import api, batch_norm, gloo, kernels, nccl
from fakecuda.nccl import (
    before_abort,
    before_collective,
    cut_link,
    fail_link,
    inside_collective,
    launch_compiled_kernel,
)
from fakecuda.streams import StreamRaceError, break_device, hang_kernel, waits

__all__ = [
    "StreamRaceError",
    "before_abort",
    "before_collective",
    "break_device",
    "cut_link",
    "fail_link",
    "hang_kernel",
    "inside_collective",
    "launch_compiled_kernel",
    "waits",
]

for part in (kernels, batch_norm, api, gloo, nccl):
    part.install()
