"""Reads and writes a folder on any `pyarrow.fs` filesystem, with atomic writes and retries."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import mmap
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, Self, TypeVar

import pyarrow.fs as pafs

from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.redaction import redact
from raytrainer.storage import retry
from raytrainer.storage.read_progress import report_read_progress
from raytrainer.utils import validation

T = TypeVar("T")
Data = bytes | memoryview
Stream = Callable[[], Iterable[Data]]  # Each call starts over, so that a write can be retried.

CHUNK_BYTES = 8 << 20
_FLUSH_BYTES = 40 << 20  # An object store's client buffers everything that is not yet sent.
_REREAD_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)
_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "abfss", "az"}


class DamagedError(CheckpointError):
    """Reports that a file could be read but is truncated, too large or malformed."""


@dataclass(frozen=True)
class Files:
    """Reads and writes the files in one local or remote folder. Names are relative to the folder.

    Writes are atomic, so a reader sees a complete file or none, and they survive a power cut.
    Remote operations are retried. `files / name` gives a subfolder.
    """

    fs: pafs.FileSystem
    root: str
    # This is the path as the user wrote it, with any password. Show `str(self)` instead.
    uri: str = field(repr=False)
    # An operation is retried until the outage is this many seconds old.
    retry_seconds: float = field(default_factory=lambda: retry.RETRY_SECONDS)
    _outage: retry.OutageTracker = field(
        default_factory=retry.OutageTracker, repr=False, compare=False
    )

    @classmethod
    def at(cls, path: str | os.PathLike[str], filesystem: Any = None) -> Self:
        """Return a `Files` for the folder at a path or URI.

        `filesystem` may be a pyarrow or fsspec filesystem. By default it is inferred from `path`.
        """
        path = os.fspath(path)
        if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
            filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
        if filesystem is not None and not isinstance(filesystem, pafs.LocalFileSystem):
            return cls(filesystem, path.split("://", 1)[-1].rstrip("/"), path)
        if "://" in path:
            filesystem, root = filesystem_from_uri(path)
            if not isinstance(filesystem, pafs.LocalFileSystem):
                return cls(filesystem, root.rstrip("/"), path)
            path = root
        path = os.path.abspath(os.path.expanduser(path))
        return cls(pafs.LocalFileSystem(), path, path)

    def __truediv__(self, name: str) -> Self:
        base, separator, query = (
            self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        )
        return replace(
            self, root=self._path(name), uri=f"{base.rstrip('/')}/{name}{separator}{query}"
        )

    def sibling(self, name: str) -> Self:
        """Return the sibling folder with the given name."""
        base, separator, query = (
            self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        )
        uri = f"{base.rstrip('/').rpartition('/')[0]}/{name}{separator}{query}"
        return replace(self, root=self.root.removesuffix(self.name) + name, uri=uri)

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def name(self) -> str:
        """The last component of the folder's path."""
        return self.root.rsplit("/", 1)[-1]

    @property
    def is_local(self) -> bool:
        """Whether the folder is on this machine's own filesystem."""
        return isinstance(self.fs, pafs.LocalFileSystem)

    @property
    def in_object_store(self) -> bool:
        """Whether the folder is in an object store such as S3, and so is shared by all machines."""
        return is_object_store(self.fs)

    def with_short_retries(self) -> Self:
        """Return a `Files` for this folder that gives up on a failing operation after 2 seconds."""
        return replace(self, retry_seconds=2.0)

    def read(self, name: str, limit: int | None = None) -> bytes:
        """Return a file's contents. Raises `DamagedError` if it is larger than `limit` bytes."""
        path = self._path(name)

        def read() -> bytes:
            with self.fs.open_input_file(path) as stream:
                if limit is not None and stream.size() > limit:
                    raise DamagedError(f"{self / name} is larger than {limit:,} bytes")
                return bytes(stream.read())

        return self.with_retries(read)

    def read_range(self, name: str, offset: int, length: int) -> Data:
        """Return `length` bytes from `offset`. Raises `DamagedError` if the file is too short."""

        def read() -> Data:
            with self.fs.open_input_file(self._path(name)) as stream:
                stream.seek(offset)
                return bytes(stream.read(length))

        if len(data := self.with_retries(read)) < length:
            raise DamagedError(f"{self / name} is damaged: it ends too soon")
        return data

    def size(self, name: str) -> int:
        """Return a file's size in bytes."""

        def measure() -> int:
            with self.fs.open_input_file(self._path(name)) as stream:
                return int(stream.size())

        return self.with_retries(measure)

    def chunks(self, name: str) -> Iterator[Data]:
        """Yield a file's contents in chunks of `CHUNK_BYTES`, each retried on its own."""
        size = self.size(name)
        for start in range(0, size, CHUNK_BYTES):
            yield self.read_range(name, start, min(CHUNK_BYTES, size - start))

    def sha256(self, name: str) -> str:
        """Return a file's SHA-256 digest in hex, reading it in chunks."""
        digest = hashlib.sha256().hexdigest()
        for digest in self.running_sha256(name):  # noqa: B007 - the last one is the result.
            report_read_progress()
        return digest

    def running_sha256(self, name: str) -> Iterator[str]:
        """Read a file in chunks, and after each yield the SHA-256 digest so far, in hex."""
        # The buffer is mapped, because glibc would never return each verifying thread's heap.
        buffer, digest = memoryview(mmap.mmap(-1, CHUNK_BYTES)), hashlib.sha256()

        def read() -> int:
            with self.fs.open_input_file(self._path(name)) as stream:
                stream.seek(offset)
                return int(stream.readinto(buffer[: size - offset]))

        size, offset = self.size(name), 0
        while offset < size and (length := self.with_retries(read)):
            digest.update(buffer[:length])
            offset += length
            yield digest.hexdigest()

    def copy_id(self, name: str) -> str:
        """Return a name that tells a file from its copies under the same path on other machines.

        It is the time of the file's last status change, which no copy can preserve. Inode numbers
        would not do, since they differ between FUSE mounts of one bucket. A remote filesystem is
        the same for all machines, and gives an empty string.
        """
        return str(os.stat(self._path(name)).st_ctime_ns) if self.is_local else ""

    def parse(self, name: str, parser: Callable[[bytes], T], limit: int) -> T:
        """Read and parse a file, rereading it if a concurrent write has left it incomplete.

        `parser` must raise `ValueError` on incomplete data. A remote read can be incomplete because
        it fetches the size and the contents in two requests, and because Azure empties a file
        before rewriting it. Raises `DamagedError` if the file stays unparsable.
        """
        pauses, previous = list(() if self.is_local else _REREAD_PAUSES), None
        deadline = time.monotonic() + self.retry_seconds
        while True:
            data = self.read(name, limit)
            try:
                return parser(data)
            except (ValueError, RecursionError) as error:
                if not pauses:
                    cause = error if data else "it is empty"
                    raise DamagedError(f"{self / name} is damaged: {cause}") from None
            # A changed file is retried at once.
            if data == previous or time.monotonic() > deadline:
                time.sleep(pauses.pop(0))
            previous = data

    def write(
        self,
        name: str,
        data: Data | Stream,
        *,
        guard: Callable[[], None] = lambda: None,
        sync_folder: bool = True,
    ) -> None:
        """Create or replace a file atomically.

        `guard` is called before each attempt and before any final rename. It may raise to cancel
        the write. Without `sync_folder`, a power cut may undo the rename until `sync_folders`.
        """
        path = self._path(name)
        parent, _, leaf = path.rpartition("/")
        # The leading dot hides a leftover from pyarrow's and pandas's readers.
        temporary = f"{path.removesuffix(leaf)}.{leaf}.{uuid.uuid4().hex[:8]}.tmp"

        def write() -> None:
            guard()
            if self.in_object_store:
                self._write_stream(path, data)
                return
            self._make_folder(parent)
            try:
                self._write_stream(temporary, data)
                flush_to_disk(self.fs, temporary)
                guard()
                self.fs.move(temporary, path)
            except BaseException:
                with contextlib.suppress(Exception):
                    self.fs.delete_file(temporary)
                raise
            if sync_folder:
                flush_to_disk(self.fs, parent)

        self.with_retries(write, writing=True)

    def sync_folders(self, names: Iterable[str]) -> None:
        """Flush to disk the folders that hold these files, each folder once."""
        for parent in {name.rpartition("/")[0] for name in names}:
            self.with_retries(partial(flush_to_disk, self.fs, self._path(parent)), writing=True)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty dict if there is no such file."""
        try:
            return self.parse(name, _parse_json_object, validation.JSON_BYTES)
        except FileNotFoundError:
            return {}

    def write_json(self, name: str, value: Any) -> None:
        """Write a value as JSON. Raises `CheckpointError` if it is too large to read back."""
        self.write(name, check_file_size(json.dumps(value, indent=1).encode(), self / name))

    def list_names(self, name: str = "") -> list[str]:
        """Return the sorted names of the entries in this folder, or in its subfolder `name`."""
        return sorted(info.base_name for info in self._list(name))

    def list_folders(self) -> list[str]:
        """Return the sorted names of the direct subfolders."""
        return sorted(i.base_name for i in self._list("") if i.type == pafs.FileType.Directory)

    def exists(self, name: str = "") -> bool:
        """Return whether the entry `name` exists or, without a name, the folder itself."""
        return bool(self._file_type(name) != pafs.FileType.NotFound)

    def is_folder(self) -> bool:
        """Return whether this path exists and is a directory."""
        return bool(self._file_type("") == pafs.FileType.Directory)

    def remove(self, name: str) -> None:
        """Delete a file or a whole folder, if it exists."""
        if (file_type := self._file_type(name)) != pafs.FileType.NotFound:
            delete = (
                self.fs.delete_dir if file_type == pafs.FileType.Directory else self.fs.delete_file
            )
            with contextlib.suppress(FileNotFoundError):
                self.with_retries(lambda: delete(self._path(name)), writing=True)

    def make_folder(self) -> None:
        """Create this folder and any missing parents."""
        self._make_folder(self.root)

    def with_retries(self, operation: Callable[[], T], *, writing: bool = False) -> T:
        """Return `operation()`, retrying transient errors if the folder's filesystem is remote.

        Pass `writing` if the operation changes the storage, since failures of reads and writes are
        tracked separately.
        """

        def call_uncached() -> T:
            clear_listing_cache(self.fs)
            return operation()

        return (
            operation()
            if self.is_local
            else self._outage.retry(call_uncached, self.retry_seconds, writing)
        )

    def _list(self, name: str) -> list[pafs.FileInfo]:
        """Return the entries of the subfolder `name`, or an empty list if it does not exist."""
        selector = pafs.FileSelector(self._path(name), allow_not_found=True)
        return list(self.with_retries(lambda: self.fs.get_file_info(selector)))

    def _file_type(self, name: str) -> pafs.FileType:
        """Return whether an entry is a file, a directory or missing."""
        return self.with_retries(lambda: self.fs.get_file_info(self._path(name))).type

    def _write_stream(self, path: str, data: Data | Stream) -> None:
        """Write data straight to the file at `path`, with no temporary file and no retries.

        The output stream is flushed at intervals, which limits the memory that it buffers.
        """
        unsent = 0
        with self.fs.open_output_stream(path, compression=None) as stream:
            for chunk in data() if callable(data) else [data]:
                view = memoryview(chunk)
                for start in range(0, len(view), CHUNK_BYTES):
                    if unsent >= _FLUSH_BYTES:
                        stream.flush()
                        unsent = 0
                    unsent += stream.write(view[start : start + CHUNK_BYTES])

    def _make_folder(self, path: str) -> None:
        """Create a directory and its missing parents, and flush each new entry to disk."""
        if path and self.fs.get_file_info(path).type != pafs.FileType.Directory:
            parent = path.rpartition("/")[0]
            self._make_folder(parent)
            self.fs.create_dir(path)
            with contextlib.suppress(PermissionError):  # The parent may not be readable.
                flush_to_disk(self.fs, parent)

    def _path(self, name: str) -> str:
        """Return the full path of `name`. Raises if `..` or a symlink leads out of the folder."""
        path = f"{self.root}/{name}" if name and self.root else name or self.root
        escapes = name.startswith("/") or ".." in name.split("/")
        inner = accumulate(name.split("/"), os.path.join, initial=self.root)
        if name and self.is_local and not escapes and any(map(os.path.islink, [*inner][1:])):
            root = os.path.realpath(self.root)
            escapes = os.path.commonpath([root, os.path.realpath(path)]) != root
        if escapes:
            raise CheckpointError(f"{name!r} leads out of {self}")
        return path


def check_file_size(data: Data, where: Files, limit: int = validation.JSON_BYTES) -> Data:
    """Return a file's `data` before it is written, or raise `CheckpointError` if it is too large.

    `limit` is the size in bytes above which raytrainer would refuse to read the file back.
    """
    if len(data) > limit:
        raise CheckpointError(f"{where} would be larger than {limit:,} bytes")
    return data


@contextlib.contextmanager
def wrap_storage_errors(files: Files, action: str) -> Iterator[None]:
    """Convert an `OSError` into a `CheckpointError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {action} {files}: {error}") from error


def filesystem_from_uri(uri: str) -> tuple[pafs.FileSystem, str]:
    """Return the pyarrow filesystem for a URI, and the URI's path on that filesystem.

    The built-in retries of the S3 and GCS clients are shortened, since `Files` does its own.
    """
    limited = uri
    if uri.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in uri:
        limited += f"{'&' if '?' in uri else '?'}retry_limit_seconds=5"  # The default: 15 min.
    try:
        filesystem, path = pafs.FileSystem.from_uri(limited)
    except (ValueError, OSError) as error:
        raise ConfigError(f"Cannot open {uri}: {error}") from None
    if filesystem.type_name == "s3" and "tls_" not in uri:  # Pickling loses TLS options.
        filesystem = pickle.loads(pickle.dumps(filesystem))  # A copy tries 3 times, not 11.
    return filesystem, path


def is_object_store(fs: pafs.FileSystem) -> bool:
    """Return whether a filesystem is S3, Google Cloud Storage or Azure Blob Storage."""
    fs = next(
        layer for layer in _wrapped_filesystems(fs) if not isinstance(layer, pafs.SubTreeFileSystem)
    )
    words = "".join(c if c.isalnum() else " " for c in fs.type_name).split()
    return not _OBJECT_STORES.isdisjoint(words)


def clear_listing_cache(fs: pafs.FileSystem) -> None:
    """Clear fsspec's cached directory listings, which miss other processes' writes."""
    for layer in _wrapped_filesystems(fs):
        if hasattr(layer, "invalidate_cache"):
            layer.invalidate_cache()


def flush_to_disk(fs: pafs.FileSystem, path: str) -> None:
    """Flush a file or a folder's entries to disk, if the filesystem is backed by a local one."""
    for layer in _wrapped_filesystems(fs):
        if isinstance(layer, pafs.SubTreeFileSystem):
            path = layer.base_path + path
        elif type(layer).__name__ == "DirFileSystem":
            path = f"{layer.path}/{path}"
        elif isinstance(layer, pafs.LocalFileSystem) or getattr(layer, "local_file", False):
            if os.path.exists(path):  # An unknown wrapper may map paths differently.
                _fsync(path)
            return


def _fsync(path: str) -> None:
    """Call fsync on a local path, unless its mount does not support that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some mounts write through, and do not support fsync.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _wrapped_filesystems(fs: Any) -> Iterator[Any]:
    """Yield a filesystem and then each filesystem that it wraps, from the outside in."""
    while fs is not None:
        yield fs
        if isinstance(fs, pafs.SubTreeFileSystem):
            fs = fs.base_fs
        else:
            fs = getattr(fs.handler if isinstance(fs, pafs.PyFileSystem) else fs, "fs", None)


def _parse_json_object(data: bytes) -> dict[str, Any]:
    """Parse JSON, and raise `ValueError` unless it is an object."""
    if not isinstance(parsed := json.loads(data), dict):
        raise ValueError("it does not hold a JSON object")
    return parsed
