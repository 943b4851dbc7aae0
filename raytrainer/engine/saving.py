"""A replica's way into a checkpoint, and back. Only worker 0 touches the storage."""

from __future__ import annotations

from functools import partial
from typing import Any

from raytrainer.checkpoint import snapshot
from raytrainer.checkpoint.store import (
    MANIFEST,
    CheckpointStore,
    StoredCheckpoint,
    is_damage,
    open_checkpoint,
)
from raytrainer.checkpoint.writer import Writer
from raytrainer.engine.replica import Replica, State
from raytrainer.engine.site import Site
from raytrainer.errors import CheckpointError
from raytrainer.metrics.events import CheckpointSaved
from raytrainer.text import redact


class Saver:
    def __init__(self, site: Site) -> None:
        assert site.job.files is not None
        self.site = site
        self._settings = site.plan.checkpoints
        self._store = CheckpointStore(site.link.reach(site.job.files))
        self._writer = Writer(
            self._store, self._settings.keep if self._settings else (), site.link.guard
        )
        self.saved = 0  # The progress of the newest checkpoint, also one still being written.
        self.folder: str | None = None

    @property
    def error(self) -> Exception | None:
        return self._writer.error

    def save(self, replica: Replica) -> None:
        """Every worker calls this. Training waits only for worker 0 to copy the state."""
        if self._settings is None or self.saved == replica.position.progress:
            return
        self.saved = replica.position.progress
        state = replica.capture()
        if self.site.group.rank != 0:
            return
        self.wait()  # One copy in memory at a time.
        if self.error is not None:
            return
        raw, weights = state.pop("weights"), replica.weights()
        state["raw"] = {name: raw[name] for name in state["ema"]}
        left_out = self._never_trained(replica) if self._settings.weights == "trainable" else []
        weights = {name: value for name, value in weights.items() if name not in left_out}
        at, row = replica.position, replica.history[-1] if replica.history else {}
        about = {
            "step": at.step,
            "epoch": at.last_epoch,
            "epochs_done": at.epoch,
            "progress": at.progress,
            "metrics": dict(row) if row.get("step") == at.step else {},
            "left_out": sorted(left_out),
            "other_weights": not all(map(snapshot.is_plain, weights.values())),
        }
        # The steps before a checkpoint are never done again, so their record must be stored first.
        record = partial(self.site.outbox.flush, durable=True)
        self._writer.submit(snapshot.encode(weights, state), about, record, self._announce)

    def wait(self) -> None:
        left = self.site.pulse.enter("waiting")
        self._writer.wait()
        self.site.pulse.enter(left)

    def newest_progress(self) -> int:
        self.wait()
        whole = [c for c in self._store.whole() if c._files.name not in self._writer.damaged]
        return int(whole[-1]._manifest["progress"]) if whole else 0

    def load(self, replica: Replica) -> State | None:
        """The run's newest sound checkpoint, else the one to branch from, else nothing."""
        self.wait()
        site, damage = self.site, None
        for name in reversed(self._store.folders()):
            folder = self._store.files / name
            try:
                if folder.exists(MANIFEST):
                    state = self._read(replica, open_checkpoint(folder), branch=False)
                    self.folder = name
                    return state
            except CheckpointError as error:
                if not is_damage(error):
                    raise
                damage = damage or error
                self._writer.damaged.add(name)
                site.outbox.note(f"{error}. Trying the checkpoint before it.", "WARNING")
        if damage is not None:
            raise CheckpointError(f"{damage}, and the run has no sound checkpoint before it")
        if site.job.start_from is None:
            return None
        return self._read(
            replica, open_checkpoint(site.link.reach(site.job.start_from)), branch=True
        )

    def _read(self, replica: Replica, checkpoint: StoredCheckpoint, *, branch: bool) -> State:
        weights, state = snapshot.decode(checkpoint)
        raw: dict[str, Any] = state.pop("raw")
        state |= {"weights": weights, "left_out": checkpoint._manifest["left_out"]}
        replica.check(state, str(checkpoint._files), branch=branch)
        parameters = dict(self.site.model.named_parameters(remove_duplicate=False))
        by_id = {id(parameters[name]): value for name, value in raw.items()}
        weights.update({name: by_id[id(p)] for name, p in parameters.items() if id(p) in by_id})
        return state

    def _never_trained(self, replica: Replica) -> set[str]:
        parameters = dict(self.site.model.named_parameters(remove_duplicate=False))
        trained = {id(parameters[name]) for name in replica.ever_trained}
        return {name for name, parameter in parameters.items() if id(parameter) not in trained}

    def _announce(self, checkpoint: StoredCheckpoint) -> None:
        self.folder = checkpoint._files.name
        path = redact(checkpoint.path)
        self.site.outbox.announce(
            CheckpointSaved(step=checkpoint.step, epoch=checkpoint.epoch, path=path)
        )
