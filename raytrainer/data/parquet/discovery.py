"""Finds the Parquet files under a path, and works out one schema for all of their rows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

from raytrainer.data.parquet.decoding import describe_field, merge_fields, normalize_field
from raytrainer.errors import ConfigError
from raytrainer.storage.files import Files

_SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class RowGroup:
    """Describes where a Parquet row group is stored, and how large it is."""

    path: str
    number: int  # The group's index within its file.
    num_rows: int
    num_bytes: int  # The bytes that the file states: uncompressed, but still encoded.
    partition_keys: dict[str, Any]  # The partition columns, from folders named `key=value`.


class _ParquetFile(NamedTuple):
    """Holds a Parquet file's path, its schema and its non-empty row groups."""

    path: str
    schema: pa.Schema
    groups: list[RowGroup]


def find_row_groups(
    files: Files, columns: Sequence[str] | None
) -> tuple[list[RowGroup], pa.Schema]:
    """Return all row groups under a path, ordered by file, and the schema of the chosen columns.

    Raises `ConfigError` if there is no Parquet file, one is unreadable, or their columns conflict.
    """
    try:
        sources, partitions = _discover(files)
    except FileNotFoundError:
        sources = []
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"Cannot read {files} as Parquet: {error}") from None
    if not sources:
        raise ConfigError(f"There is no Parquet file at {files}")
    sources = [file for file in sources if file.groups] or sources  # Empty files may lack columns.
    stored_names = sources[0].schema.names
    names = [*stored_names, *(name for name in partitions.names if name not in stored_names)]
    fields = [
        _common_field(name, sources, partitions) for name in (names if columns is None else columns)
    ]
    return [group for file in sources for group in file.groups], pa.schema(fields)


def _discover(files: Files) -> tuple[list[_ParquetFile], pa.Schema]:
    """Return each Parquet file's metadata, and the schema of the Hive partition keys."""
    # Given a schema, pyarrow lists the files without opening any.
    listed = files.with_retries(lambda: ds.dataset(files.root, pa.schema([]), filesystem=files.fs))
    with ThreadPoolExecutor(16) as threads:
        opened = threads.map(
            lambda fragment: _load_metadata(files, fragment), listed.get_fragments()
        )
        fragments = sorted(filter(None, opened), key=lambda fragment: fragment.path)
    keys, partitions = _parse_partitions(
        [fragment.path[len(files.root) :] for fragment in fragments]
    )
    return list(map(_describe_file, fragments, keys)), partitions


def _parse_partitions(paths: Sequence[str]) -> tuple[list[dict[str, Any]], pa.Schema]:
    """Return the Hive partition values (`key=value` folders) of each path, and their schema.

    Only the paths are parsed, since pyarrow's own discovery drops all partition keys if a file's
    column contradicts one of them.
    """
    folders = (folder for path in paths for folder in path.split("/")[:-1] if "=" in folder)
    names = dict.fromkeys(unquote(folder.partition("=")[0]) for folder in folders)
    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(names, pa.string())))
    keys = [ds.get_partition_keys(hive.parse(path)) for path in paths]
    types = dict.fromkeys(names, pa.string())
    for name in names:
        with contextlib.suppress(pa.ArrowInvalid):
            pa.array([file_keys.get(name) for file_keys in keys], pa.string()).cast(pa.int32())
            types[name] = pa.int64()  # pyarrow would infer int32, but torch needs int64 labels.
    return keys, pa.schema(types)


def _describe_file(fragment: ds.ParquetFileFragment, keys: dict[str, Any]) -> _ParquetFile:
    """Return a file's schema and non-empty row groups, from metadata that is already loaded."""
    path, metadata = fragment.path, fragment.metadata
    numbered = enumerate(map(metadata.row_group, range(metadata.num_row_groups)))
    groups = [
        RowGroup(path, n, g.num_rows, g.total_byte_size, keys) for n, g in numbered if g.num_rows
    ]
    return _ParquetFile(path, fragment.physical_schema, groups)


def _load_metadata(files: Files, fragment: ds.ParquetFileFragment) -> ds.ParquetFileFragment | None:
    """Load a file's Parquet footer into `fragment`, and return the fragment.

    Return None for a file of another kind, such as a README. Raises `ConfigError` for a truncated
    or corrupt Parquet file.
    """

    def read_magic() -> bytes:
        with fragment.open() as stream:
            return bytes(stream.read(4))

    try:
        files.with_retries(fragment.ensure_complete_metadata)
    except (pa.ArrowException, OSError, ValueError) as error:
        has_parquet_name = fragment.path.lower().endswith(_SUFFIXES) or fragment.path == files.root
        magic = files.with_retries(read_magic)
        has_no_suffix = "." not in fragment.path.rpartition("/")[2]
        if has_parquet_name or magic == b"PAR1" or (has_no_suffix and magic == bytes(4)):
            raise ConfigError(f"Cannot read {fragment.path} as Parquet: {error}") from None
        return None
    return fragment


def _common_field(name: str, sources: Sequence[_ParquetFile], partitions: pa.Schema) -> pa.Field:
    """Return the field that can hold a column's values from every file.

    A column that is stored in a file takes precedence over a partition key of the same name.
    """
    field = None
    for file in sources:
        schema = file.schema if name in file.schema.names else partitions
        if name not in schema.names:
            # pandas writes its index as a column only for some frames, such as filtered ones.
            if field is not None and name.startswith("__index_level_"):
                continue
            raise ConfigError(
                f"{file.path} has no column {name!r}. Its columns are "
                f"{[*file.schema.names, *partitions.names]}: choose among them with columns=."
            )
        file_field = normalize_field(schema.field(name))
        if (common := merge_fields(field or file_field, file_field)) is None:
            raise ConfigError(
                f"The column {name!r} is {describe_field(file_field)} in {file.path}, and "
                f"{describe_field(field)} in the files before it. Write them with one schema, or "
                "leave it out with columns=."
            )
        field = common
    return field
