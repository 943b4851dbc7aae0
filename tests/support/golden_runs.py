"""The trainings of which `tests/runs` keeps the first part, as a release stored it."""

import helpers
import torch
import torchmetrics as tm
from torch import nn
from torch.optim import lr_scheduler

import raytrainer as rt


def fit_plain(trainer, **settings):
    """`format-N`: stopped after step 4."""
    learner = helpers.learner(
        optimizer=helpers.adamw,
        scheduler=lambda optimizer, total: lr_scheduler.StepLR(optimizer, 2, 0.5),
        ema=0.5,
    )
    own = trainer(epochs=3, metrics={"mae": tm.MeanAbsoluteError()}, **settings)
    return own.fit(learner, helpers.loader(shuffle=True), helpers.loader())


def fit_split(trainer, callbacks=(), strategy="zero1", **settings):
    """`zero1-N` and `fsdp-N`: stopped after step 7, with state on each of two workers."""
    learner = helpers.learner(
        model=lambda: nn.Sequential(nn.BatchNorm1d(4), helpers.noisy_model()),
        optimizer=helpers.adamw,
        scheduler=lambda o, _: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0),
        valid_step=helpers.scripted([1.0, 2.0, 3.0, 0.5]),
        ema=0.5,
        batch_scope="local",  # As BatchNorm was in those releases.
    )
    own = trainer(
        epochs=4,
        workers=2,
        strategy=strategy,
        metrics={"train/mae": tm.MeanAbsoluteError()},
        callbacks=[helpers.Counter(), *callbacks],
        **settings,
    )
    return own.fit(
        learner, torch.utils.data.DataLoader(helpers.Noisy(24), 8, True), helpers.loader()
    )


RATES = [0.1, 0.05, 0.02]


def at_rate(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr, momentum=0.5)


def sweep(storage, **settings):
    """`sweep-N`: one trial finished, one stopped after step 5, and one never begun."""
    from ray import tune

    def build(config):
        return helpers.learner(optimizer=at_rate(config["lr"])), helpers.loader(), helpers.loader()

    quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none"}
    own = rt.Trainer(name="sweep", storage_path=storage, epochs=3, **quiet, **settings)
    return own.sweep(build, {"lr": tune.grid_search(RATES)})


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(24.0).view(6, 4).repeat(4, 1))


def predict(trainer, folder, kind, fails_at=None):
    """`predictions-N`: of each kind of data, a folder whose call failed at its ninth batch."""
    calls = iter(range(1, 99))

    def step(model, batch):
        assert next(calls) != fails_at
        return model(batch)

    def model():
        return nn.Linear(4, 2).apply(lambda m: [nn.init.ones_(p) for p in m.parameters()])

    rows = Numbers() if kind == "stream" else list(Numbers())
    learner = rt.Learner(model=model, predict_step=step)
    return trainer().predict(learner, torch.utils.data.DataLoader(rows, 2), output=folder)
