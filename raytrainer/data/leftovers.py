"""What a fit in the caller's own process leaves for a next one that is given the same objects.

Those objects are no longer as they were built, so a replay from the first epoch would go wrong.
Nothing here is stored, and only the latest fit is remembered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from raytrainer.data.imprint import ObjectSnapshot


class PreviousFitState(NamedTuple):
    roots: Sequence[Any]  # The user's objects.
    built: ObjectSnapshot
    last: ObjectSnapshot
    state: Any  # Where their pass stood.

    def rewind(self, now: ObjectSnapshot) -> None:
        """Undo what the fit did to their attributes, except to those that have been set since."""
        paths = {*self.built.differences(self.last)} - {*self.last.differences(now)}
        self.built.put_back(now, paths)


_latest: list[PreviousFitState] = []


def leave(leftover: PreviousFitState) -> None:
    _latest[:] = [leftover]


def take(roots: Sequence[Any]) -> PreviousFitState | None:
    """Return the latest fit's leftover if it had any of these objects. It is forgotten anyway."""
    latest = _latest.pop() if _latest else None
    return latest if latest and {*map(id, roots)} & {*map(id, latest.roots)} else None
