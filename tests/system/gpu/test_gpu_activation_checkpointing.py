"""Checks that recomputed blocks draw the same random numbers, however they are called."""

import random
from dataclasses import dataclass

import gpus
import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Hidden:
    value: torch.Tensor


class Block(nn.Module):
    """Applies dropout to an input that it gets in any form, and scales it at random on the host."""

    def __init__(self, draws_on_host):
        super().__init__()
        self.linear, self.draws_on_host = nn.Linear(16, 16), draws_on_host

    def forward(self, given):
        value = {
            dict: lambda: given["value"][0],
            Hidden: lambda: given.value,
            torch.Tensor: lambda: given,
        }.get(type(given), given)()
        if self.draws_on_host:
            value = value * (random.random() + np.random.rand())  # noqa: NPY002
        return F.dropout(self.linear(value), 0.5).tanh()


CALLS = {
    "positional": lambda block, value: block(value),
    "keyword": lambda block, value: block(given=value),
    "nested keyword": lambda block, value: block(given={"value": [value]}),
    "dataclass": lambda block, value: block(Hidden(value)),
    "no tensor": lambda block, value: block(lambda: value),
    "host generators": lambda block, value: block(value),
}


class Network(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.blocks = nn.ModuleList(Block(call == "host generators") for _ in range(2))
        self.head, self.call = nn.Linear(16, 4), call

    def forward(self, value):
        for block in self.blocks:
            value = CALLS[self.call](block, value)
        return self.head(value)


@pytest.mark.parametrize("call", CALLS)
def test_checkpointing_keeps_the_weights_of_a_model_with_dropout(trainer, call):
    def fit(**options):
        learner = gpus.learner(model=lambda: Network(call), **options)
        return trainer(workers=0, epochs=1).fit(learner, gpus.loader(32)).model

    helpers.assert_same_bits(fit(grad_checkpointing=True), fit())


def test_checkpointing_of_transformers_keeps_the_weights_too(trainer):
    transformers = pytest.importorskip("transformers")

    class Layer(transformers.GradientCheckpointingLayer):
        def __init__(self):
            super().__init__()
            self.block = Block(draws_on_host=False)

        def forward(self, given):
            return self.block(given)

    class Model(transformers.PreTrainedModel):
        supports_gradient_checkpointing = True

        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.layer = Layer()

        def forward(self, value):
            return self.layer(given=value)

    def fit(**options):
        learner = gpus.learner(model=Model, **options)
        return trainer(workers=0, epochs=1).fit(learner, gpus.loader(32)).model

    helpers.assert_same_bits(fit(grad_checkpointing=True), fit())
