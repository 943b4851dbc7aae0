"""Pending actions, such as hooks and saves, run exactly once despite lost workers and errors.

The oracle is an uninterrupted run, or the plain loop.
"""

import fault_injection
import helpers
import pytest
import torch
from cases.actions import (
    assert_plateau_scheduler_follows_scores,
    assert_weights_of_failed_hook_are_not_saved,
)
from cases.error_recovery import assert_failed_hook_runs_on_resume
from custom_objects import Rows
from fault_injection import Strike
from ray.train import ScalingConfig
from recovery_checks import reference_run
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.data.factory import make_loader
from raytrainer.data.microbatch import BatchSplitter


@pytest.mark.parametrize(
    ("fault", "rank"), [(fault_injection.kill, 0), (fault_injection.preempt, 1)]
)
def test_worker_lost_in_validation_hook_keeps_best_checkpoint_and_logged_values(
    trainer, tmp_path, fault, rank
):
    events = helpers.Events()
    injector = Strike(tmp_path / "struck", fault, "on_validation_end", rank=rank)
    result = fault_injection.fit(trainer, injector, workers=2, progress=events)
    assert len(events.of(rt.WorkersChanged)) == 1
    assert (result.best_epoch, list(fault_injection.kept(result))) == (2, [6, 9, 12])
    assert (result.history[1]["valid/bleu"], result.history[1]["valid/first"]) == (2.5, 6)
    fault_injection.assert_same_end(result, reference_run(trainer, workers=2, strategy="ddp"))


def test_save_by_steps_survives_a_lost_worker(trainer, tmp_path):
    injector = Strike(tmp_path / "struck", fault_injection.preempt, "on_step_end", step=3, rank=1)
    checkpoints = rt.Checkpoints(every=rt.Every(steps=4), keep=[list])
    runner = trainer(workers=ScalingConfig(num_workers=(1, 2)), checkpoints=checkpoints)
    runner.callbacks = [injector]
    result = runner.fit(helpers.learner(), helpers.loader(20, 2))
    assert [checkpoint.step for checkpoint in rt.open_run(result.path).checkpoints] == [4, 8, 10]


@pytest.mark.parametrize(
    ("hook", "workers", "rank", "strategy"),
    [
        ("on_step_end", 0, 0, "ddp"),
        ("on_validation_end", 0, 0, "ddp"),
    ],
)
def test_failed_hook_is_rolled_back_and_runs_on_resume(
    trainer, tmp_path, hook, workers, rank, strategy
):
    assert_failed_hook_runs_on_resume(trainer, tmp_path, hook, workers, rank, strategy)


@pytest.mark.parametrize(
    ("hook", "change"), [("on_step_end", lambda weight: weight.detach().mul_(0.5))]
)
def test_hook_that_raises_after_changing_weights_is_not_saved(trainer, tmp_path, hook, change):
    assert_weights_of_failed_hook_are_not_saved(trainer, tmp_path, hook, change)


@pytest.mark.parametrize("split", ["train", "valid"])
@pytest.mark.parametrize("batch_size", [4, 20])
def test_stream_loses_no_samples_when_first_step_runs_out_of_memory(trainer, split, batch_size):
    def step(model, batch):
        if len(batch[0]) > 2 and model.training == (split == "train"):
            raise torch.OutOfMemoryError("out of memory")
        return helpers.mse(model, batch)

    result = trainer(epochs=2).fit(
        helpers.learner(step=step, micro_batch_size="auto"),
        DataLoader(Rows(16), batch_size),
        DataLoader(Rows(16), batch_size),
    )
    first, expected = (helpers.plain_loop(helpers.loader(16, batch_size), epochs=n) for n in (1, 2))
    helpers.assert_close(result.model, expected)
    losses = [
        helpers.mse(trained, helpers.regression(16).tensors).loss.item()
        for trained in (first, expected)
    ]
    assert [row["valid/loss"] for row in result.history] == pytest.approx(losses, rel=1e-5)


def test_first_batch_is_reloaded_unchanged_after_the_step_modified_it(trainer):
    class Batches(Rows):
        def __iter__(self):
            return ([tensor[None].clone() for tensor in row] for row in super().__iter__())

    stream = Batches(16)
    for data in (rt.Shards(lambda _: stream), DataLoader(Batches(16), None)):
        loader = make_loader("train", data, 0, training=True)
        for _ in range(2):
            next(loader.open(0, 0, BatchSplitter())).microbatches[0].batch.pop().zero_()
        targets = [
            step_batch.microbatches[0].batch[1] for step_batch in loader.open(0, 0, BatchSplitter())
        ]
        assert torch.equal(torch.cat(targets), helpers.regression(16).tensors[1])


