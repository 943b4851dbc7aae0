"""Implements `Trainer.sweep` and `Trainer.as_trainable` on Ray Tune."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import pickle
import signal
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ray import tune
from ray.tune.search.sample import Domain

from raytrainer.config import TrainerConfig, resolve_monitor
from raytrainer.control.signals import SignalHandler, interrupter_scope, stop_error_of
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.loggers.factory import resolve_loggers
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.wandb.destination import WandBDestination
from raytrainer.redaction import redact_all, redact_error
from raytrainer.run import list_runs
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray import connection, resources, worker_reuse
from raytrainer.runtime.run_dir import check_durable_storage
from raytrainer.runtime.run_repair import back_up_damaged_file
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files, wrap_storage_errors
from raytrainer.storage.if_exists import apply_if_exists
from raytrainer.storage.lock import acquire_run_lock
from raytrainer.text import format_number, printable
from raytrainer.tuning.callback import (
    SweepCallback,
    SweepMonitor,
    SweepStoppedError,
    current_monitor,
    describe_config,
)
from raytrainer.tuning.crashed_trials import sync_crashed_trials
from raytrainer.tuning.migrate import register_old_names
from raytrainer.tuning.mlflow_parent import MLflowParentRun
from raytrainer.tuning.overrides import SettingsFunction
from raytrainer.tuning.resume_check import (
    check_data,
    check_sweep,
    describe_sweep,
    has_begun,
    read_sweep_file,
)
from raytrainer.tuning.secrets import Secrets
from raytrainer.tuning.trial import Build, TrialSpec, folder_name, make_trainable
from raytrainer.utils import validation
from raytrainer.utils.machine import usable_cores

# Tune stores its state this often. After a kill, trials that it has forgotten run again.
_SYNC_SECONDS = 10
# Tune's new reporter, which this variable turns off, prints a banner even with verbose=0.
_NEW_OUTPUT_VARIABLE = "RAY_AIR_NEW_OUTPUT"


def sweep(
    trainer: TrainerConfig,
    build: Build,
    space: Mapping[str, Any],
    samples: int,
    scheduler: Any,
    search: Any,
    settings_fn: SettingsFunction | None,
) -> tune.ResultGrid:
    """Run or resume a hyperparameter search on Ray Tune, and return Tune's results.

    This implements `Trainer.sweep`. `build` turns a config sampled from `space` into the arguments
    of `fit`, and `settings_fn` into overrides of the trainer's settings.
    """
    validation.check_instance(
        "space", space, Mapping, "a dict, such as {'lr': tune.loguniform(1e-4, 1e-1)}"
    )
    validation.check_integer("samples", samples)
    schedulers = (tune.schedulers.TrialScheduler, type(None))
    validation.check_instance("scheduler", scheduler, schedulers, "one from ray.tune.schedulers")
    searchers = (tune.search.Searcher, tune.search.SearchAlgorithm, type(None))
    validation.check_instance("search", search, searchers, "one from ray.tune.search")
    secrets = Secrets()
    original_space, space = space, secrets.hide(space)
    files, template = _trial_template(trainer, build, settings_fn)
    fixed = frozenset(name for name, value in space.items() if not _varies(value))
    spec = TrialSpec(template, build, settings_fn, secrets, fixed)
    spec.pack()  # Raises before anything starts if the spec cannot be pickled.
    type_names = {"scheduler": type(scheduler).__name__, "search": type(search).__name__}
    description = describe_sweep(spec, original_space, samples=samples, **type_names)
    monitor = resolve_monitor(trainer)
    config = tune.TuneConfig(
        metric=monitor.metric,
        mode=monitor.mode,
        num_samples=samples,
        scheduler=_with_own_metric(scheduler, trainer),
        search_alg=_with_own_metric(search, trainer),
        reuse_actors=True,
        trial_dirname_creator=lambda trial: folder_name(trial.trial_id),
    )
    signals = SignalHandler()
    sweep_monitor = SweepMonitor(trainer, files, signals)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals)
        metadata = stack.enter_context(_lock_sweep_folder(files, trainer.if_exists == "resume"))
        needs_check = trainer.if_exists != "resume" and "identity" in metadata and has_begun(files)
        if needs_check and check_sweep(files, metadata, description):
            template = replace(template, if_exists="resume")  # Trials accept the fixed code.
        stack.callback(signals.install)
        if worker_cache := stack.enter_context(worker_reuse.borrow_cache()):
            worker_cache.close()  # Idle cached workers hold resources that the trials need.
        cpus = resources.cpus_needed(trainer.workers or PeerLayout.of(trainer).size)
        ray_connection = stack.enter_context(connection.RayConnection(max(usable_cores(), cpus)))
        if needs_check:
            ray_connection.connect(needs_disk=not files.in_object_store)
            check_data(files, spec, ray_connection.is_private)
        if metadata | description != metadata:
            with wrap_storage_errors(files, "write to"):
                files.write_json(layout.SWEEP, metadata | description)
        status = "FAILED"
        if parent := _open_parent_run(
            template, metadata["id"], files, {"samples": samples, **space}
        ):
            stack.callback(lambda: parent.close(status, list_runs(files)))
            template = _nest_under(parent, template)
        ray_connection.connect(needs_disk=not files.in_object_store)
        signals.install()
        spec = replace(spec, template=template)
        trial = make_trainable(spec, spec.pack(), ray_connection.is_private)
        trial.default_resource_request({})  # Raises if a trial can never fit on the cluster.
        stack.enter_context(_tune_environment(sweep_monitor, trainer))
        stack.enter_context(secrets.guard_tune_files(files, config))
        tuner = _make_tuner(trial, files, dict(space), config, sweep_monitor)
        try:
            grid = tuner.fit()
        except SweepStoppedError:
            grid = _restore_tuner(trial, files, dict(space)).get_results()
        secrets.reveal_results(grid)
        sync_crashed_trials(files, template.loggers)
        if (error := stop_error_of(trainer.interrupter)) is not None:
            raise TrainingError(f"The sweep was failed with {sweep_monitor.reason}") from error
        if len(grid) and grid.num_errors == len(grid):
            redact_error(grid.errors[0])
            raise TrainingError(f"All {len(grid)} trials failed") from grid.errors[0]
        status = "KILLED" if sweep_monitor.reason else "FINISHED"
    signals.raise_deferred()
    with contextlib.suppress(RuntimeError):  # No trial has a result.
        best = grid.get_best_result()
        value = format_number((best.metrics or {}).get(monitor.metric))
        sweep_monitor.print_status(
            f"Best: {monitor.metric} {value} with {describe_config(best.config or {})}"
        )
    sweep_monitor.print_status(f"Stored in {files}")
    return grid


def trainable(
    trainer: TrainerConfig, build: Build, settings_fn: SettingsFunction | None
) -> type[tune.Trainable]:
    """Return a Tune trainable class that runs one `fit` per trial, for the user's own `Tuner`.

    This implements `Trainer.as_trainable`. `build` turns a trial's config into the arguments of
    `fit`, and `settings_fn` into overrides of the trainer's settings.
    """
    files, template = _trial_template(trainer, build, settings_fn)
    packed = TrialSpec(template, build, settings_fn).pack()
    if parent := _open_parent_run(template, str(files), files, {}):
        template = _nest_under(parent, template)
        parent.close("FINISHED")  # We cannot know when the user's own Tuner finishes.
        packed = TrialSpec(template, build, settings_fn).pack()
    return make_trainable(TrialSpec(template, build, settings_fn), packed, own_ray=False)


def _trial_template(
    trainer: TrainerConfig, build: Build, settings_fn: SettingsFunction | None
) -> tuple[Files, TrainerConfig]:
    """Validate the arguments, and return the sweep's folder and the trials' common settings.

    Paths and loggers are resolved, so that the settings mean the same in any process.
    """
    trainer.__post_init__()
    if trainer.fast_dev_run:
        validation.refuse(
            "fast_dev_run", True, "a sweep stores its trials. Try one config with fit"
        )
    validation.check_callable("build", build, "config")
    validation.check_callable("settings", settings_fn, "config", optional=True)
    storage = Files.at(trainer.storage_path, trainer.storage_filesystem)
    files = storage / (trainer.name or layout.generate_name("sweep"))
    check_durable_storage("storage_path", storage, trainer.loggers)
    loggers = [
        logger.for_trials(files.name) if isinstance(logger, WandBDestination) else logger
        for logger in resolve_loggers(trainer.loggers, storage)
    ]
    apply_if_exists(storage, files.name, trainer.if_exists)
    return files, replace(
        trainer,
        storage_path=files.uri,
        if_exists="resume" if trainer.if_exists == "resume" else "auto",
        loggers=loggers,
        progress="none" if isinstance(trainer.progress, str) else trainer.progress,
    )


def _open_parent_run(
    template: TrainerConfig, sweep_id: str, files: Files, space: dict[str, Any]
) -> MLflowParentRun | None:
    """Start to open the MLflow run under which a sweep's trials are nested, in the background.

    Returns `None` if the trainer has no MLflow logger.
    """
    destination = next(
        (entry for entry in template.loggers if isinstance(entry, MLflowDestination)), None
    )
    shown = {name: getattr(value, "domain_str", value) for name, value in space.items()}
    params = redact_all({**template.params, **shown})
    return MLflowParentRun(destination, sweep_id, files.name, params) if destination else None


def _nest_under(parent: MLflowParentRun, template: TrainerConfig) -> TrainerConfig:
    """Return the trainer's settings, changed to log each trial under the sweep's MLflow run."""
    loggers = [
        parent.trial_destination() if isinstance(entry, MLflow) else entry
        for entry in template.loggers
    ]
    return replace(template, loggers=loggers)


def _with_own_metric(algorithm: Any, trainer: TrainerConfig) -> Any:
    """Adapt a Tune scheduler or searcher so that its own metric or mode overrides the sweep's.

    Tune would otherwise raise an error because both are set. The result is a copy, or `algorithm`
    itself if it sets neither.
    """
    inner = getattr(algorithm, "searcher", algorithm)
    metric, mode = getattr(inner, "_metric", None), getattr(inner, "_mode", None)
    if not metric and not mode:
        return algorithm
    base: Any = type(algorithm)
    fallback = None if mode else resolve_monitor(trainer, metric).mode

    def set_search_properties(
        self: Any, default_metric: Any, _: Any, *rest: Any, **more: Any
    ) -> Any:
        return base.set_search_properties(
            self, None if metric else default_metric, fallback, *rest, **more
        )

    adapted = copy.copy(algorithm)
    adapted.__class__ = type(
        base.__name__, (base,), {"set_search_properties": set_search_properties}
    )
    return adapted


@contextlib.contextmanager
def _lock_sweep_folder(files: Files, accepts_changes: bool) -> Iterator[dict[str, Any]]:
    """Lock the sweep's folder for the block, and yield its `sweep.json`, created if needed.

    A damaged `sweep.json` is replaced only if the sweep has not begun, or with `accepts_changes`.
    """
    folder = files.with_short_retries()
    with contextlib.ExitStack() as stack:
        try:
            if folder.exists(layout.RUN):
                validation.refuse("name", files.name, "that is a run; give the sweep another name")
            stack.callback(acquire_run_lock(folder).release)
            try:
                metadata = read_sweep_file(folder)
            except DamagedError as error:
                _discard_sweep_file(folder, error, accepts_changes)
                metadata = {}
            folder.remove(layout.STOP)
            if not metadata:
                metadata = {"format": layout.FORMAT, "id": uuid.uuid4().hex}
                folder.write_json(layout.SWEEP, metadata)
        except OSError as error:
            raise ConfigError(f"storage_path: cannot write to {files}: {error}") from None
        yield metadata


def _discard_sweep_file(folder: Files, damage: DamagedError, accepts_changes: bool) -> None:
    """Back up a damaged `sweep.json` and warn, before a new one replaces it.

    Raises:
        ConfigError: The sweep has begun, so its trials may come from another space or other code.
            `accepts_changes`, from `if_exists="resume"`, allows the resume anyway.
    """
    if has_begun(folder) and not accepts_changes:
        raise ConfigError(
            f"{damage}. Without it, nothing shows that the sweep {folder.name!r} is this job's. If "
            'it is, pass if_exists="resume". Otherwise choose a new name, or pass '
            'if_exists="restart".'
        ) from None
    backup = [back_up_damaged_file(folder, layout.SWEEP)] if folder.exists(layout.SWEEP) else []
    text = ". ".join([str(damage), *backup, "The sweep gets a new run in MLflow."])
    logging.getLogger("raytrainer").warning(printable(text))


@contextlib.contextmanager
def _tune_environment(sweep_monitor: SweepMonitor, trainer: TrainerConfig) -> Iterator[None]:
    """Prepare this process for a sweep during the block, and restore the process afterwards.

    This silences Tune's log, and routes Tune's callbacks to `sweep_monitor`, which prints progress.
    A stop request on the trainer's `interrupter` that has already ended an earlier run is cleared.
    The working folder and the SIGUSR1 handler, which Tune changes, are restored at the end.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(current_monitor.reset, current_monitor.set(sweep_monitor))
        undo.enter_context(interrupter_scope(trainer.interrupter))
        undo.callback(os.chdir, os.getcwd())
        with contextlib.suppress(ValueError):  # Off the main thread, Tune sets no handler either.
            undo.callback(
                signal.signal,
                signal.SIGUSR1,
                signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)),
            )
        if _NEW_OUTPUT_VARIABLE not in os.environ:
            os.environ[_NEW_OUTPUT_VARIABLE] = "0"
            undo.callback(os.environ.pop, _NEW_OUTPUT_VARIABLE, None)
        tune_logger = logging.getLogger("ray.tune")
        undo.callback(tune_logger.setLevel, tune_logger.level)
        tune_logger.setLevel(logging.CRITICAL)  # We report each failure ourselves, on one line.
        yield


