"""Tells by experiment whether a call of the model can be split by rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from raytrainer.data.subsets import uneven_parts
from raytrainer.losses import model_calls
from raytrainer.losses.model_calls import ModelCall, Tensors
from raytrainer.training.dry_run import DryRun


@dataclass
class CallCheck:
    """Collects what `compare` finds for each call that one run of a step makes.

    Attributes:
        split: For each module whose calls can be split, the paths of the tensors without rows.
        failed: For each other module, the reason.
        logits: The name of an output that holds a language model's logits.
        unjoined: The name of an output that is no tensor, such as a cache. A step must not use it.
        in_step: The step has not returned yet.
        is_differentiated: The step itself has taken a gradient through a split call.
        call_buffers: The buffers that a call changes alike for any samples.
    """

    model: nn.Module
    dry_run: Callable[[], DryRun]
    tolerance: float
    split: dict[str, list[str]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    logits: str | None = None
    unjoined: str | None = None
    in_step: bool = True
    is_differentiated: bool = False
    call_buffers: list[str] = field(default_factory=list)

    def compare(self, call: ModelCall) -> Any:
        """Note whether a call's parts join into its whole output. Return an output to go on."""
        name, spans = call.name, uneven_parts(call.samples)
        with self.dry_run() as dry, dry.tracer:
            output = call.part(0, call.samples, ())
        shared, expected = call.shared_paths(output), model_calls.tensors_of(output)
        if path := model_calls.vocabulary_logits(self.model, output):
            self.logits = f"{name}'s output{path.strip()}"
        parts, buffers = [], []
        for start, stop in spans:
            with self.dry_run() as own, own.tracer:
                parts.append(model_calls.tensors_of(call.part(start, stop, shared)))
            buffers.append(own.buffers)
        if buffer := self.sample_dependent(dry.buffers, buffers):
            reason = (
                f"The forward pass changes the buffer {buffer} according to the samples that it "
                "sees, and each microbatch sees only some. Keep a hidden state in "
                "rt.context().state, and update statistics in the step, outside the model's call."
            )
        elif (path := self.differing(expected, parts, shared)) is not None:
            reason = (
                f"The output{path} of {name} for a batch is not that of its parts, joined: the "
                "samples are related inside it, as by a load-balancing loss or a batch's mean."
            )
        else:
            self.split[name] = sorted({*self.split.get(name, ()), *shared})
            if (path := model_calls.foreign_object(output)) is not None:
                self.unjoined = f"{name}'s output{path}"
            self.call_buffers += dry.buffers
            # As on a rank, only one part leaves its buffers and attributes behind.
            output = call.part(*spans[-1], shared)
            rows = model_calls.joined([parts[0], model_calls.tensors_of(output)], shared)
            for tensor in (each for each in rows.values() if each.requires_grad):
                tensor.register_hook(self._refuse_within_the_step)
            return model_calls.with_tensors(output, rows)
        self.failed[name] = reason
        return call.whole()

    def _refuse_within_the_step(self, gradient: torch.Tensor) -> None:
        """In training, gathered outputs are cut off from the model until the step has returned."""
        if self.in_step:
            self.is_differentiated = True
            raise RuntimeError("The step takes a gradient through a gathered output")

    def differing(self, whole: Tensors, parts: list[Tensors], shared: Sequence[str]) -> str | None:
        """Name a tensor of the whole that is not its parts joined, or each part's if `shared`."""
        for path, expected in whole.items():
            found = [part[path] for part in parts if path in part]
            if path not in shared and len({each.shape[1:] for each in found}) == 1:
                found = [torch.cat(found)]
            if not found or not all(self._close(each, expected) for each in found):
                return path
        return None

    def sample_dependent(self, whole: Tensors, parts: Sequence[Tensors]) -> str | None:
        """Name a buffer that the parts change otherwise than the whole does."""
        before = dict(self.model.named_buffers(remove_duplicate=False))
        for name in sorted(set(whole).union(*parts)):
            expected = whole.get(name, before[name])
            same = [self._close(part.get(name, before[name]), expected, 1e-2) for part in parts]
            # A table that grows with the longest input is a cache.
            if not (any(same) if expected.shape != before[name].shape else all(same)):
                return name
        return None

    def _close(self, found: torch.Tensor, expected: torch.Tensor, factor: float = 1.0) -> bool:
        if found.shape != expected.shape:
            return False
        left, right = (t.detach().cpu().to(torch.complex128) for t in (found, expected))
        finite = right.isfinite()
        gap = (left - right)[finite].norm()
        return bool(gap <= factor * self.tolerance * right[finite].norm())
