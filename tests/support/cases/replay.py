"""Runs with many features, and checks that replaying their steps gives the recorded losses."""

import random
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import raytrainer as rt


def normed_model():
    """Return a model with BatchNorm and dropout."""
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 2))


def noisy_learner(**overrides):
    """Return a learner of a model with dropout."""
    return helpers.learner(
        **{"model": helpers.noisy_model, "optimizer": helpers.adamw, **overrides}
    )


def shuffled(samples=45, batch_size=8):
    """Return a shuffling loader of randomly augmented samples."""
    return DataLoader(helpers.Noisy(samples), batch_size, shuffle=True)


def assert_faithful(runner, learner, data, steps, **options):
    """Assert that each of `steps` replays to its recorded loss. Return the last replay."""
    for step in steps:
        replay = runner.replay(learner, data, step, **options)
        assert replay.warnings == []
        assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-5), step
    return replay


def files_in(folder):
    """Return the bytes of each file under `folder`, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_random_steps_replay(trainer, workers):
    """Replay the first, the last and five random steps, and assert that no file changes."""

    def schedule(optimizer, total):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)

    learner = noisy_learner(
        grad_accumulation=2, micro_batch_size=3, clip_norm=1.0, scheduler=schedule
    )
    runner = trainer(workers=workers, epochs=6)
    result = runner.fit(learner, shuffled(), helpers.loader())
    before, losses = files_in(result.path), rt.open_run(result.path).steps()["loss"].to_pylist()
    for step in [1, 18, *random.Random(workers).sample(range(2, 18), 5)]:
        assert (
            assert_faithful(runner, learner, shuffled(), [step]).recorded_loss == losses[step - 1]
        )
    assert files_in(result.path) == before


class Stream(IterableDataset):
    """Yields augmented samples in a random order."""

    def __iter__(self):
        data = helpers.Noisy(30)
        return (data[index] for index in torch.randperm(30).tolist())


class CustomLoader(DataLoader):
    """Has its own `__iter__`, so raytrainer cannot see its indices."""

    def __iter__(self):
        yield from super().__iter__()


def shard(shard):
    """Return a rank's loader. Later ranks have more batches."""
    return DataLoader(helpers.Noisy(12 + 8 * shard.rank), 4, shuffle=True)


def encode(model, batch):
    """Return the predictions and the targets."""
    return model(batch[0]), batch[1]


def contrast(model, rows):
    """Return a loss that relates the samples of a batch."""
    return (rows[0] - rows[0].mean(0) - rows[1]).square().mean()


def halve(context):
    """Halve the learning rate."""
    context.optimizer.param_groups[0]["lr"] /= 2


def decaying_loop(training):
    """Train with a learning rate that the loop sets for each epoch."""
    while not training.should_stop():
        training.optimizer.param_groups[0]["lr"] = 0.1 / training.epoch
        training.train()
        training.save()


def plateau(optimizer, total):
    """Return a plateau scheduler that soon lowers the rate."""
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)


# By feature: the data, the trainer's settings, and the learner's fields.
CASES = {
    "a stream": {"data": lambda: DataLoader(Stream(), 8)},
    "a loader's own __iter__": {"data": lambda: CustomLoader(helpers.Noisy(30), 8, shuffle=True)},
    "whole batches": {"data": lambda: rt.WholeBatches(shuffled()), "grad_accumulation": 3},
    "uneven shards": {"data": lambda: rt.Shards(shard)},
    "a microbatch that BatchNorm refuses": {"data": lambda: shuffled(27), "model": normed_model},
    "encode": {"encode": encode, "step": contrast, "micro_batch_size": 2},
    "a plateau": {"scheduler": plateau},
    "a timed plateau": {
        "scheduler": plateau,
        "settings": {"validate_every": rt.Every(seconds=1e-6)},
    },
    "a callback": {"settings": {"callbacks": [helpers.At(3, halve)]}},
    "a loop": {"settings": {"loop": decaying_loop}},
    "skip_steps": {"settings": {"skip_steps": [3, 8]}},
    "deterministic": {"settings": {"deterministic": True}, "micro_batch_size": 3},
    "fsdp": {"settings": {"strategy": "fsdp"}},
    "fp16": {"precision": "fp16"},
}

QUICK_CASES = ["a stream"]


def assert_case_replays(trainer, case):
    """Replay steps before and after the only checkpoint of a run with the feature `case`."""
    fields = dict(CASES[case])
    data, settings = fields.pop("data", shuffled), fields.pop("settings", {})
    keep = rt.Checkpoints(every=rt.Every(steps=6), keep=[rt.KeepLast(9)])
    runner = trainer(workers=2, max_steps=11, checkpoints=keep, monitor="valid/loss", **settings)
    result = runner.fit(learner := noisy_learner(**fields), data(), helpers.loader())
    for checkpoint in rt.open_run(result.path).checkpoints:
        if checkpoint.step != 6:
            shutil.rmtree(checkpoint.path)
    replay = assert_faithful(runner, learner, data(), [4, 6, 7, 11])
    assert {microbatch.rank for microbatch in replay.pieces} == {0, 1}


def two_groups(model, rate=0.01, decay=0):
    """Return an optimizer whose second group has its own rate."""
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.03}]
    return torch.optim.AdamW(groups, rate, weight_decay=decay)


def cosine_with_floor(optimizer, total):
    """Return a cosine schedule that ends above zero."""
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total, eta_min=0.005)


def one_cycle(optimizer, total):
    """Return a schedule that moves the momentum too."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], total)


def in_phases(rate):
    """Return a learner of two phases with different rates and intervals."""

    def phase(name, layer, **options):
        def optimizer(model):
            return torch.optim.SGD(model[layer].parameters(), rate * (1 + layer), 0.9)

        return rt.Phase(name, helpers.mse, optimizer, scheduler=cosine_with_floor, **options)

    return rt.Learner(model=helpers.noisy_model, phases=[phase("a", 0, every=2), phase("b", 3)])


# Each takes the learning rate with which a run is started or resumed, and gives its learner.
RETUNED = {
    "phases": in_phases,
    "groups": lambda rate: noisy_learner(
        optimizer=lambda m: two_groups(m, rate), scheduler=cosine_with_floor
    ),
    "one cycle": lambda rate: noisy_learner(optimizer=two_groups, scheduler=one_cycle),
    "no scheduler": lambda rate: noisy_learner(
        optimizer=lambda m: two_groups(m, rate, (0.01 - rate) * 99)
    ),
}


def assert_retuned_run_replays(trainer, name, rate):
    """Resume a run with `rate` and more epochs, and replay steps from before and after that."""
    first = trainer(name="r", epochs=2).fit(RETUNED[name](0.01), shuffled())
    last = (runner := trainer(name="r", epochs=3)).fit(RETUNED[name](rate), shuffled())
    shutil.rmtree(Path(last.path, "checkpoints"))
    assert_faithful(runner, RETUNED[name](rate), shuffled(), [6, 18])
    helpers.assert_close(runner.replay(RETUNED[name](rate), shuffled(), 13).model, first.model)
