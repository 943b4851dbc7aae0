"""Decides when a step is probed, and gives all ranks the plan that follows from it."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from raytrainer.data.loader import Microbatch
from raytrainer.data.probe_samples import ProbeSamples, probe_candidates
from raytrainer.distributed import step_status as flags
from raytrainer.losses.plan import LossMethod, LossPlan
from raytrainer.model.build import keeping_trained
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.dry_run import DryRun, running_statistics
from raytrainer.train.errors import is_out_of_memory
from raytrainer.train.forward_backward import Fetch, ForwardBackward, LossMismatch, MismatchReport
from raytrainer.train.loss_probe import LossProbe
from raytrainer.utils.pytree import copy_batch

_EARLY_STEPS = frozenset({2, 8, 32, 128, 512})  # By step 2, no layer is still at zero.
_PERIOD = 2048
UNVERIFIED = "The step's result on microbatches could not be compared with that on a whole batch"


class _Offer(NamedTuple):
    """What a rank brings to the planning: its first split microbatch, and its last mismatch."""

    microbatch: int | None
    mismatch: MismatchReport | None


@dataclass
class LossPlanner:
    """It lives for a generation. Every rank makes the same calls."""

    outbox: EventBuffer
    _probed: dict[int, int] = field(default_factory=dict)  # By phase, the last step that was.
    _history: list[MismatchReport] = field(default_factory=list)  # In the step in progress.
    _attempt: tuple[int, int] = (-1, -1)
    _described: dict[str, LossMethod] = field(default_factory=dict)
    _undescribed: set[int] = field(default_factory=set)  # The phases whose plan may have changed.
    _exchanges: bool = False

    def prepare(self, work: ForwardBackward, pieces: list[Microbatch], fetch: Fetch) -> None:
        """Before each attempt at a phase. It is a collective if a probe is due or was asked for."""
        step, phase = work.state.position.step, work.phase
        if (step, phase) != self._attempt:
            self._attempt, self._history, self._exchanges = (step, phase), [], False
        if work.is_replanning or self._is_due(work):
            gathered = work.state.loss_plans.needs_whole_batch
            self._undescribed.add(phase)
            self._plan(work, pieces, fetch)
            if work.state.loss_plans.needs_whole_batch != gathered:
                work.give_up(flags.REPLAN)  # The next attempt loads whole batches.
        work.exchanges, work.was_probed = self._exchanges, self._probed.get(phase) == step

    def _is_due(self, work: ForwardBackward) -> bool:
        """In a generation's first step, then ever more seldom."""
        step, every = work.state.position.step, work.state.phases.each[work.phase].every
        if (last := self._probed.get(work.phase)) == step:
            return False
        number = (step + 1) // every
        return last is None or number in _EARLY_STEPS or not number % _PERIOD

    def _plan(self, work: ForwardBackward, pieces: list[Microbatch], fetch: Fetch) -> None:
        split = [] if work.is_stopped else [p.number for p in pieces if work.probe_size(p)]
        own = _Offer(min(split, default=None), work.take_mismatch())
        offers = work.parallel.mesh.data.all_gather_object(None if work.is_stopped else own)
        if None in offers:
            return
        told = {rank: offer for rank, offer in enumerate(offers) if offer is not None}
        mismatches = [(o.mismatch, rank) for rank, o in told.items() if o.mismatch is not None]
        if mismatches:
            mismatch, rank = min(mismatches)
            self._answer(work, pieces, fetch, mismatch, rank)
        elif self._is_due(work):
            self._probed[work.phase] = work.state.position.step
            firsts = [(o.microbatch, rank) for rank, o in told.items() if o.microbatch is not None]
            if firsts:
                self._probe(work, pieces, fetch, *min(firsts), None)

    def _answer(
        self,
        work: ForwardBackward,
        pieces: list[Microbatch],
        fetch: Fetch,
        mismatch: MismatchReport,
        rank: int,
    ) -> None:
        plan = work.plan
        self._history.append(mismatch)
        if mismatch.kind is LossMismatch.EMPTY:
            self._exchanges = True
        elif mismatch.kind is LossMismatch.COUNTS:
            # Accumulated batches must keep their own weights, which a count would replace.
            may_count = not mismatch.gives_weight and work.learner.grad_accumulation == 1
            plan.method = plan.method_for_uneven_counts(may_count)
        elif mismatch.kind is LossMismatch.GRAPH:
            self._probed[work.phase] = work.state.position.step
            self._probe(work, pieces, fetch, mismatch.microbatch, rank, None)
        else:
            self._probe(work, pieces, fetch, mismatch.microbatch, rank, mismatch)

    def _probe(
        self,
        work: ForwardBackward,
        pieces: list[Microbatch],
        fetch: Fetch,
        number: int,
        rank: int,
        mismatch: MismatchReport | None,
    ) -> None:
        """Probe on the rank that has this microbatch, and broadcast the new plan."""
        group, found = work.parallel.mesh.data, None
        index = next((n for n, piece in enumerate(pieces) if piece.number == number), None)
        if group.rank == rank and index is not None:
            # Between dry runs a sharded model may hold gathered tensors in its parameters' places.
            with work.trying(pieces[index]), keeping_trained(work.forward.context.model):
                plan = LossPlan.from_state_dict(copy.deepcopy(work.plan.state_dict()))
                doubt = self._run_probe(
                    work, plan, work.fetched(fetch, pieces, index, True), mismatch
                )
                found = plan.state_dict(), doubt
        work.faults.sync_shards()
        work.parallel.begin(work.phase)  # The step may call backward() itself.
        if (found := group.broadcast_object(found, rank)) is None:
            work.give_up(flags.REPLAN)
            self._probed.pop(work.phase, None)
            return
        work.state.loss_plans[work.phase_name] = LossPlan.from_state_dict(found[0])
        if found[1] is not None:
            text = f"{UNVERIFIED}: {found[1]}. It is taken for the mean or sum that it looks like."
            self.outbox.warn(text, "unverified")

    def _run_probe(
        self,
        work: ForwardBackward,
        plan: LossPlan,
        piece: Microbatch,
        mismatch: MismatchReport | None,
    ) -> str | None:
        """Returns why the plan could not be verified, if it could not."""
        state, forward, window = work.state, work.forward, work.window
        assert window is not None
        size, is_limit = work.probe_size(piece), state.piece_size.most is not None
        probe = LossProbe(
            forward=forward,
            context=forward.context,
            step=work.learner.encode or work.step,
            seed=partial(work.reseed, piece.number),
            subsets=partial(probe_candidates, state.feed, window, piece, size, is_limit),
            origin=piece.origin,
        )
        repeated = self._history.count(mismatch) > 1 if mismatch else False
        if work.learner.encode is not None:
            probe.verify_rows()
        elif state.loss_plans.needs_whole_batch or repeated:
            probe.update_calls(plan, needed=repeated or plan.method == LossMethod.GATHER)
        else:
            return self._fit(work, plan, probe, piece, mismatch)
        return None

    def _fit(
        self,
        work: ForwardBackward,
        plan: LossPlan,
        probe: LossProbe,
        piece: Microbatch,
        mismatch: MismatchReport | None,
    ) -> str | None:
        """Trace the microbatch as training computes it, and find a formula for its loss."""
        forward, window = work.forward, work.window

        def needs_whole_batch() -> bool:
            if window is None or not window.lengths:
                return False
            length = window.lengths[piece.batch_index]
            batch = ProbeSamples(
                length, work.state.feed.reload_samples(window, piece.batch_index, 0, length)
            )
            return probe.needs_whole_batch(plan, batch, piece.start, piece.start + piece.samples)

        work.reseed(piece.number)
        lone = running_statistics(forward.context.model) if piece.samples == 1 else nullcontext()
        try:
            with (
                lone,
                DryRun(forward.context, forward.is_sharded) as dry,
                work.parallel.forwarding(),
            ):
                own = piece._replace(batch=copy_batch(piece.batch))
                output, real = forward.traced(work.step, own, dry.tracer)
        except Exception as error:
            # It may have the batch size written into it, as in torch.arange(BATCH_SIZE).
            if is_out_of_memory(error) or piece.samples == 1 or not needs_whole_batch():
                raise
            return None
        if output is None or (real is not None and real.is_empty):
            # It may judge the whole batch, as when it drops a short one.
            needs_whole_batch()
        if real is None or real.is_empty or (real.weight is not None and not real.weight):
            return None
        if mismatch and (known := plan.match(real)):
            plan.formulas[known[0]].graph_op = ""  # That alone did not identify it.
        return probe.update(plan, real, refit=mismatch is not None)

    def describe(self, work: ForwardBackward) -> None:
        """After a phase has been computed, log its method if that is news."""
        if work.phase not in self._undescribed:
            return
        self._undescribed.remove(work.phase)
        plan, name = work.plan, work.phase_name
        if self._described.get(name) != plan.method and (plan.formulas or plan.calls is not None):
            self._described[name] = plan.method
            text = f"The loss{f' of the phase {name!r}' if name else ''} {plan.describe()}"
            self.outbox.note(text, "INFO" if plan.method == LossMethod.WEIGHT else "NOTE")
