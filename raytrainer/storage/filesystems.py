"""What differs from one kind of filesystem to the next."""

from __future__ import annotations

import errno
import os
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow.fs as pafs

from raytrainer.errors import ConfigError

_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "abfss", "az"}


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
