"""Holds a step's window until the step is committed, and has the next one ready on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from raytrainer.data.feed import Window
from raytrainer.data.nested import leaves, to_device
from raytrainer.record.system import Activity


class Reader:
    def __init__(
        self, open_: Callable[[], Iterator[Window]], device: torch.device, activity: Activity
    ) -> None:
        self._open, self._device, self._activity = open_, device, activity
        self._moves = device.type != "cpu"
        self._windows: Iterator[Window] | None = None
        self._loaded: list[Window | Exception | None] = []
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None

    def current(self) -> Window | None:
        """`None` once the data has run out."""
        if not self._loaded:
            self._load()
        window = self._loaded[0]
        if isinstance(window, Exception):
            raise window
        if self._stream is not None and window is not None:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_stream(self._stream)
            for leaf in leaves([piece.batch for piece in window.pieces]):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda and not leaf.is_sparse:
                    leaf.record_stream(computing)
        return window

    def load_ahead(self) -> None:
        """Call while the device is busy. An error waits for the step that it belongs to."""
        if self._moves and len(self._loaded) == 1 and isinstance(self._loaded[0], Window):
            self._load()

    def advance(self) -> None:
        del self._loaded[:1]

    def reset(self) -> None:
        """Forget what was read: the next window comes from opening the data anew."""
        self._windows, self._loaded = None, []

    def _load(self) -> None:
        try:
            with self._activity("loading"):
                if self._windows is None:
                    self._windows = self._open()
                window = next(self._windows, None)
                if window is not None and self._moves:
                    window = self._to_device(window)
            self._loaded.append(window)
        except Exception as error:
            self._loaded.append(error)

    def _to_device(self, window: Window) -> Window:
        with torch.cuda.stream(self._stream):  # Without a stream this does nothing.
            pieces = [p._replace(batch=to_device(p.batch, self._device)) for p in window.pieces]
        return replace(window, pieces=pieces)
