"""One worker's depot, which outlives its groups, and its lines to the others by their ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from raytrainer.comm.depot import PeerAddress, PeerClient, PeerServer
from raytrainer.comm.group import ProcessGroup

Call = Callable[..., Any]  # From a rank, a handler's name and its arguments.


class PeerRpc:
    def __init__(self) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.group, self.generation = ProcessGroup(), 0
        self._depot: PeerServer | None = None
        self._addresses: list[PeerAddress] = []

    def seat(self, group: ProcessGroup, generation: int) -> None:
        self.group, self.generation, self._addresses = group, generation, []

    def open(self) -> None:
        """All call this, before any calls another. A run that never does opens no port."""
        if self.group.size > 1 and not self._addresses:
            self._depot = self._depot or PeerServer(self.group.host, self.handlers)
            self._addresses = self.group.gather(self._depot.address)

    @contextlib.contextmanager
    def calls(self) -> Iterator[Call]:
        """For one thread. A call to a worker that is lost raises `GroupBrokenError`."""
        group = self.group
        lines = [PeerClient(address, group.check) for address in self._addresses]

        def call(rank: int, name: str, *arguments: Any) -> Any:
            if rank == group.rank:
                return self.handlers[name](*arguments)
            return lines[rank].call(name, *arguments)

        try:
            yield call
        finally:
            for line in lines:
                line.close()

    def close(self) -> None:
        if self._depot is not None:
            self._depot.close()
