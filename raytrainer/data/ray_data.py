"""A `ray.data.Dataset`, streamed to the workers with no row dropped."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from raytrainer import checks
from raytrainer.data.cutting import Cut, even_run
from raytrainer.data.feed import Feed, Piece, Window
from raytrainer.data.ray_dealer import Dealer
from raytrainer.data.seeding import Key, reseed


@dataclass(frozen=True)
class RayData:
    """`batch_size` is over all workers. `collate_fn` gets a dict of NumPy arrays."""

    dataset: Any
    _: KW_ONLY
    batch_size: int
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.dataset, "iter_internal_ref_bundles"):
            checks.refuse("RayData.dataset", self.dataset, "use a ray.data.Dataset")
        checks.whole("RayData.batch_size", self.batch_size)
        checks.function("RayData.collate_fn", self.collate_fn, "batch", optional=True)


def _tensors(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {
        name: torch.from_numpy(column.copy()) if column.dtype.kind in "biufc" else list(column)
        for name, column in columns.items()
    }


class StreamLostError(Exception):
    """The actor that deals the rows out is gone, most likely together with worker 0."""


class RayDataFeed(Feed):
    own_split = True
    resumable = False

    def __init__(self, name: str, key: Key, data: RayData) -> None:
        super().__init__(name, key)
        self._data = data
        self._source: Any = None
        self._dealer: Any = None
        self._passes = 0
        self.batch_size = data.batch_size

    def split(self, workers: int, crowded: bool) -> bytes:
        """On worker 0: the dealer, which all are to `take`."""
        import ray.cloudpickle
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if self._data.batch_size < workers:
            fix = f"it is over all {workers} workers, and each needs a row: use at least {workers}"
            checks.refuse("RayData.batch_size", self._data.batch_size, fix)
        self.close()
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor: Any = ray.remote(Dealer)
        self._dealer = actor.options(num_cpus=0, scheduling_strategy=here).remote(
            self._data.dataset, self._data.batch_size, workers
        )
        if crowded or ray.available_resources().get("CPU", 0) < 1:
            ray.get(self._dealer.squeeze_in.remote(_idle_group()))
        return bytes(ray.cloudpickle.dumps(self._dealer))

    def close(self) -> None:
        """A pickled handle keeps its actor alive for as long as this process lives."""
        dealer, self._dealer = self._dealer, None
        if dealer is not None:
            import ray

            if ray.is_initialized():
                ray.kill(dealer)

    def take(self, dealer: bytes) -> None:
        self._source, self._passes = pickle.loads(dealer), 0

    def open(self, epoch: int, start: int, cut: Cut) -> Iterator[Window]:
        low, high = even_run(self._data.batch_size, cut.size, cut.rank)
        batches = self._batches(high - low, cut.rank)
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
                pieces.append(Piece(number, span.stop - span.start, collate(rows), of=span.batch))
            yield Window(pieces, cut.batches, per_rank=True)
            start += cut.batches

    def _batches(self, rows: int, rank: int) -> Iterator[dict[str, np.ndarray]]:
        from ray.exceptions import OwnerDiedError, RayActorError, RayTaskError

        self._passes += 1
        ahead = _fetch(self._source, self._passes, rank)
        try:
            while (blocks := ahead.result()) is not None:
                ahead = _fetch(self._source, self._passes, rank)
                yield from _in_batches(blocks, rows)
        except (RayActorError, OwnerDiedError) as error:
            if isinstance(error, RayTaskError):  # The dealer lives, and reports on the dataset.
                raise
            raise StreamLostError(f"The stream of {self.name} is gone") from error


def _fetch(dealer: Any, number: int, rank: int) -> Future[list[Any] | None]:
    """This worker's next hand, as slices of blocks. They travel while it trains."""
    import ray
    from ray.data.block import BlockAccessor

    future: Future[list[Any] | None] = Future()
    call = dealer.deal.remote(number, rank)

    def fetch() -> None:
        try:
            hand = ray.get(call)
            blocks = map(BlockAccessor.for_block, ray.get([span.block for span in hand or ()]))
            pairs = zip(blocks, hand or (), strict=True)
            parts = [block.slice(span.start, span.stop, copy=False) for block, span in pairs]
            future.set_result(None if hand is None else parts)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=fetch, name="raytrainer-blocks", daemon=True).start()
    return future


def _in_batches(blocks: list[Any], rows: int) -> Iterator[dict[str, np.ndarray]]:
    from ray.data.block import BlockAccessor

    def joined(parts: list[Any]) -> Any:
        if len(set(map(type, parts))) > 1:  # pandas's blocks beside Arrow's.
            parts = [BlockAccessor.for_block(part).to_arrow() for part in parts]
        batch = BlockAccessor.for_block(parts[0])
        if len(parts) > 1:
            builder = batch.builder()
            for part in parts:
                builder.add_block(part)
            batch = BlockAccessor.for_block(builder.build())
        return batch.to_batch_format("numpy")

    parts, missing = [], rows
    for block in map(BlockAccessor.for_block, blocks):
        start = 0
        while size := min(block.num_rows() - start, missing):
            parts.append(block.slice(start, start + size, copy=False))
            start, missing = start + size, missing - size
            if not missing:
                yield joined(parts)
                parts, missing = [], rows
    if parts:
        yield joined(parts)


def _idle_group() -> Any:
    """This worker's placement group, if the workers reserve its CPUs without occupying them."""
    import ray

    group = ray.util.get_current_placement_group()
    if group is None or ray.get_runtime_context().get_assigned_resources().get("CPU"):
        return None
    return group
