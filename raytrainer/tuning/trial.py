"""Defines the Tune trainable that runs a `fit` as a trial, and the resources that it reserves.

The trainable's actor and its workers are reused from one trial to the next.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import queue
import shutil
import threading
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
import torch
from ray import tune
from ray.tune import PlacementGroupFactory

from raytrainer.checkpoint.pruning import remove_checkpoint
from raytrainer.checkpoint.store import (
    MANIFEST,
    CheckpointStore,
    StoredCheckpoint,
    checkpoint_folder,
    open_checkpoint,
)
from raytrainer.config import TrainerConfig, make_fit_job, make_resume_info
from raytrainer.control.early_stopping import Row, rows_for_sweep, unknown_metric_error
from raytrainer.control.signals import Interrupter
from raytrainer.launch import Launch
from raytrainer.lightning.arguments import fit_arguments
from raytrainer.lightning.support import is_module
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.redaction import redact_all
from raytrainer.result import Result
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.job import Job
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray import nodes, resources, worker_reuse
from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob, pack
from raytrainer.runtime.ray.nodes import resolve
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.worker_group import ActorPool
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tuning.overrides import (
    SettingsFunction,
    apply_overrides,
    find_unread_settings,
    overrides_for,
)
from raytrainer.tuning.secrets import Secrets, guard_trainable
from raytrainer.tuning.trial_peers import (
    check_reserved,
    peers_to_reserve,
    reserved_resources,
    settings_by_trainable,
)
from raytrainer.utils import validation

Build = Callable[[dict[str, Any]], tuple[Any, ...]]
_OWNER_FILE = "trial.json"  # In a checkpoint of Tune's, names the trial that saved it.
_INHERITED_FOLDER = "inherited"  # Holds a checkpoint taken over from another trial.


@dataclass(frozen=True)
class TrialSpec:
    """Holds what all trials of a sweep share: settings, the user's functions and secrets."""

    template: TrainerConfig  # The common settings. Their `storage_path` is the sweep's folder.
    build: Build
    settings_fn: SettingsFunction | None = None  # Maps a config to overrides of the template.
    secrets: Secrets = field(default_factory=Secrets)
    fixed: frozenset[str] = frozenset()  # The config's names that are the same in all trials.

    def settings_for(self, config: dict[str, Any]) -> TrainerConfig:
        """Return the common settings with what the `settings` function overrides for a config."""
        changes = overrides_for(self.settings_fn, self.secrets.reveal(config))
        return apply_overrides(self.template, changes)

    def pack(self) -> tuple[bytes, list[Any]]:
        """Pickle the settings and functions that all trials share, to send to the trials' actors.

        Raises a `ConfigError` that names any object that cannot be pickled.
        """
        return pack(
            self, None, {"build": self.build, "settings": self.settings_fn, **vars(self.template)}
        )


