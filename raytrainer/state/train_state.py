"""Defines `TrainState`, which holds everything that must survive a crash or a change of workers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from raytrainer.control.pending_actions import PendingActions
from raytrainer.data.loader import StepLoader
from raytrainer.distributed.buffers import StepBufferTracker
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import Strategy
from raytrainer.global_loss.plan import LossPlans
from raytrainer.integrations.huggingface.checkpoint_files import ExportFiles
from raytrainer.metrics.accumulator import MetricAccumulator
from raytrainer.model.trainable import TrainableFlags, UnfreezeTracker
from raytrainer.optim.container import OptimizerContainer
from raytrainer.optim.ema import MovingAverage
from raytrainer.optim.hyperparameters import HyperparameterTracker
from raytrainer.optim.parameter_states import ParameterStates
from raytrainer.progress import Progress
from raytrainer.state.collection import PendingRecords
from raytrainer.state.empty_run_check import EmptyRunCheck
from raytrainer.state.history import History
from raytrainer.state.hook_rollback import HookWatcher
from raytrainer.state.microbatch_size import BatchSplitHistory, MicrobatchSize
from raytrainer.state.parts import (
    CallbackStates,
    LastStep,
    LoaderStates,
    ModelExtraState,
    ModelState,
    PendingGradients,
    Stateful,
    StatefulDict,
    StatefulSet,
    StateScope,
    UserObjectStates,
)
from raytrainer.state.phases import PhaseStates, ScheduleClock
from raytrainer.state.worker_state import WorkerState

StateDict = dict[str, Any]  # Each part's state, by the part's name.


@dataclass(kw_only=True, eq=False, repr=False)
class TrainState:
    """Holds a run's model, optimizers, progress and other state, across changes of workers.

    Each saved component, or "part", has its own `state_dict`. `runtime/builder.py` builds the
    parts, and `DistributedState` saves them, restores them and sends them to new workers. To add
    state, list a part in `named_parts`, and give the part a default for older checkpoints in
    `checkpoint/migrate.py`.
    """

    # The saved parts.
    weights: ModelState
    extra_state: ModelExtraState
    trainable_flags: TrainableFlags
    ema: MovingAverage
    optimizers: OptimizerContainer
    gradients: PendingGradients
    strategy: Strategy
    loader: StepLoader
    microbatch_size: MicrobatchSize
    progress: Progress
    pending_actions: PendingActions
    phases: PhaseStates
    history: History
    accumulator: MetricAccumulator
    empty_run_check: EmptyRunCheck
    callbacks: CallbackStates
    worker_state: WorkerState
    last_step: LastStep = field(default_factory=LastStep)
    batch_splits: BatchSplitHistory = field(default_factory=BatchSplitHistory)
    collected: PendingRecords = field(default_factory=PendingRecords)
    loss_plans: LossPlans = field(default_factory=LossPlans)
    ever_trained: StatefulSet = field(default_factory=StatefulSet)
    # What metrics keep between two `compute`s.
    metric_memory: StatefulDict = field(default_factory=StatefulDict)
    # The order in which gradients become ready.
    gradient_order: StatefulDict = field(default_factory=StatefulDict)

    # These live as long as the parts, and have nothing of their own to save.
    seed: int
    model: nn.Module
    layout: ModelLayout
    clock: ScheduleClock
    exports: ExportFiles
    unfreeze_tracker: UnfreezeTracker
    hyperparameters: HyperparameterTracker = field(default_factory=HyperparameterTracker)
    # These two are set after `on_start`, which may add modules and buffers to the model.
    buffers: StepBufferTracker = field(init=False)
    hook_watcher: HookWatcher = field(init=False)

    is_consistent: bool = True  # No change has been left half made, so the parts may be saved.

    def named_parts(self, parallel: DataParallel) -> dict[str, tuple[Stateful, StateScope]]:
        """Return each saved component by its checkpoint key, in the order in which to load them.

        Each comes with its `StateScope`, which says whether it is replicated or differs by rank.
        """
        replicated, sharded = StateScope.REPLICATED, StateScope.SHARDED
        loader_states = LoaderStates(self.loader, self.progress, parallel.mesh.data.rank)
        # The keys are stored in checkpoints, so some differ from the attributes' names.
        return {
            "switches": (self.trainable_flags, replicated),
            "weights": (self.weights, replicated),
            "ema": (self.ema, replicated),
            "position": (self.progress, replicated),
            "extra_state": (self.extra_state, replicated),
            "agenda": (self.pending_actions, replicated),
            "last_step": (self.last_step, replicated),
            "collected": (self.collected, replicated),
            "guards": (self.phases.guards[0], replicated),
            "phases": (self.phases, replicated),
            "history": (self.history, replicated),
            "effects": (self.empty_run_check, replicated),
            "ever_trained": (self.ever_trained, replicated),
            "arrival": (self.gradient_order, replicated),
            "fsdp_order": (self.layout, replicated),
            "micro": (self.microbatch_size, replicated),
            "cuts": (self.batch_splits, replicated),
            "loss_plans": (self.loss_plans, replicated),
            "optimization": (self.optimizers, replicated),
            "parameter_states": (ParameterStates(self.optimizers, parallel), sharded),
            "gradients": (self.gradients, sharded),
            "strategy": (UserObjectStates([self.strategy]), replicated),
            "callbacks": (self.callbacks, replicated),
            "callback_starts": (self.callbacks.start_digests, replicated),
            "remembered": (self.metric_memory, replicated),
            "worker_state": (self.worker_state, sharded),
            "ledger": (self.accumulator.aggregator, replicated),
            "tally": (self.accumulator, StateScope.PER_WORKER),
            "bookmarks": (loader_states, sharded if self.loader.is_presharded else replicated),
        }

    def changing(self) -> _StateChange:
        """Return a context manager that marks this state as inconsistent while the block runs.

        Use it around an irreversible change, such as an optimizer update. If the block raises,
        `is_consistent` stays False, so that the half-changed state is not saved. On success the
        change counter `Progress.change_count` goes up.
        """
        return _StateChange(self)


class _StateChange:
    """Marks a `TrainState` as inconsistent during a change, and counts the change if it succeeds.

    This is the context manager of `TrainState.changing`. It is a class because
    `contextlib.contextmanager` would add overhead to every step.
    """

    def __init__(self, state: TrainState) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._was_consistent, self._state.is_consistent = self._state.is_consistent, False

    def __exit__(self, error_type: object, *error: object) -> None:
        if error_type is None:
            self._state.is_consistent = self._was_consistent
            self._state.progress.change_count += 1
