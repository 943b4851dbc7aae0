"""Large buffers on a device that no step has changed yet, such as masks and tables.

Copying and sharing them in every step would double their memory. So their copy lies on the host,
and sums of their bits tell whether a step has changed them, in whatever way.

A model's saved buffers, such as BatchNorm's statistics, which a forward pass may change.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.utils.deferred_scalar import Number, defer_scalar
from raytrainer.utils.pytree import fingerprint

Form = tuple[torch.Size, torch.dtype]
_LEAST_BYTES = 1 << 18
_COLUMNS = 1021
_NO_COPY = (
    "A large buffer was changed through `.data` between two steps, and then by a step that was "
    "dropped, so it cannot be restored. Change it under torch.no_grad() instead of through `.data`."
)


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


class StepBufferTracker(BufferTracker):
    """As `BufferTracker`, it holds those that are awake. All workers agree on which those are.

    Args:
        on_lost: Called when a buffer cannot be restored, so that the state is not saved.
    """

    def __init__(self, model: nn.Module, on_lost: Callable[[], None]) -> None:
        super().__init__(model)
        self._all, self._on_lost = self._places, on_lost
        self._resting = BufferTracker.at([])
        self._copies: list[torch.Tensor] = []
        self._versions: list[tuple[int, int]] = []  # When the copies were made.
        self._at_rest = self._at_start = self._at_copy = torch.empty(0)

    def sync_constant_buffers(self, group: ProcessGroup) -> None:
        """Those that all workers have alike. Others are shared in the first step."""
        tensors = BufferTracker.at(self._all).tensors()
        own = [_marks([tensor]).tolist() if _may_rest(tensor) else None for tensor in tensors]
        everyones = group.all_gather_object([marks and fingerprint(marks) for marks in own])
        alike = [len(set(each)) == 1 and None not in each for each in zip(*everyones, strict=False)]
        rests = dict(enumerate(alike))
        self._places = [place for i, place in enumerate(self._all) if not rests.get(i)]
        self._resting = BufferTracker.at(
            [place for i, place in enumerate(self._all) if rests.get(i)]
        )
        if self._resting:
            self._at_rest = self._marks()
            self._copy_to_host(self._at_rest)

    def begin(self) -> list[torch.Tensor]:
        """Before a step. Returns what `undo` needs."""
        if self._resting:
            self._at_start = self._marks()
            if self._resting.versions() != self._versions:  # A hook or the loop has changed one.
                self._copy_to_host(self._at_start)
        return self.copy()

    def undo(self, copies: list[torch.Tensor]) -> None:
        BufferTracker.at(self._places[: len(copies)]).restore(copies)
        if self._resting and (changed := self._changed_since(self._at_start)):
            if not torch.equal(self._at_start[changed], self._at_copy[changed]):
                self._on_lost()
                raise ConfigError(_NO_COPY)
            self.resting(changed).restore([self._copies[index] for index in changed])

    def stirred(self) -> Number:
        """Whether one that rests has changed."""
        return defer_scalar((self._marks() != self._at_rest).any()) if self._resting else 0.0

    def changed(self) -> list[int]:
        return self._changed_since(self._at_rest)

    def resting(self, indices: Collection[int]) -> BufferTracker:
        return BufferTracker.at([self._resting._places[index] for index in indices])

    def wake(self, indices: Collection[int]) -> None:
        others = [index for index in range(len(self._copies)) if index not in indices]
        self._places = self._places + self.resting(indices)._places
        self._resting, self._copies = self.resting(others), [self._copies[i] for i in others]
        self._at_rest, self._at_start = self._at_rest[others], self._at_start[others]
        self._at_copy, self._versions = self._at_copy[others], [self._versions[i] for i in others]

    def _copy_to_host(self, marks: torch.Tensor) -> None:
        self._copies = [tensor.to("cpu", copy=True) for tensor in self._resting.tensors()]
        self._at_copy, self._versions = marks, self._resting.versions()

    def _changed_since(self, marks: torch.Tensor) -> list[int]:
        changes = (self._marks() != marks).any(1).tolist()
        return [index for index, changed in enumerate(changes) if changed]

    def _marks(self) -> torch.Tensor:
        return _marks(self._resting.tensors())


def _marks(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A row for each: its words summed down the columns and along the rows, and its last bytes."""
    marks = tensors[0].new_zeros(len(tensors), 5 * _COLUMNS + 1, dtype=torch.int64)
    for tensor, row in zip(tensors, marks, strict=True):
        raw = _as_bytes(tensor)
        rest = len(raw) % (4 * _COLUMNS)
        words = raw[: len(raw) - rest].view(torch.int32).view(-1, _COLUMNS)
        row[:_COLUMNS].copy_(words.sum(0, dtype=torch.int32))  # A wider sum would copy them all.
        row[_COLUMNS : _COLUMNS + rest].copy_(raw[len(raw) - rest :])
        places = torch.arange(len(words), device=tensor.device) * 2 + 1
        row[-2].copy_((words.sum(1, dtype=torch.int32) * places).sum())
        row[-1].fill_(len(raw))
    return marks


def _may_rest(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not tensor.is_cpu and tensor.nbytes >= _LEAST_BYTES


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    return raw.clone() if raw.storage_offset() % 4 else raw
