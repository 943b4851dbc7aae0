"""Calls the user's step on one piece, and checks what it returns.

Settles how many samples a ready batch holds, where its form allows several answers.

CUDA graphs write each replay's results over the last one's, gradients among them.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.data.loader import Microbatch
from raytrainer.data.sample_count import Counts, possible_counts
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface import IGNORE_INDEX, count_labels, from_model_output
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.learner import Learner, Output, StepFunction
from raytrainer.losses.formula import TracedLoss
from raytrainer.losses.model_calls import ModelCall, callable_modules, intercept_calls
from raytrainer.losses.tracer import ScalarTracer
from raytrainer.metrics.accumulator import MetricAccumulator
from raytrainer.train.context import Context, UserRequests
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar
from raytrainer.utils.pytree import map_tensors

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def before_replay(model: nn.Module) -> None:
    """Call before each piece. Whoever compiled the model, torch has imported this if it replays."""
    if "torch._inductor.cudagraph_trees" not in sys.modules:
        return
    for parameter in model.parameters():
        gradient = parameter.grad
        # A view lies in one of our buckets.
        if gradient is not None and gradient._base is None and not vars(gradient):
            parameter.grad = gradient.clone()
            vars(parameter.grad)["outside_graphs"] = True
    torch.compiler.cudagraph_mark_step_begin()


class SampleCountResolver:
    """Takes the length of the step's targets or predictions, or else the likeliest length.

    A wrong choice does no harm while all lengths grow and shrink in proportion, since the count
    only weights a mean. Once they do not, it raises a `ConfigError`.
    """

    def __init__(self) -> None:
        self._firsts: dict[Any, Counts] = {}  # Of each split, without the lengths ruled out since.

    def of(self, batch: Any, output: Output, split: str | None) -> int:
        counts = possible_counts(batch)
        for rows in (output.targets, output.preds):
            if torch.is_tensor(rows) and rows.ndim and len(rows) in counts.values():
                return len(rows)
        first = self._firsts.setdefault(split, counts)
        chosen = next(iter(first))
        if first.keys().isdisjoint(counts):  # Another kind of batch, as of another validation set.
            first, chosen = counts, next(iter(counts))
        elif chosen not in counts:
            raise _unclear(first, counts)
        first = {name: count for name, count in first.items() if name in counts}
        for name, count in first.items():
            if counts[name] != count and counts[name] * first[chosen] != counts[chosen] * count:
                raise _unclear(first, counts)
        self._firsts[split] = first
        return counts[chosen]


def _unclear(first: Counts, counts: Counts) -> ConfigError:
    lengths = ", ".join(name for name in first | counts if name.startswith("len"))
    return ConfigError(
        "The batches arrive collated, and their form does not show how many samples they hold: "
        f"it could be any of {lengths}. Means over several batches need that number. Return "
        "rt.Output(loss, weight=that number)."
    )


class UserStep:
    def __init__(
        self, learner: Learner, sharding: ModelLayout, context: Context, inbox: UserRequests
    ) -> None:
        self._sharding, self._run = sharding, sharding.run
        self.context, self._inbox, model = context, inbox, context.model
        self.data_size = 1  # The number of ranks that split each batch.
        self._half = _HALF.get(learner.precision)
        self._counts_labels = learner.batch_scope == "global"
        self.is_compiled = learner.compile is not False
        self.generators = _generators_of(learner, context)
        self._sample_counts = SampleCountResolver()
        self._model: Any = model
        if learner.compile is not False:
            options = {} if learner.compile is True else learner.compile
            try:
                self._model = torch.compile(model, **options)
            except (TypeError, RuntimeError) as error:
                validation.refuse("compile", options, str(error))

    @property
    def is_sharded(self) -> bool:
        return self._sharding.is_split

    def call(self, step: StepFunction, piece: Microbatch) -> Any:
        self._inbox.take_logged()
        if piece.batch is None and not piece.samples:  # Its `collate_fn` has dropped them all.
            return None
        before_replay(self.context.model)
        if self._half is None:
            return self._run(step, self._model, piece.batch)
        with torch.autocast(self.context.device.type, self._half):
            return self._run(step, self._model, piece.batch)

    def weighed(self, step: StepFunction, piece: Microbatch) -> tuple[Output, float]:
        """The piece's output and its weight, which is 0 if the piece is left out."""
        output, weight = self(step, piece, waits=True)
        return output, float(weight)

    def __call__(
        self, step: StepFunction, piece: Microbatch, *, waits: bool
    ) -> tuple[Output, Number]:
        """Unless it `waits`, a weight on the device stays there, and passes for positive."""
        output, weight = self._checked(self.call(step, piece), piece, waits)
        return output or Output(), weight

    def traced(
        self,
        step: StepFunction,
        piece: Microbatch,
        tracer: ScalarTracer | None,
        *,
        waits: bool = True,
    ) -> tuple[Output | None, TracedLoss | None]:
        """Call the step under `tracer`. Return its output and its loss, each if it has one."""
        output, weight = self.under(tracer, step, piece, waits)
        return output, None if output is None else self.loss_of(output, weight, piece, tracer)

    def under(
        self, tracer: ScalarTracer | None, step: StepFunction, piece: Microbatch, waits: bool
    ) -> tuple[Output | None, Number]:
        """Call the step under `tracer`, if there is one. Return its output and its loss weight."""
        if tracer is None:
            return self._checked(self.call(step, piece), piece, waits)

        def tracing(model: Any, batch: Any) -> Any:
            with tracer:
                return step(model, batch)

        return self._checked(self.call(tracing, piece), piece, waits)

    def loss_of(
        self, output: Output, weight: Number, piece: Microbatch, tracer: ScalarTracer | None
    ) -> TracedLoss | None:
        """Return the output's loss with all that it may be a mean over, if it is a scalar."""
        if not _is_scalar(output.loss):
            return None
        given = None if output.weight is None else weight
        labels = partial(count_labels, self.context.model, piece.batch)
        samples = piece.samples if piece.is_count_exact or given is not None else int(float(weight))
        return TracedLoss(output.loss, tracer, samples, given, labels)

    def splitting(
        self, step: StepFunction, samples: int, handle: Callable[[ModelCall], Any]
    ) -> StepFunction:
        """Return the step, with `handle` making its calls of the model and of frozen modules."""

        def call(model: Any, batch: Any) -> Any:
            modules = callable_modules(self.context.model, model, self.context.frozen)
            with intercept_calls(modules, samples, handle):
                return step(model, batch)

        return call

    def take_logged(self) -> list[tuple[str, Number]]:
        """Return the numbers that the last call has logged."""
        return self._inbox.take_logged()

    def count(
        self,
        tally: MetricAccumulator,
        output: Output,
        weight: float,
        piece: Microbatch,
        window: int,
    ) -> None:
        """Add a validation step's loss, logged numbers and metrics, unless it is left out."""
        if weight:
            if output.loss is not None:
                tally.add_number("loss", output.loss, weight)
            self.count_logged(tally, weight)
            self.feed(tally, output, weight, piece, window)

    def _checked(self, output: Any, piece: Microbatch, waits: bool) -> tuple[Output | None, Number]:
        if output is None:
            return None, 0.0
        if not isinstance(output, Output):
            output = from_model_output(output, piece.batch) or Output(output)
        loss, given = output.loss, piece.samples if output.weight is None else output.weight
        if output.weight is None and not piece.is_count_exact:
            given = self._sample_counts.of(piece.batch, output, self.context.split)
        # Any other loss is an error, unless the piece is left out.
        waits = waits or not (torch.is_tensor(loss) and loss.requires_grad and loss.numel() == 1)
        weight = _weight(given, waits)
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

    def count_logged(self, tally: MetricAccumulator, weight: Number) -> None:
        """Give the metrics the numbers that the last call has logged."""
        for name, value in self.take_logged():
            tally.add_number(name, value, weight)

    def feed(
        self,
        tally: MetricAccumulator,
        output: Output,
        weight: Number,
        piece: Microbatch,
        window: int = 0,
    ) -> None:
        """Give the metrics a microbatch's output. In validation, `window` numbers the batch."""
        if tally.wants_outputs:
            place = self.context.step, window, piece.batch_index, piece.number
            if self._counts_labels and output.weight is None and _has_token_labels(output):
                weight = defer_scalar((output.targets != IGNORE_INDEX).sum())
            fields = {name: map_tensors(value, _plain) for name, value in vars(output).items()}
            try:
                with torch.no_grad():
                    tally.add_output(fields, weight, piece.samples, place, self.data_size)
            except Exception:
                if float(weight):  # Else the step will be done again, without this piece.
                    raise


def _has_token_labels(output: Output) -> bool:
    """Whether the targets are several labels for each sample, which a metric may be a mean over."""
    targets = output.targets
    return isinstance(targets, torch.Tensor) and targets.ndim > 1 and targets.dtype == torch.int64


def _is_scalar(loss: Any) -> bool:
    return loss.numel() == 1 if isinstance(loss, torch.Tensor) else isinstance(loss, numbers.Real)


def _generators_of(learner: Learner, context: Context) -> ObjectGenerators:
    steps = (learner.encode, learner.step, *(phase.step for phase in learner.phases))
    others = (learner.valid_step, learner.predict_step, learner.backward)
    modules = (each for top in (context.model, *context.frozen.values()) for each in top.modules())
    return ObjectGenerators([*modules, *steps, *others], code=True)


def _weight(given: Any, waits: bool) -> Number:
    try:
        if (
            not waits
            and torch.is_tensor(given)
            and isinstance(unread := defer_scalar(given), DeferredScalar)
        ):
            return unread
        weight = float(given.detach() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        validation.refuse("Output.weight", given, "use one finite number of at least 0")
    return weight


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Without a graph, and never in half precision, in which a metric's sums would be wrong."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float() if half else tensor.detach()