class Trial(tune.Trainable):
    """Runs a `fit` as a Tune trainable, where each of Tune's iterations is one validation."""

    def setup(self, config: dict[str, Any], payload: PickledJob | None = None) -> None:
        """Initialize this Tune actor for its first trial.

        `payload` is the pickled `TrialSpec`: the settings and functions that all trials share.
        """
        assert payload is not None
        self._payload = payload
        self._pool: ActorPool | None = None
        self._fit: StepwiseFit | None = None
        self._teardown = contextlib.ExitStack()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Stop any running `fit`, and reuse this actor and its workers for a new trial's config."""
        self._stop_fit()
        # The spec is unpickled for each trial, so that none sees what another did to its objects.
        spec: TrialSpec = self._payload.load()[0]
        template, self._build, self._settings_fn = spec.template, spec.build, spec.settings_fn
        for logger in template.loggers:  # This process is the run's driver.
            os.environ.update(logger.environment if isinstance(logger, MLflowDestination) else {})
        self._storage_files = Files.at(template.storage_path, template.storage_filesystem)
        self._config = spec.secrets.reveal(new_config)  # Tune stores `self.config`.
        self._settings = replace(
            template,
            name=folder_name(self.trial_id),
            params={**template.params, **self._config},
            interrupter=Interrupter(),
        )
        self._restored, self._fixed = False, spec.fixed
        return True

    def step(self) -> dict[str, Any]:
        """Train up to the next validation that Tune has not seen, and return its metrics."""
        self._fit = self._fit or self._start_fit()
        # A checkpoint is written before its report, so a run that resumes reports it again.
        while (
            isinstance(update := self._fit.advance(), TrialPaused)
            and update.number <= self.iteration
        ):
            pass
        if isinstance(update, TrialPaused):
            return {**self._with_monitor(update.row), "training_iteration": update.number}
        rows = rows_for_sweep(update.history)
        # Tune would end the whole sweep over one result that lacks the metric.
        row = {self._settings.monitor: math.nan, **self._with_monitor(rows[-1] if rows else {})}
        return {**row, "training_iteration": max(len(rows), 1), "done": True}

    def _with_monitor(self, row: Row) -> Row:
        """Return a row that has the monitored value under the sweep's name for it too.

        The names differ if the trainer's `monitor` is a name that a `LightningModule` logs.
        """
        name = self._history_monitor
        return {self._settings.monitor: row[name], **row} if name in row else row

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Give Tune a checkpoint by copying the run's newest one into `checkpoint_dir`.

        Nothing new is saved, since the run saved a checkpoint before it paused for Tune.
        """
        target = Files.at(checkpoint_dir)
        target.write_json(_OWNER_FILE, {"trial": self.trial_id})
        if newest := self._newest_checkpoint():
            _copy_checkpoint(checkpoint_folder(newest), target)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Prepare to resume from Tune's checkpoint, which may be another trial's, as under PBT."""
        self._stop_fit()
        source, store = Files.at(checkpoint), CheckpointStore(self._files)
        self._restored = True
        if not source.exists(MANIFEST):
            fix = "Tune pauses or copies this trial, which takes a checkpoint: leave saving on"
            validation.refuse("checkpoints", None, fix)
        if source.read_json(_OWNER_FILE).get("trial") == self.trial_id and store.latest_per_step():
            return  # The run's own newest checkpoint is that one, or a later one.
        # Another trial's state replaces this one's. Tune may delete its copy at any time.
        self._files.remove(_INHERITED_FOLDER)
        _copy_checkpoint(source, self._files / _INHERITED_FOLDER)
        for stale in store.readable():
            remove_checkpoint(stale)

    def cleanup(self) -> None:
        """Stop the current run and release the workers."""
        self._stop_fit()
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    @property
    def _files(self) -> Files:
        """The folder of this trial's run."""
        return self._storage_files / str(self._settings.name)

    def _start_fit(self) -> StepwiseFit:
        """Start this trial's `fit`, with the learner, data and settings that its config gives."""
        settings = self._settings
        changes = overrides_for(self._settings_fn, self._config)
        if settings.workers != 0:  # Workers start while `build` runs.
            peers = PeerLayout.of(apply_overrides(settings, changes))
            if self._pool is None:
                group = ray.util.get_current_placement_group()
                assert group is not None
                resource_spec = reserved_resources(settings, peers, group.bundle_specs)
                self._pool = ActorPool(resource_spec, group)
            check_reserved(self._pool.spec, peers, len(nodes.alive()))
        while not self._restored and self._folder_has_other_config():
            settings.name = f"{settings.name}+"
        built = self._build(dict(self._config))
        built = (built, None) if is_module(built) else built
        if not isinstance(built, tuple | list) or len(built) not in (1, 2, 3):
            validation.refuse("what `build` returned", built, "return (learner, train, valid)")
        learner, train, valid = (*built, None, None)[:3]
        unread = find_unread_settings(
            {name: value for name, value in self._config.items() if name not in changes},
            self._fixed,
            given=[self._build, self._settings_fn],
            built=[learner, train, valid],
            torch_seed=torch.initial_seed(),
        )
        if "seed" in unread and self._has_checkpoints_without_job_file():
            del unread["seed"]  # The stored trial used the template's seed, and must keep it.
        settings = apply_overrides(settings, {**unread, **changes})
        if self._restored and self._folder_has_other_config():  # PBT may have perturbed it.
            settings = replace(settings, if_exists="resume")
        arguments = fit_arguments(settings, learner, train, valid)
        settings, learner, train, valid = self._teardown.enter_context(arguments)
        self._history_monitor = settings.monitor
        if valid is None and not settings.monitor.startswith("train/"):
            raise unknown_metric_error(
                "monitor, without validation data,", settings.monitor, ["train/loss"]
            )
        job = make_fit_job(settings, learner, train, valid, self._newest_checkpoint())
        required_metrics = {settings.monitor: "monitor", **job.config.required_metrics}
        worker_config = replace(job.config, required_metrics=required_metrics)
        job = replace(
            job,
            config=worker_config,
            resume_info=replace(make_resume_info(settings, learner, None), source=None),
        )
        return StepwiseFit(settings, job, self._pool)

    def _has_checkpoints_without_job_file(self) -> bool:
        """Return whether this trial has checkpoints but no `job.json`, as in older stored sweeps.

        `job.json` holds the fingerprints of a run's model, code, data and seed. Earlier releases
        did not write it.
        """
        return bool(CheckpointStore(self._files).folders()) and not self._files.exists(layout.JOB)

    def _stop_fit(self) -> None:
        """Stop this trial's `fit`, if one is running.

        A checkpoint copied from another trial, as under PBT, is deleted if the run now has its own.
        """
        if self._fit is not None:
            self._fit.stop("stopped by Tune")
            self._fit = None
            if CheckpointStore(self._files).latest_per_step():
                self._files.remove(_INHERITED_FOLDER)
        self._teardown.close()

    def _newest_checkpoint(self) -> StoredCheckpoint | None:
        """Return the run's newest checkpoint, else the one inherited from another trial, if any."""
        if checkpoint := CheckpointStore(self._files).newest():
            return checkpoint
        inherited = self._files / _INHERITED_FOLDER
        return open_checkpoint(inherited) if inherited.exists(MANIFEST) else None

    def _folder_has_other_config(self) -> bool:
        """Return whether this trial's folder already holds a run with different hyperparameters.

        After a sweep is killed, Tune may hand out a trial's id again, with newly drawn values.
        """
        try:
            stored = redact_all(layout.read_run(self._files).get("params"))
        except DamagedError:  # The run repairs it.
            return False
        overrides = overrides_for(self._settings_fn, self._config)
        current = redact_all(dict(apply_overrides(self._settings, overrides).params))
        return stored is not None and json.dumps(stored) != json.dumps(current)


