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
from raytrainer.data.cutting import Cut, even_run
from raytrainer.data.feed import Feed, Piece, Window
from raytrainer.data.seeding import reseed

_SPECIAL_NEEDS = ("num_gpus", "memory", "resources", "accelerator_type", "label_selector")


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


class StreamLostError(Exception):
    """The actor that deals the rows out is gone, most likely together with worker 0."""


class RayDataFeed(Feed):
    own_split = True
    resumable = False

    def __init__(self, name: str, key: tuple[int | str, ...], data: RayData) -> None:
        super().__init__(name, key)
        self._data = data
        self._source: Any = None
        self._dealer: Any = None
        self.batch_size = data.batch_size

    def split(self, workers: int, crowded: bool) -> list[bytes]:
        """On worker 0: a stream for each worker, which it is to `take`."""
        import ray.cloudpickle

        if self._data.batch_size < workers:
            fix = f"it is over all {workers} workers, and each needs a row: use at least {workers}"
            checks.refuse("RayData.batch_size", self._data.batch_size, fix)
        self.close()
        # `equal=True` would drop rows to even the streams out.
        streams = self._data.dataset.streaming_split(workers, equal=False)
        self._dealer = streams[0]._coord_actor
        if crowded or ray.available_resources().get("CPU", 0) < 1:
            ray.get(self._dealer.__ray_call__.remote(_squeeze_in, _idle_group()))
        return [ray.cloudpickle.dumps(stream) for stream in streams]

    def close(self) -> None:
        """A pickled handle keeps its actor alive for as long as this process lives."""
        dealer, self._dealer = self._dealer, None
        if dealer is not None:
            import ray

            if ray.is_initialized():
                ray.kill(dealer)

    def take(self, stream: bytes) -> None:
        self._source = pickle.loads(stream)

    def open(self, epoch: int, start: int, cut: Cut) -> Iterator[Window]:
        low, high = even_run(self._data.batch_size, cut.size, cut.rank)
        batches = self._batches(high - low)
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

    def _batches(self, rows: int) -> Iterator[dict[str, np.ndarray]]:
        from ray.exceptions import OwnerDiedError, RayActorError, RayTaskError

        try:
            yield from self._source.iter_batches(batch_size=rows, batch_format="numpy")
        except (RayActorError, OwnerDiedError) as error:
            if isinstance(error, RayTaskError):  # The dealer lives, and reports on the dataset.
                raise
            raise StreamLostError(f"The stream of {self.name} is gone") from error


def _idle_group() -> Any:
    """This worker's placement group, if the workers reserve its CPUs without occupying them."""
    import ray

    group = ray.util.get_current_placement_group()
    if group is None or ray.get_runtime_context().get_assigned_resources().get("CPU"):
        return None
    return group


def _squeeze_in(dealer: object, group: Any) -> None:
    """In the actor that runs a dataset: have its work start although no CPU is free.

    A `DataContext` cannot do this. Reads take their placement when the dataset is defined, and
    shuffles choose their own. The actor serves this one dataset, so nothing else is affected.
    """
    from ray.actor import ActorClass
    from ray.remote_function import RemoteFunction
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    cpus = max(bundle.get("CPU", 0) for bundle in group.bundle_specs) if group else 0

    def squeezed(submit: Callable[..., Any]) -> Callable[..., Any]:
        def submit_anyway(what: Any, *arguments: Any, **options: Any) -> Any:
            # Ray Data itself limits its actors and generators, and a paused one would keep a CPU
            # for good. But a shuffle submits all its tasks at once, so those queue for the group.
            queued = isinstance(what, RemoteFunction) and not what._is_generator
            anywhere = options.get("scheduling_strategy") in (None, "DEFAULT", "SPREAD")
            special = any(options.get(name) for name in _SPECIAL_NEEDS)
            if cpus and queued and anywhere and not special and options.get("num_cpus") != 0:
                inside = PlacementGroupSchedulingStrategy(group)
                options |= {"num_cpus": min(cpus, 1), "scheduling_strategy": inside}
            else:
                options["num_cpus"] = 0
            return submit(what, *arguments, **options)

        return submit_anyway

    for kind in (RemoteFunction, ActorClass):
        kind._remote = squeezed(kind._remote)  # type: ignore[method-assign]
