"""Holds on to a checkpoint's weights, so that they can be read after it has been pruned."""

from __future__ import annotations

import contextlib
import hashlib
import os
import weakref
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, contents_of, opened
from raytrainer.checkpoint.store import (
    StoredCheckpoint,
    files_of,
    find_again,
    manifest_of,
    tensor_files,
)
from raytrainer.errors import CheckpointError
from raytrainer.serialization.lazy_tensor import ByteRange, ByteSource, MemorySource, read_chunks
from raytrainer.storage.files import Data


class _OpenFile:
    """A file on a disk keeps its contents while it is open, also once it has been deleted."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, length: int) -> Data:
        return os.pread(self._descriptor, length, offset)


class PinnedWeights:
    """Reads weights of up to `most_bytes` now, and keeps larger ones open if they are on a disk.

    Any others are read from the storage when they are needed, and so are those of a pickled copy.
    """

    def __init__(self, checkpoint: StoredCheckpoint, most_bytes: int) -> None:
        self._checkpoint = checkpoint
        self._sources: dict[str, ByteSource] = {}
        folder, manifest = files_of(checkpoint), manifest_of(checkpoint)
        names = list(manifest["files"] if manifest["other_weights"] else ())
        names = names or tensor_files(manifest, "model")
        with contextlib.suppress(OSError, CheckpointError):  # Reading them will say what is wrong.
            if sum(manifest["files"][name]["size"] for name in names) <= most_bytes:
                self._sources = {
                    name: MemorySource(folder.with_short_retries().read(name)) for name in names
                }
            elif folder.is_local:
                self._sources = {name: _OpenFile((folder / name).root) for name in names}

    def __getstate__(self) -> dict[str, Any]:
        held = {
            name: each for name, each in self._sources.items() if isinstance(each, MemorySource)
        }
        return vars(self) | {"_sources": held}

    def contents(self) -> CheckpointContents:
        """Return the weights, verified against the manifest that the checkpoint had at first."""
        if not (self._sources and all(map(self._is_sound, self._sources))):
            return contents_of(find_again(self._checkpoint), only_weights=True)

        def read(name: str, offset: int, length: int) -> Data:
            return self._sources[name].read(offset, length)

        manifest, where = manifest_of(self._checkpoint), str(files_of(self._checkpoint))
        return opened(manifest, where, read, only_weights=True)

    def _is_sound(self, name: str) -> bool:
        entry, digest = manifest_of(self._checkpoint)["files"][name], hashlib.sha256()
        with contextlib.suppress(OSError):  # Another machine may delete a file on a network mount.
            for chunk in read_chunks([ByteRange(self._sources[name], 0, entry["size"])]):
                digest.update(chunk)
        return bool(digest.hexdigest() == entry["sha256"])
