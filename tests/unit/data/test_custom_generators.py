"""The generators of the user's objects are seeded for each microbatch, as the global ones are."""

import pickle
import random
from functools import partial

import custom_objects
import helpers
import numpy as np
import pytest
import torch
from custom_objects import seen_by
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.data.resume.loader_state import LoaderState

KINDS = {
    "numpy": np.random.default_rng,
    "legacy": np.random.RandomState,
    "legacy over PCG": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "python": random.Random,
    "torch": lambda seed: torch.Generator().manual_seed(seed),
}
SHARED = np.random.default_rng(0)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    return float(generator.random())


class Draws(Dataset):
    """Each sample is what `source()` gives."""

    def __init__(self, source, samples=16):
        self.source, self.samples = source, samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return self.source()


class Transform:
    __slots__ = ("options",)

    def __init__(self, generator):
        self.options = {"generators": [generator]}

    def __call__(self, samples=None):
        (generator,) = self.options["generators"]
        return draw(generator) if samples is None else torch.tensor([self() for _ in samples])


class Lazy(Draws):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or self.source()
        return draw(self.generator)


class Epochal(Lazy):
    def set_epoch(self, epoch):
        self.generator = self.source()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(16))


class Passing(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def drawing(seed=0, kind="numpy", samples=16):
    return Draws(Transform(KINDS[kind](seed)), samples)


def seed_by_process(number):
    info = torch.utils.data.get_worker_info()
    info.dataset.source = Transform(np.random.default_rng(info.seed))


def enclosing(generator):
    return lambda: generator.random()


LOADERS = {
    **{kind: lambda kind=kind: DataLoader(drawing(kind=kind), 4) for kind in KINDS},
    "wrapped": lambda: DataLoader(Subset(ConcatDataset([drawing(), drawing()]), range(8, 24)), 4),
    "many parts": lambda: DataLoader(
        Subset(ConcatDataset([drawing(samples=2) for _ in range(80)]), range(144, 160)), 4
    ),
    "closure": lambda: DataLoader(Draws(enclosing(np.random.default_rng(0))), 4),
    "bound method": lambda: DataLoader(Draws(random.Random(0).random), 4),
    "collate_fn": lambda: DataLoader(range(16), 4, collate_fn=Transform(random.Random(0))),
    "stream's collate_fn": lambda: DataLoader(
        Stream(range(16)), 4, collate_fn=Transform(random.Random(0))
    ),
    "stream's part": lambda: DataLoader(Stream(drawing()), 4),
    "made on first use": lambda: DataLoader(Lazy(partial(random.Random, 0)), 4),
    "made by set_epoch": lambda: DataLoader(Epochal(partial(random.Random, 0)), 4),
    "processes": lambda: DataLoader(drawing(), 4, num_workers=2),
    "worker_init_fn": lambda: DataLoader(
        drawing(), 4, num_workers=2, worker_init_fn=seed_by_process
    ),
    "subclass": lambda: Passing(drawing(), 4),
    "subclass with processes": lambda: Passing(drawing(), 4, num_workers=2),
}


def loaded(data, rank=0, size=1, seed=0):
    """Two epochs of one rank's samples."""
    feed, found = make_loader("train", data, seed, True), []
    for epoch in range(2):
        for window in feed.open(epoch, 0, BatchSplitter(rank, size)):
            found += [value for piece in window.microbatches for value in piece.batch.tolist()]
            feed.advance(window.num_batches)
    feed.close()
    return found


@pytest.mark.parametrize("kind", LOADERS)
def test_every_sample_gets_a_draw_of_its_own_on_two_ranks(kind):
    draws = [value for rank in range(2) for value in loaded(LOADERS[kind](), rank, 2)]
    assert len(set(draws)) == len(draws) == 32


@pytest.mark.parametrize(
    "stop", [{"epochs": 1}, {"epochs": 2, "max_steps": 6}], ids=["between", "within"]
)
@pytest.mark.parametrize(
    "kind", ["torch", "stream's part", "made on first use", "worker_init_fn", "subclass"]
)
def test_a_resume_draws_what_the_unbroken_run_does(trainer, kind, stop):
    first, _ = seen_by(trainer(name="r", **stop), LOADERS[kind]())
    rest, result = seen_by(trainer(name="r", epochs=2), LOADERS[kind]())
    assert (first + rest, result.warnings) == (loaded(LOADERS[kind]()), [])


def test_a_bookmark_from_before_the_seeding_keeps_its_place():
    def feed():
        pairs = torch.utils.data.StackDataset(range(16), drawing())
        return make_loader("train", Passing(pairs, 4), 0, True)

    resumed = feed()
    resumed.restore(LoaderState(marks={0: 123, 1: 456}))
    (piece,) = next(resumed.open(0, 2, BatchSplitter())).microbatches
    assert piece.batch[0].tolist() == [8, 9, 10, 11]
    other = feed()
    other.restore(LoaderState(marks={0: 123, 1: 456}, seeded=True))
    with pytest.raises(rt.ConfigError, match="does not give the batches"):
        other.seek(0, 2, BatchSplitter())


@pytest.mark.parametrize("kind", KINDS)
def test_the_draws_follow_both_seeds(kind):
    def draws(own, runs):
        return loaded(DataLoader(drawing(own, kind), 4), seed=runs)

    assert draws(0, 0) == draws(0, 0)
    assert len({*draws(0, 0), *draws(1, 0), *draws(0, 1)}) == 3 * 32


def test_two_generators_with_one_seed_draw_independently():
    pairs = DataLoader(torch.utils.data.StackDataset(drawing(), drawing()), 4, collate_fn=np.ravel)
    assert len(set(loaded(pairs))) == 64


def test_loader_processes_draw_what_the_rank_itself_would():
    assert loaded(LOADERS["processes"]()) == loaded(LOADERS["numpy"]())


class Shaky(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return super().forward(inputs + torch.randn(inputs.shape, generator=self.generator))


def scaled(generator, model, batch):
    return helpers.mse(model, batch).loss * draw(generator)


def scaled_by_a_global(model, batch):
    return scaled(SHARED, model, batch)


def closure():
    generator = random.Random(0)
    return lambda model, batch: scaled(generator, model, batch)


LEARNERS = {
    "module": lambda: helpers.learner(model=Shaky),
    "partial": lambda: helpers.learner(step=partial(scaled, np.random.RandomState(0))),
    "closure": lambda: helpers.learner(step=closure()),
    "global": lambda: helpers.learner(step=scaled_by_a_global),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_step_with_its_own_generator_resumes(trainer, kind):
    whole = trainer(epochs=3).fit(LEARNERS[kind](), helpers.loader(), helpers.loader())
    helpers.assert_same_bits(custom_objects.resumed(trainer, LEARNERS[kind]).model, whole.model)


def test_workers_draw_what_one_process_does_under_deterministic(trainer):
    def fit(workers):
        pairs = torch.utils.data.StackDataset(helpers.regression(16), drawing())
        inner = closure()
        learner = helpers.learner(
            model=Shaky,
            step=lambda model, batch: inner(model, batch[0]) * batch[1].mean(),
            micro_batch_size=2,
        )
        return trainer(workers=workers, deterministic=True).fit(learner, DataLoader(pairs, 8))

    helpers.assert_same_bits(fit(2).model, fit(0).model)


@pytest.mark.parametrize("kind", [DataLoader, Passing])
def test_a_fit_leaves_the_generators_as_they_were(trainer, kind):
    data, model, generator = kind(drawing(), 4), Shaky(), random.Random(0)

    def states():
        return pickle.dumps([data.dataset, model.generator.get_state().tolist(), generator])

    def step(model, batch):
        return model(batch.float()).sum() * draw(generator)

    before = states()
    trainer(max_steps=2, validate_every=rt.Every(steps=1)).fit(
        helpers.learner(model=model, step=step), data, data
    )
    assert states() == before


def test_a_stream_keeps_its_order_when_the_step_shares_its_generator(trainer):
    stream = custom_objects.Drawing()
    generator = stream.generator

    def step(model, batch):
        return helpers.mse(model, batch).loss + 0 * draw(generator)

    result = trainer(epochs=2).fit(helpers.learner(step=step), DataLoader(stream, 8))
    helpers.assert_close(
        result.model, helpers.plain_loop(DataLoader(custom_objects.Drawing(), 8), epochs=2)
    )
