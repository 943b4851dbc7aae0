"""A folder on any `pyarrow.fs` filesystem, with atomic writes and retries.

What differs from one kind of filesystem to the next.
"""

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
from typing import Any, Self, TypeVar

import pyarrow.fs as pafs

from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.redaction import redact
from raytrainer.storage import retry
from raytrainer.utils import validation

_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "abfss", "az"}
T = TypeVar("T")
Data = bytes | memoryview


def from_uri(uri: str) -> tuple[pafs.FileSystem, str]:
    """The filesystem, and the path on it."""
    limited = uri
    if uri.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in uri:
        limited += f"{'&' if '?' in uri else '?'}retry_limit_seconds=5"  # Else 15 minutes.
    try:
        filesystem, path = pafs.FileSystem.from_uri(limited)
    except (ValueError, OSError) as error:
        raise ConfigError(f"Cannot open {uri}: {error}") from None
    if filesystem.type_name == "s3" and "tls_" not in uri:  # A copy would lose those options.
        filesystem = pickle.loads(pickle.dumps(filesystem))  # It tries a request 3 times, not 11.
    return filesystem, path


def is_object_store(fs: pafs.FileSystem) -> bool:
    fs = next(layer for layer in _layers(fs) if not isinstance(layer, pafs.SubTreeFileSystem))
    words = "".join(c if c.isalnum() else " " for c in fs.type_name).split()
    return not _OBJECT_STORES.isdisjoint(words)


def forget_listings(fs: pafs.FileSystem) -> None:
    """fsspec remembers what it has listed, and so misses what another process has written."""
    for layer in _layers(fs):
        if hasattr(layer, "invalidate_cache"):
            layer.invalidate_cache()


def sync(fs: pafs.FileSystem, path: str) -> None:
    """Have a file, or a folder's entries, outlast a power cut, if they lie on a disk of ours."""
    for layer in _layers(fs):
        if isinstance(layer, pafs.SubTreeFileSystem):
            path = layer.base_path + path
        elif type(layer).__name__ == "DirFileSystem":
            path = f"{layer.path}/{path}"
        elif isinstance(layer, pafs.LocalFileSystem) or getattr(layer, "local_file", False):
            if os.path.exists(path):  # Not so behind a layer that maps its paths in its own way.
                _fsync(path)
            return


def _fsync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some mounts store at once, and do not know the call.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def _layers(fs: Any) -> Iterator[Any]:
    """It, and each filesystem that it wraps."""
    while fs is not None:
        yield fs
        if isinstance(fs, pafs.SubTreeFileSystem):
            fs = fs.base_fs
        else:
            fs = getattr(fs.handler if isinstance(fs, pafs.PyFileSystem) else fs, "fs", None)


Stream = Callable[[], Iterable[Data]]  # It begins anew each time that it is called.

CHUNK_BYTES = 8 << 20

_SLICE_BYTES = 40 << 20  # An object store's client copies all that it has yet to send.
_REREAD_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.4)


class DamagedError(CheckpointError):
    """A file was read, and does not hold what it should."""


