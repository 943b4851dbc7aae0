"""Support for training on a `ray.data.Dataset`. Only this package's submodules import Ray."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from raytrainer.utils import validation


@dataclass(frozen=True)
class RayData:
    """Wraps a Ray dataset so that it is read in order, as batches of consecutive rows.

    Args:
        dataset: A `ray.data.Dataset`. It is executed once for each epoch, and is not changed.
        batch_size: The number of rows in a global batch, over all workers.
        collate_fn: A function that turns a dict of NumPy arrays into a microbatch. The default
            gives a dict of tensors, with a list for each column that is not numeric.
    """

    dataset: Any
    _: KW_ONLY
    batch_size: int
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.dataset, "iter_internal_ref_bundles"):
            validation.refuse("RayData.dataset", self.dataset, "use a ray.data.Dataset")
        validation.check_integer("RayData.batch_size", self.batch_size)
        validation.check_callable("RayData.collate_fn", self.collate_fn, "batch", optional=True)


class ExecutionLostError(Exception):
    """Signals that a running Ray dataset has lost its executing actor, its blocks or its CPUs.

    The dataset itself is not at fault, so a new execution can continue from the same row.
    """
