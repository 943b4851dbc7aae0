"""Checks that a fit has the same code, model, data and seed as the stored run that it resumes.

Their fingerprints are kept in the run's `job.json`. A fact is a named value or fingerprint, such as
the seed or a hash of the step function's code. A job's identity is the facts that must stay the
same on resume. A stream is an `IterableDataset`.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Any

from torch import nn

from raytrainer.checkpoint.store import CheckpointStore, manifest_of
from raytrainer.data.loader import StepLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.identity import settings as log
from raytrainer.identity.code import code_facts
from raytrainer.identity.comparison import (
    Difference,
    Facts,
    Identity,
    differences,
    digest,
    facts_match,
    format_differences,
    merge_identities,
    mismatch_error,
)
from raytrainer.identity.data import FirstBatch, data_facts, describe_order
from raytrainer.identity.learner import (
    CODE_PART,
    FROZEN_WEIGHTS,
    learner_identity,
    pretrained_name,
    training_functions,
)
from raytrainer.learner import phases_of
from raytrainer.model.build import plain_name
from raytrainer.runtime.job import NO_SOURCE, Job
from raytrainer.state.train_state import TrainState
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.error_sync import ErrorSync

_REMEMBERED_RUNS = 256
_REREADINGS = 24
_REREADING_SECONDS = 3.0  # This limit applies to each data set that differs.

# This maps a run's id to the identity of the caller's own objects after its last fit here. Training
# may change them, as when a callback anneals a weight, and they are still the same job's.
_identities_after_fit: dict[str, Identity] = {}


class JobDescription:
    """Fingerprints a fit's code, model, data and settings, to detect changes when a run resumes.

    It must be created before a checkpoint is loaded into the model.
    """

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        frozen: Mapping[str, nn.Module],
        loaders: Mapping[str, StepLoader],
        data: Mapping[str, Any],
    ) -> None:
        assert job.resume_info is not None
        self.job, self.resume_info, self.loaders = job, job.resume_info, loaders
        self._data = data
        steps = training_functions(job.learner, validates=len(loaders) > 1)
        self._describe_learner = partial(learner_identity, job.learner, steps, model, frozen)
        self._learner = self._describe_learner()
        trainable_names = [
            plain_name(name) for name, p in model.named_parameters() if p.requires_grad
        ]
        schedulers = {
            f"{p.name} scheduler's code".strip(): p.scheduler for p in phases_of(job.learner)
        }
        self.settings = (
            dict(job.resume_info.settings)
            | {"the set of trained parameters": digest(trainable_names)}
            | {"the pretrained model": digest(pretrained_name(model))}
            | {"the order of train": describe_order(data["train"])}
            | {"the list of validation sets": digest(sorted(loaders))}
            | code_facts(schedulers | {"loop": job.config.loop, "backward": job.learner.backward})
        )
        self.streams = {
            name: first
            for name, loader in loaders.items()
            if (first := FirstBatch.for_loader(loader))
        }
        self.is_identified = False  # The stored run has an identity, which has been compared.
        self.trained_run: str | None = None  # The run's id, once rank 0 has begun to train it.

    def identity(self) -> Identity:
        """Return the fingerprints of the learner, seed and data, without a pass over the data."""
        run = {
            "seed": self.job.config.seed,
            "batch size": self.loaders["train"].batch_size,
            "resume_from": self.resume_info.source,
        }
        for name, loader in self.loaders.items():
            setting = f"limit_{name.partition('/')[0]}_batches"
            run[setting] = loader.max_batches or "unset"
        data = {name: self.data_facts(name) for name in self.loaders}
        return {**self._learner, "run": run, **data}

    def add(self, identity: Identity) -> None:
        """Add fingerprints of the learner that could be taken only after loading weights."""
        self._learner = merge_identities(self._learner, identity)

    def data_facts(self, name: str) -> Facts:
        """Return a data set's length and fingerprints, by which a resume detects changed data."""
        return data_facts(
            self.loaders[name], self._data[name], load_samples=self.resume_info.is_named
        )

    def remember_final_identity(self) -> None:
        """Fingerprint the user's learner and data again after a fit, and cache the result.

        Training may change these objects in place, as when a callback anneals a loss weight. The
        cached fingerprints let a later fit in this process resume the run with the changed objects.
        """
        if (run := self.trained_run) is None:
            return
        config = self.job.config
        with contextlib.suppress(RuntimeError):  # The device may have failed.
            final_identity = self._describe_learner()
            for name, loader in self.loaders.items():
                is_active = loader.source and (
                    loader.source.epoch_aware or loader.source.has_own_order
                )
                if config.callbacks or config.loop or is_active:
                    final_identity[name] = self.data_facts(name)
            for stream in self.streams.values():
                stream.record_advanced_state()
            _identities_after_fit.pop(run, None)
            _identities_after_fit[run] = final_identity
            for old in list(_identities_after_fit)[:-_REMEMBERED_RUNS]:
                _identities_after_fit.pop(old, None)


