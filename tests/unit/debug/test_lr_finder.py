"""`find_lr`, against a plain loop under the same learning rates."""

import copy
import tempfile

import helpers
import numpy as np
import pytest
import torch
from torch.utils.data import Sampler

import raytrainer as rt
from raytrainer.debug.lr_finder import suggest


def two_groups(model):
    return torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}], 0.1)


@pytest.mark.parametrize("workers", [0, 2])
def test_losses_match_the_plain_loop_and_nothing_is_stored(
    trainer, workers, tmp_path, monkeypatch, capsys
):
    torch.manual_seed(0)
    runner = trainer(workers=workers, name="r", callbacks=[helpers.stop_at(1)])
    model = helpers.linear()
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    plain, before = copy.deepcopy(model), copy.deepcopy(model)

    def schedule(optimizer, total):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)

    learner = helpers.learner(model=model, optimizer=two_groups, scheduler=schedule)
    search = runner.find_lr(learner, helpers.loader(), low=1e-4, high=100, steps=40)
    optimizer, losses = two_groups(plain), []
    for rate, batch in zip(search.rates, [*helpers.loader()] * 14, strict=False):
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = rate, 5 * rate
        optimizer.zero_grad()
        losses.append(helpers.mse(plain, batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert search.losses == pytest.approx([loss.item() for loss in losses], rel=1e-3, abs=1e-5)
    assert search.rates == pytest.approx(np.geomspace(1e-4, 100, 40)[: len(losses)].tolist())
    assert 20 < len(losses) < 40  # The search has stopped where the loss blew up.
    helpers.assert_same_bits(model, before)
    assert [*tmp_path.rglob("run.json")] == []
    shown = capsys.readouterr().out
    assert (f"Suggestion: {search.suggestion:g}," in shown, "●" in shown) == (True, True)


class Rotating(Sampler):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return ((index + self.passes) % 22 for index in range(22))

    def __len__(self):
        return 22


def test_search_does_not_affect_a_later_fit(trainer):
    def fit(search):
        torch.manual_seed(3)
        backbone, data = helpers.linear(), helpers.loader(sampler=Rotating())
        learner = helpers.learner(model=lambda: torch.nn.Sequential(backbone))
        if search:
            trainer().find_lr(learner, data, steps=20)
        return trainer(epochs=2).fit(learner, data).model

    helpers.assert_same_bits(fit(search=True), fit(search=False))


def test_noise_alone_gets_no_suggestion():
    noise, rates = np.random.default_rng(0).normal(2, 0.1, (50, 100)), np.geomspace(1e-7, 10, 100)
    assert {suggest(rates, losses.tolist()) for losses in noise} == {None}


def test_loss_that_is_never_finite_gets_no_suggestion(trainer, capsys):
    learner = helpers.learner(step=lambda model, batch: helpers.mse(model, batch).loss * torch.nan)
    assert trainer().find_lr(learner, helpers.loader()).suggestion is None
    assert "The loss never fell" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"low": 0}, {"high": 1e-8}, {"steps": 3}])
def test_bad_range_is_refused(trainer, options):
    with pytest.raises(rt.ConfigError, match=f"^{next(iter(options))}="):
        trainer().find_lr(helpers.learner(), helpers.loader(), **options)


@pytest.mark.parametrize("how", ["a closure", "init"])
def test_objects_shared_with_the_caller_are_restored(trainer, how):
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
