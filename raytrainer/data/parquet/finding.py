"""Which files a path holds, and the one schema that all their rows are given."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

from raytrainer.data.parquet.types import described, merged, plain
from raytrainer.errors import ConfigError
from raytrainer.storage.files import Files

_SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class Group:
    """A row group."""

    path: str
    number: int
    rows: int
    size: int  # As the file states it: not compressed, but still encoded.
    keys: dict[str, Any]  # The columns that its folders' names give.


class _File(NamedTuple):
    path: str
    schema: pa.Schema
    groups: list[Group]


def find(files: Files, columns: Sequence[str] | None) -> tuple[list[Group], pa.Schema]:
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
    def dataset(source: Any, **options: Any) -> ds.FileSystemDataset:
        return files.attempt(lambda: ds.dataset(source, filesystem=files.fs, **options))

    listed = dataset(files.root, schema=pa.schema([]))  # With a schema, it opens no file.
    with ThreadPoolExecutor(16) as threads:
        opened = threads.map(lambda each: _opened(files, each), listed.get_fragments())
        fragments = {fragment.path: fragment for fragment in opened if fragment}
    paths, partitions = sorted(fragments), pa.schema([])
    keys: dict[str, dict[str, Any]] = {}
    # It objects where a file has a folder's column in another type. Then the file's holds.
    with contextlib.suppress(pa.ArrowTypeError, pa.ArrowInvalid):
        if paths and paths != [files.root]:
            hive = dataset(paths, partitioning="hive", partition_base_dir=files.root)
            keys = {
                f.path: ds.get_partition_keys(f.partition_expression) for f in hive.get_fragments()
            }
            named = {name for each in keys.values() for name in each}
            # A label must be an int64 for torch.
            fields = [f.with_type(pa.int64()) if f.type == pa.int32() else f for f in hive.schema]
            partitions = pa.schema([field for field in fields if field.name in named])
    return [_described(fragments[path], keys.get(path, {})) for path in paths], partitions


def _described(fragment: ds.ParquetFileFragment, keys: dict[str, Any]) -> _File:
    path, about = fragment.path, fragment.metadata
    each = enumerate(map(about.row_group, range(about.num_row_groups)))
    groups = [Group(path, n, g.num_rows, g.total_byte_size, keys) for n, g in each if g.num_rows]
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
        if named or files.attempt(head) == b"PAR1":
            raise ConfigError(f"Cannot read {fragment.path} as Parquet: {error}") from None
        return None
    return fragment


def _field(name: str, found: Sequence[_File], partitions: pa.Schema) -> pa.Field:
    """With the type that holds every file's values. A file's own column goes before a folder's."""
    field = None
    for file in found:
        schema = file.schema if name in file.schema.names else partitions
        if name not in schema.names:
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
