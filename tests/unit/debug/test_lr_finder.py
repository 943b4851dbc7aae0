"""`find_lr`. The oracles are a plain loop under the same rates, and a grid on the digits."""

import copy
import runpy
import tempfile

import helpers
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Sampler

import raytrainer as rt
from raytrainer.debug.lr_finder import suggest


def two_groups(model):
    return torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}], 0.1)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_losses_are_a_plain_loops_and_nothing_is_left(
    trainer, workers, tmp_path, monkeypatch, capsys
):
    torch.manual_seed(0)
    own, model = (
        trainer(workers=workers, name="r", callbacks=[helpers.stop_at(1)]),
        helpers.linear(),
    )
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    plain, before = copy.deepcopy(model), copy.deepcopy(model)

    def schedule(optimizer, total):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)

    learner = helpers.learner(model=model, optimizer=two_groups, scheduler=schedule)
    found = own.find_lr(learner, helpers.loader(), low=1e-4, high=100, steps=40)
    optimizer, losses = two_groups(plain), []
    for rate, batch in zip(found.rates, [*helpers.loader()] * 14, strict=False):
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate, 5 * rate
        optimizer.zero_grad()
        losses.append(helpers.mse(plain, batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert found.losses == pytest.approx([loss.item() for loss in losses], rel=1e-3, abs=1e-5)
    assert found.rates == pytest.approx(np.geomspace(1e-4, 100, 40)[: len(losses)].tolist())
    assert 20 < len(losses) < 40  # It has stopped where the loss blew up.
    helpers.assert_same_bits(model, before)
    assert [*tmp_path.rglob("run.json")] == []
    shown = capsys.readouterr().out
    assert (f"Suggestion: {found.suggestion:g}," in shown, "●" in shown) == (True, True)


class Rotating(Sampler):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + self.passes) % 22 for index in range(22))

    def __len__(self):
        return 22


def test_a_fit_after_it_is_as_one_without(trainer):
    def fit(search):
        torch.manual_seed(3)
        backbone, data = helpers.linear(), helpers.loader(sampler=Rotating())
        learner = helpers.learner(model=lambda: torch.nn.Sequential(backbone))
        if search:
            trainer().find_lr(learner, data, steps=20)
        return trainer(epochs=2).fit(learner, data).model

    helpers.assert_same_bits(fit(search=True), fit(search=False))


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_on_the_digits_the_suggestion_is_within_two_points_of_a_grids_best(trainer, kind):
    digits = runpy.run_path(str(helpers.ROOT / "examples/digits.py"))
    train, valid = digits["load"]()
    loader, (images, labels) = DataLoader(train, 64, shuffle=True), valid[:]

    def parts(rate):
        def optimizer(model):
            return getattr(torch.optim, kind)(model.parameters(), lr=rate)

        return {"model": digits["model"], "step": digits["step"], "optimizer": optimizer}

    def accuracy(rate):
        model = helpers.plain_loop(loader, epochs=10, **parts(rate)).eval()
        return (model(images).argmax(1) == labels).double().mean().item()

    found = trainer().find_lr(rt.Learner(**parts(1.0)), loader)
    assert accuracy(found.suggestion) >= max(map(accuracy, np.geomspace(1e-3, 3, 8))) - 0.02


def test_noise_alone_gets_no_suggestion():
    noise, rates = np.random.default_rng(0).normal(2, 0.1, (50, 100)), np.geomspace(1e-7, 10, 100)
    assert {suggest(rates, losses.tolist()) for losses in noise} == {None}


def test_a_loss_that_is_never_finite_gets_none(trainer, capsys):
    learner = helpers.learner(step=lambda model, batch: helpers.mse(model, batch).loss * torch.nan)
    assert trainer().find_lr(learner, helpers.loader()).suggestion is None
    assert "The loss never fell" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"low": 0}, {"high": 1e-8}, {"steps": 3}])
def test_a_bad_range_is_refused(trainer, options):
    with pytest.raises(rt.ConfigError, match=f"^{next(iter(options))}="):
        trainer().find_lr(helpers.learner(), helpers.loader(), **options)


@pytest.mark.parametrize("how", ["a closure", "init"])
def test_what_the_code_shares_with_the_caller_is_put_back(trainer, how):
    shared = torch.nn.Sequential(torch.nn.BatchNorm1d(4), helpers.linear()).eval()
    before = copy.deepcopy(shared)
    learner = rt.Learner(
        model=shared,
        step=lambda _, batch: helpers.mse(shared, batch),
        optimizer=lambda _: helpers.adamw(shared),
    )
    if how == "init":
        learner = helpers.learner(
            model=lambda: torch.nn.Sequential(shared, torch.nn.Linear(2, 2)),
            init=lambda model: model[1].reset_parameters(),
        )
    assert trainer().find_lr(learner, helpers.loader(64, 32)).suggestion is not None
    helpers.assert_same_bits(shared, before)
    assert (shared.training, shared[1].weight.grad) == (False, None)


def test_noisy_batches_do_not_draw_it_into_the_flat_opening(trainer):
    learner = helpers.learner(model=helpers.noisy_model, optimizer=helpers.adamw)
    for seed in range(8):
        own = trainer(seed=seed, skip_steps=range(20, 30))
        assert (
            own.find_lr(learner, DataLoader(helpers.Noisy(200), 8, shuffle=True)).suggestion > 1e-3
        )
