"""Rows of Parquet files that need not fit in memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

from raytrainer.data.parquet.decoding import rows_of
from raytrainer.data.parquet.row_groups import RowGroupCache
from raytrainer.storage.files import Files
from raytrainer.utils import validation

# These two decide the order of a shuffled epoch, so stored runs depend on them.
_MIXED_GROUPS = 16
_MIXED_BYTES = 512 << 20


class ParquetDataset(Dataset[Any]):
    """Dict rows of a Parquet file, or of all those under a folder, on any `pyarrow.fs` location.

    With `shuffle=True` an epoch takes the row groups in a random order and mixes the rows of
    several at a time, so each group is read once. Lists of numbers, nested or not, and tensors
    arrive as NumPy arrays.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        validation.instance("ParquetDataset.path", path, (str, os.PathLike), "a path or URI")
        validation.instance("columns", columns, (list, tuple, type(None)), "a list of column names")
        validation.function("transform", transform, "row", optional=True)
        from raytrainer.data.parquet.discovery import find  # pyarrow.dataset is slow to import.

        self._files, self._transform = Files.at(path), transform
        found, self._schema = find(self._files, columns)
        self._starts = np.cumsum([0, *(group.rows for group in found)])
        largest = max([1, *(group.size for group in found)])
        self._mixed = min(max(_MIXED_BYTES // largest, 1), _MIXED_GROUPS)
        self._groups = RowGroupCache(self._files, found, self._schema, self._mixed)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        wanted = np.asarray(indices, dtype=np.int64)
        if wanted.size and (wanted.min() < -len(self) or wanted.max() >= len(self)):
            raise IndexError(f"{self._files} has {len(self)} rows")
        wanted = np.where(wanted < 0, wanted + len(self), wanted)
        groups = np.searchsorted(self._starts, wanted, side="right") - 1
        order, taken = [], []
        # Those in the cache first, so that reading another evicts none that we still need.
        for group in sorted(set(groups.tolist()), key=lambda group: not self._groups.holds(group)):
            (places,) = np.nonzero(groups == group)
            places = places[np.argsort(wanted[places], kind="stable")]
            order += places.tolist()
            taken += self._groups.take(group, wanted[places] - self._starts[group])
        found = dict(zip(order, rows_of(pa.Table.from_batches(taken, self._schema)), strict=True))
        rows = [found[place] for place in range(len(wanted))]
        return rows if self._transform is None else [self._transform(row) for row in rows]


def shuffled(dataset: ParquetDataset, seed: int) -> Iterator[int]:
    """An epoch's order."""
    generator, starts = np.random.default_rng(seed), dataset._starts
    order = generator.permutation(len(starts) - 1)
    for first in range(0, len(order), dataset._mixed):
        groups = order[first : first + dataset._mixed]
        rows = np.concatenate([np.arange(*starts[g : g + 2]) for g in groups])
        yield from map(int, generator.permutation(rows))
