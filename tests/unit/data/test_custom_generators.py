"""Tests that generators in the user's objects are seeded for each microbatch, like global ones."""

import pickle
import random

import custom_objects
import helpers
import numpy as np
import pytest
import torch
from cases.custom_generators import (
    GENERATORS,
    LOADERS,
    QUICK_LEARNERS,
    QUICK_RESUMES,
    SLOW_LOADERS,
    NoisyLinear,
    assert_drawing_step_resumes,
    assert_draws_are_distinct,
    assert_resume_draws_the_same,
    closure,
    draw,
    drawing,
    load_two_epochs,
)
from custom_objects import Passing
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.saved_position import LoaderState


@pytest.mark.parametrize("kind", [case for case in LOADERS if case not in SLOW_LOADERS])
def test_every_sample_gets_its_own_draw_on_two_ranks(kind):
    assert_draws_are_distinct(kind)


@pytest.mark.parametrize(("kind", "stop"), QUICK_RESUMES)
def test_resume_draws_what_the_unbroken_run_does(trainer, kind, stop):
    assert_resume_draws_the_same(trainer, kind, stop)


def test_loader_state_from_before_seeding_keeps_its_position():
    def new_loader():
        pairs = torch.utils.data.StackDataset(range(16), drawing())
        return make_loader("train", Passing(pairs, 4), 0, True)

    resumed = new_loader()
    resumed.restore_state(LoaderState(batch_digests={0: 123, 1: 456}))
    (microbatch,) = next(resumed.open(0, 2, BatchSplitter())).microbatches
    assert microbatch.batch[0].tolist() == [8, 9, 10, 11]
    other = new_loader()
    other.restore_state(LoaderState(batch_digests={0: 123, 1: 456}, seeded=True))
    with pytest.raises(rt.ConfigError, match="does not give the batches"):
        other.seek(0, 2, BatchSplitter())


@pytest.mark.parametrize("kind", GENERATORS)
def test_draws_depend_on_the_generators_seed_and_the_runs(kind):
    def draws(generator_seed, run_seed):
        return load_two_epochs(DataLoader(drawing(generator_seed, kind), 4), seed=run_seed)

    assert draws(0, 0) == draws(0, 0)
    assert len({*draws(0, 0), *draws(1, 0), *draws(0, 1)}) == 3 * 32


def test_two_generators_with_one_seed_draw_independently():
    pairs = DataLoader(torch.utils.data.StackDataset(drawing(), drawing()), 4, collate_fn=np.ravel)
    assert len(set(load_two_epochs(pairs))) == 64


def test_loader_processes_draw_what_the_rank_itself_would():
    assert load_two_epochs(LOADERS["processes"]()) == load_two_epochs(LOADERS["numpy"]())


@pytest.mark.parametrize("kind", QUICK_LEARNERS)
def test_step_with_its_own_generator_resumes(trainer, kind):
    assert_drawing_step_resumes(trainer, kind)


def test_deterministic_workers_draw_what_one_process_does(trainer):
    def fit(workers):
        pairs = torch.utils.data.StackDataset(helpers.regression(16), drawing())
        inner = closure()
        learner = helpers.learner(
            model=NoisyLinear,
            step=lambda model, batch: inner(model, batch[0]) * batch[1].mean(),
            micro_batch_size=2,
        )
        return trainer(workers=workers, deterministic=True).fit(learner, DataLoader(pairs, 8))

    helpers.assert_same_bits(fit(2).model, fit(0).model)


@pytest.mark.parametrize("loader_class", [DataLoader, Passing])
def test_fit_leaves_the_generators_unchanged(trainer, loader_class):
    data, model, generator = loader_class(drawing(), 4), NoisyLinear(), random.Random(0)

    def states():
        return pickle.dumps([data.dataset, model.generator.get_state().tolist(), generator])

    def step(model, batch):
        return model(batch.float()).sum() * draw(generator)

    before = states()
    trainer(max_steps=2, validate_every=rt.Every(steps=1)).fit(
        helpers.learner(model=model, step=step), data, data
    )
    assert states() == before


def test_stream_keeps_its_order_when_the_step_shares_its_generator(trainer):
    stream = custom_objects.Drawing()
    generator = stream.generator

    def step(model, batch):
        return helpers.mse(model, batch).loss + 0 * draw(generator)

    result = trainer(epochs=2).fit(helpers.learner(step=step), DataLoader(stream, 8))
    helpers.assert_close(
        result.model, helpers.plain_loop(DataLoader(custom_objects.Drawing(), 8), epochs=2)
    )
