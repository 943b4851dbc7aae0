"""Finds by experiment how a step's result on a batch follows from its results on microbatches.

The probe runs the step on a few samples, and again on two uneven parts of them. It holds random
draws and BatchNorm's statistics constant, runs in full precision, and leaves no trace.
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
from raytrainer.learner import StepFunction
from raytrainer.losses import model_calls
from raytrainer.losses.formula import LossFormula, TracedLoss
from raytrainer.losses.formula_fitting import (
    NOISE_MARGIN,
    ProbeTraces,
    guess_formula,
    with_weighting,
)
from raytrainer.losses.model_calls import ModelCall, Tensors
from raytrainer.losses.plan import LossMethod, LossPlan
from raytrainer.losses.probe_noise import ConstantDraws, RoundingNoise
from raytrainer.text import join_names
from raytrainer.train.context import Context
from raytrainer.train.dry_run import DryRun, running_statistics
from raytrainer.train.errors import is_out_of_memory
from raytrainer.train.model_call_check import ModelCallCheck
from raytrainer.train.prefetch import moved
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import CopyStream

LOCAL_SCOPE = (
    'To give each microbatch a loss of its own, as DDP does, pass Learner(batch_scope="local").'
)
UNREPEATABLE = "the step gives another loss each time that it sees the same samples"

_UNTRIED = "Its microbatches' losses differ in form, and no part of a batch could be tried."
_GRADIENT_TOLERANCE = 0.02  # The values are compared closely. Rounding can flip a ReLU here.
_HELD_DRAWS = 20_000
_MIN_GRADIENT_ROOM = 1 << 18  # Elements.
_GRADIENT_ELEMENTS = 1024  # So many of each parameter's are compared.


class _Run(NamedTuple):
    """The result of one call of the step."""

    traced: TracedLoss
    logged: dict[str, float]
    buffers: Tensors
    attributes: list[str]
    changed_weights: list[str]


class _LeftOutError(Exception):
    """The step gave no loss for the probe's samples."""


