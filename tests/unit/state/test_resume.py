"""Tests that a stopped run resumes as if it had never stopped, or is refused with the reason."""

import errno
import shutil

import helpers
import pytest
import torch
from cases.resume import (
    assert_falls_back_after_damage,
    assert_resume_matches_the_unbroken_run,
    fit_full,
    full_learner,
    garbled,
    truncated,
)
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import raytrainer as rt
from raytrainer.storage.files import Files


@pytest.mark.parametrize(
    ("workers", "num_workers", "stop", "strategy"),
    [(2, 0, 3, "ddp"), (0, 0, 4, "ddp"), (0, 0, 5, "ddp"), (2, 0, 3, "zero1")],
)
def test_resume_matches_the_unbroken_run_bit_for_bit(trainer, workers, num_workers, stop, strategy):
    assert_resume_matches_the_unbroken_run(trainer, workers, num_workers, stop, strategy)


def test_resume_restores_the_loss_scale(trainer):
    learner = full_learner(precision="fp16", scheduler=None)
    unbroken = fit_full(trainer, learner=learner)
    assert any(rt.open_run(unbroken.path).steps()["skipped"].to_pylist()[:3])
    fit_full(trainer, learner=learner, name="r", stop=3)
    helpers.assert_same_bits(fit_full(trainer, learner=learner, name="r").model, unbroken.model)


def test_deterministic_run_may_change_its_workers_and_strategy(trainer):
    common = {"learner": full_learner(micro_batch_size=2), "deterministic": True}
    unbroken = fit_full(trainer, **common)
    fit_full(trainer, name="r", stop=2, workers=2, strategy="zero1", **common)
    fit_full(trainer, name="r", stop=5, workers=3, strategy="main", **common)
    resumed = fit_full(trainer, name="r", **common)
    helpers.assert_same_bits(resumed.model, unbroken.model)
    assert resumed.history == [pytest.approx(row) for row in unbroken.history]


def test_more_workers_take_the_remaining_samples_in_the_original_steps(trainer, tmp_path):
    def fit(notes, **settings):
        def step(model, batch):
            for sample in batch[0].tolist():
                notes.add(rt.context().step, sample)
            return model(torch.ones(1, 4)).sum()

        data = DataLoader(TensorDataset(torch.arange(24)), 4, shuffle=True)
        trainer(**settings).fit(helpers.learner(step=step), data)
        return sorted(notes.rows())

    unbroken = fit(helpers.Notes(tmp_path / "unbroken"))
    first = fit(
        helpers.Notes(tmp_path / "first"), name="r", workers=2, callbacks=[helpers.stop_at(2)]
    )
    rest = fit(helpers.Notes(tmp_path / "rest"), name="r", workers=3)
    assert (len(first), first + rest) == (8, unbroken)


def test_resume_restores_early_stopping_and_a_stopped_run_stays_stopped(trainer):
    def fit(epochs, **settings):
        learner = helpers.learner(valid_step=helpers.scripted([0.75, 0.4, 2.0, 1.5, 0.1]))
        rule = rt.EarlyStopping(patience=2)
        run_trainer = trainer(name="r", epochs=epochs, early_stopping=rule, **settings)
        return run_trainer.fit(learner, helpers.loader(), helpers.loader(2))

    events = helpers.Events()
    assert fit(3).status == "completed"
    for result in (fit(5), fit(5, progress=events)):
        assert (result.status, result.epochs, result.best_epoch) == ("early_stopped", 4, 2)
    assert not events.of(rt.StepsDone)


def test_new_learning_rate_applies_and_the_momentum_is_kept(trainer, tmp_path):
    def fit(lr, steps):
        learner = helpers.learner(optimizer=lambda m: torch.optim.SGD(m.parameters(), lr, 0.9))
        return trainer(name="r", max_steps=steps).fit(learner, helpers.loader(16, 2))

    fit(0.1, 5)
    result, rates = fit(0.01, 8), iter([0.1] * 5 + [0.01] * 3)
    optimizers = []

    def optimizer(model):
        optimizers.append(helpers.sgd(model))
        return optimizers[0]

    def set_rate(model):
        optimizers[0].param_groups[0]["lr"] = next(rates)

    expected = helpers.plain_loop(helpers.loader(16, 2), optimizer=optimizer, before=set_rate)
    helpers.assert_close(result.model, expected)
    assert "lr changes from 0.1 to 0.01" in (tmp_path / "runs/r/experiment.log").read_text()


