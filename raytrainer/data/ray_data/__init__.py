"""A `ray.data.Dataset` as training data. Ray itself is imported only by the modules beneath."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from raytrainer.utils import validation


@dataclass(frozen=True)
class RayData:
    """Reads a Ray dataset in order, as batches of consecutive rows.

    Args:
        dataset: A `ray.data.Dataset`. It is executed once for each epoch, and is not changed.
        batch_size: The rows in a batch, over all workers.
        collate_fn: Makes a microbatch of a dict of NumPy arrays. By default that is a dict of
            tensors, with a list for each column that holds no numbers.
    """

    dataset: Any
    _: KW_ONLY
    batch_size: int
    collate_fn: Callable[[dict[str, np.ndarray]], Any] | None = None

    def __post_init__(self) -> None:
        if not hasattr(self.dataset, "iter_internal_ref_bundles"):
            validation.refuse("RayData.dataset", self.dataset, "use a ray.data.Dataset")
        validation.whole("RayData.batch_size", self.batch_size)
        validation.function("RayData.collate_fn", self.collate_fn, "batch", optional=True)


class StreamLostError(Exception):
    """An execution of a dataset has lost its coordinator, its blocks or its CPUs.

    The dataset is not to blame, so a new execution can go on from the same row.
    """
