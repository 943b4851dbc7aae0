"""The parts of a model that are sharded or recomputed as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

Classes = tuple[type[nn.Module], ...]


def blocks_of(model: nn.Module, classes: Classes | None) -> list[nn.Module]:
    """The outermost modules of the given classes, or else those that a container repeats."""
    return list(dict.fromkeys(_blocks(model, classes)))


def _blocks(parent: nn.Module, classes: Classes | None) -> Iterator[nn.Module]:
    kinds = Counter(type(child) for child in parent.children())
    container = isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in parent.children():
        if classes is not None:
            chosen = isinstance(child, classes)
        else:
            runs = not isinstance(child, nn.ModuleList | nn.ModuleDict)
            trained = next(child.parameters(), None) is not None
            chosen = container and kinds[type(child)] > 1 and runs and trained
        yield from [child] if chosen else _blocks(child, classes)
