"""Reads validation data, from the same start however often an evaluation pass is retried."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from raytrainer.data.resume.source import BatchSource
from raytrainer.introspection.object_snapshot import ObjectSnapshot


class ValidationReader:
    """Reads validation data, and rewinds it before an interrupted evaluation pass is retried."""

    def __init__(self, source: BatchSource) -> None:
        self.source = source
        self._start_snapshot: ObjectSnapshot | None = None

    def read_steps(self) -> Iterator[list[Any]]:
        """Return an iterator over the validation batches, each in a list of its own.

        The data is always read as epoch 0, so that all validations see the same order and seeds.
        """
        if self._start_snapshot is not None:
            return self._restart(self._start_snapshot)
        self._start_snapshot = self.source.snapshot()
        return ([batch] for batch in self.source.read(0))

    def end_eval_pass(self) -> None:
        """Mark the evaluation pass as complete, so that the next pass does not rewind the data."""
        self._start_snapshot = None

    def first_batch(self) -> Any:
        """Return the first validation batch, or None if the data is empty.

        Whatever reading the batch changed in the user's sampler, dataset or stream is undone.
        """
        start_snapshot = self.source.snapshot()
        try:
            return self.source.copy(next(self.source.read(0), None))
        finally:
            self.source.close()
            start_snapshot.restore(self.source.snapshot())

    def _restart(self, start_snapshot: ObjectSnapshot) -> Iterator[list[Any]]:
        """Rewind the data to the start of an interrupted evaluation, and yield its batches."""
        self.source.close()
        # The data's own `state_dict` may say "at the end", from the pass before.
        for use_state_dict in (True, False):
            start_snapshot.restore(self.source.snapshot(), use_state_dict=use_state_dict)
            is_empty = True
            for batch in self.source.read(0):
                is_empty = False
                yield [batch]
            if not is_empty:
                return
