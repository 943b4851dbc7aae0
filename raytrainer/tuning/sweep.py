"""`Trainer.sweep` and `Trainer.as_trainable`."""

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

from raytrainer.config import TrainerConfig, monitor_of
from raytrainer.control.signals import SignalHandler, error_of, heeding
from raytrainer.errors import ConfigError, TrainingError
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination, resolved
from raytrainer.redaction import redact_all, redact_error
from raytrainer.run import runs_in
from raytrainer.runtime.ray import connection, resources, worker_reuse
from raytrainer.runtime.run_dir import check_lasting
from raytrainer.runtime.run_repair import set_aside
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files, naming
from raytrainer.storage.if_exists import make_way
from raytrainer.storage.lock import claim
from raytrainer.text import number, printable
from raytrainer.tuning.callback import (
    SweepCallback,
    SweepMonitor,
    SweepStoppedError,
    current_monitor,
    describe_config,
)
from raytrainer.tuning.migrate import register_old_names
from raytrainer.tuning.mlflow_parent import MLflowParentRun
from raytrainer.tuning.overrides import Vary
from raytrainer.tuning.resume_check import check_data, check_sweep, describe_sweep
from raytrainer.tuning.secrets import Secrets
from raytrainer.tuning.trial import Build, TrialSpec, folder_name, make_trainable
from raytrainer.utils import validation
from raytrainer.utils.machine import usable_cores

# Tune stores its state this often. After a kill, trials that it has forgotten run again.
_SYNC_SECONDS = 10
_NEW_OUTPUT = "RAY_AIR_NEW_OUTPUT"  # Tune's new reporter prints a banner even with verbose=0.


def trainable(trainer: TrainerConfig, build: Build, vary: Vary | None) -> type[tune.Trainable]:
    files, template = _template(trainer, build, vary)
    packed = TrialSpec(template, build, vary).packed()
    if parent := _parent(template, str(files), files, {}):
        template = _under(parent, template)
        parent.close("FINISHED")  # Nobody tells us when the user's own tuner is done.
        packed = TrialSpec(template, build, vary).packed()
    return make_trainable(TrialSpec(template, build, vary), packed, own=False)


def sweep(
    trainer: TrainerConfig,
    build: Build,
    space: Mapping[str, Any],
    samples: int,
    scheduler: Any,
    search: Any,
    vary: Vary | None,
) -> tune.ResultGrid:
    validation.instance(
        "space", space, Mapping, "a dict, such as {'lr': tune.loguniform(1e-4, 1e-1)}"
    )
    validation.whole("samples", samples)
    schedulers = (tune.schedulers.TrialScheduler, type(None))
    validation.instance("scheduler", scheduler, schedulers, "one from ray.tune.schedulers")
    searchers = (tune.search.Searcher, tune.search.SearchAlgorithm, type(None))
    validation.instance("search", search, searchers, "one from ray.tune.search")
    secrets = Secrets()
    given, space = space, secrets.hide(space)
    files, template = _template(trainer, build, vary)
    fixed = frozenset(name for name, value in space.items() if not _varies(value))
    recipe = TrialSpec(template, build, vary, secrets, fixed)
    recipe.packed()  # What cannot be pickled is refused before anything starts.
    kinds = {"scheduler": type(scheduler).__name__, "search": type(search).__name__}
    described = describe_sweep(recipe, given, samples=samples, **kinds)
    monitor = monitor_of(trainer)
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
    guide = SweepMonitor(trainer, files, signals)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals)
        about = stack.enter_context(_claimed(files))
        checked = trainer.if_exists != "resume" and "identity" in about and _has_begun(files)
        if checked and check_sweep(files, about, described):
            template = replace(template, if_exists="resume")  # Its trials take the mended code.
        stack.callback(signals.arm)
        if keeper := stack.enter_context(worker_reuse.borrowed()):
            keeper.close()  # The trials would wait for the room that it holds.
        ray = stack.enter_context(
            connection.RayConnection(
                max(usable_cores(), resources.cpus_needed(trainer.workers or 1))
            )
        )
        if checked:
            ray.connect(needs_disk=not files.shared)
            check_data(files, recipe, ray.own)
        if about | described != about:
            with naming(files, "write to"):
                files.write_json(layout.SWEEP, about | described)
        status = "FAILED"
        if parent := _parent(template, about["id"], files, {"samples": samples, **space}):
            stack.callback(lambda: parent.close(status, runs_in(files)))
            template = _under(parent, template)
        ray.connect(needs_disk=not files.shared)
        signals.arm()
        recipe = replace(recipe, template=template)
        trial = make_trainable(recipe, recipe.packed(), ray.own)
        trial.default_resource_request({})  # What can never fit is refused here, not waited for.
        stack.enter_context(_inside_tune(guide, trainer))
        stack.enter_context(secrets.guarding(files, config))
        tuner = _tuner(trial, files, dict(space), config, guide)
        try:
            grid = tuner.fit()
        except SweepStoppedError:
            grid = _restored(trial, files, dict(space)).get_results()
        secrets.reveal_results(grid)
        if (error := error_of(trainer.interrupter)) is not None:
            raise TrainingError(f"The sweep was failed with {guide.reason}") from error
        if len(grid) and grid.num_errors == len(grid):
            redact_error(grid.errors[0])
            raise TrainingError(f"All {len(grid)} trials failed") from grid.errors[0]
        status = "KILLED" if guide.reason else "FINISHED"
    signals.deliver()
    with contextlib.suppress(RuntimeError):  # No trial has a result.
        best = grid.get_best_result()
        value = number((best.metrics or {}).get(monitor.metric))
        guide.tell(f"Best: {monitor.metric} {value} with {describe_config(best.config or {})}")
    guide.tell(f"Stored in {files}")
    return grid


