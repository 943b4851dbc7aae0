"""Tests samplers that set attributes of their dataset for each batch, against the plain loop."""

import itertools

import helpers
import pytest
from cases.sampler_side_effects import (
    QUICK_RESUMES,
    SETTERS,
    Scaled,
    SettingSampler,
    assert_processes_receive_settings,
    assert_settings_survive_resume,
    loader,
    plain_samples,
)
from custom_objects import seen_by
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter


def load_two_epochs(data, splitter):
    """Return the samples of one rank in two epochs, reading each step twice as a retry does."""
    rank_loader, samples = make_loader("train", data, 0, True), []
    for epoch, start in itertools.product(range(2), range(0, 4, splitter.batches_per_step)):
        first, again = (next(rank_loader.open(epoch, start, splitter)) for _ in range(2))
        values = [
            [v for microbatch in step_batch.microbatches for v in microbatch.batch.tolist()]
            for step_batch in (first, again)
        ]
        assert values[0] == values[1]
        samples += values[0]
        rank_loader.advance(first.num_batches)
    rank_loader.close()
    return samples


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("kind", SETTERS)
def test_each_rank_loads_a_batch_under_that_batchs_setting(kind, batches):
    expected = plain_samples(loader(kind))
    for rank in range(2):
        share = [value for index, value in enumerate(expected) if index % 4 // 2 == rank]
        assert load_two_epochs(loader(kind), BatchSplitter(rank, 2, batches)) == share


@pytest.mark.parametrize("kind", ["replaced part"])
def test_loader_processes_receive_the_settings(trainer, kind):
    assert_processes_receive_settings(trainer, kind)


@pytest.mark.parametrize(("kind", "stop", "fresh"), QUICK_RESUMES)
def test_settings_hold_through_a_resume(trainer, kind, stop, fresh):
    assert_settings_survive_resume(trainer, kind, stop, fresh)


def test_last_setting_of_an_index_sampler_applies_to_the_batch(trainer):
    def data():
        dataset = Scaled()
        return DataLoader(dataset, 4, sampler=SettingSampler(dataset, SETTERS["attribute"], None))

    assert seen_by(trainer(epochs=2), data(), grad_accumulation=2)[0] == plain_samples(data())


def test_batch_is_loaded_before_the_next_is_sampled(trainer, monkeypatch):
    def set_global(dataset, number):
        monkeypatch.setattr("cases.sampler_side_effects.SCALE", number + 2)

    data = DataLoader(Scaled(), batch_sampler=SettingSampler(None, set_global))
    assert seen_by(trainer(epochs=2), data)[0] == plain_samples(data)


def test_validation_on_a_shared_dataset_keeps_the_training_setting(trainer):
    def step(model, batch):
        seen.extend(batch.tolist() if model.training else ())
        return model.weight.sum()

    seen, train = [], loader("attribute")
    sampler = SettingSampler(train.dataset.dataset, SETTERS["cumulative"])
    valid = DataLoader(train.dataset, batch_sampler=sampler)
    trainer(epochs=2, validate_every=rt.Every(steps=1)).fit(
        helpers.learner(step=step), train, valid
    )
    assert seen == plain_samples(loader("attribute"))


def test_two_workers_train_like_the_plain_loop(trainer):
    def step(model, batch):
        return model(batch[:, None].expand(-1, 4) / 200).square().mean()

    result = trainer(workers=2, epochs=2).fit(helpers.learner(step=step), loader("attribute"))
    helpers.assert_close(result.model, helpers.plain_loop(loader("attribute"), step=step, epochs=2))
