"""Controls the terminal: its size, its modes, key presses, and the interception of prints."""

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

from raytrainer.ui.display import discard_if_broken

Write = Callable[[str], Any]

_KEY = re.compile(r"\x1b[\[O][0-9;]*[ -~]|.", re.DOTALL)
_ARROWS = {"A": "up", "B": "down", "C": "right", "D": "left"}


class Terminal:
    """Writes to the real stdout, even after `intercept_writes` has begun to redirect prints."""

    def __init__(self) -> None:
        self._stream, self._write = sys.stdout, sys.stdout.write
        self._console = Console(file=self._stream, force_terminal=True, force_jupyter=False)

    def size(self) -> tuple[int, int]:
        """Return the terminal's current numbers of columns and rows, or (80, 24) if unknown.

        The environment variables `COLUMNS` and `LINES` are ignored, since they would miss a resize.
        """
        with contextlib.suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(self._stream.fileno())
            return columns or 80, lines or 24
        return 80, 24

    def encode(self, lines: Sequence[Text]) -> list[str]:
        """Convert rich `Text` lines to strings with ANSI codes. `NO_COLOR` turns colours off."""
        encoded = []
        for line in lines:
            with self._console.capture() as capture:
                self._console.print(Segments(line.render(self._console)), crop=False)
            encoded.append(capture.get())
        return encoded

    def send(self, codes: str) -> None:
        """Write text and control codes and flush them, ignoring a closed terminal."""
        try:
            self._write(codes)
            self._stream.flush()
        except (OSError, ValueError) as error:  # The run must survive losing its terminal.
            discard_if_broken(self._stream, error)


@contextlib.contextmanager
def intercept_writes(hook: Callable[[TextIO, Write, str], None]) -> Iterator[None]:
    """Call `hook(stream, write, text)` in place of each write to the terminal inside the block.

    `stream` is stdout or stderr, and `write` is its original method, with which the hook can print
    `text`. The streams are patched in place, because a logging handler keeps the stream that it was
    built with.
    """
    pid = os.getpid()

    def divert(stream: Any) -> None:
        original, earlier_patch = stream.write, vars(stream).get("write")

        def write(text: str) -> int:
            # In a forked loader process, the hook's lock may be held for ever.
            if os.getpid() != pid or not isinstance(text, str):
                return int(original(text))
            hook(stream, original, text)
            return len(text)

        stream.write = write
        if earlier_patch is None:
            undo.callback(delattr, stream, "write")
        else:
            undo.callback(setattr, stream, "write", earlier_patch)

    with contextlib.ExitStack() as undo:
        for stream in {sys.stdout, sys.stderr}:
            if stream is not None and stream.isatty():
                divert(stream)
        yield


@contextlib.contextmanager
def alternate_screen(terminal: Terminal) -> Iterator[None]:
    """Switch to the alternate screen with unbuffered keys. Ctrl-C still sends its signal."""
    keyboard = sys.stdin.fileno()
    saved_mode, pid = termios.tcgetattr(keyboard), os.getpid()

    def restore() -> None:
        if os.getpid() == pid:
            terminal.send("\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l")
            with contextlib.suppress(termios.error):
                termios.tcsetattr(keyboard, termios.TCSANOW, saved_mode)

    atexit.register(restore)  # A `fit` in a daemon thread never unwinds.
    try:
        tty.setcbreak(keyboard, termios.TCSANOW)
        mode = termios.tcgetattr(keyboard)
        # Ctrl-Z and Ctrl-\ are disabled, as they would leave the shell on the alternate screen.
        off = bytes([os.fpathconf(keyboard, "PC_VDISABLE")])
        mode[tty.CC][termios.VSUSP] = mode[tty.CC][termios.VQUIT] = off
        termios.tcsetattr(keyboard, termios.TCSANOW, mode)
        terminal.send("\x1b[?1049h\x1b[?25l\x1b[?7l")
        yield
    finally:
        restore()
        atexit.unregister(restore)


def read_keys(seconds: float) -> list[str]:
    """Return the keys pressed, waiting at most `seconds` for the first.

    Arrow keys are `"up"`, `"down"`, `"left"` and `"right"`. Raises `EOFError` if stdin is closed.
    """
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
