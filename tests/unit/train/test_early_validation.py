"""Tests that a validation batch is tried after the first step, and that it changes no result."""

import functools
import random
from collections import Counter

import helpers
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import MulticlassAccuracy

import raytrainer as rt
from raytrainer.train.early_validation import EarlyValidation

WRONG = DataLoader([(torch.ones(3), torch.ones(2))] * 4, 2)
FAULTS = {
    "step": ({"valid_step": lambda model, batch: model.forwad(batch)}, {}, helpers.loader()),
    "metric function": ({}, {"valid/m": lambda output: output.pred.sum()}, helpers.loader()),
    "metric object": ({}, {"valid/m": MulticlassAccuracy(5)}, helpers.loader()),
    "second set": ({}, {}, {"right": helpers.loader(), "wrong": WRONG}),
}


@pytest.mark.parametrize(("fault", "workers"), [*((fault, 0) for fault in FAULTS), ("step", 2)])
def test_a_fault_shows_before_the_second_step(trainer, fault, workers):
    fields, metrics, valid = FAULTS[fault]
    with pytest.raises(rt.TrainingError, match="in validation after step 1"):
        trainer(workers=workers, metrics=metrics).fit(
            helpers.learner(**fields), helpers.loader(), valid
        )


class Recording(nn.Module):
    """Keeps many kinds of state in its validation step, all of which show in the loss."""

    def __init__(self):
        super().__init__()
        self.net, self.table = helpers.noisy_model(), nn.Embedding(2, 2, max_norm=0.1)
        self.register_buffer("seen", torch.zeros(()))
        self.outputs, self.total, self.calls = {"losses": []}, torch.zeros(()), 0
        self.error, self.rng, self.is_used = (
            MeanAbsoluteError(sync_on_compute=False),
            random.Random(0),
            False,
        )

    def forward(self, inputs):
        return self.net(inputs) + self.table.weight[0] + self.seen / 10 + self.is_used


class Collector(rt.Callback):
    def __init__(self):
        self.sizes = Counter()

    def on_validation_end(self, context):
        context.log("collected", self.sizes.total())


class Stream(IterableDataset):
    def __init__(self, samples=None):
        self.passes, self.samples = 0, samples

    def __iter__(self):
        self.passes += 1
        for _, (x, y) in zip(range(4), self.samples or helpers.regression(), strict=False):
            yield x * self.passes, y


def stateful_fit(trainer, **settings):
    def valid_step(model, batch):
        nonlocal calls
        output, state = helpers.mse(model, batch), rt.context().state
        model.outputs["losses"].append(output.loss)
        model.error.update(output.preds, output.targets)
        model.total += output.loss
        model.seen += 1
        model.calls, model.is_used, calls = model.calls + 1, True, calls + 1
        collector.sizes[len(batch[0])] += 1
        if not settings:
            model.table(torch.tensor(0))
            state["calls"] = state.get("calls", 0) + 1
        kept = sum(model.outputs["losses"]) + model.total + model.error.sum_abs_error
        return kept + model.calls + calls + state.get("calls", 0) + model.rng.random()

    calls, collector = 0, Collector()
    valid = {"plain": helpers.loader(8, 4), "stream": DataLoader(Stream(), 2)}
    valid["once"] = DataLoader(Stream(iter(list(helpers.regression()))), 2)
    return trainer(epochs=2, callbacks=[collector], **settings).fit(
        helpers.learner(model=Recording, valid_step=valid_step, ema=0.5),
        DataLoader(helpers.Noisy(24), 8, shuffle=True),
        valid,
    )


@pytest.mark.parametrize("settings", [{}, {"workers": 2, "strategy": "fsdp"}], ids=str)
def test_the_trial_changes_no_result(trainer, monkeypatch, settings):
    result = stateful_fit(trainer, **settings)
    monkeypatch.setattr(EarlyValidation, "run_once", lambda self: None)
    expected = stateful_fit(trainer, **settings)
    assert result.history == expected.history
    helpers.assert_same_bits(result.model, expected.model)


