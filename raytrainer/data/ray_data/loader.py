"""Splits a Ray dataset's consecutive rows into global batches, and those into microbatches.

The data coordinator is the actor that executes the dataset for all ranks. A step batch is one
rank's share of the batches that one optimizer step accumulates.
"""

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
from raytrainer.data.ray_data import ExecutionLostError, RayData, block_ops, data_coordinator
from raytrainer.data.ray_data.block_reader import BlockReader, RankRows, detect_lost_execution
from raytrainer.data.ray_data.order_check import OrderChecker
from raytrainer.data.resume.saved_position import LoaderState
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.errors import ConfigError
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.utils.seeding import Key, derive_seed

_DIGESTS_KEY = "ray_data_marks"  # The key of the row digests in a stored loader state.
_COMPARED_ROWS = 32  # The first rows, whose digest identifies data to evaluate or predict on.
_CLOSE_TIMEOUT_SECONDS = 2.0
_ATTEMPTS = 4  # How often a process without peers tries one read.


class RayDataLoader(StepLoader):
    """Loads this rank's microbatches from a Ray dataset that one actor executes for all ranks.

    `StepBatch.indices` holds the numbers of each batch's rows in the epoch. `resume_options` is
    None unless this is training data.

    If the actor is lost and there is only one rank, this loader starts a new actor by itself. With
    several ranks, it raises `ExecutionLostError` and the process group is formed again, so that all
    ranks skip to the same row together.
    """

    sliceable = True

    def __init__(
        self, name: str, key: Key, data: RayData, resume_options: ResumeOptions | None
    ) -> None:
        super().__init__(name, key)
        self._data, self._is_training = data, resume_options is not None
        self._resume_options = resume_options or ResumeOptions()
        self.batch_size = data.batch_size
        self._generators = ObjectGenerators([data.collate_fn], code=True)
        self._collate = Collator(self._collate_rows)
        self._rank, self._world_size = 0, 1
        self._coordinator: Any = None
        self._num_executions = 0
        self._reader: BlockReader | None = None
        # This is None if the restored loader state came from another kind of data.
        self._order_checker: OrderChecker | None = OrderChecker(0)
        self._fingerprint: dict[str, str | int | None] | None = None

    def connect(
        self, rank: int, world_size: int, run_on_rank_zero: Callable[[Callable[[], Any]], Any]
    ) -> None:
        """Have rank 0 start the actor that executes the dataset, and give every rank its handle.

        This is a collective. With a single rank, the actor is started only when it is first needed.
        """
        # Rank 0 can keep a data coordinator that has only computed the fingerprint.
        if rank or self._num_executions or self._world_size > 1:
            self.close()
        self._rank, self._world_size, self._num_executions = rank, world_size, 0
        if world_size > 1:
            self._coordinator = pickle.loads(
                run_on_rank_zero(lambda: cloudpickle.dumps(self._ensure_coordinator()))
            )

    def close(self) -> None:
        """Stop reading and, on rank 0, kill the actor that executes the dataset.

        The actor's handle has been pickled, so Ray would otherwise keep the actor alive.
        """
        actor, self._coordinator, self._reader = self._coordinator, None, None
        if actor is not None and self._rank == 0 and ray.is_initialized():
            if self._num_executions:
                ray.wait([actor.close.remote()], timeout=_CLOSE_TIMEOUT_SECONDS)
            ray.kill(actor)

    def fingerprint(self) -> dict[str, str | int | None]:
        """Return the dataset's size and digests, which are the same in any process and run."""
        if self._fingerprint is None:
            fetch = lambda: ray.get(self._ensure_coordinator().fingerprint.remote())  # noqa: E731
            self._fingerprint = self._with_retries(fetch)
        return dict(self._fingerprint or {})

    def seek(self, epoch: int, start: int, splitter: BatchSplitter) -> None:
        """Prepare to read from batch `start`, and verify that the rows come in the saved order."""
        self._with_retries(partial(self._reader_at, epoch, start))

    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        """Yield this rank's microbatches for each step of `epoch`, beginning with batch `start`."""
        if not self._is_training:  # Each validation executes the dataset anew.
            self._reader, self._order_checker = None, OrderChecker(epoch)
        assigned_reader: BlockReader | None = None

        def next_step_batch() -> StepBatch | None:
            nonlocal assigned_reader
            if (reader := self._reader_at(epoch, start)) is not assigned_reader:
                reader.assign(self._rank_rows(start, splitter))
                assigned_reader = reader
            return self._read_step_batch(reader, start, splitter)

        while (step_batch := self._with_retries(next_step_batch)) is not None:
            yield step_batch
            start += step_batch.num_batches

    def reload_samples(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        """Fetch samples `start` to `stop` of the step's batch number `batch` again.

        Return a function that collates any range of those samples into a microbatch.
        """
        rows = step_batch.indices[batch][start:stop]
        with detect_lost_execution(self.name):
            columns = self._read_columns(rows)
        collate = Collator(
            lambda selected: self._collate_columns({k: c[selected] for k, c in columns.items()})
        )
        run_seeded = partial(self._generators.run_seeded, (*self.key, "again"))
        return collate.range_collator(list(range(len(rows))), run_seeded)

    def capture_state(self, epoch: int) -> LoaderState:
        """Return digests of a few dataset rows, by which a resume can verify the row order."""
        digests = (
            self._order_checker.digests()
            if self._order_checker and self._order_checker.epoch == epoch
            else []
        )
        return LoaderState(position={_DIGESTS_KEY: [epoch, [list(digest) for digest in digests]]})

    def restore_state(self, state: LoaderState) -> None:
        """Load the saved digests of a few dataset rows, by which `seek` then verifies the order."""
        position = state.position if isinstance(state.position, dict) else {}
        self._order_checker = (
            OrderChecker(*position[_DIGESTS_KEY]) if _DIGESTS_KEY in position else None
        )

    def can_resume_mid_epoch(self, state: LoaderState) -> bool:
        """Return whether the saved data position `state` allows resuming within its epoch.

        An empty `state` does not: it comes from a run that read its Ray dataset in no fixed order.
        """
        return state.position is not None or bool(state.batch_digests)

    def _ensure_coordinator(self) -> Any:
        """Return the actor that executes the dataset for all ranks, starting it if need be."""
        if self._coordinator is None:
            self._coordinator = data_coordinator.start(self._data.dataset)
        return self._coordinator

    def _with_retries(self, read: Callable[[], Any]) -> Any:
        """Return `read()`, restarting the dataset and retrying if its actor or blocks are lost.

        This retries only if there is a single rank. With several, `ExecutionLostError` is raised at
        once.
        """
        for _ in range(_ATTEMPTS - 1 if self._world_size == 1 else 0):
            with contextlib.suppress(ExecutionLostError), detect_lost_execution(self.name):
                return read()
            self.close()
        with detect_lost_execution(self.name):
            return read()

    def _reader_at(self, epoch: int, start: int) -> BlockReader:
        """Return the `BlockReader` that fetches this rank's dataset rows for `epoch`.

        If the epoch has no reader yet, execute the dataset anew, verify its row order against any
        saved digests, and skip to batch `start`.
        """
        if self._reader is not None and self._reader.request.epoch == epoch:
            return self._reader
        self._num_executions += 1
        request = data_coordinator.ExecutionRequest(
            self._num_executions, epoch, derive_seed(*self.key, "order", epoch), self._world_size
        )
        reader = BlockReader(
            self._ensure_coordinator(), request, self._rank, self._resume_options.busy
        )
        row, checker = start * self._data.batch_size, self._order_checker
        if not start or (checker is not None and checker.epoch != epoch):
            self._order_checker = OrderChecker(epoch)
        elif checker is None or not checker.matches(reader, row):
            self._report_changed_order(start)
            self._order_checker = OrderChecker(epoch)
        else:  # This execution may have other blocks, so keep only the digests of the old ones.
            self._order_checker = OrderChecker(epoch, checker.digests())
        reader.release(row)
        self._reader = reader
        return reader

    def _report_changed_order(self, start: int) -> None:
        """Raise `ConfigError` because the dataset's rows before batch `start` differ on rereading.

        Only warn if the user has allowed an inexact resume.
        """
        problem = f"{self.name} does not give the rows that it gave before batch {start + 1:,}"
        if self._resume_options.accepts_changes or not self._resume_options.exact_streams:
            self._resume_options.warn(
                f"{problem}, so this epoch may repeat some rows and miss others"
            )
            return
        raise ConfigError(
            f"Cannot go on within the epoch: {problem}. Seed whatever chooses or orders rows in "
            "the dataset's own functions. If they only augment values, keep a column that they "
            "leave alone, such as an id. For other data, choose a new name or pass "
            'if_exists="restart". To go on as it is, pass if_exists="resume" or '
            "Recovery(exact_streams=False)."
        )

    def _rank_rows(self, start: int, splitter: BatchSplitter) -> RankRows:
        """Return a repeating mask of the rows that this rank reads, from batch `start` on."""
        size, steps = self._data.batch_size, splitter.world_size if splitter.round_robin else 1
        pattern = np.zeros((steps, splitter.batches_per_step, size), bool)
        for step in range(steps):
            step_splitter = splitter.for_step(start + step * splitter.batches_per_step)
            for span in step_splitter.spans([size] * splitter.batches_per_step):
                pattern[step, span.batch, span.start : span.stop] = True
        return RankRows(start * size, pattern.reshape(-1))

    def _read_step_batch(
        self, reader: BlockReader, start: int, splitter: BatchSplitter
    ) -> StepBatch | None:
        """Load this rank's microbatches for the optimizer step that begins at batch `start`.

        Return None at the end of the data.
        """
        size = self._data.batch_size
        first, step_rows = start * size, size * splitter.batches_per_step
        reader.release(first - step_rows)  # The previous step may still be redone or probed.
        end = first + step_rows
        stop = reader.wait_for_rows(min(end, self.max_batches * size) if self.max_batches else end)
        if stop <= first:
            return None
        batches = [range(row, min(row + size, stop)) for row in range(first, stop, size)]
        lengths, microbatches = list(map(len, batches)), []
        spans = () if start in splitter.skipped_steps else splitter.for_step(start).spans(lengths)
        for number, index, low, high in spans:
            load = partial(
                self._load_microbatch, number, batches[index], low, high, splitter.with_origins
            )
            key = (*self.key, reader.request.epoch, start, number)
            microbatches.append(self._generators.run_seeded(key, load).placed_at(index, low))
            for block in reader.blocks(batches[index][low], batches[index][low] + 1):
                if self._order_checker is not None and block.is_fetched:
                    self._order_checker.record_block(block)
        reader.prefetch(stop + step_rows)
        step_batch = StepBatch(
            microbatches, len(batches), fingerprint=stop, lengths=lengths, indices=batches
        )
        step_batch.batch_numbers = range(start, start + len(batches))
        if not self._is_training:  # Stored predictions are continued only if these digests match.
            if not start:
                step_batch.content_fingerprint = block_ops.digest(
                    self._read_columns(batches[0][:_COMPARED_ROWS])
                )
            if splitter.with_indices and splitter.rank == 0:
                step_batch.samples = [
                    block_ops.digest(self._read_columns(batch[:1])) for batch in batches
                ]
        return step_batch

    def _load_microbatch(
        self, number: int, batch: range, low: int, high: int, with_origins: bool
    ) -> Microbatch:
        """Fetch the dataset rows numbered `batch[low:high]`, and collate them into a microbatch.

        `number` is the microbatch's index within the optimizer step. With `with_origins`, the
        microbatch also records which rows the user's `collate_fn` kept.
        """
        if self._data.collate_fn is None:
            return Microbatch(
                number, high - low, _columns_to_tensors(self._read_columns(batch[low:high]))
            )
        load_others = lambda: [*batch[:low], *batch[high:]]  # noqa: E731
        if with_origins:
            return self._collate.collate_with_origins(
                number, list(batch[low:high]), high - low, load_others
            )
        return self._collate(number, batch[low:high], high - low, load_others)

    def _collate_rows(self, rows: range | list[int]) -> Any:
        """Fetch the dataset rows with these epoch-wide row numbers, and collate them."""
        if isinstance(rows, range):
            return self._collate_columns(self._read_columns(rows))
        enclosing = self._read_columns(range(min(rows), max(rows) + 1))
        offsets = np.array(rows) - min(rows)
        return self._collate_columns({name: column[offsets] for name, column in enclosing.items()})

    def _collate_columns(self, columns: block_ops.Columns) -> Any:
        """Apply the user's `collate_fn` to the columns, or else convert them to tensors."""
        return (self._data.collate_fn or _columns_to_tensors)(columns)

    def _read_columns(self, rows: range) -> block_ops.Columns:
        """Return the dataset rows in the range `rows` as one NumPy array per column.

        The arrays are copies, since user code may change them in place.
        """
        assert self._reader is not None
        columns = block_ops.to_numpy(self._reader.slices(rows.start, rows.stop))
        return {name: column.copy() for name, column in columns.items()}


def _columns_to_tensors(columns: block_ops.Columns) -> dict[str, Any]:
    """Convert numeric columns to tensors, and all others to lists."""
    return {
        name: torch.from_numpy(column) if column.dtype.kind in "biufc" else list(column)
        for name, column in columns.items()
    }
