"""The first training batches, in two cuts that hold the very same samples."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils import data as td

from raytrainer.data.contents import digest
from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Piece
from raytrainer.data.indexed import samples_at
from raytrainer.data.kinds import built, make_feed
from raytrainer.data.nested import copied
from raytrainer.data.ready import is_plain

Batches = list[list[Piece]]


class Samples:
    """Loading is seeded for each piece. So each sample is kept as it was first augmented."""

    def __init__(self, seed: int, count: int) -> None:
        self._seed, self._count = seed, count
        self._kept: dict[str, Any] = {}
        self.collate: str | None = None  # Its name, if it is the user's own.
        self.random = False  # It draws random numbers.
        self.augmented = False  # A sample that was loaded again came out otherwise.

    def read(self, data: Any, micro: int | None) -> Batches:
        """None, if they are never cut. `data` is used up."""
        data = built("train", data, self._seed)
        if is_plain(data) and data.batch_sampler is not None:
            if not isinstance(data.dataset, td.IterableDataset):
                vars(data).update(dataset=_Keeping(data.dataset, self._keep), num_workers=0)
            if (collate := data.collate_fn) is not td.default_collate:
                self.collate = getattr(collate, "__qualname__", type(collate).__name__)
                data.collate_fn = lambda samples: self._collated(collate, samples)
        with contextlib.closing(make_feed("train", data, self._seed, True)) as feed:
            windows = feed.open(0, 0, Cut(micro=micro)) if feed.sliceable else ()
            return [window.pieces for window in islice(windows, self._count)]

    def _keep(self, index: Any, sample: Any) -> Any:
        kept = self._kept.setdefault(ascii(index), copied(sample))
        self.augmented |= digest(kept) != digest(sample)
        return copied(kept)

    def _collated(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        first, second = (copied(collate(copied(samples))) for _ in range(2))
        self.random |= _digests(first) != _digests(second)
        return first


class _Keeping(td.Dataset[Any]):
    def __init__(self, dataset: Any, keep: Callable[[Any, Any], Any]) -> None:
        self._dataset, self._keep = dataset, keep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Any) -> Any:
        samples = samples_at(self._dataset, indices)
        if type(samples) is not list or len(samples) != len(indices):  # It is collated already.
            return samples
        return list(map(self._keep, indices, samples))


def lost_in_cutting(coarse: list[Piece], fine: list[Piece]) -> str | None:
    """Names a tensor of which the finer pieces hold less in all."""
    before, after = Counter[str](), Counter[str]()
    for sizes, pieces in ((before, coarse), (after, fine)):
        for path, tensor in (each for piece in pieces for each in _named("batch", piece.batch)):
            sizes[path] += tensor.numel()
    for path, size in before.items():
        if size != after[path]:
            return f"{path} has {size:,} numbers, and {after[path]:,} once it is cut"
    return None


def _digests(batch: Any) -> list[int]:
    return [digest(tensor) for _, tensor in _named("", batch)]


def _named(path: str, value: Any, depth: int = 5) -> Iterator[tuple[str, torch.Tensor]]:
    parts: list[tuple[str, Any]]
    if isinstance(value, torch.Tensor):
        yield path, value
        return
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        attributes = getattr(value, "__dict__", {}).items()
        parts = [("" if name.startswith("_") else f".{name}", item) for name, item in attributes]
    for step, item in parts if depth else ():
        yield from _named(path + step, item, depth - 1)
