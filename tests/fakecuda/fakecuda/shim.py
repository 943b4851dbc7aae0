"""Loads the functions of shim.cpp."""

import ctypes
import os

import torch

native = ctypes.PyDLL(os.environ["FAKECUDA_SHIM"])
native.allocated.restype = native.most_allocated.restype = ctypes.c_int64
native.resize.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
native.stream_of.argtypes = [ctypes.c_void_p]


def on_host(tensor):
    """Return a CPU view of the same bytes, which is valid as long as `tensor` lives."""
    return torch.ops.fakecuda.seen_from_host.default(tensor) if tensor.is_cuda else tensor
