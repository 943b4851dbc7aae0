"""The outputs that are kept for metric functions, field by field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from raytrainer.metrics.functions import DATA_FIELDS, MicrobatchInfo


class OutputStore:
    """A field is kept for every microbatch of the split so far, or else for none."""

    def __init__(self) -> None:
        self.microbatches: list[MicrobatchInfo] = []
        self.data: dict[str, list[bytes]] = {name: [] for name in sorted(DATA_FIELDS)}
        self.sizes = dict.fromkeys(self.data, 0)  # In bytes.

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def add(self, microbatch: MicrobatchInfo, data: Mapping[str, bytes]) -> None:
        """Keep a microbatch. A field that it comes without is dropped for the whole split."""
        self.drop(self.data.keys() - data.keys())
        if self.data:
            self.microbatches.append(microbatch)
        for name, kept in self.data.items():
            kept.append(data[name])
            self.sizes[name] += len(data[name])

    def merge(self, other: OutputStore) -> None:
        self.drop(self.data.keys() - other.data.keys())
        for index, microbatch in enumerate(other.microbatches):
            self.add(microbatch, {name: kept[index] for name, kept in other.data.items()})

    def drop(self, names: Iterable[str]) -> None:
        for name in self.data.keys() & set(names):
            del self.data[name], self.sizes[name]
        if not self.data:
            self.microbatches = []

    def state_dict(self) -> dict[str, Any]:
        """Return a few large arrays, since each one costs a message or an entry in a file."""
        rows = [
            [each.samples, each.loss_weight, each.loss is not None, each.loss or 0.0, *each.place]
            for each in self.microbatches
        ]
        data = {
            name: [np.frombuffer(b"".join(kept), np.uint8), np.array([*map(len, kept)], np.int64)]
            for name, kept in self.data.items()
            if kept
        }
        return {"fields": list(self.data), "data": data, "rows": np.array(rows) if rows else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rows = [] if state["rows"] is None else state["rows"].tolist()
        self.microbatches = [
            MicrobatchInfo(tuple(map(int, place)), int(samples), weight, loss if has_loss else None)
            for samples, weight, has_loss, loss, *place in rows
        ]
        self.data = {name: [] for name in state["fields"]}
        for name, (raw, lengths) in state["data"].items():
            bounds = pairwise(accumulate(lengths.tolist(), initial=0))
            self.data[name] = [raw[start:stop].tobytes() for start, stop in bounds]
        self.sizes = {name: sum(map(len, kept)) for name, kept in self.data.items()}
