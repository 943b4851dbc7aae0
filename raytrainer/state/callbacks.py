"""The callbacks' state, also that of one which makes its state in `on_start`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raytrainer.checkpoint import codec
from raytrainer.data.contents import digest
from raytrainer.state.parts import Table, UserObjectStates


class CallbackStates:
    """State is loaded before `on_start`. If that makes the state anew, it is loaded again."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        self._saved: list[list[Any]] = []
        self._built = [_gaps(callback) for callback in callbacks]
        # The digest of each one's state after the run's first `on_start`; `None` if that made it.
        self.starts = Table()

    def state_dict(self) -> list[list[Any]]:
        return UserObjectStates(self._callbacks).state_dict()

    def load_state_dict(self, state: list[list[Any]]) -> None:
        self._saved = state
        ready = (
            c for c, built in zip(self._callbacks, self._built, strict=True) if built is not None
        )
        UserObjectStates(self._callbacks).load_state_dict(state, only=list(ready))

    def started(self) -> None:
        """After `on_start`."""
        anew, seen = [], []
        for number, (callback, built) in enumerate(zip(self._callbacks, self._built, strict=True)):
            state = callback.state_dict()
            codec.pack(state, f"callbacks[{number}].state_dict()")
            seen.append(type(callback).__name__)
            key = f"{seen[-1]} {seen.count(seen[-1])}"
            fills = built is None or any(state.get(name) is not None for name in built)
            first = self.starts.setdefault(key, None if fills else digest(state, 8))
            if built is None or first in (None, digest(state, 8)):
                anew.append(callback)
        saved, self._saved = self._saved, []
        UserObjectStates(self._callbacks).load_state_dict(saved, only=anew)


def _gaps(callback: Any) -> list[Any] | None:
    """The keys of its state that hold nothing yet. `None` if it has no state to give."""
    try:
        state = callback.state_dict()
    except Exception:
        return None
    return [key for key, value in state.items() if value is None] if type(state) is dict else []
