"""`check` on many kinds of sound code, and on rarer faults.

The representative cases are in tests/unit/debug/test_check.py.
"""

from functools import partial

import custom_objects
import helpers
import pytest
import torch
import torch.nn.functional as F
from cases.check import (
    QUICK_SOUND,
    SOUND,
    Jittered,
    assert_mixing_is_found,
    assert_sound_code_passes,
    augmented,
    findings_of,
    noisy_norm,
    run_check,
)
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import raytrainer as rt


@pytest.fixture
def check(trainer):
    return partial(run_check, trainer)


@pytest.mark.parametrize("kind", [kind for kind in SOUND if kind not in QUICK_SOUND])
def test_sound_code_passes(check, kind):
    assert_sound_code_passes(check, kind)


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


class Functional(nn.Module):
    def forward(self, inputs):
        return F.batch_norm(inputs, None, None, training=True)


@pytest.mark.parametrize("layer", [Functional])
def test_mixing_inside_the_model_is_found_despite_noise(check, layer):
    assert_mixing_is_found(check, layer)


def test_unmasked_padding_passes(check):
    def step(model, batch):
        return model(batch).square().mean()

    rows = [torch.ones(1 + number % 7, 4) for number in range(32)]
    data = DataLoader(rows, 8, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))
    assert findings_of(check(helpers.learner(step=step), data)) == {}


def test_step_that_needs_the_global_batch_passes(check):
    learner = helpers.learner(step=lambda model, batch: model(batch[0].view(8, 4)).mean())
    assert findings_of(check(learner)) == {}


def test_seeded_generator_of_a_dataset_passes(check):
    assert findings_of(check(train=DataLoader(Jittered(seed=True), 8))) == {}


def mixing(samples):
    inputs, targets = default_collate(samples)
    return inputs.lerp(inputs.flip(0), torch.rand(())), targets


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
