"""Tune's trainable. Its actor and its workers stay warm from one trial to the next."""

from __future__ import annotations

import json
import logging
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
import torch
from ray import tune

from raytrainer import checks
from raytrainer.checkpoint.removal import remove_checkpoint
from raytrainer.checkpoint.store import (
    MANIFEST,
    CheckpointStore,
    StoredCheckpoint,
    files_of,
    open_checkpoint,
)
from raytrainer.cluster import keeping
from raytrainer.cluster.nodes import resolve
from raytrainer.cluster.payload import ImportPaths, PickledJob, pack
from raytrainer.cluster.pool import ActorPool
from raytrainer.control.interrupter import Interrupter
from raytrainer.control.monitor import judged, unknown_metric
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.record.events import TrialPaused
from raytrainer.redaction import redact_all
from raytrainer.settings import TrainerConfig, fit_job, resuming
from raytrainer.storage import layout
from raytrainer.storage.files import DamagedError, Files
from raytrainer.tuning import bundles
from raytrainer.tuning.secrets import Secrets, guarded
from raytrainer.tuning.stepwise import StepwiseFit
from raytrainer.tuning.varying import Vary, changes_by, unread_settings, varied

Build = Callable[[dict[str, Any]], tuple[Any, ...]]

_OWNER = "trial.json"
_INHERITED = "inherited"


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
            checks.refuse("checkpoints", None, fix)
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
            shape = bundles.reserved_shape(settings.workers, str(settings.device), group)
            self._pool = ActorPool(shape, group)
        while not self._restored and self._held_by_another_config():
            settings.name = f"{settings.name}+"
        changes = changes_by(self._vary, self._config)
        built = self._build(dict(self._config))
        if not isinstance(built, tuple | list) or len(built) not in (2, 3):
            checks.refuse("what `build` returned", built, "return (learner, train, valid)")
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
            with keeping.borrowed() as keeper:
                if keeper is not None:  # The user's own tuner would wait for the room it holds.
                    keeper.end_pool()
            shape = resolve(workers or 1, device, own)
            if shape.doubt not in said:
                said.add(shape.doubt)
                logging.getLogger("raytrainer").warning(shape.doubt)
            return bundles.request(shape, alone=workers == 0, pinned=pinned)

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