@pytest.mark.parametrize("is_used", [False, True])
def test_the_trial_leaves_nothing_in_a_functions_cache(trainer, is_used):
    @functools.cache
    def step_in(epoch):
        return epoch and rt.context().step

    def valid_step(model, batch):
        return torch.tensor(float(step_in(rt.context().epoch)))

    if is_used:
        step_in(0)
    result = trainer().fit(helpers.learner(valid_step=valid_step), *[helpers.loader()] * 2)
    assert result.metrics["valid/loss"] == 3


def test_the_trial_is_undone_in_a_large_tensor_and_beside_large_data(trainer):
    def valid_step(model, batch):
        bank[0] += 1
        nested[0][0][0][0][0] += 10
        return bank[0] + nested[0][0][0][0][0].item()

    bank, nested, valid = torch.zeros(3 << 20), [[[[[np.zeros(1)]]]]], helpers.loader(8)
    valid.dataset.images = [np.zeros(4 << 20, np.uint8) for _ in range(16)]
    result = trainer().fit(helpers.learner(valid_step=valid_step), helpers.loader(), valid)
    assert result.metrics["valid/loss"] == 11


def test_a_custom_loop_may_prepare_the_validation(trainer, caplog):
    def loop(training):
        while not training.should_stop():
            training.train()
            training.model.scale = 2.0
            training.validate()

    learner = helpers.learner(valid_step=lambda model, batch: torch.tensor(model.scale))
    result = trainer(loop=loop).fit(learner, helpers.loader(), helpers.loader())
    assert result.metrics["valid/loss"] == 2
    assert "no attribute 'scale'" in caplog.text


def test_the_trial_is_one_marked_batch_that_no_listener_sees(trainer, tmp_path):
    def valid_step(model, batch):
        with (tmp_path / "calls").open("a") as file:
            print(rt.context().step, rt.context().is_trial, file=file)
        return helpers.mse(model, batch)

    learner = helpers.learner(valid_step=valid_step, batch_scope="local")
    trainer(progress=(events := helpers.Events())).fit(
        learner, helpers.loader(), helpers.loader(16)
    )
    assert (tmp_path / "calls").read_text().splitlines() == ["1 True", "3 False", "3 False"]
    started = [event.split for event in events if type(event).__name__ == "SplitStarted"]
    assert started == ["train", "valid"]


def test_a_validation_may_need_its_hook_and_all_its_samples(trainer):
    class Prepare(rt.Callback):
        def on_validation_start(self, context):
            context.model.scale = getattr(context.model, "scale", 0) + 1
            context.optimizer.param_groups[0]["lr"] /= 2

    def valid_step(model, batch):
        rt.context().log("scale", model.scale)
        return helpers.mse(model, batch)

    metrics = {"valid/tenth": lambda output: output.preds[9, 0]}
    result = trainer(callbacks=[Prepare()], metrics=metrics).fit(
        helpers.learner(valid_step=valid_step), helpers.loader(), helpers.loader()
    )
    assert result.metrics["valid/scale"] == 1
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


@pytest.mark.parametrize(
    ("every", "positions"),
    [(rt.Every(epochs=2), [(2, 6), (3, 9)]), (rt.Every(steps=4), [(2, 4), (3, 8), (3, 9)])],
)
def test_a_validation_may_need_its_own_step_number(trainer, every, positions):
    def valid_step(model, batch):
        return torch.tensor(float(positions.index((rt.context().epoch, rt.context().step))))

    runner, learner = (
        trainer(epochs=3, validate_every=every),
        helpers.learner(valid_step=valid_step),
    )
    assert runner.fit(learner, helpers.loader(), helpers.loader()).status == "completed"


def test_a_view_of_a_sharded_weight_is_not_read_once_it_is_freed(trainer):
    class Viewing(nn.Linear):
        def forward(self, inputs):
            self.views = {"weight": self.weight.detach().t()}
            return super().forward(inputs)

    learner = helpers.learner(model=lambda: nn.Sequential(Viewing(4, 4), Viewing(4, 2)))
    runner = trainer(workers=2, strategy=rt.FSDP(blocks=[Viewing]))
    assert runner.fit(learner, helpers.loader(), helpers.loader()).status == "completed"
