"""Decides when to test whether the loss is a mean, a sum or neither, and tells all ranks.

The test, or probe (`loss_probe.py`), runs the user's step function on a few samples, as one
microbatch and as two. Its result is a `LossPlan` for one phase, which is one of a step's optimizer
updates.
"""

from __future__ import annotations

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raytrainer.data.loader import Microbatch
from raytrainer.data.probe_samples import ProbeSamples, probe_candidates
from raytrainer.distributed import step_status as flags
from raytrainer.global_loss.plan import LossMethod, LossPlan
from raytrainer.model.build import preserving_requires_grad
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.dry_run import DryRun, use_running_statistics
from raytrainer.train.error_sync import is_out_of_memory
from raytrainer.train.forward_backward import Fetch, ForwardBackward, LossMismatch, MismatchReport
from raytrainer.train.loss_probe import LossProbe
from raytrainer.utils.pytree import copy_batch

_EARLY_STEPS = frozenset({2, 8, 32, 128, 512})  # No layer is still at zero in step 2.
_PERIOD = 2048
UNVERIFIED = "The step's result on microbatches could not be compared with that on a whole batch"


class _PlanningOffer(NamedTuple):
    """Names the microbatches on which a rank offers to test if the loss is a mean, sum or neither.

    The ranks all-gather these offers, to agree on one microbatch to test.

    Attributes:
        microbatch: The number of the rank's first microbatch that is not a whole global batch.
        mismatch: The rank's microbatch whose loss has just contradicted the `LossPlan`, the rule
            for combining losses, if there is one.
    """

    microbatch: int | None
    mismatch: MismatchReport | None


