"""Check that a stored run is this job's before a fit continues it, and record the job."""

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
from raytrainer.errors import CheckpointError
from raytrainer.identity import settings as log
from raytrainer.identity.code import code_facts
from raytrainer.identity.data import FirstBatch, data_facts, describe_order
from raytrainer.identity.facts import (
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
from raytrainer.identity.learner import (
    CODE_PART,
    FROZEN_WEIGHTS,
    learner_identity,
    pretrained_name,
    training_steps,
)
from raytrainer.learner import phases_of
from raytrainer.model.build import plain_name
from raytrainer.runtime.job import NO_SOURCE, Job
from raytrainer.state.train_state import TrainState
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.errors import ErrorSync

_REMEMBERED_RUNS = 256
_REREADINGS = 24
_REREADING_SECONDS = 3.0  # For each data set that differs.

# By a run's id: the caller's own objects as this process's last fit of it left them. A training
# may change them, as when a callback anneals a weight, and they are still the same job's.
_identities_after_fit: dict[str, Identity] = {}


class JobDescription:
    """Collects the facts that identify a fit, before anything is sharded or restored."""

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
        steps = training_steps(job.learner, validates=len(loaders) > 1)
        self._describe_learner = partial(learner_identity, job.learner, steps, model, frozen)
        self._learner = self._describe_learner()
        trained = [plain_name(name) for name, p in model.named_parameters() if p.requires_grad]
        schedulers = {
            f"{p.name} scheduler's code".strip(): p.scheduler for p in phases_of(job.learner)
        }
        self.settings = (
            dict(job.resume_info.settings)
            | {"the set of trained parameters": digest(trained)}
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
        """Return all facts that need no pass over the data."""
        run = {
            "seed": self.job.config.seed,
            "batch size": self.loaders["train"].batch_size,
            "resume_from": self.resume_info.source,
        }
        data = {name: self.data_facts(name) for name in self.loaders}
        return {**self._learner, "run": run, **data}

    def data_facts(self, name: str) -> Facts:
        """Return the facts that identify the named data set."""
        return data_facts(
            self.loaders[name], self._data[name], load_samples=self.resume_info.is_named
        )

    def remember_final_identity(self) -> None:
        """Record how a fit has left the caller's own objects, so a later fit accepts them."""
        if (run := self.trained_run) is None:
            return
        config = self.job.config
        with contextlib.suppress(RuntimeError):  # The device may have failed.
            left = self._describe_learner()
            for name, loader in self.loaders.items():
                is_active = loader.source and (
                    loader.source.epoch_aware or loader.source.has_own_order
                )
                if config.callbacks or config.loop or is_active:
                    left[name] = self.data_facts(name)
            for stream in self.streams.values():
                stream.record_advanced_state()
            _identities_after_fit.pop(run, None)
            _identities_after_fit[run] = left
            for old in list(_identities_after_fit)[:-_REMEMBERED_RUNS]:
                _identities_after_fit.pop(old, None)


class ResumeCheck:
    """Compares a fit with the run's `job.json`, and keeps that file up to date.

    Only rank 0 reads and writes the file. `check` and `record` are collectives.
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
        self._description, self._state, self._run, self._splitter = (
            description,
            state,
            run,
            splitter,
        )
        self._error_sync, self._guard, self._event_buffer = error_sync, guard, event_buffer
        self._stored: dict[str, Any] = {}  # The contents of `job.json`.
        self._run_info: dict[str, Any] = {}  # `run.json`, as the last call left it.
        self._manifest: dict[str, Any] | None = None  # The newest checkpoint's manifest.
        self._identity: Identity | None = None  # To record, once it has been checked.
        self._settings: Facts = {}
        self._accepted: list[Difference] = []
        self._rereadings: dict[str, list[Facts]] = {}
        self._is_over = False
        self._unread: set[str] = set()  # The validation streams whose first batch is yet to come.

    def check(self) -> None:
        """Refuse another job's run. Call this while the state is as it was built."""
        names = self._error_sync.broadcast_result(self._read_stored)
        streams = {
            name: self._description.streams[name]
            for name in names
            if name in self._description.streams
        }
        first_batches = {name: stream.read(self._splitter) for name, stream in streams.items()}
        doubtful = self._error_sync.broadcast_result(partial(self._differing_data, first_batches))
        again = {
            name: streams[name].read_repeatable(self._splitter)
            for name in doubtful
            if name in streams
        }
        self._description.is_identified = self._error_sync.broadcast_result(
            partial(self._decide, {name: again.get(name, {}) for name in doubtful})
        )

    def record(self, is_starting: bool) -> None:
        """Store the job, now that nothing has refused it, and watch for streams' first batches."""
        self._error_sync.broadcast_result(partial(self._record, is_starting))

    def _read_stored(self) -> list[str]:
        """Read the stored run, and return the streams whose first batch can be compared now."""
        description, optimization = self._description, self._state.optimizers
        self._identity, names = description.identity(), optimization.parameter_names
        updated = sorted(
            plain_name(names[id(p)]) for p in optimized_parameters(optimization.optimizers)
        )
        self._settings = description.settings | log.setting_facts(optimization.describe())
        self._settings["the set of optimized parameters"] = digest(updated)
        with wrap_storage_errors(self._run, "read"):
            self._run_info = layout.read_run(self._run)
            newest = CheckpointStore(self._run).newest()
            # A run that never got to store a result may be taken by any job.
            if newest or self._run_info.get("steps"):
                self._stored = self._run.read_json(layout.JOB)
        self._manifest = manifest_of(newest) if newest else None
        self._is_over = self._has_ended()
        known = self._stored.get("identity", {})
        return [
            name
            for name in description.streams
            if any(FirstBatch.NAME in fact for fact in known.get(name, ()))
            and (name != "train" or self._is_over)
        ]

    def _has_ended(self) -> bool:
        """Return whether the stored run has reached this call's limits or has stopped early."""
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
        """Return the differences between the stored identity and this job's that matter."""
        assert self._identity is not None
        stored, left = (
            self._stored.get("identity", {}),
            _identities_after_fit.get(self._run_info.get("id", ""), {}),
        )
        mismatches = [
            item
            for item in differences(stored, self._identity)
            if (fact := left.get(item.part, {}).get(item.name)) is None
            or not facts_match(fact, item.now)
        ]
        # Loading such a checkpoint names the weight that differs.
        if self._manifest and self._manifest["left_out"]:
            mismatches = [item for item in mismatches if not item.name.startswith(FROZEN_WEIGHTS)]
        if not self._is_over:  # A branch may be resumed by its name alone.
            mismatches = [item for item in mismatches if item.now != NO_SOURCE]
        gone = [name for name in stored if name.startswith("valid") and name not in self._identity]
        if gone and len(self._description.loaders) > 1:
            mismatches += [Difference(name, "this set", "given", "missing") for name in gone]
        return mismatches

    def _differing_data(self, first_batches: Identity) -> list[str]:
        """Add the first batches to the identity, and return the data sets that differ.

        Random data may differ at each reading, so the caller reads these again.
        """
        assert self._identity is not None
        self._identity = merge_identities(self._identity, first_batches)
        return sorted(
            {item.part for item in self._differences()} & self._description.loaders.keys()
        )

    def _decide(self, first_batches: Identity) -> bool:
        """Raise if the run is another job's. Return whether it has an identity."""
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
            is_drawn = (
                item.part in description.loaders or "sums" in str(item.now) for item in mismatches
            )
            if all(is_drawn):
                what += ", or this is drawn or split without a seed"
            raise mismatch_error(what, mismatches, "continue it anyway")
        if (self._is_over or self._manifest is None) and (mismatches := self._unmet_settings()):
            what = f"The run {name!r} is over, and was trained with other settings"
            then = "take it as it is" if self._manifest else "replace its record"
            raise mismatch_error(what, mismatches, then)
        return True

    def _is_repeatable(self, difference: Difference, first_batches: Identity) -> bool:
        """Return whether a differing fact is the same at every reading of the data.

        Two readings are not enough, since random augmentation may well agree twice.
        """
        part, name = difference.part, difference.name
        if part not in first_batches:
            return True
        if FirstBatch.NAME in name:
            return facts_match(first_batches[part].get(name, {}), difference.now)
        if part not in self._rereadings:
            deadline, readings = (
                time.monotonic() + _REREADING_SECONDS,
                [self._description.data_facts(part)],
            )
            while len(readings) < _REREADINGS and time.monotonic() < deadline:
                readings.append(self._description.data_facts(part))
            self._rereadings[part] = readings
        return all(
            facts_match(item.get(name, {}), difference.now) for item in self._rereadings[part]
        )

    def _unmet_settings(self) -> list[Difference]:
        """Return what this call asks for that the stored result does not have."""
        entries, config, manifest = (
            self._stored["settings"],
            self._description.job.config,
            self._manifest,
        )
        entries = log.entries_before(entries, manifest["step"]) if manifest else entries
        # A script that trains in stages calls each again when it is restarted.
        if not all(
            log.changes_affecting_model(item, self._settings)
            for item in log.settings_history(entries)
        ):
            return []
        beyond = manifest and (
            manifest["epoch"] > (config.epochs or inf)
            or manifest["step"] > (config.max_steps or inf)
        )
        besides = log.STOPPING_SETTINGS if beyond else (*log.STOPPING_SETTINGS, *log.LIMIT_SETTINGS)
        return log.changes_affecting_model(log.latest_settings(entries), self._settings, besides)

    def _record(self, is_starting: bool) -> None:
        """On rank 0, write `job.json` if needed, and watch for unrecorded first batches."""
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
        known = self._stored.get("identity", {})
        for name in self._description.streams if self._stored else ():
            if not any(FirstBatch.NAME in fact for fact in known.get(name, ())):
                self._unread |= {name} - {"train"}
                self._description.loaders[name].on_first_batch = partial(
                    self._record_first_batch, name
                )

    def _updated_document(self, identity: Identity) -> dict[str, Any]:
        """Return the new contents of `job.json`, and log what has changed since the last call."""
        step, stored = self._state.progress.step, self._stored.get("identity", {})
        entries = log.entries_before(self._stored.get("settings", []), step)
        changed = [
            *self._accepted,
            *log.changed_settings(log.latest_settings(entries), self._settings),
        ]
        if changed and entries:
            self._event_buffer.note(f"Changed after step {step:,}: {format_differences(changed)}")
        replaced = {item.part for item in self._accepted}
        if self._description.resume_info.accepts_changes:  # Its first batch was not compared.
            replaced.add("train")
        kept_parts = {part: facts for part, facts in stored.items() if part not in replaced}
        versions = {part: digest(identity.get(part)) for part in {e.part for e in self._accepted}}
        now = {k: v for k, v in log.latest_settings(entries).items() if k.startswith("identity.")}
        now |= self._settings | {f"identity.{part}": item for part, item in versions.items()}
        return {
            "identity": merge_identities(identity, kept_parts),
            "settings": log.append_changes(entries, step, now),
        }

    def _record_first_batch(self, name: str, batch: Any) -> None:
        """Add a stream's first batch to the stored identity."""
        facts = self._description.streams[name].facts(batch)
        self._stored["identity"] = merge_identities(self._stored["identity"], {name: facts})
        self._unread.discard(name)
        if name == "train" or not self._unread:
            with contextlib.suppress(CheckpointError):  # The next save reports an outage.
                self._write(self._stored)

    def _write(self, document: dict[str, Any]) -> None:
        """Write `job.json`, after checking that this worker may still write to the run."""
        self._stored = document
        with wrap_storage_errors(self._run, "write to"):
            self._guard()
            self._run.write_json(layout.JOB, document)
