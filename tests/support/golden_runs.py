"""Defines the calls whose first part `tests/runs` holds, exactly as a release stored it.

A stored run resumes only as the same job, so the models, steps and settings here must not change.
"""

import helpers
import torch
import torchmetrics as tm
from torch import nn
from torch.optim import lr_scheduler

import raytrainer as rt


def fit_plain(trainer, **settings):
    """Train the job of `format-N`, which was stopped after step 4."""
    learner = helpers.learner(
        optimizer=helpers.adamw,
        scheduler=lambda optimizer, total: lr_scheduler.StepLR(optimizer, 2, 0.5),
        ema=0.5,
    )
    configured = trainer(epochs=3, metrics={"mae": tm.MeanAbsoluteError()}, **settings)
    return configured.fit(learner, helpers.loader(shuffle=True), helpers.loader())


def fit_split(trainer, callbacks=(), strategy="zero1", **settings):
    """Train the job of `zero1-N` and `fsdp-N`, which was stopped after step 7 on two workers."""
    learner = helpers.learner(
        model=lambda: nn.Sequential(nn.BatchNorm1d(4), helpers.noisy_model()),
        optimizer=helpers.adamw,
        scheduler=lambda o, _: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0),
        valid_step=helpers.scripted([1.0, 2.0, 3.0, 0.5]),
        ema=0.5,
        batch_scope="local",  # As BatchNorm was in those releases.
    )
    configured = trainer(
        epochs=4,
        workers=2,
        strategy=strategy,
        metrics={"train/mae": tm.MeanAbsoluteError()},
        callbacks=[helpers.Counter(), *callbacks],
        **settings,
    )
    return configured.fit(
        learner, torch.utils.data.DataLoader(helpers.Noisy(24), 8, True), helpers.loader()
    )


RATES = [0.1, 0.05, 0.02]


def at_rate(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr, momentum=0.5)


def sweep(storage, **settings):
    """Run the sweep of `sweep-N`: one trial completed, one stopped at step 5, one not begun."""
    from ray import tune

    def build(config):
        return helpers.learner(optimizer=at_rate(config["lr"])), helpers.loader(), helpers.loader()

    quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none"}
    configured = rt.Trainer(name="sweep", storage_path=storage, epochs=3, **quiet, **settings)
    return configured.sweep(build, {"lr": tune.grid_search(RATES)})


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(24.0).view(6, 4).repeat(4, 1))


def predict(trainer, folder, kind, fails_at=None):
    """Predict as for `predictions-N`, whose calls failed at the ninth batch."""
    calls = iter(range(1, 99))

    def step(model, batch):
        assert next(calls) != fails_at
        return model(batch)

    def model():
        return nn.Linear(4, 2).apply(lambda m: [nn.init.ones_(p) for p in m.parameters()])

    rows = Numbers() if kind == "stream" else list(Numbers())
    learner = rt.Learner(model=model, predict_step=step)
    return trainer().predict(learner, torch.utils.data.DataLoader(rows, 2), output=folder)
