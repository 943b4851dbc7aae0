"""Tests `fast_dev_run`, the batch limits and the early validation batch with a module."""

import copy

import helpers
import pytest
from lightning_oracle import Classifier, classes, lightning_fit

import raytrainer as rt


class Collecting(Classifier):
    def on_validation_start(self):
        self.losses = []

    def validation_step(self, batch, batch_idx):
        self.losses.append(self.loss(batch))

    def on_validation_epoch_end(self):
        self.log("total", sum(self.losses))


class Mistyped(Collecting):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.los(batch))


def test_a_limited_fit_after_a_dev_run_matches_lightning(trainer):
    module, data = Collecting(), (classes(), classes())
    expected = lightning_fit(
        module, *data, max_epochs=2, limit_train_batches=2, limit_val_batches=2
    )
    before = copy.deepcopy(module.state_dict())
    assert trainer(fast_dev_run=True).fit(module, *data).steps == 1
    helpers.assert_same_bits(module, before)
    result = trainer(epochs=2, limit_train_batches=2, limit_valid_batches=2).fit(module, *data)
    helpers.assert_close(result.model, expected.module)
    assert [row["valid/total"] for row in result.history] == pytest.approx(expected.values["total"])


def test_a_typo_shows_before_the_second_step(trainer):
    with pytest.raises(rt.TrainingError, match=r"after step 1: .*'los'"):
        trainer().fit(Mistyped(), classes(), classes())
