"""Any number of workers compute what the plain loop does."""

import itertools

import helpers
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings, strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchmetrics import MeanAbsoluteError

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
def test_an_epochs_loss_is_the_mean_over_its_samples(trainer, workers):
    train = DataLoader([0.5, 1.25, 1.25], batch_sampler=[[0], [1, 2]])
    result = trainer(workers=workers).fit(scalar_learner(value_as_loss), train)
    assert result.metrics["train/loss"] == 1.0


@pytest.mark.parametrize(
    ("workers", "batch_size", "options"),
    [(2, 2, {}), (0, 1, {"grad_accumulation": 2}), (0, 2, {"micro_batch_size": 1})],
)
def test_every_token_counts_the_same(trainer, workers, batch_size, options):
    def step(model, tokens):
        return rt.Output(((model.w - tokens) ** 2 / 2).mean(), weight=len(tokens))

    sequences = [torch.tensor([4.0]), torch.zeros(3)]
    train = DataLoader(sequences, batch_size, collate_fn=torch.cat)
    result = trainer(workers=workers).fit(scalar_learner(step, **options), train)
    assert result.model.w.item() == 1.0


def test_the_last_short_window_is_a_whole_step(trainer):
    result = trainer().fit(scalar_learner(ascend, grad_accumulation=4), DataLoader(range(5)))
    assert (result.steps, result.model.w.item()) == (2, 2.0)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_epoch_shorter_than_a_window_is_one_step(trainer, workers):
    def scheduler(optimizer, total):
        assert total == 2
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    learner = scalar_learner(ascend, grad_accumulation=4, scheduler=scheduler)
    result = trainer(workers=workers, epochs=2).fit(learner, DataLoader(range(3)))
    assert (result.steps, result.model.w.item()) == (2, 1.5)


def test_a_step_holds_the_same_samples_on_any_number_of_workers(trainer, tmp_path):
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
            sorted(i for at, *ids in notes.rows() if at == n for i in ids) for n in range(1, 7)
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
    alone, many = (trainer(workers=n, epochs=2).fit(helpers.learner(), data, data) for n in (0, 4))
    helpers.assert_close(many.model, helpers.plain_loop(data, epochs=2))
    assert many.metrics == pytest.approx(alone.metrics, rel=1e-6)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_schedule_does_not_depend_on_the_workers(trainer, workers):
    learner = scalar_learner(
        ascend, scheduler=lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.1)
    )
    result = trainer(workers=workers).fit(learner, DataLoader(range(16), 2))
    assert rt.open_run(result.path).steps()["lr"].to_pylist() == [1.0] * 4 + [0.1] * 4


def test_a_head_that_one_worker_sometimes_uses(trainer):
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


def spoiled(at, output):
    def step(model, batch):
        if (rt.context().rank, rt.context().step) == (1, at):
            return output(helpers.mse(model, batch).loss)
        return helpers.mse(model, batch)

    return helpers.learner(step=step)


@pytest.mark.parametrize(
    "output", [lambda loss: None, lambda loss: rt.Output(loss * torch.nan, weight=0)]
)
def test_a_piece_that_is_left_out_leaves_the_mean_over_the_others(trainer, output):
    batches = list(helpers.loader(24, 8))
    result = trainer(workers=2).fit(spoiled(2, output), helpers.loader(24, 8))
    batches[1] = [tensor[:4] for tensor in batches[1]]
    helpers.assert_close(result.model, helpers.plain_loop(batches))


def test_all_skip_a_step_that_is_not_finite_on_one(trainer):
    batches = list(helpers.loader(20, 4))
    result = trainer(workers=2).fit(
        spoiled(3, lambda loss: loss * torch.nan), helpers.loader(20, 4)
    )
    helpers.assert_close(result.model, helpers.plain_loop(batches[:2] + batches[3:]))
    assert rt.open_run(result.path).steps()["skipped"].to_pylist() == [n == 2 for n in range(5)]
    with open(f"{result.path}/experiment.log") as log:
        assert "not finite in step 3" in log.read()


def weighted(model, batch):
    inputs, targets, weights = batch
    preds = model(inputs)
    loss = (((preds - targets) ** 2).mean(1) * weights).sum() / weights.sum()
    return rt.Output(loss, weight=weights.sum(), preds=preds, targets=targets)


