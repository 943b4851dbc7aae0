"""One worker's depot, which outlives its groups, and its lines to the others by their ranks.

Calls between workers that need no common order, so that they can run beside the training.

A collective must be entered by all at once. A depot answers on threads of its own instead.
"""

from __future__ import annotations

import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup

_HEAD = struct.Struct("<?Q")  # Whether the body is pickled, and its length.
_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 10.0
_PING_SECONDS = 2.0
Call = Callable[..., Any]  # From a rank, a handler's name and its arguments.


class PeerAddress(NamedTuple):
    host: str
    port: int
    key: bytes  # Nothing is read from a caller that does not know it.


class PeerServer:
    """Answers `PeerClient.call(name, ...)` with `handlers[name](...)`. Bytes are not copied."""

    def __init__(self, host: str, handlers: Mapping[str, Callable[..., Any]]) -> None:
        family = socket.getaddrinfo(host, 0)[0][0]
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._handlers = handlers
        self._open, self._closed = {self._listener}, threading.Event()
        self.address = PeerAddress(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        _in_background(self._accept)

    def close(self) -> None:
        self._closed.set()
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # This wakes its thread, which closes it.

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    _in_background(self._answer, self._listener.accept()[0])
                except OSError:  # It is closed, or short of descriptors for a moment.
                    self._closed.wait(0.05)

    def _answer(self, caller: socket.socket) -> None:
        self._open.add(caller)
        with caller, contextlib.suppress(OSError):
            caller.settimeout(None)  # Whatever default the user's code has set.
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            key = self.address.key
            known = hmac.compare_digest(bytes(_fill(caller, len(key), _give_up)), key)
            while known:
                name, arguments = _receive(caller, _give_up)
                try:
                    answer = None if name == "ping" else self._handlers[name](*arguments)
                except (Exception, GroupBrokenError) as error:
                    answer = error
                _send(caller, answer)
                del answer
        self._open.discard(caller)


class PeerClient:
    """To one depot, for one thread at a time. `check` raises once some worker is lost.

    A call may take any time. After a loss it is waited for only while its depot still answers.
    """

    def __init__(self, address: PeerAddress, check: Callable[[], None]) -> None:
        self._address, self._check = address, check
        self._socket: socket.socket | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            connection = self._socket = self._socket or self._connect(_ANSWER_SECONDS)
            connection.settimeout(_ANSWER_SECONDS)
            _send(connection, (name, arguments))
            connection.settimeout(_POLL_SECONDS)
            answer = _receive(connection, self._while_silent)
        except OSError as error:
            host, port, _ = self._address
            raise GroupBrokenError(f"Cannot reach the worker at {host}:{port}: {error}") from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    def _while_silent(self) -> None:
        try:
            self._check()
        except GroupBrokenError:
            with self._connect(_PING_SECONDS) as connection:
                _send(connection, ("ping", ()))
                _receive(connection, _give_up)

    def _connect(self, seconds: float) -> socket.socket:
        connection = socket.create_connection(self._address[:2], seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self._address.key)
        return connection


def _send(connection: socket.socket, value: Any) -> None:
    pickled = not isinstance(value, bytes | memoryview)
    body = pickle.dumps(value) if pickled else value
    connection.sendall(_HEAD.pack(pickled, len(body)))
    connection.sendall(body)


def _receive(connection: socket.socket, check: Callable[[], None]) -> Any:
    pickled, length = _HEAD.unpack(_fill(connection, _HEAD.size, check))
    body = _fill(connection, length, check)
    return pickle.loads(body) if pickled else body


def _fill(connection: socket.socket, length: int, check: Callable[[], None]) -> memoryview:
    rest = whole = np.empty(length, np.uint8).data
    while rest:
        try:
            if not (count := connection.recv_into(rest)):
                raise ConnectionError("it has hung up")
            rest = rest[count:]
        except TimeoutError:
            check()
    return whole


def _give_up() -> None:
    raise ConnectionError("it does not answer")


def _in_background(call: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=call, args=arguments, name="raytrainer-depot", daemon=True).start()


class PeerRpc:
    def __init__(self) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.group, self.generation = ProcessGroup(), 0
        self._depot: PeerServer | None = None
        self._addresses: list[PeerAddress] = []

    def seat(self, group: ProcessGroup, generation: int) -> None:
        self.group, self.generation, self._addresses = group, generation, []

    def all_gather_addresses(self) -> None:
        """All call this, before any calls another. A run that never does opens no port."""
        if self.group.size > 1 and not self._addresses:
            self._depot = self._depot or PeerServer(self.group.host, self.handlers)
            self._addresses = self.group.all_gather_object(self._depot.address)

    @contextlib.contextmanager
    def calls(self) -> Iterator[Call]:
        """For one thread. A call to a worker that is lost raises `GroupBrokenError`."""
        group = self.group
        lines = [PeerClient(address, group.raise_if_aborted) for address in self._addresses]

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
