"""A `ray.data.Dataset`, streamed to the workers with no row dropped."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from raytrainer import checks
from raytrainer.data.cutting import Cut, share
from raytrainer.data.feed import Feed, Piece, Window
from raytrainer.data.seeding import reseed


@dataclass(frozen=True)
class RayData:
    """`batch_size` is over all workers. `collate_fn` gets a dict of NumPy arrays."""

    dataset: Any
    _: KW_ONLY
    batch_size: int
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.dataset, "streaming_split"):
            checks.refuse("RayData.dataset", self.dataset, "use a ray.data.Dataset")
        checks.whole("RayData.batch_size", self.batch_size)
        checks.function("RayData.collate_fn", self.collate_fn, "batch", optional=True)


def _tensors(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        name: torch.from_numpy(column.copy()) if column.dtype.kind in "biufc" else list(column)
        for name, column in columns.items()
    }


class RayDataFeed(Feed):
    own_split = True
    resumable = False

    def __init__(self, name: str, key: tuple[int | str, ...], data: RayData) -> None:
        super().__init__(name, key)
        self._data = data
        self._source: Any = None
        self.batch_size = data.batch_size

    def split(self, workers: int, crowded: bool) -> list[bytes]:
        """On worker 0: a stream for each worker, which it is to `take`."""
        import ray.cloudpickle
        from ray.util import get_current_placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        dataset = self._data.dataset
        if crowded and (reserved := get_current_placement_group()) is not None:
            # The workers reserve CPUs without occupying them, so the reads can run there.
            inside = PlacementGroupSchedulingStrategy(reserved, -1, True)
            dataset.context.scheduling_strategy = inside
            dataset.context.scheduling_strategy_large_args = inside
        # `equal=True` would drop rows to even the streams out.
        self._streams = dataset.streaming_split(workers, equal=False)
        return [ray.cloudpickle.dumps(stream) for stream in self._streams]

    def take(self, stream: bytes) -> None:
        self._source = pickle.loads(stream)

    def open(self, epoch: int, start: int, cut: Cut, state: Any = None) -> Iterator[Window]:
        low, high = share(self._data.batch_size, cut.size, cut.rank)
        batches = iter(
            self._source.iter_batches(batch_size=max(high - low, 1), batch_format="numpy")
        )
        alone = Cut(micro=cut.micro)
        collate = self._data.collate_fn or _tensors
        while window := list(islice(batches, cut.batches)):
            pieces = []
            for span in alone.spans([len(next(iter(batch.values()))) for batch in window]):
                number = span.number * cut.size + cut.rank
                reseed(*self.key, epoch, start, number)
                rows = {
                    k: column[span.start : span.stop] for k, column in window[span.batch].items()
                }
                pieces.append(Piece(number, span.stop - span.start, collate(rows)))
            yield Window(pieces, cut.batches)
            start += cut.batches
