"""Pairs of jobs that differ in one respect, for the tests of a run's identity."""

import argparse
import time
from functools import partial

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as td

import raytrainer as rt


def rows(seed=1, samples=24):
    """Return a dataset of random inputs and targets."""
    generator = torch.Generator().manual_seed(seed)
    return td.TensorDataset(*(torch.randn(samples, n, generator=generator) for n in (4, 2)))


def loader(dataset=None, **options):
    """Return a loader with batches of 8, over `rows()` by default."""
    return td.DataLoader(rows() if dataset is None else dataset, 8, **options)


class Wrapped(td.Dataset):
    """Hides its rows in a private attribute, and adds `noise()` to the inputs."""

    def __init__(self, seed, noise=lambda: 0.0):
        self._rows, self._noise = rows(seed), noise

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        inputs, targets = self._rows[index]
        return inputs + self._noise(), targets


class Stream(td.IterableDataset):
    def __init__(self, seed):
        self._rows = rows(seed)

    def __iter__(self):
        return iter(self._rows)


class Counting(td.IterableDataset):
    """Streams other rows in each epoch."""

    def __init__(self, seed):
        self.seed, self.passes = seed, 0

    def __iter__(self):
        yield from rows(self.seed + 10 * self.passes)
        self.passes += 1


def shards(seed):
    return rt.Shards(lambda shard: list(loader(rows(seed)))[shard.rank :: shard.world_size])


