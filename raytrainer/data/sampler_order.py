"""Reads batches of indices from a sampler, seeded so that each epoch's order is reproducible."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data as td

from raytrainer.data.fingerprint import FieldDigests
from raytrainer.data.parquet.dataset import ParquetDataset, shuffled_row_indices
from raytrainer.data.resume.source import BatchSource, seed_each_batch, with_set_epoch
from raytrainer.data.sampler_side_effects import SamplerSideEffects
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.introspection.value_state import batch_digest
from raytrainer.utils.pytree import copy_batch
from raytrainer.utils.seeding import Key, derive_seed, reseed, seeded_like

# These samplers draw all their random numbers when their first index is asked for.
_DRAW_ONCE = (td.SequentialSampler, td.SubsetRandomSampler, td.WeightedRandomSampler)


class SamplerOrder(BatchSource):
    """Reads batches of indices from a `DataLoader`'s sampler, with its randomness seeded by epoch.

    `stop_processes` is called to stop persistent `DataLoader` worker processes, whose copies of the
    dataset would miss a `set_epoch` call.
    """

    def __init__(
        self, name: str, key: Key, loader: td.DataLoader[Any], stop_processes: Callable[[], None]
    ) -> None:
        super().__init__(name, key)
        self._dataset, self._stop_processes = loader.dataset, stop_processes
        self._items_are_batches = loader.batch_sampler is None
        # The sampler that the loader iterates, and the one that this wraps, if any.
        self._outer: Any = loader.sampler if self._items_are_batches else loader.batch_sampler
        self._inner: Any = getattr(self._outer, "sampler", None)
        self.roots = [self._outer if self._inner is None else self._inner]
        self.epoch_aware = with_set_epoch(self._dataset, self._outer, self._inner)
        # Each entry is a sampler, an attribute name, its own generator and our seeded one.
        self._swapped: list[tuple[Any, str, Any, Any]] = []
        sampler: Any = self._outer if self._inner is None else self._inner
        is_shuffle = type(sampler) is td.RandomSampler and not sampler.replacement
        has_standard_batching = self._inner is None or type(self._outer) is td.BatchSampler
        draws_once = type(sampler) in _DRAW_ONCE or (is_shuffle and not sampler._num_samples)
        self.draws_once = has_standard_batching and draws_once
        self.has_own_order = not self.draws_once
        self.generators = ObjectGenerators([self._dataset, loader.collate_fn], code=True)
        self.settings = SamplerSideEffects(self._dataset)
        self._may_set_attributes = not (
            has_standard_batching and type(sampler).__module__.startswith("torch.")
        )

    def snapshot(self) -> ObjectSnapshot:
        attribute = "sampler" if self._items_are_batches else "batch_sampler"
        roots = {f"{self.name}.{attribute}": self._outer}
        if hasattr(self._dataset, "set_epoch"):
            roots[f"{self.name}.dataset"] = self._dataset
        roots[f"{self.name}.<settings>"] = self.settings.saved
        self._install_generators(seeded=False)
        try:
            return ObjectSnapshot(roots, [self._dataset])
        finally:
            self._install_generators(seeded=True)

    @property
    def state_survives_close(self) -> bool:
        return not self.settings.values

    @property
    def can_pause(self) -> bool:
        return self.state_survives_close and not self._swapped

    def decides_order(self, path: str) -> bool:
        return not path.startswith(f"{self.name}.dataset.")

    def field_digests(self, batch: Any) -> FieldDigests:
        return []

    def rows_digest(self) -> int | None:
        return dataset_digest(self._dataset)

    def read_all(self, epoch: int, start: int, position: Any) -> Iterator[Any]:
        self._restore_generators()
        seed, source = derive_seed(*self.key, "sampler", epoch), self._outer
        if (parquet := self._parquet_order(seed)) is not None:
            source = parquet if self._inner is None else _with_sampler(source, parquet)
        for sampler in (self._outer, self._inner):
            for name, original in getattr(sampler, "__dict__", {}).items():
                # torch's generators already differ by their own seeds.
                same_type = sum(type(entry[2]) is type(original) for entry in self._swapped)
                needs_offset = same_type and not isinstance(original, torch.Generator)
                seeded = seeded_like(
                    original, derive_seed(seed, same_type) if needs_offset else seed
                )
                if seeded is not None:
                    self._swapped.append((sampler, name, original, seeded))
        self._install_generators(seeded=True)
        self.settings.open()
        self.set_epoch(epoch)  # The user's `set_epoch` may seed the generators itself.
        if hasattr(self._dataset, "set_epoch"):
            self._stop_processes()
        return self._index_batches(source, epoch, draws_once=self.draws_once and parquet is None)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.generators.discover(reseeded=bool(self.epoch_aware))

    def copy(self, batch: Any) -> Any:
        return copy_batch(batch) if self._items_are_batches else batch

    def end_epoch_early(self) -> None:
        self._restore_generators()

    def close(self) -> None:
        self._restore_generators()
        self.settings.close()
        self._stop_processes()

    def _index_batches(self, source: Any, epoch: int, draws_once: bool) -> Iterator[Any]:
        """Yield the epoch's batches of indices from the sampler `source`, in a reproducible order.

        The global random generators are seeded before each batch is drawn. `draws_once` means that
        the sampler draws all its random numbers as the epoch starts, so the generators are seeded
        only then.
        """

        def seed(number: int) -> None:
            if number and not draws_once:
                reseed(*self.key, "order", epoch, number)

        def drawn() -> Iterator[Any]:
            yield from source if self._items_are_batches else map(list, source)

        reseed(*self.key, "order", epoch)
        yield from seed_each_batch(
            self.settings.watch(drawn()) if self._may_set_attributes else drawn(), 0, seed
        )
        self._restore_generators()

    def _parquet_order(self, seed: int) -> Iterator[int] | None:
        """Return indices shuffled by row group, to replace a `RandomSampler` on a `ParquetDataset`.

        That order reads each row group only once. Return None for any other sampler or dataset.
        """
        sampler, dataset = self._outer if self._inner is None else self._inner, self._dataset
        is_shuffle = type(sampler) is td.RandomSampler and not sampler.replacement
        if is_shuffle and isinstance(dataset, ParquetDataset) and len(sampler) == len(dataset):
            return shuffled_row_indices(dataset, seed)
        return None

    def _install_generators(self, *, seeded: bool) -> None:
        """Give the samplers epoch-seeded random generators if `seeded`, or else their own again.

        With the seeded generators, an epoch's order does not depend on earlier epochs.
        """
        for sampler, name, original, replacement in self._swapped:
            if vars(sampler).get(name) is (original if seeded else replacement):
                vars(sampler)[name] = replacement if seeded else original

    def _restore_generators(self) -> None:
        """Give the samplers their own random generators back, and discard the seeded ones."""
        self._install_generators(seeded=False)
        self._swapped = []


def is_map_style(loader: Any) -> bool:
    """Return whether `loader` is a `DataLoader` over a map-style dataset."""
    return isinstance(loader, td.DataLoader) and not isinstance(loader.dataset, td.IterableDataset)


def sampler_of(loader: td.DataLoader[Any]) -> Any:
    """Return the loader's batch sampler or sampler, unwrapping a plain torch `BatchSampler`."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return outer.sampler if type(outer) is td.BatchSampler else outer


def dataset_digest(dataset: Any) -> int | None:
    """Return a digest of a dataset's samples, or None if it would require loading them.

    Only known types such as `TensorDataset` and `list` qualify. Their subclasses do not, since a
    subclass may load its samples in any way. A `Subset` or a `ConcatDataset` always gets a digest,
    of its indices and of any wrapped datasets that qualify.
    """
    if type(dataset) is td.Subset:
        return batch_digest((batch_digest(dataset.indices), dataset_digest(dataset.dataset)))
    if type(dataset) is td.ConcatDataset:
        return batch_digest(list(map(dataset_digest, dataset.datasets)))
    if type(dataset) is td.TensorDataset:
        return batch_digest(dataset.tensors)
    return batch_digest(dataset) if type(dataset) in (list, tuple, range, torch.Tensor) else None


def _with_sampler(batch_sampler: Any, sampler: Iterator[int]) -> Any:
    """Return a shallow copy of a batch sampler that draws from `sampler`."""
    clone = copy.copy(batch_sampler)
    clone.sampler = sampler
    return clone
