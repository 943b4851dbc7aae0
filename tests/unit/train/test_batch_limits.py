"""Tests `limit_train_batches` and `limit_valid_batches` against a plain loop with `islice`."""

from itertools import count, islice

import helpers
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import raytrainer as rt

SAMPLES = helpers.regression(64)


class Endless(IterableDataset):
    """Goes on in each epoch from where the last one has stopped."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield SAMPLES[self.position % 64]


class Positioned(Endless):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Restarting(IterableDataset):
    def __iter__(self):
        return (SAMPLES[number % 64] for number in count())


DATA = {
    "map-style": lambda: helpers.loader(64, 4),
    "restarting stream": lambda: DataLoader(Restarting(), 4),
    "continuing stream": lambda: DataLoader(Endless(), 4),
    "stream with a state_dict": lambda: DataLoader(Positioned(), 4),
    "list": lambda: list(helpers.loader(64, 4)),
}


@pytest.mark.parametrize("kind", [*DATA, "shards"])
def test_limited_epochs_match_islice_through_resumes(trainer, kind):
    def build():
        if kind == "shards":
            return rt.Shards(lambda shard: helpers.loader(64, 4))
        return rt.WholeBatches(DATA[kind]()) if kind == "list" else DATA[kind]()

    def scheduler(optimizer, total):
        assert total == 6
        return torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)

    data, steps = DATA.get(kind, DATA["map-style"])(), []
    for _ in range(3):
        first, second, third = islice(data, 3)
        steps += [[torch.cat(pair) for pair in zip(first, second, strict=True)], third]
    learner = helpers.learner(scheduler=scheduler, grad_accumulation=2)
    for stop in (2, 3, 7):
        settings = {"epochs": 3, "limit_train_batches": 3, "callbacks": [helpers.stop_at(stop)]}
        result = trainer(name="r", **settings).fit(learner, build())
    assert (result.status, result.steps) == ("completed", 6)
    helpers.assert_close(result.model, helpers.plain_loop(steps))


def test_each_validation_reads_the_first_batches_of_each_set(trainer):
    valid = {"long": helpers.loader(64, 4), "short": helpers.loader(4, 4)}
    valid["stream"] = DATA["continuing stream"]()
    result = trainer(workers=2, epochs=2, limit_train_batches=2, limit_valid_batches=3).fit(
        helpers.learner(), helpers.loader(), valid
    )
    helpers.assert_close(result.model, helpers.plain_loop(list(helpers.loader())[:2], epochs=2))
    samples = {"long": SAMPLES[:12], "short": helpers.regression(4)[:], "stream": SAMPLES[13:25]}
    for name, batch in samples.items():
        loss = helpers.mse(result.model, batch).loss.item()
        assert result.metrics[f"valid/{name}/loss"] == pytest.approx(loss)


def test_zero_turns_validation_off(trainer):
    learner = helpers.learner(valid_step=lambda model, batch: 1 / 0)
    result = trainer(limit_valid_batches=0).fit(learner, helpers.loader(), helpers.loader())
    assert list(result.metrics) == ["epoch", "step", "train/loss"]


@pytest.mark.parametrize("name", ["limit_train_batches", "limit_valid_batches"])
def test_a_limit_is_a_count_and_part_of_the_job(trainer, name):
    for fraction in (0.1, 1.0):
        with pytest.raises(rt.ConfigError, match=f"{name}={fraction}: .* counts"):
            trainer(**{name: fraction})
    inputs = helpers.learner(), helpers.loader(), helpers.loader()
    trainer(name="r", **{name: 1}).fit(*inputs)
    with pytest.raises(rt.ConfigError, match=name):
        trainer(name="r", epochs=2).fit(*inputs)
    assert trainer(name="r", epochs=2, if_exists="resume").fit(*inputs).epochs == 2
