"""Tries a batch of each validation set after a fit's first step, so that a fault shows at once.

All that the trial changes is undone. Where that is impossible, as for a stream that can be read
only once, the trial is left out.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from raytrainer.control.pending_actions import PendingAction
from raytrainer.data.factory import make_loader
from raytrainer.data.loader import StepLoader
from raytrainer.introspection.restore_point import RestorePoint
from raytrainer.learner import valid_step_of
from raytrainer.model.build import preserving_modes
from raytrainer.state.train_state import TrainState
from raytrainer.train.callbacks import overriding
from raytrainer.train.context import Callback
from raytrainer.train.control_sync import ControlSync
from raytrainer.train.dry_run import DryRun
from raytrainer.train.error_sync import AgreedFailureError
from raytrainer.train.evaluation import Evaluator
from raytrainer.train.metric_sync import IN_A_METRIC
from raytrainer.utils.seeding import preserve_rng_state

_FAILED = (
    "The validation was tried ahead of time, after the first step. If it cannot work so early, "
    "return None from valid_step while rt.context().is_trial."
)


@dataclass(kw_only=True)
class EarlyValidation:
    """Runs the validation's code on one batch of each set, and drops the results.

    Attributes:
        loaders: The validation sets that have yet to be tried.
        lockstep: The user's code runs collectives, so the ranks cannot go on after a failure.
        has_loop: A custom loop may yet prepare the validation, so a failure is only a warning.
    """

    state: TrainState
    evaluator: Evaluator
    control_sync: ControlSync
    loaders: Sequence[StepLoader]
    callbacks: Sequence[Callback]
    lockstep: bool
    has_loop: bool

    def run_once(self) -> None:
        """Try the sets unless that was done before, and raise on all ranks if one fails.

        The first call is a collective. It tries nothing if a real validation is about to run.
        """
        state, loaders, self.loaders = self.state, self.loaders, ()
        if self.has_loop and self.lockstep:
            return
        if loaders and not state.pending_actions.validation_due(state.progress):
            self.control_sync.sync_hooks_and_errors()
            for loader in loaders:
                self._try_set(loader)

    def _try_set(self, loader: StepLoader) -> None:
        """Evaluate one batch, and raise only if the set also fails as a real validation has it.

        A metric may need more samples than one batch has, and a step function may need
        `on_validation_start` or a later step's number. A faulty step fails again in the first
        batch, so confirming it costs little.
        """
        context, error_sync = self.evaluator.context, self.evaluator.error_sync
        preparing = overriding(self.callbacks, PendingAction.VALIDATION_START_HOOK)
        try:
            if not self._passes_one_batch(loader, preparing):
                with self._at_next_validation():
                    self._measure(loader, loader.max_batches, preparing)
        except AgreedFailureError as agreed:
            if self.has_loop:
                error_sync.forget_failure()
                warning = f"{loader.name} will fail, unless the loop prepares it. When tried early:"
                self.evaluator.event_buffer.note(f"{warning} {agreed.failure.summary}", "WARNING")
                return
            self.evaluator.event_buffer.note(_FAILED, "WARNING")
            agreed.failure = replace(agreed.failure, step=context.step)
            error_sync.date_failure()
            raise

    def _passes_one_batch(self, loader: StepLoader, preparing: Sequence[Callback]) -> bool:
        """Return whether a set's first batch passes, or raise if it cannot be tried again.

        In lockstep only a metric can, so the step gets its hook and its step number at once.
        """
        try:
            with self._at_next_validation() if self.lockstep else contextlib.nullcontext():
                self._measure(loader, 1, preparing if self.lockstep else ())
        except AgreedFailureError as agreed:
            if self.lockstep and agreed.failure.where != IN_A_METRIC:
                raise
            self.evaluator.error_sync.forget_failure()
            return False
        return True

    @contextlib.contextmanager
    def _at_next_validation(self) -> Iterator[None]:
        """Give the context the step and epoch of the next validation, as far as they are known."""
        context, progress, clock = self.evaluator.context, self.state.progress, self.state.clock
        every, before = self.state.pending_actions.intervals.validate, (context.epoch, context.step)
        assert every is not None
        start, length = progress.step - progress.epoch_steps, clock.epoch_steps
        steps = [
            clock.total_steps,
            every.steps and (progress.step // every.steps + 1) * every.steps,
            every.epochs and length and start + (-(progress.epoch + 1) % every.epochs + 1) * length,
        ]
        context.step = min(filter(None, steps), default=progress.step)
        context.epoch = progress.epoch + (-((start - context.step) // length) if length else 1)
        try:
            yield
        finally:
            context.epoch, context.step = before

    def _measure(
        self, real: StepLoader, batches: int | None, preparing: Sequence[Callback]
    ) -> None:
        """Evaluate a set's first `batches` batches, after the hook of the callbacks `preparing`.

        If the coordinator interrupts that, hear its decision and begin again.
        """
        while not self.control_sync.stop and not self._attempt(real, batches, preparing):
            self.control_sync.sync_decision()

    def _attempt(
        self, real: StepLoader, batches: int | None, preparing: Sequence[Callback]
    ) -> bool:
        """Do the work of `_measure` once, and return False if it was interrupted."""
        evaluator, error_sync = self.evaluator, self.evaluator.error_sync
        context, learner = evaluator.context, evaluator.learner
        roots = [valid_step_of(learner), learner.encode, context.model, context.frozen]
        optimizers = self.state.optimizers.optimizers if preparing else ()
        point = RestorePoint([*roots, evaluator.metrics, real.data, *preparing, *optimizers])
        kind = next((type(value).__name__ for value in point.irreversible), None)
        if kinds := error_sync.sync_errors(kind):
            reason = f"its code or data holds a {kinds[0]}, whose use could not be undone"
            evaluator.event_buffer.note(f"{real.name} is not tried early: {reason}", "INFO")
            return True
        size, memory = copy.copy(evaluator.microbatch_size), copy.deepcopy(self.state.metric_memory)
        trial = replace(evaluator, microbatch_size=size, announces=False)
        with self._undoing(point), contextlib.closing(self._reopen(real, batches)) as loader:
            if preparing:
                self._prepare(preparing)
            is_complete = trial.measure(loader, None, memory) is not None
        error_sync.sync_errors()
        return is_complete

    def _reopen(self, real: StepLoader, batches: int | None) -> StepLoader:
        """Return another loader over the same data, so that the real one is left unread."""
        world = self.evaluator.mesh.world
        loader = make_loader(real.name, real.data, self.state.seed, training=False)
        loader.limit(batches)
        loader.connect(world.rank, world.size, self.evaluator.error_sync.broadcast_result)
        return loader

    def _prepare(self, callbacks: Sequence[Callback]) -> None:
        """Call `on_validation_start` as part of the trial. This is a collective."""
        context, error_sync = self.evaluator.context, self.evaluator.error_sync
        context.split = "valid"
        with (
            error_sync.capturing("in on_validation_start"),
            preserving_modes(context.model),
            self.state.layout.unsharded(),
        ):
            context.model.eval()
            for callback in callbacks:
                callback.on_validation_start(context)
        error_sync.sync_errors()

    @contextlib.contextmanager
    def _undoing(self, point: RestorePoint) -> Iterator[None]:
        """Undo the block's changes to the model, the context and the user's other objects."""
        context, is_sharded = self.evaluator.context, self.state.layout.is_sharded
        split = context.split
        try:
            with (
                preserve_rng_state(context.device),
                DryRun(context, is_sharded, point.large_tensors) as dry_run,
                dry_run.tracer,
            ):
                for module in context.model.modules():
                    # With `max_norm`, a lookup rescales the rows that it reads.
                    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
                        dry_run.before_write(module.weight)
                yield
        finally:
            context.split = split
            point.restore()
