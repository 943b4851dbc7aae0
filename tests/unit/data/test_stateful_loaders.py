"""Tests resuming data that has state. The oracle is the unbroken run.

A checkpoint holds the data's numbers and `state_dict`s. All other state is rebuilt by a replay.
"""

import itertools
import os
import random

import helpers
import numpy as np
import pytest
import torch
from cases.stateful_loaders import (
    QUICK_AUGMENTED,
    QUICK_RANDOMLY_SEEDED,
    QUICK_STATEFUL_DATA,
    STATEFUL_DATA,
    Calling,
    Endless,
    as_in_a_new_process,
    assert_augmented_data_resumes,
    assert_random_seed_resumes,
    assert_state_is_replayed,
    noisy,
    until,
)
from custom_objects import Again, seen_by
from torch.utils.data import DataLoader, IterableDataset, Sampler

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.saved_position import LoaderState, SavedAttribute
from raytrainer.data.resume.source import ResumeOptions
from raytrainer.introspection.value_state import digest


@pytest.mark.parametrize("kind", QUICK_STATEFUL_DATA)
def test_state_that_is_not_stored_is_replayed_exactly(trainer, tmp_path, kind):
    assert_state_is_replayed(trainer, tmp_path, kind)


@pytest.mark.parametrize("split", [False, True], ids=["stream", "shards"])
def test_closure_of_a_lost_worker_is_replayed(trainer, tmp_path, split):
    def data():
        batches, generator = list(helpers.loader(24, 4)), random.Random(0)

        def shuffled():
            generator.shuffle(batches)
            return batches

        if split:
            return rt.Shards(lambda shard: shuffled()[shard.rank :: 2])
        return rt.WholeBatches(Again(shuffled))

    def fit(*callbacks):
        run_trainer = trainer(workers=2, epochs=3, callbacks=callbacks)
        return run_trainer.fit(helpers.learner(grad_accumulation=1 if split else 2), data)

    result = fit(helpers.At(5, lambda _: helpers.once(tmp_path / "died") and os._exit(1), rank=0))
    assert ((tmp_path / "died").exists(), "may repeat" in str(result.warnings)) == (True, False)
    helpers.assert_same_bits(result.model, fit().model)


def test_resume_with_advanced_globals_is_refused(trainer):
    seen_by(trainer(name="r", epochs=2), as_in_a_new_process("global number"))
    with pytest.raises(rt.ConfigError, match="use a new process"):
        seen_by(trainer(name="r", epochs=3), STATEFUL_DATA["global number"]())


@pytest.mark.parametrize("workers", [0, 2])
def test_loader_with_one_endless_iterator_has_the_plain_loops_epochs(trainer, workers):
    result = trainer(workers=workers, epochs=2).fit(
        helpers.learner(),
        lambda: Endless(helpers.regression(), 8),
        lambda: Endless(helpers.regression(), 8),
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), epochs=2))


class Gated(IterableDataset):
    """Copies a token from the environment into its attributes, as text, bytes and keys."""

    reads = 0

    def __iter__(self):
        token = os.environ["GATE"]
        self.hf_token, self.raw, self.login = token, token.encode(), [("user", token)]
        self.by_name, self.parts = {token: 1}, {token: Gated()}
        self.parts[token].reads = self.reads = self.reads + 1
        return iter(range(12 * self.reads, 12 * self.reads + 12))