class StepwiseFit:
    """Runs a `fit` in a thread, and pauses it after each validation until `advance` is called."""

    def __init__(self, settings: TrainerConfig, job: Job, pool: ActorPool | None) -> None:
        self._settings = settings
        self._updates: queue.SimpleQueue[TrialPaused | Result | BaseException] = queue.SimpleQueue()
        self._session: DriverSession | None = None
        self._paused_step = 0
        self._thread = threading.Thread(
            target=self._fit, args=(job, pool), name="raytrainer-trial", daemon=True
        )
        self._thread.start()

    def advance(self) -> TrialPaused | Result:
        """Let the `fit` train until it pauses after its next validation, or ends.

        Returns a `TrialPaused` with that validation's metrics, or the finished run's `Result`.
        """
        if self._session is not None and self._paused_step:
            self._session.decided_step = self._paused_step
        while (
            isinstance(update := self._updates.get(), TrialPaused)
            and update.row["step"] <= self._paused_step
        ):
            pass  # A pause is resent in case a restarted metrics actor has lost it.
        if isinstance(update, BaseException):
            raise update
        if isinstance(update, TrialPaused):
            self._paused_step = update.row["step"]
        return update

    def stop(self, reason: str) -> None:
        """Stop the run, and wait until it has saved and ended."""
        self._settings.interrupter.stop(reason)
        self._thread.join()

    def _fit(self, job: Job, pool: ActorPool | None) -> None:
        """Run the whole `fit`, and queue its result or its exception for `advance`."""
        outcome: Any
        try:
            with Launch(self._settings, pool) as launch:
                outcome = launch.fit(job, self._attach_session)
        except BaseException as error:
            outcome = error
        self._updates.put(outcome)

    def _attach_session(self, session: DriverSession) -> None:
        """Make the running `fit` pause after each validation, and queue its metrics for `advance`.

        `session` is the `DriverSession`, the driver's side of that `fit`.
        """
        session.decided_step, session.on_pause = 0, self._updates.put
        self._session = session


