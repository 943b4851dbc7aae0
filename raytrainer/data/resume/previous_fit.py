"""Remembers how a `fit` call left the caller's sampler or stream, for this process's next call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raytrainer.introspection.object_snapshot import ObjectSnapshot

_previous_fit: list[PreviousFitState] = []  # It has at most one item.


class PreviousFitState(NamedTuple):
    """Remembers how a `fit` call changed the caller's sampler or stream, for the next `fit` call.

    A resume may reread the earlier epochs, which would go wrong on objects that the previous call
    has already advanced. This is kept only in the caller's process, never in a checkpoint, and only
    for the latest call.
    """

    roots: Sequence[Any]  # The user's objects.
    built: ObjectSnapshot  # Their state before the fit.
    last: ObjectSnapshot  # Their state after the fit.
    state: Any  # Identifies the run and its epoch, with the `EpochProgress` if it can continue.

    def rewind(self, snapshot: ObjectSnapshot) -> None:
        """Undo the previous `fit` call's changes to the sampler, dataset or stream.

        `snapshot` holds their current values. An attribute that was set after that call ended is
        left alone.
        """
        paths = {*self.built.differences(self.last)} - {*self.last.differences(snapshot)}
        self.built.restore(snapshot, paths)


def store_previous_fit(previous: PreviousFitState) -> None:
    """Remember how a `fit` call left the sampler, dataset or stream, for this process's next one.

    This replaces what any earlier call stored.
    """
    _previous_fit[:] = [previous]


@contextlib.contextmanager
def preserving_previous_fit() -> Iterator[None]:
    """Hide the last `fit` call from those in the block, and forget those on exit."""
    before, _previous_fit[:] = list(_previous_fit), []
    try:
        yield
    finally:
        _previous_fit[:] = before


def pop_previous_fit(roots: Sequence[Any]) -> PreviousFitState | None:
    """Remove the `PreviousFitState` that the last `fit` call left in this process, and return it.

    Return None if there is none, or if that call used none of `roots`, the user's sampler, dataset
    or stream.
    """
    latest = _previous_fit.pop() if _previous_fit else None
    return latest if latest and {*map(id, roots)} & {*map(id, latest.roots)} else None
