"""A few samples around a microbatch, which the probe collates together and in two parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from raytrainer.data.loader import Collate, Microbatch, StepBatch, StepLoader
from raytrainer.utils.pytree import map_tensors, paths, tensors_in

# Parts of two and three samples are uneven, and suit steps that squeeze a dimension of size 1.
_PREFERRED_SIZE = 5


class ProbeSamples(NamedTuple):
    """`collate` makes a microbatch of any range of `size` samples, which lie along `dim`."""

    size: int
    collate: Collate
    dim: int = 0
    collate_name: str = ""
    cuts: tuple[int, ...] = ()  # Where its parts meet, unless they are the usual uneven ones.

    @property
    def parts(self) -> list[tuple[int, int]]:
        bounds = sorted({0, *self.cuts, self.size})
        return list(pairwise(bounds)) if self.cuts else uneven_parts(self.size)

    def mirrored(self) -> ProbeSamples:
        """Return the same samples, with the larger part first."""
        return self._replace(cuts=(self.size - self.parts[0][1],))

    def lost_in_splitting(self) -> str | None:
        """Name a tensor of which the collated parts together hold less than the whole."""
        whole = _sizes(self.collate(0, self.size).batch)
        parts = sum((_sizes(self.collate(*part).batch) for part in self.parts), Counter[str]())
        lost = (path for path, size in whole.items() if parts[path] < size)
        if (path := next(lost, None)) is None:
            return None
        before = f"{whole[path]:,} numbers of batch{path}"
        return f"{self.collate_name} makes {before}, but {parts[path]:,} once it is split."


def _sizes(batch: Any, depth: int = 3) -> Counter[str]:
    """Count the numbers in each tensor by its path, also inside objects such as graphs."""
    sizes = Counter[str]()
    for path, leaf in paths(batch):
        if isinstance(leaf, torch.Tensor):
            sizes[path] += leaf.numel()
        elif depth:
            for name, value in getattr(leaf, "__dict__", {}).items():
                step = "" if name.startswith("_") else f".{name}"
                sizes.update({path + step + k: n for k, n in _sizes(value, depth - 1).items()})
    return sizes


def uneven_parts(size: int) -> list[tuple[int, int]]:
    """Return the bounds of two parts, the first of which is the smaller where that is possible."""
    middle = max((size - 1) // 2, 1)
    return [(0, middle), (middle, size)]


def subsets(
    feed: StepLoader, window: StepBatch, piece: Microbatch, size: int, is_limit: bool
) -> Iterator[ProbeSamples]:
    """Yield subsets to try in turn, until the step runs on one.

    Args:
        size: The samples in a microbatch.
        is_limit: The user has chosen that size, so more samples may not fit in memory.
    """
    if window.per_rank:
        yield from _slices(piece)
        return
    length = window.lengths[piece.of]
    wanted = (max(size, 3 if is_limit else _PREFERRED_SIZE), _PREFERRED_SIZE, size // 2, 2)
    for count in dict.fromkeys(min(each, length) for each in wanted if each > 1):
        start = min(piece.start, length - count)
        yield ProbeSamples(
            count, feed.load(window, piece.of, start, start + count), 0, feed.collate_name
        )


def _slices(piece: Microbatch) -> Iterator[ProbeSamples]:
    """Slice a batch that arrived collated. Its samples may lie along its second dimension."""
    tensors = tensors_in(piece.batch)
    if len(tensors_in(piece.batch, 0)) < len(tensors) or not all(map(torch.is_tensor, tensors)):
        return
    for dim in (0, 1):
        lengths = {tensor.shape[dim : dim + 1] for tensor in tensors}
        if len(lengths) != 1 or not (length := sum(lengths.pop())):
            return
        # Repeating a lone sample still shows which numbers grow with the batch.
        yield ProbeSamples(max(length, 3), _Slicer(piece, dim, length), dim)


@dataclass
class _Slicer:
    piece: Microbatch
    dim: int
    length: int

    def __call__(self, start: int, stop: int) -> Microbatch:
        rows = torch.arange(start, stop) % self.length

        def take(tensor: torch.Tensor) -> Any:
            return tensor.index_select(self.dim, rows.to(tensor.device)) if tensor.ndim else tensor

        samples = self.piece.samples if self.dim else stop - start
        return self.piece._replace(samples=samples, batch=map_tensors(self.piece.batch, take))