def _make_tuner(
    trial: Any,
    files: Files,
    space: dict[str, Any],
    config: tune.TuneConfig,
    sweep_monitor: SweepMonitor,
) -> tune.Tuner:
    """Restore the sweep's `Tuner` if the sweep has begun, and otherwise create a new one."""
    if has_begun(files):
        sweep_monitor.print_status(f"Resuming the sweep {files.name}")
        return _restore_tuner(trial, files, space)
    sweep_monitor.print_status(f"Sweep {files.name}")
    run_config = tune.RunConfig(
        name=files.name,
        storage_path=files.root.rpartition("/")[0] or "/",
        storage_filesystem=files.fs,
        verbose=0,
        callbacks=[SweepCallback()],
        sync_config=tune.SyncConfig(sync_period=_SYNC_SECONDS),
    )
    return tune.Tuner(trial, param_space=space, tune_config=config, run_config=run_config)


def _varies(value: Any) -> bool:
    """Return whether an entry of a search space is sampled or searched, rather than constant."""
    return isinstance(value, Domain) or (isinstance(value, dict) and "grid_search" in value)


def _restore_tuner(trial: Any, files: Files, space: dict[str, Any]) -> tune.Tuner:
    """Restore a stored sweep's `Tuner`, or raise `ConfigError` if its files are damaged."""
    register_old_names()
    try:
        return tune.Tuner.restore(
            files.root, trial, resume_errored=True, param_space=space, storage_filesystem=files.fs
        )
    except (ValueError, EOFError, pickle.UnpicklingError) as error:
        raise ConfigError(
            f"Cannot resume the sweep {files}: {error}. If Tune's tuner.pkl or experiment_state "
            'file is damaged, restore it, or start over with if_exists="restart".'
        ) from None
