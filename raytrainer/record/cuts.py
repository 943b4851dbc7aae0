"""How each step's batches were cut, which decides its pieces and their seeds.

A step that is done again keeps its first row, although it may then be cut otherwise. So a row
belongs with the cuts of all the steps that led to it, which need not be those of the rows before.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from raytrainer import limits
from raytrainer.record.events import BatchSplit, Cuts
from raytrainer.storage import layout
from raytrainer.storage.files import Files


def as_cuts(stored: Iterable[Sequence[Any]]) -> Cuts:
    return tuple(BatchSplit(*each) for each in stored)


def up_to(cuts: Cuts, step: int) -> Cuts:
    return tuple(each for each in cuts if each.first <= step)


class BatchSplitLog:
    """Each entry has the first row that it is for, and the cuts."""

    def __init__(self, run: Files) -> None:
        try:
            self.entries = run.parse(layout.CUTS, _entries, limits.JSON_BYTES)
        except FileNotFoundError:
            self.entries = []

    def add(self, step: int, cuts: Cuts) -> bool:
        """For the new rows from `step` on. Returns whether that is news."""
        first, last = self.entries[-1] if self.entries else (step, ())
        if cuts == last:
            return False
        goes_on = up_to(cuts, step - 1) == last
        self.entries = [
            *self.entries[: -1 if goes_on else None],
            (first if goes_on else step, cuts),
        ]
        return True

    def leading_to(self, step: int) -> Cuts:
        """Empty if the run did not record them."""
        found = (cuts for first, cuts in reversed(self.entries) if first <= step)
        return up_to(next(found, self.entries[0][1] if self.entries else ()), step)


def _entries(data: bytes) -> list[tuple[int, Cuts]]:
    try:
        return [(int(first), as_cuts(cuts)) for first, cuts in json.loads(data)]
    except TypeError:
        raise ValueError("it is no list of cuts") from None
