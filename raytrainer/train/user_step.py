"""Calls the user's step function on one microbatch, and checks what it returns."""

from __future__ import annotations

import contextlib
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
from raytrainer.global_loss.formula import TracedLoss
from raytrainer.global_loss.model_calls import ModelCall, callable_modules, intercept_calls
from raytrainer.global_loss.tracer import ScalarTracer
from raytrainer.integrations.huggingface.label_count import IGNORE_INDEX, LabelCounter
from raytrainer.integrations.huggingface.packing import PackedCallGuard
from raytrainer.integrations.huggingface.step import count_tokens, from_model_output
from raytrainer.introspection.generators import ObjectGenerators
from raytrainer.learner import Learner, Output, StepFunction
from raytrainer.metrics.accumulator import MetricAccumulator
from raytrainer.optim.mixed_precision import autocast
from raytrainer.state.collection import Collector
from raytrainer.train.context import Context, UserRequests
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import DeferredScalar, Number, defer_scalar
from raytrainer.utils.pytree import map_tensors


def protect_gradients_from_replay(model: nn.Module) -> None:
    """Copy gradients out of CUDA graphs' memory, which the graphs' next replay overwrites.

    Call this before each microbatch. It does nothing unless torch has imported its CUDA graphs.
    """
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
    """Decides how many samples a collated batch holds, where its shapes allow several answers.

    It takes the length of the step function's targets or predictions, or else the likeliest of the
    batch's dimensions.

    The count only weights a mean, so a wrong choice does no harm while all candidates grow and
    shrink in proportion from batch to batch. Once they do not, `resolve` raises a `ConfigError`.
    """

    def __init__(self) -> None:
        # This has each split's first possible counts, without those ruled out since.
        self._first_counts: dict[Any, Counts] = {}

    def resolve(self, batch: Any, output: Output, split: str | None) -> int:
        """Return the number of samples in a batch, or raise if that is ambiguous."""
        counts = possible_counts(batch)
        for rows in (output.targets, output.preds):
            if torch.is_tensor(rows) and rows.ndim and len(rows) in counts.values():
                return len(rows)
        first = self._first_counts.setdefault(split, counts)
        chosen = next(iter(first))
        if first.keys().isdisjoint(counts):  # Another kind of batch, as of another validation set.
            first, chosen = counts, next(iter(counts))
        elif chosen not in counts:
            raise _ambiguous_count_error(first, counts)
        first = {name: count for name, count in first.items() if name in counts}
        for name, count in first.items():
            if counts[name] != count and counts[name] * first[chosen] != counts[chosen] * count:
                raise _ambiguous_count_error(first, counts)
        self._first_counts[split] = first
        return counts[chosen]


def _ambiguous_count_error(first: Counts, counts: Counts) -> ConfigError:
    """Return the error for batches whose number of samples cannot be determined."""
    lengths = ", ".join(name for name in first | counts if name.startswith("len"))
    return ConfigError(
        "The batches arrive collated, and their form does not show how many samples they hold: "
        f"it could be any of {lengths}. Means over several batches need that number. Return "
        "rt.Output(loss, weight=that number)."
    )


