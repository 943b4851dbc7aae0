"""Lets workers call each other over TCP, beside the training's collectives.

All ranks must enter a collective at once and in one order. A peer server answers on threads of its
own instead, so these calls need no common order.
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

_HEADER = struct.Struct("<?Q")  # Whether the body is pickled, and its length.
_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 10.0
_PING_SECONDS = 2.0
PeerCall = Callable[..., Any]  # Takes a rank, a handler's name and its arguments.


class PeerAddress(NamedTuple):
    """Holds a peer server's host and port, and the key that callers must present."""

    host: str
    port: int
    key: bytes  # Nothing is read from a caller that does not know it.


class PeerServer:
    """Answers `PeerClient.call(name, ...)` with `handlers[name](...)`, without copying bytes."""

    def __init__(self, host: str, handlers: Mapping[str, Callable[..., Any]]) -> None:
        family = socket.getaddrinfo(host, 0)[0][0]
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._handlers = handlers
        self._open_sockets, self._closed = {self._listener}, threading.Event()
        self.address = PeerAddress(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        _start_thread(self._accept)

    def close(self) -> None:
        """Stop accepting connections, and end the open ones."""
        self._closed.set()
        for connection in list(self._open_sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # This wakes its thread, which closes it.

    def _accept(self) -> None:
        """Accept connections until the server is closed, and serve each on its own thread."""
        with self._listener:
            while not self._closed.is_set():
                try:
                    _start_thread(self._serve_connection, self._listener.accept()[0])
                except OSError:  # The listener is closed, or short of descriptors for a moment.
                    self._closed.wait(0.05)

    def _serve_connection(self, caller: socket.socket) -> None:
        """Check a caller's key, and answer its calls until it disconnects."""
        self._open_sockets.add(caller)
        with caller, contextlib.suppress(OSError):
            caller.settimeout(None)  # The user's code may have set a default timeout.
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            key = self.address.key
            is_authenticated = hmac.compare_digest(
                bytes(_receive_exactly(caller, len(key), _raise_no_answer)), key
            )
            while is_authenticated:
                name, arguments = _receive(caller, _raise_no_answer)
                try:
                    answer = None if name == "ping" else self._handlers[name](*arguments)
                except (Exception, GroupBrokenError) as error:
                    answer = error
                _send(caller, answer)
                del answer
        self._open_sockets.discard(caller)


class PeerClient:
    """Calls one peer server, from one thread at a time.

    A call may take any time. `check` raises once some worker is lost; from then on a call is waited
    for only while its server still answers pings.
    """

    def __init__(self, address: PeerAddress, check: Callable[[], None]) -> None:
        self._address, self._check = address, check
        self._socket: socket.socket | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        """Run a handler on the server, and return its result or raise its error.

        Raises:
            GroupBrokenError: The server cannot be reached.
        """
        try:
            connection = self._socket = self._socket or self._connect(_ANSWER_SECONDS)
            connection.settimeout(_ANSWER_SECONDS)
            _send(connection, (name, arguments))
            connection.settimeout(_POLL_SECONDS)
            answer = _receive(connection, self._check_server_alive)
        except OSError as error:
            host, port, _ = self._address
            raise GroupBrokenError(f"Cannot reach the worker at {host}:{port}: {error}") from None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self) -> None:
        """Close the connection, if one was opened."""
        if self._socket is not None:
            self._socket.close()

    def _check_server_alive(self) -> None:
        """Raise if some worker is lost and the server does not answer a ping either."""
        try:
            self._check()
        except GroupBrokenError:
            with self._connect(_PING_SECONDS) as connection:
                _send(connection, ("ping", ()))
                _receive(connection, _raise_no_answer)

    def _connect(self, seconds: float) -> socket.socket:
        """Open a connection to the server, and send its key."""
        connection = socket.create_connection(self._address[:2], seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self._address.key)
        return connection


def _send(connection: socket.socket, value: Any) -> None:
    """Send one message: bytes as they are, and any other value pickled."""
    pickled = not isinstance(value, bytes | memoryview)
    body = pickle.dumps(value) if pickled else value
    connection.sendall(_HEADER.pack(pickled, len(body)))
    connection.sendall(body)


def _receive(connection: socket.socket, check: Callable[[], None]) -> Any:
    """Receive one message, and call `check` at each timeout."""
    pickled, length = _HEADER.unpack(_receive_exactly(connection, _HEADER.size, check))
    body = _receive_exactly(connection, length, check)
    return pickle.loads(body) if pickled else body


def _receive_exactly(
    connection: socket.socket, length: int, check: Callable[[], None]
) -> memoryview:
    """Receive exactly `length` bytes, and call `check` at each timeout."""
    rest = buffer = np.empty(length, np.uint8).data
    while rest:
        try:
            if not (count := connection.recv_into(rest)):
                raise ConnectionError("it has hung up")
            rest = rest[count:]
        except TimeoutError:
            check()
    return buffer


def _raise_no_answer() -> None:
    """Raise `ConnectionError`, for a read that must not go on after a timeout."""
    raise ConnectionError("it does not answer")


def _start_thread(call: Callable[..., None], *arguments: Any) -> None:
    """Run a function on a new daemon thread."""
    threading.Thread(target=call, args=arguments, name="raytrainer-peer", daemon=True).start()


class PeerRpc:
    """Owns a worker's peer server, which outlives generations, and calls other workers by rank."""

    def __init__(self) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.group, self.generation = ProcessGroup(), 0
        self._server: PeerServer | None = None
        self._addresses: list[PeerAddress] = []

    def set_group(self, group: ProcessGroup, generation: int) -> None:
        """Switch to a new generation's process group, and forget the old addresses."""
        self.group, self.generation, self._addresses = group, generation, []

    def all_gather_addresses(self) -> None:
        """Start the server, and learn the other ranks' addresses. This is a collective.

        It must precede any call to another rank. A run that never needs it opens no port.
        """
        if self.group.size > 1 and not self._addresses:
            self._server = self._server or PeerServer(self.group.host, self.handlers)
            self._addresses = self.group.all_gather_object(self._server.address)

    @contextlib.contextmanager
    def connect(self) -> Iterator[PeerCall]:
        """Yield a function with which one thread can call a handler on any rank.

        A call to a worker that is lost raises `GroupBrokenError`.
        """
        group = self.group
        clients = [PeerClient(address, group.raise_if_aborted) for address in self._addresses]

        def call(rank: int, name: str, *arguments: Any) -> Any:
            if rank == group.rank:
                return self.handlers[name](*arguments)
            return clients[rank].call(name, *arguments)

        try:
            yield call
        finally:
            for client in clients:
                client.close()

    def close(self) -> None:
        """Close this worker's peer server, if it was started."""
        if self._server is not None:
            self._server.close()
