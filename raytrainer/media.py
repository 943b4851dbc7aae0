"""What `context().log` takes besides numbers and texts. Each is rendered when it is made."""

from __future__ import annotations

import io
import json
import math
from typing import Any, ClassVar

import numpy as np
import torch

from raytrainer.tracking.events import MediaLogged
from raytrainer.utils import validation

_CHANNELS = (1, 3, 4)
_GAP = 2
_BINS = 64
_FORMS = "use (H, W), (C, H, W), (H, W, C), or a batch of those with channels; C is 1, 3 or 4"


class Image:
    """From a tensor or an array, a PIL image, or a matplotlib figure. A batch becomes a grid.

    Floats from 0 to 1 and whole numbers from 0 to 255 stand as they are. Others are stretched.
    """

    _kind: ClassVar[str] = "image"

    def __init__(self, source: Any) -> None:
        import PIL.Image

        file = io.BytesIO()
        if hasattr(source, "savefig"):
            _check_size(*(round(side) for side in source.bbox.size))
            source.savefig(file, format="png", dpi="figure")
        else:
            given = isinstance(source, PIL.Image.Image)
            picture = source.convert("RGBA") if given else PIL.Image.fromarray(_pixels(source))
            _check_size(*picture.size)
            picture.save(file, "png")
        self._data = file.getvalue()


class Histogram:
    """Of all the numbers in a tensor or an array. Those that are not finite are only counted."""

    _kind: ClassVar[str] = "histogram"

    def __init__(self, values: Any) -> None:
        every = _tensor("Histogram", values).flatten()
        finite = every[every.isfinite()].double()
        low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 0.0)
        if low == high:
            low, high = low - (room := max(abs(low), 1.0) / 2), high + room
        summary = {
            "edges": np.linspace(low, high, _BINS + 1).tolist(),
            "counts": finite.histc(_BINS, low, high).long().tolist(),
            "sum": float(finite.sum()),
            "squares": float(finite.square().sum()),
            "not_finite": len(every) - len(finite),
        }
        self._data = json.dumps(summary).encode()


def as_event(value: Image | Histogram, name: str, step: int) -> MediaLogged:
    return MediaLogged(name=name, kind=value._kind, data=value._data, step=step)


def _tensor(name: str, given: Any) -> torch.Tensor:
    try:
        given = given.detach() if torch.is_tensor(given) else torch.from_numpy(np.array(given))
    except (TypeError, ValueError, RuntimeError):
        validation.refuse(name, type(given).__name__, "use a tensor or an array of numbers")
    if given.is_complex() or not given.numel():
        validation.refuse(name, (given.dtype, tuple(given.shape)), "use one or more real numbers")
    return given.to_dense().cpu()  # type: ignore[no-any-return]


def _pixels(source: Any) -> np.ndarray:
    tensor = _tensor("Image", source)
    batch = tensor[(None,) * (4 - tensor.ndim)]
    if not 2 <= tensor.ndim <= 4 or {batch.shape[1], batch.shape[3]}.isdisjoint(_CHANNELS):
        validation.refuse("Image", tuple(tensor.shape), _FORMS)
    batch = batch.permute(0, 2, 3, 1) if batch.shape[1] in _CHANNELS else batch
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows, tall, wide = math.ceil(count / columns), height + _GAP, width + _GAP
    _check_size(columns * wide - _GAP, rows * tall - _GAP)
    grid = torch.zeros(rows * tall - _GAP, columns * wide - _GAP, channels, dtype=torch.uint8)
    for number, cell in enumerate(_as_bytes(batch)):
        top, left = number // columns * tall, number % columns * wide
        grid[top : top + height, left : left + width] = cell
    return grid.squeeze(2).numpy()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    top = 1.0 if tensor.is_floating_point() or tensor.dtype is torch.bool else 255.0
    values = tensor.float()
    finite = values[values.isfinite()]
    low, high = map(float, finite.aminmax()) if len(finite) else (0.0, top)
    if (low >= 0 and high <= top) or low == high:
        low, high = 0.0, top
    return ((values - low) / (high - low)).nan_to_num(0).clamp(0, 1).mul(255).round().byte()


def _check_size(width: int, height: int) -> None:
    if max(width, height) > validation.IMAGE_SIDE:
        validation.refuse(
            "Image", (width, height), f"use at most {validation.IMAGE_SIDE} pixels a side"
        )
