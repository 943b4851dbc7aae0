"""Tests that what cannot be run as Lightning runs it is refused by name."""

import lightning
import numpy as np
import pytest
import torch
import torchmetrics as tm
from lightning_oracle import Classifier, classes

import raytrainer as rt


class Meter:
    total = 0

    def __init__(self):
        self.total = 0.0


class Undeclared(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))

    def update(self, values):
        self.total += values.sum()

    def compute(self):
        return self.total


def module_with(**methods):
    """Return a classifier with more methods. `in_training` and `in_validation` run in its steps."""

    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.count, self.hidden, self.items, self.meter = 0, None, [], Meter()
            self.counts, self.array = torch.zeros(3), np.zeros(3)
            self.mean, self.undeclared = tm.MeanMetric(), Undeclared()

        def training_step(self, batch, batch_idx):
            methods.get("in_training", slice)(self, batch)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            methods.get("in_validation", slice)(self, batch)

    return type("Mine", (Module,), methods)()


def nothing(self, *arguments, **options):
    pass


REFUSED = {
    "optimizer_step": {"optimizer_step": nothing},
    "on_validation_model_eval": {"on_validation_model_eval": nothing},
    "validation_epoch_end": {"validation_epoch_end": nothing},
    "dataloader_iter": {"training_step": lambda self, dataloader_iter: None},
    "Timer": {"configure_callbacks": lambda self: lightning.pytorch.callbacks.Timer()},
    "returns -1": {"on_train_batch_start": lambda self, batch, batch_idx: -1},
    "gets no batch": {"on_train_batch_end": lambda self, outputs, batch, batch_idx: batch[0]},
    "self.trainer.fit_loop": {"on_train_start": lambda self: self.trainer.fit_loop},
    "self.trainer.strategy.broadcast": {"on_fit_end": lambda self: self.trainer.strategy.broadcast},
    "sets self.trainer.max_epochs": {
        "on_fit_start": lambda self: setattr(self.trainer, "max_epochs", 5)
    },
    "self.logger has no watch": {"on_fit_start": lambda self: self.logger.watch(self)},
    "reads self.count": {"in_training": lambda self, _: setattr(self, "count", self.count + 1)},
    "reads self.hidden": {
        "in_training": lambda self, batch: setattr(
            self, "hidden", batch[0].mean() + (0 if self.hidden is None else self.hidden)
        )
    },
    "reads self.meter.total": {
        "in_validation": lambda self, batch: setattr(self.meter, "total", batch[0].sum()),
        "on_validation_epoch_end": lambda self: self.log("total", self.meter.total * 1),
    },
    "changes self.counts in place": {"in_validation": lambda self, _: self.counts.add_(1)},
    "changes self.array in place": {"in_validation": lambda self, _: np.add.at(self.array, 0, 1)},
    "reads self.items while": {
        "in_validation": lambda self, batch: len(self.items) < 2 and self.items.append(batch)
    },
    "appends to self.items.* does not follow": {
        "in_training": lambda self, batch: self.items.append(batch[0].std()),
        "on_train_epoch_end": lambda self: torch.stack(self.items),
    },
    "self.items holds a Meter": {
        "in_validation": lambda self, _: self.items.append(Meter()),
        "on_validation_epoch_end": lambda self: self.items[0].total,
    },
    r"self.mean.compute\(\) in a step": {
        "in_training": lambda self, batch: (self.mean.update(batch[0]), self.mean.compute())
    },
    "state total cannot be merged": {
        "in_training": lambda self, batch: self.undeclared.update(batch[0]),
        "on_train_epoch_end": lambda self: self.undeclared.compute(),
    },
    "sets the learning rate in a step": {
        "in_training": lambda self, _: self.optimizers().param_groups[0].update(lr=0.5)
    },
    "monitors 'missing'": {
        "configure_optimizers": lambda self: {
            "optimizer": (optimizer := torch.optim.SGD(self.parameters())),
            "lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer),
            "monitor": "missing",
        }
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_error_names_what_is_not_supported(trainer, message):
    with pytest.raises(rt.RaytrainerError, match=message):
        trainer(workers=2).fit(module_with(**REFUSED[message]), classes(), classes())


def test_a_cache_that_no_sample_affects_is_kept(trainer):
    def in_training(self, batch):
        if self.hidden is None:
            self.hidden = torch.eye(3)
        assert self.hidden.trace() == 3

    assert (
        trainer(workers=2, epochs=2).fit(module_with(in_training=in_training), classes()).steps == 6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: rt.from_lightning(torch.nn.Linear(1, 1)), "LightningModule"),
        (lambda t: rt.from_lightning(Classifier(), optimizer=print), "optimizer"),
        (lambda t: t.fit(Classifier()), "train_dataloader"),
        (lambda t: t.predict(Classifier(), [classes(), classes()]), "several loaders"),
    ],
)
def test_wrong_arguments_are_explained(trainer, call, message):
    with pytest.raises(rt.ConfigError, match=message):
        call(trainer())