@dataclass(kw_only=True)
class LossProbe:
    """Runs on one rank, and uses no collective except a sharded model's.

    Attributes:
        seed: Seeds the generators as for the microbatch in question, or with a further key.
        subsets: Returns the samples to try.
    """

    forward: UserStep
    context: Context
    step: StepFunction
    seed: Callable[..., None]
    subsets: Callable[[], Iterable[ProbeSamples]]
    origin: Any = None

    def __post_init__(self) -> None:
        self._sharded, self._draws = self.forward.is_sharded, ConstantDraws()
        self._used_noise = self._pools = self._is_square = False
        parameters = list(self.context.model.parameters())
        self._trained = [] if self._sharded else _smallest(parameters)
        half = any(p.is_floating_point() and p.itemsize < 4 for p in parameters)
        self._tolerance = 2e-3 if half else 4e-6
        self._tensor_tolerance = (
            0.1 if half else 1e-3 if self.context.device.type == "cpu" else 1e-2
        )

    def update(self, plan: LossPlan, real: TracedLoss, refit: bool = False) -> str | None:
        """Make the plan hold for a loss like `real`, or raise a `ConfigError`.

        Returns why the plan could not be verified, if it could not. With `refit`, a formula that
        has this loss's structure is known to be wrong.
        """
        found = plan.match(real)
        known = None if found is None else plan.formulas[found[0]]
        doubt: str | None = "its batches arrive collated, in a form that cannot be sliced"
        failed: dict[int, ProbeSamples] = {}  # By the dimension along which the samples were taken.
        ran: list[
            ProbeSamples
        ] = []  # The step has run on these, which are not of a microbatch's size.
        with self._controlled():
            for subset in self._each_subset():
                if subset.dim in failed:
                    continue
                try:
                    whole = self._run(subset, 0, subset.size)
                    ran += [subset] * (subset.size != real.samples)
                    formula = self._rescale(plan, None if refit else known, real, subset, whole)
                    if formula is not None and known is None:  # Two parts may agree by chance.
                        subset = subset.mirrored()
                        whole = self._run(subset, 0, subset.size)
                        formula = self._rescale(plan, formula, real, subset, whole)
                except _LeftOutError:
                    doubt = None
                except Exception as error:
                    doubt = f"it fails on other numbers of samples, with {_summary(error)}"
                else:
                    if formula is not None and self._pools and subset.dim == 0:
                        with contextlib.suppress(Exception):  # On more samples it may matter.
                            if self._gather(plan, subset) is None:
                                return None
                    if formula is not None:
                        self._adopt(plan, formula, known, real)
                        # State in the step would have passed for rounding noise.
                        is_sure = not self._used_noise or self._is_repeatable(subset)
                        return None if is_sure else UNREPEATABLE
                    failed[subset.dim] = subset
            if 0 in failed:
                if (refusal := self._gather_at_any_size(plan, failed[0])) is None:
                    return None
                if self._is_repeatable(failed[0]):
                    raise refusal
                doubt = UNREPEATABLE
            elif ran and ran[0].dim == 0 and not (known and known.verified):
                with contextlib.suppress(Exception):  # It may need more samples than a part has.
                    if self._gather(plan, ran[0]) is None:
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
            self._adopt(plan, guess, None, real)
        return None if known is not None and known.verified else doubt

    def update_calls(self, plan: LossPlan, needed: bool) -> None:
        """Find the calls to split. Raise a `ConfigError` if that is `needed` and cannot work."""
        refusal = _refusal(_UNTRIED) if plan.calls is None else None
        with self._controlled():
            for subset in (each for each in self._each_subset() if each.dim == 0):
                with contextlib.suppress(Exception):
                    refusal = self._gather_at_any_size(plan, subset)
                    break
        if refusal is not None and needed:
            raise refusal
        if refusal is not None:
            plan.calls = {}

    def needs_whole_batch(self, plan: LossPlan, batch: ProbeSamples, start: int, stop: int) -> bool:
        """If these samples give no loss, but count in their batch's, plan to gather. Say if so."""
        with self._controlled(), contextlib.suppress(Exception):
            try:
                self._run(batch, start, stop)
            except _LeftOutError:
                batch, whole = (
                    batch._replace(boundaries=(start, stop)),
                    self._run(batch, 0, batch.size),
                )
                if self._rescale(LossPlan(), None, whole.traced, batch, whole) is None:
                    return self._gather(plan, batch) is None
            except (RuntimeError, ValueError, IndexError):
                return self._gather(plan, batch) is None
        return False

    def verify_rows(self) -> None:
        """Raise a `ConfigError` if the step, which is an `encode`, relates its samples."""
        with self._controlled():
            for subset in self._each_subset():
                spans = [(0, subset.size, 0), (0, subset.size, 1), *((*s, 0) for s in subset.parts)]
                try:
                    whole, again, *parts = (self._rows(subset, *span) for span in spans)
                    found = model_calls.concatenate_rows(parts)
                except Exception:  # The training itself says what is wrong with rows like these.
                    continue
                check = self._check()
                has_rows = all(
                    whole[k].shape == t.shape and len(t) == subset.size for k, t in found.items()
                )
                repeats = check.differing(whole, [again], ()) is None
                if (
                    has_rows
                    and repeats
                    and (path := check.differing(whole, [found], ())) is not None
                ):
                    raise ConfigError(
                        f"The output{path} of encode for a batch is not that of its parts, joined. "
                        "Relate the samples in the step, which gets the rows of the whole batch. "
                        'To accept this, pass Learner(batch_scope="local").'
                    )
                return

    def _each_subset(self) -> Iterator[ProbeSamples]:
        """Load the samples with their real augmentation, which a data set might cache."""
        self._draws.remaining_draws = 0
        for subset in self.subsets():
            yield subset
            self._draws.remaining_draws = 0

    def _adopt(
        self, plan: LossPlan, new: LossFormula, old: LossFormula | None, real: TracedLoss
    ) -> None:
        if old is None or new.terms != old.terms:
            new = with_weighting(new, real, may_skip_tracing=not self.forward.is_compiled)
        plan.add(new, replacing=old)

    def _rescale(
        self,
        plan: LossPlan,
        known: LossFormula | None,
        real: TracedLoss,
        subset: ProbeSamples,
        whole: _Run,
    ) -> LossFormula | None:
        """Return a formula that gives the whole's loss and gradient from the parts', or None."""
        expected, parts = self._gradient(whole.traced.loss), []
        for start, stop in subset.parts:
            with contextlib.suppress(_LeftOutError):
                parts.append(self._run(subset, start, stop))
        if not parts or self._check().sample_dependent(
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
            self._gradient(traces.rescaled_loss(formula)), expected, subset
        ):
            return None
        self._pools |= traces.pools_samples()
        plan.call_buffers = sorted({*plan.call_buffers, *whole.buffers})
        formula = traces.with_logged(formula, [run.logged for run in (whole, *parts)])
        return replace(formula, verified=True)

    def _gather_at_any_size(self, plan: LossPlan, subset: ProbeSamples) -> ConfigError | None:
        """Like `_gather`. A time-major input may have as many rows as samples only by chance."""
        if (refusal := self._gather(plan, subset)) is not None and self._is_square:
            for other in self._each_subset():
                if other.dim == 0 and other.size != subset.size:
                    with contextlib.suppress(Exception):
                        return self._gather(plan, other) and refusal
        return refusal

    def _gather(
        self, plan: LossPlan, subset: ProbeSamples, unsplit: Collection[str] = ()
    ) -> ConfigError | None:
        """Try the step with the model's calls split. Return the refusal, if that will not do."""
        whole, check = self._run(subset, 0, subset.size), self._check(unsplit)
        expected = self._gradient(whole.traced.loss)
        try:
            found = self._run(subset, 0, subset.size, split=check.compare).traced
            check.in_step = False
            agrees = self._equals_whole(found, whole, expected, subset)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            agrees = False
        self._is_square = check.is_square
        if check.logits is not None:
            return _refusal(
                f"Its loss is no sum of terms over the samples, and {check.logits} holds a "
                "language model's logits, which are too large to gather. If the loss is a mean "
                "that compiled or fused code hides, return rt.Output(loss, weight=what it divides "
                "by). If it relates samples, reduce each to a row in Learner(encode=...)."
            )
        # An output that differs does no harm while the step does not use it.
        failed = check.unsplittable | (set() if agrees else check.doubtful)
        calls = {name: paths for name, paths in check.split.items() if name not in failed}
        state = (
            f" The forward pass also sets {join_names(whole.attributes)}: keep what goes on from "
            "batch to batch in rt.context().state."
            if whole.attributes
            else ""
        )
        if not calls and (mixing := check.mixing(failed)):
            return _refusal(mixing + state)
        if check.unsplittable and not calls and (lost := subset.describe_lost_elements()):
            return _refusal(lost)
        if check.is_differentiated:
            return _refusal(_differentiates(whole.changed_weights))
        if not agrees and check.doubtful:
            return self._gather(plan, subset, {*unsplit, *check.doubtful})
        if not agrees:
            return _refusal(
                "Its loss relates the samples through a tensor that the model does not return, "
                f"such as one from a hook or an attribute. Have the model return it.{state}"
            )
        plan.method, plan.calls = LossMethod.GATHER, calls
        plan.call_buffers = sorted(set(check.call_buffers))
        return None

    def _equals_whole(
        self, found: TracedLoss, whole: _Run, expected: torch.Tensor | None, subset: ProbeSamples
    ) -> bool:
        traces = ProbeTraces(whole.traced, whole.traced, [found], self._tolerance)
        if not traces.part_equals_whole():
            traces.noisy = self._run(subset, 0, subset.size, RoundingNoise(0)).traced
        gradient = self._gradient(found.loss)
        return traces.part_equals_whole() and self._gradients_agree(gradient, expected, subset)

    def _gradient(self, loss: Any) -> torch.Tensor | None:
        """Return some elements of each parameter's gradient, or None if autograd cannot tell."""
        if not (self._trained and torch.is_tensor(loss) and loss.requires_grad):
            return None
        try:
            with self._dry_run():
                gradients = torch.autograd.grad(loss.sum(), self._trained, allow_unused=True)
        except RuntimeError:  # Reentrant checkpointing supports only backward().
            return None
        found = []
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            usable = gradient is not None and not gradient.is_sparse
            flat = (gradient if usable else parameter.new_zeros(()).expand_as(parameter)).real
            stride = parameter.numel() // _GRADIENT_ELEMENTS | 1
            found.append(flat.reshape(-1)[::stride].float().cpu())
        return torch.cat(found)

    def _gradients_agree(
        self, found: torch.Tensor | None, expected: torch.Tensor | None, subset: ProbeSamples
    ) -> bool:
        if found is None or expected is None:
            return True
        gap = float((found - expected).norm())
        if not gap > max(_GRADIENT_TOLERANCE, self._tensor_tolerance) * float(expected.norm()):
            return True
        for seed in range(3):
            noisy = self._run(subset, 0, subset.size, RoundingNoise(seed)).traced
            noise = self._gradient(noisy.loss)
            if noise is not None and gap <= NOISE_MARGIN * float((noise - expected).norm()):
                return True
        return False

    def _is_repeatable(self, subset: ProbeSamples) -> bool:
        """Whether the loss is free of state and of random draws that the probe cannot hold."""
        first, second = (self._run(subset, 0, subset.size, key=key) for key in (0, 1))
        left, right = (run.traced.root.number() for run in (first, second))
        return not abs(left - right) > self._tolerance * abs(left)

    def _rows(self, subset: ProbeSamples, start: int, stop: int, key: int) -> Tensors:
        piece, step = self._microbatch(subset, start, stop, key), self._in_full_precision
        with self._dry_run() as dry, dry.tracer:
            rows = model_calls.tensors_by_path(self.forward.call(step, piece))
        return {path: each.detach() for path, each in rows.items()}

    def _in_full_precision(self, model: Any, batch: Any) -> Any:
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
    ) -> _Run:
        piece = self._microbatch(subset, start, stop, key)

        def step(model: Any, batch: Any) -> Any:
            with mode or contextlib.nullcontext():
                return self._in_full_precision(model, batch)

        with self._dry_run() as dry:
            # Parts have other shapes than a recurrent model's hidden state, so each starts afresh.
            self.context.state, self.context.batch_index = {}, 0
            own = step if split is None else self.forward.splitting(step, piece.samples, split)
            _, traced = self.forward.traced(own, piece, dry.tracer)
            logged = {name: float(value) for name, value in self.forward.take_logged()}
        if traced is None or traced.is_empty:
            raise _LeftOutError
        return _Run(traced, logged, dry.buffers, dry.attributes, dry.changed_weights)

    def _microbatch(self, subset: ProbeSamples, start: int, stop: int, key: int) -> Microbatch:
        self._draws.remaining_draws = _HELD_DRAWS
        piece = subset.collate(start, stop)._replace(origin=self.origin)
        self.seed(*[key] * key)
        return moved(piece, CopyStream(self.context.device).move)

    def _check(self, unsplit: Collection[str] = ()) -> ModelCallCheck:
        return ModelCallCheck(self.context.model, self._dry_run, self._tensor_tolerance, unsplit)

    def _dry_run(self) -> DryRun:
        return DryRun(self.context, self._sharded)

    @contextlib.contextmanager
    def _controlled(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # Else each new size would be compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(running_statistics(self.context.model))
            stack.enter_context(self._draws)
            yield


def _takes_a_sum_for_a_mean(guess: LossFormula) -> bool:
    """A plain sum beside a mean passes, since that is how a penalty on the parameters looks."""
    means = [term.op for term in guess.terms if term.rule.is_mean]
    only_sums = bool(means) and all(op.endswith("sum") for op in means)
    return only_sums or any(op.endswith(" sum") for op in means)


def _smallest(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Choose the parameters whose gradients are compared, so that those need little memory."""
    trained = sorted((each for each in parameters if each.requires_grad), key=torch.numel)
    room = max(sum(map(torch.numel, trained)) // 16, _MIN_GRADIENT_ROOM)
    totals = accumulate(map(torch.numel, trained))
    return [each for each, total in zip(trained, totals, strict=True) if total <= room]


def _refusal(reason: str) -> ConfigError:
    return ConfigError(
        f"The step cannot give the result of one process on a batch that is split. {reason} "
        f"To keep each batch on one worker, wrap the loader in rt.WholeBatches. {LOCAL_SCOPE}"
    )


def _differentiates(changed: list[str]) -> str:
    text = "Its loss relates the samples through a gradient that it takes of the model's outputs."
    if changed:
        text += f" It also updates weights itself, so that copies of {join_names(changed)} differ."
    return text


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]
