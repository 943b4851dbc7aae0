"""The row groups that are being mixed, decoded. What exceeds the memory bound waits on disk.

A file states only a group's encoded size, which may be a thousandth of the real one.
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

from raytrainer.data.parquet.decoding import is_text
from raytrainer.storage.files import Files

if TYPE_CHECKING:
    from raytrainer.data.parquet.discovery import RowGroup

HELD_BYTES = 1 << 30  # Two mixes, if the files' stated sizes are true.
_READ_BYTES = 16 << 20
_SPILLED_BYTES = 64 << 10  # Getting a row from the disk reads about this much.
_PROBED_ROWS = 16


class RowGroupCache:
    """Each process that has a copy reads for itself."""

    def __init__(self, files: Files, groups: Sequence[RowGroup], schema: pa.Schema, mixed: int):
        self._files, self._groups, self._schema, self._mixed = files, groups, schema, mixed
        self._held: OrderedDict[int, _Decoded] = OrderedDict()
        self._fs, self._process = files.fs, os.getpid()
        self._row_bytes: dict[str, float] = {}  # By file.

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroupCache, (self._files, self._groups, self._schema, self._mixed)

    def holds(self, number: int) -> bool:
        return number in self._held

    def take(self, number: int, rows: np.ndarray) -> list[pa.RecordBatch]:
        """`rows` are in ascending order."""
        if number not in self._held:
            group = self._groups[number]
            try:
                self._held[number] = self._files.attempt(lambda: self._decode(group))
            except (pa.ArrowException, OSError) as error:
                raise OSError(f"Cannot read {group.path} as Parquet: {error}") from error
        self._held.move_to_end(number)
        return self._held[number].take(rows)

    def _decode(self, group: RowGroup) -> _Decoded:
        while len(self._held) >= 2 * self._mixed:  # A batch may straddle two mixes.
            self._held.popitem(last=False)
        decoded = _Decoded(self._schema)
        for batch in self._read(group):
            wanted = decoded.size + batch.rows.nbytes
            while len(self._held) >= self._mixed and self._room < wanted:  # Of the mix before.
                self._held.popitem(last=False)
            decoded.add(batch, spill=self._room < wanted)
        return decoded

    @property
    def _room(self) -> int:
        return HELD_BYTES - sum(each.size for each in self._held.values())

    def _read(self, group: RowGroup) -> Iterator[_Coded]:
        if self._process != os.getpid():  # A forked process would share its parent's sockets.
            self._inherited = self._fs  # Closing them from here would close them there.
            self._fs, self._process = Files.at(self._files.uri).fs, os.getpid()
        with self._fs.open_input_file(group.path) as stream:
            about = pq.read_metadata(stream)
            chunks = map(about.row_group(group.number).column, range(about.num_columns))
            file = pq.ParquetFile(
                stream,
                metadata=about,
                read_dictionary=[c.path_in_schema for c in chunks if self._stays_encoded(c)],
                buffer_size=_READ_BYTES // 4,
                pre_buffer=False,
            )
            names = [name for name in self._schema.names if name in file.schema_arrow.names]

            def batches(rows: int) -> Iterator[_Coded]:
                for batch in file.iter_batches(rows, [group.number], names, use_threads=False):
                    yield self._conformed(batch, group)

            if group.path not in self._row_bytes:
                probe = next(batches(_PROBED_ROWS)).rows
                self._row_bytes[group.path] = probe.nbytes / probe.num_rows
            row_bytes = max(self._row_bytes[group.path], group.size / group.rows, 256)
            yield from batches(max(int(_READ_BYTES // row_bytes), 1))

    def _stays_encoded(self, chunk: pq.ColumnChunkMetaData) -> bool:
        name, small = chunk.path_in_schema, chunk.total_uncompressed_size < _READ_BYTES
        texts = name in self._schema.names and is_text(self._schema.field(name).type)
        return bool(texts and small and chunk.has_dictionary_page)

    def _conformed(self, batch: pa.RecordBatch, group: RowGroup) -> _Coded:
        columns, dictionaries = {}, {}
        for field in self._schema:
            if (name := field.name) not in batch.schema.names:
                key = pa.scalar(group.keys.get(name)).cast(field.type)
                columns[name] = pa.repeat(key, batch.num_rows)
            elif pa.types.is_dictionary((column := batch[name]).type):
                columns[name] = column.indices
                dictionaries[name] = column.dictionary.cast(field.type)
            else:
                columns[name] = column.cast(field.type)
        return _Coded(pa.record_batch(columns) if columns else batch, dictionaries)


class _Coded(NamedTuple):
    rows: pa.RecordBatch
    dictionaries: dict[str, pa.Array]  # For the columns that hold indices.


class _Part(NamedTuple):
    rows: pa.RecordBatch | tuple[int, int, pa.Schema]  # Or their length and offset on the disk.
    dictionaries: dict[str, pa.Array]


class _Decoded:
    """One group, in parts."""

    def __init__(self, schema: pa.Schema) -> None:
        self.size = 0  # In memory.
        self._schema = schema
        self._parts: list[_Part] = []
        self._starts = [0]
        self._disk: Any = None

    def add(self, coded: _Coded, spill: bool) -> None:
        batch, dictionaries = coded
        self.size += sum(each.nbytes for each in dictionaries.values())
        if not spill:
            self._parts.append(_Part(*coded))
            self._starts.append(self._starts[-1] + batch.num_rows)
            self.size += batch.nbytes
            return
        if self._disk is None:
            self._disk = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._disk.close)
        step, schema = max(_SPILLED_BYTES * batch.num_rows // max(batch.nbytes, 1), 1), batch.schema
        for start in range(0, batch.num_rows, step):
            rows, offset = batch.slice(start, step), self._disk.tell()
            length = self._disk.write(rows.serialize())
            self._parts.append(_Part((length, offset, schema), dictionaries))
            self._starts.append(self._starts[-1] + rows.num_rows)
        self._disk.flush()

    def take(self, rows: np.ndarray) -> list[pa.RecordBatch]:
        taken, done = [], 0
        while done < len(rows):
            number = bisect.bisect_right(self._starts, rows[done]) - 1
            end = int(np.searchsorted(rows, self._starts[number + 1]))
            taken.append(self._take(self._parts[number], rows[done:end] - self._starts[number]))
            done = end
        return taken

    def _take(self, part: _Part, rows: np.ndarray) -> pa.RecordBatch:
        batch, dictionaries = part
        if isinstance(batch, tuple):
            data = pa.py_buffer(os.pread(self._disk.fileno(), *batch[:2]))
            batch = pa.ipc.read_record_batch(data, batch[2])
        found = batch.take(rows)
        if not (names := self._schema.names):
            return found
        columns = [dictionaries[n].take(found[n]) if n in dictionaries else found[n] for n in names]
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)