class UserStep:
    """Calls the user's step functions with autocast and compilation, and checks their outputs."""

    def __init__(
        self, learner: Learner, layout: ModelLayout, context: Context, user_requests: UserRequests
    ) -> None:
        self._layout, self._run = layout, layout.run_step
        self.context, self._user_requests, model = context, user_requests, context.model
        self.data_size = 1  # The number of ranks that split each batch.
        self.peer_sync = layout.mesh.peer_sync  # Each generation replaces it.
        self._precision = learner.precision
        # A metric may run a frozen module, such as a reward model.
        self._metric_scope = layout.unsharded if learner.frozen else contextlib.nullcontext
        self._counts_labels = learner.batch_scope == "global"
        self.is_compiled = learner.compile is not False
        self.generators = _generators_of(learner, context)
        self._sample_counts = SampleCountResolver()
        # A microbatch may run twice in a step, so its tokens are kept under its position.
        self._tokens: dict[tuple[int, int], Number] = {}
        self.collector = Collector()
        self._model: Any = model
        if learner.compile is not False:
            options = {} if learner.compile is True else learner.compile
            try:
                self._model = torch.compile(model, **options)
            except (TypeError, RuntimeError) as error:
                validation.refuse("compile", options, str(error))
        self.packing = PackedCallGuard([self._model, *context.frozen.values()])
        self._labels = LabelCounter()  # That of the step function's last call.

    @property
    def is_sharded(self) -> bool:
        """Return whether the model's parameters are sharded over the ranks."""
        return self._layout.is_sharded

    @property
    def has_partial_gradients(self) -> bool:
        """Return whether a backward pass leaves only a part of a parameter's gradient here."""
        return self._layout.is_sharded or bool(self._layout.splits)

    @property
    def tests_run(self) -> int:
        """Return how many tests of packed or split calls have run extra forward passes so far."""
        return self.packing.tests_run + sum(split.probes_run for split in self._layout.splits)

    def call(self, step: StepFunction, microbatch: Microbatch) -> Any:
        """Call a step function on a microbatch, and return its result unchecked."""
        self._user_requests.take_logged()
        self._user_requests.collected = None
        # A `collate_fn` may have dropped all the samples.
        if microbatch.batch is None and not microbatch.samples:
            return None
        protect_gradients_from_replay(self.context.model)
        run = partial(self._call_guarded, step) if self.packing.models else step
        was_in_step, self._user_requests.in_step = self._user_requests.in_step, True
        try:
            with autocast(self._precision, self.context.device):
                return self._run(run, self._model, microbatch.batch)
        except Exception as error:
            self.peer_sync.sync_error(error)
            raise
        finally:
            self._user_requests.in_step = was_in_step

    def _call_guarded(self, step: StepFunction, model: Any, batch: Any) -> Any:
        """Call a step function that may call transformers models, and watch those calls.

        Packed documents are kept apart, and labels are counted where compilation hides the loss.
        """
        self._labels = LabelCounter()
        counting = self._labels if self.is_compiled else contextlib.nullcontext()
        with self.packing.guarding(batch), counting:
            return step(model, batch)

    def call_weighted(self, step: StepFunction, microbatch: Microbatch) -> tuple[Output, float]:
        """Call the step function, and return its output and its loss weight as a float.

        The weight is 0 if the function skips the microbatch, as by returning None.
        """
        output, weight = self(step, microbatch, waits=True)
        return output, float(weight)

    def __call__(
        self, step: StepFunction, microbatch: Microbatch, *, waits: bool
    ) -> tuple[Output, Number]:
        """Call the step function on a microbatch, and return its checked output and loss weight.

        The weight says how much the loss counts in the batch's mean loss. If it is a tensor on the
        device, it is read to the host only with `waits`, since that costs a GPU sync. An unread
        weight is assumed to be positive.
        """
        output, weight = self._check_output(self.call(step, microbatch), microbatch, waits)
        return output or Output(), weight

    def call_traced(
        self,
        step: StepFunction,
        microbatch: Microbatch,
        tracer: ScalarTracer | None,
        *,
        waits: bool = True,
    ) -> tuple[Output | None, TracedLoss | None]:
        """Call the step function while `tracer` records how the loss is computed.

        Return the function's output and that record, a `TracedLoss`. Both are None if the function
        returns None, and the record is None if there is no scalar loss. With `waits`, a loss weight
        on the device is read to the host, which costs a GPU sync.
        """
        output, weight = self.call_under_tracer(tracer, step, microbatch, waits)
        return output, None if output is None else self.loss_of(output, weight, microbatch, tracer)

    def call_under_tracer(
        self, tracer: ScalarTracer | None, step: StepFunction, microbatch: Microbatch, waits: bool
    ) -> tuple[Output | None, Number]:
        """Call the step function, and return its checked output and its loss weight.

        `tracer`, if given, records how the loss is computed. With `waits`, a loss weight on the
        device is read to the host, which costs a GPU sync.
        """
        if tracer is None:
            return self._check_output(self.call(step, microbatch), microbatch, waits)

        def tracing(model: Any, batch: Any) -> Any:
            with tracer:
                return step(model, batch)

        return self._check_output(self.call(tracing, microbatch), microbatch, waits)

    def loss_of(
        self, output: Output, weight: Number, microbatch: Microbatch, tracer: ScalarTracer | None
    ) -> TracedLoss | None:
        """Wrap the step function's loss in a `TracedLoss`, or return None if it is not a scalar.

        A `TracedLoss` holds how the loss was computed, and the microbatch's sample and label
        counts.
        """
        if not _is_scalar(output.loss):
            return None
        given = None if output.weight is None else weight
        labels = partial(self._labels.count, self.context.model, microbatch.batch)
        samples = (
            microbatch.samples
            if microbatch.is_count_exact or given is not None
            else int(float(weight))
        )
        return TracedLoss(output.loss, tracer, samples, given, labels)

    def with_intercepted_calls(
        self, step: StepFunction, samples: int, handle: Callable[[ModelCall], Any]
    ) -> StepFunction:
        """Wrap a step function so that its calls of the model and frozen modules go to `handle`.

        `handle` gets each call as a `ModelCall` and returns the output, so it can run the call on
        one microbatch at a time. `samples` is the size of the batch that the step function will
        get.
        """

        def call(model: Any, batch: Any) -> Any:
            modules = callable_modules(self.context.model, model, self.context.frozen)
            with intercept_calls(modules, samples, handle):
                return step(model, batch)

        return call

    def take_logged(self) -> list[tuple[str, Number]]:
        """Return and forget the numbers that the last call of the step function has logged."""
        return self._user_requests.take_logged()

    def reset_tokens(self) -> None:
        """Forget the token counts that the step function has given so far."""
        self._tokens.clear()

    def total_tokens(self) -> float | None:
        """Return the sum of `Output.tokens` since `reset_tokens`, or None if none were given.

        Call this after the step's device sync, which has then fetched the counts.
        """
        return sum(map(float, self._tokens.values())) if self._tokens else None

    def record_validation(
        self,
        accumulator: MetricAccumulator,
        output: Output,
        weight: float,
        microbatch: Microbatch,
        batch_number: int,
    ) -> None:
        """Add a validation microbatch's loss, logs and output to the metrics, if `weight` > 0."""
        if weight:
            if output.loss is not None:
                accumulator.add_number("loss", output.loss, weight)
            self.record_logged(accumulator, weight)
            self.record_output(accumulator, output, weight, microbatch, batch_number)

    def _check_output(
        self, output: Any, microbatch: Microbatch, waits: bool
    ) -> tuple[Output | None, Number]:
        """Convert the step function's result to an `Output`, and return that with its loss weight.

        A result of None gives `(None, 0.0)`. Raise if the loss is not a scalar. With `waits`, a
        loss weight on the device is read to the host, which costs a GPU sync.
        """
        if (value := self._user_requests.collected) is not None and not self.context.is_trial:
            position = self.context.batch_index, microbatch.number
            self.collector.add(*position, microbatch.samples, value)
        if output is None:
            return None, 0.0
        if not isinstance(output, Output):
            if (converted := from_model_output(output, microbatch.batch)) is not None:
                converted.tokens = count_tokens(self.context.model, microbatch.batch)
            output = converted or Output(output)
        if output.tokens is not None and self.context.split == "train":
            position = microbatch.batch_index, microbatch.number
            self._tokens[position] = _check_count("Output.tokens", output.tokens, waits=False)
        loss, given = output.loss, microbatch.samples if output.weight is None else output.weight
        if output.weight is None and not microbatch.is_count_exact:
            given = self._sample_counts.resolve(microbatch.batch, output, self.context.split)
        # Any other loss is an error, unless the microbatch is left out.
        waits = waits or not (torch.is_tensor(loss) and loss.requires_grad and loss.numel() == 1)
        weight = _check_count("Output.weight", given, waits)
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

    def record_logged(self, accumulator: MetricAccumulator, weight: Number) -> None:
        """Add to the metrics the numbers that the last call of the step function has logged."""
        for name, value in self.take_logged():
            accumulator.add_number(name, value, weight)

    def record_output(
        self,
        accumulator: MetricAccumulator,
        output: Output,
        weight: Number,
        microbatch: Microbatch,
        batch_number: int = 0,
    ) -> None:
        """Update the metrics with the step function's output, such as predictions and targets.

        `batch_number` is the batch's position in a validation pass, and is 0 in training.
        """
        if accumulator.wants_outputs:
            place = self.context.step, batch_number, microbatch.batch_index, microbatch.number
            if self._counts_labels and output.weight is None and _has_token_labels(output):
                weight = defer_scalar((output.targets != IGNORE_INDEX).sum())
            fields = {
                name: map_tensors(value, _detach_for_metrics)
                for name, value in vars(output).items()
                if name != "tokens"
            }
            try:
                with torch.no_grad(), self._metric_scope():
                    accumulator.add_output(
                        fields, weight, microbatch.samples, place, self.data_size
                    )
            except Exception:
                if float(weight):  # With a loss weight of 0, the step is redone without it.
                    raise


