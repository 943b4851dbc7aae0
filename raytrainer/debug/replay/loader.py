"""Loads the data of all of a run's ranks, for the one process that replays them.

A step batch is all the data of one step. Presharded data is data that decides its own split over
the ranks, such as `Shards`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

from raytrainer.data.loader import Collate, StepBatch, StepLoader
from raytrainer.data.microbatch import BatchSplitter, MicrobatchSpan
from raytrainer.data.resume.saved_position import LoaderState
from raytrainer.tracking.events import BatchSplit


class MicrobatchOrigin(NamedTuple):
    """Identifies the rank that computed a microbatch, and its samples' indices, if known."""

    rank: int
    indices: Any


class AllRanksLoader(StepLoader):
    """Loads each step's microbatches for all ranks of a replayed run, in rank order.

    Each microbatch's `origin` gives its rank and sample indices. `batch_split` returns the worker
    count and microbatch size that the run had in the step in progress. `loader_states` holds each
    rank's data position in the checkpoint from which the replay starts.
    """

    def __init__(
        self,
        first_loader: StepLoader,
        make_rank_loader: Callable[[], StepLoader],
        batch_split: Callable[[], BatchSplit],
        loader_states: dict[int, Any],
    ) -> None:
        self._make_rank_loader = make_rank_loader
        self._batch_split = batch_split
        self._loader_states = loader_states
        self.first_loader, self._loaders = first_loader, [first_loader]
        super().__init__(first_loader.name, first_loader.key)
        self.batches_per_epoch = first_loader.batches_per_epoch
        self.max_batches = first_loader.max_batches
        self.batch_size = first_loader.batch_size
        self.num_samples = first_loader.num_samples
        self.sliceable, self.data = first_loader.sliceable, first_loader.data
        self._opened_split: BatchSplit | None = None

    @property
    def is_stale(self) -> bool:
        """Return whether the loader must be reopened to split this step as the stored run did.

        That is so if the run's worker count or microbatch size has changed since `open` was called.
        """
        return self._opened_split not in (None, self._batch_split())

    def open(self, epoch: int, start: int, splitter: BatchSplitter) -> Iterator[StepBatch]:
        self._opened_split, assignments = self._batch_split(), self._assign_splitters(splitter)
        streams = [
            loader.open(epoch, start, rank_splitter) for loader, rank_splitter in assignments
        ]
        _, first_splitter = assignments[0]
        if isinstance(first_splitter, _AllRanksSplitter):
            return map(first_splitter.label_origins, streams[0])
        return map(_join_step_batches, zip_longest(*streams))

    def seek(self, epoch: int, start: int, splitter: BatchSplitter) -> None:
        for loader, rank_splitter in self._assign_splitters(splitter):
            loader.seek(epoch, start, rank_splitter)

    def reload_samples(self, step_batch: StepBatch, batch: int, start: int, stop: int) -> Collate:
        return self._loaders[0].reload_samples(step_batch, batch, start, stop)

    def make_all_ranks_splitter(self, splitter: BatchSplitter) -> _AllRanksSplitter:
        """Return a copy of `splitter` that cuts batches into every rank's microbatches.

        The copy has the worker count and microbatch size that the stored run had in this step.
        """
        _, size, max_samples = self._batch_split()
        return replace(
            _AllRanksSplitter(**vars(splitter)),
            world_size=size,
            micro_batch_size=max_samples,
            with_indices=True,
        )

    def advance(self, batches: int) -> None:
        for loader in self._loaders[: self._opened_split.workers if self._opened_split else None]:
            loader.advance(batches)

    def restore_state(self, state: LoaderState) -> None:
        self._loaders[0].restore_state(state)

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()

    def _assign_splitters(self, splitter: BatchSplitter) -> list[tuple[StepLoader, BatchSplitter]]:
        """Return the loaders to read, each with the `BatchSplitter` that selects its microbatches.

        Data that divides itself among the ranks, such as `Shards`, gets one loader for each rank,
        as in the stored run. Other data needs only one loader for all ranks.
        """
        combined = self.make_all_ranks_splitter(splitter)
        if not self._loaders[0].is_presharded:
            return [(self._loaders[0], combined)]
        splitter, size = BatchSplitter(**vars(combined)), combined.world_size
        for rank in range(len(self._loaders), size):
            self._loaders.append(loader := self._make_rank_loader())
            loader.limit(self.max_batches)
            loader.restore_state(
                LoaderState.from_state_dict(
                    self._loader_states.get(rank, self._loader_states.get(0, {}))
                )
            )
        return [(self._loaders[rank], replace(splitter, rank=rank)) for rank in range(size)]


class _AllRanksSplitter(BatchSplitter):
    """Splits batches into the microbatches of every rank, for one process to replay them all."""

    def spans(self, lengths: Sequence[int]) -> list[MicrobatchSpan]:
        return [span for splitter in self._rank_splitters() for span in splitter.spans(lengths)]

    def assigned_batches(self, count: int) -> range:
        return range(count)

    def label_origins(self, step_batch: StepBatch) -> StepBatch:
        """Return a step's data with each microbatch labelled by its rank and sample indices."""
        origins, order = {}, step_batch.indices
        for splitter in self._rank_splitters():
            for number, batch, start, stop in splitter.spans(step_batch.lengths):
                origins[number] = MicrobatchOrigin(
                    splitter.rank, list(order[batch][start:stop]) if order else None
                )
            for number in (
                () if step_batch.lengths else splitter.assigned_batches(step_batch.num_batches)
            ):
                origins[number] = MicrobatchOrigin(splitter.rank, order[number] if order else None)
        return replace(
            step_batch,
            microbatches=[
                microbatch._replace(origin=origins[microbatch.number])
                for microbatch in step_batch.microbatches
            ],
        )

    def _rank_splitters(self) -> list[BatchSplitter]:
        """Return a single-rank `BatchSplitter` for each rank that gets samples."""
        ranks = range(1 if self.unsplit else self.world_size)
        return [replace(BatchSplitter(**vars(self)), rank=rank) for rank in ranks]


def _join_step_batches(step_batches: Sequence[StepBatch | None]) -> StepBatch:
    """Merge the ranks' microbatches for one step into one `StepBatch`, labelled by rank.

    `step_batches` has an entry for each rank, which is `None` if that rank's data has run out.
    """
    present = [
        (rank, step_batch) for rank, step_batch in enumerate(step_batches) if step_batch is not None
    ]
    microbatches = [
        microbatch._replace(origin=MicrobatchOrigin(rank, None))
        for rank, step_batch in present
        for microbatch in step_batch.microbatches
    ]
    return StepBatch(microbatches, present[0][1].num_batches, per_rank=True)
