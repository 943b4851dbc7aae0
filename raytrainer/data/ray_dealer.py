"""The actor that runs a Ray dataset, and tells each worker which rows of which blocks are its own.

Ray's own split deals whole blocks, so a worker runs dry early and the steps shrink.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from raytrainer.data.cutting import even_run

_SPECIAL_NEEDS = ("num_gpus", "memory", "resources", "accelerator_type", "label_selector")


class Slice(NamedTuple):
    block: Any  # A reference: no row passes through the dealer.
    start: int
    stop: int


Hand = list[Slice]


def rounds(blocks: Iterator[Slice], batch_size: int, workers: int) -> Iterator[list[Hand]]:
    """A hand for each worker, with its share of whole batches; then of the short last one.

    A round takes about one block for each worker, so few blocks travel to two of them.
    """
    waiting: deque[Slice] = deque()

    def deal(*sizes: int) -> list[Hand]:
        runs = ([even_run(size, workers, rank) for size in sizes] for rank in range(workers))
        return [_take(waiting, sum(high - low for low, high in own)) for own in runs]

    rows = fresh = 0
    for block in blocks:
        waiting.append(block)
        rows, fresh = rows + block.stop, fresh + 1
        if fresh >= workers and rows >= batch_size:
            yield deal(*[batch_size] * (rows // batch_size))
            rows, fresh = rows % batch_size, 0
    if rows:
        yield deal(*[batch_size] * (rows // batch_size), rows % batch_size)


def _take(waiting: deque[Slice], rows: int) -> Hand:
    hand = []
    while rows:
        block, start, stop = waiting.popleft()
        hand.append(Slice(block, start, end := min(stop, start + rows)))
        rows -= end - start
        if end < stop:
            waiting.appendleft(Slice(block, end, stop))
    return hand


class Dealer:
    """All workers make the same passes over the data, and number them alike."""

    def __init__(self, dataset: Any, batch_size: int, workers: int) -> None:
        self._dataset, self._batch_size, self._workers = dataset, batch_size, workers
        self._number = 0
        self._rounds: Iterator[list[Hand]] = iter(())
        self._hands: list[deque[Hand]] = []
        self._error: Exception | None = None

    def deal(self, number: int, rank: int) -> Hand | None:
        """The next hand of that pass, unless it is over."""
        if number > self._number:
            self._number, self._error = number, None
            self._rounds = rounds(self._blocks(), self._batch_size, self._workers)
            self._hands = [deque() for _ in range(self._workers)]
        if number < self._number:
            return None
        if not self._hands[rank] and self._error is None:
            try:
                for hands, hand in zip(self._hands, next(self._rounds, ()), strict=False):
                    hands.append(hand)
            except Exception as error:
                self._error = error  # No worker may take it for the data's end.
        if not self._hands[rank] and self._error is not None:
            raise self._error
        return self._hands[rank].popleft() if self._hands[rank] else None

    def squeeze_in(self, group: Any) -> None:
        """Have the dataset's work start although no CPU is free.

        A `DataContext` cannot do this. Reads take their placement when the dataset is defined, and
        shuffles choose their own. This actor serves one dataset, so nothing else is affected.
        """
        from ray.actor import ActorClass
        from ray.remote_function import RemoteFunction

        for kind in (RemoteFunction, ActorClass):
            if hasattr(kind, "_remote"):
                kind._remote = _squeezed(kind._remote, group)  # type: ignore[method-assign]

    def _blocks(self) -> Iterator[Slice]:
        for bundle in self._dataset.iter_internal_ref_bundles():
            for block, about in zip(bundle.block_refs, bundle.metadata, strict=True):
                if about.num_rows != 0:
                    yield Slice(block, 0, about.num_rows)


def _squeezed(submit: Callable[..., Any], group: Any) -> Callable[..., Any]:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    cpus = max(bundle.get("CPU", 0) for bundle in group.bundle_specs) if group else 0

    def submit_anyway(what: Any, *arguments: Any, **options: Any) -> Any:
        # Ray Data itself limits its actors and generators, and a paused one would keep a CPU for
        # good. But a shuffle submits all its tasks at once, so those queue for the group.
        queued = not getattr(what, "_is_generator", True)
        anywhere = options.get("scheduling_strategy") in (None, "DEFAULT", "SPREAD")
        special = any(options.get(name) for name in _SPECIAL_NEEDS)
        if cpus and queued and anywhere and not special and options.get("num_cpus") != 0:
            inside = PlacementGroupSchedulingStrategy(group)
            options |= {"num_cpus": min(cpus, 1), "scheduling_strategy": inside}
        else:
            options["num_cpus"] = 0
        return submit(what, *arguments, **options)

    return submit_anyway