def test_stream_loses_no_samples_when_a_worker_dies_in_first_step_of_epoch(trainer, tmp_path):
    def step(model, batch):
        if (rt.context().step, rt.context().rank) == (5, 1) and helpers.once(tmp_path / "struck"):
            fault_injection.kill()
        return helpers.mse(model, batch)

    runner = trainer(epochs=2, workers=ScalingConfig(num_workers=(1, 2)))
    result = runner.fit(helpers.learner(step=step), DataLoader(Rows(16), 4))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(16, 4), epochs=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_hook_of_skipped_step_sees_gradients_and_skipped_flag(trainer, workers):
    def step(model, batch):
        return helpers.mse(model, batch).loss + (torch.inf if rt.context().step == 2 else 0)

    class CheckGradients(rt.Callback):
        def on_step_end(self, context):
            norm = torch.cat([p.grad.flatten() for p in context.model.parameters()]).norm()
            assert norm == pytest.approx(context.grad_norm, rel=1e-5)
            assert context.skipped == (context.step == 2) == (context.loss == torch.inf)
            context.log(f"norm/{context.step}", norm)

    result = trainer(workers=workers, callbacks=[CheckGradients()]).fit(
        helpers.learner(step=step), helpers.loader()
    )
    first, second, _ = helpers.loader()
    model = helpers.plain_loop([first])
    gradients = torch.autograd.grad(helpers.mse(model, second).loss, list(model.parameters()))
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    assert result.metrics["train/norm/2"] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize(
    ("source", "scores", "rates"),
    [
        ("the step", [1, 2, 0, 4], [0.05] * 3 + [0.005]),
        ("on_epoch_end", [1, 2, 0, 4], [0.05] * 3 + [0.005]),
    ],
)
def test_plateau_scheduler_follows_monitor_mode_wherever_it_is_logged(
    trainer, source, scores, rates
):
    assert_plateau_scheduler_follows_scores(trainer, source, scores, rates)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda: model])
def test_evaluating_another_checkpoint_leaves_the_given_module_unchanged(trainer, wrap):
    torch.manual_seed(0)
    model, runner = helpers.linear(), trainer(epochs=2)
    learner = helpers.learner(model=wrap(model))
    first = rt.open_run(runner.fit(learner, helpers.loader()).path).checkpoint(epoch=1)
    scores = runner.evaluate(learner, {"test": helpers.loader()}, checkpoint=first)
    runner.predict(learner, helpers.loader(), checkpoint=first)
    helpers.assert_close(model, helpers.plain_loop(helpers.loader(), epochs=2))
    loss = helpers.mse(
        helpers.plain_loop(helpers.loader()), helpers.regression().tensors
    ).loss.item()
    assert scores["test/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("output", [None, rt.Output(weight=0)])
def test_values_logged_by_a_left_out_microbatch_are_ignored(trainer, output):
    def step(model, batch):
        left_out = rt.context().step == 2
        rt.context().log("value", torch.nan if left_out else 1)
        return output if left_out else helpers.mse(model, batch)

    result = trainer(callbacks=[rt.Callback()]).fit(helpers.learner(step=step), helpers.loader())
    assert result.metrics["train/value"] == 1


def test_custom_loop_without_validation_or_saves_sees_each_epoch_end(trainer):
    seen = []

    def loop(training):
        while not training.should_stop():
            seen.append((training.epoch, len(training.history)))
            training.train()

    result = trainer(epochs=3, loop=loop).fit(helpers.learner(), helpers.loader(), helpers.loader())
    assert (seen, result.epochs) == ([(1, 0), (2, 1), (3, 2)], 3)
    assert not any("valid/loss" in row for row in result.history)
    helpers.assert_close(rt.load_weights(helpers.linear(), result.path), result.model)


def test_custom_loop_that_skips_validation_starts_with_the_epoch_ended(trainer):
    def loop(training):
        while not training.should_stop():
            if training.epoch == 2:
                training.optimizer.param_groups[0]["lr"] = 0.01
            training.train()
            if training.epoch == 2:
                training.validate()

    halving = helpers.learner(
        scheduler=lambda o, _: lr_scheduler.ExponentialLR(o, 0.5), schedule_every="epoch"
    )
    result = trainer(epochs=3, loop=loop).fit(halving, helpers.loader(8), helpers.loader())
    assert rt.open_run(result.path).steps()["lr"].to_pylist() == [0.05, 0.01, 0.005]


def test_custom_loop_draws_the_same_random_numbers_on_all_ranks(trainer):
    def loop(training):
        while not training.should_stop():
            training.train()
            training.validate()
            training.model.weight.detach().add_(torch.rand(2, 4))

    single, distributed = (
        trainer(epochs=2, workers=n, loop=loop).fit(
            helpers.learner(), helpers.loader(), helpers.loader()
        )
        for n in (0, 2)
    )
    helpers.assert_close(distributed.model, single.model, 1e-5)


def test_callback_state_may_have_a_graph_and_large_state_is_not_copied_each_step(trainer):
    class StoreNorm(rt.Callback):
        def __init__(self, size):
            self.size, self.norm, self.snapshots = size, None, 0

        def on_step_end(self, context):
            self.norm = context.model.weight.norm().expand(self.size)

        def state_dict(self):
            self.snapshots += 1
            return {"norm": self.norm}

    small, large = StoreNorm(1), StoreNorm(10**6)
    trainer(callbacks=[small, large], checkpoints=None).fit(
        helpers.learner(), helpers.loader(22, 2)
    )
    assert (small.snapshots, large.snapshots) == (2 + 11, 2 + 2)  # Two are taken around on_start.
