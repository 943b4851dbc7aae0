"""Tells by experiment whether a call of the model can be split by rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.data.probe_samples import uneven_parts
from raytrainer.losses import model_calls
from raytrainer.losses.model_calls import ModelCall, Tensors
from raytrainer.train.dry_run import DryRun
from raytrainer.train.errors import is_out_of_memory


@dataclass
class ModelCallCheck:
    """Collects what `compare` finds for each call that one run of a step makes.

    Attributes:
        unsplit: The modules whose calls are to stay whole.
        split: For each module whose calls were split, the paths of the tensors without rows.
        doubtful: Those of them with an output that cannot be joined, which the step must not use.
        unsplittable: The modules whose calls stayed whole because splitting them failed.
        reasons: How a module relates samples, by its name and an output's path. A buffer has none.
        used: The outputs that a gradient has passed through.
        logits: The name of an output that holds a language model's logits.
        is_square: An input's second dimension was as long as its first.
        in_step: The step has not returned yet.
        is_differentiated: The step itself has taken a gradient through a split call.
        call_buffers: The buffers that a call changes alike for any samples.
    """

    model: nn.Module
    dry_run: Callable[[], DryRun]
    tolerance: float
    unsplit: Collection[str] = ()
    split: dict[str, list[str]] = field(default_factory=dict)
    doubtful: set[str] = field(default_factory=set)
    unsplittable: set[str] = field(default_factory=set)
    reasons: dict[tuple[str, str | None], str] = field(default_factory=dict)
    used: set[tuple[str, str | None]] = field(default_factory=set)
    logits: str | None = None
    is_square: bool = False
    in_step: bool = True
    is_differentiated: bool = False
    call_buffers: list[str] = field(default_factory=list)

    def compare(self, call: ModelCall) -> Any:
        """Note whether a call's parts join into its whole output. Return an output to go on."""
        if call.name not in self.unsplit:
            try:
                if (output := self._split(call)) is not None:
                    return output
            except Exception as error:  # As for a packed sequence, or the edges of a graph.
                if is_out_of_memory(error):
                    raise
            self.unsplittable.add(call.name)
        return call.run_unsplit()

    def _split(self, call: ModelCall) -> Any:
        name, spans = call.name, uneven_parts(call.samples)
        inputs = model_calls.tensors_by_path(call.arguments).values()
        self.is_square |= any(each.shape[:2] == (call.samples,) * 2 for each in inputs)
        with self.dry_run() as dry, dry.tracer:
            output = call.run_slice(0, call.samples, ())
        shared, expected = call.shared_paths(output), model_calls.tensors_by_path(output)
        if (path := model_calls.find_vocabulary_logits(self.model, output)) is not None:
            self.logits = f"{name}'s output{path}"
        parts, buffers = [], []
        for start, stop in spans:
            with self.dry_run() as own, own.tracer:
                parts.append(model_calls.tensors_by_path(call.run_slice(start, stop, shared)))
            buffers.append(own.buffers)
        if buffer := self.sample_dependent(dry.buffers, buffers):
            self.reasons[name, None] = (
                f"The forward pass changes the buffer {buffer} according to the samples that it "
                "sees, and each microbatch sees only some. Keep a hidden state in "
                "rt.context().state, and update statistics in the step, outside the model's call."
            )
            return None
        for path, whole in expected.items():
            if self.differing({path: whole}, parts, shared) is None:
                continue
            if _has_same_layout(whole, [part[path] for part in parts], path in shared):
                self.reasons.setdefault(
                    (name, path),
                    f"The output{path} of {name} for a batch is not that of its parts, joined: the "
                    "samples are related inside it, as by a load-balancing loss or a batch's mean.",
                )
            self.doubtful.add(name)
            shared += [path, model_calls.UNUSED + path]
        if model_calls.find_unsupported_leaf(output) is not None:
            self.doubtful.add(name)
        self.split[name] = sorted({*self.split.get(name, ()), *shared})
        self.call_buffers += dry.buffers
        # As on a rank, only one part leaves its buffers and attributes behind.
        output = call.run_slice(*spans[-1], shared)
        rows = model_calls.concatenate_rows([parts[0], model_calls.tensors_by_path(output)], shared)
        for path, tensor in rows.items():
            if tensor.requires_grad:
                tensor.register_hook(partial(self._on_gradient, name, path))
        return model_calls.replace_tensors(output, rows)

    def mixing(self, names: Collection[str]) -> str | None:
        """Say how one of these modules relates samples, in a buffer or a used output."""
        for (name, path), reason in self.reasons.items():
            if name in names and (path is None or not self.used or (name, path) in self.used):
                return reason
        return None

    def _on_gradient(self, name: str, path: str, gradient: torch.Tensor) -> None:
        """In training, gathered outputs are cut off from the model until the step has returned."""
        self.used.add((name, path))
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


def _has_same_layout(whole: torch.Tensor, parts: Sequence[torch.Tensor], is_shared: bool) -> bool:
    """Whether the parts could stand for the whole, so that only their values differ from it."""
    if is_shared:
        return all(part.shape == whole.shape for part in parts)
    return all(part.shape[1:] == whole.shape[1:] for part in parts)