def fold(number):
    """Return the training indices of one of three folds."""
    return [index for index in range(24) if index // 8 != number]


class Choosing(td.Sampler):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def mlp(activation=nn.ReLU, dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Dropout(dropout), nn.Linear(8, 2))


def functional_model(activation):
    """Return a model whose activation is hidden in a method's closure."""

    class Net(nn.Linear):
        def forward(self, inputs):
            return self.finish(super().forward(inputs))

        def finish(self, hidden):
            return activation(hidden)

    return Net(4, 2)


class Scaled(nn.Linear):
    def __init__(self, **options):
        super().__init__(4, 2)
        self.options = argparse.Namespace(**options)

    def forward(self, inputs):
        return super().forward(inputs) * self.options.scale


def l1(model, batch):
    return F.l1_loss(model(batch[0]), batch[1])


def with_loss(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


def weighted(model, batch, weight):
    return (weight * (model(batch[0]) - batch[1]) ** 2).mean()


def configured(config):
    return lambda model, batch: weighted(model, batch, config["weight"])


class Objective:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, model, batch):
        return weighted(model, batch, self.weight)


def teacher(seed):
    torch.manual_seed(seed)
    return {"teacher": helpers.linear()}


def scaling_collate(scale):
    return lambda samples: [scale * field for field in td.default_collate(samples)]


def with_options(options):
    return lambda model, batch: F.huber_loss(model(batch[0]), batch[1], **options)


def with_terms(weights):
    def step(model, batch):
        terms, result = {"mse": helpers.mse(model, batch).loss, "other": 0}, rt.Output()
        terms[next(reversed(weights))] = l1(model, batch)
        result.weights = None
        result.loss = sum(weights.get(name, 0) * term for name, term in terms.items())
        return result

    return step


def with_frozen_base(value):
    """Return an MLP whose first weight is frozen at `value`."""
    model = mlp()
    nn.init.constant_(model[0].requires_grad_(False).weight, value)
    return model


class WithClassWeights(nn.Linear):
    def __init__(self, weight, mask):
        super().__init__(4, 2)
        self.loss, self.mask = nn.CrossEntropyLoss(torch.tensor([1.0, weight])), torch.tensor(mask)

    def forward(self, inputs):
        return super().forward(inputs) * self.mask


def hooked(factor):
    model = mlp()
    model.register_forward_hook(lambda module, inputs, output: output * factor)
    return model


def job(train=None, valid=None, **fields):
    """Return the arguments of `fit`: a learner, and its training and validation data."""
    data = (loader() if given is None else given for given in (train, valid))
    return helpers.learner(**{"model": mlp, **fields}), *data


# Each entry builds one job from 0 and another from 1, and has the message of the refusal.
VARIANTS = {
    "step": (lambda n: job(step=[helpers.mse, l1][n]), "step differs"),
    "closure": (lambda n: job(step=with_loss([F.mse_loss, F.l1_loss][n])), "step.loss"),
    "criterion": (lambda n: job(step=with_loss(nn.HuberLoss(delta=1.0 + n))), "delta was 1.0"),
    "partial": (lambda n: job(step=partial(weighted, weight=1 + n)), "weight was 1, and is now 2"),
    "tensor": (lambda n: job(step=partial(weighted, weight=torch.tensor([1.0, n]))), "weight"),
    "config": (lambda n: job(step=configured({"weight": 1 + n})), "config.weight was 1"),
    "object": (lambda n: job(step=Objective(1 + n)), "step.weight was 1"),
    "added key": (lambda n: job(step=with_options([{}, {"delta": 2.0}][n])), r"options\[keys\]"),
    "unnamed key": (lambda n: job(step=with_terms({"mse": 1, "l1": n})), "step.weights"),
    "frozen base": (lambda n: job(model=partial(with_frozen_base, n)), "frozen weights"),
    "class weights": (
        lambda n: job(model=partial(WithClassWeights, n, 1.0)),
        "CrossEntropyLoss.buffers",
    ),
    "mask": (lambda n: job(model=partial(WithClassWeights, 1, 1.0 + n)), "WithClassWeights.mask"),
    "hook": (lambda n: job(model=partial(hooked, 1 + n)), r"hooks\[0\].factor"),
    "valid_step": (lambda n: job(valid_step=[helpers.mse, l1][n]), "valid_step differs"),
    "activation": (lambda n: job(model=partial(mlp, [nn.ReLU, nn.Tanh][n])), "ReLU.*now Tanh"),
    "dropout": (lambda n: job(model=partial(mlp, dropout=n / 2)), "Dropout.p was 0.0"),
    "forward": (lambda n: job(model=partial(functional_model, [F.relu, F.gelu][n])), "finish"),
    "option": (lambda n: job(model=lambda: Scaled(scale=1 + n)), "options.scale was 1"),
    "frozen": (lambda n: job(frozen=teacher(n)), "teacher.*weights differs"),
    "tensors": (lambda n: job(loader(rows(n))), "train: the set of rows"),
    "dataset": (lambda n: job(loader(Wrapped(n))), "train: field 0 of the samples"),
    "processes": (lambda n: job(loader(Wrapped(n), num_workers=1)), "train: field 0"),
    "noisy": (lambda n: job(loader(Wrapped(n, lambda: time.time() % 1))), r"\(train: field 1"),
    "subset": (lambda n: job(loader(td.Subset(rows(), fold(n)))), "choice of rows"),
    "sampler": (lambda n: job(loader(sampler=td.SubsetRandomSampler(fold(n)))), "choice of rows"),
    "own sampler": (lambda n: job(loader(sampler=Choosing(fold(1 + n)))), "choice of rows"),
    "array": (lambda n: job(loader(sampler=np.array(fold(1 + n)))), "choice of rows"),
    "collate": (lambda n: job(loader(collate_fn=scaling_collate(1 + n))), "collated samples"),
    "stream": (lambda n: job(loader(Stream(n))), "train"),
    "stream's seed": (lambda n: job(loader(Counting(n))), "train"),
    "shards": (lambda n: job(shards(n)), "train"),
    "valid": (lambda n: job(valid=loader(rows(n))), "valid: the set of rows"),
    "valid stream": (lambda n: job(valid=loader(Stream(n))), "valid: the first batch"),
    "valid sets": (lambda n: job(valid={"ab"[n]: loader()}), "valid/a: this set"),
}


def assert_only_the_same_job_resumes(trainer, tmp_path, variant, end):
    """Assert that the other job is refused without a write, and that the first resumes exactly.

    The first call has "stopped" or "finished", or is "extended" to more epochs by the second.
    """
    make_job, message = VARIANTS[variant]
    stop = [helpers.stop_at(4)] if end == "stopped" else []
    trainer(name="r", epochs=1 if end == "extended" else 3, callbacks=stop).fit(*make_job(0))
    before = helpers.file_contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=message) as raised:
        trainer(name="r", epochs=3).fit(*make_job(1))
    assert helpers.file_contents(tmp_path) == before
    assert all(remedy in str(raised.value) for remedy in ("name", '"restart"', '"resume"'))
    resumed = trainer(name="r", epochs=3).fit(*make_job(0))
    assert resumed.epochs == 3
    if variant != "noisy":
        unbroken = trainer(epochs=3, checkpoints=None).fit(*make_job(0))
        helpers.assert_same_bits(resumed.model, unbroken.model)


def assert_workers_record_the_identity(trainer, tmp_path, variant):
    """Assert that two workers refuse the other job, and that one process resumes their own."""
    make_job, message = VARIANTS[variant]
    trainer(name="r", workers=2).fit(*make_job(0))
    before = helpers.file_contents(tmp_path)
    with pytest.raises(rt.ConfigError, match=message):
        trainer(name="r", workers=2).fit(*make_job(1))
    assert helpers.file_contents(tmp_path) == before
    assert trainer(name="r", epochs=2).fit(*make_job(0)).epochs == 2
