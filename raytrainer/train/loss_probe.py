"""Finds by experiment how the loss of a batch follows from the losses of its microbatches.

The experiment, or probe, runs the user's step function on a few samples, and again on two uneven
parts of those samples. It holds random numbers and BatchNorm's statistics constant, runs in full
precision, and undoes all side effects. The result is a formula for combining the parts' losses. If
no formula fits, training gathers the model's outputs and computes the loss on the whole batch.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrainer.data.loader import Microbatch
from raytrainer.data.probe_samples import ProbeSamples
from raytrainer.errors import ConfigError
from raytrainer.global_loss import model_calls
from raytrainer.global_loss.formula import LossFormula, TracedLoss
from raytrainer.global_loss.formula_fitting import (
    NOISE_MARGIN,
    ProbeTraces,
    guess_formula,
    with_weighting,
)
from raytrainer.global_loss.model_calls import ModelCall, Tensors
from raytrainer.global_loss.plan import LossMethod, LossPlan
from raytrainer.global_loss.probe_noise import ConstantDraws, RoundingNoise
from raytrainer.global_loss.reductions import REDUCTIONS, matching_reductions
from raytrainer.learner import StepFunction
from raytrainer.metrics.accumulator import NUMBER_PREFIX
from raytrainer.text import join_names
from raytrainer.train.context import Context
from raytrainer.train.dry_run import DryRun, use_running_statistics
from raytrainer.train.error_sync import is_out_of_memory
from raytrainer.train.model_call_check import ModelCallCheck
from raytrainer.train.prefetch import move_microbatch
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import CopyStream

LOCAL_SCOPE = (
    'To give each microbatch a loss of its own, as DDP does, pass Learner(batch_scope="local").'
)
UNREPEATABLE = "the step gives another loss each time that it sees the same samples"

_UNTRIED = "Its microbatches' losses differ in form, and no part of a batch could be tried."
_GRADIENT_TOLERANCE = 0.02  # The values are compared closely. Rounding can flip a ReLU here.
_CONSTANT_DRAWS = 20_000
_MIN_COMPARED_ELEMENTS = 1 << 18
_GRADIENT_ELEMENTS = 1024  # About this many of each parameter's gradient elements are compared.


class _ProbeRun(NamedTuple):
    """Holds the loss, logged numbers and side effects of one trial call of the step function."""

    traced: TracedLoss
    logged: dict[str, float]
    buffers: Tensors
    attributes: list[str]
    changed_weights: list[str]


class _LeftOutError(Exception):
    """Signals that the step function gave no loss for the few samples that it was probed on."""


@dataclass(kw_only=True)
class LossProbe:
    """Tests whether a batch's loss is a mean, a sum or another function of its microbatches'.

    It runs the user's step function on a few samples, first as one microbatch and then as two, and
    compares the losses.

    It runs on one rank, and uses no collective except a sharded model's.

    Attributes:
        seed: Seeds the random generators as training does for the microbatch under test. Call it
            with a positive integer to get different random numbers for the same microbatch.
        subsets: Returns the small sets of samples to test on.
    """

    user_step: UserStep
    context: Context
    step: StepFunction
    seed: Callable[..., None]
    subsets: Callable[[], Iterable[ProbeSamples]]
    origin: Any = None

    def __post_init__(self) -> None:
        self._sharded, self._draws = self.user_step.is_sharded, ConstantDraws()
        self._used_noise = self._pools_samples = self._is_square = False
        parameters = list(self.context.model.parameters())
        is_partial = self.user_step.has_partial_gradients
        self._trained = [] if is_partial else _smallest_parameters(parameters)
        is_half_precision = any(p.is_floating_point() and p.itemsize < 4 for p in parameters)
        self._tolerance = 2e-3 if is_half_precision else 4e-6
        self._tensor_tolerance = (
            0.1 if is_half_precision else 1e-3 if self.context.device.type == "cpu" else 1e-2
        )

    def fit_plan(self, plan: LossPlan, real: TracedLoss, refit: bool = False) -> str | None:
        """Find the formula, such as a mean, that combines microbatch losses, and add it to `plan`.

        `real` is the `TracedLoss` of an actual training microbatch, which the rule must cover.
        Return the reason if the result is only an unverified guess, and otherwise None. Raise a
        `ConfigError` if splitting a batch cannot give its exact loss. `refit` says that the formula
        which `plan` already has for such a loss is known to be wrong.
        """
        match = plan.match(real)
        known = None if match is None else plan.formulas[match[0]]
        doubt: str | None = "its batches arrive collated, in a form that cannot be sliced"
        failed: dict[int, ProbeSamples] = {}  # The key is the dimension that was sliced.
        # The step function has run on these subsets, which are not of a microbatch's size.
        ran: list[ProbeSamples] = []
        with self._controlled_conditions():
            for subset in self._each_subset():
                if subset.dim in failed:
                    continue
                try:
                    whole = self._run(subset, 0, subset.size)
                    ran += [subset] * (subset.size != real.samples)
                    formula = self._fit_formula(plan, None if refit else known, real, subset, whole)
                    if formula is not None and known is None:  # Two parts may agree by chance.
                        subset = subset.mirrored()
                        whole = self._run(subset, 0, subset.size)
                        formula = self._fit_formula(plan, formula, real, subset, whole)
                except _LeftOutError:
                    doubt = None
                except Exception as error:
                    doubt = f"it fails on other numbers of samples, with {_summarize_error(error)}"
                else:
                    if formula is not None and self._pools_samples and subset.dim == 0:
                        with contextlib.suppress(Exception):  # On more samples it may matter.
                            if self._try_gathering(plan, subset) is None:
                                return None
                    if formula is not None:
                        self._add_formula(plan, formula, known, real)
                        # State in the step function would have passed for rounding noise.
                        is_sure = not self._used_noise or self._is_repeatable(subset)
                        return None if is_sure else UNREPEATABLE
                    failed[subset.dim] = subset
            if 0 in failed:
                if (refusal := self._try_gathering_at_any_size(plan, failed[0])) is None:
                    return None
                if self._is_repeatable(failed[0]):
                    raise refusal
                doubt = UNREPEATABLE
            elif ran and ran[0].dim == 0 and not (known and known.verified):
                with contextlib.suppress(Exception):  # It may need more samples than a part has.
                    if self._try_gathering(plan, ran[0]) is None:
                        return None
        if known is None:
            guess = guess_formula(real)
            if doubt is not None and real.weight is None and _takes_a_sum_for_a_mean(guess):
                raise ConfigError(
                    "The loss is a sum, which may be over the samples or over something else, and "
                    f"no experiment could tell: {doubt}. End it with a mean, or divide the sum. If "
                    "it is a mean already, return rt.Output(loss, weight=what it divides by). "
                    + LOCAL_SCOPE
                )
            self._add_formula(plan, guess, None, real)
        return None if known is not None and known.verified else doubt

    def fit_model_calls(self, plan: LossPlan, needed: bool) -> None:
        """Test which of the step function's model calls can run on microbatches, and update `plan`.

        `needed` says that the caller cannot do without splitting those calls into microbatches. If
        the calls cannot be split, raise a `ConfigError` in that case, and otherwise record in
        `plan` that every call runs on the whole batch.
        """
        refusal = _unsplittable_error(_UNTRIED) if plan.calls is None else None
        with self._controlled_conditions():
            for subset in (candidate for candidate in self._each_subset() if candidate.dim == 0):
                with contextlib.suppress(Exception):
                    refusal = self._try_gathering_at_any_size(plan, subset)
                    break
        if refusal is not None and needed:
            raise refusal
        if refusal is not None:
            plan.calls = {}

    def needs_whole_batch(self, plan: LossPlan, batch: ProbeSamples, start: int, stop: int) -> bool:
        """Return whether a microbatch that gives no loss alone still affects its batch's loss.

        The microbatch is samples `start` to `stop` of `batch`. True also means that `plan` has been
        changed to compute the loss on the whole batch, from gathered model outputs.
        """
        with self._controlled_conditions(), contextlib.suppress(Exception):
            try:
                self._run(batch, start, stop)
            except _LeftOutError:
                whole = self._run(batch, 0, batch.size)
                batch = batch._replace(boundaries=(start, stop))
                if self._fit_formula(LossPlan(), None, whole.traced, batch, whole) is None:
                    return self._try_gathering(plan, batch) is None
            except (RuntimeError, ValueError, IndexError):
                return self._try_gathering(plan, batch) is None
        return False

    def check_encode_is_per_sample(self) -> None:
        """Raise a `ConfigError` if a sample's encoding depends on the other samples in its batch.

        Here `self.step` is the user's `Learner.encode`.
        """
        with self._controlled_conditions():
            for subset in self._each_subset():
                spans = [(0, subset.size, 0), (0, subset.size, 1), *((*s, 0) for s in subset.parts)]
                try:
                    whole, again, *parts = (self._encode_rows(subset, *span) for span in spans)
                    joined = model_calls.concatenate_rows(parts)
                except Exception:  # The training itself says what is wrong with rows like these.
                    continue
                check = self._make_call_check()
                has_rows = all(
                    whole[k].shape == t.shape and len(t) == subset.size for k, t in joined.items()
                )
                repeats = check.find_differing_path(whole, [again], ()) is None
                if (
                    has_rows
                    and repeats
                    and (path := check.find_differing_path(whole, [joined], ())) is not None
                ):
                    raise ConfigError(
                        f"The output{path} of encode for a batch is not that of its parts, joined. "
                        "Relate the samples in the step, which gets the rows of the whole batch. "
                        'To accept this, pass Learner(batch_scope="local").'
                    )
                return

    def _each_subset(self) -> Iterator[ProbeSamples]:
        """Yield sets of samples on which to check that splitting a batch preserves its loss.

        Each set is loaded with the random generators working normally. The check itself replaces
        random draws with constants, which must not reach the dataset since it may cache its
        samples.
        """
        self._draws.remaining_draws = 0
        for subset in self.subsets():
            yield subset
            self._draws.remaining_draws = 0

    def _add_formula(
        self, plan: LossPlan, new: LossFormula, old: LossFormula | None, real: TracedLoss
    ) -> None:
        """Add `new`, a formula for combining microbatch losses, to `plan`, replacing any `old`.

        Unless `new` has the same terms as `old`, first work out whether the batch's loss is a
        weighted mean of the microbatches' losses, and with which weights. That is read from `real`,
        the traced loss of an actual training microbatch.
        """
        if old is None or new.terms != old.terms:
            new = with_weighting(new, real, may_skip_tracing=not self.user_step.is_compiled)
        plan.add(new, replacing=old)

    def _fit_formula(
        self,
        plan: LossPlan,
        known: LossFormula | None,
        real: TracedLoss,
        subset: ProbeSamples,
        whole: _ProbeRun,
    ) -> LossFormula | None:
        """Find a `LossFormula` that gives a few samples' loss from the losses of parts of them.

        `subset` has the samples, and `whole` is the step function's run on all of them together.
        Return None if no formula reproduces both the loss and the gradient of that run.
        """
        expected, parts = self._sample_gradient(whole.traced.loss), []
        for start, stop in subset.parts:
            with contextlib.suppress(_LeftOutError):
                parts.append(self._run(subset, start, stop))
        if not parts or self._make_call_check().find_sample_dependent_buffer(
            whole.buffers, [part.buffers for part in parts]
        ):
            return None
        traces = ProbeTraces(real, whole.traced, [part.traced for part in parts], self._tolerance)

        def explain() -> LossFormula | None:
            return known if known and known.verified and traces.confirm(known) else traces.fit()

        if (formula := explain()) is None:
            traces.noisy = self._run(subset, 0, subset.size, RoundingNoise(0)).traced
            self._used_noise = True
            if (formula := explain()) is None:
                return None
        if not self._gradients_agree(
            self._sample_gradient(traces.rescaled_loss(formula)), expected, subset
        ):
            return None
        self._pools_samples |= traces.pools_samples()
        plan.call_buffers = sorted({*plan.call_buffers, *whole.buffers})
        _narrow_reductions(plan, whole, parts)
        formula = traces.with_logged(formula, [run.logged for run in (whole, *parts)])
        return replace(formula, verified=True)

    def _try_gathering_at_any_size(
        self, plan: LossPlan, subset: ProbeSamples
    ) -> ConfigError | None:
        """Test whether the step function's model calls can run on parts of a batch.

        If so, set `plan` to split those calls and gather their outputs, and return None. Otherwise
        return the error that explains why not. A failed test is repeated with another number of
        samples if an input's first two dimensions were equal, since a time dimension may then have
        been taken for the batch dimension.
        """
        if (refusal := self._try_gathering(plan, subset)) is not None and self._is_square:
            for other in self._each_subset():
                if other.dim == 0 and other.size != subset.size:
                    with contextlib.suppress(Exception):
                        return self._try_gathering(plan, other) and refusal
        return refusal

    def _try_gathering(
        self, plan: LossPlan, subset: ProbeSamples, unsplit: Collection[str] = ()
    ) -> ConfigError | None:
        """Test whether the step function gives the same result when its model calls run in parts.

        If so, set `plan` to split those calls and gather their outputs, and return None. Otherwise
        return the error that explains why not. Calls of the `unsplit` modules stay whole.
        """
        whole, check = self._run(subset, 0, subset.size), self._make_call_check(unsplit)
        expected = self._sample_gradient(whole.traced.loss)
        try:
            split_loss = self._run(subset, 0, subset.size, split=check.compare).traced
            check.in_step = False
            agrees = self._equals_whole(split_loss, whole, expected, subset)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            agrees = False
        self._is_square = check.is_square
        if check.logits is not None:
            return _unsplittable_error(
                f"Its loss is no sum of terms over the samples, and {check.logits} holds a "
                "language model's logits, which are too large to gather. If the loss is a mean "
                "that compiled or fused code hides, return rt.Output(loss, weight=what it divides "
                "by). If it relates samples, reduce each to a row in Learner(encode=...)."
            )
        # An output that differs does no harm while the step function does not use it.
        failed = check.unsplittable | (set() if agrees else check.doubtful)
        calls = {name: paths for name, paths in check.split.items() if name not in failed}
        state_hint = (
            f" The forward pass also sets {join_names(whole.attributes)}: keep what goes on from "
            "batch to batch in rt.context().state."
            if whole.attributes
            else ""
        )
        if not calls and (mixing := check.describe_mixing(failed)):
            return _unsplittable_error(mixing + state_hint)
        if check.unsplittable and not calls and (lost := subset.describe_lost_elements()):
            return _unsplittable_error(lost)
        if check.is_differentiated:
            return _unsplittable_error(_describe_inner_gradient(whole.changed_weights))
        if not agrees and check.doubtful:
            return self._try_gathering(plan, subset, {*unsplit, *check.doubtful})
        if not agrees:
            return _unsplittable_error(
                "Its loss relates the samples through a tensor that the model does not return, "
                f"such as one from a hook or an attribute. Have the model return it.{state_hint}"
            )
        plan.method, plan.calls = LossMethod.GATHER, calls
        plan.call_buffers = sorted(set(check.call_buffers))
        return None

    def _equals_whole(
        self,
        split_loss: TracedLoss,
        whole: _ProbeRun,
        expected: torch.Tensor | None,
        subset: ProbeSamples,
    ) -> bool:
        """Return whether a run with split model calls gave the unsplit run's loss and gradient."""
        traces = ProbeTraces(whole.traced, whole.traced, [split_loss], self._tolerance)
        if not traces.is_repeatable():
            traces.noisy = self._run(subset, 0, subset.size, RoundingNoise(0)).traced
        gradient = self._sample_gradient(split_loss.loss)
        return traces.is_repeatable() and self._gradients_agree(gradient, expected, subset)

    def _sample_gradient(self, loss: Any) -> torch.Tensor | None:
        """Return evenly spaced elements of the loss's gradients, as one vector for comparing runs.

        Return None if the loss has no gradient, or if `torch.autograd.grad` cannot compute it.
        """
        if not (self._trained and torch.is_tensor(loss) and loss.requires_grad):
            return None
        try:
            with self._dry_run():
                gradients = torch.autograd.grad(loss.sum(), self._trained, allow_unused=True)
        except RuntimeError:  # Reentrant checkpointing supports only backward().
            return None
        elements = []
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            usable = gradient is not None and not gradient.is_sparse
            flat = (gradient if usable else parameter.new_zeros(()).expand_as(parameter)).real
            stride = parameter.numel() // _GRADIENT_ELEMENTS | 1
            elements.append(flat.reshape(-1)[::stride].float().cpu())
        return torch.cat(elements)

    def _gradients_agree(
        self, actual: torch.Tensor | None, expected: torch.Tensor | None, subset: ProbeSamples
    ) -> bool:
        """Return whether two gradients agree within the tolerance or the rounding noise."""
        if actual is None or expected is None:
            return True
        gap = float((actual - expected).norm())
        if not gap > max(_GRADIENT_TOLERANCE, self._tensor_tolerance) * float(expected.norm()):
            return True
        for seed in range(3):
            noisy = self._run(subset, 0, subset.size, RoundingNoise(seed)).traced
            noise = self._sample_gradient(noisy.loss)
            if noise is not None and gap <= NOISE_MARGIN * float((noise - expected).norm()):
                return True
        return False

    def _is_repeatable(self, subset: ProbeSamples) -> bool:
        """Return whether the step function gives the same samples the same loss under two seeds."""
        first, second = (self._run(subset, 0, subset.size, key=key) for key in (0, 1))
        left, right = (run.traced.root.number() for run in (first, second))
        return not abs(left - right) > self._tolerance * abs(left)

    def _encode_rows(self, subset: ProbeSamples, start: int, stop: int, key: int) -> Tensors:
        """Return `Learner.encode`'s tensors for samples `start` to `stop` of `subset`.

        The call's side effects are undone.
        """
        microbatch, step = self._make_microbatch(subset, start, stop, key), self._in_full_precision
        with self._dry_run() as dry_run, dry_run.tracer:
            rows = model_calls.tensors_by_path(self.user_step.call(step, microbatch))
        return {path: tensor.detach() for path, tensor in rows.items()}

    def _in_full_precision(self, model: Any, batch: Any) -> Any:
        """Call the user's step function with autocast turned off."""
        with torch.autocast(self.context.device.type, enabled=False):
            return self.step(model, batch)

    def _run(
        self,
        subset: ProbeSamples,
        start: int,
        stop: int,
        mode: contextlib.AbstractContextManager[Any] | None = None,
        *,
        split: Callable[[ModelCall], Any] | None = None,
        key: int = 0,
    ) -> _ProbeRun:
        """Run the step function on samples `start` to `stop` of `subset`, and trace its loss.

        All side effects are undone. Raise `_LeftOutError` if the function gives no loss.

        `mode` is a context manager to run the function in. `split`, if given, runs each of the
        function's model calls in place of the model. `key` selects the random seed.
        """
        microbatch = self._make_microbatch(subset, start, stop, key)

        def step(model: Any, batch: Any) -> Any:
            with mode or contextlib.nullcontext():
                return self._in_full_precision(model, batch)

        with self._dry_run() as dry_run:
            # Parts have other shapes than a recurrent model's hidden state, so each starts afresh.
            if self.context.state:
                self.context.state, self.context.batch_index = {}, 0
            wrapped = (
                step
                if split is None
                else self.user_step.with_intercepted_calls(step, microbatch.samples, split)
            )
            _, traced = self.user_step.call_traced(wrapped, microbatch, dry_run.tracer)
            logged = {name: float(value) for name, value in self.user_step.take_logged()}
        if traced is None or traced.is_empty:
            raise _LeftOutError
        return _ProbeRun(
            traced, logged, dry_run.buffers, dry_run.attributes, dry_run.changed_weights
        )

    def _make_microbatch(self, subset: ProbeSamples, start: int, stop: int, key: int) -> Microbatch:
        """Collate samples `start` to `stop` of `subset` into a microbatch on the device.

        Also seed the random generators for the step function's call on it. `key` selects the seed.
        """
        self._draws.remaining_draws = _CONSTANT_DRAWS
        microbatch = subset.collate(start, stop)._replace(origin=self.origin)
        self.seed(*[key] * key)
        return move_microbatch(microbatch, CopyStream(self.context.device).move)

    def _make_call_check(self, unsplit: Collection[str] = ()) -> ModelCallCheck:
        """Return a `ModelCallCheck`, which tests whether model calls can run on parts of a batch.

        It leaves the calls of the `unsplit` modules whole.
        """
        return ModelCallCheck(self.context.model, self._dry_run, self._tensor_tolerance, unsplit)

    def _dry_run(self) -> DryRun:
        """Return a context manager that undoes the step function's side effects on exit."""
        return DryRun(self.context, self._sharded)

    @contextlib.contextmanager
    def _controlled_conditions(self) -> Iterator[None]:
        """Within the block, run eagerly, with constant BatchNorm statistics and random numbers."""
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # Otherwise each new size would be compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(use_running_statistics(self.context.model))
            stack.enter_context(self._draws)
            yield


