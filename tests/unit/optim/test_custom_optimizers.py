"""Tests optimizers that keep state in unusual places, or that change as they run.

The oracles are the unbroken run and the plain loop.
"""

from collections import deque

import helpers
import numpy as np
import pytest
import torch
from custom_objects import Normalized, resumed
from torch import nn
from torch.optim import SGD, Adam, Optimizer

import raytrainer as rt


class InADict(Optimizer):
    """Keeps an inner optimizer in a dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.inner = {"all": Adam(self.param_groups)}

    def step(self):
        self.inner["all"].step()


class OnMasters(Optimizer):
    """Keeps an inner optimizer over master weights in double precision."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.inner = Adam([p.detach().double() for p in self.param_groups[0]["params"]], 0.02)

    def step(self):
        pairs = list(
            zip(
                *(optimizer.param_groups[0]["params"] for optimizer in (self, self.inner)),
                strict=True,
            )
        )
        for parameter, master in pairs:
            master.grad = parameter.grad.double()
        self.inner.step()
        for parameter, master in pairs:
            parameter.detach().copy_(master)


class WithOddState(SGD):
    """Keeps a dict and a NumPy scalar in its group, and a deque in its state."""

    def step(self):
        group = self.param_groups[0]
        group.setdefault("counts", {"steps": 0})["steps"] += 1
        group["sum"] = group.get("sum", np.float32(0)) + np.float32(1)
        for parameter in group["params"]:
            norms = self.state[parameter].setdefault("norms", deque(maxlen=3))
            norms.append(float(parameter.grad.norm()))
            parameter.grad /= sum(norms) + group["counts"]["steps"] + float(group["sum"])
        super().step()


@pytest.mark.parametrize("optimizer_class", [InADict, OnMasters, WithOddState])
def test_optimizer_state_resumes_wherever_it_is_kept(trainer, optimizer_class):
    def optimizer(model):
        return optimizer_class(model.parameters())

    result = resumed(trainer, lambda: helpers.learner(optimizer=optimizer))
    unbroken = trainer(epochs=3).fit(helpers.learner(optimizer=optimizer), helpers.loader())
    helpers.assert_same_bits(result.model, unbroken.model)
    helpers.assert_close(
        result.model, helpers.plain_loop(helpers.loader(), optimizer=optimizer, epochs=3)
    )


def test_added_group_may_have_names_and_a_numpy_learning_rate(trainer):
    def add(context):
        group = {"params": [("bias", context.model.bias)], "lr": np.float32(0.001)}
        context.optimizer.add_param_group(group)

    def learner():
        return helpers.learner(optimizer=lambda model: Adam([("weight", model.weight)], 0.02))

    unbroken = trainer(epochs=3, callbacks=[helpers.At(2, add)]).fit(learner(), helpers.loader())
    result = resumed(trainer, learner, callbacks=lambda: [helpers.At(2, add)])
    helpers.assert_same_bits(result.model, unbroken.model)


def clipping(model):
    """Return an optimizer whose pre-step hook couples all parameters."""
    optimizer = SGD(model.parameters(), 0.5)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 0.05).item() and None
    )
    return optimizer


def coupled_late(model):
    """Return two optimizers, of which only the second couples its parameters."""
    return [SGD(model[:4].parameters(), 0.05), Normalized(model[4:].parameters(), 0.05)]


@pytest.mark.parametrize("optimizer", [clipping, coupled_late])
def test_zero1_detects_coupling_in_a_hook_and_in_a_later_optimizer(trainer, optimizer):
    def model():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)), nn.Linear(4, 2))

    learner = helpers.learner(model=model, optimizer=optimizer)
    result = trainer(workers=2, strategy="zero1").fit(learner, helpers.loader())
    helpers.assert_close(result.model, trainer().fit(learner, helpers.loader()).model)


def test_frozen_mask_that_is_only_permuted_is_still_saved(trainer):
    def model():
        masked = helpers.linear()
        masked.mask = nn.Parameter(torch.tensor([0.0, 1, 0, 1]), requires_grad=False)
        return masked

    def regrow():
        return [helpers.At(2, lambda context: context.model.mask.copy_(context.model.mask.flip(0)))]

    only_trained = rt.Checkpoints(weights="trainable")
    result = resumed(
        trainer, lambda: helpers.learner(model=model), callbacks=regrow, checkpoints=only_trained
    )
    assert result.model.mask.tolist() == [1, 0, 1, 0]