def make_trainable(spec: TrialSpec, packed: tuple[bytes, list[Any]], own_ray: bool) -> type[Trial]:
    """Create the Tune trainable class that runs a sweep's trials and declares their resources.

    `spec` holds the settings and functions that all trials share, and `packed` is its pickle.
    `own_ray` says that raytrainer started the Ray instance itself, so workers may share a GPU.
    """
    template = spec.template
    workers, device = template.workers, str(template.device)
    storage = Files.at(template.storage_path, template.storage_filesystem)
    logs_to_sqlite = any(
        isinstance(logger, MLflowDestination) and logger.file for logger in template.loggers
    )
    pinned, shown_warnings = not storage.in_object_store or logs_to_sqlite, {""}
    trainable_id, default_peers = uuid.uuid4().hex, PeerLayout.of(template)

    # Tune checks this class's name when it restores a sweep.
    class RaytrainerTrial(Trial):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            with worker_reuse.borrow_cache() as worker_cache:
                # The user's own Tuner would wait for the cached workers' placement group.
                if worker_cache is not None:
                    worker_cache.end_pool()
            peers = peers_to_reserve(trainable_id, config, default_peers)
            resource_spec = resolve(workers or peers.size, device, own_ray, peers)
            if resource_spec.warning not in shown_warnings:
                shown_warnings.add(resource_spec.warning)
                logging.getLogger("raytrainer").warning(resource_spec.warning)
            return _resource_request(resource_spec, in_driver=workers == 0, pinned=pinned)

    payload = PickledJob(ImportPaths.capture(with_sources=not own_ray), *packed)
    trainable = guard_trainable(RaytrainerTrial, storage)
    if spec.settings_fn is not None and workers != 0:
        settings_by_trainable[trainable_id] = spec.settings_for
        weakref.finalize(trainable, settings_by_trainable.pop, trainable_id)
    return tune.with_parameters(trainable, payload=payload)  # type: ignore[no-any-return]


# Stored sweeps pickle this function by its module and name, so it cannot be moved or renamed.
def folder_name(trial_id: str) -> str:
    """Return the name of a trial's folder inside the sweep's folder."""
    return f"trial-{trial_id}"


def _resource_request(
    spec: ResourceSpec, *, in_driver: bool, pinned: bool
) -> PlacementGroupFactory:
    """Return one placement group that reserves a trial's driver and all of its workers together.

    Trials thus cannot block each other by each holding part of what they need. With `in_driver`,
    the driver process trains, without workers. With `pinned`, the driver must run on this node,
    whose disk has the sweep's files or MLflow's database.
    """
    bundles = [spec.bundle for _ in range(spec.min_bundles)]
    labels = [spec.labels_of(number) for number in range(spec.min_bundles)]
    here = nodes.current_node()
    head = {f"node:{here['NodeManagerAddress']}": 0.001} if pinned else {}
    if in_driver or (pinned and _driver_shares_bundle(spec, here["NodeID"])):
        bundles[0] |= head
        bundles[:0] = [] if in_driver else [{}]  # Tune runs an empty head in the next bundle.
    elif pinned and spec.strategy != "STRICT_PACK":
        bundles, labels = [head, *bundles], [{}, *labels]
    else:
        bundles.insert(0, {})
    options = {"bundle_label_selector": labels} if any(labels) else {}
    return PlacementGroupFactory(bundles, spec.strategy, **options)


def _driver_shares_bundle(spec: ResourceSpec, here: str) -> bool:
    """Return whether a trial's driver must share the first worker's placement group bundle.

    The driver has to run on the node `here`. Under `STRICT_PACK`, it shares the bundle if all
    workers fit on that node. Under `STRICT_SPREAD`, a separate bundle would take the whole node
    away from the workers, so it shares if the other nodes are too few.
    """
    alive, labels = nodes.alive(), nodes.labels()
    selectors = [spec.labels_of(number) for number in range(spec.min_bundles)]
    others = {
        node: capacity
        for node, capacity in alive.items()
        if node != here and any(resources.matches(selector, labels[node]) for selector in selectors)
    }
    this_node = [alive[here]] if resources.matches(selectors[0], labels[here]) else []
    if spec.strategy == "STRICT_PACK":
        return resources.worker_capacity(spec, this_node) >= spec.min_workers
    too_few = resources.worker_capacity(spec, list(others.values())) < spec.min_workers
    return (
        spec.strategy == "STRICT_SPREAD"
        and too_few
        and resources.worker_capacity(spec, this_node) > 0
    )


def _copy_checkpoint(source: Files, target: Files) -> None:
    """Copy a checkpoint's files, by hard link where possible.

    The manifest, which marks a checkpoint as complete, is copied last.
    """
    for name in sorted(source.list_names(), key=lambda name: name == MANIFEST):
        if name == _OWNER_FILE or name.startswith("."):
            continue
        if source.is_local and target.is_local:
            os.makedirs(target.root, exist_ok=True)
            try:
                os.link((source / name).root, (target / name).root)
            except OSError:  # They are on two disks.
                shutil.copyfile((source / name).root, (target / name).root)
        else:
            target.write(name, partial(source.chunks, name))
