"""Rows of Parquet files that need not fit in memory."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
from torch.utils.data import Dataset

from raytrainer import checks
from raytrainer.errors import ConfigError
from raytrainer.storage.files import Files
from raytrainer.text import redact

_MIXED_GROUPS = 16
_MIXED_BYTES = 512 << 20


class ParquetDataset(Dataset[Any]):
    """Dict rows of a Parquet file, or of all those under a folder, on any `pyarrow.fs` location.

    With `shuffle=True` an epoch takes the row groups in a random order and mixes the rows of
    several at a time, so each group is read once. Lists of numbers arrive as NumPy arrays.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        checks.instance("ParquetDataset.path", path, (str, os.PathLike), "a path or URI")
        checks.instance("columns", columns, (list, tuple, type(None)), "a list of column names")
        checks.function("transform", transform, "row", optional=True)
        self._files = Files.at(path)
        self._columns = None if columns is None else list(columns)
        self._transform = transform
        self._groups: list[tuple[str, int]] = []
        rows, largest = [], 1
        for file in self._list():
            for number, group in enumerate(self._describe(file)):
                if group.num_rows:
                    self._groups.append((file, number))
                    rows.append(group.num_rows)
                    largest = max(largest, group.total_byte_size)
        self._starts = np.cumsum([0, *rows])
        self._mixed = min(max(_MIXED_BYTES // largest, 1), _MIXED_GROUPS)
        self._cache: OrderedDict[int, pa.Table] = OrderedDict()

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
        rows: list[Any] = [None] * len(wanted)
        # Those in the cache first, so that reading another evicts none that we still need.
        for group in sorted(set(groups.tolist()), key=lambda group: group not in self._cache):
            (places,) = np.nonzero(groups == group)
            table = self._group(group).take(wanted[places] - self._starts[group])
            columns = {name: _values(table[name]) for name in table.column_names}
            for number, place in enumerate(places):
                rows[place] = {name: values[number] for name, values in columns.items()}
        return rows if self._transform is None else [self._transform(row) for row in rows]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": OrderedDict()}

    def _shuffled(self, seed: int) -> Iterator[int]:
        generator = np.random.default_rng(seed)
        order = generator.permutation(len(self._groups))
        for first in range(0, len(order), self._mixed):
            groups = order[first : first + self._mixed]
            rows = np.concatenate([np.arange(*self._starts[g : g + 2]) for g in groups])
            yield from map(int, generator.permutation(rows))

    def _group(self, group: int) -> pa.Table:
        if group not in self._cache:
            if len(self._cache) >= 2 * self._mixed:  # A batch may straddle two mixes.
                self._cache.popitem(last=False)
            path, number = self._groups[group]
            with self._files.fs.open_input_file(path) as stream:
                table = pq.ParquetFile(stream).read_row_group(number, self._columns, False)
            self._cache[group] = table
        self._cache.move_to_end(group)
        return self._cache[group]

    def _list(self) -> list[str]:
        fs, root = self._files.fs, self._files.root
        if fs.get_file_info(root).is_file:
            return [root]
        selector = pafs.FileSelector(root, recursive=True, allow_not_found=True)
        paths = sorted(
            info.path
            for info in fs.get_file_info(selector)
            if info.is_file
            and info.extension in ("parquet", "parq", "pq")
            and not any(part.startswith((".", "_")) for part in info.path[len(root) :].split("/"))
        )
        if not paths:
            raise ConfigError(f"There is no Parquet file at {self._files}")
        return paths

    def _describe(self, path: str) -> list[pq.RowGroupMetaData]:
        try:
            with self._files.fs.open_input_file(path) as stream:
                file = pq.ParquetFile(stream)
                names, about = file.schema_arrow.names, file.metadata
        except (pa.ArrowException, OSError) as error:
            raise ConfigError(redact(f"Cannot read {path} as Parquet: {error}")) from None
        self._columns = names if self._columns is None else self._columns
        if missing := [name for name in self._columns if name not in names]:
            raise ConfigError(f"{path} has no column {missing[0]!r}. Its columns are {names}")
        return [about.row_group(number) for number in range(about.num_row_groups)]


def _values(column: pa.ChunkedArray) -> Sequence[Any]:
    """Numbers keep their type, so that a float32 column collates to a float32 tensor."""
    kind = column.type
    inner = getattr(kind, "value_type", kind) if pa.types.is_nested(kind) else kind
    if column.null_count or not (pa.types.is_integer(inner) or pa.types.is_floating(inner)):
        return list(column.to_pylist())
    values = column.to_numpy()
    return list(values) if inner is kind else [row.copy() for row in values]
