"""Calls the user's step on one piece, and checks what it returns."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from raytrainer import checks
from raytrainer.data.feed import Piece
from raytrainer.data.nested import map_tensors
from raytrainer.devices.later import Later, Number, later
from raytrainer.errors import ConfigError
from raytrainer.huggingface import has_ignored_labels, output_of
from raytrainer.learner import Learner, Output, StepFunction
from raytrainer.metrics.tally import Tally
from raytrainer.parallel.sharding import Sharding
from raytrainer.training.context import Context, Inbox
from raytrainer.training.graphs import before_replay

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PIECES_CHECKED = 4  # For ignored labels. Looking means waiting for the device.
_UNCOUNTED = (
    "The batches arrive collated, and their form does not show how many samples they hold, so "
    "means over several of them may be off. Return rt.Output(loss, weight=that number)."
)


class Forward:
    def __init__(
        self, learner: Learner, sharding: Sharding, context: Context, inbox: Inbox
    ) -> None:
        self._run = sharding.run
        self._context, self._inbox, model = context, inbox, context.model
        self._half = _HALF.get(learner.precision)
        self._unchecked = _PIECES_CHECKED
        self._model: Any = model
        if learner.compile is not False:
            options = {} if learner.compile is True else learner.compile
            try:
                self._model = torch.compile(model, **options)
            except (TypeError, RuntimeError) as error:
                checks.refuse("compile", options, str(error))

    def call(self, step: StepFunction, piece: Piece) -> Any:
        self._inbox.take_logged()
        if piece.batch is None and not piece.samples:  # Its `collate_fn` has dropped them all.
            return None
        before_replay(self._context.model)
        if self._half is None:
            return self._run(step, self._model, piece.batch)
        with torch.autocast(self._context.device.type, self._half):
            return self._run(step, self._model, piece.batch)

    def weighed(self, step: StepFunction, piece: Piece) -> tuple[Output, float]:
        """The piece's output and its weight, which is 0 if the piece is left out."""
        output, weight = self(step, piece, waits=True)
        return output, float(weight)

    def __call__(self, step: StepFunction, piece: Piece, *, waits: bool) -> tuple[Output, Number]:
        """Unless it `waits`, a weight on the device stays there, and passes for positive."""
        output = self.call(step, piece)
        if output is None:
            return Output(), 0.0
        if not isinstance(output, Output):
            output = output_of(output, piece.batch) or Output(output)
        if output.weight is None and self._unchecked:
            self._check_labels(piece)
        if output.weight is None and not piece.counted:
            self._context._outbox.warn(_UNCOUNTED)
        loss = output.loss
        # Any other loss is an error, unless the piece is left out.
        waits = waits or not (torch.is_tensor(loss) and loss.requires_grad and loss.numel() == 1)
        weight = _weight(piece.samples if output.weight is None else output.weight, waits)
        if weight and loss is not None and not isinstance(loss, numbers.Real):
            if not isinstance(loss, torch.Tensor):
                raise ConfigError(
                    f"The step returned a {type(loss).__name__} as its loss. Return a scalar "
                    "tensor, or rt.Output(loss, preds=..., targets=...)."
                )
            if loss.numel() != 1:
                raise ConfigError(
                    f"The step's loss has shape {tuple(loss.shape)}, but must be a scalar: "
                    "return its mean over the batch, as in loss.mean()"
                )
        return output, weight

    def count_logged(self, tally: Tally, weight: Number) -> list[tuple[str, Number]]:
        """Give the metrics the numbers that the last call has logged, and return those."""
        logged = self._inbox.take_logged()
        for name, value in logged:
            tally.add_number(name, value, weight)
        return logged

    def feed(
        self, tally: Tally, output: Output, weight: Number, piece: Piece, window: int = 0
    ) -> None:
        """Give the metrics a microbatch's output. In validation, `window` numbers the batch."""
        if tally.wants_outputs:
            place, ranks = (
                (self._context.step, window, piece.of, piece.number),
                self._context.world_size,
            )
            fields = {name: map_tensors(value, _plain) for name, value in vars(output).items()}
            try:
                with torch.no_grad():
                    tally.add_output(fields, weight, piece.samples, place, ranks)
            except Exception:
                if float(weight):  # Else the step will be done again, without this piece.
                    raise

    def _check_labels(self, piece: Piece) -> None:
        self._unchecked -= 1
        if has_ignored_labels(piece.batch):
            self._unchecked = 0
            self._context._outbox.warn(
                "The batch's labels hold -100, but the step gives no weight, so each sample "
                "counts the same however many tokens it has. For the mean over tokens, return "
                "rt.Output(loss, weight=the number of labels that count).",
                "labels",
            )


def _weight(given: Any, waits: bool) -> Number:
    try:
        if not waits and torch.is_tensor(given) and isinstance(unread := later(given), Later):
            return unread
        weight = float(given.detach() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        checks.refuse("Output.weight", given, "use one finite number of at least 0")
    return weight


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Without a graph, and never in half precision, in which a metric's sums would be wrong."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float() if half else tensor.detach()
