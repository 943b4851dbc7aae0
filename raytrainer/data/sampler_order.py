"""A loader's batches of indices: a function of the seed, the epoch and what its sampler holds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data as td

from raytrainer.data.fingerprint import FieldMarks
from raytrainer.data.parquet.dataset import ParquetDataset, shuffled
from raytrainer.data.resume.source import BatchSource, seeding, with_epochs
from raytrainer.data.sampler_settings import SamplerSettings
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.introspection.object_snapshot import ObjectSnapshot
from raytrainer.introspection.value_state import mark
from raytrainer.utils.pytree import copied
from raytrainer.utils.seeding import Key, mix, reseed, seeded_like

# These draw all their randomness when their first index is asked for.
_DRAW_ONCE = (td.SequentialSampler, td.SubsetRandomSampler, td.WeightedRandomSampler)


class SamplerOrder(BatchSource):
    """`end_processes`: those that persist would keep the data set's old epoch."""

    def __init__(
        self, name: str, key: Key, loader: td.DataLoader[Any], end_processes: Callable[[], None]
    ) -> None:
        super().__init__(name, key)
        self._dataset, self._end_processes = loader.dataset, end_processes
        self._collated = loader.batch_sampler is None
        self._outer: Any = loader.sampler if self._collated else loader.batch_sampler
        self._inner: Any = getattr(self._outer, "sampler", None)
        self.roots = [self._outer if self._inner is None else self._inner]
        self.epochal = with_epochs(self._dataset, self._outer, self._inner)
        self._lent: list[
            tuple[Any, str, Any, Any]
        ] = []  # Sampler, name, its own and our generator.
        sampler: Any = self._outer if self._inner is None else self._inner
        shuffle = type(sampler) is td.RandomSampler and not sampler.replacement
        standard = self._inner is None or type(self._outer) is td.BatchSampler
        once = type(sampler) in _DRAW_ONCE or (shuffle and not sampler._num_samples)
        self.draws_once = standard and once
        self.has_own_order = not self.draws_once
        self.generators = ObjectGenerators([self._dataset, loader.collate_fn], code=True)
        self.settings = SamplerSettings(self._dataset)
        self._may_set = not (standard and type(sampler).__module__.startswith("torch."))

    def imprint(self) -> ObjectSnapshot:
        roots = {f"{self.name}.{'sampler' if self._collated else 'batch_sampler'}": self._outer}
        if hasattr(self._dataset, "set_epoch"):
            roots[f"{self.name}.dataset"] = self._dataset
        roots[f"{self.name}.<settings>"] = self.settings.saved
        self._lend(ours=False)
        try:
            return ObjectSnapshot(roots, [self._dataset])
        finally:
            self._lend(ours=True)

    @property
    def keeps_its_state(self) -> bool:
        return not self.settings.values

    @property
    def can_pause(self) -> bool:
        return self.keeps_its_state and not self._lent

    def decides_order(self, path: str) -> bool:
        return not path.startswith(f"{self.name}.dataset.")

    def fields(self, batch: Any) -> FieldMarks:
        return []

    def rows(self) -> int | None:
        return rows_of(self._dataset)

    def read(self, epoch: int, start: int = 0, position: Any = None) -> Iterator[Any]:
        self._take_back()
        seed, source = mix(*self.key, "sampler", epoch), self._outer
        if (parquet := self._parquet(seed)) is not None:
            source = parquet if self._inner is None else _over(source, parquet)
        for sampler in (self._outer, self._inner):
            for name, own in getattr(sampler, "__dict__", {}).items():
                # torch's are told apart by their own seeds.
                others = sum(type(each[2]) is type(own) for each in self._lent)
                apart = others and not isinstance(own, torch.Generator)
                if (ours := seeded_like(own, mix(seed, others) if apart else seed)) is not None:
                    self._lent.append((sampler, name, own, ours))
        self._lend(ours=True)
        self.settings.open()
        self.set_epoch(epoch)  # It may seed them itself.
        if hasattr(self._dataset, "set_epoch"):
            self._end_processes()
        return self._batches(source, epoch, once=self.draws_once and parquet is None)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.generators.find(reseeded=bool(self.epochal))

    def copy(self, batch: Any) -> Any:
        return copied(batch) if self._collated else batch

    def close(self) -> None:
        self._take_back()
        self.settings.close()
        self._end_processes()

    def _batches(self, source: Any, epoch: int, once: bool) -> Iterator[Any]:
        def seed(number: int) -> None:
            if number and not once:
                reseed(*self.key, "order", epoch, number)

        def drawn() -> Iterator[Any]:
            yield from source if self._collated else map(list, source)

        reseed(*self.key, "order", epoch)
        yield from seeding(self.settings.watching(drawn()) if self._may_set else drawn(), 0, seed)
        self._take_back()

    def _parquet(self, seed: int) -> Iterator[int] | None:
        sampler, dataset = self._outer if self._inner is None else self._inner, self._dataset
        shuffle = type(sampler) is td.RandomSampler and not sampler.replacement
        if shuffle and isinstance(dataset, ParquetDataset) and len(sampler) == len(dataset):
            return shuffled(dataset, seed)
        return None

    def _lend(self, *, ours: bool) -> None:
        """For a pass, a sampler's generators are ones that owe nothing to earlier epochs."""
        for sampler, name, own, lent in self._lent:
            if vars(sampler).get(name) is (own if ours else lent):
                vars(sampler)[name] = lent if ours else own

    def _take_back(self) -> None:
        self._lend(ours=False)
        self._lent = []


def is_indexed(loader: Any) -> bool:
    """Return whether this is a `DataLoader` over a map-style data set."""
    return isinstance(loader, td.DataLoader) and not isinstance(loader.dataset, td.IterableDataset)


def sampler_of(loader: td.DataLoader[Any]) -> Any:
    """Return the sampler that decides the order, from inside torch's `BatchSampler` if need be."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return outer.sampler if type(outer) is td.BatchSampler else outer


def rows_of(dataset: Any) -> int | None:
    """Only of the kinds whose rows lie open: any other may do anything to load one."""
    if type(dataset) is td.Subset:
        return mark((mark(dataset.indices), rows_of(dataset.dataset)))
    if type(dataset) is td.ConcatDataset:
        return mark(list(map(rows_of, dataset.datasets)))
    if type(dataset) is td.TensorDataset:
        return mark(dataset.tensors)
    return mark(dataset) if type(dataset) in (list, tuple, range, torch.Tensor) else None


def _over(batcher: Any, sampler: Iterator[int]) -> Any:
    twin = copy.copy(batcher)
    twin.sampler = sampler
    return twin
