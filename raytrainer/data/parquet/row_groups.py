"""Caches decoded Parquet row groups within a memory limit, and spills the excess to disk.

A file states only a group's encoded size, which may be a thousandth of its decoded size.
"""

from __future__ import annotations

import bisect
import os
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.data.parquet.decoding import is_text_type
from raytrainer.storage.files import Files

if TYPE_CHECKING:
    from raytrainer.data.parquet.discovery import RowGroup

MAX_CACHED_BYTES = 1 << 30  # Enough for two sets of shuffled groups, if their stated sizes hold.
_READ_BYTES = 16 << 20
_SPILL_CHUNK_BYTES = 64 << 10  # Fetching one spilled row reads about this much.
_MEASURED_ROWS = 16


class RowGroupCache:
    """Reads row groups on demand, and keeps the most recently used ones decoded.

    A pickled copy starts empty, so each `DataLoader` process reads for itself.
    """

    def __init__(
        self, files: Files, groups: Sequence[RowGroup], schema: pa.Schema, groups_per_shuffle: int
    ):
        self._files, self._groups, self._schema = files, groups, schema
        self._groups_per_shuffle = groups_per_shuffle
        self._cached: OrderedDict[int, _DecodedGroup] = OrderedDict()
        self._fs, self._pid = files.fs, os.getpid()
        self._row_bytes: dict[str, float] = {}  # The measured bytes of a row, by file.

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroupCache, (self._files, self._groups, self._schema, self._groups_per_shuffle)

    def is_cached(self, number: int) -> bool:
        """Return whether the row group with this index is in the cache."""
        return number in self._cached

    def take(self, number: int, rows: np.ndarray) -> list[pa.RecordBatch]:
        """Return the given ascending rows of a row group, reading the group if it is not cached."""
        if number not in self._cached:
            group = self._groups[number]
            try:
                self._cached[number] = self._files.with_retries(lambda: self._decode(group))
            except (pa.ArrowException, OSError) as error:
                raise OSError(f"Cannot read {group.path} as Parquet: {error}") from error
        self._cached.move_to_end(number)
        return self._cached[number].take(rows)

    def _decode(self, group: RowGroup) -> _DecodedGroup:
        """Read a whole row group, evicting older groups or spilling to disk to make room."""
        # A batch may straddle two sets of groups that are shuffled together.
        while len(self._cached) >= 2 * self._groups_per_shuffle:
            self._cached.popitem(last=False)
        decoded = _DecodedGroup(self._schema)
        for batch in self._read(group):
            needed_bytes = decoded.size + batch.rows.nbytes
            # Evict only groups of the previous set, since the current set is still in use.
            while len(self._cached) >= self._groups_per_shuffle and self._free_bytes < needed_bytes:
                self._cached.popitem(last=False)
            decoded.add(batch, spill=self._free_bytes < needed_bytes)
        return decoded

    @property
    def _free_bytes(self) -> int:
        """The number of bytes that the cache may still keep in memory."""
        return MAX_CACHED_BYTES - sum(group.size for group in self._cached.values())

    def _read(self, group: RowGroup) -> Iterator[_EncodedBatch]:
        """Yield a Parquet row group's rows as Arrow record batches of about `_READ_BYTES` each."""
        if self._pid != os.getpid():  # A forked process would share its parent's sockets.
            self._parent_fs = self._fs  # Closing them here would close them in the parent.
            self._fs, self._pid = Files.at(self._files.uri).fs, os.getpid()
        with self._fs.open_input_file(group.path) as stream:
            metadata = pq.read_metadata(stream)
            chunks = map(metadata.row_group(group.number).column, range(metadata.num_columns))
            file = pq.ParquetFile(
                stream,
                metadata=metadata,
                read_dictionary=[c.path_in_schema for c in chunks if self._stays_encoded(c)],
                buffer_size=_READ_BYTES // 4,
                pre_buffer=False,
            )
            names = [name for name in self._schema.names if name in file.schema_arrow.names]

            def batches(rows: int) -> Iterator[_EncodedBatch]:
                for batch in file.iter_batches(rows, [group.number], names, use_threads=False):
                    yield self._cast_to_schema(batch, group)

            if group.path not in self._row_bytes:
                first_rows = next(batches(_MEASURED_ROWS)).rows
                self._row_bytes[group.path] = first_rows.nbytes / first_rows.num_rows
            row_bytes = max(self._row_bytes[group.path], group.num_bytes / group.num_rows, 256)
            yield from batches(max(int(_READ_BYTES // row_bytes), 1))

    def _stays_encoded(self, chunk: pq.ColumnChunkMetaData) -> bool:
        """Return whether a Parquet column chunk should stay dictionary-encoded, to save memory.

        That is so for a small chunk of strings or bytes that the file stores with a dictionary.
        """
        name, is_small = chunk.path_in_schema, chunk.total_uncompressed_size < _READ_BYTES
        has_text = name in self._schema.names and is_text_type(self._schema.field(name).type)
        return bool(has_text and is_small and chunk.has_dictionary_page)

    def _cast_to_schema(self, batch: pa.RecordBatch, group: RowGroup) -> _EncodedBatch:
        """Cast a batch to the dataset's schema, and add the group's partition columns."""
        columns, dictionaries = {}, {}
        for field in self._schema:
            if (name := field.name) not in batch.schema.names:
                key = pa.scalar(group.partition_keys.get(name)).cast(field.type)
                columns[name] = pa.repeat(key, batch.num_rows)
            elif pa.types.is_dictionary((column := batch[name]).type):
                columns[name] = column.indices
                dictionaries[name] = column.dictionary.cast(field.type)
            else:
                columns[name] = column.cast(field.type)
        return _EncodedBatch(pa.record_batch(columns) if columns else batch, dictionaries)


class _EncodedBatch(NamedTuple):
    """Holds an Arrow record batch in which some columns are indices into dictionaries of values."""

    rows: pa.RecordBatch
    dictionaries: dict[str, pa.Array]  # The values of the columns that `rows` has as indices.


class _GroupChunk(NamedTuple):
    """Holds consecutive rows of a Parquet row group, or their location if spilled to disk."""

    rows: pa.RecordBatch | tuple[int, int, pa.Schema]  # If spilled: length, offset and schema.
    dictionaries: dict[str, pa.Array]


class _DecodedGroup:
    """Stores one row group as chunks, each in memory or in a temporary file."""

    def __init__(self, schema: pa.Schema) -> None:
        self.size = 0  # The bytes in memory, without the spilled rows.
        self._schema = schema
        self._chunks: list[_GroupChunk] = []
        self._starts = [0]
        self._spill_file: Any = None

    def add(self, encoded: _EncodedBatch, spill: bool) -> None:
        """Append a record batch to the row group: in memory or, with `spill`, in a temporary file.

        Spilled rows are written in small chunks, so that fetching one row reads little.
        """
        batch, dictionaries = encoded
        self.size += sum(values.nbytes for values in dictionaries.values())
        if not spill:
            self._chunks.append(_GroupChunk(*encoded))
            self._starts.append(self._starts[-1] + batch.num_rows)
            self.size += batch.nbytes
            return
        if self._spill_file is None:
            self._spill_file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._spill_file.close)
        rows_per_chunk = max(_SPILL_CHUNK_BYTES * batch.num_rows // max(batch.nbytes, 1), 1)
        schema = batch.schema
        for start in range(0, batch.num_rows, rows_per_chunk):
            rows, offset = batch.slice(start, rows_per_chunk), self._spill_file.tell()
            length = self._spill_file.write(rows.serialize())
            self._chunks.append(_GroupChunk((length, offset, schema), dictionaries))
            self._starts.append(self._starts[-1] + rows.num_rows)
        self._spill_file.flush()

    def take(self, rows: np.ndarray) -> list[pa.RecordBatch]:
        """Return the row group's rows at the ascending indices `rows`, as Arrow record batches.

        The group is stored in chunks. Each chunk that holds any of these rows gives one batch.
        """
        batches, done = [], 0
        while done < len(rows):
            number = bisect.bisect_right(self._starts, rows[done]) - 1
            end = int(np.searchsorted(rows, self._starts[number + 1]))
            batches.append(
                self._take_from_chunk(self._chunks[number], rows[done:end] - self._starts[number])
            )
            done = end
        return batches

    def _take_from_chunk(self, chunk: _GroupChunk, rows: np.ndarray) -> pa.RecordBatch:
        """Return rows of one chunk, with its dictionary-encoded columns expanded."""
        batch, dictionaries = chunk
        if isinstance(batch, tuple):
            data = pa.py_buffer(os.pread(self._spill_file.fileno(), *batch[:2]))
            batch = pa.ipc.read_record_batch(data, batch[2])
        taken = batch.take(rows)
        if not (names := self._schema.names):
            return taken
        columns = [dictionaries[n].take(taken[n]) if n in dictionaries else taken[n] for n in names]
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)
