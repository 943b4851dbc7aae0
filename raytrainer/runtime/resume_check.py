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
from raytrainer.distributed.strategy import optimized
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
_as_left: dict[str, Identity] = {}


class JobDescription:
    """What a worker knows of its job before anything is sharded, restored or trained."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        frozen: Mapping[str, nn.Module],
        feeds: Mapping[str, StepLoader],
        data: Mapping[str, Any],
    ) -> None:
        assert job.resuming is not None
        self.job, self.resuming, self.feeds = job, job.resuming, feeds
        self._data = data
        steps = training_steps(job.learner, validates=len(feeds) > 1)
        self._describe_learner = partial(learner_identity, job.learner, steps, model, frozen)
        self._learner = self._describe_learner()
        trained = [plain_name(name) for name, p in model.named_parameters() if p.requires_grad]
        schedulers = {
            f"{p.name} scheduler's code".strip(): p.scheduler for p in phases_of(job.learner)
        }
        self.settings = (
            dict(job.resuming.settings)
            | {"the set of trained parameters": digest(trained)}
            | {"the pretrained model": digest(pretrained_name(model))}
            | {"the order of train": describe_order(data["train"])}
            | {"the list of validation sets": digest(sorted(feeds))}
            | code_facts(schedulers | {"loop": job.plan.loop, "backward": job.learner.backward})
        )
        self.streams = {
            name: first for name, feed in feeds.items() if (first := FirstBatch.for_loader(feed))
        }
        self.is_identified = False  # The stored run has an identity, which has been compared.
        self.trained_run: str | None = None  # The run's id, once rank 0 has begun to train it.

    def identity(self) -> Identity:
        """Return all facts that need no pass over the data."""
        run = {
            "seed": self.job.plan.seed,
            "batch size": self.feeds["train"].batch_size,
            "resume_from": self.resuming.source,
        }
        data = {name: self.data_facts(name) for name in self.feeds}
        return {**self._learner, "run": run, **data}

    def data_facts(self, name: str) -> Facts:
        return data_facts(self.feeds[name], self._data[name], load_samples=self.resuming.is_named)

    def remember(self) -> None:
        """After a fit on the caller's own objects, note what it has made of them."""
        if (run := self.trained_run) is None:
            return
        plan = self.job.plan
        with contextlib.suppress(RuntimeError):  # The device may have failed.
            left = self._describe_learner()
            for name, feed in self.feeds.items():
                is_active = feed.source and (feed.source.epoch_aware or feed.source.has_own_order)
                if plan.callbacks or plan.loop or is_active:
                    left[name] = self.data_facts(name)
            for stream in self.streams.values():
                stream.record_advanced_state()
            _as_left.pop(run, None)
            _as_left[run] = left
            for old in list(_as_left)[:-_REMEMBERED_RUNS]:
                _as_left.pop(old, None)


