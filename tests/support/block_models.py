"""Models made of blocks, for the tests of sharding."""

import json
from pathlib import Path

import helpers
import torch
from safetensors.torch import load_file
from torch import nn

import raytrainer as rt


class Block(nn.Module):
    """A residual block, which FSDP shards as one unit."""

    def __init__(self, width=5):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, inputs):
        return inputs + self.linear(self.norm(inputs)).tanh()


class Net(nn.Module):
    """Has blocks whose width no worker count divides, and a head with no row for a third rank."""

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
    """Return a learner that trains `Net` with AdamW."""
    return helpers.learner(**{"model": Net, "optimizer": helpers.adamw, **overrides})


def plain_loop(batches, **overrides):
    """Return `Net` as the plain loop trains it with AdamW."""
    return helpers.plain_loop(batches, **{"model": Net, "optimizer": helpers.adamw, **overrides})


class Steps(rt.Callback):
    """Records each step that rank 0 ends, with the number of workers."""

    def __init__(self, path):
        self.notes = helpers.Notes(path)

    def on_step_end(self, context):
        if context.rank == 0:
            self.notes.add(context.step, context.world_size)

    def done(self):
        """Return the recorded steps in order, including those that were redone."""
        return [step for step, _ in self.notes.rows()]


def stored_weights(checkpoint):
    """Return a checkpoint's weights, read as Hugging Face's loaders read them."""
    folder = Path(checkpoint)
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in files.items()}
