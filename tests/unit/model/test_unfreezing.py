"""A frozen part in eval mode gets training mode when it is thawed."""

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


def thaw(model):
    model[0].requires_grad_(True)


def thaw_the_last_block(model):
    model[0][1].requires_grad_(True)


def thaw_in_eval_mode(model):
    model[0].eval().requires_grad_(True)


def thaw_without_the_statistics(model):
    thaw(model)
    for block in model[0]:
        block[1].eval()


def thaw_after_a_look(model):
    with rt.context().averaged():
        assert not copy.deepcopy(model)[0].eval().training
    assert copy.deepcopy(model)[0].train().training
    assert not model[0].training
    thaw(model)


MODES = {  # Of each block's BatchNorm and dropout.
    thaw: [True, True, True, True],
    thaw_the_last_block: [False, False, True, True],
    thaw_in_eval_mode: [False, False, False, False],
    thaw_without_the_statistics: [False, True, False, True],
    thaw_after_a_look: [True, True, True, True],
}


def noting(seen):
    def step(model, batch):
        if rt.context().split == "train":
            seen[rt.context().step] = [each.training for block in model[0] for each in block[1:]]
            assert not any("train" in vars(module) for module in model.modules())
        return helpers.mse(model, batch)

    return step


@pytest.mark.parametrize("action", MODES)
@pytest.mark.parametrize("by", ["callback", "loop"])
def test_what_is_thawed_trains_unless_the_code_sets_its_mode(trainer, action, by):
    def loop(training):
        while not training.should_stop():
            if training.step == 3:
                action(training.model)
            training.train()
            training.validate()
            training.save()

    seen, callback = {}, helpers.At(3, lambda context: action(context.model))
    settings = {"loop": loop} if by == "loop" else {"callbacks": [callback]}
    learner = helpers.learner(model=model, step=noting(seen))
    scenarios.resumed(
        trainer, learner, helpers.loader(), helpers.loader(), stop=4, epochs=2, **settings
    )
    assert list(seen.values()) == [[False] * 4] * 3 + [MODES[action]] * 3


@pytest.mark.parametrize("hook", ["on_start", "on_epoch_end"])
def test_a_part_thaws_when_the_optimizer_gets_it(trainer, hook):
    def add(self, context):
        if hook == "on_start" or context.epoch == 1:
            context.optimizer.add_param_group({"params": context.model[0].parameters()})

    seen, callback = {}, type("Adding", (rt.Callback,), {hook: add})()
    learner = helpers.learner(
        model=lambda: model().requires_grad_(True),
        step=noting(seen),
        optimizer=lambda model: torch.optim.SGD(model[1].parameters(), 0.01),
    )
    scenarios.resumed(trainer, learner, helpers.loader(), stop=4, epochs=2, callbacks=[callback])
    assert list(seen.values()) == [[hook == "on_start"] * 4] * 3 + [[True] * 4] * 3