class ResumeCheck:
    """One generation's dealings with the run's `job.json`, which only rank 0 reads and writes.

    `check` and `record` are collectives.
    """

    def __init__(
        self,
        built: JobDescription,
        state: TrainState,
        run: Files,
        cut: BatchSplitter,
        faults: ErrorSync,
        guard: Callable[[], None],
        outbox: EventBuffer,
    ) -> None:
        self._built, self._state, self._run, self._cut = built, state, run, cut
        self._faults, self._guard, self._outbox = faults, guard, outbox
        self._stored: dict[str, Any] = {}  # `job.json`.
        self._about: dict[str, Any] = {}  # `run.json`, as the last call left it.
        self._manifest: dict[str, Any] | None = None  # The newest checkpoint's.
        self._identity: Identity | None = None  # To record, once it has been checked.
        self._settings: Facts = {}
        self._accepted: list[Difference] = []
        self._rereadings: dict[str, list[Facts]] = {}
        self._is_over = False
        self._unread: set[str] = set()  # The validation streams whose first batch is yet to come.

    def check(self) -> None:
        """Refuse another job's run. Call this while the state is as it was built."""
        names = self._faults.broadcast_result(self._open)
        streams = {name: self._built.streams[name] for name in names if name in self._built.streams}
        firsts = {name: stream.read(self._cut) for name, stream in streams.items()}
        doubtful = self._faults.broadcast_result(partial(self._doubtful, firsts))
        again = {
            name: streams[name].read_repeatable(self._cut) for name in doubtful if name in streams
        }
        self._built.is_identified = self._faults.broadcast_result(
            partial(self._decide, {name: again.get(name, {}) for name in doubtful})
        )

    def record(self, is_starting: bool) -> None:
        """Store the job, now that nothing has refused it, and watch for streams' first batches."""
        self._faults.broadcast_result(partial(self._record, is_starting))

    def _open(self) -> list[str]:
        """Read what is stored. Return the streams whose first batch can be compared now."""
        built, optimization = self._built, self._state.optimization
        self._identity, names = built.identity(), optimization.names
        updated = sorted(plain_name(names[id(p)]) for p in optimized(optimization.optimizers))
        self._settings = built.settings | log.setting_facts(optimization.described())
        self._settings["the set of optimized parameters"] = digest(updated)
        with wrap_storage_errors(self._run, "read"):
            self._about = layout.read_run(self._run)
            newest = CheckpointStore(self._run).newest()
            # A run that never got to store a result belongs to nobody.
            if newest or self._about.get("steps"):
                self._stored = self._run.read_json(layout.JOB)
        self._manifest = manifest_of(newest) if newest else None
        self._is_over = self._has_ended()
        known = self._stored.get("identity", {})
        return [
            name
            for name in built.streams
            if any(FirstBatch.NAME in fact for fact in known.get(name, ()))
            and (name != "train" or self._is_over)
        ]

    def _has_ended(self) -> bool:
        if (at := self._manifest) is None:
            return False
        plan = self._built.job.plan
        if at["epochs_done"] >= (plan.epochs or inf) or at["step"] >= (plan.max_steps or inf):
            return True
        changed = log.changed_settings(
            log.latest_settings(self._stored.get("settings", [])), self._settings
        )
        same_rule = all(each.name not in log.STOPPING_SETTINGS for each in changed)
        return same_rule and self._about.get("status") == "early_stopped"

    def _differences(self) -> list[Difference]:
        assert self._identity is not None
        stored, left = self._stored.get("identity", {}), _as_left.get(self._about.get("id", ""), {})
        found = [
            each
            for each in differences(stored, self._identity)
            if (fact := left.get(each.part, {}).get(each.name)) is None
            or not facts_match(fact, each.now)
        ]
        if (
            self._manifest and self._manifest["left_out"]
        ):  # Loading it names the weight that differs.
            found = [each for each in found if not each.name.startswith(FROZEN_WEIGHTS)]
        if not self._is_over:  # A branch may be resumed by its name alone.
            found = [each for each in found if each.now != NO_SOURCE]
        gone = [name for name in stored if name.startswith("valid") and name not in self._identity]
        if gone and len(self._built.feeds) > 1:
            found += [Difference(name, "this set", "given", "missing") for name in gone]
        return found

    def _doubtful(self, firsts: Identity) -> list[str]:
        """Return the data that differs, which it may do whenever it is read."""
        assert self._identity is not None
        self._identity = merge_identities(self._identity, firsts)
        return sorted({each.part for each in self._differences()} & self._built.feeds.keys())

    def _decide(self, firsts: Identity) -> bool:
        """Raise if the run is another job's. Return whether it has an identity."""
        built, name = self._built, self._run.name
        found = [each for each in self._differences() if self._repeats(each, firsts)]
        self._accepted = found
        if built.resuming.accepts_changes or not self._stored:
            return bool(self._stored)
        if self._about.get("failed_in_code"):
            found = [each for each in found if each.part != CODE_PART]
        if found:
            what = f"The run {name!r} belongs to another job"
            is_drawn = (each.part in built.feeds or "sums" in str(each.now) for each in found)
            if all(is_drawn):
                what += ", or this is drawn or split without a seed"
            raise mismatch_error(what, found, "continue it anyway")
        if (self._is_over or self._manifest is None) and (found := self._unmet_settings()):
            what = f"The run {name!r} is over, and was trained with other settings"
            then = "take it as it is" if self._manifest else "replace its record"
            raise mismatch_error(what, found, then)
        return True

    def _repeats(self, difference: Difference, firsts: Identity) -> bool:
        """Return whether the data gives that fact every time. Augmentation may well agree twice."""
        part, name = difference.part, difference.name
        if part not in firsts:
            return True
        if FirstBatch.NAME in name:
            return facts_match(firsts[part].get(name, {}), difference.now)
        if part not in self._rereadings:
            deadline, readings = (
                time.monotonic() + _REREADING_SECONDS,
                [self._built.data_facts(part)],
            )
            while len(readings) < _REREADINGS and time.monotonic() < deadline:
                readings.append(self._built.data_facts(part))
            self._rereadings[part] = readings
        return all(
            facts_match(each.get(name, {}), difference.now) for each in self._rereadings[part]
        )

    def _unmet_settings(self) -> list[Difference]:
        """Return what this call asks for that the stored result does not have."""
        entries, plan, at = self._stored["settings"], self._built.job.plan, self._manifest
        entries = log.entries_before(entries, at["step"]) if at else entries
        # A script that trains in stages calls each again when it is restarted.
        if not all(
            log.changes_affecting_model(each, self._settings)
            for each in log.settings_history(entries)
        ):
            return []
        beyond = at and (at["epoch"] > (plan.epochs or inf) or at["step"] > (plan.max_steps or inf))
        besides = log.STOPPING_SETTINGS if beyond else (*log.STOPPING_SETTINGS, *log.LIMIT_SETTINGS)
        return log.changes_affecting_model(log.latest_settings(entries), self._settings, besides)

    def _record(self, is_starting: bool) -> None:
        if self._identity is None and is_starting:  # A worker was lost right after the check.
            self._open()
            self._accepted = self._differences()
        if self._identity is None:  # An earlier generation has checked and recorded it.
            with wrap_storage_errors(self._run, "read"):
                self._stored = self._run.read_json(layout.JOB)
        elif self._is_over and not (self._accepted and self._about.get("failed_in_code")):
            return
        else:
            self._write(self._updated(self._identity))
            self._built.trained_run = self._about.get("id")
        known = self._stored.get("identity", {})
        for name in self._built.streams if self._stored else ():
            if not any(FirstBatch.NAME in fact for fact in known.get(name, ())):
                self._unread |= {name} - {"train"}
                self._built.feeds[name].on_first_batch = partial(self._note_first, name)

    def _updated(self, identity: Identity) -> dict[str, Any]:
        step, stored = self._state.position.step, self._stored.get("identity", {})
        entries = log.entries_before(self._stored.get("settings", []), step)
        changed = [
            *self._accepted,
            *log.changed_settings(log.latest_settings(entries), self._settings),
        ]
        if changed and entries:
            self._outbox.note(f"Changed after step {step:,}: {format_differences(changed)}")
        replaced = {each.part for each in self._accepted}
        if self._built.resuming.accepts_changes:  # Its first batch was not compared.
            replaced.add("train")
        kept = {part: facts for part, facts in stored.items() if part not in replaced}
        versions = {part: digest(identity.get(part)) for part in {e.part for e in self._accepted}}
        now = {k: v for k, v in log.latest_settings(entries).items() if k.startswith("identity.")}
        now |= self._settings | {f"identity.{part}": each for part, each in versions.items()}
        return {
            "identity": merge_identities(identity, kept),
            "settings": log.append_changes(entries, step, now),
        }

    def _note_first(self, name: str, batch: Any) -> None:
        facts = self._built.streams[name].facts(batch)
        self._stored["identity"] = merge_identities(self._stored["identity"], {name: facts})
        self._unread.discard(name)
        if name == "train" or not self._unread:
            with contextlib.suppress(CheckpointError):  # The next save reports an outage.
                self._write(self._stored)

    def _write(self, document: dict[str, Any]) -> None:
        self._stored = document
        with wrap_storage_errors(self._run, "write to"):
            self._guard()
            self._run.write_json(layout.JOB, document)
