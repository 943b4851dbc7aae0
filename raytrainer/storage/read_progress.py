"""Tells a thread's listeners that a long read has advanced, so that it is not taken for a stall."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class _Listeners(threading.local):
    """Holds the functions that the current thread calls when a read advances."""

    functions: tuple[Callable[[], None], ...] = ()


_listeners = _Listeners()


@contextlib.contextmanager
def on_read_progress(listener: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `listener` whenever this thread has read or hashed another chunk.

    The listener may raise to end the read.
    """
    outer = _listeners.functions
    _listeners.functions = (*outer, listener)
    try:
        yield
    finally:
        _listeners.functions = outer


def report_read_progress() -> None:
    """Call the listeners that this thread has registered with `on_read_progress`."""
    for listener in _listeners.functions:
        listener()
