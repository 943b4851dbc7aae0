"""Which files a path holds, and the one schema that all their rows are given."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

from raytrainer.data.parquet.decoding import described, merged, plain
from raytrainer.errors import ConfigError
from raytrainer.storage.files import Files

_SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class RowGroup:
    """A row group."""

    path: str
    number: int
    rows: int
    size: int  # As the file states it: not compressed, but still encoded.
    keys: dict[str, Any]  # The columns that its folders' names give.


class _File(NamedTuple):
    path: str
    schema: pa.Schema
    groups: list[RowGroup]


def find(files: Files, columns: Sequence[str] | None) -> tuple[list[RowGroup], pa.Schema]:
    try:
        found, partitions = _discover(files)
    except FileNotFoundError:
        found = []
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"Cannot read {files} as Parquet: {error}") from None
    if not found:
        raise ConfigError(f"There is no Parquet file at {files}")
    found = [file for file in found if file.groups] or found  # An empty one may lack columns.
    stored = found[0].schema.names
    names = [*stored, *(name for name in partitions.names if name not in stored)]
    fields = [_field(name, found, partitions) for name in (names if columns is None else columns)]
    return [group for file in found for group in file.groups], pa.schema(fields)


def _discover(files: Files) -> tuple[list[_File], pa.Schema]:
    # With a schema, it opens no file.
    listed = files.attempt(lambda: ds.dataset(files.root, pa.schema([]), filesystem=files.fs))
    with ThreadPoolExecutor(16) as threads:
        opened = threads.map(lambda each: _opened(files, each), listed.get_fragments())
        fragments = sorted(filter(None, opened), key=lambda fragment: fragment.path)
    keys, partitions = _partitions([fragment.path[len(files.root) :] for fragment in fragments])
    return list(map(_described, fragments, keys)), partitions


def _partitions(paths: Sequence[str]) -> tuple[list[dict[str, Any]], pa.Schema]:
    """Apart from the files, since pyarrow gives up on all keys if a file contradicts one."""
    folders = (folder for path in paths for folder in path.split("/")[:-1] if "=" in folder)
    names = dict.fromkeys(unquote(folder.partition("=")[0]) for folder in folders)
    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    keys = [ds.get_partition_keys(hive.parse(path)) for path in paths]
    kinds = dict.fromkeys(names, pa.string())
    for name in names:
        with contextlib.suppress(pa.ArrowInvalid):
            pa.array([each.get(name) for each in keys], pa.string()).cast(pa.int32())
            kinds[name] = pa.int64()  # pyarrow's int32 is no label for torch.
    return keys, pa.schema(kinds)


def _described(fragment: ds.ParquetFileFragment, keys: dict[str, Any]) -> _File:
    path, about = fragment.path, fragment.metadata
    each = enumerate(map(about.row_group, range(about.num_row_groups)))
    groups = [RowGroup(path, n, g.num_rows, g.total_byte_size, keys) for n, g in each if g.num_rows]
    return _File(path, fragment.physical_schema, groups)


def _opened(files: Files, fragment: ds.ParquetFileFragment) -> ds.ParquetFileFragment | None:
    """`None` for a file that was never Parquet, such as a README. A torn one is an error."""

    def head() -> bytes:
        with fragment.open() as stream:
            return bytes(stream.read(4))

    try:
        files.attempt(fragment.ensure_complete_metadata)
    except (pa.ArrowException, OSError, ValueError) as error:
        named = fragment.path.lower().endswith(_SUFFIXES) or fragment.path == files.root
        start, bare = files.attempt(head), "." not in fragment.path.rpartition("/")[2]
        if named or start == b"PAR1" or (bare and start == bytes(4)):
            raise ConfigError(f"Cannot read {fragment.path} as Parquet: {error}") from None
        return None
    return fragment


def _field(name: str, found: Sequence[_File], partitions: pa.Schema) -> pa.Field:
    """With the type that holds every file's values. A file's own column goes before a folder's."""
    field = None
    for file in found:
        schema = file.schema if name in file.schema.names else partitions
        if name not in schema.names:
            if field is not None and name.startswith("__index_level_"):  # pandas's, if filtered.
                continue
            raise ConfigError(
                f"{file.path} has no column {name!r}. Its columns are "
                f"{[*file.schema.names, *partitions.names]}: choose among them with columns=."
            )
        own = plain(schema.field(name))
        if (both := merged(field or own, own)) is None:
            raise ConfigError(
                f"The column {name!r} is {described(own)} in {file.path}, and {described(field)} "
                "in the files before it. Write them with one schema, or leave it out with columns=."
            )
        field = both
    return field
