"""Validates the trainer's settings, and turns them and the user's objects into a `Job`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from raytrainer.checkpoint.config import Checkpoints, KeepBest
from raytrainer.checkpoint.store import (
    CheckpointStore,
    StoredCheckpoint,
    checkpoint_folder,
    locate_checkpoint,
    manifest_of,
    tensor_files,
)
from raytrainer.config_objects import as_container
from raytrainer.control.early_stopping import (
    MODES,
    SPLITS,
    EarlyStopping,
    Monitor,
    Row,
    choose_mode,
    unknown_metric_error,
)
from raytrainer.control.pending_actions import Every
from raytrainer.control.recovery_config import Recovery
from raytrainer.control.signals import Interrupter
from raytrainer.data.factory import check_data
from raytrainer.distributed.factory import check_strategy
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.strategy import Strategy
from raytrainer.distributed.tensor_parallel.config import TensorParallel
from raytrainer.errors import CheckpointError
from raytrainer.identity.comparison import Facts, digest
from raytrainer.identity.settings import describe_setting, setting_facts
from raytrainer.learner import Learner, frozen_of, learner_fields, phases_of
from raytrainer.lightning.ckpt import LightningCheckpoints, check_resumable, describe_ckpt
from raytrainer.lightning.support import is_module
from raytrainer.loggers.csv import CSV
from raytrainer.loggers.factory import Logger
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.wandb.config import WandB
from raytrainer.metrics.accumulator import check_metric_name, metrics_for_split
from raytrainer.metrics.torchmetrics_adapter import expand_collection, higher_is_better, is_metric
from raytrainer.model import weight_files
from raytrainer.redaction import redact_name
from raytrainer.runtime.job import NO_SOURCE, Job, ResumeInfo
from raytrainer.runtime.peer_layout import PeerLayout, as_tensor_parallel
from raytrainer.runtime.ray import resources
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.tracking.events import Listener
from raytrainer.train.context import Callback
from raytrainer.train.hook_names import check_hook_names
from raytrainer.train.loop import Training
from raytrainer.ui import factory
from raytrainer.utils import validation
from raytrainer.utils.validation import check_params_size

_DEFAULT_MONITOR = "valid/loss"
_RECORDED_SETTINGS = [
    *("epochs", "max_steps", "max_seconds", "limit_train_batches", "limit_valid_batches"),
    *("seed", "deterministic", "workers", "device", "strategy"),
    *("context_parallel", "tensor_parallel"),
    *("monitor", "mode", "validate_every", "early_stopping", "checkpoints"),
]
_FIELDS_IN_JOB_IDENTITY = ("learner.phases", "learner.frozen")


@dataclass(kw_only=True)
class TrainerConfig:
    """Holds and validates the fields of `Trainer`, whose docstring describes each one."""

    name: str | None = None
    storage_path: str | os.PathLike[str] = "runs"
    storage_filesystem: Any = None
    if_exists: str = "auto"
    epochs: int | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    limit_train_batches: int | None = None
    limit_valid_batches: int | None = None
    fast_dev_run: bool = False
    seed: int = 0
    deterministic: bool = False
    workers: Any = None
    device: str | torch.device = "auto"
    threads: int | None = None
    strategy: str | FSDP | Strategy = "ddp"
    context_parallel: int = 1
    tensor_parallel: int | TensorParallel = 1
    loop: Callable[[Training], None] | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    monitor: str = _DEFAULT_MONITOR
    mode: str | None = None
    validate_every: Every = field(default=Every(epochs=1))
    early_stopping: Callable[[Sequence[Row]], str | None] | None = None
    checkpoints: Checkpoints | None = field(default=Checkpoints())
    recovery: Recovery = field(default=Recovery())
    loggers: Sequence[Logger] = field(default_factory=lambda: [MLflow()])
    skip_steps: Collection[int] = ()
    profile: range | None = None
    log_file: bool = True
    progress: str | Listener = "auto"
    callbacks: Sequence[Callback] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    interrupter: Interrupter = field(default_factory=Interrupter)

    def __post_init__(self) -> None:
        if self.name is not None:
            layout.check_name(self.name)
        path = self.storage_path
        if (
            not isinstance(path, str | os.PathLike)
            or not os.fspath(path)
            or "\0" in os.fspath(path)
        ):
            validation.refuse("storage_path", path, "use a folder or a URI")
        if self.storage_filesystem is not None and not hasattr(self.storage_filesystem, "move"):
            validation.refuse(
                "storage_filesystem", self.storage_filesystem, "use a pyarrow or fsspec filesystem"
            )
        validation.check_choice("if_exists", self.if_exists, ("auto", "resume", "error", "restart"))
        for count in ("epochs", "max_steps", "threads"):
            validation.check_integer(count, getattr(self, count), optional=True)
        validation.check_positive("max_seconds", self.max_seconds, optional=True)
        validation.check_integer("seed", self.seed, 0)
        validation.check_choice("deterministic", self.deterministic, (False, True))
        validation.check_choice("log_file", self.log_file, (False, True))
        self._check_batch_limits()
        self._check_placement()
        check_strategy(self.strategy, self.deterministic, self.workers)
        PeerLayout.of(self).check_strategy(self.strategy, self.deterministic, self.workers)
        validation.check_callable("loop", self.loop, "training", optional=True)
        validation.check_instance("validate_every", self.validate_every, Every, "rt.Every(...)")
        if self.early_stopping is not None and not validation.is_function(self.early_stopping):
            fix = "use rt.EarlyStopping(patience=...), or a function of (history)"
            validation.refuse("early_stopping", self.early_stopping, fix)
        validation.check_callable("early_stopping", self.early_stopping, "history", optional=True)
        validation.check_instance(
            "checkpoints",
            self.checkpoints,
            (Checkpoints, type(None)),
            "rt.Checkpoints(...) or None",
        )
        validation.check_instance("recovery", self.recovery, Recovery, "rt.Recovery(...)")
        self.params = as_container(self.params)
        validation.check_instance("params", self.params, Mapping, "a dict")
        check_params_size(self.params)
        validation.check_instance("interrupter", self.interrupter, Interrupter, "an rt.Interrupter")
        self._check_steps()
        self._check_listeners()
        self._check_metrics()

    def _check_batch_limits(self) -> None:
        """Raise a `ConfigError` if a limit on batches or `fast_dev_run` is invalid."""
        for name, minimum in (("limit_train_batches", 1), ("limit_valid_batches", 0)):
            if isinstance(limit := getattr(self, name), float):
                fix = "the limits are counts of batches, not fractions. Use a whole number, or None"
                validation.refuse(name, limit, fix)
            validation.check_integer(name, limit, minimum, optional=True)
        validation.check_choice("fast_dev_run", self.fast_dev_run, (False, True))

    def _check_placement(self) -> None:
        """Raise a `ConfigError` if `workers`, `device` or the layout of peers is invalid."""
        peers = PeerLayout.of(self)
        if resources.is_scaling_config(self.workers):
            peers.check_workers(*resources.worker_bounds(self.workers))
        elif isinstance(self.workers, Mapping):
            validation.refuse("workers", self.workers, "use a number, or Ray Train's ScalingConfig")
        elif self.workers is not None:
            validation.check_integer("workers", self.workers, 0, optional=True)
            peers.check_workers(self.workers, self.workers)
        if self.device not in ("auto", "cpu", "cuda"):
            try:
                torch.device(self.device)
            except (RuntimeError, TypeError):
                validation.refuse("device", self.device, "use 'auto', 'cpu' or 'cuda'")
            if self.workers not in (0, None) and str(self.device) not in ("cpu", "cuda"):
                validation.refuse("device", self.device, "use 'cpu' or 'cuda', or workers=0")

    def _check_steps(self) -> None:
        """Raise a `ConfigError` if `skip_steps` or `profile` is invalid."""
        validation.check_instance(
            "skip_steps", self.skip_steps, Collection, "a list of step numbers"
        )
        for step in self.skip_steps:
            validation.check_integer("a step in skip_steps", step)
        steps = self.profile
        if steps is not None and not (isinstance(steps, range) and steps and steps[-1] > 0):
            validation.refuse("profile", steps, "use a range of steps, such as range(10, 15)")

    def _check_listeners(self) -> None:
        """Raise a `ConfigError` if `progress`, `loggers` or `callbacks` is invalid."""
        if isinstance(self.progress, type) or not isinstance(self.progress, Listener):
            validation.check_choice("progress", self.progress, factory.MODES)
        validation.check_instance(
            "loggers", self.loggers, (list, tuple), "a list, such as [rt.MLflow()]"
        )
        for logger in self.loggers:
            if isinstance(logger, type) or not isinstance(logger, Logger):
                validation.refuse(
                    "loggers",
                    logger,
                    "use rt.MLflow(), rt.TensorBoard(), rt.WandB(), rt.CSV() or a Listener",
                )
        for kind, copy in ((MLflow, "MLflow run"), (WandB, "W&B run"), (CSV, "metrics.csv")):
            if sum(isinstance(logger, kind) for logger in self.loggers) > 1:
                fix = f"a run has one {copy}, so list one {kind.__name__}"
                validation.refuse("loggers", self.loggers, fix)
        _check_callbacks(self.callbacks)

    def _check_metrics(self) -> None:
        """Raise a `ConfigError` if `metrics`, `monitor` or `mode` is invalid."""
        validation.check_instance("metrics", self.metrics, Mapping, "a dict from names to metrics")
        for name, value in self.metrics.items():
            check_metric_name(name)
            for _, metric in expand_collection(name, value):
                if isinstance(metric, type):
                    validation.refuse(
                        f"metrics[{name!r}]", metric, "use an instance, not the class"
                    )
                if not is_metric(metric):
                    validation.check_callable(f"metrics[{name!r}]", metric, "output")
        validation.check_instance(
            "monitor", self.monitor, str, "a metric's name, such as 'valid/loss'"
        )
        validation.check_choice("mode", self.mode, MODES)
        self.monitor = redact_name(self.monitor)  # It must match the metrics' redacted names.
        if len(set(map(redact_name, self.metrics))) < len(self.metrics):
            validation.refuse("metrics", len(self.metrics), "two names differ only in a secret")

    def _metric_directions(self) -> dict[str, bool | None]:
        """Return whether higher is better, for each metric that is known before the run."""
        directions: dict[str, bool | None] = {f"{split}/loss": False for split in SPLITS}
        for split in SPLITS:
            for name, metric in metrics_for_split(self.metrics, split).items():
                directions[f"{split}/{name}"] = higher_is_better(metric)
        return directions

    def _worker_config(self, learner: Learner, *, validates: bool = True) -> WorkerConfig:
        """Validate this trainer and `learner`, and return the settings that the workers need.

        The result has every default resolved. `validates` says whether there is validation data,
        without which a `valid/` metric cannot be monitored.
        """
        self.__post_init__()  # A field may have been set after construction.
        validation.check_instance("learner", learner, Learner, "an rt.Learner")
        learner.__post_init__()
        _check_callbacks(learner.callbacks)
        PeerLayout.of(self).check_lockstep(learner.lockstep)
        if self.deterministic and not isinstance(learner.micro_batch_size, int):
            why = "deterministic=True splits every batch by it, so give the learner a number"
            validation.refuse("micro_batch_size", learner.micro_batch_size, why)
        required_metrics = {} if self.monitor == _DEFAULT_MONITOR else {self.monitor: "monitor"}
        best_monitors = [resolve_monitor(self)]

        def with_monitor(rule: Any) -> Any:
            if not isinstance(rule, EarlyStopping | KeepBest):
                return rule
            monitor = resolve_monitor(self, rule.metric, rule.mode)
            # The default `KeepBest` does not require its metric to be logged.
            if rule.metric or isinstance(rule, EarlyStopping):
                required_metrics.setdefault(monitor.metric, type(rule).__name__)
            if isinstance(rule, KeepBest):
                best_monitors.append(monitor)
            return replace(rule, metric=monitor.metric, mode=monitor.mode)

        checkpoints = self.checkpoints and replace(
            self.checkpoints, keep=tuple(map(with_monitor, self.checkpoints.keep))
        )
        early_stopping = with_monitor(self.early_stopping)
        names = [
            name for name in self._metric_directions() if validates or name.startswith("train/")
        ]
        for metric, setting in required_metrics.items():
            if not metric.startswith(("train/", "valid/") if validates else "train/"):
                raise unknown_metric_error(setting, metric, names)
        unlimited = self.epochs is None and self.max_steps is None and self.max_seconds is None
        return WorkerConfig(
            epochs=1 if unlimited else self.epochs,
            max_steps=self.max_steps,
            limit_train_batches=self.limit_train_batches and int(self.limit_train_batches),
            limit_valid_batches=self.limit_valid_batches and int(self.limit_valid_batches),
            seed=int(self.seed),
            deterministic=self.deterministic,
            exact_streams=self.recovery.exact_streams,
            spare_every=self.recovery.spare_every,
            keeps_modes=is_module(learner.model),
            checkpoint_adapter=(adapter := LightningCheckpoints()),
            init=weight_files.resolve_init(learner.init, adapter),
            frozen_inits={
                name: weight_files.resolve_init(source.init, adapter)
                for name, source in frozen_of(learner).items()
            },
            strategy=self.strategy,
            context_parallel=int(self.context_parallel),
            tensor_parallel=as_tensor_parallel(self.tensor_parallel),
            loop=self.loop,
            metrics=dict(self.metrics),
            monitor=best_monitors[0],
            best_monitors=best_monitors,
            required_metrics=required_metrics,
            validate_every=self.validate_every,
            early_stopping=early_stopping,
            checkpoints=checkpoints,
            callbacks=(*learner.callbacks, *self.callbacks),
            skip_steps=frozenset(map(int, self.skip_steps)),
            profile=self.profile,
        )

    def _run_folder(self, unnamed: Files | None) -> Files | None:
        """Return the folder of this trainer's run, which is `storage_path/name`.

        If the trainer has no `name`, return the fallback `unnamed`, such as its last run's folder.
        """
        if self.name is None:
            return unnamed
        return Files.at(self.storage_path, self.storage_filesystem) / self.name

    def _run_checkpoints(self, unnamed: Files | None = None) -> list[StoredCheckpoint]:
        """Return the intact checkpoints of this trainer's run, one for each saved step.

        `unnamed` is the run folder to look in if the trainer has no `name`.
        """
        run = self._run_folder(unnamed)
        return [] if run is None else CheckpointStore(run).latest_per_step()


def _recorded_settings(config: TrainerConfig) -> dict[str, Any]:
    """Return the trainer's settings that a run records. `TensorParallel(2)` is recorded as 2."""
    settings = {name: getattr(config, name) for name in _RECORDED_SETTINGS}
    tensor = as_tensor_parallel(config.tensor_parallel)
    return settings | {"tensor_parallel": int(tensor.size) if tensor.plan is None else tensor}


