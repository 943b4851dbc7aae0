"""Tune's trainable. Its actor and its workers stay warm from one trial to the next.

A `fit` that goes one validation at a time, and waits in between.

What a trial reserves. Tune gets it all at once, so no two trials can starve each other.
"""

from __future__ import annotations

import json
import logging
import math
import os
import queue
import shutil
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
import torch
from ray import tune
from ray.tune import PlacementGroupFactory
from ray.util.placement_group import PlacementGroup

from raytrainer.checkpoint.pruning import remove_checkpoint
from raytrainer.checkpoint.store import (
    MANIFEST,
    CheckpointStore,
    StoredCheckpoint,
    files_of,
    open_checkpoint,
)
from raytrainer.config import TrainerConfig, fit_job, resuming
from raytrainer.control.early_stopping import judged, unknown_metric
from raytrainer.control.signals import Interrupter
from raytrainer.errors import ConfigError
from raytrainer.launch import Launch
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.redaction import redact_all
from raytrainer.result import Result
from raytrainer.runtime.job import Job
from raytrainer.runtime.ray import nodes, resources as shapes, worker_reuse
from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob, pack
from raytrainer.runtime.ray.nodes import resolve
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.worker_group import ActorPool
from raytrainer.runtime.session import DriverSession
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.tracking.events import TrialPaused
from raytrainer.tuning.overrides import Vary, changes_by, unread_settings, varied
from raytrainer.tuning.secrets import Secrets, guarded
from raytrainer.utils import validation

Build = Callable[[dict[str, Any]], tuple[Any, ...]]
_OWNER = "trial.json"
_INHERITED = "inherited"


def request(shape: ResourceSpec, *, alone: bool, pinned: bool) -> PlacementGroupFactory:
    """`alone`: the trial trains in its driver. `pinned`: that stays here, where the files are."""
    bundles = [dict(shape.resources) for _ in range(shape.least)]
    labels = [shape.labels_of(number) for number in range(shape.least)]
    here = nodes.here()
    head = {f"node:{here['NodeManagerAddress']}": 0.001} if pinned else {}
    if alone or (pinned and _shares_a_bundle(shape, here["NodeID"])):
        bundles[0] |= head
        bundles[:0] = [] if alone else [{}]  # Tune runs an empty head in the next bundle.
    elif pinned and shape.strategy != "STRICT_PACK":
        bundles, labels = [head, *bundles], [{}, *labels]
    else:
        bundles.insert(0, {})
    options = {"bundle_label_selector": labels} if any(labels) else {}
    return PlacementGroupFactory(bundles, shape.strategy, **options)


def _shares_a_bundle(shape: ResourceSpec, here: str) -> bool:
    """A strict strategy holds for the driver's own bundle too, which may leave too few nodes."""
    alive, labels = nodes.alive(), nodes.labels()
    selectors = [shape.labels_of(number) for number in range(shape.least)]
    others = {
        node: resources
        for node, resources in alive.items()
        if node != here and any(shapes.matches(each, labels[node]) for each in selectors)
    }
    own = [alive[here]] if shapes.matches(selectors[0], labels[here]) else []
    if shape.strategy == "STRICT_PACK":
        return shapes.room(shape, own) >= shape.least
    too_few = shapes.room(shape, list(others.values())) < shape.least
    return shape.strategy == "STRICT_SPREAD" and too_few and shapes.room(shape, own) > 0


def reserved_shape(workers: Any, device: str, group: PlacementGroup) -> ResourceSpec:
    """The workers that go into a trial's group. They take its last bundles."""
    shape = shapes.choose(workers or 1, device, [], own=False)
    if len(group.bundle_specs) < shape.least:
        raise ConfigError(
            f"A trial has {len(group.bundle_specs)} bundles for {shape.least} workers. The "
            "trainable declares its own resources: set `workers` instead of tune.with_resources."
        )
    return replace(shape, most=shape.least, resources=group.bundle_specs[-1])


