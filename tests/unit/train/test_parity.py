"""Any number of workers computes what the plain PyTorch loop does."""

import itertools

import helpers
import pytest
import torch
import torch.nn.functional as F
from cases.parity import assert_same_bits_on_any_worker_count, assert_setting_matches_plain_loop
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))


def scalar_learner(step, **options):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    return rt.Learner(model=Scalar, step=step, optimizer=sgd, **options)


def value_as_loss(model, batch):
    return batch.float().mean() + 0 * model.w


def ascend(model, batch):
    return -model.w


def test_validation_is_not_padded(trainer):
    valid = DataLoader([10.0, 0.0, 0.0, 0.0, 0.0], batch_size=2)
    result = trainer(workers=2).fit(scalar_learner(value_as_loss), DataLoader([1.0]), valid)
    assert result.metrics["valid/loss"] == 2.0


@pytest.mark.parametrize("workers", [0, 2])
def test_epoch_loss_is_the_mean_over_samples(trainer, workers):
    train = DataLoader([0.5, 1.25, 1.25], batch_sampler=[[0], [1, 2]])
    result = trainer(workers=workers).fit(scalar_learner(value_as_loss), train)
    assert result.metrics["train/loss"] == 1.0


@pytest.mark.parametrize(
    ("workers", "batch_size", "options"),
    [(2, 2, {}), (0, 1, {"grad_accumulation": 2}), (0, 2, {"micro_batch_size": 1})],
)
def test_every_token_has_the_same_loss_weight(trainer, workers, batch_size, options):
    def step(model, tokens):
        return rt.Output(((model.w - tokens) ** 2 / 2).mean(), weight=len(tokens))

    sequences = [torch.tensor([4.0]), torch.zeros(3)]
    train = DataLoader(sequences, batch_size, collate_fn=torch.cat)
    result = trainer(workers=workers).fit(scalar_learner(step, **options), train)
    assert result.model.w.item() == 1.0


def test_incomplete_last_accumulation_is_a_full_step(trainer):
    result = trainer().fit(scalar_learner(ascend, grad_accumulation=4), DataLoader(range(5)))
    assert (result.steps, result.model.w.item()) == (2, 2.0)


@pytest.mark.parametrize("workers", [1, 2])
def test_epoch_shorter_than_the_accumulation_is_one_step(trainer, workers):
    def scheduler(optimizer, total):
        assert total == 2
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    learner = scalar_learner(ascend, grad_accumulation=4, scheduler=scheduler)
    result = trainer(workers=workers, epochs=2).fit(learner, DataLoader(range(3)))
    assert (result.steps, result.model.w.item()) == (2, 1.5)


def test_step_has_the_same_samples_on_any_worker_count(trainer, tmp_path):
    inputs, targets = helpers.regression(22).tensors
    train = DataLoader(TensorDataset(inputs, targets, torch.arange(22)), 8, shuffle=True)
    orders = []
    for workers in range(4):
        notes = helpers.Notes(tmp_path / f"seen-{workers}")

        def step(model, batch, notes=notes):
            notes.add(rt.context().step, *batch[2].tolist())
            return helpers.mse(model, batch)

        result = trainer(workers=workers, epochs=2).fit(helpers.learner(step=step), train)
        order = [
            sorted(i for step_number, *ids in notes.rows() if step_number == n for i in ids)
            for n in range(1, 7)
        ]
        orders.append(order)
        helpers.assert_close(
            result.model, helpers.plain_loop([train.dataset[ids] for ids in order])
        )
    assert all(order == orders[0] for order in orders)
    first, second = orders[0][:3], orders[0][3:]
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == list(range(22))


def test_more_workers_than_samples(trainer):
    data = helpers.loader(3)
    single, distributed = (
        trainer(workers=n, epochs=2).fit(helpers.learner(), data, data) for n in (0, 4)
    )
    helpers.assert_close(distributed.model, helpers.plain_loop(data, epochs=2))
    assert distributed.metrics == pytest.approx(single.metrics, rel=1e-6)


