"""Settles how many samples a ready batch holds, where its form allows several answers."""

from __future__ import annotations

from typing import Any

import torch

from raytrainer.data.counting import Counts, possible_counts
from raytrainer.errors import ConfigError
from raytrainer.learner import Output


class SampleCountResolver:
    """Takes the length of the step's targets or predictions, or else the likeliest length.

    A wrong choice does no harm while all lengths grow and shrink in proportion, since the count
    only weights a mean. Once they do not, it raises a `ConfigError`.
    """

    def __init__(self) -> None:
        self._firsts: dict[Any, Counts] = {}  # Of each split, without the lengths ruled out since.

    def of(self, batch: Any, output: Output, split: str | None) -> int:
        counts = possible_counts(batch)
        for rows in (output.targets, output.preds):
            if torch.is_tensor(rows) and rows.ndim and len(rows) in counts.values():
                return len(rows)
        first = self._firsts.setdefault(split, counts)
        chosen = next(iter(first))
        if first.keys().isdisjoint(counts):  # Another kind of batch, as of another validation set.
            first, chosen = counts, next(iter(counts))
        elif chosen not in counts:
            raise _unclear(first, counts)
        first = {name: count for name, count in first.items() if name in counts}
        for name, count in first.items():
            if counts[name] != count and counts[name] * first[chosen] != counts[chosen] * count:
                raise _unclear(first, counts)
        self._firsts[split] = first
        return counts[chosen]


def _unclear(first: Counts, counts: Counts) -> ConfigError:
    lengths = ", ".join(name for name in first | counts if name.startswith("len"))
    return ConfigError(
        "The batches arrive collated, and their form does not show how many samples they hold: "
        f"it could be any of {lengths}. Means over several batches need that number. Return "
        "rt.Output(loss, weight=that number)."
    )
