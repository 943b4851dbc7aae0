"""Holds on to a checkpoint's weights, so that they can be read after it has been pruned."""

from __future__ import annotations

import contextlib
import hashlib
import os
import weakref
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, open_contents, read_contents
from raytrainer.checkpoint.store import (
    StoredCheckpoint,
    checkpoint_folder,
    manifest_of,
    reopen_checkpoint,
    tensor_files,
)
from raytrainer.errors import CheckpointError
from raytrainer.serialization.lazy_tensor import ByteRange, ByteSource, MemorySource, read_chunks
from raytrainer.storage.files import Data


class _OpenFile:
    """Keeps a local file open, so that it stays readable after it has been deleted."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, length: int) -> Data:
        """Return `length` bytes of the file from `offset`."""
        return os.pread(self._descriptor, length, offset)


class RetainedWeights:
    """Keeps a checkpoint's weights readable even if the checkpoint is pruned.

    Weight files of up to `max_bytes` in all are read into memory at once. Larger files on a local
    disk are kept open, until this object is pickled. In all other cases the weights are read from
    storage when needed, and so do not survive pruning.
    """

    def __init__(self, checkpoint: StoredCheckpoint, max_bytes: int) -> None:
        self._checkpoint = checkpoint
        self._sources: dict[str, ByteSource] = {}
        folder, manifest = checkpoint_folder(checkpoint), manifest_of(checkpoint)
        names = list(manifest["files"] if manifest["other_weights"] else ())
        names = names or tensor_files(manifest, "model")
        with contextlib.suppress(OSError, CheckpointError):  # Reading them will say what is wrong.
            if sum(manifest["files"][name]["size"] for name in names) <= max_bytes:
                self._sources = {
                    name: MemorySource(folder.with_short_retries().read(name)) for name in names
                }
            elif folder.is_local:
                self._sources = {name: _OpenFile((folder / name).root) for name in names}

    def __getstate__(self) -> dict[str, Any]:
        in_memory = {
            name: source
            for name, source in self._sources.items()
            if isinstance(source, MemorySource)
        }
        return vars(self) | {"_sources": in_memory}

    def contents(self) -> CheckpointContents:
        """Return the checkpoint's weights, verified against the checksums in its manifest.

        They come from the files that this object keeps open or in memory. If it keeps none, or one
        fails its checksum, they are read from storage.
        """
        if not (self._sources and all(map(self._matches_checksum, self._sources))):
            return read_contents(reopen_checkpoint(self._checkpoint), only_weights=True)

        def read(name: str, offset: int, length: int) -> Data:
            return self._sources[name].read(offset, length)

        manifest, location = manifest_of(self._checkpoint), str(checkpoint_folder(self._checkpoint))
        return open_contents(manifest, location, read, only_weights=True)

    def _matches_checksum(self, name: str) -> bool:
        """Return whether a weight file kept open or in memory matches the manifest's checksum."""
        entry, digest = manifest_of(self._checkpoint)["files"][name], hashlib.sha256()
        with contextlib.suppress(OSError):  # Another machine may delete a file on a network mount.
            for chunk in read_chunks([ByteRange(self._sources[name], 0, entry["size"])]):
                digest.update(chunk)
        return bool(digest.hexdigest() == entry["sha256"])