@pytest.mark.parametrize("stop", [3, 4])
def test_text_attributes_are_neither_stored_nor_restored(trainer, tmp_path, monkeypatch, stop):
    def saved_loader_state(name, token):
        monkeypatch.setenv("GATE", token)
        seen_by(trainer(name=name, **until(stop)), DataLoader(Gated(), 4))
        assert token.encode() not in helpers.stored_bytes(tmp_path / "runs")
        state = max((tmp_path / "runs" / name).glob("checkpoints/step-*/state.json")).read_text()
        return state[state.index('"bookmarks"') : state.index('"seeded"')]

    assert saved_loader_state("r", "open-sesame") == saved_loader_state(
        "other", "abracadabra"
    )  # No digest either.
    seen, result = seen_by(trainer(name="r", epochs=3), DataLoader(stream := Gated(), 4))
    assert (seen, result.warnings) == (list(range(12 + 4 * stop, 48)), [])
    assert stream.hf_token == "abracadabra"


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("token", [None, "new-token"])
def test_token_stored_by_an_earlier_release_is_neither_restored_nor_kept(start, token):
    def stored(value):
        return SavedAttribute(
            digest(token), digest(value), digest(value), [type(value).__name__, value]
        )

    stream = Calling(lambda: range(12))
    stream.hf_token = stream.login = token
    attributes = {
        "train.dataset.hf_token": stored("old-token"),
        "train.dataset.login": stored({"old-token": 1}),
        "train.dataset.parts['old-token'].reads": stored(2),
        "train.dataset.__iter__.<global>.PIN": stored(987654),
    }
    loader = make_loader("train", DataLoader(stream, 4), 0, True)
    loader.restore_state(LoaderState(attributes=attributes))
    next(loader.open(1, start, BatchSplitter()))
    loader.advance(1)
    assert stream.hf_token == stream.login == token
    saved = repr(loader.capture_state(1))
    assert [text for text in ("old-", "987654", str(digest("old-token"))) if text in saved] == []


def test_stateless_stream_is_not_replayed(trainer, tmp_path):
    class CountsReads(IterableDataset):
        def __init__(self, path):
            self.path = path

        def __iter__(self):
            for number in torch.randperm(12):
                with self.path.open("a") as file:
                    file.write("x")
                yield number

    # At an epoch's end, the run's first batch is read once more. Each stop reads a batch ahead.
    for stop, max_reads in ((6, 24), (8, 16), (9, 12)):
        (tmp_path / "passes").write_text("")
        seen_by(trainer(name="r", **until(stop)), DataLoader(CountsReads(tmp_path / "passes"), 4))
        assert len((tmp_path / "passes").read_text()) <= max_reads


def test_epoch_that_was_cut_short_is_replayed_only_that_far():
    def new_loader():
        numbers = itertools.count()
        return make_loader("train", DataLoader(Calling(lambda: numbers), 4), 0, True)

    first, second = new_loader(), new_loader()
    first.max_steps = 2  # As `check` sets it.
    for epoch in range(2):
        for step_batch in first.open_limited(epoch, 0, BatchSplitter()):
            first.advance(step_batch.num_batches)
    second.restore_state(first.capture_state(2))
    (microbatch,) = next(second.open(2, 0, BatchSplitter())).microbatches
    assert microbatch.batch.tolist() == [16, 17, 18, 19]


class Mixing(Sampler):
    """Chooses its indices by settings that a callback may change."""

    def __init__(self):
        self.mode, self.api_key, self.starts = "easy", "first", {"web": 0, "books": 6}

    def __iter__(self):
        return iter(range(self.starts["books"] + (self.mode == "hard"), 99)[:12])


def resume_after_change(trainer, action):
    """Apply `action` to the sampler, and resume. Return the next sample and the warnings."""
    for epochs in (1, 2):
        sampler = Mixing()
        steer = helpers.At(3, lambda _, sampler=sampler: action(sampler))
        data = DataLoader(range(99), 4, sampler=sampler)
        seen, result = seen_by(trainer(name="r", epochs=epochs, callbacks=[steer]), data)
    return seen[0], result.warnings


def test_numbers_that_a_callback_sets_in_a_dict_are_restored(trainer):
    assert resume_after_change(trainer, lambda sampler: sampler.starts.update(books=30)) == (30, [])


def test_credential_that_a_callback_renews_does_not_block_a_resume(trainer):
    assert resume_after_change(trainer, lambda sampler: setattr(sampler, "api_key", "second")) == (
        6,
        [],
    )


