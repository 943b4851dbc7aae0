"""Tracks a model's persistent buffers, such as BatchNorm's statistics, which steps may change.

Copying and broadcasting large constant device buffers (masks, tables) in every step would double
their memory. Their copy is kept on the host instead, and checksums reveal any change to them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.utils.deferred_scalar import Number, defer_scalar
from raytrainer.utils.hashing import fingerprint

TensorSpec = tuple[torch.Size, torch.dtype]
_MIN_CONSTANT_BYTES = 1 << 18
_COLUMNS = 1021
_NO_COPY = (
    "A large buffer was changed through `.data` between two steps, and then by a step that was "
    "dropped, so it cannot be restored. Change it under torch.no_grad() instead of through `.data`."
)


def specs_of(tensors: Iterable[Any]) -> list[TensorSpec]:
    """Return the shape and dtype of each tensor."""
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class BufferTracker:
    """Copies, compares and restores a model's persistent buffers."""

    def __init__(self, model: nn.Module, names: Collection[str] | None = None) -> None:
        """Track the buffers of `model`, or only those in `names` if it is given."""
        # Buffers are looked up by name, since a module may replace one instead of changing it.
        slots = {
            f"{path}.{name}".lstrip("."): (module._buffers, name)
            for path, module in (model.named_modules() if names is None or names else ())
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.layout == torch.strided
            and name not in module._non_persistent_buffers_set
        }
        self._names = [name for name in slots if names is None or name in names]
        self._slots = [slots[name] for name in self._names]

    @staticmethod
    def from_slots(slots: list[Any]) -> BufferTracker:
        """Build a tracker of unnamed buffers, each given as a module's `_buffers` and a key."""
        tracker = BufferTracker.__new__(BufferTracker)
        tracker._slots = slots
        return tracker

    def __bool__(self) -> bool:
        return bool(self._slots)

    def copy(self) -> list[torch.Tensor]:
        """Return a copy of each buffer, on its device."""
        current = self.tensors()
        copies = [torch.empty_like(tensor) for tensor in current]
        if current:
            torch._foreach_copy_(copies, current)
        return copies

    def restore(self, copies: list[torch.Tensor]) -> None:
        """Reset the model buffers to `copies`, an earlier result of `copy`.

        This restores their shapes and dtypes as well as their values.
        """
        if copies:
            self.reallocate(specs_of(copies))
            torch._foreach_copy_(self.tensors(), copies)

    def by_name(self) -> dict[str, torch.Tensor]:
        """Return the buffers by their names in the model."""
        return dict(zip(self._names, self.tensors(), strict=True))

    def changed_since(self, copies: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return by name a copy of each model buffer that has changed since `copies` were made.

        `copies` is an earlier result of `copy`.
        """
        pairs = zip(self._names, self.tensors(), copies, strict=True)
        return {
            name: current.clone()
            for name, current, before in pairs
            if not _is_unchanged(current, before)
        }

    def specs(self) -> list[TensorSpec]:
        """Return the shape and dtype of each buffer."""
        return specs_of(buffers[name] for buffers, name in self._slots)

    def reallocate(self, specs: list[TensorSpec]) -> None:
        """Reallocate the model buffers whose shape or dtype differs from that in `specs`.

        A reallocated buffer is uninitialized. This is needed because some buffers grow as they are
        used, or take the dtype of their input.
        """
        for (buffers, name), current, spec in zip(self._slots, self.specs(), specs, strict=True):
            if current != spec:
                buffers[name] = buffers[name].new_empty(spec[0], dtype=spec[1])

    def versions(self) -> list[tuple[int, int]]:
        """Return each model buffer's id and version counter, to detect changes cheaply.

        They reveal a buffer that was replaced or modified in place, but not a write through
        `.data`.
        """
        live: list[Any] = [buffers[name] for buffers, name in self._slots]
        return [(id(buffer), 0 if buffer.is_inference() else buffer._version) for buffer in live]

    def tensors(self) -> list[torch.Tensor]:
        """Return the buffers as tensors that can be written without autograd noticing."""
        # `data` goes unseen by autograd, which may have saved a buffer for a backward pass.
        return [buffers[name].data for buffers, name in self._slots]


def _is_unchanged(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Return whether the tensors are equal, ignoring the elements that are NaN in `left`."""
    return left.shape == right.shape and bool(((left == right) | (left != left)).all())


class StepBufferTracker(BufferTracker):
    """Snapshots the model's buffers before each training step, to roll back a dropped step.

    Large buffers that have never changed, such as masks, count as constant. They are copied to the
    host once, and then only checksummed. The inherited methods cover only the other, mutable
    buffers. All ranks agree on which buffers are constant.

    Args:
        on_lost: Called when a buffer cannot be restored, so that the damaged model is not saved.
    """

    def __init__(self, model: nn.Module, on_lost: Callable[[], None]) -> None:
        super().__init__(model)
        self._all_slots, self._on_lost = self._slots, on_lost
        self._constant = BufferTracker.from_slots([])
        self._host_copies: list[torch.Tensor] = []
        self._versions: list[tuple[int, int]] = []  # The versions when the copies were made.
        self._initial_checksums = torch.empty(0)
        self._step_start_checksums = self._host_copy_checksums = self._initial_checksums

    def choose_constant_buffers(self, group: ProcessGroup) -> None:
        """Choose the model buffers to treat as constant, which steps checksum instead of copying.

        This is a collective, in which the ranks exchange checksums of their large device buffers.
        Those that are equal on all ranks count as constant. All other buffers are broadcast in the
        first step.
        """
        tensors = BufferTracker.from_slots(self._all_slots).tensors()
        local = [
            _checksums([tensor]).tolist() if _can_be_constant(tensor) else None
            for tensor in tensors
        ]
        distinct = group.all_gather_distinct(
            [checksums and fingerprint(checksums) for checksums in local]
        )
        is_equal_on_all_ranks = [
            len(set(digests)) == 1 and None not in digests
            for digests in zip(*distinct, strict=False)
        ]
        is_constant = dict(enumerate(is_equal_on_all_ranks))
        self._slots = [slot for i, slot in enumerate(self._all_slots) if not is_constant.get(i)]
        self._constant = BufferTracker.from_slots(
            [slot for i, slot in enumerate(self._all_slots) if is_constant.get(i)]
        )
        if self._constant:
            self._initial_checksums = self._checksums()
            self._copy_to_host(self._initial_checksums)

    def begin(self) -> list[torch.Tensor]:
        """Snapshot the buffers before a step, and return the copies that `undo` needs."""
        if self._constant:
            self._step_start_checksums = self._checksums()
            if self._constant.versions() != self._versions:  # A hook or the loop has changed one.
                self._copy_to_host(self._step_start_checksums)
        return self.copy()

    def undo(self, copies: list[torch.Tensor]) -> None:
        """Roll the model's buffers back to the start of the step, given the result of `begin`.

        Raises `ConfigError` if the step has changed a buffer that was assumed constant, and that
        buffer's copy on the host is out of date.
        """
        BufferTracker.from_slots(self._slots[: len(copies)]).restore(copies)
        if self._constant and (changed := self._changed_since(self._step_start_checksums)):
            if not torch.equal(
                self._step_start_checksums[changed], self._host_copy_checksums[changed]
            ):
                self._on_lost()
                raise ConfigError(_NO_COPY)
            self.select_constants(changed).restore([self._host_copies[index] for index in changed])

    def has_constant_changed(self) -> Number:
        """Return whether any model buffer that was assumed constant has changed after all.

        This does not wait for the device: only converting the result to a float does.
        """
        return (
            defer_scalar((self._checksums() != self._initial_checksums).any())
            if self._constant
            else 0.0
        )

    def changed_constants(self) -> list[int]:
        """Return which of the model buffers that were assumed constant have changed, by index."""
        return self._changed_since(self._initial_checksums)

    def select_constants(self, indices: Collection[int]) -> BufferTracker:
        """Return a `BufferTracker` for some of the model buffers that are assumed constant.

        `indices` are positions among the constant buffers, as `changed_constants` returns them.
        """
        return BufferTracker.from_slots([self._constant._slots[index] for index in indices])

    def mark_mutable(self, indices: Collection[int]) -> None:
        """Stop assuming that some model buffers are constant, so that each step copies them.

        `indices` are positions among the constant buffers, as `changed_constants` returns them.
        """
        others = [index for index in range(len(self._host_copies)) if index not in indices]
        self._slots = self._slots + self.select_constants(indices)._slots
        self._constant = self.select_constants(others)
        self._host_copies = [self._host_copies[index] for index in others]
        self._initial_checksums = self._initial_checksums[others]
        self._step_start_checksums = self._step_start_checksums[others]
        self._host_copy_checksums = self._host_copy_checksums[others]
        self._versions = [self._versions[index] for index in others]

    def _copy_to_host(self, checksums: torch.Tensor) -> None:
        """Back up on the host the model buffers that are assumed constant, for use by `undo`.

        Their `checksums` and version counters are recorded, to tell when the backup is out of date.
        """
        self._host_copies = [tensor.to("cpu", copy=True) for tensor in self._constant.tensors()]
        self._host_copy_checksums, self._versions = checksums, self._constant.versions()

    def _changed_since(self, checksums: torch.Tensor) -> list[int]:
        """Return which of the model buffers that are assumed constant differ from `checksums`.

        The result holds positions among the constant buffers.
        """
        changes = (self._checksums() != checksums).any(1).tolist()
        return [index for index, changed in enumerate(changes) if changed]

    def _checksums(self) -> torch.Tensor:
        """Return the current checksums of the model buffers that are assumed constant."""
        return _checksums(self._constant.tensors())


def _checksums(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Checksum each tensor's bytes on its device, and return one int64 vector per tensor.

    The bytes are viewed as an int32 matrix with `_COLUMNS` columns. A vector holds that matrix's
    column sums, the bytes left over, a weighted sum of its row sums, and the number of bytes.
    """
    checksums = tensors[0].new_zeros(len(tensors), 5 * _COLUMNS + 1, dtype=torch.int64)
    for tensor, row in zip(tensors, checksums, strict=True):
        raw = _as_bytes(tensor)
        rest = len(raw) % (4 * _COLUMNS)
        words = raw[: len(raw) - rest].view(torch.int32).view(-1, _COLUMNS)
        row[:_COLUMNS].copy_(words.sum(0, dtype=torch.int32))  # A wider sum would copy them all.
        row[_COLUMNS : _COLUMNS + rest].copy_(raw[len(raw) - rest :])
        row_weights = torch.arange(len(words), device=tensor.device) * 2 + 1
        row[-2].copy_((words.sum(1, dtype=torch.int32) * row_weights).sum())
        row[-1].fill_(len(raw))
    return checksums


def _can_be_constant(tensor: torch.Tensor) -> bool:
    """Return whether a model buffer is worth checksumming in each step instead of copying.

    That is so for a large, plain tensor that is not on the CPU.
    """
    return (
        type(tensor) is torch.Tensor and not tensor.is_cpu and tensor.nbytes >= _MIN_CONSTANT_BYTES
    )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bytes, aligned so that they can be viewed as int32."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    return raw.clone() if raw.storage_offset() % 4 else raw
