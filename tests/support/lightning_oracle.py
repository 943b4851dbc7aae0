"""Trains a module with Lightning's own `Trainer` in one process, and compares a run with that."""

import copy
import logging
import warnings
from types import SimpleNamespace

import helpers
import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
CLASSES = 3


class Recorder(Logger):
    """Keeps every value that Lightning logs, as a list for each name."""

    name = version = "recorder"

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)

    def log_hyperparams(self, params):
        pass


def lightning_trainer(**settings):
    """Return a quiet Lightning trainer for one process, whose logger is a `Recorder`."""
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {"accelerator": "cpu", "num_sanity_val_steps": 0, "log_every_n_steps": 1}
    defaults |= dict.fromkeys(quiet, False)
    return lightning.Trainer(logger=Recorder(), **defaults | settings)


def lightning_fit(module, *data, **settings):
    """Train a copy of `module` with Lightning. Return it, its trainer and its logged values."""
    module, oracle = copy.deepcopy(module), lightning_trainer(**settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        oracle.fit(module, *data)
    values = {name: series for name, series in oracle.logger.values.items() if name != "epoch"}
    return SimpleNamespace(module=module, trainer=oracle, values=values)


def logged_series(result, name, length):
    """Return a name's values from the run's steps if they have `length`, else from its history."""
    steps = rt.open_run(result.path).steps().to_pydict()
    column = name.removeprefix("train/")
    column = f"logged/{column}" if f"logged/{column}" in steps else column
    if (
        column in steps
        and len(series := [v for v in steps[column] if v is not None and v == v]) == length
    ):
        return series
    column = "logged/loss" if name == "train/loss" else column
    keys = (f"valid/{name}", f"train/{column}")
    return [row[key] for row in result.history for key in keys if key in row]


def assert_like_lightning(result, expected, tolerance=1e-5):
    """Assert that a run has Lightning's weights, and every value that Lightning has logged."""
    helpers.assert_close(result.model, expected.module, tolerance)
    for name, series in expected.values.items():
        ours = logged_series(result, name, len(series))
        assert ours == pytest.approx(series, rel=10 * tolerance, abs=tolerance), name


def classes(samples=22, batch_size=8, seed=0):
    """Return a loader of a small classification task, whose last batch is short."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(samples, 4, generator=generator)
    return DataLoader(TensorDataset(inputs, inputs[:, :CLASSES].argmax(1)), batch_size=batch_size)


class Classifier(lightning.LightningModule):
    """A small module for the tests to subclass."""

    def __init__(self, lr=0.3):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, CLASSES))

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.5)
