"""Builds one worker's model, loaders and training state from a `Job`, without any collective."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.control.pending_actions import Intervals, PendingActions
from raytrainer.data.factory import build_data, make_loader
from raytrainer.data.loader import StepLoader
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.distributed.batch_norm import layers
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.factory import fsdp_of, make_strategy
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.identity.comparison import Identity, merge_identities
from raytrainer.identity.learner import frozen_identity, learner_identity, prediction_functions
from raytrainer.integrations.huggingface.checkpoint_files import ExportFiles
from raytrainer.learner import Output, frozen_of, phases_of
from raytrainer.metrics.accumulator import MetricAccumulator, metrics_for_split
from raytrainer.model.activation_checkpointing import checkpointing_activations
from raytrainer.model.build import build_model, names_in_eval_mode, set_training_mode
from raytrainer.model.frozen import adapt_frozen, build_frozen, load_frozen
from raytrainer.model.meta_init import MetaInitializer
from raytrainer.model.trainable import TrainableFlags, UnfreezeTracker
from raytrainer.model.weight_files import is_imported
from raytrainer.optim import update_guards
from raytrainer.optim.container import OptimizerContainer
from raytrainer.optim.ema import MovingAverage
from raytrainer.optim.mixed_precision import LossScaler
from raytrainer.progress import Progress
from raytrainer.runtime.job import Job
from raytrainer.runtime.layout_builder import build_layout
from raytrainer.runtime.resume_check import JobDescription
from raytrainer.serialization.nested_state import map_state_tensors
from raytrainer.state.empty_run_check import EmptyRunCheck
from raytrainer.state.history import History
from raytrainer.state.microbatch_size import MicrobatchSize
from raytrainer.state.parts import CallbackStates, ModelExtraState, ModelState, PendingGradients
from raytrainer.state.phases import PhaseStates, ScheduleClock
from raytrainer.state.train_state import TrainState
from raytrainer.state.worker_state import WorkerState
from raytrainer.storage.files import Files
from raytrainer.text import join_names
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.train.context import Context, UserRequests, use_context
from raytrainer.train.control_client import ControlClient
from raytrainer.train.error_sync import ErrorSync
from raytrainer.train.evaluation import Evaluator
from raytrainer.train.evaluation_hooks import EvaluationHooks
from raytrainer.train.forward_backward import ForwardBackward
from raytrainer.train.grad_cache import GradCache
from raytrainer.train.loss_weighting import LossWeighting
from raytrainer.train.output_gathering import OutputGathering
from raytrainer.train.user_step import UserStep
from raytrainer.utils.device import accelerator_for


class Components:
    """Builds and holds one worker's model, loaders, `Context` and, in a fit, `TrainState`.

    Closing the `undo` stack cleans up all that was built. `resolve_files` makes the driver's files
    accessible from this machine. `borrowed` means that `job` holds the user's original model and
    data, as with `workers=0`, not unpickled copies.
    """

    _worker_state_class = WorkerState

    def __init__(
        self,
        job: Job,
        device: torch.device,
        event_buffer: EventBuffer,
        timer: ActivityTimer,
        undo: contextlib.ExitStack,
        resolve_files: Callable[[Files], Files],
        borrowed: bool,
    ) -> None:
        self.job, self._event_buffer, self.borrowed = job, event_buffer, borrowed
        config, learner, fitting = job.config, job.learner, job.kind == "fit"
        self._is_recovering = False
        resume_options = ResumeOptions(
            config.exact_streams,
            event_buffer.warn,
            event_buffer.note,
            partial(timer, "loading"),
            accepts_changes=job.accepts_changes,
            is_borrowed=borrowed,
            is_recovering=lambda: self._is_recovering,
            is_identified=lambda: self.description is not None and self.description.is_identified,
        )
        self.data: dict[str, Any] = {}  # The data set of each loader, by name.
        self.loaders = {name: self.build_loader(name, resume_options) for name in job.data}
        for loader in self.loaders.values():
            undo.callback(loader.close)
            loader.max_steps = job.step_limits.get(loader.name)
        sources = frozen_of(learner)
        outside_parameters = (
            _outside_parameters([learner.model, *(s.model for s in sources.values())], borrowed)
            if fsdp_of(config.strategy) or config.tensor_parallel.size > 1
            else []
        )
        self.model = build_model(learner, config.seed, with_weights=is_imported(config.init))
        frozen = build_frozen(sources, config.frozen_inits, self.model, undo)
        self._record_identity(frozen, undo)
        self.initializer = MetaInitializer(
            config.init, config.seed, config.checkpoint_adapter, resolve_files, event_buffer.note
        )
        self.initializer.adapt(self.model, job.start_from or job.files)
        for name, init in config.frozen_inits.items():
            adapt_frozen(name, frozen[name], replace(self.initializer, source=init))
        outside_ids = set(map(id, outside_parameters))
        self.layout = build_layout(job, self.model, frozen, device, outside_ids, event_buffer.note)
        self._unplaced_frozen = dict(frozen)
        self.frozen_from_files: Identity = {}  # The fingerprints of what `Frozen` has read.
        undo.callback(self.layout.close)
        self.is_placed = False
        if not self.layout.needs_group:
            self.place_model(Mesh())
        self.user_requests, accelerator = UserRequests(), accelerator_for(device)
        self.context = Context(self.model, device, self.user_requests, event_buffer, self._averaged)
        self.context.frozen = frozen
        self.worker_state = self._worker_state_class(self.context, event_buffer.warn)
        self.user_step = UserStep(learner, self.layout, self.context, self.user_requests)
        undo.callback(self.user_step.generators.restore)
        self.evaluation_hooks = EvaluationHooks(learner.callbacks, config.seed, self.user_requests)
        self.microbatch_size = MicrobatchSize(
            learner.micro_batch_size, config.deterministic, accelerator, event_buffer
        )
        has_sync_batch_norm = any(
            isinstance(module, nn.SyncBatchNorm) for module in self.model.modules()
        )
        pools_statistics = (
            learner.batch_scope == "global" and make_strategy(config.strategy).shares_gradients
        )
        self._pooled_layers = (
            layers.batch_norm_layers(self.model, frozen) if pools_statistics else {}
        )
        # The worker enters this context around the user's code.
        self.sync_batch_norm = (
            layers.plain_sync_batch_norm
            if has_sync_batch_norm and pools_statistics
            else contextlib.nullcontext
        )
        self.lockstep = self.layout.lockstep = learner.lockstep or (
            has_sync_batch_norm and fitting and not pools_statistics
        )
        self.state: TrainState | None = None
        self.is_as_built = True  # Nothing has been loaded into the state yet.
        self.fits_strategy = True  # Sharding the optimizers by parameter cannot change an update.
        if fitting:
            undo.enter_context(
                checkpointing_activations(
                    self.model, learner.grad_checkpointing, device, self.user_step.generators
                )
            )
            with use_context(self.context):  # An optimizer's trial step may ask for the context.
                self.state = self._build_state()

    def _build_state(self) -> TrainState:
        """Build the `TrainState` (optimizers, EMA, progress, history) as before the first step."""
        config, learner, event_buffer = self.job.config, self.job.learner, self._event_buffer
        model, layout = self.model, self.layout
        loader, phases = self.loaders["train"], phases_of(learner)
        intervals = Intervals(
            epochs=config.epochs,
            max_steps=config.max_steps,
            ends_after_epoch=1 if config.fast_dev_run else None,
            validate=config.validate_every if len(self.loaders) > 1 else None,
            save=config.checkpoints.every if config.checkpoints else None,
            schedule=learner.schedule_every if any(phase.scheduler for phase in phases) else None,
        )
        progress, history = Progress(), History(config.best_monitors, event_buffer)
        clock = ScheduleClock(
            progress=progress,
            pending_actions=PendingActions(intervals),
            phases=PhaseStates(phases, progress, self._build_guards),
            history=history.rows,
            context=self.context,
            by_epoch=learner.schedule_every == "epoch",
            epoch_steps=loader.batches_per_epoch
            and -(-loader.batches_per_epoch // learner.grad_accumulation),
        )
        accumulator = MetricAccumulator(
            metrics_for_split(config.metrics, "train"),
            layout.device,
            Output,
            replicated=True,
            plain_means=learner.batch_scope == "local",
        )
        ema = layout.averages = MovingAverage(model, learner.ema, event_buffer.note)
        optimizers = self._build_optimizers(clock)
        return TrainState(
            weights=ModelState(layout, optimizers, ema),
            extra_state=ModelExtraState(config.checkpoint_adapter, layout, progress),
            callbacks=CallbackStates(config.callbacks),
            trainable_flags=TrainableFlags(model),
            ema=ema,
            optimizers=optimizers,
            gradients=PendingGradients(model),
            strategy=make_strategy(config.strategy),
            loader=loader,
            microbatch_size=self.microbatch_size,
            progress=progress,
            pending_actions=clock.pending_actions,
            phases=clock.phases,
            history=history,
            accumulator=accumulator,
            empty_run_check=EmptyRunCheck(learner, layout, optimizers.by_phase, event_buffer.warn),
            worker_state=self.worker_state,
            seed=config.seed,
            model=model,
            layout=layout,
            clock=clock,
            exports=ExportFiles(
                model, self.job.processor_files, self.job.auto_classes, event_buffer.note
            ),
            unfreeze_tracker=UnfreezeTracker(
                model, optimizers.optimizers, enabled=not config.keeps_modes
            ),
        )

    def _build_optimizers(self, clock: ScheduleClock) -> OptimizerContainer:
        """Build the optimizers, check that they can be sharded, and put the model in train mode."""
        config = self.job.config
        container = OptimizerContainer(
            clock.phases.definitions,
            self.layout,
            config.monitor.mode,
            clock.scheduler_progress,
            self._event_buffer,
            by_epoch=clock.by_epoch,
            rewound=clock.rewind_context,
        )
        trainable_ids = {
            id(p) for p in optimized_parameters(container.optimizers) if p.requires_grad
        }
        if config.keeps_modes:
            in_eval_mode = names_in_eval_mode(self.model)
        else:
            in_eval_mode = set_training_mode(self.model, trainable_ids)
        if in_eval_mode:
            self._event_buffer.note(
                f"In eval mode, as the model was built: {join_names(in_eval_mode)}"
            )
        self.fits_strategy = config.strategy not in ("zero1", "main") or container.is_separable()
        if self.layout.needs_group:
            dims = (0, 1) if config.tensor_parallel.size > 1 else (0,)
            self.layout.whole_tensor_optimizers = container.find_whole_tensor_optimizers(dims)
        return container

    def _build_guards(self, phase: str) -> update_guards.GuardChain:
        """Build the checks that may skip or redo an optimizer update, such as for a NaN loss.

        `phase` names the update, since one training step may make several, as in a GAN.
        """
        config, learner = self.job.config, self.job.learner
        chain: list[update_guards.Guard] = [
            update_guards.SkipListGuard(config.skip_steps),
            update_guards.EmptyStepGuard(),
            update_guards.LossNormalizer(
                (self.loaders["train"].batch_size or 1) * learner.grad_accumulation
            ),
            LossScaler(learner.precision == "fp16"),
            update_guards.NonFiniteGuard(learner.on_nonfinite == "skip", phase),
        ]
        if learner.on_spike is not None:
            shared_norm = make_strategy(config.strategy).shares_gradients
            chain.append(update_guards.SpikeGuard(learner.on_spike, phase, shared_norm=shared_norm))
        return update_guards.GuardChain(*chain)

    def free_memory(self) -> None:
        """Free the optimizer state, gradients and EMA weights before the model is rebuilt.

        Dropping this object is not enough, since reference cycles may keep those tensors alive.
        """
        if (state := self.state) is not None:
            for optimizer in state.optimizers.optimizers:
                getattr(optimizer, "state", {}).clear()
            self.model.zero_grad()
            state.ema.averages.clear()

    def _record_identity(self, frozen: dict[str, nn.Module], undo: contextlib.ExitStack) -> None:
        """Fingerprint the learner's code and model, for comparison with a stored run on resume.

        This must happen before sharding and restoring change the model.
        """
        job = self.job
        self.initial_identity: Identity = {}
        self.description: JobDescription | None = None
        if job.resume_info is None:
            return
        if job.kind != "fit":
            steps = prediction_functions(job.learner)
            self.initial_identity = learner_identity(job.learner, steps, self.model, frozen)
            return
        self.description = JobDescription(job, self.model, frozen, self.loaders, self.data)
        if self.borrowed:
            undo.callback(self.description.remember_final_identity)

    def build_loader(self, name: str, resume_options: ResumeOptions) -> StepLoader:
        """Build the named data set, and return a loader for it."""
        job = self.job
        training = job.kind == "fit" and name == "train"
        self.data[name] = build_data(name, job.data[name], job.config.seed)
        loader = make_loader(name, self.data[name], job.config.seed, training, resume_options)
        if job.kind == "fit":
            config = job.config
            loader.limit(config.limit_train_batches if training else config.limit_valid_batches)
        return loader

    def place_model(self, mesh: Mesh) -> None:
        """Move the model to its device, sharding it if needed, before its weights are loaded.

        Every rank must call this. A second call does nothing.
        """
        if not self.is_placed:
            self.is_placed = True
            self.place_frozen(mesh)
            self.initializer.place(self.layout, mesh)

    def place_frozen(self, mesh: Mesh) -> None:
        """Move or shard the frozen modules, load their `init` weights and fingerprint those.

        Every rank must call this. A second call does nothing.
        """
        unplaced, self._unplaced_frozen = self._unplaced_frozen, {}
        for name, module in unplaced.items():
            self.is_as_built = False
            init = self.job.config.frozen_inits.get(name)
            layout = self.layout.for_frozen(module, f"frozen[{name!r}]")
            load_frozen(name, layout, replace(self.initializer, source=init), mesh)
            if init is not None and self.job.resume_info is not None:
                identity = frozen_identity(name, layout)
                self.initial_identity = merge_identities(self.initial_identity, identity)
                if not callable(init):
                    self.frozen_from_files |= identity
                if self.description is not None:
                    self.description.add(identity)

    def assign_rank(self, mesh: Mesh) -> ErrorSync:
        """Set the rank and world size in the `Context` that the user's code sees, from `mesh`.

        Returns a new `ErrorSync`, through which the ranks of `mesh` learn of each other's errors.
        """
        self.context.rank, self.context.world_size = mesh.world.rank, mesh.world.size
        self.user_step.data_size, self.user_step.peer_sync = mesh.data.size, mesh.peer_sync
        if mesh.peers.size > 1:  # A test calls the model, which old and new peers must do together.
            self.user_step.packing.forget_tests()
        return ErrorSync(mesh, self.layout, self.context, self.user_requests, self.lockstep)

    def connect_loaders(
        self, mesh: Mesh, error_sync: ErrorSync, is_recovering: bool = False
    ) -> None:
        """Tell each loader its rank and the world size, and how to broadcast from rank 0.

        `is_recovering` says that workers have joined or left since this job began.
        """
        self._is_recovering = is_recovering
        for loader in self.loaders.values():
            loader.connect(mesh.world.rank, mesh.world.size, error_sync.broadcast_result)

    def build_batch_norm(self, parallel: DataParallel) -> layers.LocalBatchNorm:
        """Return the object that decides which statistics BatchNorm layers use in training.

        `GlobalBatchNorm` pools them over all microbatches and ranks. It is used if the model has
        BatchNorm layers, `batch_scope` is `"global"` and the ranks share gradients. Otherwise
        `LocalBatchNorm` leaves each microbatch its own statistics.
        """
        if not self._pooled_layers:
            return layers.LocalBatchNorm()
        return self.build_global_batch_norm(
            layers=self._pooled_layers,
            parallel=parallel,
            loader=self.loaders["train"],
            batches=self.job.learner.grad_accumulation,
            deterministic=self.job.config.deterministic,
            may_split=lambda: self.microbatch_size.max_samples is not None,
            event_buffer=self._event_buffer,
        )

    def build_global_batch_norm(self, **parts: Any) -> layers.GlobalBatchNorm:
        """Build the handler that pools BatchNorm statistics over all microbatches and ranks.

        Subclasses may substitute their own handler.
        """
        return layers.GlobalBatchNorm(**parts)

    @property
    def probes_loss(self) -> bool:
        """Whether training runs an experiment to learn if the loss is a mean, a sum or neither.

        The aim is to get the same loss as on the whole global batch. The experiment runs if
        `batch_scope` is `"global"` and the ranks share gradients, unless the step function runs
        collectives of its own.
        """
        shares = self.state is not None and self.state.strategy.shares_gradients
        return shares and self.job.learner.batch_scope == "global" and not self.lockstep

    def build_forward_backward(self, **parts: Any) -> ForwardBackward:
        """Build the object that runs the forward and backward passes over the microbatches."""
        pass_class = self.forward_backward_class()
        options: dict[str, Any] = (
            {"deterministic": self.job.config.deterministic}
            if issubclass(pass_class, GradCache)
            else {}
        )
        return pass_class(**parts, **options)

    def forward_backward_class(self) -> type[ForwardBackward]:
        """Return the class that runs the forward and backward passes over the microbatches.

        This is `GradCache` for a learner with `encode`. Otherwise it depends on how the microbatch
        losses are to be combined into the global batch's loss.
        """
        if self.job.learner.encode is not None:
            return GradCache
        if self.state is None or not self.probes_loss:
            return ForwardBackward
        return OutputGathering if self.state.loss_plans.needs_whole_batch else LossWeighting

    def build_evaluator(
        self, mesh: Mesh, error_sync: ErrorSync, client: ControlClient, timer: ActivityTimer
    ) -> Evaluator:
        """Build the `Evaluator` that validates, evaluates or predicts on the ranks of `mesh`."""
        return Evaluator(
            mesh=mesh,
            layout=self.layout,
            error_sync=error_sync,
            user_step=self.user_step,
            learner=self.job.learner,
            metrics=self.job.config.metrics,
            sets=list(self.job.data),
            microbatch_size=self.microbatch_size,
            context=self.context,
            worker_state=self.worker_state,
            control_client=client,
            event_buffer=self._event_buffer,
            timer=timer,
            where="in validation" if self.job.kind == "fit" else f"in {self.job.kind}",
            in_fit=self.job.kind == "fit",
        )

    def callback_states(self) -> list[Any]:
        """Return the states of the learner's callbacks, if this rank sends them to the caller."""
        if self.borrowed or self.context.rank:
            return []
        states = [callback.state_dict() for callback in self.job.learner.callbacks]
        return list(map_state_tensors(states, lambda tensor: tensor.cpu()))

    def _averaged(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that swaps the EMA weights into the model for its block.

        In `evaluate` and `predict` nothing is swapped, since the weights that they load from a
        checkpoint are the EMA weights already.
        """
        return contextlib.nullcontext() if self.state is None else self.state.weights.averaged()


def _outside_parameters(sources: list[Any], borrowed: bool) -> list[nn.Parameter]:
    """Return the parameters that may outlive the modules that are built from `sources`.

    A source that is a module is this worker's own copy, unless it is `borrowed` from the user.
    """
    copies = [] if borrowed else [source for source in sources if isinstance(source, nn.Module)]
    if len(copies) == len(sources):
        return []
    copied_ids = {id(parameter) for module in copies for parameter in module.parameters()}
    return [parameter for parameter in existing_parameters() if id(parameter) not in copied_ids]


def existing_parameters() -> list[nn.Parameter]:
    """Return every `nn.Parameter` in this process, by scanning the garbage collector's objects.

    A model factory may reuse such a parameter, as with a backbone in a global variable. FSDP needs
    to know these parameters, since they belong to the user and outlive the model.
    """
    frozen_count = gc.get_freeze_count()
    gc.unfreeze()
    parameters = [value for value in gc.get_objects() if type(value) is nn.Parameter]
    if frozen_count:
        gc.freeze()
    return parameters
