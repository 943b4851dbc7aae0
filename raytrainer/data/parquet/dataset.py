"""Defines `ParquetDataset`, which reads rows from Parquet files that need not fit in memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

from raytrainer.data.parquet.decoding import decode_rows
from raytrainer.data.parquet.row_groups import RowGroupCache
from raytrainer.storage.files import Files
from raytrainer.utils import validation

# These limit the row groups that are shuffled together. They decide the order of a shuffled epoch,
# so stored runs depend on them.
_MAX_SHUFFLED_GROUPS = 16
_MAX_SHUFFLED_BYTES = 512 << 20


class ParquetDataset(Dataset[Any]):
    """Reads the rows of a Parquet file, or of all such files under a folder, as dicts.

    With `shuffle=True` in the `DataLoader`, an epoch takes the row groups in a random order and
    shuffles the rows of several groups at a time, so each group is read once. Lists of numbers,
    nested or not, and tensors arrive as NumPy arrays.

    Args:
        path: A file or a folder, as a local path or any URI that `pyarrow.fs` can open. Folders
            named `key=value` add a column to the files beneath them.
        columns: The names of the columns to read. By default all are read.
        transform: A function that is applied to each row's dict, and returns the sample.

    Raises:
        ConfigError: There is no Parquet file at `path`, a file is unreadable, or a column is
            missing from a file or has incompatible types in two files.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        validation.check_instance("ParquetDataset.path", path, (str, os.PathLike), "a path or URI")
        validation.check_instance(
            "columns", columns, (list, tuple, type(None)), "a list of column names"
        )
        validation.check_callable("transform", transform, "row", optional=True)
        from raytrainer.data.parquet.discovery import find_row_groups

        self._files, self._transform = Files.at(path), transform
        groups, self._schema = find_row_groups(self._files, columns)
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        largest_bytes = max([1, *(group.num_bytes for group in groups)])
        # The number of row groups that are shuffled together. For a subclass with `set_epoch`, the
        # names of numeric attributes are part of a digest in the stored loader state.
        self._mixed = min(max(_MAX_SHUFFLED_BYTES // largest_bytes, 1), _MAX_SHUFFLED_GROUPS)
        self._cache = RowGroupCache(self._files, groups, self._schema, self._mixed)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return the samples at `indices`, reading each row group at most once."""
        row_numbers = np.asarray(indices, dtype=np.int64)
        if row_numbers.size and (row_numbers.min() < -len(self) or row_numbers.max() >= len(self)):
            raise IndexError(f"{self._files} has {len(self)} rows")
        row_numbers = np.where(row_numbers < 0, row_numbers + len(self), row_numbers)
        groups = np.searchsorted(self._starts, row_numbers, side="right") - 1
        order, batches = [], []
        # Cached groups go first, so that reading another group evicts none that is still needed.
        for group in sorted(
            set(groups.tolist()), key=lambda group: not self._cache.is_cached(group)
        ):
            (positions,) = np.nonzero(groups == group)
            positions = positions[np.argsort(row_numbers[positions], kind="stable")]
            order += positions.tolist()
            batches += self._cache.take(group, row_numbers[positions] - self._starts[group])
        row_at = dict(
            zip(order, decode_rows(pa.Table.from_batches(batches, self._schema)), strict=True)
        )
        rows = [row_at[position] for position in range(len(row_numbers))]
        return rows if self._transform is None else [self._transform(row) for row in rows]


def shuffled_row_indices(dataset: ParquetDataset, seed: int) -> Iterator[int]:
    """Yield an epoch's row indices, shuffled within a few randomly chosen row groups at a time."""
    generator, starts = np.random.default_rng(seed), dataset._starts
    order = generator.permutation(len(starts) - 1)
    for first in range(0, len(order), dataset._mixed):
        groups = order[first : first + dataset._mixed]
        rows = np.concatenate([np.arange(*starts[g : g + 2]) for g in groups])
        yield from map(int, generator.permutation(rows))
