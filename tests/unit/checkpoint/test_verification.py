"""The ranks divide the checksums of a resume, and a read that progresses is no stall."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import block_models
import helpers
import pytest
from thread_group import run_ranks
from thread_processes import current_process

import raytrainer as rt
from raytrainer.checkpoint.contents import files_to_read
from raytrainer.checkpoint.store import manifest_of, open_checkpoint
from raytrainer.checkpoint.verification import sync_verification
from raytrainer.distributed import read_sync
from raytrainer.serialization import safetensors_io
from raytrainer.storage.files import Files
from raytrainer.storage.read_progress import report_read_progress
from raytrainer.tracking import timers


def fit(trainer, steps, **settings):
    settings = {"name": "r", "workers": 3, "strategy": "fsdp", **settings}
    return trainer(max_steps=steps, **settings).fit(block_models.learner(), helpers.loader())


def record_hashes(monkeypatch):
    """Return a list that gets the worker and the file's name whenever a worker hashes a file."""
    hashed, sha256 = [], Files.sha256

    def record(folder, name):
        if (process := current_process()) and process.name != "driver":
            hashed.append((process, name))
        return sha256(folder, name)

    monkeypatch.setattr(Files, "sha256", record)
    return hashed


def test_each_file_is_hashed_once_and_every_rank_hashes_some(trainer, monkeypatch):
    folder, hashed = Path(fit(trainer, 1).checkpoint_path), record_hashes(monkeypatch)
    names = sorted(path.name for path in folder.iterdir() if path.name != "manifest.json")
    fit(trainer, 2)
    assert sorted(name for _, name in hashed) == names
    assert len({worker for worker, _ in hashed}) == 3


def test_ranks_divide_the_checksums_of_initial_weights_too(trainer, monkeypatch):
    folder, hashed = Path(fit(trainer, 1).checkpoint_path), record_hashes(monkeypatch)
    runner = trainer(max_steps=1, workers=3, strategy="fsdp")
    runner.fit(block_models.learner(init=folder), helpers.loader())
    assert sorted(name for _, name in hashed) == sorted(p.name for p in folder.glob("model-*"))
    assert len({worker for worker, _ in hashed}) == 3
    damaged = folder / hashed[-1][1]
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    with pytest.raises(rt.CheckpointError, match=f"{damaged.name} is damaged: its checksum"):
        trainer(workers=3, strategy="fsdp").fit(block_models.learner(init=folder), helpers.loader())


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_long_read_that_progresses_is_no_stall(trainer, monkeypatch, workers, strategy):
    """Each read from storage takes 100 s on the clock by which the workers time an activity."""
    settings = {"workers": workers, "strategy": strategy}
    fit(trainer, 1, **settings)
    now, gaps, switch, with_retries = [0.0], [], timers.ActivityTimer._switch, Files.with_retries

    def slow(self, operation, **options):
        now[0] += 100 * ("read_range" in getattr(operation, "__qualname__", ""))
        return with_retries(self, operation, **options)

    def record(timer, activity):
        if timer.activity == "starting":
            gaps.append(now[0] - timer.since)
        return switch(timer, activity)

    monkeypatch.setattr(timers, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(timers.ActivityTimer, "_switch", record)
    monkeypatch.setattr(Files, "with_retries", slow)
    monkeypatch.setattr(safetensors_io, "_READ_AHEAD_BYTES", 1)
    fit(trainer, 2, **settings)
    assert now[0] > 3 * rt.Recovery().start_seconds
    assert max(gaps) < rt.Recovery().start_seconds


@pytest.fixture
def copies(trainer, tmp_path):
    """Return two copies of a sharded checkpoint."""
    first = Path(fit(trainer, 1, workers=2).checkpoint_path)
    return first, shutil.copytree(first, tmp_path / "copy")


def verify(*paths):
    """Verify on a rank for each path. Return which ranks may read their path, and the errors."""
    manifest = manifest_of(open_checkpoint(Files.at(paths[0])))

    def main(group):
        folder = Files.at(paths[group.rank])
        return sync_verification(group, folder, manifest, files_to_read(manifest))

    verdicts = run_ranks(len(paths), main)
    return [v.folder is not None for v in verdicts], [str(v.error) for v in verdicts if v.error]


def test_no_rank_reads_a_damaged_copy_whichever_rank_hashes_the_file(copies, tmp_path):
    sound, damaged = copies
    assert verify(sound, damaged, tmp_path / "absent") == ([True, True, False], [])
    for path in sorted(set(damaged.iterdir()) - {damaged / "manifest.json"}):
        path.write_bytes((sound / path.name).read_bytes()[:-1] + b"?")
        assert verify(sound, damaged, sound, damaged) == ([True, False, True, False], [])
        message = f"{path} is damaged: its checksum is wrong"
        assert verify(damaged, sound, damaged) == ([False, True, False], [message])
        shutil.copy(sound / path.name, path)


def test_one_ranks_failed_read_does_not_condemn_the_checkpoint(copies, monkeypatch):
    size = Files.size

    def missing_on_rank_1(folder, name):
        if current_process().name == "rank 1":
            raise FileNotFoundError(name)
        return size(folder, name)

    monkeypatch.setattr(Files, "size", missing_on_rank_1)
    assert verify(copies[0], copies[0]) == ([True, False], [])


def test_waiting_rank_starts_a_new_collective_whenever_a_read_advances(monkeypatch):
    monkeypatch.setattr(read_sync, "_INTERVAL_SECONDS", 0)

    def main(group):
        all_reduce, rounds = group.all_reduce_object, []
        group.all_reduce_object = lambda *arguments: rounds.append(1) or all_reduce(*arguments)
        with read_sync.sync_reads(group):
            for _ in range(3 * group.rank):
                report_read_progress()
        return len(rounds)

    assert run_ranks(3, main) == [7, 7, 7]
