"""All that must survive of a training, as named parts; and its copy that any group can take on.

Which tensors of users' own state lay on the device. Storage and peers give the host's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from raytrainer.control.pending_actions import Intervals, PendingAction, PendingActions
from raytrainer.data.loader import StepLoader
from raytrainer.distributed.buffers import BufferTracker, StepBufferTracker
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.factory import make_strategy
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.strategy import optimized
from raytrainer.errors import ConfigError
from raytrainer.integrations.huggingface import ExportFiles
from raytrainer.learner import Learner, Output, phases_of
from raytrainer.losses.plan import LossPlans
from raytrainer.metrics.accumulator import MetricAccumulator, for_split
from raytrainer.model.build import all_read, start_training
from raytrainer.model.load import signatures
from raytrainer.model.trainable import TrainableFlags, UnfreezeTracker
from raytrainer.optim import lr_scheduler
from raytrainer.optim.container import OptimizerContainer, ParameterStates, SchedulerProgress
from raytrainer.optim.ema import MovingAverage
from raytrainer.optim.hyperparameters import HyperparameterTracker
from raytrainer.optim.scheduler_dry_run import why_meant_for_epochs
from raytrainer.progress import Progress
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import read
from raytrainer.state import stateful
from raytrainer.state.guards import (
    EmptyStepGuard,
    Guard,
    GuardChain,
    LossNormalizer,
    LossScaler,
    NonFiniteGuard,
    SkipListGuard,
    SpikeGuard,
)
from raytrainer.state.hook_rollback import HookRollback, HookWatcher
from raytrainer.state.microbatch_size import BatchSplitHistory, MicrobatchSize
from raytrainer.state.no_op_detection import NoOpDetector
from raytrainer.state.phases import PhaseStates
from raytrainer.state.stateful import CallbackStates, History, Stateful, StateScope
from raytrainer.state.transaction import StepTransaction
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.state.worker_state import WorkerState
from raytrainer.text import listed
from raytrainer.tracking.event_buffer import EventBuffer

# The other parts put their tensors where they belong by themselves.
_PARTS = ("optimization", "strategy", "callbacks", "remembered")
Captured = dict[str, Any]  # Each part's state, by the part's name.
# These change without `progress` showing it, so two workers that are level may differ in them.
_BEARINGS = ("agenda", "guards", "phases", "micro", "loss_plans", "ledger")
_BY_PARAMETER = ("weights", "ema", "gradients")


def note(captured: Mapping[str, Any], device: torch.device) -> dict[str, list[str]]:
    """By part, or by the key of a module's extra state: the codec's names for those tensors."""
    extra = {k: v for k, v in captured["weights"].items() if k.endswith("_extra_state")}
    states = {name: captured[name] for name in _PARTS} | extra
    found = {
        key: [name for name, tensor in nested_state.pack(state)[1].items() if not tensor.is_cpu]
        for key, state in (states.items() if device.type != "cpu" else ())
    }
    return {key: names for key, names in found.items() if names}


def put_back(captured: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    placed = {**captured, "weights": dict(captured["weights"])}
    for key, names in captured["on_device"].items():
        if key in (holder := placed if key in _PARTS else placed["weights"]):
            data, tensors = nested_state.pack(holder[key])
            holder[key] = nested_state.unpack(
                data, tensors | {n: read(tensors[n]).to(device) for n in names}
            )
    return placed


class TrainState:
    """It lives for the run, through any number of generations."""

    def __init__(
        self,
        sharding: ModelLayout,
        learner: Learner,
        plan: WorkerConfig,
        *,
        feed: StepLoader,
        validates: bool,
        piece_size: MicrobatchSize,
        worker_state: WorkerState,
        context: lr_scheduler.SchedulerContext,
        outbox: EventBuffer,
    ) -> None:
        model, device, self.sharding = sharding.model, sharding.device, sharding
        self.model, self.feed, self.piece_size, self._plan = model, feed, piece_size, plan
        self._device, self._warn, self.worker_state = device, outbox.warn, worker_state
        self.whole = True  # No change has been left half made.
        self.touched = False  # It is no longer as it was built.
        self._schedule_every, phases = learner.schedule_every, phases_of(learner)
        self.epoch_steps = feed.batches and -(-feed.batches // learner.grad_accumulation)
        calendar = Intervals(
            epochs=plan.epochs,
            max_steps=plan.max_steps,
            validate=plan.validate_every if validates else None,
            save=plan.checkpoints.every if plan.checkpoints else None,
            schedule=learner.schedule_every if any(each.scheduler for each in phases) else None,
        )
        self.agenda, self.position = PendingActions(calendar), Progress()
        self.phases = PhaseStates(phases, self.position, partial(_guards, learner, plan, feed))
        self.history = History(plan.bests, outbox)
        self.tally = MetricAccumulator(
            for_split(plan.metrics, "train"),
            device,
            Output,
            replicated=True,
            plain_means=learner.batch_scope == "local",
        )
        self.last_step, self.cuts = stateful.LastStep(), BatchSplitHistory()
        self.loss_plans, self.hyperparameters = LossPlans(), HyperparameterTracker()
        self.gradients, self.ever_trained = stateful.PendingGradients(model), stateful.Names()
        self.strategy = make_strategy(plan.strategy)
        self.ema = sharding.averages = MovingAverage(model, learner.ema, outbox.note)
        self.optimization = OptimizerContainer(
            phases,
            sharding,
            plan.monitor.mode,
            self._schedulers_bearings,
            outbox,
            by_epoch=learner.schedule_every == "epoch",
            rewound=partial(self._rewound, context),
        )
        trained = {id(p) for p in optimized(self.optimization.optimizers) if p.requires_grad}
        if kept := start_training(model, trained):
            outbox.note(f"In eval mode, as the model was built: {listed(kept)}")
        self.separable = plan.strategy not in ("zero1", "main") or self.optimization.is_separable()
        if sharding.needs_group:
            self.optimization.check_elementwise()
        self.base: dict[str, Any] | None = None  # The weights as built, if some may be left out.
        self.callbacks = CallbackStates(plan.callbacks)
        self.remembered = stateful.Table()  # What metrics keep from one `compute` to the next.
        self.arrival = stateful.Table()  # See `buckets.Arrival`.
        self.switches, self.exports = TrainableFlags(model), ExportFiles(model, outbox.note)
        self.thawing = UnfreezeTracker(model, self.optimization.optimizers)
        self.effects = NoOpDetector(learner, sharding, self.optimization.by_phase, outbox.warn)
        self.survey()

    @property
    def run_total(self) -> int | None:
        """The run's steps, as far as they are known or have been learnt."""
        at = self.position
        return at.total_steps(self.agenda.calendar, self.epoch_steps or at.learnt_steps)

    @property
    def identity(self) -> dict[str, Any]:
        """What a position means nothing without."""
        feed = self.feed
        return {"seed": self._plan.seed, "data length": feed.samples, "batch size": feed.batch_size}

    @property
    def has_own_memory(self) -> bool:
        """Whether the data or the user's code keeps something on a worker that no other has."""
        return self.feed.has_memory or self.worker_state.is_irreplaceable

    def weights(self) -> dict[str, Any]:
        """The weights that are validated and published."""
        modal = set(map(id, optimized(self.optimization.modal)))
        named = self.model.named_parameters(remove_duplicate=False)
        with self.optimization.evaluating():
            moved = {name: p.detach().clone() for name, p in named if id(p) in modal}
        return self.ema.averaged({k: moved.get(k, v) for k, v in self.model.state_dict().items()})

    @contextlib.contextmanager
    def published(self) -> Iterator[None]:
        """Meanwhile the model has those weights."""
        with self.optimization.evaluating(), self.ema.applied():
            yield

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """For the user's code, on any of the workers. A validation has the average already."""
        if self.ema.is_applied or not self.ema.averages:
            return contextlib.nullcontext()
        return self.sharding.swapping(self.ema.applied())

    def started(self) -> None:
        """After `on_start`. What a checkpoint cannot hold is refused now, before any step."""
        self.callbacks.started()
        self.worker_state.started()
        if self._plan.checkpoints is not None:
            nested_state.pack(self.model.state_dict(), "model.state_dict()")
            nested_state.pack(self.optimization.state_dict(), "the optimizer's state")
            nested_state.pack(self.strategy.state_dict(), "strategy.state_dict()")

    def check_schedules(self) -> None:
        """Before the first step, warn of per-step schedules that were meant for epochs."""
        at, calendar = self.position, self.agenda.calendar
        if at.step or calendar.schedule != "step":
            return
        epochs = at.total_epochs(calendar, self.epoch_steps)
        for phase, scheduler, optimizer in self.optimization.scheduled():
            steps = self._schedulers_bearings(phase).total
            if text := why_meant_for_epochs(scheduler, optimizer, steps, epochs):
                self._warn(text)

    def why_unstorable(self, parallel: DataParallel) -> str:
        """Why no snapshot can be taken. A run with checkpoints would have been refused for it."""
        try:
            for name, (part, _) in () if self._plan.checkpoints else self._parts(parallel).items():
                nested_state.pack(part.state_dict(), name)
        except ConfigError as error:
            return str(error)
        return ""

    def survey(self) -> None:
        """List the model's buffers and modules, to which `on_start` may have added."""
        self.buffers = StepBufferTracker(self.model, on_lost=lambda: setattr(self, "whole", False))
        self._watch = HookWatcher(self.model, BufferTracker(self.model))
        self.thawing.survey()

    def rest_buffers(self, group: ProcessGroup) -> None:
        """All call this, between steps. `deterministic` puts buffers back after each piece."""
        if not self._plan.deterministic:
            self.buffers.rest(group)

    def transaction(self) -> StepTransaction:
        return StepTransaction(
            self.buffers, self.tally, self.worker_state, self._plan.deterministic
        )

    def undo(self, callbacks: Sequence[Stateful], *, thorough: bool) -> HookRollback:
        optimizers = self.optimization.optimizers
        return HookRollback(self._watch, optimizers, callbacks, self.worker_state, thorough)

    def changing(self) -> _Change:
        """Around a change that cannot be taken back. If it raises, the state is not whole."""
        return _Change(self)

    def restart_epoch(self) -> None:
        self.position.restart_epoch()
        self.phases.restart_epoch()
        self.tally.reset()

    def note_base(self) -> None:
        """Once the model is filled, and before any saved state is restored. All call this."""
        if (settings := self._plan.checkpoints) is not None and settings.weights == "trainable":
            self.base = signatures(self.sharding)

    def let_go(self) -> None:
        """Before another is built. Cycles may keep this one alive, but not its memory."""
        for optimizer in self.optimization.optimizers:
            getattr(optimizer, "state", {}).clear()
        self.model.zero_grad()
        self.ema.averages.clear()

    def start(self, parallel: DataParallel, *, refilled: bool) -> None:
        """Instead of `restore`, for a run that has no state yet."""
        if refilled:
            self.optimization.build()
        ParameterStates(self.optimization, parallel).disown()

    def capture(
        self,
        parallel: DataParallel,
        *,
        everywhere: bool = False,
        current: bool = True,
        besides: Sequence[str] = (),
    ) -> Captured:
        """The state, by reference, whole on worker 0 or on all. Every worker calls this.

        A worker that is not `current` is behind, and adds nothing to it.
        """
        group = parallel.mesh.world
        table = {name: part for name, part in self._parts(parallel).items() if name not in besides}
        keep = everywhere or group.rank == 0
        split = {
            name: scope for name, (_, scope) in table.items() if scope is not StateScope.REPLICATED
        }
        own = {name: table[name][0].state_dict() for name in split} if current else {}
        held = [group.broadcast_state(own, rank, keep) for rank in range(group.size)]
        if not keep:
            return {}
        found = {name: part.state_dict() for name, (part, _) in table.items() if name not in split}
        for name, scope in split.items():
            if scope is StateScope.PER_WORKER:
                found[name] = [each.get(name, []) for each in held]
            else:
                found[name] = {k: v for each in held for k, v in each.get(name, {}).items()}
        found["on_device"] = note(found, self._device)
        return found | {"data": self.identity, "workers": parallel.mesh.data.size}

    def restore(self, captured: Captured, parallel: DataParallel) -> None:
        """Of the large tensors, which may be `Lazy`, it reads only what this worker holds."""
        self.whole, own = False, {}
        for name, state in captured.items():
            if name in _BY_PARAMETER:
                own[name] = self.sharding.cut_all(state)
            else:
                own[name] = state if name in ("parameter_states", "history") else all_read(state)
        self._load(put_back(own, self._device), parallel, list(self._parts(parallel)))
        self.whole = True

    def take_shares(self, captured: Captured, parallel: DataParallel) -> None:
        """For a worker that has the rest: its new rank's part of what the workers held."""
        self._load(captured, parallel, ("tally", "bookmarks", "worker_state"))

    def take_bearings(self, parallel: DataParallel) -> None:
        """Give all workers worker 0's `_BEARINGS`."""
        table = self._parts(parallel)
        told = parallel.mesh.world.broadcast_object(
            {name: table[name][0].state_dict() for name in _BEARINGS}
        )
        self._load(told, parallel, _BEARINGS)

    def _parts(self, parallel: DataParallel) -> dict[str, tuple[Stateful, StateScope]]:
        """In the order in which they load."""
        same = StateScope.REPLICATED
        bookmarks = stateful.LoaderStates(self.feed, self.position, parallel.mesh.data.rank)
        return {
            "switches": (self.switches, same),
            "weights": (stateful.ModelState(self.model), same),
            "ema": (self.ema, same),
            "position": (self.position, same),
            "agenda": (self.agenda, same),
            "last_step": (self.last_step, same),
            "guards": (self.phases.guards[0], same),
            "phases": (self.phases, same),
            "history": (self.history, same),
            "effects": (self.effects, same),
            "ever_trained": (self.ever_trained, same),
            "arrival": (self.arrival, same),
            "micro": (self.piece_size, same),
            "cuts": (self.cuts, same),
            "loss_plans": (self.loss_plans, same),
            "optimization": (self.optimization, same),
            "parameter_states": (ParameterStates(self.optimization, parallel), StateScope.SHARDED),
            "gradients": (self.gradients, StateScope.SHARDED),
            "strategy": (stateful.UserObjectStates([self.strategy]), same),
            "callbacks": (self.callbacks, same),
            "callback_starts": (self.callbacks.starts, same),
            "remembered": (self.remembered, same),
            "worker_state": (self.worker_state, StateScope.SHARDED),
            "ledger": (self.tally.ledger, same),
            "tally": (self.tally, StateScope.PER_WORKER),
            "bookmarks": (bookmarks, StateScope.SHARDED if self.feed.own_split else same),
        }

    def _load(self, captured: Captured, parallel: DataParallel, names: Sequence[str]) -> None:
        table, rank, size = (
            self._parts(parallel),
            parallel.mesh.world.rank,
            parallel.mesh.world.size,
        )
        for name in names:
            (part, scope), state = table[name], captured[name]
            if scope is StateScope.PER_WORKER:
                dealt = state[rank : rank + 1] + (state[size:] if rank == 0 else [])
                state = [share for shares in dealt for share in shares]
            part.load_state_dict(state)

    def _rewound(
        self, context: lr_scheduler.SchedulerContext, phase: int
    ) -> contextlib.AbstractContextManager[lr_scheduler.GoTo]:
        _, done, owed = self._schedulers_bearings(phase)
        every = None if self._schedule_every == "epoch" else self.phases.each[phase].every
        return lr_scheduler.rewound(context, self.position, self.history.rows, every, done + owed)

    def _schedulers_bearings(self, phase: int) -> SchedulerProgress:
        at, calendar, phases = self.position, self.agenda.calendar, self.phases
        owed = self.agenda.owes(PendingAction.SCHEDULE)
        if self._schedule_every == "epoch":
            total = at.total_epochs(calendar, self.epoch_steps)
            return SchedulerProgress(total, max(at.epoch - owed, 0), owed)
        total, owed = at.total_steps(calendar, self.epoch_steps), owed and phases.was_applied(phase)
        total = total and max(total // phases.each[phase].every, 1)
        return SchedulerProgress(total, max(phases.updates(phase) - owed, 0), owed)


def _guards(learner: Learner, plan: WorkerConfig, feed: StepLoader, phase: str) -> GuardChain:
    guards: list[Guard] = [
        SkipListGuard(plan.skip_steps),
        EmptyStepGuard(),
        LossNormalizer((feed.batch_size or 1) * learner.grad_accumulation),
        LossScaler(learner.precision == "fp16"),
        NonFiniteGuard(learner.on_nonfinite == "skip", phase),
    ]
    if learner.on_spike is not None:
        shared = make_strategy(plan.strategy).shares_gradients
        guards.append(SpikeGuard(learner.on_spike, phase, shared_norm=shared))
    return GuardChain(*guards)


class _Change:
    def __init__(self, state: TrainState) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._was_whole, self._state.whole = self._state.whole, False

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self._state.whole = self._was_whole
            self._state.position.progress += 1
