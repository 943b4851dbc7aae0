"""Compares a checkpoint's files with their checksums, in one process or divided among the ranks."""

from __future__ import annotations

import contextlib
import heapq
import queue
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

from raytrainer.checkpoint.store import MANIFEST, STATE, manifest_of, open_checkpoint, verify_file
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.read_sync import sync_reads
from raytrainer.errors import CheckpointError
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.storage.read_progress import on_read_progress, report_read_progress

_THREADS = 8


class Verdict(NamedTuple):
    """Holds what one rank knows once the ranks have verified a checkpoint together."""

    folder: Files | None  # Where this rank may read, or None if it must read through rank 0.
    error: CheckpointError | None  # On rank 0, why the checkpoint cannot be used.


def sync_verification(
    group: ProcessGroup, folder: Files | None, manifest: dict[str, Any], names: Sequence[str]
) -> Verdict:
    """Verify the files `names` of a checkpoint on the ranks that read it. This is a collective.

    `folder` is this rank's path to the checkpoint, or None if the rank reads nothing. One path may
    lead to a different copy on each machine, so the ranks that see the same copy divide all files
    between them. Only rank 0's copy decides whether the checkpoint is damaged.
    """
    copies = group.all_gather_object(_identify_copy(folder, manifest, is_known=group.rank == 0))
    own = copies[group.rank]
    peers = [rank for rank, copy in enumerate(copies) if copy == own and own is not None]
    errors: dict[str, CheckpointError] = {}
    with sync_reads(group):
        if folder is not None and peers:
            sizes = {name: manifest["files"][name]["size"] for name in names}
            share = divide_files(sizes, len(peers))[peers.index(group.rank)]
            errors = find_errors(folder, manifest, share)
    failed_by_rank = group.all_gather_object(list(errors))
    failed = {name for rank in peers for name in failed_by_rank[rank]}
    if not any(failed_by_rank):
        return Verdict(folder if peers else None, None)
    with sync_reads(group):
        if group.rank != 0 or folder is None:
            return Verdict(folder if peers and not failed else None, None)
        # The fault may lie with another rank's access to the storage, and not with the file.
        for name in filter(failed.__contains__, names):
            if error := errors.get(name) or find_errors(folder, manifest, [name]).get(name):
                return Verdict(None, error)
        return Verdict(folder, None)


def divide_files(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Divide files into `count` lists with about equal total sizes."""
    shares: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load, index = loads[0]
        shares[index].append(name)
        heapq.heapreplace(loads, (load + sizes[name], index))
    return shares


def find_errors(
    folder: Files, manifest: Mapping[str, Any], names: Sequence[str]
) -> dict[str, CheckpointError]:
    """Return, in order, an error for each of these files that is unreadable or fails its checksum.

    The files are hashed on other threads, whose progress is reported on the calling thread.
    """
    events, is_cancelled = queue.SimpleQueue[bool](), threading.Event()

    def pass_progress_on() -> None:
        if is_cancelled.is_set():
            raise CancelledError
        events.put(False)

    def verify(name: str) -> CheckpointError | None:
        try:
            with on_read_progress(pass_progress_on):
                verify_file(folder, name, manifest["files"][name])
        except CheckpointError as error:
            return error
        finally:
            events.put(True)
        return None

    threads = ThreadPoolExecutor(_THREADS, "raytrainer-verify")
    try:
        futures, unfinished = [threads.submit(verify, name) for name in names], len(names)
        while unfinished:
            unfinished -= events.get()
            report_read_progress()
        errors = zip(names, (future.result() for future in futures), strict=True)
        return {name: error for name, error in errors if error is not None}
    finally:
        is_cancelled.set()
        threads.shutdown(cancel_futures=True)


def _identify_copy(folder: Files | None, manifest: dict[str, Any], *, is_known: bool) -> str | None:
    """Return a name that is equal on the ranks that see the same copy of a checkpoint.

    Return None if this rank cannot see the checkpoint. `is_known` says that `manifest` was read
    from `folder`, so that the result must be a name.
    """
    if folder is None:
        return None
    with contextlib.suppress(CheckpointError), wrap_storage_errors(folder, "read"):
        if is_known or manifest_of(open_checkpoint(folder.with_short_retries())) == manifest:
            return f"{folder.copy_id(MANIFEST)} {folder.copy_id(STATE)}"
    return "unique" if is_known else None