def test_longer_run_stretches_its_schedule(trainer):
    fit_full(trainer, name="r", epochs=1)
    longer, unbroken = fit_full(trainer, name="r", epochs=3), fit_full(trainer, epochs=3)
    rates = [
        rt.open_run(result.path).steps()["lr"].to_pylist()[4:] for result in (longer, unbroken)
    ]
    assert (len(rates[0]), rates[0]) == (8, rates[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: nn.Linear(4, 3)}, r"shape of weight was \(2, 4\), and is now \(3, 4\)"),
        ({"samples": 30}, "data length was 22, and is now 30"),
        ({"batch_size": 4}, "batch size was 8, and is now 4"),
        ({"seed": 1}, "seed was 0, and is now 1"),
    ],
)
def test_incompatible_resume_is_refused_and_changes_no_file(trainer, tmp_path, change, message):
    def fit(epochs, model=helpers.linear, samples=22, batch_size=8, seed=0):
        run_trainer = trainer(name="r", epochs=epochs, seed=seed)
        run_trainer.fit(helpers.learner(model=model), helpers.loader(samples, batch_size))

    fit(1)
    before = helpers.file_contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=message):
        fit(2, **change)
    assert helpers.file_contents(tmp_path) == before


@pytest.mark.parametrize(
    ("file", "damage"), [("model.safetensors", truncated), ("manifest.json", garbled)]
)
def test_damaged_checkpoint_falls_back_to_the_previous_one(trainer, tmp_path, caplog, file, damage):
    assert_falls_back_after_damage(trainer, tmp_path, caplog, file, damage)


def test_checksum_detects_one_changed_byte(trainer, tmp_path):
    folder = tmp_path / trainer().fit(helpers.learner(), helpers.loader()).checkpoint_path
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(rt.CheckpointError, match="checksum"):
        rt.load_weights(helpers.linear(), folder)


def test_full_disk_keeps_the_previous_checkpoint(trainer, tmp_path, monkeypatch):
    write = Files.write

    def fill_up(files, name, data, **options):
        if files.name == "step-00000006" and name == "state.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(files, name, data, **options)

    monkeypatch.setattr(Files, "write", fill_up)
    run_trainer = trainer(name="r", epochs=3, checkpoints=rt.Checkpoints(keep=[rt.KeepLast(1)]))
    with pytest.raises(rt.CheckpointError, match=r"step-00000006.*No space"):
        run_trainer.fit(helpers.learner(), helpers.loader())
    saved = rt.load_weights(helpers.linear(), tmp_path / "runs/r")
    helpers.assert_close(saved, helpers.plain_loop(helpers.loader()))


def test_moved_run_resumes(trainer, tmp_path):
    fit_full(trainer, name="r", stop=3)
    shutil.move(tmp_path / "runs", tmp_path / "moved")
    resumed = fit_full(trainer, name="r", storage_path=tmp_path / "moved")
    helpers.assert_same_bits(resumed.model, fit_full(trainer).model)


def test_branch_leaves_its_source_untouched(trainer, tmp_path):
    keep_all = rt.Checkpoints(keep=[list])
    source = trainer(name="a", epochs=3, checkpoints=keep_all).fit(
        helpers.learner(), helpers.loader()
    )
    before, start = (
        helpers.file_contents(tmp_path / "runs/a"),
        rt.open_run(source.path).checkpoint(epoch=1),
    )
    branch = trainer(name="b", epochs=2).fit(helpers.learner(), helpers.loader(), resume_from=start)
    helpers.assert_close(branch.model, helpers.plain_loop(helpers.loader(), epochs=2))
    assert helpers.file_contents(tmp_path / "runs/a") == before
    again = trainer(name="b", epochs=3).fit(helpers.learner(), helpers.loader(), resume_from="gone")
    helpers.assert_same_bits(again.model, source.model)


class Stream(IterableDataset):
    """Records the number of each batch that it reads."""

    def __init__(self, notes):
        self.notes, self.next = notes, 0

    def __iter__(self):
        batches = list(helpers.loader(24, 4))
        while self.next < len(batches):
            self.next += 1
            self.notes.add(self.next)
            yield batches[self.next - 1]


class StatefulStream(Stream):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize(("stream_class", "first_read"), [(Stream, 1), (StatefulStream, 3)])
@pytest.mark.parametrize("wrap", [lambda s: rt.Shards(lambda _: s), lambda s: DataLoader(s, None)])
def test_stream_resumes_by_replay_or_by_its_state_dict(
    trainer, tmp_path, stream_class, first_read, wrap
):
    before, after = helpers.Notes(tmp_path / "before"), helpers.Notes(tmp_path / "after")
    trainer(name="r", callbacks=[helpers.stop_at(2)]).fit(
        helpers.learner(), wrap(stream_class(before))
    )
    result = trainer(name="r").fit(helpers.learner(), wrap(stream_class(after)))
    assert after.rows() == [(number,) for number in range(first_read, 7)]
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(24, 4)))


def test_shards_keep_their_worker_count_within_an_epoch(trainer):
    shards = rt.Shards(lambda shard: list(helpers.loader(24, 4))[shard.rank :: shard.world_size])
    trainer(name="r", workers=2, callbacks=[helpers.stop_at(1)]).fit(helpers.learner(), shards)
    with pytest.raises(rt.ConfigError, match="split for 2"):
        trainer(name="r", workers=3).fit(helpers.learner(), shards)
