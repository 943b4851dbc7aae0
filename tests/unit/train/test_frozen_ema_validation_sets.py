"""Frozen modules, the EMA of weights and buffers, and named validation sets.

The oracle is a plain loop that distils a teacher and averages by hand.
"""

import copy

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from cases.distillation import (
    assert_distillation_matches_plain_loop,
    make_learner,
    teacher,
)

import raytrainer as rt


@scenarios.QUICK_SETUPS
def test_distillation_matches_the_plain_loop_and_resumes(trainer, workers, strategy):
    assert_distillation_matches_plain_loop(trainer, workers, strategy)


def test_ema_given_as_a_number_averages_buffers_too(trainer):
    number = scenarios.resumed(trainer, make_learner(ema=0.2), helpers.loader(), stop=2)
    helpers.assert_same_bits(
        number.model, trainer().fit(make_learner(ema=rt.EMA(0.2)), helpers.loader()).model
    )


def test_ema_may_leave_buffers_raw(trainer):
    ema = rt.EMA(0.2, buffers=False)
    result, raw = (
        trainer().fit(make_learner(ema=setting), helpers.loader()) for setting in (ema, None)
    )
    assert torch.equal(result.model.level, raw.model.level)
    assert not torch.equal(result.model.gain, raw.model.gain)


def test_step_can_use_the_ema_as_its_target(trainer):
    def step(model, batch):
        preds = model(batch[0])  # Its graph holds the weights that are swapped next.
        with rt.context().averaged(), torch.no_grad():
            targets = model(batch[0])
        return F.mse_loss(preds, batch[1]) + F.mse_loss(preds, targets)

    torch.manual_seed(0)
    model = block_models.Net()
    optimizer, average = helpers.sgd(model), copy.deepcopy(model).requires_grad_(False)
    for number, (inputs, targets) in enumerate(helpers.loader()):
        optimizer.zero_grad()
        sum(F.mse_loss(model(inputs), target) for target in (targets, average(inputs))).backward()
        optimizer.step()
        for mean, raw in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(raw.detach(), 1 - number / (number + 10))
    learner = helpers.learner(model=block_models.Net, step=step, ema=0.9)
    helpers.assert_close(trainer(workers=2).fit(learner, helpers.loader()).model, average)
    with pytest.raises(rt.ConfigError, match="Under FSDP a step's weights are gathered"):
        trainer(workers=2, strategy="fsdp").fit(learner, helpers.loader())


def test_frozen_module_is_left_unchanged(trainer):
    module = teacher()
    before = copy.deepcopy(module)
    trainer().fit(make_learner(frozen={"teacher": module}), helpers.loader())
    helpers.assert_same_bits(module, before)
    assert module.training
    assert all(p.requires_grad and p.grad is None for p in module.parameters())


def test_learner_without_an_optimizer_evaluates_and_predicts(trainer):
    learner = rt.Learner(model=helpers.linear, step=helpers.mse)
    inputs, targets = helpers.regression().tensors
    preds = trainer().predict(learner, helpers.loader())
    torch.testing.assert_close(preds, helpers.plain_loop([])(inputs))
    loss = trainer().evaluate(learner, {"test": helpers.loader()})["test/loss"]
    assert loss == pytest.approx(F.mse_loss(preds, targets).item())
    with pytest.raises(rt.ConfigError, match="optimizer=None: training needs"):
        trainer().fit(learner, helpers.loader())


def test_invalid_frozen_modules_validation_sets_and_decay_are_refused(trainer):
    model = helpers.linear()
    with pytest.raises(rt.ConfigError, match="shares tensors with the model"):
        trainer().fit(helpers.learner(model=model, frozen={"reference": model}), helpers.loader())
    for valid, message in [
        ({}, "at least one"),
        ({"a/b": helpers.loader()}, "slash"),
        ({"a": 1}, "valid/a"),
        ({"train": helpers.loader()}, "could not tell"),
    ]:
        with pytest.raises(rt.ConfigError, match=message):
            trainer().fit(helpers.learner(), helpers.loader(), valid)
    with pytest.raises(rt.ConfigError, match="between 0 and 1"):
        rt.EMA(1)


def test_metric_may_belong_to_one_validation_set(trainer):
    def step(model, batch):
        if rt.context().split == "first":
            rt.context().log("second/other", 1)
        return helpers.mse(model, batch)

    validation_sets = {"first": helpers.loader(8), "second": helpers.loader()}
    runner = trainer(metrics={"valid/second/mean": lambda output: output.targets.mean()})
    row = runner.fit(helpers.learner(step=step), helpers.loader(), validation_sets).metrics
    assert row["valid/second/mean"] == pytest.approx(helpers.regression().tensors[1].mean().item())
    assert [key for key in row if key.endswith(("mean", "other"))] == [
        "valid/first/second/other",
        "valid/second/mean",
    ]


def test_predict_keeps_a_dict_with_a_loss_for_each_sample(trainer):
    def step(model, batch):
        return {"loss": (model(batch[0]) - batch[1]).square().mean(1), "logits": model(batch[0])}

    preds = trainer().predict(helpers.learner(valid_step=step), helpers.loader())
    torch.testing.assert_close(preds, step(helpers.plain_loop([]), helpers.regression().tensors))
