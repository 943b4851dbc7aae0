"""Gives access to the driver's disk from another machine, through Ray tasks on its node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.storage.files import CHUNK_BYTES, Data, Files, Stream


def _operate(files: Files, operation: str, arguments: tuple[Any, ...]) -> Any:
    """Call a method of `files` by name, and return its result or its exception."""
    try:
        return getattr(files, operation)(*arguments)
    except Exception as error:
        return error  # Ray would wrap a raised error in one of its own.


def _hash(files: Files, name: str) -> Iterator[Any]:
    """Yield the results of `files.running_sha256`, and then its exception if it raises one."""
    try:
        yield from files.running_sha256(name)
    except Exception as error:
        yield error


def _batched(data: Data | Stream) -> Iterator[Data]:
    """Yield the bytes of `data`, concatenating small chunks until they reach `CHUNK_BYTES`."""
    small: list[Data] = []
    size = 0
    for chunk in data() if callable(data) else [data]:
        small.append(chunk)
        if (size := size + len(chunk)) >= CHUNK_BYTES:
            yield b"".join(small)
            small, size = [], 0
    yield b"".join(small)


@dataclass(frozen=True)
class RemoteDriverFiles(Files):
    """Accesses a folder on the driver's disk from another machine, one Ray task per operation."""

    node: str = ""

    def read(self, name: str, limit: int | None = None) -> bytes:
        return bytes(self._relay("read", name, limit))

    def read_range(self, name: str, offset: int, length: int) -> Data:
        return bytes(self._relay("read_range", name, offset, length))

    def size(self, name: str) -> int:
        return int(self._relay("size", name))

    def running_sha256(self, name: str) -> Iterator[str]:
        for reference in self._launch(_hash_task, name):
            yield _result_of(reference)

    def copy_id(self, name: str) -> str:
        return str(self._relay("copy_id", name))

    def write(
        self,
        name: str,
        data: Data | Stream,
        *,
        guard: Callable[[], None] = lambda: None,
        sync_folder: bool = True,
    ) -> None:
        """Write a file on the driver's disk, sending `data` in chunks through Ray's object store.

        Ray spills the chunks that do not fit in memory. `guard` may raise to prevent the write.
        """
        chunks = [ray.put(np.frombuffer(chunk, np.uint8)) for chunk in _batched(data)]
        guard()
        self._relay("write", name, partial(map, ray.get, chunks))

    def sync_folders(self, names: Iterable[str]) -> None:
        """Do nothing, since each relayed write has synced its own folder."""

    def list_names(self, name: str = "") -> list[str]:
        return list(self._relay("list_names", name))

    def exists(self, name: str = "") -> bool:
        return bool(self._relay("exists", name))

    def is_folder(self) -> bool:
        return bool(self._relay("is_folder"))

    def remove(self, name: str) -> None:
        self._relay("remove", name)

    def _relay(self, operation: str, *arguments: Any) -> Any:
        """Run the named `Files` method on the driver's node, and return its result."""
        return _result_of(self._launch(_task, operation, arguments))

    def _launch(self, task: Any, *arguments: Any) -> Any:
        """Start a Ray task on the driver's node, with the folder as that node sees it."""
        on_node = NodeAffinitySchedulingStrategy(self.node, soft=False)
        files = Files(self.fs, self.root, self.uri)
        return task.options(scheduling_strategy=on_node).remote(files, *arguments)


def _result_of(reference: Any) -> Any:
    """Fetch what a task has returned, and raise it if it is an exception."""
    if isinstance(result := ray.get(reference), Exception):
        raise result
    return result


_task: Any = ray.remote(num_cpus=0)(_operate)
_hash_task: Any = ray.remote(num_cpus=0)(_hash)


def reachable_files(files: Files, node: str) -> Files:
    """Return a `Files` through which this process can access the files of a driver on `node`."""
    if files.in_object_store or ray.get_runtime_context().get_node_id() == node:
        return files
    return RemoteDriverFiles(files.fs, files.root, files.uri, node=node)
