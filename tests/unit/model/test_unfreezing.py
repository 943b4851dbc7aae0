"""Tests that a frozen part in eval mode gets training mode when it is unfrozen."""

import copy

import helpers
import pytest
import scenarios
import torch
from torch import nn

import raytrainer as rt


def model():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()) for _ in range(2))
    return nn.Sequential(nn.Sequential(*blocks).requires_grad_(False).eval(), helpers.linear())


def unfreeze(model):
    model[0].requires_grad_(True)


def unfreeze_the_last_block(model):
    model[0][1].requires_grad_(True)


def unfreeze_in_eval_mode(model):
    model[0].eval().requires_grad_(True)


def unfreeze_without_the_statistics(model):
    unfreeze(model)
    for block in model[0]:
        block[1].eval()


def unfreeze_after_copying(model):
    with rt.context().averaged():
        assert not copy.deepcopy(model)[0].eval().training
    assert copy.deepcopy(model)[0].train().training
    assert not model[0].training
    unfreeze(model)


# The `training` flags of each block's BatchNorm and dropout that an action must lead to.
MODES = {
    unfreeze: [True, True, True, True],
    unfreeze_the_last_block: [False, False, True, True],
    unfreeze_in_eval_mode: [False, False, False, False],
    unfreeze_without_the_statistics: [False, True, False, True],
    unfreeze_after_copying: [True, True, True, True],
}


def recording_step(seen):
    """Return a step that records the blocks' `training` flags in `seen`, by step."""

    def step(model, batch):
        if rt.context().split == "train":
            seen[rt.context().step] = [layer.training for block in model[0] for layer in block[1:]]
            assert not any("train" in vars(module) for module in model.modules())
        return helpers.mse(model, batch)

    return step


@pytest.mark.parametrize("action", MODES)
@pytest.mark.parametrize("caller", ["callback", "loop"])
def test_unfrozen_part_gets_training_mode_unless_the_code_sets_its_mode(trainer, action, caller):
    def loop(training):
        while not training.should_stop():
            if training.step == 3:
                action(training.model)
            training.train()
            training.validate()
            training.save()

    seen, callback = {}, helpers.At(3, lambda context: action(context.model))
    settings = {"loop": loop} if caller == "loop" else {"callbacks": [callback]}
    learner = helpers.learner(model=model, step=recording_step(seen))
    scenarios.resumed(
        trainer, learner, helpers.loader(), helpers.loader(), stop=4, epochs=2, **settings
    )
    assert list(seen.values()) == [[False] * 4] * 3 + [MODES[action]] * 3


@pytest.mark.parametrize("hook", ["on_start", "on_epoch_end"])
def test_part_is_unfrozen_when_it_is_added_to_the_optimizer(trainer, hook):
    def add(self, context):
        if hook == "on_start" or context.epoch == 1:
            context.optimizer.add_param_group({"params": context.model[0].parameters()})

    seen, callback = {}, type("Adding", (rt.Callback,), {hook: add})()
    learner = helpers.learner(
        model=lambda: model().requires_grad_(True),
        step=recording_step(seen),
        optimizer=lambda model: torch.optim.SGD(model[1].parameters(), 0.01),
    )
    scenarios.resumed(trainer, learner, helpers.loader(), stop=4, epochs=2, callbacks=[callback])
    assert list(seen.values()) == [[hook == "on_start"] * 4] * 3 + [[True] * 4] * 3
