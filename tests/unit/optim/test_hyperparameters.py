"""Tests that every change to an optimizer's hyperparameters is recorded, however it is made."""

from array import array

import helpers
import pytest
import torch

from raytrainer.optim.hyperparameters import HyperparameterTracker


def assign(group, value):
    group["lr"] = value


def fill(group, value):
    group["lr"].fill_(value)


def edit_list(group, value):
    group["betas"][0] = value


@pytest.mark.parametrize(
    ("settings", "change", "name"),
    [
        (lambda: {}, assign, "lr"),
        (lambda: {"lr": torch.tensor(0.5)}, fill, "lr"),
        (lambda: {"betas": [0.5, 0.9]}, edit_list, "betas/0"),
    ],
)
def test_change_after_unchanged_steps_is_recorded(settings, change, name):
    optimizer, tracker = helpers.adamw(helpers.linear()), HyperparameterTracker()
    (group,) = optimizer.param_groups
    group.update(settings())
    for value in (0.5, 0.25, 0.5):
        change(group, value)
        for _ in range(2):
            tracker.add(tracker.read([optimizer], ""))
            assert array("d", tracker.last[f"/0/AdamW/{name}"]).tolist() == [value]
