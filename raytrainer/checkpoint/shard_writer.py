"""Writes a snapshot's files from several ranks in parallel, with each tensor in one file.

Rank 0 assigns the files. Each writer reads the shards that it lacks from the others' buffers.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, FileAssignment, assign_files
from raytrainer.checkpoint.peer_rpc import PeerCall, PeerRpc
from raytrainer.checkpoint.staging import RemoteBuffer, SnapshotId
from raytrainer.checkpoint.store import ManifestEntries, write_file
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import CheckpointError
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, read_chunks
from raytrainer.storage.files import Files, wrap_storage_errors

# Each file's byte ranges: literal bytes, or a staging buffer's owner with an offset and a length.
_WriteRequest = dict[str, list[bytes | tuple[int, int, int]]]


class ShardWriter:
    """Writes this rank's files of a checkpoint, and on rank 0 directs the other writers.

    `checkpoints` is the run's folder of checkpoints, as this worker reaches it.
    """

    def __init__(self, peer_rpc: PeerRpc, checkpoints: Files, guard: Callable[[], None]) -> None:
        self._peer_rpc, self._checkpoints, self._guard = peer_rpc, checkpoints, guard
        self._write_lock = threading.Lock()
        # By generation, the ranks that reach the storage.
        self._writer_ranks: dict[int, list[int]] = {}
        peer_rpc.handlers |= {"write": self._handle_write, "sees": self._sees_marker}

    def write(
        self, call: PeerCall, snapshot: SnapshotId, contents: CheckpointContents, folder: Files
    ) -> ManifestEntries:
        """On rank 0, have all of a snapshot's files written, and return their manifest entries."""
        if snapshot.generation not in self._writer_ranks:
            self._writer_ranks[snapshot.generation] = self._find_writer_ranks(
                call, snapshot.buffer_count, folder
            )
        files_by_rank = assign_files(
            contents, folder, self._writer_ranks[snapshot.generation], _sole_owner
        )
        with ThreadPoolExecutor(len(files_by_rank), "raytrainer-writer") as threads:
            others = [
                threads.submit(self._request_write, rank, snapshot, folder.name, files)
                for rank, files in files_by_rank.items()
                if rank and files
            ]
            entries = self._write_files(folder, files_by_rank[0])
            for future in others:
                entries |= future.result()
        return entries

    def wait(self) -> None:
        """Wait until this worker has finished any files that it is writing for rank 0."""
        with self._write_lock:
            pass

    def _find_writer_ranks(self, call: PeerCall, workers: int, folder: Files) -> list[int]:
        """Return the ranks that see a marker file which rank 0 puts into the folder.

        Under a launcher, a local path may be another disk on each machine.
        """
        if workers == 1:
            return [0]
        marker = f".reserved-{uuid.uuid4().hex}"
        with wrap_storage_errors(folder, "write the checkpoint"):
            folder.write(marker, b"", guard=self._guard)
            writers = [
                rank for rank in range(1, workers) if call(rank, "sees", folder.name, marker)
            ]
            folder.remove(marker)
        return [0, *writers]

    def _sees_marker(self, folder: str, marker: str) -> bool:
        """Return whether this worker sees rank 0's marker file in a checkpoint's folder."""
        with contextlib.suppress(OSError, CheckpointError):
            return (self._checkpoints.with_short_retries() / folder).exists(marker)
        return False

    def _request_write(
        self, rank: int, snapshot: SnapshotId, folder: str, files: FileAssignment
    ) -> ManifestEntries:
        """Have another rank write its assigned files, and return their manifest entries."""

        def encode_range(extent: ByteRange) -> Any:
            source, offset, length = extent
            if isinstance(source, RemoteBuffer):
                return source.owner, offset, length
            return bytes(source.read(offset, length))

        request = {name: list(map(encode_range, extents)) for name, extents in files.items()}
        with self._peer_rpc.connect() as call:
            entries: ManifestEntries = call(rank, "write", snapshot, folder, request)
        return entries

    def _handle_write(
        self, snapshot: SnapshotId, folder: str, request: _WriteRequest
    ) -> ManifestEntries:
        """Write the files that rank 0 has requested, and return their manifest entries."""

        def extent(run: Any) -> ByteRange:
            if isinstance(run, bytes):
                return ByteRange.of(run)
            return ByteRange(RemoteBuffer(call, snapshot, run[0], run[0]), *run[1:])

        with self._write_lock, self._peer_rpc.connect() as call:
            if snapshot.generation != self._peer_rpc.generation:
                raise GroupBrokenError(
                    "A newer generation of workers has already listed the storage"
                )
            files = {name: list(map(extent, runs)) for name, runs in request.items()}
            try:
                return self._write_files(self._checkpoints / folder, files)
            except Exception as error:
                if isinstance(error.__cause__, OSError):
                    raise
                # Not the storage: this worker has been replaced, or its node is going.
                raise GroupBrokenError(str(error)) from None

    def _write_files(self, folder: Files, files: FileAssignment) -> ManifestEntries:
        """Write files from their byte ranges, and return their manifest entries."""
        entries: ManifestEntries = {}
        for name, extents in files.items():
            entries |= write_file(folder, name, partial(read_chunks, extents), self._guard)
        return entries


def _sole_owner(tensor: LazyTensor) -> int | None:
    """Return the rank whose buffer has all of a tensor, or None if it spans several."""
    sources = (source for source, _, length in tensor.extents if length)
    owners = {source.owner if isinstance(source, RemoteBuffer) else 0 for source in sources} or {0}
    return owners.pop() if len(owners) == 1 else None
