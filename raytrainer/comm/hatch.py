"""Collectives on any tensors of the host, through two trays of shared memory for each worker.

They pass a trayful at a time, and the trays are used in turn. So one barrier for each is enough:
nobody fills a tray again before all have passed the next.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from raytrainer.comm.packing import packs

TRAY_BYTES = 2 << 20
_HEAD = 8  # Bytes that give a message's length.


class ShmStaging:
    def __init__(self, buffers: Sequence[torch.Tensor], place: int, meet: Callable[[], None]):
        turns = zip(*(each.chunk(2) for each in buffers), strict=True)
        self._turns = [(trays, [tray.numpy().data for tray in trays]) for trays in turns]
        self._place, self._meet = place, meet

    def all_gather(self, runs: torch.Tensor) -> None:
        """A row for each worker."""
        for part in runs.split(TRAY_BYTES // runs.itemsize, 1):
            trays = self._show(part[self._place])
            for place, tray in enumerate(trays):
                if place != self._place:
                    part[place].copy_(tray)

    def reduce_scatter(self, total: torch.Tensor, runs: torch.Tensor) -> None:
        width = TRAY_BYTES // runs.itemsize // len(runs)
        for into, part in zip(total.split(width), runs.split(width, 1), strict=True):
            first, second, *others = (tray[self._place] for tray in self._show(part))
            torch.add(first, second, out=into)
            for other in others:
                into.add_(other)

    def exchange(self, held: Mapping[int, Sequence[torch.Tensor]]) -> None:
        """All take the tensors that are `held` at each place. All places hand them out at once."""
        dense = {place: [each.contiguous() for each in own] for place, own in held.items()}
        loads = {place: _trayfuls(own) for place, own in dense.items()}
        for turn in range(max(map(len, loads.values()), default=0)):
            trays, _ = self._turn()
            now = {place: load[turn] for place, load in loads.items() if turn < len(load)}
            if own := now.pop(self._place, None):
                torch._foreach_copy_(_laid_on(trays[self._place], own), own)
            self._meet()
            for place, pack in now.items():
                torch._foreach_copy_(pack, _laid_on(trays[place], pack))
        for place in held.keys() - {self._place}:
            for tensor, filled in zip(held[place], dense[place], strict=True):
                if filled is not tensor:
                    tensor.copy_(filled)

    def gather_bytes(self, data: bytes) -> list[memoryview] | None:
        """They last until the next call. `None`, for all, if any do not fit on a tray."""
        _, trays = self._turn()
        message = len(data).to_bytes(_HEAD, "little") + data[: TRAY_BYTES - _HEAD]
        trays[self._place][: len(message)] = message
        self._meet()
        ends = [_HEAD + int.from_bytes(tray[:_HEAD], "little") for tray in trays]
        if max(ends) > TRAY_BYTES:
            return None
        return [tray[_HEAD:end] for tray, end in zip(trays, ends, strict=True)]

    def _turn(self) -> tuple[tuple[torch.Tensor, ...], list[memoryview]]:
        self._turns.reverse()
        return self._turns[0]

    def _show(self, own: torch.Tensor) -> list[torch.Tensor]:
        trays = [tray[: own.nbytes].view(own.dtype).view(own.shape) for tray in self._turn()[0]]
        trays[self._place].copy_(own)
        self._meet()
        return trays


def _trayfuls(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    flats: list[torch.Tensor] = []
    for tensor in tensors:
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        flats += flat.split(TRAY_BYTES // flat.itemsize) if flat.nbytes > TRAY_BYTES else [flat]
    return packs(flats, TRAY_BYTES)


def _laid_on(tray: torch.Tensor, pack: list[torch.Tensor]) -> list[torch.Tensor]:
    typed, lengths = tray.view(pack[0].dtype), [flat.numel() for flat in pack]
    return list(typed.split_with_sizes([*lengths, typed.numel() - sum(lengths)])[:-1])