def run_metadata(config: TrainerConfig, learner: Learner, train: Any) -> dict[str, Any]:
    """Return the description of a fit that goes into `run.json` and MLflow.

    It has the settings, the user's params, and whether higher is better for each metric.
    """
    settings = _recorded_settings(config)
    settings["batch_size"] = getattr(train, "batch_size", None)
    settings["skip_steps"] = sorted(map(int, config.skip_steps)) or None
    learner_settings = learner_fields(learner) | {
        "learner.phases": learner.phases or None,
        "learner.frozen": [*learner.frozen] or None,
    }
    settings |= {name: value for name, value in learner_settings.items() if not callable(value)}
    return {
        "settings": {name: describe_setting(v) for name, v in settings.items() if v is not None},
        "params": dict(config.params),
        "higher_is_better": config._metric_directions(),
    }


def trainer_facts(config: TrainerConfig, learner: Learner | None = None) -> Facts:
    """Return the trainer's and learner's settings and the user's `params`, by name.

    A resumed run or sweep compares the result with a stored copy, to find which settings have
    changed.
    """
    settings = _recorded_settings(config)
    settings["skip_steps"] = sorted(map(int, config.skip_steps))
    if learner is not None:
        learner_settings = {
            k: v for k, v in learner_fields(learner).items() if k not in _FIELDS_IN_JOB_IDENTITY
        }
        settings |= {name: value for name, value in learner_settings.items() if not callable(value)}
        settings.pop("learner.flops_per_token", None)  # It changes only what is reported.
        settings |= {f"{phase.name}.clip_norm": phase.clip_norm for phase in learner.phases}
        # The folder that holds the initial weights may move.
        settings["learner.init"] = os.path.basename(str(describe_setting(learner.init)).rstrip("/"))
    return setting_facts(
        {name: describe_setting(value) for name, value in settings.items()}, config.params
    )


