"""`check` finds code whose result depends on the split, a resume or the workers, and says why.

Sound code must pass, and the caller's objects must stay unchanged.
"""

import itertools
import threading

import custom_objects
import helpers
import numpy as np
import pytest
import torch
import torch.distributed.nn
import torch.nn.functional as F
from custom_objects import MODULES, OPTIMIZERS, SOURCES
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from torchmetrics import MeanSquaredError

import raytrainer as rt

CALLS = 0


@pytest.fixture
def check(trainer):
    def run(learner=None, train=None, valid=None, steps=4, **settings):
        data = helpers.loader(48) if train is None else train
        return trainer(**settings).check(learner or helpers.learner(), data, valid, steps=steps)

    return run


def findings_of(report):
    assert report.ok == (not report.findings)
    return {finding.kind: finding.message for finding in report.findings}


def noisy_norm():
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 2)
    )


def augmented():
    return DataLoader(helpers.Noisy(48), 8, shuffle=True)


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


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
        self.norm = nn.BatchNorm1d(4, track_running_stats=False)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))

    def forward(self, inputs):
        inputs = F.dropout(self.norm(inputs), 0.2, self.training)
        return self.head(inputs + self.layer(inputs.view(-1, 2, 2)).flatten(1))


def counting_without_effect(model, batch):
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


@pytest.mark.parametrize("kind", SOUND)
def test_sound_code_passes(check, kind):
    report = check(**SOUND[kind]())
    assert findings_of(report) == {}
    assert not any("could not be compared" in note for note in report.notes)


def class_weighted(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1].argmax(1), torch.tensor([1.0, 9.0]))


def centred(model, batch):
    preds = model(batch[0])
    return F.mse_loss(preds - preds.mean(0), batch[1])


def hand_masked(model, batch):
    counts = batch[1] > 0
    return ((model(batch[0]) - batch[1]).square() * counts).sum() / counts.sum()


@pytest.mark.parametrize(
    "step", [class_weighted, centred, hand_masked, lambda m, b: helpers.mse(m, b).loss.sqrt()]
)
def test_loss_that_fit_combines_exactly_passes(check, step):
    assert findings_of(check(helpers.learner(model=noisy_norm, step=step), augmented())) == {}


class Centring(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


class Functional(nn.Module):
    def forward(self, inputs):
        return F.batch_norm(inputs, None, None, training=True)


@pytest.mark.parametrize("layer", [Centring, Functional])
def test_mixing_inside_the_model_is_found_despite_noise(check, layer):
    def model():
        return nn.Sequential(layer(), noisy_norm())

    message = findings_of(check(helpers.learner(model=model), augmented()))["cutting"]
    assert "The output of model" in message
    assert 'batch_scope="local"' in message
    assert check(helpers.learner(model=model, batch_scope="local"), augmented()).ok


def test_unmasked_padding_passes(check):
    def step(model, batch):
        return model(batch).square().mean()

    rows = [torch.ones(1 + number % 7, 4) for number in range(32)]
    data = DataLoader(rows, 8, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    assert findings_of(check(helpers.learner(step=step), data)) == {}


def test_step_that_needs_the_global_batch_passes(check):
    learner = helpers.learner(step=lambda model, batch: model(batch[0].view(8, 4)).mean())
    assert findings_of(check(learner)) == {}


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


class Jittered(helpers.Noisy):
    def __init__(self, seed):
        super().__init__(48)
        self.seed, self.generator = seed, np.random.default_rng(0)

    def __getitem__(self, index):
        inputs, targets = self.clean[index]
        generator = self.generator if self.seed else np.random.default_rng()
        return inputs + generator.random(), targets


def test_seeded_generator_of_a_dataset_passes(check):
    assert findings_of(check(train=DataLoader(Jittered(seed=True), 8))) == {}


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


def mixing(samples):
    inputs, targets = default_collate(samples)
    return inputs.lerp(inputs.flip(0), torch.rand(())), targets


def test_unseeded_generator_gives_a_note(check):
    report = check(train=DataLoader(Jittered(seed=False), 8))
    assert report.ok
    assert "Two runs of the same code" in str(report)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"train": helpers.loader(collate_fn=mixing)},
        lambda: {"learner": helpers.learner(step=lambda m, b: m(torch.randn_like(b[0])).mean())},
    ],
)
def test_random_draws_from_torch_give_no_note(check, arguments):
    report = check(**arguments())
    assert (report.findings, report.notes) == ([], [])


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


def test_batch_norm_passes_if_the_step_sets_the_mode(check):
    learner = helpers.learner(
        model=lambda: nn.Sequential(*noisy_norm()[:2], nn.Linear(16, 2)),
        step=lambda model, batch: helpers.mse(model.train(), batch),
    )
    assert findings_of(check(learner)) == {}


def test_callback_that_counts_epochs_is_named(check):
    class Halving(rt.Callback):
        epochs = 0

        def on_epoch_end(self, context):
            self.epochs += 1
            context.optimizer.param_groups[0]["lr"] = 0.05 / 2**self.epochs

    assert "Halving.epochs" in findings_of(check(epochs=9, callbacks=[Halving()]))["resume"]


def test_imported_backbone_and_large_data_are_unchanged(check):
    class InPlace(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = torch.full((48, 50_000), 255.0)

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return self.rows[index, :4].div_(255), torch.ones(2)

    data, before = InPlace(), custom_objects.BACKBONE.weight.clone()
    check(helpers.learner(model=custom_objects.on_backbone), DataLoader(data, 8))
    assert torch.equal(custom_objects.BACKBONE.weight, before)
    assert data.rows.min() == 255