def test_other_text_that_a_callback_sets_is_refused(trainer):
    with pytest.raises(rt.ConfigError, match=r"sampler\.mode had been changed"):
        resume_after_change(trainer, lambda sampler: setattr(sampler, "mode", "hard"))


@pytest.mark.parametrize("kind", QUICK_RANDOMLY_SEEDED)
def test_order_with_a_randomly_drawn_seed_resumes(trainer, kind):
    assert_random_seed_resumes(trainer, kind)


@pytest.mark.parametrize("kind", QUICK_AUGMENTED)
def test_unseeded_augmentation_resumes_with_each_sample_once(trainer, kind):
    assert_augmented_data_resumes(trainer, kind)


@pytest.mark.parametrize("waiver", [{"exact_streams": False}, {"accepts_changes": True}])
def test_unseeded_order_is_refused_within_an_epoch_unless_waived(waiver):
    def new_loader(options):
        data = DataLoader(Calling(lambda: map(noisy, np.random.default_rng().permutation(99))), 9)
        return make_loader("train", data, 0, True, options)

    warnings, first = [], new_loader(ResumeOptions())
    next(first.open(0, 0, BatchSplitter()))
    first.advance(1)
    strict, lenient = (
        new_loader(ResumeOptions()),
        new_loader(ResumeOptions(warn=warnings.append, **waiver)),
    )
    for loader in (strict, lenient):
        loader.restore_state(first.capture_state(0))
    with pytest.raises(rt.ConfigError, match="seed its order"):
        strict.seek(0, 1, BatchSplitter())
    assert len(list(lenient.open(0, 1, BatchSplitter()))) == 10
    assert ["may repeat some samples" in warning for warning in warnings] == [True]


def lose_worker(rank, marker):
    """Return a callback that kills one rank after step 5, once."""
    return helpers.At(5, lambda _: helpers.once(marker) and os._exit(1), rank=rank)


@pytest.mark.parametrize(("lost", "seed"), [(0, "none"), (1, "the process's id")])
def test_lost_worker_with_an_unrepeatable_order_stops_and_saves_the_run(
    trainer, tmp_path, lost, seed
):
    def shuffled(shard):
        samples = list(helpers.regression(192))[shard.rank :: shard.world_size]
        random.Random(None if seed == "none" else helpers.process_id()).shuffle(samples)
        return DataLoader(samples, 8)

    def fit(*callbacks, **settings):
        run_trainer = trainer(name="r", workers=2, callbacks=callbacks, **settings)
        return run_trainer.fit(helpers.learner(), rt.Shards(shuffled))

    with pytest.raises(rt.ConfigError, match=r"after a change of workers.*seed its order"):
        fit(lose_worker(lost, tmp_path / "died"))
    assert [checkpoint.step for checkpoint in rt.open_run(tmp_path / "runs/r").checkpoints] == [5]
    if seed == "none":
        with pytest.raises(rt.ConfigError, match="seed its order"):
            fit()
        result = fit(recovery=rt.Recovery(exact_streams=False))
        assert (result.steps, "may repeat some samples" in str(result.warnings)) == (12, True)


def test_lost_worker_with_unseeded_augmentation_continues_with_the_next_samples(trainer, tmp_path):
    def augmented(shard):
        """Return a shard. That of rank 0 has ended by the time its worker is lost."""
        labels = range(100, 132) if shard.rank else range(8)
        return DataLoader([(np.random.default_rng().random(4, np.float32), n) for n in labels], 4)

    def step(model, batch):
        notes.add(rt.context().step, *batch[1].tolist())
        return model(batch[0]).square().mean()

    notes = helpers.Notes(tmp_path / "notes")
    run_trainer = trainer(workers=2, callbacks=[lose_worker(0, tmp_path / "died")])
    result = run_trainer.fit(helpers.learner(step=step, batch_scope="local"), rt.Shards(augmented))
    assert (tmp_path / "died").exists()
    assert "may repeat" not in str(result.warnings)
    seen = sorted(label for row in set(map(tuple, notes.rows())) for label in row[1:])
    assert seen == [*range(8), *range(100, 132)]