def make_resume_info(config: TrainerConfig, learner: Learner, resume_from: Any) -> ResumeInfo:
    """Return what the workers need to decide whether this fit may resume a run of the same name.

    That includes `if_exists`, the settings, and a checksum of the `resume_from` weights.
    """
    source = None if resume_from is not None else NO_SOURCE
    run = config._run_folder(None)
    with contextlib.suppress(CheckpointError):  # The source may be gone by now.
        if LightningCheckpoints().is_file(resume_from):
            source = describe_ckpt(Files.at(resume_from))
        elif resume_from is not None:
            checkpoint = locate_checkpoint(resume_from)
            if run is None or not checkpoint_folder(checkpoint).root.startswith(f"{run.root}/"):
                weights = tensor_files(manifest := manifest_of(checkpoint), "model")
                checksum = digest([manifest["files"][name]["sha256"] for name in weights])["sha256"]
                source = f"step {checkpoint.step} with the weights {checksum[:8]}"
    return ResumeInfo(
        if_exists=config.if_exists,
        is_named=config.name is not None,
        settings=trainer_facts(config, learner),
        source=source,
    )


def resolve_monitor(
    settings: TrainerConfig, metric: str | None = None, mode: str | None = None
) -> Monitor:
    """Return a `Monitor`: the name of a metric to track, and whether its min or max is best.

    `metric` defaults to the trainer's `monitor`. `mode` defaults to the trainer's `mode` for that
    metric, and is otherwise inferred from the metric.
    """
    metric = redact_name(metric or settings.monitor)
    mode = mode or (settings.mode if metric == settings.monitor else None)
    return Monitor(metric, mode or choose_mode(metric, settings._metric_directions()))