def _narrow_reductions(plan: LossPlan, whole: _ProbeRun, parts: list[_ProbeRun]) -> None:
    """Rule out the reductions that do not give a collected number's value on all the samples."""
    samples = [part.traced.samples for part in parts]
    for name, expected in whole.logged.items():
        if name.startswith(NUMBER_PREFIX) and all(name in part.logged for part in parts):
            values = [part.logged[name] for part in parts]
            candidates = plan.reductions.get(name, REDUCTIONS)
            plan.reductions[name] = matching_reductions(candidates, expected, values, samples)


def _takes_a_sum_for_a_mean(guess: LossFormula) -> bool:
    """Return whether an untested formula for combining losses would average a term that is a sum.

    That would be wrong for a sum over the samples. A plain sum beside a mean is not counted, since
    that is how a penalty on the parameters looks.
    """
    means = [term.op for term in guess.terms if term.rule.is_mean]
    only_sums = bool(means) and all(op.endswith("sum") for op in means)
    return only_sums or any(op.endswith(" sum") for op in means)


def _smallest_parameters(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Return the smallest trained parameters, so that comparing gradients needs little memory."""
    trained = sorted(
        (parameter for parameter in parameters if parameter.requires_grad), key=torch.numel
    )
    budget = max(sum(map(torch.numel, trained)) // 16, _MIN_COMPARED_ELEMENTS)
    totals = accumulate(map(torch.numel, trained))
    return [parameter for parameter, total in zip(trained, totals, strict=True) if total <= budget]


def _unsplittable_error(reason: str) -> ConfigError:
    """Return the error, with remedies, for a step function that is inexact on a split batch."""
    return ConfigError(
        f"The step cannot give the result of one process on a batch that is split. {reason} "
        f"To keep each batch on one worker, wrap the loader in rt.WholeBatches. {LOCAL_SCOPE}"
    )


def _describe_inner_gradient(changed: list[str]) -> str:
    """Return the error text for a step function that mixes samples through its own autograd call.

    `changed` names the weights that the function also updates itself.
    """
    text = "Its loss relates the samples through a gradient that it takes of the model's outputs."
    if changed:
        text += f" It also updates weights itself, so that copies of {join_names(changed)} differ."
    return text


def _summarize_error(error: Exception) -> str:
    """Return an error's type and message, shortened to fit into another message."""
    return f"{type(error).__name__}: {error}"[:300]