class StepwiseFit:
    def __init__(self, settings: TrainerConfig, job: Job, pool: ActorPool | None) -> None:
        self._settings = settings
        self._news: queue.SimpleQueue[TrialPaused | Result | BaseException] = queue.SimpleQueue()
        self._session: DriverSession | None = None
        self._step = 0  # Of the last pause.
        self._thread = threading.Thread(
            target=self._fit, args=(job, pool), name="raytrainer-trial", daemon=True
        )
        self._thread.start()

    def advance(self) -> TrialPaused | Result:
        """Train on to the next validation, or to the end."""
        if self._session is not None and self._step:
            self._session.released = self._step
        while isinstance(news := self._news.get(), TrialPaused) and news.row["step"] <= self._step:
            pass  # It was told again, in case a restarted metrics actor had lost it.
        if isinstance(news, BaseException):
            raise news
        if isinstance(news, TrialPaused):
            self._step = news.row["step"]
        return news

    def stop(self, reason: str) -> None:
        """Returns once the run has saved and ended."""
        self._settings.interrupter.stop(reason)
        self._thread.join()

    def _fit(self, job: Job, pool: ActorPool | None) -> None:
        news: Any
        try:
            with Launch(self._settings, pool) as call:
                news = call.fit(job, self._gate)
        except BaseException as error:
            news = error
        self._news.put(news)

    def _gate(self, session: DriverSession) -> None:
        session.released, session.on_pause = 0, self._news.put
        self._session = session


def folder_name(trial_id: str) -> str:
    return f"trial-{trial_id}"


