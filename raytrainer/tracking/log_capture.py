"""Captures a process's log records, prints and warnings for the run's log and the display."""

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

# These libraries log about raytrainer's infrastructure, not about the user's training.
_IGNORED_LIBRARIES = ("ray", "mlflow", "alembic", "urllib3", "botocore", "sqlalchemy")
_DATAGRAM_BYTES = 1 << 16
_MAX_DATAGRAMS_PER_DRAIN = 1024
_stderr_lock = threading.Lock()  # All threads share the descriptor of standard error.


class _ForwardingHandler(logging.Handler):
    """Forwards log records to a callback, except those of libraries such as Ray and MLflow."""

    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self._sink = sink

    def emit(self, record: logging.LogRecord) -> None:
        # A relayed record comes from a worker, and is in the run's log already.
        is_ignored = record.name.partition(".")[0] in _IGNORED_LIBRARIES
        if not is_ignored and not hasattr(record, "relayed"):
            try:
                self._sink(record.levelname, self.format(record))
            except Exception:
                self.handleError(record)


@contextlib.contextmanager
def copying_logs(sink: Sink, level: int | None = None) -> Iterator[None]:
    """Copy the root logger's records to `sink` inside the block.

    If `level` is given, the root logger is set to that level until the block ends.
    """
    root, handler = logging.getLogger(), _ForwardingHandler(sink)
    previous_level = root.level
    root.addHandler(handler)
    if level is not None:
        root.setLevel(level)
    try:
        yield
    finally:
        root.removeHandler(handler)
        if level is not None:
            root.setLevel(previous_level)


class _LineStream(io.TextIOBase):
    """Passes each complete line of text to a callback. A carriage return restarts the line."""

    encoding = "utf-8"

    def __init__(self, sink: Sink, original: Any) -> None:
        self._sink, self._original = sink, original
        self._partial_line = ""
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # Another thread may have held the lock at the fork.
            self._pid, self._partial_line, self._lock = os.getpid(), "", threading.RLock()
        with self._lock:
            *lines, rest = (self._partial_line + text).replace("\r\n", "\n").split("\n")
            self._partial_line = rest.rsplit("\r", 1)[-1][: validation.TEXT_LENGTH]
            for line in lines:
                self._sink("PRINT", line.rsplit("\r", 1)[-1])
        return len(text)

    def fileno(self) -> int:
        return int(self._original.fileno())

    def finish(self) -> None:
        """Flush printed text that lacks a final newline, by passing it on as a complete line."""
        if self._partial_line:
            self.write("\n")


class ForkRelay:
    """Relays the output of forked processes, such as DataLoader workers, to their parent's log."""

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
    def relaying_to(self, sink: Sink) -> Iterator[Sink]:
        """Yield a function that passes output lines to `sink`, even if called in a forked child.

        A child's lines travel to this process over a socket, and `sink` is called in this process.
        """
        self._sink = sink
        try:
            yield self._send
        finally:
            self._drain()

    def _send(self, level: str, text: str) -> None:
        """Pass a line of output to the parent's log, over a socket if this is a forked child."""
        if os.getpid() == self._pid:
            self._sink(level, text)
            return
        with contextlib.suppress(OSError):
            self._writer.send(f"{level}\n{text}".encode(errors="replace")[:_DATAGRAM_BYTES])

    def _listen(self) -> None:
        """Run the thread that passes forked children's output to the parent's log on arrival."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            while selector.select():
                self._drain()

    def _drain(self) -> None:
        """Read the output lines that forked children have sent, and write them to the parent's log.

        One call reads a limited number of lines, since a child may print without end.
        """
        with self._lock, contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_DATAGRAMS_PER_DRAIN):  # A process may print without end.
                message = self._reader.recv(_DATAGRAM_BYTES).decode(errors="replace")
                self._sink(*message.split("\n", 1))


@contextlib.contextmanager
def capturing_prints(sink: Sink) -> Iterator[None]:
    """Redirect prints and Python warnings to `sink` inside the block."""

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        sink("WARNING", f"{category.__name__}: {message} ({location[0]}:{location[1]})")

    out, err = _LineStream(sink, sys.stdout), _LineStream(sink, sys.stderr)
    previous_show, warnings.showwarning = warnings.showwarning, show_warning  # type: ignore[assignment]
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        warnings.showwarning = previous_show
        out.finish()
        err.finish()


@contextlib.contextmanager
def filtering_stderr(phrase: bytes) -> Iterator[None]:
    """Filter lines that contain `phrase` out of standard error, including those from C code.

    The other lines appear when the block ends.
    """
    with _stderr_lock, tempfile.TemporaryFile() as captured, open(os.dup(2), "wb") as original:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            captured.seek(0)
            original.writelines(line for line in captured if phrase not in line)