def _template(
    trainer: TrainerConfig, build: Build, vary: Vary | None
) -> tuple[Files, TrainerConfig]:
    """The sweep's folder, and the trials' settings, which mean the same in any process."""
    trainer.__post_init__()
    validation.function("build", build, "config")
    validation.function("settings", vary, "config", optional=True)
    storage = Files.at(trainer.storage_path, trainer.storage_filesystem)
    files = storage / (trainer.name or layout.fresh_name("sweep"))
    check_lasting("storage_path", storage, trainer.loggers)
    make_way(storage, files.name, trainer.if_exists)
    loggers = [resolved(e, storage) if isinstance(e, MLflow) else e for e in trainer.loggers]
    return files, replace(
        trainer,
        storage_path=files.uri,
        if_exists="resume" if trainer.if_exists == "resume" else "auto",
        loggers=loggers,
        progress="none" if isinstance(trainer.progress, str) else trainer.progress,
    )


def _parent(
    template: TrainerConfig, own_id: str, files: Files, space: dict[str, Any]
) -> MLflowParentRun | None:
    mlflow = next((each for each in template.loggers if isinstance(each, MLflowDestination)), None)
    shown = {name: getattr(value, "domain_str", value) for name, value in space.items()}
    params = redact_all({**template.params, **shown})
    return MLflowParentRun(mlflow, own_id, files.name, params) if mlflow else None


def _under(parent: MLflowParentRun, template: TrainerConfig) -> TrainerConfig:
    loggers = [parent.for_trials() if isinstance(e, MLflow) else e for e in template.loggers]
    return replace(template, loggers=loggers)


def _with_own_metric(judge: Any, trainer: TrainerConfig) -> Any:
    """Tune refuses a default metric or mode beside a scheduler's or a searcher's own."""
    inner = getattr(judge, "searcher", judge)
    metric, mode = getattr(inner, "_metric", None), getattr(inner, "_mode", None)
    if not metric and not mode:
        return judge
    kind: Any = type(judge)
    fallback = None if mode else monitor_of(trainer, metric).mode

    def set_search_properties(self: Any, given: Any, _: Any, *rest: Any, **more: Any) -> Any:
        return kind.set_search_properties(self, None if metric else given, fallback, *rest, **more)

    twin = copy.copy(judge)
    twin.__class__ = type(kind.__name__, (kind,), {"set_search_properties": set_search_properties})
    return twin


@contextlib.contextmanager
def _claimed(files: Files) -> Iterator[dict[str, Any]]:
    """Hold the sweep's folder, and yield the contents of its `sweep.json`."""
    quick = files.impatient()
    with contextlib.ExitStack() as stack:
        try:
            if quick.exists(layout.RUN):
                validation.refuse("name", files.name, "that is a run; give the sweep another name")
            stack.callback(claim(quick).release)
            quick.remove(layout.STOP)
            try:
                about = quick.read_json(layout.SWEEP)
            except DamagedError as error:
                about, kept = {}, set_aside(quick, layout.SWEEP)
                text = f"{error}. {kept}. The sweep gets a new run in MLflow."
                logging.getLogger("raytrainer").warning(printable(text))
            if not about:
                about = {"format": layout.FORMAT, "id": uuid.uuid4().hex}
                quick.write_json(layout.SWEEP, about)
        except OSError as error:
            raise ConfigError(f"storage_path: cannot write to {files}: {error}") from None
        layout.check_format(about, files)
        yield about


@contextlib.contextmanager
def _inside_tune(guide: SweepMonitor, trainer: TrainerConfig) -> Iterator[None]:
    """Afterwards, put back what Tune changes in this process."""
    with contextlib.ExitStack() as undo:
        undo.callback(current_monitor.reset, current_monitor.set(guide))
        undo.enter_context(heeding(trainer.interrupter))
        undo.callback(os.chdir, os.getcwd())
        with contextlib.suppress(ValueError):  # Off the main thread, Tune sets no handler either.
            undo.callback(
                signal.signal,
                signal.SIGUSR1,
                signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)),
            )
        if _NEW_OUTPUT not in os.environ:
            os.environ[_NEW_OUTPUT] = "0"
            undo.callback(os.environ.pop, _NEW_OUTPUT, None)
        chatter = logging.getLogger("ray.tune")
        undo.callback(chatter.setLevel, chatter.level)
        chatter.setLevel(logging.CRITICAL)  # We report each failure ourselves, on one line.
        yield


def _tuner(
    trial: Any,
    files: Files,
    space: dict[str, Any],
    config: tune.TuneConfig,
    guide: SweepMonitor,
) -> tune.Tuner:
    if _has_begun(files):
        guide.tell(f"Resuming the sweep {files.name}")
        return _restored(trial, files, space)
    guide.tell(f"Sweep {files.name}")
    run = tune.RunConfig(
        name=files.name,
        storage_path=files.root.rpartition("/")[0] or "/",
        storage_filesystem=files.fs,
        verbose=0,
        callbacks=[SweepCallback()],
        sync_config=tune.SyncConfig(sync_period=_SYNC_SECONDS),
    )
    return tune.Tuner(trial, param_space=space, tune_config=config, run_config=run)


def _has_begun(files: Files) -> bool:
    return any(name.startswith("experiment_state") for name in files.names())


def _varies(value: Any) -> bool:
    return isinstance(value, Domain) or (isinstance(value, dict) and "grid_search" in value)


def _restored(trial: Any, files: Files, space: dict[str, Any]) -> tune.Tuner:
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