def make_fit_job(
    settings: TrainerConfig,
    learner: Learner,
    train: Any,
    valid: Any,
    resume_from: Any,
    new_data: bool = False,
) -> Job:
    """Validate the arguments of `Trainer.fit`, and bundle them into a `Job` for the workers."""
    validation.check_choice("new_data", new_data, (False, True))
    if new_data and resume_from is None:
        validation.refuse("new_data", new_data, "it is for a branch, so give resume_from too")
    valid = None if settings.limit_valid_batches == 0 else valid
    worker_config = settings._worker_config(learner, validates=valid is not None)
    steps = [phase.step for phase in phases_of(learner)]  # Raises if the learner cannot train.
    callers = [*steps, *vars(learner).values(), settings.loop, settings.early_stopping]
    check_hook_names(worker_config.callbacks, callers)
    if learner.encode is not None and not getattr(settings.strategy, "shares_gradients", True):
        why = "encode all-reduces a batch's gradient, so use one that shares gradients"
        validation.refuse("strategy", type(settings.strategy).__name__, why)
    data = named_data(train, valid)
    # Once the run has its own checkpoint, the one it branched from may well be gone.
    branching = resume_from is not None and (
        settings.if_exists == "restart" or not settings._run_checkpoints()
    )
    start, imports = None, branching and worker_config.checkpoint_adapter.is_file(resume_from)
    if imports:
        check_resumable(start := Files.at(resume_from), learner, new_data=new_data)
    elif branching:
        start = checkpoint_folder(locate_checkpoint(resume_from))
    return Job(
        kind="fit",
        config=worker_config,
        learner=learner,
        data=data,
        start_from=start,
        imports=imports,
        new_data=new_data,
    )


def named_data(train: Any, valid: Any) -> dict[str, Any]:
    """Validate the data sets, and return them by name: `train`, `valid` or `valid/<name>`."""
    data = {"train": train}
    if isinstance(valid, Mapping):
        if not valid:
            validation.refuse("valid", valid, "name at least one set, or pass None")
        for name, loader in valid.items():
            validation.check_label("a validation set's name", name)
            if name == "train":
                fix = "a step could not tell it from training by rt.context().split"
                validation.refuse("a validation set's name", name, fix)
            data[f"valid/{name}"] = loader
    elif valid is not None:
        data["valid"] = valid
    for name, loader in data.items():
        check_data(name, loader)
    return data


def _check_callbacks(callbacks: Any) -> None:
    """Raise a `ConfigError` unless `callbacks` is a list of `Callback` instances."""
    validation.check_instance("callbacks", callbacks, (list, tuple), "a list of callbacks")
    for callback in callbacks:
        validation.check_instance("callbacks", callback, Callback, "instances of rt.Callback")
