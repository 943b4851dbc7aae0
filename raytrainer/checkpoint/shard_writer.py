"""Writes a checkpoint's files from several ranks in parallel, with each tensor whole in one file.

The data comes from a snapshot, the copy of the training state in the ranks' host memory. Rank 0
assigns the files to the ranks. Each rank fetches the shards that it lacks from the others by RPC.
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
    """Writes this rank's files of a checkpoint, and on rank 0 assigns files to the other ranks.

    `checkpoints` is this worker's path to the run's folder of checkpoints.
    """

    def __init__(self, peer_rpc: PeerRpc, checkpoints: Files, guard: Callable[[], None]) -> None:
        self._peer_rpc, self._checkpoints, self._guard = peer_rpc, checkpoints, guard
        self._write_lock = threading.Lock()
        # Maps each generation of workers to its ranks that can reach the storage.
        self._writer_ranks: dict[int, list[int]] = {}
        peer_rpc.handlers |= {"write": self._handle_write, "sees": self._sees_marker}

    def write(
        self, call: PeerCall, snapshot: SnapshotId, contents: CheckpointContents, folder: Files
    ) -> ManifestEntries:
        """On rank 0, write a checkpoint's files with the other ranks' help.

        Return each file's size and checksum, for the manifest.
        """
        if snapshot.generation not in self._writer_ranks:
            self._writer_ranks[snapshot.generation] = self._find_writer_ranks(
                call, snapshot.buffer_count, folder
            )
        files_by_rank = assign_files(
            contents, folder, self._writer_ranks[snapshot.generation], _sole_owner
        )
        with ThreadPoolExecutor(len(files_by_rank), "raytrainer-writer") as threads:
            futures = [
                threads.submit(self._request_write, rank, snapshot, folder.name, files)
                for rank, files in files_by_rank.items()
                if rank and files
            ]
            entries = self._write_files(folder, files_by_rank[0])
            for future in futures:
                entries |= future.result()
        return entries

    def wait(self) -> None:
        """Wait until this worker has finished any files that it is writing for rank 0."""
        with self._write_lock:
            pass

    def _find_writer_ranks(self, call: PeerCall, workers: int, folder: Files) -> list[int]:
        """Return the ranks that share rank 0's checkpoint folder, and so can help to write it.

        Rank 0 writes a marker file, and asks each rank whether it sees the file. Under a launcher
        such as torchrun, one local path may be a different disk on each machine.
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
        """Return whether this worker shares rank 0's storage, by looking for the file `marker`."""
        with contextlib.suppress(OSError, CheckpointError):
            return (self._checkpoints.with_short_retries() / folder).exists(marker)
        return False

    def _request_write(
        self, rank: int, snapshot: SnapshotId, folder: str, files: FileAssignment
    ) -> ManifestEntries:
        """Have `rank` write some checkpoint files, and return their sizes and checksums."""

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
        """Write the checkpoint files that rank 0 asks for, and return their sizes and checksums."""

        def decode_range(encoded: Any) -> ByteRange:
            if isinstance(encoded, bytes):
                return ByteRange.of(encoded)
            owner, offset, length = encoded
            return ByteRange(RemoteBuffer(call, snapshot, owner, owner), offset, length)

        with self._write_lock, self._peer_rpc.connect() as call:
            if snapshot.generation != self._peer_rpc.generation:
                raise GroupBrokenError(
                    "A newer generation of workers has already listed the storage"
                )
            files = {name: list(map(decode_range, ranges)) for name, ranges in request.items()}
            try:
                return self._write_files(self._checkpoints / folder, files)
            except Exception as error:
                if isinstance(error.__cause__, OSError):
                    raise
                # The storage is not at fault: this worker was replaced, or its node is leaving.
                raise GroupBrokenError(str(error)) from None

    def _write_files(self, folder: Files, files: FileAssignment) -> ManifestEntries:
        """Write checkpoint files, each given as byte ranges, and return sizes and checksums."""
        entries: ManifestEntries = {}
        for name, extents in files.items():
            entries |= write_file(folder, name, partial(read_chunks, extents), self._guard)
        with wrap_storage_errors(folder, "write the checkpoint"):
            folder.sync_folders(files)
        return entries


def _sole_owner(tensor: LazyTensor) -> int | None:
    """Return the rank that has a whole tensor in host memory, or None if the tensor is sharded."""
    sources = (source for source, _, length in tensor.extents if length)
    owners = {source.owner if isinstance(source, RemoteBuffer) else 0 for source in sources} or {0}
    return owners.pop() if len(owners) == 1 else None
