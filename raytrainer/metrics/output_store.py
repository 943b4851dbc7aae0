"""Keeps a split's model outputs, for metric functions that cannot be averaged over batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from raytrainer.metrics.functions import DATA_FIELDS, MicrobatchInfo


class StoreSizes(NamedTuple):
    """Holds the bytes in the `OutputStore`s of some ranks."""

    total: int
    by_field: dict[str, int]  # Only the fields that all of these ranks still store.

    @classmethod
    def of(cls, store: OutputStore) -> StoreSizes:
        """Return the sizes of one store."""
        return cls(store.nbytes, dict(store.sizes))

    def merge(self, other: StoreSizes) -> StoreSizes:
        """Return the sizes of this one's stores together with those of `other`."""
        common = {k: n + other.by_field[k] for k, n in self.by_field.items() if k in other.by_field}
        return StoreSizes(self.total + other.total, common)


class OutputStore:
    """Stores a split's predictions, targets and extras, so metrics can run on the whole split.

    Each of these `Output` fields is stored serialized, and either for every microbatch of the split
    so far or for no microbatch.
    """

    def __init__(self) -> None:
        self.microbatches: list[MicrobatchInfo] = []
        self.data: dict[str, list[bytes]] = {name: [] for name in sorted(DATA_FIELDS)}
        self.sizes = dict.fromkeys(self.data, 0)  # In bytes.

    @property
    def nbytes(self) -> int:
        """The total size of the stored predictions, targets and extras, in bytes."""
        return sum(self.sizes.values())

    def add(self, microbatch: MicrobatchInfo, data: Mapping[str, bytes]) -> None:
        """Store one microbatch's serialized `Output` fields, such as its predictions.

        A field that is missing from `data` is dropped for the whole split.
        """
        self.drop(self.data.keys() - data.keys())
        if self.data:
            self.microbatches.append(microbatch)
        for name, chunks in self.data.items():
            chunks.append(data[name])
            self.sizes[name] += len(data[name])

    def merge(self, other: OutputStore) -> None:
        """Append the microbatch outputs that `other` holds to this store's.

        An `Output` field, such as `preds`, is kept only if both stores have it.
        """
        self.drop(self.data.keys() - other.data.keys())
        for index, microbatch in enumerate(other.microbatches):
            self.add(microbatch, {name: chunks[index] for name, chunks in other.data.items()})

    def drop(self, names: Iterable[str]) -> None:
        """Delete the named `Output` fields, and stop storing them for the rest of the split."""
        for name in self.data.keys() & set(names):
            del self.data[name], self.sizes[name]
        if not self.data:
            self.microbatches = []

    def state_dict(self) -> dict[str, Any]:
        """Return the stored outputs, packed into a few large arrays for sending or saving.

        Many small arrays would each cost a message or a checkpoint entry.
        """
        rows = [
            [
                info.samples,
                info.loss_weight,
                info.loss is not None,
                info.loss or 0.0,
                *info.sort_key,
            ]
            for info in self.microbatches
        ]
        data = {
            name: [
                np.frombuffer(b"".join(chunks), np.uint8),
                np.array([*map(len, chunks)], np.int64),
            ]
            for name, chunks in self.data.items()
            if chunks
        }
        return {"fields": list(self.data), "data": data, "rows": np.array(rows) if rows else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the stored predictions, targets and extras with those saved by `state_dict`."""
        rows = [] if state["rows"] is None else state["rows"].tolist()
        self.microbatches = [
            MicrobatchInfo(
                tuple(map(int, sort_key)), int(samples), loss_weight, loss if has_loss else None
            )
            for samples, loss_weight, has_loss, loss, *sort_key in rows
        ]
        self.data = {name: [] for name in state["fields"]}
        for name, (raw, lengths) in state["data"].items():
            bounds = pairwise(accumulate(lengths.tolist(), initial=0))
            self.data[name] = [raw[start:stop].tobytes() for start, stop in bounds]
        self.sizes = {name: sum(map(len, chunks)) for name, chunks in self.data.items()}
