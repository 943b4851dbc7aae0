"""Shows a scheduler that is stepped through its past the `context()` of each of those steps."""

from __future__ import annotations

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from raytrainer.control.monitor import Row
from raytrainer.state.position import Progress

GoTo = Callable[[int], None]  # Takes a scheduler's count. It is built at 0.


class SchedulerContext(Protocol):
    """The context."""

    epoch: int
    step: int
    history: list[Row]


@contextlib.contextmanager
def rewound(
    context: SchedulerContext, at: Progress, rows: Sequence[Row], every: int | None, last: int
) -> Iterator[GoTo]:
    """Yield a function that sets the context's epoch, step and history for a scheduler's count.

    Args:
        every: The steps between two counts, or None for a scheduler that counts epochs.
        last: The count that belongs to the step in `at`.
    """
    steps, epochs = [row["step"] for row in rows], [row["epoch"] for row in rows]

    def go_to(count: int) -> None:
        if not count:
            known, context.epoch, context.step = 0, 1, 0
        elif every is None:
            known = bisect_right(epochs, count)
            context.epoch, context.step = count, steps[known - 1] if known else 0
        else:
            context.step = (at.step // every - (last - count)) * every
            known = bisect_left(steps, context.step)
            context.epoch = epochs[known] if known < len(rows) else at.last_epoch
        if known != len(context.history):
            context.history = list(rows[:known])

    before = context.epoch, context.step, context.history
    context.history = []
    try:
        yield go_to
    finally:
        context.epoch, context.step, context.history = before