@dataclass
class LossPlanner:
    """Keeps each `LossPlan`, the rule for combining microbatch losses, true to the step function.

    It tests the function with `LossProbe` on a schedule, and when a loss contradicts the rule.
    Every rank must make the same calls.
    """

    event_buffer: EventBuffer
    _last_probed_step: dict[int, int] = field(default_factory=dict)  # Keyed by phase.
    _mismatches: list[MismatchReport] = field(default_factory=list)  # They are this step's.
    _attempt: tuple[int, int] = (-1, -1)
    _logged_methods: dict[str, LossMethod] = field(default_factory=dict)
    # The plans of these phases may have changed since they were logged.
    _unlogged_phases: set[int] = field(default_factory=set)
    _exchanges_reductions: bool = False

    def prepare(
        self, passes: ForwardBackward, microbatches: list[Microbatch], fetch: Fetch
    ) -> None:
        """Before the forward passes, revise the `LossPlan` if that is scheduled or requested.

        The `LossPlan` is the rule for combining microbatch losses. This is a collective only when a
        revision is due.
        """
        step, phase = passes.state.progress.step, passes.phase
        if (step, phase) != self._attempt:
            self._attempt, self._mismatches, self._exchanges_reductions = (step, phase), [], False
        if passes.is_replanning or self._is_due(passes):
            was_gathering = passes.state.loss_plans.needs_whole_batch
            self._unlogged_phases.add(phase)
            self._replan(passes, microbatches, fetch)
            if passes.state.loss_plans.needs_whole_batch != was_gathering:
                passes.give_up(flags.REPLAN)  # The next attempt loads whole batches.
        passes.exchanges_reductions = self._exchanges_reductions
        passes.was_probed = self._last_probed_step.get(phase) == step

    def _is_due(self, passes: ForwardBackward) -> bool:
        """Return whether it is time to test if the loss is a mean, a sum or neither.

        It does in the first step after the workers start or change, and then ever more rarely.
        """
        step = passes.state.progress.step
        every = passes.state.phases.definitions[passes.phase].every
        if (last := self._last_probed_step.get(passes.phase)) == step:
            return False
        number = (step + 1) // every
        return last is None or number in _EARLY_STEPS or not number % _PERIOD

    def _replan(
        self, passes: ForwardBackward, microbatches: list[Microbatch], fetch: Fetch
    ) -> None:
        """Revise the `LossPlan`, the rule for combining microbatch losses. This is a collective.

        If any rank's losses have contradicted the rule, adapt it to the first such microbatch.
        Otherwise run `LossProbe` if a scheduled test is due.
        """
        split = (
            []
            if passes.is_step_abandoned
            else [p.number for p in microbatches if passes.probe_size(p)]
        )
        local_offer = _PlanningOffer(min(split, default=None), passes.take_mismatch())
        offers = passes.parallel.mesh.data.all_gather_object(
            None if passes.is_step_abandoned else local_offer
        )
        if None in offers:
            return
        offer_by_rank = {rank: offer for rank, offer in enumerate(offers) if offer is not None}
        mismatches = [
            (o.mismatch, rank) for rank, o in offer_by_rank.items() if o.mismatch is not None
        ]
        if mismatches:
            mismatch, rank = min(mismatches)
            self._resolve_mismatch(passes, microbatches, fetch, mismatch, rank)
        elif self._is_due(passes):
            self._last_probed_step[passes.phase] = passes.state.progress.step
            firsts = [
                (o.microbatch, rank)
                for rank, o in offer_by_rank.items()
                if o.microbatch is not None
            ]
            if firsts:
                self._probe(passes, microbatches, fetch, *min(firsts), None)

    def _resolve_mismatch(
        self,
        passes: ForwardBackward,
        microbatches: list[Microbatch],
        fetch: Fetch,
        mismatch: MismatchReport,
        rank: int,
    ) -> None:
        """Adapt the rule for combining microbatch losses to a microbatch that contradicted it.

        Either switch to a more general way of weighting, or test the step function again with
        `LossProbe`.
        """
        plan = passes.plan
        self._mismatches.append(mismatch)
        if mismatch.kind is LossMismatch.EMPTY:
            self._exchanges_reductions = True
        elif mismatch.kind is LossMismatch.COUNTS:
            # Accumulated batches must keep their own weights, which a count would replace.
            may_count = not mismatch.gives_weight and passes.learner.grad_accumulation == 1
            plan.method = plan.method_for_uneven_counts(may_count)
        elif mismatch.kind is LossMismatch.GRAPH:
            self._last_probed_step[passes.phase] = passes.state.progress.step
            self._probe(passes, microbatches, fetch, mismatch.microbatch, rank, None)
        else:
            self._probe(passes, microbatches, fetch, mismatch.microbatch, rank, mismatch)

    def _probe(
        self,
        passes: ForwardBackward,
        microbatches: list[Microbatch],
        fetch: Fetch,
        number: int,
        rank: int,
        mismatch: MismatchReport | None,
    ) -> None:
        """Test on one rank if the loss is a mean, a sum or neither, and broadcast the result.

        The test runs on `rank`, which has the microbatch with this `number`.
        """
        group, result = passes.parallel.mesh.data, None
        index = next(
            (n for n, microbatch in enumerate(microbatches) if microbatch.number == number), None
        )
        if group.rank == rank and index is not None:
            # Between dry runs a sharded model may hold gathered tensors in its parameters' places.
            with (
                passes.attempting(microbatches[index]),
                preserving_requires_grad(passes.user_step.context.model),
            ):
                plan = LossPlan.from_state_dict(copy.deepcopy(passes.plan.state_dict()))
                doubt = self._run_probe(
                    passes,
                    plan,
                    passes.fetch_microbatch(fetch, microbatches, index, needs_copy=True),
                    mismatch,
                )
                result = plan.state_dict(), doubt
            result = None if passes.is_step_abandoned else result  # A peer may have failed.
        passes.error_sync.sync_shards()
        passes.parallel.begin(passes.phase)  # The step function may call backward() itself.
        if (result := group.broadcast_object(result, rank)) is None:
            passes.give_up(flags.REPLAN)
            self._last_probed_step.pop(passes.phase, None)
            return
        plan_state, doubt = result
        passes.state.loss_plans[passes.phase_name] = LossPlan.from_state_dict(plan_state)
        if doubt is not None:
            text = f"{UNVERIFIED}: {doubt}. It is taken for the mean or sum that it looks like."
            self.event_buffer.warn(text, "unverified")

    def _run_probe(
        self,
        passes: ForwardBackward,
        plan: LossPlan,
        microbatch: Microbatch,
        mismatch: MismatchReport | None,
    ) -> str | None:
        """Test whether this microbatch's loss is a mean, a sum or neither, and update `plan`.

        Return the reason if the answer is only an unverified guess, and otherwise None.
        """
        state, user_step, step_batch = passes.state, passes.user_step, passes.step_batch
        assert step_batch is not None
        size = passes.probe_size(microbatch)
        is_limit = state.microbatch_size.max_samples is not None
        probe = LossProbe(
            user_step=user_step,
            context=user_step.context,
            step=passes.learner.encode or passes.step_function,
            seed=partial(passes.reseed, microbatch.number),
            subsets=partial(probe_candidates, state.loader, step_batch, microbatch, size, is_limit),
            origin=microbatch.origin,
        )
        repeated = self._mismatches.count(mismatch) > 1 if mismatch else False
        if passes.learner.encode is not None:
            probe.check_encode_is_per_sample()
        elif state.loss_plans.needs_whole_batch or repeated:
            probe.fit_model_calls(plan, needed=repeated or plan.method == LossMethod.GATHER)
        else:
            return self._trace_and_fit(passes, plan, probe, microbatch, mismatch)
        return None

    def _trace_and_fit(
        self,
        passes: ForwardBackward,
        plan: LossPlan,
        probe: LossProbe,
        microbatch: Microbatch,
        mismatch: MismatchReport | None,
    ) -> str | None:
        """Trace the sums and means in a microbatch's loss, and add its formula to `plan`.

        The step function runs as in training, but its side effects are undone. If the rule that
        `plan` gets is only a guess, return why `probe` could not verify it. Otherwise return None.
        """
        user_step, step_batch = passes.user_step, passes.step_batch

        def needs_whole_batch() -> bool:
            if step_batch is None or not step_batch.lengths:
                return False
            length = step_batch.lengths[microbatch.batch_index]
            batch = ProbeSamples(
                length,
                passes.state.loader.reload(step_batch, microbatch.batch_index, 0, length),
            )
            return probe.needs_whole_batch(
                plan, batch, microbatch.start, microbatch.start + microbatch.samples
            )

        passes.reseed(microbatch.number)
        fixed_statistics = (
            use_running_statistics(user_step.context.model)
            if microbatch.samples == 1
            else nullcontext()
        )
        try:
            with (
                fixed_statistics,
                DryRun(user_step.context, user_step.is_sharded) as dry_run,
                passes.parallel.forward_context(),
            ):
                copied = microbatch._replace(batch=copy_batch(microbatch.batch))
                output, traced = user_step.call_traced(passes.step_function, copied, dry_run.tracer)
        except Exception as error:
            # The step function may hard-code the batch size, as in torch.arange(BATCH_SIZE).
            if is_out_of_memory(error) or microbatch.samples == 1 or not needs_whole_batch():
                raise
            return None
        if output is None or (traced is not None and traced.is_empty):
            # The step function may judge the whole batch, as when it drops a short one.
            needs_whole_batch()
        if traced is None or traced.is_empty or (traced.weight is not None and not traced.weight):
            return None
        if mismatch and (known := plan.match(traced)):
            plan.formulas[known[0]].graph_op = ""  # That node alone did not identify the loss.
        return probe.fit_plan(plan, traced, refit=mismatch is not None)

    def log_method(self, passes: ForwardBackward) -> None:
        """Log whether losses are averaged, rescaled or gathered, once and after each change."""
        if passes.phase not in self._unlogged_phases:
            return
        self._unlogged_phases.remove(passes.phase)
        plan, name = passes.plan, passes.phase_name
        is_planned = plan.formulas or plan.calls is not None
        if is_planned and self._logged_methods.get(name) != plan.method:
            self._logged_methods[name] = plan.method
            text = f"The loss{f' of the phase {name!r}' if name else ''} {plan.describe()}"
            self.event_buffer.note(text, "INFO" if plan.method == LossMethod.WEIGHT else "NOTE")
