"""Defines the images and histograms that `context().log` accepts besides numbers and text."""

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
_GRID_GAP = 2
_HISTOGRAM_BINS = 64
_SHAPE_HINT = "use (H, W), (C, H, W), (H, W, C), or a batch of those with channels; C is 1, 3 or 4"


class Image:
    """Holds an image to pass to `context().log`. It is encoded as PNG at construction.

    Floats from 0 to 1 and integers from 0 to 255 are used as they are. Other values are rescaled to
    the full range.

    Args:
        source: A PIL image, a matplotlib figure, or a tensor or array of shape (H, W), (C, H, W) or
            (H, W, C) with 1, 3 or 4 channels. A batch of images with channels becomes a grid.

    Raises:
        ConfigError: If the source has an unsupported type or shape, or is too large.
    """

    _kind: ClassVar[str] = "image"

    def __init__(self, source: Any) -> None:
        import PIL.Image

        file = io.BytesIO()
        if hasattr(source, "savefig"):
            _check_size(*(round(side) for side in source.bbox.size))
            source.savefig(file, format="png", dpi="figure")
        else:
            is_pil = isinstance(source, PIL.Image.Image)
            picture = (
                source.convert("RGBA") if is_pil else PIL.Image.fromarray(_to_pixel_grid(source))
            )
            _check_size(*picture.size)
            picture.save(file, "png")
        self._data = file.getvalue()


class Histogram:
    """Holds a histogram to pass to `context().log`. It is computed at construction.

    Args:
        values: A tensor or array of any shape. Values that are not finite are counted, but are in
            no bin.

    Raises:
        ConfigError: If `values` is empty or does not hold real numbers.
    """

    _kind: ClassVar[str] = "histogram"

    def __init__(self, values: Any) -> None:
        flat = _to_cpu_tensor("Histogram", values).flatten()
        finite = flat[flat.isfinite()].double()
        low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 0.0)
        if low == high:
            low, high = low - (margin := max(abs(low), 1.0) / 2), high + margin
        summary = {
            "edges": np.linspace(low, high, _HISTOGRAM_BINS + 1).tolist(),
            "counts": finite.histc(_HISTOGRAM_BINS, low, high).long().tolist(),
            "sum": float(finite.sum()),
            "squares": float(finite.square().sum()),
            "not_finite": len(flat) - len(finite),
        }
        self._data = json.dumps(summary).encode()


def to_media_event(value: Image | Histogram, name: str, step: int) -> MediaLogged:
    """Wrap a logged image or histogram in a `MediaLogged` event, for the run's loggers."""
    return MediaLogged(name=name, kind=value._kind, data=value._data, step=step)


def _to_cpu_tensor(name: str, value: Any) -> torch.Tensor:
    """Convert a tensor or array to a dense CPU tensor. `name` is used in the error message."""
    try:
        value = value.detach() if torch.is_tensor(value) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        validation.refuse(name, type(value).__name__, "use a tensor or an array of numbers")
    if value.is_complex() or not value.numel():
        validation.refuse(name, (value.dtype, tuple(value.shape)), "use one or more real numbers")
    return value.to_dense().cpu()  # type: ignore[no-any-return]


def _to_pixel_grid(source: Any) -> np.ndarray:
    """Convert an image or a batch of images to one uint8 array, with a batch as a grid."""
    tensor = _to_cpu_tensor("Image", source)
    batch = tensor[(None,) * (4 - tensor.ndim)]
    if not 2 <= tensor.ndim <= 4 or {batch.shape[1], batch.shape[3]}.isdisjoint(_CHANNELS):
        validation.refuse("Image", tuple(tensor.shape), _SHAPE_HINT)
    batch = batch.permute(0, 2, 3, 1) if batch.shape[1] in _CHANNELS else batch
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows, row_step, col_step = math.ceil(count / columns), height + _GRID_GAP, width + _GRID_GAP
    _check_size(columns * col_step - _GRID_GAP, rows * row_step - _GRID_GAP)
    grid = torch.zeros(
        rows * row_step - _GRID_GAP, columns * col_step - _GRID_GAP, channels, dtype=torch.uint8
    )
    for number, cell in enumerate(_to_uint8(batch)):
        top, left = number // columns * row_step, number % columns * col_step
        grid[top : top + height, left : left + width] = cell
    return grid.squeeze(2).numpy()


def _to_uint8(tensor: torch.Tensor) -> torch.Tensor:
    """Convert pixel values to uint8, from a range of 0 to 1 for floats or 0 to 255 for integers.

    If any value lies outside that range, all values are rescaled by their minimum and maximum.
    """
    top = 1.0 if tensor.is_floating_point() or tensor.dtype is torch.bool else 255.0
    values = tensor.float()
    finite = values[values.isfinite()]
    low, high = map(float, finite.aminmax()) if len(finite) else (0.0, top)
    if (low >= 0 and high <= top) or low == high:
        low, high = 0.0, top
    return ((values - low) / (high - low)).nan_to_num(0).clamp(0, 1).mul(255).round().byte()


def _check_size(width: int, height: int) -> None:
    """Raise `ConfigError` if either side of an image is too long."""
    if max(width, height) > validation.IMAGE_SIDE:
        validation.refuse(
            "Image", (width, height), f"use at most {validation.IMAGE_SIDE} pixels a side"
        )
