"""Defines `Trainer`, the entry point for training, evaluation, prediction and sweeps."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import torch

from raytrainer.checkpoint.store import checkpoint_folder
from raytrainer.config import TrainerConfig, make_fit_job, make_resume_info
from raytrainer.data.factory import check_data
from raytrainer.debug.check.report import Report
from raytrainer.errors import TrainingError
from raytrainer.launch import Launch
from raytrainer.learner import Learner, valid_step_of
from raytrainer.lightning.arguments import fit_arguments, inference_arguments
from raytrainer.redaction import redact
from raytrainer.result import Result
from raytrainer.run import Run, folder_of
from raytrainer.runtime.checkpoint_selection import choose_checkpoint
from raytrainer.runtime.job import Job, JobFinished, ResumeInfo
from raytrainer.settings.layers import add_layer
from raytrainer.settings.options import Draft, build_settings
from raytrainer.storage.files import Files
from raytrainer.train.predictions import concatenate
from raytrainer.ui.display import print_line
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

if TYPE_CHECKING:
    from ray.tune import ResultGrid, Trainable

    from raytrainer.debug.lr_finder import LRFinderResult
    from raytrainer.debug.replay.runner import Replay


@check_argument_names
@dataclass(kw_only=True, repr=False)
class Trainer(TrainerConfig):
    """Trains a `Learner` on any number of workers, and stores the run so that it can resume.

    The trainer says how long to train, where, and what is recorded. The learner says what a step
    computes. All arguments are keyword-only and are validated at construction.

    Args:
        name: The run's name, which is also its folder's. Fitting again under the same name resumes
            the run. By default each `fit` gets a new name.
        storage_path: The folder or URI that holds the runs, such as `s3://bucket/runs`.
        storage_filesystem: A `pyarrow.fs` or fsspec filesystem. By default it is inferred from
            `storage_path`.
        if_exists: What to do when a run of this name exists. `"auto"` resumes it if the model,
            code, data, seed and batch size are the same, and raises otherwise; `"resume"` resumes
            it even if they have changed; `"error"` always raises; `"restart"` moves the old run to
            `name.<time>` and deletes nothing.
        epochs: The number of epochs after which the run is complete. With no limit of any kind, the
            run trains for one epoch.
        max_steps: The number of steps after which the run is complete. The first limit reached
            applies.
        max_seconds: A time limit for each `fit`, counted from the start of training. Reaching it
            ends the run as `"interrupted"`.
        limit_train_batches: The most global batches in an epoch, as a count.
        limit_valid_batches: The most global batches that a validation reads from each set, as a
            count. 0 turns validation off.
        fast_dev_run: Whether `fit` only tries one step and one batch of each validation set. It
            then stores nothing, and leaves the model, the data and the callbacks unchanged.
        seed: The seed from which the run's random numbers are derived.
        deterministic: Whether results must be bitwise equal for any number of workers. It requires
            an integer `micro_batch_size` on the learner.
        workers: The number of Ray workers, or a Ray Train `ScalingConfig`. 0 trains in this
            process, without Ray. The default is one for each GPU, or else one for each node of a
            cluster. A single machine with at most one GPU trains in this process by default.
        device: `"auto"`, `"cpu"` or `"cuda"`. With `workers=0`, any torch device.
        threads: The number of torch threads in each worker. By default, an even share of the
            machine's cores.
        strategy: How training is distributed: `"ddp"`, `"zero1"`, `"main"`, `"fsdp"`, an `FSDP` or
            a custom `Strategy`.
        context_parallel: The number of workers that share each sequence.
        tensor_parallel: The number of workers that share each layer, or a `TensorParallel` with a
            plan. They are placed on one machine. `workers` stays the total, and must be a multiple
            of `context_parallel` times this number. Both need the strategy `"ddp"` or FSDP.
        loop: A custom training loop, which is called with a `Training` on each worker.
        metrics: Metric objects or metric functions, by name.
        monitor: The metric that decides the best checkpoint, and that early stopping and plateau
            schedulers follow.
        mode: `"min"` or `"max"`, whichever is better for `monitor`. It is inferred for a loss and
            for a metric with `higher_is_better`, and is required otherwise.
        validate_every: How often to validate. A run also validates when it completes.
        early_stopping: An `EarlyStopping`, or a function that takes the history and returns a
            reason to stop or `None`.
        checkpoints: When to save checkpoints and which to keep. `None` turns saving off.
        recovery: The timeouts and limits of fault tolerance.
        loggers: Where metrics are sent: `MLflow`, `TensorBoard`, `WandB`, `CSV` or any `Listener`.
            The default is `[MLflow()]`.
        skip_steps: The numbers of the steps whose data is skipped, for example to avoid a loss
            spike.
        profile: A `range` of steps to trace with the profiler.
        log_file: Whether to write `experiment.log` in the run's folder.
        progress: The progress display: `"auto"`, `"dashboard"`, `"plain"`, `"none"` or a
            `Listener`.
        callbacks: `Callback` instances, whose hooks run on the workers.
        params: Your own settings, which are recorded with the run.
        interrupter: An `Interrupter` with which any thread can stop the run.

    Raises:
        ConfigError: If an argument is invalid.
    """

    _last_run: Files | None = field(default=None, init=False, repr=False, compare=False)

    def __repr__(self) -> str:
        return redact(super().__repr__())

    @classmethod
    def from_config(
        cls, source: Mapping[str, Any] | str | os.PathLike[str], **defaults: Any
    ) -> Self:
        """Build a trainer from a mapping or a YAML file, in which nested settings are mappings.

        Nothing that the settings name is imported or run.

        Args:
            source: A mapping, which may be OmegaConf's, or the path or URI of a YAML file. A run's
                folder stands for the settings that the run has stored.
            **defaults: Arguments of `Trainer`, which `source` overrides key by key. Python objects,
                such as callbacks, are given here.

        Raises:
            ConfigError: If the file cannot be read, or a setting is unknown or invalid.
        """
        trainer: Self = build_settings(add_layer(add_layer(Draft(cls), defaults), source))
        return trainer

    @classmethod
    def from_cli(cls, argv: Sequence[str] | None = None, **defaults: Any) -> Self:
        """Build a trainer from command-line flags, such as `--early_stopping.patience 3`.

        Flags override the file given as `--config`, which overrides `defaults`. `--help` and
        `--print_config` print and exit.

        Args:
            argv: The command line without the program's name. The default is the script's own.
            **defaults: Arguments of `Trainer`. Each key of `params` gets a flag too.

        Raises:
            ConfigError: If a flag or a setting is unknown or invalid.
        """
        from raytrainer.settings.flags import trainer_from_flags

        trainer: Self = trainer_from_flags(cls, argv, defaults)
        return trainer

    def fit(
        self,
        learner: Learner | torch.nn.Module,
        train: Any = None,
        valid: Any = None,
        *,
        resume_from: Any = None,
        new_data: bool = False,
    ) -> Result:
        """Train the learner, resuming the stored run of this trainer's name if there is one.

        By default, a resume requires the same model, code, data, seed and batch size.

        Args:
            learner: The model, step function and optimizer to train, or a `LightningModule`.
            train: The training data, such as a `DataLoader`. Its batch size is the global one: each
                batch is split among the workers. It may be a `LightningDataModule`, and defaults
                to a `LightningModule`'s own loaders.
            valid: The validation data, or a dict of named validation sets.
            resume_from: Another run's checkpoint, or the path of a checkpoint, a run or a `.ckpt`
                file, from which this run starts. It is ignored once this run has a checkpoint.
            new_data: Whether to start a new epoch instead of continuing at the data position in
                `resume_from`, which allows different data. It requires `resume_from`.

        Returns:
            The run's status, history, trained model and checkpoints.

        Raises:
            ConfigError: If a setting or an input is invalid, or the run of this name was trained
                with another model, code, data, seed or batch size.
            TrainingError: If a worker fails and the run cannot recover.
            CheckpointError: If the storage cannot be read or written.
        """
        arguments = fit_arguments(self, learner, train, valid, resume_from)
        with arguments as (settings, learner, train, valid):
            if settings.fast_dev_run:
                from raytrainer.debug.dev_run import dev_run

                return dev_run(settings, learner, train, valid)
            job = make_fit_job(settings, learner, train, valid, resume_from, new_data)
            job = replace(job, resume_info=make_resume_info(settings, learner, resume_from))
            with Launch(settings) as launch:
                result = launch.fit(job)
        self._last_run = folder_of(result._run)
        return result

    def check(
        self,
        learner: Learner | torch.nn.Module,
        train: Any = None,
        valid: Any = None,
        *,
        steps: int = 4,
    ) -> Report:
        """Test that microbatching, more workers and a resume do not change the training results.

        The check trains copies of the learner for a few steps, stores nothing, and prints its
        report.

        Args:
            learner: The learner to test.
            train: The training data, as for `fit`.
            valid: The validation data, as for `fit`.
            steps: The number of steps to train in each comparison.

        Returns:
            A report with a finding for each problem.
        """
        from raytrainer.debug.check.checks import check

        with fit_arguments(self, learner, train, valid) as arguments:
            report = check(*arguments, steps)
        print_line(str(report), sys.stdout)
        return report

    def evaluate(
        self, learner: Learner | torch.nn.Module, data: Any = None, *, checkpoint: Any = None
    ) -> dict[str, float]:
        """Compute the loss and the validation metrics on each named data set.

        Args:
            learner: The model and its `valid_step` or `step`.
            data: The data sets by name, such as `{"test": loader}`, or a `LightningDataModule`.
            checkpoint: The weights to use: a checkpoint, the path of a checkpoint, a run or a
                `.ckpt` file, or `"best"` or `"last"` of this trainer's run. The default is that
                run's last checkpoint, or the model as given if there is none.

        Returns:
            The values by `"<data set>/<metric>"`, such as `"test/loss"`.

        Raises:
            TrainingError: If a worker fails, or the evaluation is stopped before its end.
        """
        with inference_arguments(self, "evaluate", learner, data) as (settings, learner, data):
            is_named = isinstance(data, Mapping) and all(
                isinstance(name, str) and name for name in data
            )
            if not is_named or not data:
                fix = "name each data set: {'test': loader}"
                validation.refuse("data", type(data).__name__, fix)
            return settings._infer("evaluate", learner, data, checkpoint).values

    def predict(
        self,
        learner: Learner | torch.nn.Module,
        data: Any = None,
        *,
        checkpoint: Any = None,
        output: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Compute the prediction for every sample, in the order of the data.

        Args:
            learner: The model and its `predict_step`, `valid_step` or `step`.
            data: The data to predict on. `Shards` are returned worker by worker.
            checkpoint: The weights to use, as for `evaluate`.
            output: A folder or URI to which the workers write the predictions as Parquet.

        Returns:
            The concatenated `preds` of all samples or, with `output`, the folder's path.

        Raises:
            TrainingError: If a worker fails, or the prediction is stopped before its end.
        """
        if output is not None and not (isinstance(output, str | os.PathLike) and os.fspath(output)):
            validation.refuse("output", output, "use a folder or a URI")
        folder = None if output is None else Files.at(output)
        with inference_arguments(self, "predict", learner, data) as (settings, learner, data):
            finished = settings._infer("predict", learner, {"data": data}, checkpoint, folder)
        if folder is not None:
            return folder.uri
        parts = sorted(finished.predictions, key=lambda part: part[0])
        return concatenate([preds for _, preds in parts])

    def replay(
        self, learner: Learner | torch.nn.Module, train: Any, step: int, *, phase: str | None = None
    ) -> Replay:
        """Rebuild one optimizer step of this trainer's run in this process, for debugging.

        The stored run is not changed.

        Args:
            learner: The learner that the run trained.
            train: The data that the run trained on.
            step: The number of the step, counted from 1.
            phase: The name of the `Phase` to rebuild, if a step has several optimizer updates, as
                in a GAN. The default is the first.

        Returns:
            The step's model and microbatches, with a `run()` method that runs the step again.

        Raises:
            ConfigError: If the trainer has no name and has not fitted a run.
        """
        from raytrainer.debug.replay.runner import replay

        if (run := self._run_folder(self._last_run)) is None:
            validation.refuse(
                "name", None, "replay needs the name of a run, or a fit by this trainer"
            )
        with fit_arguments(self, learner, train, None) as (settings, learner, train, _):
            return replay(settings, Run(run), learner, train, step, phase)

    def find_lr(
        self,
        learner: Learner | torch.nn.Module,
        train: Any = None,
        *,
        low: float = 1e-7,
        high: float = 10,
        steps: int = 100,
    ) -> LRFinderResult:
        """Run a learning rate range test, print the loss curve, and suggest a rate.

        The test stores no run and leaves the model unchanged.

        Args:
            learner: The learner whose optimizer is tested.
            train: The training data, as for `fit`.
            low: The learning rate of the first step.
            high: The learning rate of the last step.
            steps: The number of steps over which the rate rises.

        Returns:
            An object with the `rates`, their `losses` and a `suggestion`.
        """
        from raytrainer.debug.lr_finder import find_lr

        with fit_arguments(self, learner, train, None) as (settings, learner, train, _):
            return find_lr(settings, learner, train, low, high, steps)

    def sweep(
        self,
        build: Callable[[dict[str, Any]], tuple[Any, ...]],
        space: Mapping[str, Any],
        *,
        samples: int = 1,
        scheduler: Any = None,
        search: Any = None,
        settings: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> ResultGrid:
        """Search hyperparameters with Ray Tune, training one trial for each sampled config.

        Args:
            build: A function that takes a config and returns the arguments of `fit`: `(learner,
                train)` or `(learner, train, valid)`.
            space: The Tune search space.
            samples: The number of times to sample the space.
            scheduler: A Tune trial scheduler, such as `ASHAScheduler`.
            search: A Tune search algorithm.
            settings: A function that takes a config and returns the trainer fields to override in
                that trial.

        Returns:
            Tune's `ResultGrid`.
        """
        from raytrainer.tuning.sweep import sweep

        return sweep(self, build, space, samples, scheduler, search, settings)

    def as_trainable(
        self,
        build: Callable[[dict[str, Any]], tuple[Any, ...]],
        settings: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    ) -> type[Trainable]:
        """Wrap this trainer as a Tune trainable, for use with your own `Tuner`.

        Args:
            build: A function that takes a config and returns the arguments of `fit`, as for
                `sweep`.
            settings: A function that takes a config and returns the trainer fields to override in
                that trial.

        Returns:
            A `tune.Trainable` class whose resources are declared.
        """
        from raytrainer.tuning.sweep import trainable

        return trainable(self, build, settings)

    def _infer(
        self,
        kind: str,
        learner: Learner,
        data: Mapping[str, Any],
        checkpoint: Any,
        output: Files | None = None,
    ) -> JobFinished:
        """Run evaluation or prediction on `data`, as `kind` says, and return the outcome.

        `checkpoint` selects the weights, and `output` is a folder to write predictions to. Raises
        `TrainingError` if the work is stopped before its end.
        """
        worker_config = self._worker_config(learner)
        if kind == "evaluate":
            valid_step_of(learner)  # This raises if the learner has no step to evaluate with.
        for name, dataset in data.items():
            check_data(name, dataset)
        is_default = self.monitor == TrainerConfig.monitor and self.mode is None
        if imports := worker_config.checkpoint_adapter.is_file(checkpoint):
            start_from: Files | None = Files.at(checkpoint)
        else:
            weights = choose_checkpoint(
                checkpoint,
                self._run_folder(self._last_run),
                None if is_default else worker_config.monitor,
                is_module=isinstance(learner.model, torch.nn.Module),
                has_init=worker_config.init is not None,
            )
            start_from = None if weights is None else checkpoint_folder(weights)
        with Launch(self) as launch:
            finished = launch.run_job(
                Job(
                    kind=kind,
                    config=worker_config,
                    learner=learner,
                    data=dict(data),
                    start_from=start_from,
                    imports=imports,
                    output=output,
                    resume_info=None if output is None else ResumeInfo(if_exists=self.if_exists),
                )
            )
        if finished.stop.status != "completed":
            raise TrainingError(f"{kind} was stopped before its end: {finished.stop.reason}")
        return finished
