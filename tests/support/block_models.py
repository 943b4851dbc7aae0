"""Models with blocks, for the tests of sharding."""

import json
from pathlib import Path

import helpers
import torch
from safetensors.torch import load_file
from torch import nn

import raytrainer as rt


class Block(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, inputs):
        return inputs + self.linear(self.norm(inputs)).tanh()


class Net(nn.Module):
    """Its widths divide among no number of workers, and its head leaves the third no row."""

    def __init__(self, block=Block):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 5), nn.Linear(5, 2)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.arange(2.0), persistent=False)

    def forward(self, inputs):
        return self.head(self.body(self.stem(inputs))) * self.gain + self.shift

    def body(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


def learner(**overrides):
    return helpers.learner(**{"model": Net, "optimizer": helpers.adamw, **overrides})


def plain_loop(batches, **overrides):
    return helpers.plain_loop(batches, **{"model": Net, "optimizer": helpers.adamw, **overrides})


class Steps(rt.Callback):
    """Notes each step that worker 0 ends, and on how many workers."""

    def __init__(self, path):
        self.notes = helpers.Notes(path)

    def on_step_end(self, context):
        if context.rank == 0:
            self.notes.add(context.step, context.world_size)

    def done(self):
        return [step for step, _ in self.notes.rows()]


def stored_weights(checkpoint):
    """As Hugging Face's loaders read them."""
    folder = Path(checkpoint)
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in places.items()}
