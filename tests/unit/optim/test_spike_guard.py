"""Tests `SkipSpikes` and `skip_steps`. The oracle is the plain loop without those batches."""

import helpers
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import raytrainer as rt


def with_outliers(*steps, count=40, by=100):
    """Return batches of four, in which each of the `steps` has one target that is far off."""
    inputs, targets = (tensor.clone() for tensor in helpers.regression(4 * count).tensors)
    for step in steps:
        targets[4 * step - 1] += by
    return DataLoader(TensorDataset(inputs, targets), 4)


def without(loader, *steps):
    """Return a loader's batches, except those of the `steps`."""
    return [batch for step, batch in enumerate(loader, 1) if step not in steps]


def slow_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)


def guarded_learner(window=16, **overrides):
    return helpers.learner(optimizer=slow_sgd, on_spike=rt.SkipSpikes(window=window), **overrides)


def skipped_steps(result):
    """Return the steps that the run has recorded as skipped."""
    return [row["step"] for row in rt.open_run(result.path).steps().to_pylist() if row["skipped"]]


@pytest.mark.parametrize("workers", [0, 3])
def test_all_workers_skip_a_spike_and_it_does_not_mask_the_next(trainer, workers):
    result = trainer(workers=workers).fit(guarded_learner(), with_outliers(20, 22))
    helpers.assert_close(
        result.model, helpers.plain_loop(without(with_outliers(), 20, 22), optimizer=slow_sgd)
    )
    (warning,) = result.warnings
    assert warning.startswith("Step 22 spiked, with a loss of")
    assert warning.endswith("(as in step 20). To look into it: trainer.replay(learner, train, 22)")


def test_spike_in_the_gradient_norm_alone_is_skipped(trainer):
    def step(model, batch):
        loss, bias = helpers.mse(model, batch).loss, model.bias.sum()
        return loss + 1e3 * (bias - bias.detach()) * (rt.context().step == 20)

    result = trainer().fit(guarded_learner(step=step), with_outliers())
    assert (skipped_steps(result), "a gradient norm of" in result.warnings[0]) == ([20], True)


@pytest.mark.parametrize(("step", "expected"), [(8, []), (9, [9])])
def test_guard_starts_once_half_its_window_is_full(trainer, step, expected):
    assert (
        skipped_steps(trainer(max_steps=10).fit(guarded_learner(), with_outliers(step))) == expected
    )


def test_resume_restores_the_guards_window(trainer):
    trainer(name="r", max_steps=19).fit(guarded_learner(), with_outliers(20))
    result = trainer(name="r", max_steps=40).fit(guarded_learner(), with_outliers(20))
    helpers.assert_same_bits(
        result.model, trainer().fit(guarded_learner(), with_outliers(20)).model
    )
    assert skipped_steps(result) == [20]


@pytest.mark.parametrize("every", [1, 2])
def test_lasting_change_becomes_the_new_baseline(trainer, every):
    result = trainer().fit(guarded_learner(), with_outliers(*range(20, 81, every), count=80))
    assert skipped_steps(result) == list(range(20, 81, every))[:4]


def test_constant_loss_has_no_spikes(trainer):
    def step(model, batch):
        return model.bias.sum() * 0 + 1 + 1e-7 * (rt.context().step == 30)

    assert skipped_steps(trainer().fit(guarded_learner(step=step), with_outliers())) == []


class Corrupt(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        assert index != 21, "unreadable"
        return helpers.regression(160)[index]


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_steps_are_not_loaded_and_other_steps_keep_their_data(trainer, workers):
    learner, data = (
        helpers.learner(optimizer=slow_sgd, grad_accumulation=2),
        DataLoader(Corrupt(), 4),
    )
    settings = {"name": "r", "workers": workers, "skip_steps": {3, 20, 23, 99}}
    trainer(max_steps=21, **settings).fit(learner, data)
    result = trainer(max_steps=30, **settings).fit(learner, data)
    batches = without([*DataLoader(helpers.regression(160), 8)] * 2, 3, 20, 23)[:27]
    helpers.assert_close(result.model, helpers.plain_loop(batches, optimizer=slow_sgd))
    assert result.warnings == ["skip_steps has passed over steps 3, 20, 23"]


def test_skipped_step_can_be_replayed(trainer):
    (run_trainer := trainer(skip_steps=[5])).fit(helpers.learner(), with_outliers(5))
    replay = run_trainer.replay(helpers.learner(), with_outliers(5), 5)
    assert (replay.loss > 1000, replay.pieces[0].indices) == (True, [16, 17, 18, 19])
    assert replay.warnings == []


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rt.SkipSpikes(sigmas=0), "SkipSpikes.sigmas=0"),
        (lambda: rt.SkipSpikes(window=3), "at least 4"),
        (lambda: helpers.learner(on_spike=rt.SkipSpikes), r"use rt.SkipSpikes\(\)"),
        (lambda: rt.Trainer(skip_steps=5), "a list of step numbers"),
        (lambda: rt.Trainer(skip_steps=iter([5])), "a list of step numbers"),
        (lambda: rt.Trainer(skip_steps=[0]), "a step in skip_steps=0"),
        (lambda: rt.Trainer(profile=5), "use a range of steps"),
        (lambda: rt.Trainer(profile=range(5, 5)), "use a range of steps"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(rt.ConfigError, match=message):
        build()
