"""Tests that each kind of bad input raises an error that names its cause."""

import threading
from types import SimpleNamespace

import helpers
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import raytrainer as rt
from raytrainer.utils import validation


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", "resnet"),
        ("step", lambda batch: batch),
        ("optimizer", helpers.sgd(helpers.linear())),
        ("optimizer", torch.optim.SGD),
        ("scheduler", lambda optimizer: None),
        ("schedule_every", "batch"),
        ("grad_accumulation", 0),
        ("grad_accumulation", 1.5),
        ("micro_batch_size", "small"),
        ("clip_norm", -1),
        ("precision", 16),
        ("grad_checkpointing", [nn.Linear]),
        ("ema", 1.0),
        ("on_nonfinite", "ignore"),
    ],
)
def test_learner_validates_its_arguments(name, value):
    with pytest.raises(rt.ConfigError, match=f"^{name}=.*use"):
        helpers.learner(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("name", "../x"),
        ("name", "a\x1b[31m"),
        ("storage_path", ""),
        ("epochs", 0),
        ("max_steps", True),
        ("max_seconds", float("nan")),
        ("seed", -1),
        ("workers", -1),
        ("workers", "2"),
        ("device", "gpu"),
        ("strategy", "zero3"),
        ("metrics", [tm.MeanMetric()]),
        ("metrics", {"mean": tm.MeanMetric}),
        ("mode", "lowest"),
        ("validate_every", 100),
        ("checkpoints", True),
        ("loggers", rt.MLflow()),
        ("loggers", [rt.MLflow]),
        ("progress", "bar"),
        ("callbacks", [print]),
    ],
)
def test_trainer_validates_its_arguments(name, value):
    with pytest.raises(rt.ConfigError, match=f"^{name}.*=.*use"):
        rt.Trainer(**{name: value})


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (DataLoader([]), "train is empty"),
        (helpers.loader(3, 8, drop_last=True), "drop_last drops all of its 3 samples"),
        (rt.Shards(lambda shard: []), "train is empty"),
        (helpers.regression(), "wrap it: DataLoader"),
        (lambda: [1, 2], "use a DataLoader"),
        (
            DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 0)),
            "DistributedSampler.*over all workers",
        ),
    ],
)
def test_unusable_training_data_is_refused(trainer, train, message):
    with pytest.raises(rt.ConfigError, match=message):
        trainer().fit(helpers.learner(), train)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, batch: model(batch[0]), r"shape \(4, 2\), but must be a scalar"),
        (lambda model, batch: {"cost": model(batch[0]).mean()}, "returned a dict as its loss"),
        (lambda model, batch: model(batch[0]).mean().item(), "has no gradient"),
        (lambda model, batch: rt.Output(model(batch[0]).mean(), weight=-1), "Output.weight=-1"),
        (lambda *_: rt.context().log("x", [1, 2]), "log one number or a string"),
        (lambda *_: rt.context().log("x" * 999, 1), "1 to 200 characters"),
        (lambda *_: rt.context().log("x", "y" * (validation.TEXT_LENGTH + 1)), "Log a part of it"),
    ],
)
def test_invalid_step_output_fails_all_workers(trainer, step, message):
    with pytest.raises(rt.ConfigError, match=message):
        trainer(workers=2).fit(helpers.learner(step=step), helpers.loader())


def test_too_many_metric_names_are_refused(trainer):
    def step(model, batch):
        for number in range(validation.METRIC_NAMES + 1):
            rt.context().log(f"id-{number}", 1)
        return helpers.mse(model, batch)

    with pytest.raises(rt.ConfigError, match="Keep step numbers and ids out of the names"):
        trainer().fit(helpers.learner(step=step), helpers.loader())


def test_metric_without_predictions_is_refused(trainer):
    learner = helpers.learner(step=lambda model, batch: helpers.mse(model, batch).loss)
    with pytest.raises(rt.ConfigError, match="'error' needs predictions"):
        trainer(metrics={"error": tm.MeanSquaredError()}).fit(learner, helpers.loader())


def test_deterministic_needs_a_micro_batch_size(trainer):
    with pytest.raises(rt.ConfigError, match="micro_batch_size=None"):
        trainer(deterministic=True).fit(helpers.learner(), helpers.loader())


def test_unwritable_storage_path_is_refused(trainer, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rt.ConfigError, match=r"storage_path: cannot write to .*file"):
        trainer(storage_path=tmp_path / "file").fit(helpers.learner(), helpers.loader())


def test_unpicklable_attribute_is_named(trainer):
    callback = rt.Callback()
    callback.client = SimpleNamespace(lock=threading.Lock())
    with pytest.raises(rt.ConfigError, match=r"callbacks\[0\]\.client\.lock \(a lock\)"):
        trainer(workers=2, callbacks=[callback]).fit(helpers.learner(), helpers.loader())


def test_unsavable_callback_state_is_refused_before_training(trainer):
    class UnsavableCallback(rt.Callback):
        def state_dict(self):
            return {"seen": SimpleNamespace()}

    with pytest.raises(rt.ConfigError, match=r"state_dict\(\)\['seen'\] is a SimpleNamespace"):
        trainer(callbacks=[UnsavableCallback()]).fit(helpers.learner(), helpers.loader())


def test_context_is_refused_outside_a_run():
    with pytest.raises(rt.ConfigError, match="only inside a step"):
        rt.context()