@dataclass(frozen=True)
class Files:
    """Names are relative to the folder. A reader sees a file whole or not at all.

    A file that has been written outlasts a power cut.
    """

    fs: pafs.FileSystem
    root: str
    uri: str = field(repr=False)  # As the user would write it, with any password: show `str(self)`.
    # For how long into an outage an operation is retried.
    patience: float = field(default_factory=lambda: retry.SECONDS)
    _outage: retry.OutageTracker = field(
        default_factory=retry.OutageTracker, repr=False, compare=False
    )

    @classmethod
    def at(cls, path: str | os.PathLike[str], filesystem: Any = None) -> Self:
        path = os.fspath(path)
        if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
            filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
        if filesystem is not None and not isinstance(filesystem, pafs.LocalFileSystem):
            return cls(filesystem, path.split("://", 1)[-1].rstrip("/"), path)
        if "://" in path:
            filesystem, root = from_uri(path)
            if not isinstance(filesystem, pafs.LocalFileSystem):
                return cls(filesystem, root.rstrip("/"), path)
            path = root
        path = os.path.abspath(os.path.expanduser(path))
        return cls(pafs.LocalFileSystem(), path, path)

    def __truediv__(self, name: str) -> Self:
        base, mark, query = self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        return replace(self, root=self._path(name), uri=f"{base.rstrip('/')}/{name}{mark}{query}")

    def beside(self, name: str) -> Self:
        """Return the folder of that name which has the same parent as this one."""
        base, mark, query = self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        uri = f"{base.rstrip('/').rpartition('/')[0]}/{name}{mark}{query}"
        return replace(self, root=self.root.removesuffix(self.name) + name, uri=uri)

    def __str__(self) -> str:
        return redact(self.uri)

    @property
    def name(self) -> str:
        return self.root.rsplit("/", 1)[-1]

    @property
    def local(self) -> bool:
        return isinstance(self.fs, pafs.LocalFileSystem)

    @property
    def shared(self) -> bool:
        """Whether this is an object store, which every machine sees alike."""
        return is_object_store(self.fs)

    def impatient(self) -> Self:
        """For a caller who is better served by an error than by waiting out an outage."""
        return replace(self, patience=2.0)

    def read(self, name: str, limit: int | None = None) -> bytes:
        path = self._path(name)

        def read() -> bytes:
            with self.fs.open_input_file(path) as stream:
                if limit is not None and stream.size() > limit:
                    raise DamagedError(f"{self / name} is larger than {limit:,} bytes")
                return bytes(stream.read())

        return self.attempt(read)

    def read_range(self, name: str, offset: int, length: int) -> Data:
        def read() -> Data:
            with self.fs.open_input_file(self._path(name)) as stream:
                stream.seek(offset)
                return bytes(stream.read(length))

        if len(data := self.attempt(read)) < length:
            raise DamagedError(f"{self / name} is damaged: it ends too soon")
        return data

    def size(self, name: str) -> int:
        def measure() -> int:
            with self.fs.open_input_file(self._path(name)) as stream:
                return int(stream.size())

        return self.attempt(measure)

    def chunks(self, name: str) -> Iterator[Data]:
        size = self.size(name)
        for start in range(0, size, CHUNK_BYTES):
            yield self.read_range(name, start, min(CHUNK_BYTES, size - start))

    def sha256(self, name: str) -> str:
        # Mapped, because glibc would keep for good what each of the verifying threads has held.
        buffer, digest = memoryview(mmap.mmap(-1, CHUNK_BYTES)), hashlib.sha256()

        def read() -> int:
            with self.fs.open_input_file(self._path(name)) as stream:
                stream.seek(done)
                return int(stream.readinto(buffer[: size - done]))

        size, done = self.size(name), 0
        while done < size and (length := self.attempt(read)):
            digest.update(buffer[:length])
            done += length
        return digest.hexdigest()

    def parse(self, name: str, parser: Callable[[bytes], T], limit: int) -> T:
        """Read a file that may be being replaced. `parser` raises `ValueError` if it is torn.

        A remote file's size and contents take two requests, and Azure empties it before writing.
        """
        pauses, before = list(() if self.local else _REREAD_PAUSES), None
        deadline = time.monotonic() + self.patience
        while True:
            data = self.read(name, limit)
            try:
                return parser(data)
            except (ValueError, RecursionError) as error:
                if not pauses:
                    cause = error if data else "it is empty"
                    raise DamagedError(f"{self / name} is damaged: {cause}") from None
            if data == before or time.monotonic() > deadline:  # Else its writer is at work.
                time.sleep(pauses.pop(0))
            before = data

    def write(
        self, name: str, data: Data | Stream, *, guard: Callable[[], None] = lambda: None
    ) -> None:
        """Replace a file. `guard` may raise to keep it from appearing."""
        path = self._path(name)
        parent, _, leaf = path.rpartition("/")
        # The leading dot hides a leftover from pyarrow's and pandas's readers.
        draft = f"{path.removesuffix(leaf)}.{leaf}.{uuid.uuid4().hex[:8]}.tmp"

        def write() -> None:
            guard()
            if self.shared:
                self._send(path, data)
                return
            self._make_folder(parent)
            try:
                self._send(draft, data)
                sync(self.fs, draft)
                guard()
                self.fs.move(draft, path)
            except BaseException:
                with contextlib.suppress(Exception):
                    self.fs.delete_file(draft)
                raise
            sync(self.fs, parent)

        self.attempt(write, writing=True)

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        try:
            return self.parse(name, _json_object, validation.JSON_BYTES)
        except FileNotFoundError:
            return {}

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, readable(json.dumps(value, indent=1).encode(), self / name))

    def names(self, name: str = "") -> list[str]:
        return sorted(info.base_name for info in self._list(name))

    def folders(self) -> list[str]:
        return sorted(i.base_name for i in self._list("") if i.type == pafs.FileType.Directory)

    def exists(self, name: str = "") -> bool:
        return bool(self._kind(name) != pafs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self._kind("") == pafs.FileType.Directory)

    def remove(self, name: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        if (kind := self._kind(name)) != pafs.FileType.NotFound:
            delete = self.fs.delete_dir if kind == pafs.FileType.Directory else self.fs.delete_file
            with contextlib.suppress(FileNotFoundError):
                self.attempt(lambda: delete(self._path(name)), writing=True)

    def make_folder(self) -> None:
        self._make_folder(self.root)

    def attempt(self, call: Callable[[], T], *, writing: bool = False) -> T:
        """Run something that uses `fs`, and run it again after a passing error."""

        def afresh() -> T:
            forget_listings(self.fs)
            return call()

        return call() if self.local else self._outage.outlast(afresh, self.patience, writing)

    def _list(self, name: str) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(self._path(name), allow_not_found=True)
        return list(self.attempt(lambda: self.fs.get_file_info(selector)))

    def _kind(self, name: str) -> pafs.FileType:
        return self.attempt(lambda: self.fs.get_file_info(self._path(name))).type

    def _send(self, path: str, data: Data | Stream) -> None:
        unsent = 0
        with self.fs.open_output_stream(path, compression=None) as stream:
            for chunk in data() if callable(data) else [data]:
                view = memoryview(chunk)
                for start in range(0, len(view), CHUNK_BYTES):
                    if unsent >= _SLICE_BYTES:
                        stream.flush()
                        unsent = 0
                    unsent += stream.write(view[start : start + CHUNK_BYTES])

    def _make_folder(self, path: str) -> None:
        if path and self.fs.get_file_info(path).type != pafs.FileType.Directory:
            parent = path.rpartition("/")[0]
            self._make_folder(parent)
            self.fs.create_dir(path)
            with contextlib.suppress(PermissionError):  # A folder that we may enter but not read.
                sync(self.fs, parent)

    def _path(self, name: str) -> str:
        """The full path of `name`, refused if `..` or a symbolic link takes it elsewhere."""
        path = f"{self.root}/{name}" if name and self.root else name or self.root
        escapes = name.startswith("/") or ".." in name.split("/")
        if self.local and not escapes:
            root = os.path.realpath(self.root)
            escapes = os.path.commonpath([root, os.path.realpath(path)]) != root
        if escapes:
            raise CheckpointError(f"{name!r} leads out of {self}")
        return path


def readable(data: Data, where: Files, limit: int = validation.JSON_BYTES) -> Data:
    """What a reader would refuse is refused before it is stored."""
    if len(data) > limit:
        raise CheckpointError(f"{where} would be larger than {limit:,} bytes")
    return data


@contextlib.contextmanager
def naming(files: Files, doing: str) -> Iterator[None]:
    """Turn a filesystem's error into a `CheckpointError` that names the path."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {doing} {files}: {error}") from error


def _json_object(data: bytes) -> dict[str, Any]:
    if not isinstance(found := json.loads(data), dict):
        raise ValueError("it does not hold a JSON object")
    return found
