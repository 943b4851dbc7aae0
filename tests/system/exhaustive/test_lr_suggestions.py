"""The quality of `find_lr`'s suggestions, against a grid search and over several seeds.

The representative cases are in tests/unit/debug/test_lr_finder.py.
"""

import runpy

import helpers
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import raytrainer as rt


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_suggestion_on_digits_is_within_two_points_of_a_grid_search(trainer, kind):
    digits = runpy.run_path(str(helpers.ROOT / "examples/digits.py"))
    train, valid = digits["load"]()
    loader, (images, labels) = DataLoader(train, 64, shuffle=True), valid[:]

    def parts(rate):
        def optimizer(model):
            return getattr(torch.optim, kind)(model.parameters(), lr=rate)

        return {"model": digits["model"], "step": digits["step"], "optimizer": optimizer}

    def accuracy(rate):
        model = helpers.plain_loop(loader, epochs=10, **parts(rate)).eval()
        return (model(images).argmax(1) == labels).double().mean().item()

    search = trainer().find_lr(rt.Learner(**parts(1.0)), loader)
    assert accuracy(search.suggestion) >= max(map(accuracy, np.geomspace(1e-3, 3, 8))) - 0.02


def test_noisy_batches_do_not_lead_to_a_rate_from_the_flat_start(trainer):
    learner = helpers.learner(model=helpers.noisy_model, optimizer=helpers.adamw)
    for seed in range(8):
        runner = trainer(seed=seed, skip_steps=range(20, 30))
        assert (
            runner.find_lr(learner, DataLoader(helpers.Noisy(200), 8, shuffle=True)).suggestion
            > 1e-3
        )
