"""safetensors files, read and written tensor by tensor.

The library reads only local files or whole ones. It writes from a second copy, holds the GIL
meanwhile, and refuses tied weights.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Mapping
from typing import Any

from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor
from raytrainer.serialization.nested_state import DTYPES
from raytrainer.storage.files import Data

_NAMED = {name: dtype for dtype, name in DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_AHEAD_BYTES = 1 << 20


def lay_out(tensors: Mapping[str, LazyTensor]) -> list[ByteRange]:
    """The file's contents."""
    # Wider types first keeps every tensor aligned without gaps, which the format forbids.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        assert not tensor.is_partial
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + _LENGTH.size) % 64)
    body = (extent for _, tensor in ordered for extent in tensor.extents)
    return [ByteRange.of(_LENGTH.pack(len(text)) + text), *body]


def tensors_of(read: Callable[[int, int], Data], size: int) -> dict[str, LazyTensor]:
    """`read(offset, length)` gives some of a file's bytes. A `ValueError` says what is wrong."""
    source = _ReadingAhead(read, size)
    length = _LENGTH.unpack(source.read(0, _LENGTH.size))[0] if size >= _LENGTH.size else size
    if (base := _LENGTH.size + length) > min(size, _MOST_HEADER_BYTES):
        raise ValueError("it has no safetensors header")
    found = {}
    try:
        header = json.loads(bytes(source.read(_LENGTH.size, length)))
        for name in (name for name in header if name != "__metadata__"):
            (start, end), shape = header[name]["data_offsets"], tuple(header[name]["shape"])
            extent = ByteRange(source, base + start, end - start)
            found[name] = tensor = LazyTensor(_NAMED[header[name]["dtype"]], shape, (extent,))
            if not 0 <= start <= end <= size - base or tensor.nbytes != extent.length:
                raise ValueError(f"it does not hold all of {name}")
    except (LookupError, TypeError) as error:
        raise ValueError(f"its header cannot be read: {error!r}") from None
    return found


class _ReadingAhead:
    """Small tensors lie together, and a request to a store costs more than a megabyte."""

    def __init__(self, read: Callable[[int, int], Data], size: int) -> None:
        self._read, self._size = read, size
        self._start, self._block = 0, memoryview(b"")

    def read(self, offset: int, length: int) -> Data:
        if length >= _AHEAD_BYTES:
            return self._read(offset, length)
        if not self._start <= offset <= self._start + len(self._block) - length:
            block = self._read(offset, min(_AHEAD_BYTES, self._size - offset))
            self._start, self._block = offset, memoryview(block)
        return self._block[offset - self._start :][:length]
