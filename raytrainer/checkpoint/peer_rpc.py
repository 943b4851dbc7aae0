"""Lets workers make RPCs to each other over TCP, independently of the training's collectives.

All ranks must enter collectives together and in the same order. RPCs need no common order, because
each worker's server answers them on its own threads.
"""

from __future__ import annotations

import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup

_HEADER = struct.Struct("<?Q")  # Whether the body is pickled, and its length.
_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 10.0
_PING_SECONDS = 2.0
# A server ends a connection on which the next block of a message takes longer than this to pass.
_CALLER_SECONDS = 30.0
_BLOCK_BYTES = 1 << 20
PeerCall = Callable[..., Any]  # Takes a rank, a handler's name and its arguments.


class PeerAddress(NamedTuple):
    """Holds the host and port of a worker's RPC server, and the secret that callers must send."""

    host: str
    port: int
    key: bytes  # Nothing is read from a caller that does not know it.


class PeerServer:
    """Answers other workers' RPCs by calling `handlers[name](...)`.

    A result that is bytes is sent as it is, without being pickled or copied. Each connection has a
    thread, and is ended if its caller is idle, or too slow in sending or reading. The client then
    connects again and repeats its request, so a handler must be safe to run twice.
    """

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
        """Authenticate a caller by the server's secret, and answer RPCs while it sends any."""
        self._open_sockets.add(caller)
        with caller, contextlib.suppress(OSError):
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            key, read = self.address.key, partial(_read_within, caller, _CALLER_SECONDS)
            is_authenticated = hmac.compare_digest(bytes(read(len(key))), key)
            while is_authenticated and not self._closed.is_set():
                name, arguments = _receive(read)
                try:
                    answer = None if name == "ping" else self._handlers[name](*arguments)
                except (Exception, GroupBrokenError) as error:
                    answer = error
                _send(caller, _CALLER_SECONDS, answer)
                del answer
        self._open_sockets.discard(caller)


class PeerClient:
    """Makes RPCs to one other worker's server, from one thread at a time.

    An RPC has no timeout. `check` is a function that raises once any worker of the run is lost.
    From then on, the client waits for an answer only as long as this server still answers pings.
    """

    def __init__(self, address: PeerAddress, check: Callable[[], None]) -> None:
        self._address, self._check = address, check
        self._socket: socket.socket | None = None

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the RPC handler `name` on the other worker, and return the handler's result.

        An exception in the handler is raised again in this thread.

        Raises:
            GroupBrokenError: The other worker cannot be reached.
        """
        try:
            try:
                answer = self._request(name, arguments)
            except ConnectionError:  # The server ends a connection that has been idle.
                self.close()
                answer = self._request(name, arguments)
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
            self._socket = None

    def _request(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """Send one request, connecting first if needed, and return the server's answer."""
        connection = self._socket = self._socket or self._connect(_ANSWER_SECONDS)
        _send(connection, _ANSWER_SECONDS, (name, arguments))
        return _receive(partial(_read_while_alive, connection, self._check_server_alive))

    def _check_server_alive(self) -> None:
        """If the run has lost any worker, ping this client's server, and raise on no answer."""
        try:
            self._check()
        except GroupBrokenError:
            with self._connect(_PING_SECONDS) as connection:
                _send(connection, _PING_SECONDS, ("ping", ()))
                _receive(partial(_read_within, connection, _PING_SECONDS))

    def _connect(self, seconds: float) -> socket.socket:
        """Open a connection to the other worker's RPC server, and authenticate with its secret."""
        connection = socket.create_connection(self._address[:2], seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self._address.key)
        return connection


def _send(connection: socket.socket, seconds: float, value: Any) -> None:
    """Send one message: bytes as they are, and any other value pickled.

    Raises `TimeoutError` if a block of the message takes longer than `seconds`.
    """
    pickled = not isinstance(value, bytes | memoryview)
    body = memoryview(pickle.dumps(value) if pickled else value)
    connection.settimeout(seconds)
    connection.sendall(_HEADER.pack(pickled, len(body)))
    for start in range(0, len(body), _BLOCK_BYTES):
        connection.sendall(body[start : start + _BLOCK_BYTES])


