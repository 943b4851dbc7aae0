"""All-reduces picklable objects over a binomial tree of the ranks.

The tree depends only on the number of ranks, so the same values are merged in the same order
wherever the ranks run. Its short edges come first. With consecutive ranks on a machine, values are
therefore merged within each machine, and then between the machines. The two halves of the tree swap
their results, so an all-reduce takes `2 * ceil(log2(ranks)) - 1` hops at most, and two ranks need
one.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

T = TypeVar("T")
HEADER_BYTES = 8  # Bytes that give a message's length.
_FRAME_BYTES = 4096  # Most messages fit, and so need one Gloo collective instead of two.
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class Link(Protocol):
    """Carries messages between this rank and one other."""

    def __call__(self, message: bytes | None, receives: bool, /) -> bytes | bytearray:
        """Send `message` unless it is None. With `receives`, also return the other rank's."""


class ObjectTree:
    """Holds one rank's links to its children and its parent, and all-reduces objects over them.

    `connect` returns the link to another rank, and may wait until that rank asks for it too.
    """

    def __init__(self, rank: int, size: int, connect: Callable[[int], Link]) -> None:
        half = _half(size)
        span = rank & -rank or half  # This rank merges the ranks up to `rank + span`.
        children = (rank + (1 << level) for level in range(span.bit_length() - 1))
        self._children = [connect(child) for child in children if child < size]
        self._parent = connect(rank ^ span)  # The roots of the two halves are each other's parent.
        self._is_root, self._is_lower = span == half, rank < half

    def reduce(self, value: T, merge: Callable[[T, T], T]) -> T | None:
        """Return on rank 0 what `all_reduce` would, and None elsewhere. This is a collective."""
        value = self._merge_children(value, merge)
        if self._is_root and self._is_lower:
            return merge(value, pickle.loads(self._parent(None, True)))
        self._parent(pickle.dumps(value), False)
        return None

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge all ranks' values in rank order, and return the result. This is a collective."""
        value = self._merge_children(value, merge)
        if self._is_root:
            other = pickle.loads(self._parent(pickle.dumps(value), True))
            value = merge(value, other) if self._is_lower else merge(other, value)
            message = pickle.dumps(value) if self._children else b""
        else:
            self._parent(pickle.dumps(value), False)
            message = bytes(self._parent(None, True))
        for child in reversed(self._children):  # The largest subtree has the longest way to go.
            child(message, False)
        return value if self._is_root else pickle.loads(message)

    def _merge_children(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Return `value` merged with the values of all ranks below this one in the tree."""
        for child in self._children:
            value = merge(value, pickle.loads(child(None, True)))
        return value


class GlooLink:
    """Carries messages over a Gloo back end of two ranks.

    Gloo's `send` and `recv` would need no back end of their own, but a wait for them cannot be
    polled, and so cannot be aborted. `swap(received, sent)` fills `received` with what the other
    rank passes as `sent`.
    """

    def __init__(self, swap: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
        self._swap = swap

    def __call__(self, message: bytes | None, receives: bool, /) -> bytearray:
        """Send `message` unless it is None. With `receives`, also return the other rank's."""
        sent = bytearray() if message is None else bytearray(frame(message).ljust(_FRAME_BYTES))
        head = self._transfer(sent[:_FRAME_BYTES], _FRAME_BYTES * receives)
        end = HEADER_BYTES + int.from_bytes(head[:HEADER_BYTES], "little")
        if max(len(sent), end) > _FRAME_BYTES:
            head += self._transfer(sent[_FRAME_BYTES:], max(end - _FRAME_BYTES, 0))
        return head[HEADER_BYTES:end]

    def _transfer(self, sent: bytearray, length: int) -> bytearray:
        """Send `sent`, and return the `length` bytes that the other rank sends meanwhile."""
        received = bytearray(length)
        self._swap(_as_tensor(received), _as_tensor(sent))
        return received[:]  # Gloo may still refer to the original, which must not be resized.


def merge_like_tree(values: Sequence[T], merge: Callable[[T, T], T]) -> T:
    """Merge the ranks' `values` in one process, in the order in which an `ObjectTree` would."""
    if len(values) == 1:
        return values[0]
    half = _half(len(values))
    return merge(merge_like_tree(values[:half], merge), merge_like_tree(values[half:], merge))


def frame(message: bytes) -> bytes:
    """Return `message` with its length in front."""
    return len(message).to_bytes(HEADER_BYTES, "little") + message


def _half(size: int) -> int:
    """Return the lowest rank in the upper half of a tree: the largest power of two below `size`."""
    return 1 << (size - 1).bit_length() - 1


def _as_tensor(data: bytearray) -> torch.Tensor:
    """Return a tensor that shares the memory of `data`."""
    return torch.frombuffer(data, dtype=torch.uint8) if data else _NOTHING
