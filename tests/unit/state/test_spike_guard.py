"""`SkipSpikes` and `skip_steps`. The oracle is a plain loop without those batches."""

import helpers
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import raytrainer as rt


def spoilt(*steps, count=40, by=100):
    """Batches of four, of which those of the `steps` have one target that is far off."""
    inputs, targets = (each.clone() for each in helpers.regression(4 * count).tensors)
    for step in steps:
        targets[4 * step - 1] += by
    return DataLoader(TensorDataset(inputs, targets), 4)


def without(loader, *steps):
    return [batch for step, batch in enumerate(loader, 1) if step not in steps]


def slow(model):
    return torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.5)


def guarded(window=16, **overrides):
    return helpers.learner(optimizer=slow, on_spike=rt.SkipSpikes(window=window), **overrides)


def skipped(result):
    return [row["step"] for row in rt.open_run(result.path).steps().to_pylist() if row["skipped"]]


@pytest.mark.parametrize("workers", [0, 3])
def test_all_workers_leave_out_a_spike_and_the_next_is_not_hidden_by_it(trainer, workers):
    result = trainer(workers=workers).fit(guarded(), spoilt(20, 22))
    helpers.assert_close(
        result.model, helpers.plain_loop(without(spoilt(), 20, 22), optimizer=slow)
    )
    (warning,) = result.warnings
    assert warning.startswith("Step 22 spiked, with a loss of")
    assert warning.endswith("(as in step 20). To look into it: trainer.replay(learner, train, 22)")


def test_the_gradients_norm_alone_is_enough(trainer):
    def step(model, batch):
        loss, bias = helpers.mse(model, batch).loss, model.bias.sum()
        return loss + 1e3 * (bias - bias.detach()) * (rt.context().step == 20)

    result = trainer().fit(guarded(step=step), spoilt())
    assert (skipped(result), "a gradient norm of" in result.warnings[0]) == ([20], True)


@pytest.mark.parametrize(("step", "expected"), [(8, []), (9, [9])])
def test_it_starts_once_half_the_window_is_full(trainer, step, expected):
    assert skipped(trainer(max_steps=10).fit(guarded(), spoilt(step))) == expected


def test_the_window_is_saved(trainer):
    trainer(name="r", max_steps=19).fit(guarded(), spoilt(20))
    result = trainer(name="r", max_steps=40).fit(guarded(), spoilt(20))
    helpers.assert_same_bits(result.model, trainer().fit(guarded(), spoilt(20)).model)
    assert skipped(result) == [20]


@pytest.mark.parametrize("every", [1, 2])
def test_a_lasting_change_becomes_the_new_level(trainer, every):
    result = trainer().fit(guarded(), spoilt(*range(20, 81, every), count=80))
    assert skipped(result) == list(range(20, 81, every))[:4]


def test_a_loss_that_stands_still_has_no_spikes(trainer):
    def step(model, batch):
        return model.bias.sum() * 0 + 1 + 1e-7 * (rt.context().step == 30)

    assert skipped(trainer().fit(guarded(step=step), spoilt())) == []


class Corrupt(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        assert index != 21, "unreadable"
        return helpers.regression(160)[index]


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_steps_are_not_even_loaded_and_all_others_keep_their_data(trainer, workers):
    learner, data = helpers.learner(optimizer=slow, grad_accumulation=2), DataLoader(Corrupt(), 4)
    settings = {"name": "r", "workers": workers, "skip_steps": {3, 20, 23, 99}}
    trainer(max_steps=21, **settings).fit(learner, data)
    result = trainer(max_steps=30, **settings).fit(learner, data)
    batches = without([*DataLoader(helpers.regression(160), 8)] * 2, 3, 20, 23)[:27]
    helpers.assert_close(result.model, helpers.plain_loop(batches, optimizer=slow))
    assert result.warnings == ["skip_steps has passed over steps 3, 20, 23"]


def test_a_step_that_was_passed_over_can_be_looked_at(trainer):
    (own := trainer(skip_steps=[5])).fit(helpers.learner(), spoilt(5))
    replay = own.replay(helpers.learner(), spoilt(5), 5)
    assert (replay.loss > 1000, replay.pieces[0].indices) == (True, [16, 17, 18, 19])
    assert replay.warnings == []


@pytest.mark.parametrize(
    ("build", "words"),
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
def test_bad_settings_are_refused(build, words):
    with pytest.raises(rt.ConfigError, match=words):
        build()
