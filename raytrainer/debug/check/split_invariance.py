"""Checks that microbatches give the gradient of the whole batch.

It relies on the loss probe: the test in `fit` that calls the step function on a few samples, first
together and then in parts, and compares the losses. Hidden state is state in the user's objects
that a checkpoint may not hold.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import torch

from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.debug.check import hidden_state
from raytrainer.debug.check.report import Finding, Report
from raytrainer.debug.check.sandbox import CheckInputs, Sandbox, StopAt
from raytrainer.debug.check.step_trace import wrap_step_functions
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner, StepFunction
from raytrainer.text import join_names
from raytrainer.train.context import Callback, Context
from raytrainer.train.grad_cache import UNREPEATED_ROWS
from raytrainer.train.loss_probe import UNREPEATABLE
from raytrainer.utils.pytree import tensors_in

_LOCAL_SCOPE_NOTE = (
    'With batch_scope="local" each microbatch has a loss of its own, so none was compared.'
)


class _StepStateWatcher(Callback):
    """Records which attributes of the user's step functions and model change during a run.

    It covers what the model's state dict lacks, such as a counter in a closure. The names of the
    changed attributes end up in `changed_paths`.
    """

    def __init__(self, inputs: CheckInputs) -> None:
        self._inputs, self.changed_paths = inputs, list[str]()

    def on_start(self, context: Context) -> None:
        self._before = hidden_state.digest_step_state(self._inputs, context)

    def on_step_end(self, context: Context) -> None:
        self.changed_paths = hidden_state.changed_paths(
            self._before, hidden_state.digest_step_state(self._inputs, context)
        )


def check_split_invariance(
    sandbox: Sandbox, report: Report, steps: int, batch_size: int | None
) -> None:
    """Test whether splitting each batch into microbatches changes the loss, in a short run.

    If the loss depends on state that the step function changes between calls, a finding is added to
    `report`. If `fit` rejects the loss for another reason, its `ConfigError` is raised.
    """
    if sandbox.original.learner.batch_scope == "local":
        report.notes.append(_LOCAL_SCOPE_NOTE)
        return
    with sandbox.fresh_inputs() as inputs:
        inputs.learner = with_half_batches(inputs, batch_size)
        watcher = _StepStateWatcher(inputs)
        try:
            result = sandbox.fit(inputs, watcher, StopAt(steps), checkpoints=None)
            is_unrepeatable = any(UNREPEATABLE in text for text in result.warnings)
        except ConfigError as error:
            is_unrepeatable = UNREPEATED_ROWS in str(error)
            if not (is_unrepeatable and watcher.changed_paths):
                raise
    if watcher.changed_paths and is_unrepeatable:
        message = (
            f"The step gives another loss when it sees the same samples again: it keeps state in "
            f"{join_names(watcher.changed_paths)}. That changes once for each microbatch, and on "
            f"each worker in its own way. {hidden_state.REMEDY}."
        )
        report.findings.append(Finding("cutting", message))
        sandbox.warnings = {text: None for text in sandbox.warnings if UNREPEATABLE not in text}


def with_half_batches(inputs: CheckInputs, batch_size: int | None) -> Learner:
    """Return the learner with microbatches of at most half a batch."""
    half, configured = -(-(batch_size or 4) // 2), inputs.learner.micro_batch_size
    return replace(
        inputs.learner,
        micro_batch_size=min(configured, half) if isinstance(configured, int) else half,
    )


def is_first_step_deterministic(sandbox: Sandbox) -> bool:
    """Return whether the first step and the loading of its data use no random numbers.

    Random draws differ between worker counts, so they would mask a real difference between a run on
    one worker and a run on two.
    """
    used_rng = []

    def watch_rng(step: StepFunction) -> StepFunction:
        def call(model: Any, batch: Any) -> Any:
            device = next(model.parameters()).device
            generators = torch.get_device_module(device) if device.type != "cpu" else torch
            before = generators.get_rng_state()
            output = step(model, batch)
            used_rng.append(not torch.equal(before, generators.get_rng_state()))
            return output

        return call

    with sandbox.fresh_inputs() as inputs:
        inputs.learner = wrap_step_functions(inputs.learner, watch_rng)
        sandbox.fit(inputs, StopAt(1), checkpoints=None)
    unsplit, split = (_first_batch_sum(sandbox, micro_batch_size) for micro_batch_size in (None, 1))
    return not any(used_rng) and abs(unsplit - split) <= 1e-6 * abs(unsplit)


def _first_batch_sum(sandbox: Sandbox, micro_batch_size: int | None) -> float:
    """Return a checksum of the first training batch, loaded in microbatches of the given size.

    The checksum is the sum of the absolute floating-point values. Comparing it between two
    microbatch sizes reveals randomness in data loading.
    """
    with sandbox.fresh_inputs() as inputs:
        loader = make_loader("train", inputs.data["train"], inputs.settings.seed, training=True)
        with contextlib.closing(loader):
            splitter = BatchSplitter(micro_batch_size=micro_batch_size)
            microbatches = next(loader.open(0, 0, splitter)).microbatches
    tensors = (
        torch.as_tensor(tensor)
        for microbatch in microbatches
        for tensor in tensors_in(microbatch.batch)
    )
    return sum(
        float(tensor.abs().double().sum()) for tensor in tensors if tensor.is_floating_point()
    )
