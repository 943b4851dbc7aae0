"""`check` finds code whose result depends on the split, a resume or the workers, and says why.

Sound code must pass, and the caller's objects must stay unchanged.
"""

import itertools
import threading
from functools import partial

import helpers
import pytest
import torch
import torch.distributed.nn
from cases.check import (
    QUICK_SOUND,
    Jittered,
    assert_mixing_is_found,
    assert_sound_code_passes,
    augmented,
    findings_of,
    noisy_norm,
    run_check,
)
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

import raytrainer as rt


@pytest.fixture
def check(trainer):
    return partial(run_check, trainer)


def test_dropout_augmentation_and_batch_norm_pass_without_side_effects(check, tmp_path, capsys):
    model, counter = noisy_norm(), helpers.Counter()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    random_state = torch.get_rng_state()
    learner = helpers.learner(model=model, optimizer=helpers.adamw, ema=0.9)
    settings = {"name": "mine", "callbacks": [counter], "metrics": {"mse": MeanSquaredError()}}
    report = check(learner, augmented(), helpers.loader(), **settings)
    assert findings_of(report) == {}
    assert report.notes == []
    assert capsys.readouterr().out == f"{report}\n"
    helpers.assert_same_bits(model, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert counter.steps == 0
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("kind", QUICK_SOUND)
def test_sound_code_passes(check, kind):
    assert_sound_code_passes(check, kind)


class Centring(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


@pytest.mark.parametrize("layer", [Centring])
def test_mixing_inside_the_model_is_found_despite_noise(check, layer):
    assert_mixing_is_found(check, layer)


class WithHiddenState(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.hidden = nn.GRUCell(4, 4), nn.Linear(4, 2), None

    def forward(self, inputs):
        fits = self.hidden is not None and len(self.hidden) == len(inputs)
        hidden = self.cell(inputs, self.hidden if fits else None)
        self.hidden = hidden.detach()
        return self.head(hidden)


def closure():
    calls = itertools.count(1)
    return lambda model, batch: helpers.mse(model, batch).loss / next(calls)


@pytest.mark.parametrize(
    ("learner", "name"),
    [
        (lambda: helpers.learner(model=WithHiddenState), "model.hidden"),
        (lambda: helpers.learner(step=closure()), "step.calls"),
    ],
)
def test_hidden_state_of_a_step_is_named(check, learner, name):
    findings = findings_of(check(learner()))
    assert list(findings) == ["cutting", "resume", "workers"]
    assert all(name in message for message in findings.values())
    assert "rt.context().state" in findings["resume"]


def test_unsaved_callback_state_is_named(check):
    class Decay(rt.Callback):
        factor = 1.0

        def on_step_end(self, context):
            self.factor *= 0.9
            context.optimizer.param_groups[0]["lr"] = 0.05 * self.factor

    findings = findings_of(check(callbacks=[Decay()]))
    assert list(findings) == ["resume"]
    assert "No checkpoint holds Decay.factor" in findings["resume"]


def test_hidden_state_of_a_dataset_is_named(check):
    class CountingLoads(helpers.Noisy):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            inputs, targets = self.clean[index]
            return inputs / self.loads, targets

    findings = findings_of(check(train=DataLoader(CountingLoads(48), 8)))
    assert list(findings) == ["resume", "workers"]
    assert all("train.dataset.loads" in message for message in findings.values())


def test_unseeded_generator_gives_a_note(check):
    report = check(train=DataLoader(Jittered(seed=False), 8))
    assert report.ok
    assert "Two runs of the same code" in str(report)


def test_weights_that_drift_between_ranks_are_named(check):
    learner = helpers.learner(
        model=lambda: nn.Embedding(48, 4, max_norm=1.0),
        step=lambda model, batch: model(batch).square().mean(),
    )
    assert (
        "copies of weight differ"
        in findings_of(check(learner, DataLoader(range(48), 8)))["workers"]
    )


class Late(rt.Callback):
    def on_epoch_end(self, context):
        raise KeyError("late\x1b[2J")


class Unsavable(rt.Callback):
    def on_step_end(self, context):
        self.kept = object()

    def state_dict(self):
        return vars(self)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            lambda: {"learner": helpers.learner(step=lambda model, batch: 1 / 0)},
            "ZeroDivisionError",
        ),
        (lambda: {"learner": helpers.learner(valid_step=lambda m, b: b[2])}, "in validation"),
        (lambda: {"monitor": "valid/acuracy", "mode": "max"}, "valid/acuracy"),
        (lambda: {"monitor": "train/acuracy", "mode": "max"}, "train/acuracy"),
        (lambda: {"callbacks": [Late()]}, "on_epoch_end"),
        (lambda: {"callbacks": [Unsavable()]}, "cannot hold"),
        (lambda: {"callbacks": [helpers.At(9, threading.Lock())]}, "callbacks[0].action"),
        (lambda: {"train": lambda: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_errors_that_a_long_run_would_hit_later_are_found(check, capsys, arguments, cause):
    findings = findings_of(check(**{"valid": helpers.loader(), **arguments()}))
    assert list(findings) == ["error"]
    assert cause in findings["error"]
    assert "\x1b" not in capsys.readouterr().out


def test_only_the_start_of_the_data_is_read(check):
    endless = rt.Shards(lambda shard: itertools.repeat(next(iter(helpers.loader()))))
    assert check(train=endless, valid=endless).ok


@pytest.mark.parametrize("arguments", [{"steps": 0}, {"train": [1, 2]}, {"learner": "mine"}])
def test_bad_arguments_are_refused(check, arguments):
    with pytest.raises(rt.ConfigError, match=next(iter(arguments))):
        check(**arguments)