def _has_token_labels(output: Output) -> bool:
    """Return whether the targets hold several integer labels per sample, such as one per token."""
    targets = output.targets
    return isinstance(targets, torch.Tensor) and targets.ndim > 1 and targets.dtype == torch.int64


def _is_scalar(loss: Any) -> bool:
    """Return whether a loss is a real number or a tensor of one element."""
    return loss.numel() == 1 if isinstance(loss, torch.Tensor) else isinstance(loss, numbers.Real)


def _generators_of(learner: Learner, context: Context) -> ObjectGenerators:
    """Find the random generators that the learner's functions and the modules hold."""
    steps = (learner.encode, learner.step, *(phase.step for phase in learner.phases))
    others = (learner.valid_step, learner.predict_step, learner.backward)
    modules = (
        module for top in (context.model, *context.frozen.values()) for module in top.modules()
    )
    return ObjectGenerators([*modules, *steps, *others], code=True)


def _check_count(name: str, given: Any, waits: bool) -> Number:
    """Return a loss weight or token count, or raise unless it is a finite number of at least 0.

    Unless `waits` is set, a tensor on the device is returned unread, to avoid a GPU sync.
    """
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
        validation.refuse(name, given, "use one finite number of at least 0")
    return weight


def _detach_for_metrics(tensor: torch.Tensor) -> torch.Tensor:
    """Detach a tensor, and widen half precision, in which a metric's sums would be wrong."""
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().float() if half else tensor.detach()