@pytest.mark.parametrize("workers", [0, 2])
def test_lr_schedule_does_not_depend_on_worker_count(trainer, workers):
    learner = scalar_learner(
        ascend, scheduler=lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.1)
    )
    result = trainer(workers=workers).fit(learner, DataLoader(range(16), 2))
    assert rt.open_run(result.path).steps()["lr"].to_pylist() == [1.0] * 4 + [0.1] * 4


def test_head_that_only_one_rank_sometimes_uses(trainer):
    def model():
        return nn.ModuleDict({"always": helpers.linear(), "rarely": helpers.linear()})

    def step(model, batch):
        inputs, targets, rare = batch
        preds = model["always"](inputs)
        if rare.any():
            preds = preds + model["rarely"](inputs) * rare[:, None]
        return F.mse_loss(preds, targets)

    rare = torch.arange(24) % 8 == 4  # The first sample of every second batch.
    train = DataLoader(TensorDataset(*helpers.regression(24).tensors, rare), 4)
    parts = {"model": model, "step": step, "optimizer": helpers.adamw}
    result = trainer(workers=2).fit(rt.Learner(**parts), train)
    helpers.assert_close(result.model, helpers.plain_loop(train, **parts))


def altered_on_rank_1(step_number, output):
    def step(model, batch):
        if (rt.context().rank, rt.context().step) == (1, step_number):
            return output(helpers.mse(model, batch).loss)
        return helpers.mse(model, batch)

    return helpers.learner(step=step)


@pytest.mark.parametrize(
    "output", [lambda loss: None, lambda loss: rt.Output(loss * torch.nan, weight=0)]
)
def test_left_out_microbatch_leaves_the_mean_over_the_others(trainer, output):
    batches = list(helpers.loader(24, 8))
    result = trainer(workers=2).fit(altered_on_rank_1(2, output), helpers.loader(24, 8))
    batches[1] = [tensor[:4] for tensor in batches[1]]
    helpers.assert_close(result.model, helpers.plain_loop(batches))


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(trainer):
    batches = list(helpers.loader(20, 4))
    result = trainer(workers=2).fit(
        altered_on_rank_1(3, lambda loss: loss * torch.nan), helpers.loader(20, 4)
    )
    helpers.assert_close(result.model, helpers.plain_loop(batches[:2] + batches[3:]))
    assert rt.open_run(result.path).steps()["skipped"].to_pylist() == [n == 2 for n in range(5)]
    with open(f"{result.path}/experiment.log") as log:
        assert "not finite in step 3" in log.read()


@pytest.mark.parametrize(("weights", "batch_size"), [([0.5, 40.0, 1.0, 3.0] * 3 + [1.0], 3)])
@pytest.mark.parametrize(
    ("accumulation", "micro", "workers", "strategy", "deterministic"),
    [
        (2, 2, 3, "ddp", True),
        (1, None, 2, "zero1", False),
        (3, 1, 2, "main", False),
        (2, None, 2, "fsdp", False),
    ],
)
def test_weighted_loss_and_metrics_match_the_plain_loop(
    trainer, weights, batch_size, accumulation, micro, workers, strategy, deterministic
):
    assert_setting_matches_plain_loop(
        trainer, weights, batch_size, accumulation, micro, workers, strategy, deterministic
    )


def test_deterministic_gives_the_same_bits_on_any_worker_count(trainer):
    assert_same_bits_on_any_worker_count(trainer, "ddp", [0, 3])


def test_validating_more_often_does_not_change_training(trainer):
    learner = helpers.learner(model=helpers.noisy_model)
    data = DataLoader(helpers.Noisy(24), 4, shuffle=True)
    rare, often = (
        trainer(epochs=2, validate_every=every).fit(learner, data, data)
        for every in (rt.Every(epochs=2), rt.Every(steps=1))
    )
    helpers.assert_same_bits(often.model, rare.model)
    assert [sum("valid/loss" in row for row in r.history) for r in (rare, often)] == [1, 12]
