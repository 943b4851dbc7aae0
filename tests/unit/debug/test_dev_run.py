"""Tests that `fast_dev_run` runs the user's code, and leaves no trace."""

import copy

import helpers
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import raytrainer as rt


class Stream(IterableDataset):
    """Gives other samples in each pass, and draws from an iterator if it has one."""

    def __init__(self, scales=None):
        self.passes, self.scales = 0, scales

    def __iter__(self):
        self.passes += 1
        scale = next(self.scales) if self.scales else 1
        return ((x * scale / self.passes, y) for x, y in helpers.regression(16))


class Decay(helpers.Counter):
    def on_epoch_end(self, context):
        context.model[0].weight.data *= 1 - 1 / (1 + self.steps)


@pytest.mark.parametrize("workers", [0, 2])
def test_it_tries_a_step_and_a_batch_and_stores_nothing(trainer, tmp_path, workers):
    def scheduler(optimizer, total):
        assert total == 15
        return lr_scheduler.ReduceLROnPlateau(optimizer)

    inputs = helpers.learner(scheduler=scheduler), helpers.loader(), helpers.loader(12, 4)
    trainer(name="r").fit(helpers.learner(), helpers.loader(8))
    before, events = helpers.file_contents(tmp_path), helpers.Events()
    result = trainer(
        name="r",
        workers=workers,
        epochs=5,
        fast_dev_run=True,
        if_exists="restart",
        loggers=[rt.MLflow(), events],
        monitor="valid/later",
        mode="min",
        early_stopping=rt.EarlyStopping(patience=1),
    ).fit(*inputs)
    assert helpers.file_contents(tmp_path) == before
    assert not events
    assert (result.status, result.steps, result.warnings) == ("completed", 1, [])
    assert (result.path, result.checkpoint, result.best_checkpoint) == (None, None, None)
    trained = helpers.plain_loop([next(iter(helpers.loader()))])
    loss = helpers.mse(trained, next(iter(inputs[2]))).loss.item()
    assert result.metrics["valid/loss"] == pytest.approx(loss)
    assert "valid/loss" in result.summary()
    helpers.assert_same_bits(result.model, helpers.plain_loop([]))


def test_a_later_fit_with_the_same_objects_is_unchanged(trainer):
    def fit(model, *dev_runs):
        learner = helpers.learner(model=model, frozen={"teacher": copy.deepcopy(model)})
        data = DataLoader(Stream(), 8), DataLoader(Stream(iter([1, 2, 3])), 8)
        runner = trainer(epochs=2, callbacks=[Decay()])
        for runner.fast_dev_run in (*dev_runs, False):
            result = runner.fit(learner, *data)
        return result

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), helpers.noisy_model())
    expected, rng = fit(copy.deepcopy(model)), torch.get_rng_state()
    result = fit(model, True)
    assert result.history == expected.history
    helpers.assert_same_bits(model, expected.model)
    assert torch.equal(torch.get_rng_state(), rng)


def test_a_fault_is_raised_and_the_model_is_restored(trainer):
    model = helpers.linear()
    before = copy.deepcopy(model)
    learner = helpers.learner(model=model, valid_step=lambda model, batch: model.typo)
    with pytest.raises(rt.TrainingError, match="typo"):
        trainer(fast_dev_run=True).fit(learner, helpers.loader(), helpers.loader())
    helpers.assert_same_bits(model, before)


def test_what_it_would_use_up_is_refused(trainer):
    once = DataLoader(Stream(scale for scale in (1, 2)), 8)
    with pytest.raises(rt.ConfigError, match=r"train, .* generator"):
        trainer(fast_dev_run=True).fit(helpers.learner(), once)
    with pytest.raises(rt.ConfigError, match="fast_dev_run"):
        trainer(fast_dev_run=True).as_trainable(lambda config: ())