def _receive(read: Callable[[int], memoryview]) -> Any:
    """Read one RPC message with `read(length)`, and return its unpickled value or its raw bytes."""
    pickled, length = _HEADER.unpack(read(_HEADER.size))
    body = read(length)
    return pickle.loads(body) if pickled else body


def _read_within(connection: socket.socket, seconds: float, length: int) -> memoryview:
    """Read exactly `length` bytes. Raise `TimeoutError` if a block takes longer than `seconds`."""
    buffer = np.empty(length, np.uint8).data
    for start in range(0, length, _BLOCK_BYTES):
        unfilled, deadline = buffer[start : start + _BLOCK_BYTES], time.monotonic() + seconds
        while unfilled:
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError("it does not answer")
            connection.settimeout(remaining)
            unfilled = _read_some(connection, unfilled)
    return buffer


def _read_while_alive(
    connection: socket.socket, check: Callable[[], None], length: int
) -> memoryview:
    """Read exactly `length` bytes. While none come, call `check`, which may raise to give up."""
    unfilled = buffer = np.empty(length, np.uint8).data
    connection.settimeout(_POLL_SECONDS)
    while unfilled:
        try:
            unfilled = _read_some(connection, unfilled)
        except TimeoutError:
            check()
    return buffer


def _read_some(connection: socket.socket, unfilled: memoryview) -> memoryview:
    """Read at least one byte into the start of `unfilled`, and return the rest of that buffer."""
    if not (count := connection.recv_into(unfilled)):
        raise ConnectionError("it has hung up")
    return unfilled[count:]


def _start_thread(call: Callable[..., None], *arguments: Any) -> None:
    """Run a function on a new daemon thread."""
    threading.Thread(target=call, args=arguments, name="raytrainer-peer", daemon=True).start()


class PeerRpc:
    """Owns this worker's RPC server, and makes RPCs to the other workers by rank.

    The server keeps running when workers join or leave.
    """

    def __init__(self) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.group, self.generation = ProcessGroup(), 0
        self._server: PeerServer | None = None
        self._addresses: list[PeerAddress] = []

    def set_group(self, group: ProcessGroup, generation: int) -> None:
        """Direct later RPCs to the ranks of a new process group, after workers join or leave.

        `generation` is the sequence number of the new set of workers. The old workers' RPC
        addresses are forgotten.
        """
        self.group, self.generation, self._addresses = group, generation, []

    def all_gather_addresses(self) -> None:
        """Start this worker's RPC server, and exchange server addresses with the other ranks.

        This is a collective, and must precede any RPC to another rank. A run that never calls it
        opens no port.
        """
        if self.group.size > 1 and not self._addresses:
            self._server = self._server or PeerServer(self.group.host, self.handlers)
            # The list is filled in place, since a `connect` block may be open.
            self._addresses += self.group.all_gather_object(self._server.address)

    @contextlib.contextmanager
    def connect(self) -> Iterator[PeerCall]:
        """Yield `call(rank, name, *arguments)`, which runs the RPC handler `name` on any rank.

        Only one thread may use the function. An RPC to a lost worker raises `GroupBrokenError`.
        """
        group, addresses, clients = self.group, self._addresses, dict[int, PeerClient]()

        def call(rank: int, name: str, *arguments: Any) -> Any:
            if rank == group.rank:
                return self.handlers[name](*arguments)
            if rank not in clients:
                clients[rank] = PeerClient(addresses[rank], group.raise_if_aborted)
            return clients[rank].call(name, *arguments)

        try:
            yield call
        finally:
            for client in clients.values():
                client.close()

    def close(self) -> None:
        """Close this worker's peer server, if it was started."""
        if self._server is not None:
            self._server.close()
