"""Defines the model and the training. Only the head has this file, yet all workers import it."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
        generator = torch.Generator().manual_seed(1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)


def loader(shuffle):
    """Return seven batches. The last holds one sample, which leaves a worker idle."""
    inputs = torch.randn(97, 8, generator=torch.Generator().manual_seed(2))
    samples = TensorDataset(inputs, inputs[:, :3].argmax(1))
    return DataLoader(samples, batch_size=16, shuffle=shuffle)


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def fit(*, exact, **settings):
    learner = rt.Learner(
        model=Net, step=step, optimizer=optimizer, micro_batch_size=4 if exact else None
    )
    return rt.Trainer(deterministic=exact, loggers=[], **settings).fit(learner, loader(exact))


class StepRecorder(rt.Callback):
    """Records each step on the disk of the host that took part in it.

    After step `hold` it waits for the test, so that a fault always comes in mid-run.
    """

    def __init__(self, name, hold):
        self.name, self.hold = name, hold

    def on_step_end(self, context):
        with (Path.home() / f"{self.name}.steps").open("a") as notes:
            notes.write(f"{context.step} {context.rank} {context.world_size}\n")
        while context.step == self.hold and not (Path.home() / f"{self.name}.go").exists():
            time.sleep(0.05)
