"""A model's saved buffers, such as BatchNorm's statistics, which a forward pass may change."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

Form = tuple[torch.Size, torch.dtype]


def forms_of(tensors: Iterable[Any]) -> list[Form]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class BufferTracker:
    def __init__(self, model: nn.Module, names: Collection[str] | None = None) -> None:
        """With `names`, it holds only those."""
        # By name, since a module may replace a buffer instead of changing it in place.
        places = {
            f"{path}.{name}".lstrip("."): (module._buffers, name)
            for path, module in (model.named_modules() if names is None or names else ())
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.layout == torch.strided
            and name not in module._non_persistent_buffers_set
        }
        self._names = [name for name in places if names is None or name in names]
        self._places = [places[name] for name in self._names]

    @staticmethod
    def at(places: list[Any]) -> BufferTracker:
        some = BufferTracker.__new__(BufferTracker)
        some._places = places
        return some

    def __bool__(self) -> bool:
        return bool(self._places)

    def copy(self) -> list[torch.Tensor]:
        current = self.tensors()
        copies = [torch.empty_like(tensor) for tensor in current]
        if current:
            torch._foreach_copy_(copies, current)
        return copies

    def restore(self, copies: list[torch.Tensor]) -> None:
        if copies:
            self.reshape(forms_of(copies))
            torch._foreach_copy_(self.tensors(), copies)

    def by_name(self) -> dict[str, torch.Tensor]:
        return dict(zip(self._names, self.tensors(), strict=True))

    def changed_since(self, copies: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return by name a copy of each buffer that differs from what `copy` returned."""
        pairs = zip(self._names, self.tensors(), copies, strict=True)
        return {name: now.clone() for name, now, before in pairs if not _same(now, before)}

    def forms(self) -> list[Form]:
        return forms_of(buffers[name] for buffers, name in self._places)

    def reshape(self, forms: list[Form]) -> None:
        """Before they are overwritten. Some grow as they are used, or take their input's type."""
        for (buffers, name), own, form in zip(self._places, self.forms(), forms, strict=True):
            if own != form:
                buffers[name] = buffers[name].new_empty(form[0], dtype=form[1])

    def versions(self) -> list[tuple[int, int]]:
        """These differ once a buffer has been replaced, or changed other than through `data`."""
        found: list[Any] = [buffers[name] for buffers, name in self._places]
        return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in found]

    def tensors(self) -> list[torch.Tensor]:
        # `data` goes unseen by autograd, which may have saved a buffer for a backward pass.
        return [buffers[name].data for buffers, name in self._places]


def _same(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(((left == right) | (left != left)).all())
