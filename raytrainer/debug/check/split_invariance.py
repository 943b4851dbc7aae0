"""Whether a batch that is split gives the gradient of the whole, by the probe that `fit` uses."""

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
from raytrainer.debug.check.step_trace import with_first_steps
from raytrainer.errors import ConfigError
from raytrainer.learner import Learner, StepFunction
from raytrainer.text import join_names
from raytrainer.train.context import Callback, Context
from raytrainer.train.grad_cache import UNREPEATED_ROWS
from raytrainer.train.loss_probe import UNREPEATABLE
from raytrainer.utils.pytree import tensors_in

_LOCAL = 'With batch_scope="local" each microbatch has a loss of its own, so none was compared.'


class _Remembering(Callback):
    """Notes what the step's code and modules have changed in themselves."""

    def __init__(self, setup: CheckInputs) -> None:
        self._setup, self.changed = setup, list[str]()

    def on_start(self, context: Context) -> None:
        self._before = hidden_state.of_step(self._setup, context)

    def on_step_end(self, context: Context) -> None:
        self.changed = hidden_state.changed(
            self._before, hidden_state.of_step(self._setup, context)
        )


def check_cutting(bench: Sandbox, report: Report, steps: int, batch_size: int | None) -> None:
    """Train on batches that are split in this process. A refusal is raised as in `fit`."""
    if bench.given.learner.batch_scope == "local":
        report.notes.append(_LOCAL)
        return
    with bench.fresh() as setup:
        setup.learner = halved(setup, batch_size)
        state = _Remembering(setup)
        try:
            result = bench.fit(setup, state, StopAt(steps), checkpoints=None)
            is_unrepeatable = any(UNREPEATABLE in text for text in result.warnings)
        except ConfigError as error:
            is_unrepeatable = UNREPEATED_ROWS in str(error)
            if not (is_unrepeatable and state.changed):
                raise
    if state.changed and is_unrepeatable:
        message = (
            f"The step gives another loss when it sees the same samples again: it remembers in "
            f"{join_names(state.changed)}. That changes once for each microbatch, and on each worker "
            f"in its own way. {hidden_state.REMEDY}."
        )
        report.findings.append(Finding("cutting", message))
        bench.warnings = {text: None for text in bench.warnings if UNREPEATABLE not in text}


def halved(setup: CheckInputs, batch_size: int | None) -> Learner:
    """Return the learner with microbatches of at most half a batch."""
    half, own = -(-(batch_size or 4) // 2), setup.learner.micro_batch_size
    return replace(setup.learner, micro_batch_size=min(own, half) if isinstance(own, int) else half)


def draws_nothing(bench: Sandbox) -> bool:
    """Whether the first step is free of the random draws that set two worker counts apart."""
    drawn = []

    def watched(step: StepFunction) -> StepFunction:
        def call(model: Any, batch: Any) -> Any:
            device = next(model.parameters()).device
            generators = torch.get_device_module(device) if device.type != "cpu" else torch
            before = generators.get_rng_state()
            output = step(model, batch)
            drawn.append(not torch.equal(before, generators.get_rng_state()))
            return output

        return call

    with bench.fresh() as setup:
        setup.learner = with_first_steps(setup.learner, watched)
        bench.fit(setup, StopAt(1), checkpoints=None)
    whole, split = (_first_batch_sum(bench, micro) for micro in (None, 1))
    return not any(drawn) and abs(whole - split) <= 1e-6 * abs(whole)


def _first_batch_sum(bench: Sandbox, micro: int | None) -> float:
    with bench.fresh() as setup:
        feed = make_loader("train", setup.data["train"], setup.settings.seed, True)
        with contextlib.closing(feed):
            pieces = next(feed.open(0, 0, BatchSplitter(micro_batch_size=micro))).microbatches
    tensors = (torch.as_tensor(each) for piece in pieces for each in tensors_in(piece.batch))
    return sum(float(each.abs().double().sum()) for each in tensors if each.is_floating_point())
