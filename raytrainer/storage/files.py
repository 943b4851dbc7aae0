"""A folder on any `pyarrow.fs` filesystem, with atomic writes and retries."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import pyarrow.fs as pafs

from raytrainer import limits
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.text import redact

T = TypeVar("T")
Data = bytes | memoryview

_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "abfss", "az"}
_LASTING_CODES = {errno.ENOENT, errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS}
_LASTING_WORDS = ("ACCESS_DENIED", "NO_SUCH_BUCKET", "INVALID_ACCESS_KEY", "SIGNATURE_DOES_NOT")


@dataclass(frozen=True)
class Files:
    """Names are relative to the folder. A reader sees a file whole or not at all."""

    fs: pafs.FileSystem
    root: str
    uri: str  # As the user would write it. It may hold a password: show `str(self)`.
    patience: float = 60.0  # Seconds for which a passing error is retried.

    @classmethod
    def at(cls, path: str | os.PathLike[str], filesystem: Any = None) -> Self:
        path = os.fspath(path)
        if filesystem is not None and not isinstance(filesystem, pafs.FileSystem):
            filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
        if filesystem is not None and not isinstance(filesystem, pafs.LocalFileSystem):
            return cls(filesystem, path.split("://", 1)[-1].rstrip("/"), path)
        if "://" in path:
            try:
                filesystem, root = pafs.FileSystem.from_uri(path)
            except (ValueError, OSError) as error:
                raise ConfigError(redact(f"Cannot open {path}: {error}")) from None
            if not isinstance(filesystem, pafs.LocalFileSystem):
                return cls(filesystem, root.rstrip("/"), path)
            path = root
        path = os.path.abspath(os.path.expanduser(path))
        return cls(pafs.LocalFileSystem(), path, path)

    def __truediv__(self, name: str) -> Self:
        base, mark, query = self.uri.partition("?") if "://" in self.uri else (self.uri, "", "")
        return replace(self, root=self._path(name), uri=f"{base.rstrip('/')}/{name}{mark}{query}")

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
        fs = self.fs
        while isinstance(fs, pafs.SubTreeFileSystem):
            fs = fs.base_fs
        words = "".join(c if c.isalnum() else " " for c in fs.type_name).split()
        return not _OBJECT_STORES.isdisjoint(words)

    def read(self, name: str, limit: int | None = None) -> bytes:
        path = self._path(name)

        def read() -> bytes:
            with self.fs.open_input_file(path) as stream:
                if limit is not None and stream.size() > limit:
                    raise CheckpointError(f"{self / name} is larger than {limit:,} bytes")
                return bytes(stream.read())

        return self._retry(read)

    def write(
        self,
        name: str,
        data: Data,
        *,
        durable: bool = False,
        guard: Callable[[], None] = lambda: None,
    ) -> None:
        """Replace a file. `guard` may raise to keep it from appearing."""
        path = self._path(name)
        parent, leaf = path.rsplit("/", 1) if "/" in path else ("", path)
        # The leading dot hides a leftover from pyarrow's and pandas's readers.
        draft = f"{parent}/.{leaf}.{uuid.uuid4().hex[:8]}.tmp" if parent else f".{leaf}.tmp"

        def write() -> None:
            guard()
            if self.shared:
                with self.fs.open_output_stream(path, compression=None) as stream:
                    stream.write(data)
                return
            self.fs.create_dir(parent)
            try:
                with self.fs.open_output_stream(draft, compression=None) as stream:
                    stream.write(data)
                if durable and self.local:
                    _sync(draft)
                guard()
                self.fs.move(draft, path)
            except BaseException:
                with contextlib.suppress(OSError):
                    self.fs.delete_file(draft)
                raise
            if durable and self.local:
                _sync(parent)

        self._retry(write)

    def read_json(self, name: str, limit: int = limits.JSON_BYTES) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        try:
            found = json.loads(self.read(name, limit))
        except FileNotFoundError:
            return {}
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{self / name} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise CheckpointError(f"{self / name} does not hold a JSON object")
        return found

    def write_json(self, name: str, value: Any, *, durable: bool = False) -> None:
        self.write(name, json.dumps(value, indent=1).encode(), durable=durable)

    def names(self, name: str = "") -> list[str]:
        selector = pafs.FileSelector(self._path(name), allow_not_found=True)
        return sorted(info.base_name for info in self._retry(self.fs.get_file_info, selector))

    def folders(self) -> list[str]:
        selector = pafs.FileSelector(self.root, allow_not_found=True)
        found = self._retry(self.fs.get_file_info, selector)
        return sorted(info.base_name for info in found if info.type == pafs.FileType.Directory)

    def exists(self, name: str = "") -> bool:
        info = self._retry(self.fs.get_file_info, self._path(name))
        return bool(info.type != pafs.FileType.NotFound)

    def remove(self, name: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        path = self._path(name)
        kind = self._retry(self.fs.get_file_info, path).type
        if kind != pafs.FileType.NotFound:
            delete = self.fs.delete_dir if kind == pafs.FileType.Directory else self.fs.delete_file
            with contextlib.suppress(FileNotFoundError):
                self._retry(delete, path)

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

    def _retry(self, call: Callable[..., T], *arguments: Any) -> T:
        deadline, pause = time.monotonic() + self.patience, 0.1
        while True:
            try:
                return call(*arguments)
            except OSError as error:
                lasting = (
                    isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError)
                    or error.errno in _LASTING_CODES
                    or any(word in str(error) for word in _LASTING_WORDS)
                )
                if self.local or lasting or time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 5.0)


@contextlib.contextmanager
def naming(files: Files, doing: str) -> Iterator[None]:
    """Turn a filesystem's error into a `CheckpointError` that names the path."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(redact(f"Cannot {doing} {files}: {error}")) from error


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