@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    weights=st.lists(st.sampled_from([0.5, 1.0, 3.0, 40.0]), min_size=1, max_size=30),
    batch_size=st.integers(1, 9),
    accumulation=st.integers(1, 4),
    micro=st.none() | st.integers(1, 4),
    workers=st.integers(0, 4),
    strategy=st.sampled_from(["ddp", "zero1", "main", "fsdp"]),
    deterministic=st.booleans(),
)
def test_any_setting_matches_the_plain_loop(
    trainer, pool, weights, batch_size, accumulation, micro, workers, strategy, deterministic
):
    data = TensorDataset(*helpers.regression(len(weights)).tensors, torch.tensor(weights))
    learner = helpers.learner(step=weighted, grad_accumulation=accumulation, micro_batch_size=micro)
    result = trainer(
        epochs=2,
        workers=workers,
        strategy=strategy,
        deterministic=deterministic and micro is not None and strategy != "fsdp",
        metrics={"error": MeanAbsoluteError()},
    ).fit(learner, DataLoader(data, batch_size), DataLoader(data, batch_size))

    outputs = []

    def noting(model, batch):
        outputs.append(weighted(model, batch))
        return outputs[-1]

    windows = DataLoader(data, batch_size * accumulation)
    model = helpers.plain_loop(windows, step=noting, epochs=2)
    helpers.assert_close(result.model, model, 1e-5)
    for split, seen in (
        ("train", outputs[len(windows) :]),
        ("valid", [weighted(model, data.tensors)]),
    ):
        loss = sum(o.loss * o.weight for o in seen) / sum(weights)
        error = torch.cat([o.preds - o.targets for o in seen]).abs().mean()
        found = [result.metrics[f"{split}/{name}"] for name in ("loss", "error")]
        assert found == pytest.approx([loss.item(), error.item()], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_deterministic_runs_have_the_same_bits_on_any_number_of_workers(trainer, strategy):
    learner = helpers.learner(
        model=helpers.noisy_model, optimizer=helpers.adamw, micro_batch_size=3, grad_accumulation=2
    )
    train, valid = DataLoader(helpers.Noisy(50), 16, shuffle=True), DataLoader(helpers.Noisy(9), 4)
    first, *others = (
        trainer(workers=workers, deterministic=True, epochs=4, strategy=strategy).fit(
            learner, train, valid
        )
        for workers in range(5)
    )
    for other in others:
        helpers.assert_same_bits(other.model, first.model)
        assert other.history == first.history
    reseeded = trainer(deterministic=True, epochs=4, seed=1).fit(learner, train, valid)
    assert reseeded.history != first.history


@pytest.mark.parametrize("shared", ["1", "0"])
def test_owners_hand_out_weights_of_any_size_layout_and_type(trainer, monkeypatch, shared):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.turned = nn.Parameter(torch.randn(6, 4).T)
            self.wide, self.tail = nn.Linear(6, 100_001), nn.Linear(3, 2).double()  # Over a tray.

        def forward(self, inputs):
            return self.tail(self.wide(inputs @ self.turned)[:, ::50_000].double()).float()

    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", shared)
    learner = helpers.learner(model=Mixed, optimizer=helpers.adamw, micro_batch_size=1)
    alone, owned = (
        trainer(workers=workers, strategy=strategy, deterministic=True).fit(
            learner, helpers.loader()
        )
        for workers, strategy in ((0, "ddp"), (3, "zero1"))
    )
    helpers.assert_same_bits(owned.model, alone.model)


def test_sums_over_tcp_are_as_exact_as_those_through_shared_memory(trainer, monkeypatch):
    def model():  # Several buckets, so that they leave during the backward pass.
        return nn.Sequential(nn.Linear(4, 2700), nn.Linear(2700, 2700), nn.Linear(2700, 2))

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=1e-4)

    parts, transports = {"model": model, "optimizer": optimizer}, []
    for switch in ("1", "0"):
        monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", switch)
        events = helpers.Events()
        run = trainer(workers=3, progress=events, checkpoints=None)
        result = run.fit(helpers.learner(**parts), helpers.loader(17))
        helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(17), **parts))
        transports.append(events.of(rt.RunStarted)[0].device)
    assert transports == ["cpu, shared memory", "cpu, Gloo"]


def test_validating_more_often_does_not_change_training(trainer):
    learner = helpers.learner(model=helpers.noisy_model)
    data = DataLoader(helpers.Noisy(24), 4, shuffle=True)
    rare, often = (
        trainer(epochs=2, validate_every=every).fit(learner, data, data)
        for every in (rt.Every(epochs=2), rt.Every(steps=1))
    )
    helpers.assert_same_bits(often.model, rare.model)
    assert [sum("valid/loss" in row for row in r.history) for r in (rare, often)] == [1, 12]


class Sized(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.get_num_threads()


def test_workers_get_the_threads_that_were_asked_for(trainer):
    result = trainer(workers=2, threads=3).fit(
        scalar_learner(value_as_loss), DataLoader(Sized(), 2)
    )
    assert result.metrics["train/loss"] == 3
