"""Images and histograms, as `log_image` takes them."""

from __future__ import annotations

import io
import json
from typing import Any

from raytrainer.loggers.points import MediaItem

_WIDTH, _HEIGHT, _MARGIN = 384, 240, 20
_THUMBNAIL = 256  # The longer side of the one that MLflow makes.


def picture_of(item: MediaItem) -> Any:
    from PIL import Image, ImageDraw

    if item.kind == "image":
        image = Image.open(io.BytesIO(item.data), formats=["png"])
        least = -(-max(image.size) // _THUMBNAIL)  # Else the thumbnail would have no pixel.
        size = max(image.width, least), max(image.height, least)
        return image.resize(size, Image.Resampling.NEAREST)
    found = json.loads(item.data)
    edges, counts = found["edges"], found["counts"]
    picture = Image.new("RGB", (_WIDTH + 2 * _MARGIN, _HEIGHT + 2 * _MARGIN), "white")
    draw, width, floor = ImageDraw.Draw(picture), _WIDTH / len(counts), _MARGIN + _HEIGHT
    for number, count in enumerate(counts):
        if count:
            left, top = _MARGIN + number * width, floor - _HEIGHT * count / max(counts)
            draw.rectangle((left, top, left + width - 2, floor), "#1f9bcf")
    others = f", and {found['not_finite']:,} not finite" if found["not_finite"] else ""
    draw.text((_MARGIN, 4), f"{sum(counts):,} values{others}", "black")
    for share, anchor in ((0, "la"), (0.5, "ma"), (1, "ra")):
        label = f"{edges[int(share * len(counts))]:.3g}"
        draw.text((_MARGIN + share * _WIDTH, floor + 4), label, "black", anchor=anchor)
    return picture
