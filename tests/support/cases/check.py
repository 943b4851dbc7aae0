"""Models, data and assertions for the tests of `check`."""

import helpers
import numpy as np
import torch.nn.functional as F
from custom_objects import MODULES, OPTIMIZERS, SOURCES
from torch import nn
from torch.utils.data import DataLoader

import raytrainer as rt

CALLS = 0


def run_check(trainer, learner=None, train=None, valid=None, steps=4, **settings):
    """Return the report of `check`, by default for a linear model and six batches."""
    data = helpers.loader(48) if train is None else train
    return trainer(**settings).check(learner or helpers.learner(), data, valid, steps=steps)


def findings_of(report):
    """Return the messages of a report's findings, by kind."""
    assert report.ok == (not report.findings)
    return {finding.kind: finding.message for finding in report.findings}


def noisy_norm():
    """Return a model with BatchNorm and dropout."""
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 2)
    )


def augmented():
    """Return a shuffling loader of randomly augmented samples."""
    return DataLoader(helpers.Noisy(48), 8, shuffle=True)


class Attending(nn.Module):
    """Has dropout inside attention and in `forward`, and two kinds of normalization."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
        self.norm = nn.BatchNorm1d(4, track_running_stats=False)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))

    def forward(self, inputs):
        inputs = F.dropout(self.norm(inputs), 0.2, self.training)
        return self.head(inputs + self.layer(inputs.view(-1, 2, 2)).flatten(1))


def counting_without_effect(model, batch):
    """Count the calls in a global that the loss does not depend on."""
    global CALLS
    CALLS += 1
    return helpers.mse(model, batch).loss * rt.context().step


SOUND = {
    "dropout inside modules": lambda: {"learner": helpers.learner(model=Attending)},
    "a counter that changes nothing": lambda: {
        "learner": helpers.learner(step=counting_without_effect)
    },
    "microbatches of one": lambda: {
        "learner": helpers.learner(micro_batch_size=1, grad_accumulation=2)
    },
    "bf16": lambda: {"learner": helpers.learner(precision="bf16"), "strategy": "zero1"},
    "objects with state": lambda: {
        "learner": helpers.learner(model=MODULES["hook"](), optimizer=OPTIMIZERS["wrapper"]),
        "train": SOURCES["rotating sampler"]()[0],
        "steps": 9,
        "epochs": 4,
    },
    "a stream": lambda: {
        "train": SOURCES["lossy position"]()[0],
        "valid": lambda: helpers.loader(),
    },
    "shards": lambda: {"train": SOURCES["shards"]()[0], "valid": SOURCES["shards"]()[0]},
    "a run of one step": lambda: {"max_steps": 1, "valid": helpers.loader()},
}
QUICK_SOUND = ["a stream", "shards"]


def assert_sound_code_passes(check, kind):
    """Assert that an entry of `SOUND` gives no finding, and that all of it was compared."""
    report = check(**SOUND[kind]())
    assert findings_of(report) == {}
    assert not any("could not be compared" in note for note in report.notes)


def assert_mixing_is_found(check, layer):
    """Assert that a layer that mixes samples is found, unless the batch scope is local."""

    def model():
        return nn.Sequential(layer(), noisy_norm())

    message = findings_of(check(helpers.learner(model=model), augmented()))["cutting"]
    assert "The output of model" in message
    assert 'batch_scope="local"' in message
    assert check(helpers.learner(model=model, batch_scope="local"), augmented()).ok


class Jittered(helpers.Noisy):
    """Adds noise from a NumPy generator, seeded or not."""

    def __init__(self, seed):
        super().__init__(48)
        self.seed, self.generator = seed, np.random.default_rng(0)

    def __getitem__(self, index):
        inputs, targets = self.clean[index]
        generator = self.generator if self.seed else np.random.default_rng()
        return inputs + generator.random(), targets
