"""The terminal itself: its size, its keys, and the prints that compete for it."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.segment import Segments
from rich.text import Text

from raytrainer.ui.display import give_up_on

Write = Callable[[str], Any]

_KEY = re.compile(r"\x1b[\[O][0-9;]*[ -~]|.", re.DOTALL)
_ARROWS = {"A": "up", "B": "down", "C": "right", "D": "left"}


class Terminal:
    """Standard output, as it was before we began to intercept it."""

    def __init__(self) -> None:
        self._stream, self._write = sys.stdout, sys.stdout.write
        self._console = Console(file=self._stream, force_terminal=True, force_jupyter=False)

    def size(self) -> tuple[int, int]:
        """Asked anew each time: `COLUMNS` and `LINES` do not follow a resize."""
        with contextlib.suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(self._stream.fileno())
            return columns or 80, lines or 24
        return 80, 24

    def encode(self, lines: Sequence[Text]) -> list[str]:
        """Each line with its colour codes, unless `NO_COLOR` is set."""
        encoded = []
        for line in lines:
            with self._console.capture() as capture:
                self._console.print(Segments(line.render(self._console)), crop=False)
            encoded.append(capture.get())
        return encoded

    def send(self, codes: str) -> None:
        try:
            self._write(codes)
            self._stream.flush()
        except (OSError, ValueError) as error:  # A run outlives its terminal.
            give_up_on(self._stream, error)


@contextlib.contextmanager
def intercepting(hook: Callable[[TextIO, Write, str], None]) -> Iterator[None]:
    """Call `hook(stream, write, text)` for whatever Python code writes to the terminal.

    The streams stay the same objects, because a logging handler keeps the one it was made with.
    """
    pid = os.getpid()

    def divert(stream: Any) -> None:
        original, own = stream.write, vars(stream).get("write")

        def write(text: str) -> int:
            # In a forked loader process, the hook's lock may be held for ever.
            if os.getpid() != pid or not isinstance(text, str):
                return int(original(text))
            hook(stream, original, text)
            return len(text)

        stream.write = write
        if own is None:
            undo.callback(delattr, stream, "write")
        else:
            undo.callback(setattr, stream, "write", own)

    with contextlib.ExitStack() as undo:
        for stream in {sys.stdout, sys.stderr}:
            if stream is not None and stream.isatty():
                divert(stream)
        yield


@contextlib.contextmanager
def whole_screen(terminal: Terminal) -> Iterator[None]:
    """The alternate screen, with keys arriving one by one. Ctrl-C still sends its signal."""
    keyboard = sys.stdin.fileno()
    before, pid = termios.tcgetattr(keyboard), os.getpid()

    def restore() -> None:
        if os.getpid() == pid:
            terminal.send("\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l")
            with contextlib.suppress(termios.error):
                termios.tcsetattr(keyboard, termios.TCSANOW, before)

    atexit.register(restore)  # For a `fit` in a daemon thread, which never unwinds.
    try:
        tty.setcbreak(keyboard, termios.TCSANOW)
        mode = termios.tcgetattr(keyboard)
        # Ctrl-Z and Ctrl-\ would leave the shell on our screen.
        off = bytes([os.fpathconf(keyboard, "PC_VDISABLE")])
        mode[tty.CC][termios.VSUSP] = mode[tty.CC][termios.VQUIT] = off
        termios.tcsetattr(keyboard, termios.TCSANOW, mode)
        terminal.send("\x1b[?1049h\x1b[?25l\x1b[?7l")
        yield
    finally:
        restore()
        atexit.unregister(restore)


def read_keys(seconds: float) -> list[str]:
    """The keys pressed, after waiting at most `seconds` for the first."""
    keyboard = sys.stdin.fileno()
    if not select.select([keyboard], [], [], seconds)[0]:
        return []
    if not (typed := os.read(keyboard, 1024)):
        raise EOFError
    # Over a slow link an arrow's bytes can arrive apart.
    while typed.endswith((b"\x1b", b"\x1b[")) and select.select([keyboard], [], [], 0.05)[0]:
        if not (more := os.read(keyboard, 1024)):
            break
        typed += more
    keys = _KEY.findall(typed.decode(errors="ignore"))
    return [_ARROWS.get(key[-1], "") if len(key) > 1 else key.lower() for key in keys]
