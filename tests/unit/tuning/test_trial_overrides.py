"""Tests which keys of a search space set the trainer's fields because no user code reads them."""

import helpers
import pytest
import torch

import raytrainer as rt
from raytrainer.tuning.overrides import find_unread_settings


def sgd_with_lr(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def build(config):
    return helpers.learner(optimizer=sgd_with_lr(config["lr"])), helpers.loader(), helpers.loader()


def seeding_build(config):
    torch.manual_seed(config["seed"])
    return helpers.learner(), helpers.loader()


@pytest.mark.parametrize(
    ("function", "config", "applied"),
    [
        (build, {"lr": 0.1, "seed": 3, "epochs": 4, "name": "a label"}, {"seed": 3, "epochs": 4}),
        (seeding_build, {"seed": 3}, {"seed": 3}),
        (lambda config: (helpers.learner(), helpers.loader(config["seed"])), {"seed": 3}, {}),
        (lambda config: (helpers.learner(), dict(**config)), {"seed": 3, "epochs": 4}, {"seed": 3}),
    ],
)
def test_unread_keys_of_the_space_set_trainer_fields(function, config, applied):
    torch.manual_seed(0)
    built = list(function(config))
    settings = find_unread_settings(
        config, ["name"], given=[function], built=built, torch_seed=torch.initial_seed()
    )
    assert settings == applied


def test_varying_field_that_cannot_be_applied_is_rejected():
    with pytest.raises(rt.ConfigError, match="all trials would be the same"):
        find_unread_settings(
            {"workers": 2}, [], given=[build], built=[helpers.learner()], torch_seed=0
        )
