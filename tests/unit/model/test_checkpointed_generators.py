"""A checkpointed block that has its own generator gets the gradients of an ordinary block."""

import random

import block_models
import helpers
import numpy as np
import pytest
import torch

GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda rng: torch.rand(5, generator=rng)),
    "numpy": (lambda: np.random.default_rng(1), lambda rng: rng.random()),
    "random": (lambda: random.Random(1), lambda rng: rng.random()),
}


@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_recomputation_repeats_the_draws_from_a_blocks_own_generator(trainer, make, draw):
    class Noisy(block_models.Block):
        def __init__(self):
            super().__init__()
            self.rng = make()

        def forward(self, inputs):
            return (super().forward(inputs) * draw(self.rng)).sin()

    def fit(**options):
        learner = block_models.learner(model=lambda: block_models.Net(Noisy), **options)
        return trainer().fit(learner, helpers.loader()).model

    helpers.assert_same_bits(fit(grad_checkpointing=True), fit())