class ResumeCheck:
    """Refuses to resume a run with other code, model, data or seed than it was trained with.

    Their fingerprints are in the run's `job.json`, which this class keeps up to date. Only rank 0
    reads and writes the file. Its public methods are collectives.
    """

    def __init__(
        self,
        description: JobDescription,
        state: TrainState,
        run: Files,
        splitter: BatchSplitter,
        error_sync: ErrorSync,
        guard: Callable[[], None],
        event_buffer: EventBuffer,
    ) -> None:
        self._description, self._state = description, state
        self._run, self._splitter = run, splitter
        self._error_sync, self._guard, self._event_buffer = error_sync, guard, event_buffer
        self._stored: dict[str, Any] = {}  # The contents of `job.json`.
        self._run_info: dict[str, Any] = {}  # `run.json`, as the last fit left it.
        self._manifest: dict[str, Any] | None = None  # The newest checkpoint's manifest.
        self._identity: Identity | None = None  # This is recorded once it has been checked.
        self._settings: Facts = {}
        self._accepted: list[Difference] = []
        self._rereadings: dict[str, list[Facts]] = {}
        self._is_over = False
        self._unread: set[str] = set()  # The validation streams whose first batch is yet to come.

    def check(self) -> None:
        """Raise `ConfigError` if the stored run has other code, data or seed than this job.

        Call this before anything is loaded into the training state.
        """
        names = self._error_sync.broadcast_result(self._read_stored)
        streams = {
            name: self._description.streams[name]
            for name in names
            if name in self._description.streams
        }
        first_batches = {name: stream.read(self._splitter) for name, stream in streams.items()}
        differing_sets = self._error_sync.broadcast_result(
            partial(self._differing_data, first_batches)
        )
        reread_batches = {
            name: streams[name].read_repeatable(self._splitter)
            for name in differing_sets
            if name in streams
        }
        self._description.is_identified = self._error_sync.broadcast_result(
            partial(self._decide, {name: reread_batches.get(name, {}) for name in differing_sets})
        )

    def record(self, is_starting: bool) -> None:
        """Store this fit's fingerprints and settings in `job.json`, for later resumes to check.

        Call this after `check`. The fingerprint of each `IterableDataset`'s first batch is added
        when that batch is read. `is_starting` is false if this fit had already begun to train
        before workers joined or left, and so has stored its fingerprints.
        """
        self._error_sync.broadcast_result(partial(self._record, is_starting))

    def check_reloaded(self, loaded: Identity) -> None:
        """Raise `ConfigError` if a rank has loaded other frozen weights than the fit began with.

        `loaded` has the fingerprints of what this rank has read from files. Call this before
        `record`, when workers have joined or left.
        """

        def expected() -> Identity:
            with wrap_storage_errors(self._run, "read"):
                identity = self._identity or self._run.read_json(layout.JOB).get("identity", {})
            return {part: identity.get(part, {}) for part in loaded}

        if changed := next(differences(self._error_sync.broadcast_result(expected), loaded), None):
            message = (
                f"{changed.part} now has other weights than when training began, since its init "
                "files have changed. Restore them, and resume the run."
            )
            self._error_sync.capture(ConfigError(message))
        self._error_sync.sync_errors()

    def _read_stored(self) -> list[str]:
        """Read the stored run's `run.json`, `job.json` and newest checkpoint manifest.

        Also fingerprints this fit. Returns the names of the `IterableDataset`s whose first batch
        must be read and compared with its stored fingerprint.
        """
        description, optimizers = self._description, self._state.optimizers
        self._identity, names = description.identity(), optimizers.parameter_names
        updated = sorted(
            plain_name(names[id(p)]) for p in optimized_parameters(optimizers.optimizers)
        )
        self._settings = description.settings | log.setting_facts(optimizers.describe())
        self._settings["the set of optimized parameters"] = digest(updated)
        with wrap_storage_errors(self._run, "read"):
            self._run_info = layout.read_run(self._run)
            newest = CheckpointStore(self._run).newest()
            # A run with no steps and no checkpoint may be reused with any code and data.
            if newest or self._run_info.get("steps"):
                self._stored = self._run.read_json(layout.JOB)
        self._manifest = manifest_of(newest) if newest else None
        self._is_over = self._has_ended()
        stored_identity = self._stored.get("identity", {})
        return [
            name
            for name in description.streams
            if any(FirstBatch.NAME in fact for fact in stored_identity.get(name, ()))
            and (name != "train" or self._is_over)
        ]

    def _has_ended(self) -> bool:
        """Return whether the stored run has nothing left to train.

        That is so if it has reached this fit's `epochs` or `max_steps`, or has stopped early under
        the same stopping settings.
        """
        if (manifest := self._manifest) is None:
            return False
        config = self._description.job.config
        if manifest["epochs_done"] >= (config.epochs or inf) or manifest["step"] >= (
            config.max_steps or inf
        ):
            return True
        changed = log.changed_settings(
            log.latest_settings(self._stored.get("settings", [])), self._settings
        )
        same_rule = all(item.name not in log.STOPPING_SETTINGS for item in changed)
        return same_rule and self._run_info.get("status") == "early_stopped"

    def _differences(self) -> list[Difference]:
        """Return how this fit's code, model, data and seed differ from the stored run's.

        Differences that need not prevent a resume are left out.
        """
        assert self._identity is not None
        stored = self._stored.get("identity", {})
        final_identity = _identities_after_fit.get(self._run_info.get("id", ""), {})
        mismatches = [
            item
            for item in differences(stored, self._identity)
            if (fact := final_identity.get(item.part, {}).get(item.name)) is None
            or not facts_match(fact, item.now)
        ]
        # If the checkpoint omits frozen weights, loading it names the weight that differs.
        if self._manifest and self._manifest["left_out"]:
            mismatches = [item for item in mismatches if not item.name.startswith(FROZEN_WEIGHTS)]
        if not self._is_over:  # An unfinished run may resume without repeating `resume_from`.
            mismatches = [item for item in mismatches if item.now != NO_SOURCE]
        missing_sets = [
            name for name in stored if name.startswith("valid") and name not in self._identity
        ]
        if missing_sets and len(self._description.loaders) > 1:
            mismatches += [
                Difference(name, "this set", "given", "missing") for name in missing_sets
            ]
        return mismatches

    def _differing_data(self, first_batches: Identity) -> list[str]:
        """Return the names of the data sets whose fingerprints differ from the stored run's.

        This first adds `first_batches`, the fingerprints of each `IterableDataset`'s first batch,
        to this fit's fingerprints. Random data may differ at each reading, so the caller reads the
        returned data sets again.
        """
        assert self._identity is not None
        self._identity = merge_identities(self._identity, first_batches)
        return sorted(
            {item.part for item in self._differences()} & self._description.loaders.keys()
        )

    def _decide(self, first_batches: Identity) -> bool:
        """Raise `ConfigError` if this fit's code, model, data or seed is not the stored run's.

        It also raises if the run is finished and had other settings. `if_exists="resume"` accepts
        all differences. Returns whether there were stored fingerprints to compare with.
        """
        description, name = self._description, self._run.name
        mismatches = [
            item for item in self._differences() if self._is_repeatable(item, first_batches)
        ]
        self._accepted = mismatches
        if description.resume_info.accepts_changes or not self._stored:
            return bool(self._stored)
        if self._run_info.get("failed_in_code"):
            mismatches = [item for item in mismatches if item.part != CODE_PART]
        if mismatches:
            what = f"The run {name!r} belongs to another job"
            may_be_random = (
                item.part in description.loaders or "sums" in str(item.now) for item in mismatches
            )
            if all(may_be_random):
                what += ", or this is drawn or split without a seed"
            raise mismatch_error(what, mismatches, "continue it anyway")
        if (self._is_over or self._manifest is None) and (mismatches := self._unmet_settings()):
            what = f"The run {name!r} is over, and was trained with other settings"
            remedy = "take it as it is" if self._manifest else "replace its record"
            raise mismatch_error(what, mismatches, remedy)
        return True

    def _is_repeatable(self, difference: Difference, first_batches: Identity) -> bool:
        """Return whether a mismatch with the stored run is real, not due to random data loading.

        A data set's mismatch is real if its fingerprint stays the same over repeated readings. Two
        readings are not enough, since random augmentation may well agree twice.
        """
        part, name = difference.part, difference.name
        if part not in first_batches:
            return True
        if FirstBatch.NAME in name:
            return facts_match(first_batches[part].get(name, {}), difference.now)
        if part not in self._rereadings:
            deadline = time.monotonic() + _REREADING_SECONDS
            readings = [self._description.data_facts(part)]
            while len(readings) < _REREADINGS and time.monotonic() < deadline:
                readings.append(self._description.data_facts(part))
            self._rereadings[part] = readings
        return all(
            facts_match(item.get(name, {}), difference.now) for item in self._rereadings[part]
        )

    def _unmet_settings(self) -> list[Difference]:
        """Return the settings that this fit asks for but the finished run was not trained with.

        Only settings that affect the trained model count. The list is empty if an earlier fit of
        the run had this fit's settings, as when a script that trains in stages is restarted.
        """
        entries = self._stored["settings"]
        config, manifest = self._description.job.config, self._manifest
        entries = log.entries_before(entries, manifest["step"]) if manifest else entries
        # A restarted script that trains in stages repeats the `fit` of each earlier stage.
        if not all(
            log.changes_affecting_model(item, self._settings)
            for item in log.settings_history(entries)
        ):
            return []
        is_past_limit = manifest and (
            manifest["epoch"] > (config.epochs or inf)
            or manifest["step"] > (config.max_steps or inf)
        )
        ignored = (
            log.STOPPING_SETTINGS
            if is_past_limit
            else (*log.STOPPING_SETTINGS, *log.LIMIT_SETTINGS)
        )
        return log.changes_affecting_model(log.latest_settings(entries), self._settings, ignored)

    def _record(self, is_starting: bool) -> None:
        """On rank 0, store this fit's fingerprints and settings in `job.json`, if needed.

        Each `IterableDataset` whose first batch has no stored fingerprint gets a hook that adds one
        when that batch is read. `is_starting` is false if this fit had already begun to train
        before workers joined or left, in which case the file is only read.
        """
        if self._identity is None and is_starting:  # A worker was lost right after the check.
            self._read_stored()
            self._accepted = self._differences()
        if self._identity is None:  # An earlier generation has checked and recorded it.
            with wrap_storage_errors(self._run, "read"):
                self._stored = self._run.read_json(layout.JOB)
        elif self._is_over and not (self._accepted and self._run_info.get("failed_in_code")):
            return
        else:
            self._write(self._updated_document(self._identity))
            self._description.trained_run = self._run_info.get("id")
        stored_identity = self._stored.get("identity", {})
        for name in self._description.streams if self._stored else ():
            if not any(FirstBatch.NAME in fact for fact in stored_identity.get(name, ())):
                self._unread |= {name} - {"train"}
                self._description.loaders[name].on_first_batch = partial(
                    self._record_first_batch, name
                )

    def _updated_document(self, identity: Identity) -> dict[str, Any]:
        """Return the fingerprints and settings history to store in the run's `job.json`.

        Also logs what has changed since the run's last fit.
        """
        step, stored = self._state.progress.step, self._stored.get("identity", {})
        entries = log.entries_before(self._stored.get("settings", []), step)
        changed = [
            *self._accepted,
            *log.changed_settings(log.latest_settings(entries), self._settings),
        ]
        if changed and entries:
            self._event_buffer.note(f"Changed after step {step:,}: {format_differences(changed)}")
        replaced = {item.part for item in self._accepted}
        if self._description.resume_info.accepts_changes:  # `train` was not fully compared.
            replaced.add("train")
        kept_parts = {part: facts for part, facts in stored.items() if part not in replaced}
        versions = {part: digest(identity.get(part)) for part in {e.part for e in self._accepted}}
        latest = {
            k: v for k, v in log.latest_settings(entries).items() if k.startswith("identity.")
        }
        latest |= self._settings | {f"identity.{part}": item for part, item in versions.items()}
        return {
            "identity": merge_identities(identity, kept_parts),
            "settings": log.append_changes(entries, step, latest),
        }

    def _record_first_batch(self, name: str, batch: Any) -> None:
        """Add the fingerprint of an iterable data set's first batch to `job.json`."""
        facts = self._description.streams[name].facts(batch)
        self._stored["identity"] = merge_identities(self._stored["identity"], {name: facts})
        self._unread.discard(name)
        if name == "train" or not self._unread:
            with contextlib.suppress(CheckpointError):  # The next save reports an outage.
                self._write(self._stored)

    def _write(self, document: dict[str, Any]) -> None:
        """Store the job's fingerprints in `job.json`, unless this worker has been replaced."""
        self._stored = document
        with wrap_storage_errors(self._run, "write to"):
            self._guard()
            self._run.write_json(layout.JOB, document)
