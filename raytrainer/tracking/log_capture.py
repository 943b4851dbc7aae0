"""Copies of a process's log records and prints, for `experiment.log` and the display."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import selectors
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from raytrainer.utils import validation

Sink = Callable[[str, str], None]  # (level, text)

# Libraries whose chatter is about our own plumbing rather than about the user's training.
_PLUMBING = ("ray", "mlflow", "alembic", "urllib3", "botocore", "sqlalchemy")
_DATAGRAM_BYTES = 1 << 16
_QUEUED_DATAGRAMS = 1024
_redirecting = threading.Lock()  # All threads share the descriptor of standard error.


class _ForwardingHandler(logging.Handler):
    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self._sink = sink

    def emit(self, record: logging.LogRecord) -> None:
        # A relayed record is a worker's, which the run's log has already.
        if record.name.partition(".")[0] not in _PLUMBING and not hasattr(record, "relayed"):
            try:
                self._sink(record.levelname, self.format(record))
            except Exception:
                self.handleError(record)


@contextlib.contextmanager
def copying_logs(sink: Sink, level: int | None = None) -> Iterator[None]:
    """Copy the records that reach the root logger. Levels stay as they are, unless given."""
    root, handler = logging.getLogger(), _ForwardingHandler(sink)
    before = root.level
    root.addHandler(handler)
    if level is not None:
        root.setLevel(level)
    try:
        yield
    finally:
        root.removeHandler(handler)
        if level is not None:
            root.setLevel(before)


class _Lines(io.TextIOBase):
    """A stream that hands over whole lines. A carriage return starts its line anew."""

    encoding = "utf-8"

    def __init__(self, sink: Sink, original: Any) -> None:
        self._sink, self._original = sink, original
        self._partial = ""
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # Another thread may have held the lock at the fork.
            self._pid, self._partial, self._lock = os.getpid(), "", threading.RLock()
        with self._lock:
            *lines, rest = (self._partial + text).replace("\r\n", "\n").split("\n")
            self._partial = rest.rsplit("\r", 1)[-1][: validation.TEXT_LENGTH]
            for line in lines:
                self._sink("PRINT", line.rsplit("\r", 1)[-1])
        return len(text)

    def fileno(self) -> int:
        return int(self._original.fileno())

    def finish(self) -> None:
        if self._partial:
            self.write("\n")


class ForkRelay:
    """Carries the lines of forked processes, such as a loader's, to a sink in their parent."""

    def __init__(self) -> None:
        self._sink: Sink = lambda level, text: None
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _DATAGRAM_BYTES)
        self._writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _DATAGRAM_BYTES)
        self._reader.setblocking(False)
        self._writer.settimeout(5)  # The parent may have died.
        threading.Thread(target=self._listen, name="raytrainer-prints", daemon=True).start()

    @contextlib.contextmanager
    def into(self, sink: Sink) -> Iterator[Sink]:
        """Yield a sink that also works in processes that are forked from this one."""
        self._sink = sink
        try:
            yield self._send
        finally:
            self._drain()

    def _send(self, level: str, text: str) -> None:
        if os.getpid() == self._pid:
            self._sink(level, text)
            return
        with contextlib.suppress(OSError):
            self._writer.send(f"{level}\n{text}".encode(errors="replace")[:_DATAGRAM_BYTES])

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            while selector.select():
                self._drain()

    def _drain(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            for _ in range(_QUEUED_DATAGRAMS):  # A process may print without end.
                message = self._reader.recv(_DATAGRAM_BYTES).decode(errors="replace")
                self._sink(*message.split("\n", 1))


@contextlib.contextmanager
def capturing_prints(sink: Sink) -> Iterator[None]:
    """Send prints and warnings to `sink` instead of the process's own streams."""

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        sink("WARNING", f"{category.__name__}: {message} ({where[0]}:{where[1]})")

    out, err = _Lines(sink, sys.stdout), _Lines(sink, sys.stderr)
    before, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        warnings.showwarning = before
        out.finish()
        err.finish()


@contextlib.contextmanager
def hiding_native_lines(words: bytes) -> Iterator[None]:
    """Hold back standard error, C code's too, then pass on all lines but those with `words`."""
    with _redirecting, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            held.seek(0)
            original.writelines(line for line in held if words not in line)