@dataclass(frozen=True)
class TrialSpec:
    """`template` stores its runs in the sweep's folder. All trials share the values of `fixed`."""

    template: TrainerConfig
    build: Build
    vary: Vary | None = None
    secrets: Secrets = field(default_factory=Secrets)
    fixed: frozenset[str] = frozenset()

    def packed(self) -> tuple[bytes, list[Any]]:
        return pack(self, None, {"build": self.build, "settings": self.vary, **vars(self.template)})


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], payload: PickledJob | None = None) -> None:
        assert payload is not None
        self._payload = payload
        self._pool: ActorPool | None = None
        self._fit: StepwiseFit | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._stop()
        # Opened anew for each trial, so that none sees what another did to these objects.
        recipe: TrialSpec = self._payload.open()[0]
        template, self._build, self._vary = recipe.template, recipe.build, recipe.vary
        for logger in template.loggers:  # This process is the run's driver.
            os.environ.update(logger.environment if isinstance(logger, MLflowDestination) else {})
        self._storage_files = Files.at(template.storage_path, template.storage_filesystem)
        self._config = recipe.secrets.reveal(new_config)  # Tune stores `self.config`.
        self._settings = replace(
            template,
            name=folder_name(self.trial_id),
            params={**template.params, **self._config},
            interrupter=Interrupter(),
        )
        self._restored, self._fixed = False, recipe.fixed
        return True

    def step(self) -> dict[str, Any]:
        self._fit = self._fit or self._start()
        # A checkpoint is written before its report, so a run that resumes reports it again.
        while (
            isinstance(news := self._fit.advance(), TrialPaused) and news.number <= self.iteration
        ):
            pass
        if isinstance(news, TrialPaused):
            return {**news.row, "training_iteration": news.number}
        rows = judged(news.history)
        # Tune would end the whole sweep over one result that lacks the metric.
        row = {self._settings.monitor: math.nan, **(rows[-1] if rows else {})}
        return {**row, "training_iteration": max(len(rows), 1), "done": True}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The run is paused or over, and has saved already."""
        target = Files.at(checkpoint_dir)
        target.write_json(_OWNER, {"trial": self.trial_id})
        if newest := self._newest():
            _copy(files_of(newest), target)

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._stop()
        source, store = Files.at(checkpoint), CheckpointStore(self._files)
        self._restored = True
        if not source.exists(MANIFEST):
            fix = "Tune pauses or copies this trial, which takes a checkpoint: leave saving on"
            validation.refuse("checkpoints", None, fix)
        if source.read_json(_OWNER).get("trial") == self.trial_id and store.whole():
            return  # The run's own newest checkpoint is that one, or a later one.
        # Another trial's state replaces this one's. Tune may delete its copy at any time.
        self._files.remove(_INHERITED)
        _copy(source, self._files / _INHERITED)
        for own in store.readable():
            remove_checkpoint(own)

    def cleanup(self) -> None:
        self._stop()
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    @property
    def _files(self) -> Files:
        return self._storage_files / str(self._settings.name)

    def _start(self) -> StepwiseFit:
        settings = self._settings
        if self._pool is None and settings.workers != 0:  # It starts while the data is built.
            group = ray.util.get_current_placement_group()
            assert group is not None
            shape = reserved_shape(settings.workers, str(settings.device), group)
            self._pool = ActorPool(shape, group)
        while not self._restored and self._held_by_another_config():
            settings.name = f"{settings.name}+"
        changes = changes_by(self._vary, self._config)
        built = self._build(dict(self._config))
        if not isinstance(built, tuple | list) or len(built) not in (2, 3):
            validation.refuse("what `build` returned", built, "return (learner, train, valid)")
        learner, train, valid = built[0], built[1], built[2] if len(built) == 3 else None
        unread = unread_settings(
            {name: value for name, value in self._config.items() if name not in changes},
            self._fixed,
            given=[self._build, self._vary],
            built=[learner, train, valid],
            seeded=torch.initial_seed(),
        )
        if "seed" in unread and self._has_no_identity():
            del unread["seed"]  # It was stored with the template's seed, and must keep that.
        settings = varied(settings, {**unread, **changes})
        if self._restored and self._held_by_another_config():  # As after PBT's perturbation.
            settings = replace(settings, if_exists="resume")
        if valid is None and not settings.monitor.startswith("train/"):
            raise unknown_metric(
                "monitor, without validation data,", settings.monitor, ["train/loss"]
            )
        job = fit_job(settings, learner, train, valid, self._newest())
        watched = {settings.monitor: "monitor", **job.plan.watched}
        plan = replace(job.plan, watched=watched)
        job = replace(
            job, plan=plan, resuming=replace(resuming(settings, learner, None), source=None)
        )
        return StepwiseFit(settings, job, self._pool)

    def _has_no_identity(self) -> bool:
        return bool(CheckpointStore(self._files).folders()) and not self._files.exists(layout.JOB)

    def _stop(self) -> None:
        if self._fit is not None:
            self._fit.stop("stopped by Tune")
            self._fit = None
            if CheckpointStore(self._files).whole():
                self._files.remove(_INHERITED)

    def _newest(self) -> StoredCheckpoint | None:
        if own := CheckpointStore(self._files).newest():
            return own
        inherited = self._files / _INHERITED
        return open_checkpoint(inherited) if inherited.exists(MANIFEST) else None

    def _held_by_another_config(self) -> bool:
        """After a kill, Tune may hand out an id again, with newly drawn values."""
        try:
            stored = redact_all(layout.read_run(self._files).get("params"))
        except DamagedError:  # The run repairs it.
            return False
        ours = redact_all(dict(varied(self._settings, changes_by(self._vary, self._config)).params))
        return stored is not None and json.dumps(stored) != json.dumps(ours)


def make_trainable(recipe: TrialSpec, packed: tuple[bytes, list[Any]], own: bool) -> type[Trial]:
    """`own` says that Ray is a private one, on which workers may share a GPU."""
    template = recipe.template
    workers, device = template.workers, str(template.device)
    storage = Files.at(template.storage_path, template.storage_filesystem)
    in_file = any(isinstance(each, MLflowDestination) and each.file for each in template.loggers)
    pinned, said = not storage.shared or in_file, {""}

    class RaytrainerTrial(Trial):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            with worker_reuse.borrowed() as keeper:
                if keeper is not None:  # The user's own tuner would wait for the room it holds.
                    keeper.end_pool()
            shape = resolve(workers or 1, device, own)
            if shape.doubt not in said:
                said.add(shape.doubt)
                logging.getLogger("raytrainer").warning(shape.doubt)
            return request(shape, alone=workers == 0, pinned=pinned)

    payload = PickledJob(ImportPaths.here(with_sources=not own), *packed)
    trainable = guarded(RaytrainerTrial, storage)
    return tune.with_parameters(trainable, payload=payload)  # type: ignore[no-any-return]


def _copy(source: Files, target: Files) -> None:
    for name in sorted(source.names(), key=lambda name: name == MANIFEST):
        if name == _OWNER or name.startswith("."):
            continue
        if source.local and target.local:
            os.makedirs(target.root, exist_ok=True)
            try:
                os.link((source / name).root, (target / name).root)
            except OSError:  # They are on two disks.
                shutil.copyfile((source / name).root, (target / name).root)
        else:
            target.write(name, partial(source.chunks, name))
