"""Cuts a Ray dataset's consecutive rows into global batches, and those into microbatches."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import ray
import torch
from ray import cloudpickle

from raytrainer.data.collate import Collator
from raytrainer.data.loader import Collate, Microbatch, StepBatch, StepLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.ray_data import RayData, StreamLostError, block_ops, coordinator
from raytrainer.data.ray_data.block_reader import BlockReader, RankRows, losses_of
from raytrainer.data.ray_data.order_check import OrderChecker
from raytrainer.data.resume.loader_state import LoaderState
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.errors import ConfigError
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.utils.seeding import Key, mix

_MARKS = "ray_data_marks"  # In a bookmark's position.
_COMPARED_ROWS = 32
_CLOSING_SECONDS = 2.0
_ATTEMPTS = 4  # Of a lone process at one step.


class RayDataLoader(StepLoader):
    """A batch's `indices` are its rows' numbers in the epoch. Only training data has a `care`.

    Until `connect` is called it serves one process, and replaces a lost coordinator itself. A
    group forms anew instead, so that its ranks skip to the position together.
    """

    sliceable = True

    def __init__(self, name: str, key: Key, data: RayData, care: ResumeOptions | None) -> None:
        super().__init__(name, key)
        self._data, self._is_training, self._care = data, care is not None, care or ResumeOptions()
        self.batch_size = data.batch_size
        self._generators = ObjectGenerators([data.collate_fn], code=True)
        self._collate = Collator(self._collate_rows)
        self._rank, self._ranks = 0, 1
        self._coordinator: Any = None
        self._passes = 0
        self._reader: BlockReader | None = None
        self._marks: OrderChecker | None = OrderChecker(
            0
        )  # None if the bookmark is of another kind of data.
        self._fingerprint: dict[str, str | int | None] | None = None

    def connect(self, rank: int, ranks: int, on_first: Callable[[Callable[[], Any]], Any]) -> None:
        if rank or self._passes or self._ranks > 1:  # Else it has only given the fingerprint.
            self.close()
        self._rank, self._ranks, self._passes = rank, ranks, 0
        if ranks > 1:
            self._coordinator = pickle.loads(on_first(lambda: cloudpickle.dumps(self._started())))

    def close(self) -> None:
        """End the coordinator, which a pickled handle would keep for as long as this process."""
        actor, self._coordinator, self._reader = self._coordinator, None, None
        if actor is not None and self._rank == 0 and ray.is_initialized():
            if self._passes:
                ray.wait([actor.close.remote()], timeout=_CLOSING_SECONDS)
            ray.kill(actor)

    def fingerprint(self) -> dict[str, str | int | None]:
        """Return facts about the data that are the same in any process, folder and run."""
        if self._fingerprint is None:
            ask = lambda: ray.get(self._started().fingerprint.remote())  # noqa: E731
            self._fingerprint = self._persistently(ask)
        return dict(self._fingerprint or {})

    def seek(self, epoch: int, start: int, cut: BatchSplitter) -> None:
        self._persistently(partial(self._go_to, epoch, start))

    def open(self, epoch: int, start: int, cut: BatchSplitter) -> Iterator[StepBatch]:
        if not self._is_training:  # Each validation executes the dataset anew.
            self._reader, self._marks = None, OrderChecker(epoch)
        assigned: BlockReader | None = None

        def next_window() -> StepBatch | None:
            nonlocal assigned
            if (reader := self._go_to(epoch, start)) is not assigned:
                reader.assign(self._share(start, cut))
                assigned = reader
            return self._window(reader, start, cut)

        while (window := self._persistently(next_window)) is not None:
            yield window
            start += window.batches

    def load(self, window: StepBatch, batch: int, start: int, stop: int) -> Collate:
        rows = window.indices[batch][start:stop]
        with losses_of(self.name):
            columns = self._columns(rows)
        collate = Collator(lambda own: self._collated({k: c[own] for k, c in columns.items()}))
        seeded = partial(self._generators.run, (*self.key, "again"))
        return collate.ranges(list(range(len(rows))), seeded)

    def bookmark(self, epoch: int) -> LoaderState:
        marks = self._marks.all() if self._marks and self._marks.epoch == epoch else []
        return LoaderState(position={_MARKS: [epoch, [list(mark) for mark in marks]]})

    def restore(self, bookmark: LoaderState) -> None:
        position = bookmark.position if isinstance(bookmark.position, dict) else {}
        self._marks = OrderChecker(*position[_MARKS]) if _MARKS in position else None

    def can_continue(self, bookmark: LoaderState) -> bool:
        """Earlier versions read a Ray dataset in no fixed order, and stored nothing of it."""
        return bookmark.position is not None or bool(bookmark.marks)

    def _started(self) -> Any:
        if self._coordinator is None:
            self._coordinator = coordinator.start(self._data.dataset)
        return self._coordinator

    def _persistently(self, work: Callable[[], Any]) -> Any:
        """Do `work`. A process without peers does it again if the execution is lost."""
        for _ in range(_ATTEMPTS - 1 if self._ranks == 1 else 0):
            with contextlib.suppress(StreamLostError), losses_of(self.name):
                return work()
            self.close()
        with losses_of(self.name):
            return work()

    def _go_to(self, epoch: int, start: int) -> BlockReader:
        """Return the epoch's pass. If it has to be executed anew, skip `start` batches of it."""
        if self._reader is not None and self._reader.of.epoch == epoch:
            return self._reader
        self._passes += 1
        of = coordinator.ExecutionRequest(
            self._passes, epoch, mix(*self.key, "order", epoch), self._ranks
        )
        reader = BlockReader(self._started(), of, self._rank, self._care.busy)
        row, marks = start * self._data.batch_size, self._marks
        if not start or (marks is not None and marks.epoch != epoch):
            self._marks = OrderChecker(epoch)
        elif marks is None or not marks.are_in(reader, row):
            self._refuse(start)
            self._marks = OrderChecker(epoch)
        else:  # This execution may have other blocks, so those of the last are let go.
            self._marks = OrderChecker(epoch, marks.all())
        reader.release(row)
        self._reader = reader
        return reader

    def _refuse(self, start: int) -> None:
        what = f"{self.name} does not give the rows that it gave before batch {start + 1:,}"
        if self._care.accepts_changes or not self._care.exact_streams:
            self._care.warn(f"{what}, so this epoch may repeat some rows and miss others")
            return
        raise ConfigError(
            f"Cannot go on within the epoch: {what}. Seed whatever chooses or orders rows in the "
            "dataset's own functions. If they only augment values, keep a column that they leave "
            "alone, such as an id. For other data, choose a new name or pass "
            'if_exists="restart". To go on as it is, pass if_exists="resume" or '
            "Recovery(exact_streams=False)."
        )

    def _share(self, start: int, cut: BatchSplitter) -> RankRows:
        """Return this rank's rows of full steps, from batch `start` on."""
        size, steps = self._data.batch_size, cut.size if cut.in_turn else 1
        pattern = np.zeros((steps, cut.batches, size), bool)
        for step in range(steps):
            for span in cut.at(start + step * cut.batches).spans([size] * cut.batches):
                pattern[step, span.batch, span.start : span.stop] = True
        return RankRows(start * size, pattern.reshape(-1))

    def _window(self, reader: BlockReader, start: int, cut: BatchSplitter) -> StepBatch | None:
        size = self._data.batch_size
        first, step = start * size, size * cut.batches
        reader.release(first - step)  # The step before may still be redone, or probed.
        stop = reader.reach(first + step)
        if stop <= first:
            return None
        batches = [range(row, min(row + size, stop)) for row in range(first, stop, size)]
        lengths, pieces = list(map(len, batches)), []
        for number, index, low, high in () if start in cut.unused else cut.at(start).spans(lengths):
            piece = partial(self._piece, number, batches[index], low, high, cut.traced)
            key = (*self.key, reader.of.epoch, start, number)
            pieces.append(self._generators.run(key, piece).within(index, low))
            for block in reader.blocks(batches[index][low], batches[index][low] + 1):
                if self._marks is not None and block.is_fetched:
                    self._marks.note(block)
        reader.look_ahead(stop + step)
        window = StepBatch(pieces, len(batches), fingerprint=stop, lengths=lengths, indices=batches)
        window.numbers = range(start, start + len(batches))
        if not self._is_training:  # Stored predictions are continued only if these digests match.
            if not start:
                window.contents = block_ops.digest(self._columns(batches[0][:_COMPARED_ROWS]))
            if cut.labelled and self._rank == 0:
                window.samples = [block_ops.digest(self._columns(batch[:1])) for batch in batches]
        return window

    def _piece(self, number: int, batch: range, low: int, high: int, traced: bool) -> Microbatch:
        if self._data.collate_fn is None:
            return Microbatch(number, high - low, _tensors(self._columns(batch[low:high])))
        others = lambda: [*batch[:low], *batch[high:]]  # noqa: E731
        if traced:
            return self._collate.traced(number, list(batch[low:high]), high - low, others)
        return self._collate(number, batch[low:high], high - low, others)

    def _collate_rows(self, rows: range | list[int]) -> Any:
        if isinstance(rows, range):
            return self._collated(self._columns(rows))
        around, own = self._columns(range(min(rows), max(rows) + 1)), np.array(rows) - min(rows)
        return self._collated({name: column[own] for name, column in around.items()})

    def _collated(self, columns: block_ops.Columns) -> Any:
        return (self._data.collate_fn or _tensors)(columns)

    def _columns(self, rows: range) -> block_ops.Columns:
        """Return copies of these rows, which the user's code may change."""
        assert self._reader is not None
        columns = block_ops.to_numpy(self._reader.slices(rows.start, rows.stop))
        return {name: column.copy() for name, column in columns.items()}


def _tensors(columns: block_ops.Columns) -> dict[str, Any]:
    return {
        name: torch.from_numpy(column) if column.dtype.kind in "biufc" else list(column)
        for name, column in columns.items()
    }
