"""Defines the stand-in for `self.logger`, which passes what it is given to `Context.log`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from raytrainer.lightning.unavailable import UnavailableValueError
from raytrainer.media import Histogram, Image
from raytrainer.train.context import context
from raytrainer.utils.machine import imported_module


def record(split: str, name: str, value: Any) -> None:
    """Log a value under a module's name for it, which the history prefixes with the split."""
    name = name.removeprefix(f"{split}/")
    context().log(f"logged/{name}" if name in ("loss", "train/loss", "valid/loss") else name, value)


class LoggerView:
    """Offers the methods of Lightning's loggers, and as `experiment` those of a `SummaryWriter`.

    Values are recorded at the run's own step, whatever step is given.
    """

    @property
    def experiment(self) -> LoggerView:
        """This object, in the role of TensorBoard's writer."""
        return self

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log several numbers."""
        for name, value in metrics.items():
            self.add_scalar(name, value)

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        """Log a number."""
        record(context().split, tag, scalar_value)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: int | None = None
    ) -> None:
        """Log several numbers under one prefix."""
        self.log_metrics({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()})

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        """Log a text."""
        context().log(tag, text_string)

    def add_histogram(
        self, tag: str, values: Any, global_step: int | None = None, bins: Any = None
    ) -> None:
        """Log a histogram, in the usual number of bins."""
        context().log(tag, Histogram(values))

    def add_image(
        self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "CHW"
    ) -> None:
        """Log an image, or a batch of them as a grid."""
        order = [dataformats.index(axis) for axis in "NCHW" if axis in dataformats]
        context().log(tag, Image(torch.as_tensor(img_tensor).permute(order)))

    def add_images(
        self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "NCHW"
    ) -> None:
        """Log a batch of images as a grid."""
        self.add_image(tag, img_tensor, dataformats=dataformats)

    def add_figure(
        self, tag: str, figure: Any, global_step: int | None = None, close: bool = True
    ) -> None:
        """Log a matplotlib figure."""
        context().log(tag, Image(figure))
        if close and (pyplot := imported_module("matplotlib.pyplot")):
            pyplot.close(figure)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnavailableValueError(
            f"self.logger has no {name} here. Use self.log, rt.context().log, or the experiment's "
            "add_scalar, add_image, add_figure, add_histogram and add_text."
        )
