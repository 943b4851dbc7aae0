"""Warnings and errors about steps that cannot be probed, are skipped or return no loss."""

import math

import helpers
import pytest
import torch

import raytrainer as rt


def test_step_that_cannot_be_probed_gets_a_warning(trainer):
    def step(model, batch):
        return helpers.mse(model, [tensor.view(4, -1) for tensor in batch])

    result = trainer().fit(helpers.learner(step=step, micro_batch_size=4), helpers.loader(24))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(24)))
    assert ["fails on other numbers of samples" in text for text in result.warnings] == [True]


def fixed_size_learner(loss):
    def step(model, batch):
        inputs, targets = (tensor.view(4, -1) for tensor in batch)
        return loss(model(inputs), targets)

    return helpers.learner(step=step, micro_batch_size=4)


def summed(preds, targets):
    return torch.nn.functional.l1_loss(preds, targets, reduction="sum")


def test_unprobed_loss_with_sum_reduction_is_summed(trainer):
    expected = helpers.plain_loop(
        helpers.loader(24), step=lambda model, b: summed(model(b[0]), b[1])
    )
    helpers.assert_close(
        trainer().fit(fixed_size_learner(summed), helpers.loader(24)).model, expected
    )


@pytest.mark.parametrize(
    "loss", [lambda p, t: (p - t).square().sum(), lambda p, t: summed(p, t) + p.square().mean()]
)
def test_any_other_unprobed_sum_is_refused_before_an_update(trainer, tmp_path, loss):
    with pytest.raises(rt.ConfigError, match="The loss is a sum"):
        trainer(name="r").fit(fixed_size_learner(loss), helpers.loader(24))
    assert rt.open_run(tmp_path / "runs/r").steps().num_rows == 0


def test_skipped_steps_stay_in_the_result_and_the_summary(trainer, caplog):
    def step(model, batch):
        return helpers.mse(model, batch).loss * (math.nan if rt.context().step in (1, 5) else 1)

    trainer(name="r").fit(helpers.learner(step=step), helpers.loader())
    assert "not finite in step 1" in caplog.text
    resumed = trainer(name="r", max_steps=4).fit(helpers.learner(step=step), helpers.loader())
    assert len(resumed.warnings) == 1
    result = trainer(name="r", epochs=2).fit(helpers.learner(step=step), helpers.loader())
    assert result.warnings == [
        "The loss is not finite in step 5: the update is skipped (2 so far). "
        "To look into it: trainer.replay(learner, train, 5)"
    ]
    assert result.warnings[0] in rt.open_run(result.path).summary()


def test_step_that_sometimes_returns_nothing_gets_a_warning(trainer):
    learner = helpers.learner(
        step=lambda *arguments: helpers.mse(*arguments) if rt.context().step > 1 else None
    )
    result = trainer().fit(learner, helpers.loader())
    assert "returns its loss" in result.warnings[0]
