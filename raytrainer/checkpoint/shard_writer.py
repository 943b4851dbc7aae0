"""Has the workers write a snapshot's files, each tensor whole by one of them.

Worker 0 deals the files out. Each writer reads the rows that it lacks from the others' shelves.
"""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, Share, deal
from raytrainer.checkpoint.peer_rpc import Call, PeerRpc
from raytrainer.checkpoint.staging import RemoteBuffer, SnapshotId
from raytrainer.checkpoint.store import Entries, write_file
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import CheckpointError
from raytrainer.serialization.lazy_tensor import ByteRange, LazyTensor, read_chunks
from raytrainer.storage.files import Files, wrap_storage_errors

# By file, its runs of bytes: as they are, or as an owner with an offset and a length on its shelf.
_Orders = dict[str, list[bytes | tuple[int, int, int]]]


class ShardWriter:
    """`checkpoints` is their folder, as this worker reaches it."""

    def __init__(self, board: PeerRpc, checkpoints: Files, guard: Callable[[], None]) -> None:
        self._board, self._checkpoints, self._guard = board, checkpoints, guard
        self._writing = threading.Lock()
        self._able: dict[int, list[int]] = {}  # By generation, the ranks that reach the storage.
        board.handlers |= {"write": self._obey, "sees": self._sees}

    def write(
        self, call: Call, label: SnapshotId, contents: CheckpointContents, folder: Files
    ) -> Entries:
        """On worker 0."""
        if label.generation not in self._able:
            self._able[label.generation] = self._find_able(call, label.shelves, folder)
        shares = deal(contents, folder, self._able[label.generation], _holder)
        with ThreadPoolExecutor(len(shares), "raytrainer-writer") as threads:
            others = [
                threads.submit(self._order, rank, label, folder.name, share)
                for rank, share in shares.items()
                if rank and share
            ]
            entries = self._write(folder, shares[0])
            for each in others:
                entries |= each.result()
        return entries

    def wait(self) -> None:
        with self._writing:
            pass

    def _find_able(self, call: Call, workers: int, folder: Files) -> list[int]:
        """Under a launcher, a local path may be another disk on each machine."""
        if workers == 1:
            return [0]
        mark = f".reserved-{uuid.uuid4().hex}"
        with wrap_storage_errors(folder, "write the checkpoint"):
            folder.write(mark, b"", guard=self._guard)
            able = [rank for rank in range(1, workers) if call(rank, "sees", folder.name, mark)]
            folder.remove(mark)
        return [0, *able]

    def _sees(self, folder: str, mark: str) -> bool:
        with contextlib.suppress(OSError, CheckpointError):
            return (self._checkpoints.with_short_retries() / folder).exists(mark)
        return False

    def _order(self, rank: int, label: SnapshotId, folder: str, share: Share) -> Entries:
        def told(extent: ByteRange) -> Any:
            source, offset, length = extent
            shelved = isinstance(source, RemoteBuffer)
            return (source.owner, offset, length) if shelved else bytes(source.read(offset, length))  # type: ignore[attr-defined]

        orders = {name: list(map(told, extents)) for name, extents in share.items()}
        with self._board.calls() as call:
            entries: Entries = call(rank, "write", label, folder, orders)
        return entries

    def _obey(self, label: SnapshotId, folder: str, orders: _Orders) -> Entries:
        def extent(run: Any) -> ByteRange:
            if isinstance(run, bytes):
                return ByteRange.of(run)
            return ByteRange(RemoteBuffer(call, label, run[0], run[0]), *run[1:])

        with self._writing, self._board.calls() as call:
            if label.generation != self._board.generation:
                raise GroupBrokenError("The next group has looked at the storage already")
            share = {name: list(map(extent, runs)) for name, runs in orders.items()}
            try:
                return self._write(self._checkpoints / folder, share)
            except Exception as error:
                if isinstance(error.__cause__, OSError):
                    raise
                # Not the storage: this worker has been replaced, or its node is going.
                raise GroupBrokenError(str(error)) from None

    def _write(self, folder: Files, share: Share) -> Entries:
        entries: Entries = {}
        for name, extents in share.items():
            entries |= write_file(folder, name, partial(read_chunks, extents), self._guard)
        return entries


def _holder(tensor: LazyTensor) -> int | None:
    sources = (source for source, _, length in tensor.extents if length)
    owners = {source.owner if isinstance(source, RemoteBuffer) else 0 for source in sources} or {0}
    return owners.pop() if len(owners) == 1 else None
