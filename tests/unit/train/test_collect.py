"""Tests that `Context.collect` gives every worker's hooks each batch's values once."""

import fault_injection
import helpers
import pytest
import torch

import raytrainer as rt


def collecting(model, batch):
    output = helpers.mse(model, batch)
    first = batch[0][:, 0]
    numbers = {"sum": first.sum(), "mean": first.mean(), "max": first.max(), "std": first.std()}
    rt.context().collect({"rows": first.bfloat16()}, numbers)
    return output


class Keeper(rt.Callback):
    """Keeps each batch's split, index, rows and numbers."""

    def __init__(self):
        self.batches = []

    def on_step_end(self, context):
        for batch in context.collected:
            rows = torch.cat([part.value["rows"] for part in batch.parts])
            exact = {name: batch.numbers[name] for name in batch.numbers if batch.is_exact[name]}
            self.batches.append((batch.split, batch.batch_index, rows, exact))

    on_validation_end = on_step_end

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def assert_has_every_batch(keeper):
    batches = [
        (split, n, b[0][:, 0])
        for split in ("train", "valid")
        for n, b in enumerate(helpers.loader())
    ]
    assert [kept[:2] for kept in keeper.batches] == [batch[:2] for batch in batches]
    for (*_, rows, numbers), (split, _, first) in zip(keeper.batches, batches, strict=True):
        assert torch.equal(rows, first.bfloat16())
        names = ["sum", "mean", "max"] + ["std"] * (split == "valid")
        assert numbers == pytest.approx({n: getattr(first, n)().item() for n in names}, abs=1e-6)


@pytest.mark.parametrize("fields", [{}, {"micro_batch_size": 3, "grad_accumulation": 2}])
def test_hooks_get_the_whole_batches_values(trainer, fields):
    learner = helpers.learner(step=collecting, callbacks=[keeper := Keeper()], **fields)
    result = trainer(workers=2).fit(learner, helpers.loader(), helpers.loader())
    assert_has_every_batch(keeper)
    assert set(result.metrics) == {"epoch", "step", "train/loss", "valid/loss"}


@pytest.mark.parametrize("hook", ["on_step_end", "on_validation_end"])
def test_a_hook_that_has_failed_gets_its_values_again_in_the_resumed_run(trainer, tmp_path, hook):
    strike = fault_injection.Strike(tmp_path / "marker", fault_injection.fail, hook, step=3, rank=1)
    runner, data = trainer(name="run", workers=2, callbacks=[strike]), [helpers.loader()] * 2
    with pytest.raises(rt.TrainingError, match="the first time"):
        runner.fit(helpers.learner(step=collecting, callbacks=[Keeper()]), *data)
    runner.fit(helpers.learner(step=collecting, callbacks=[keeper := Keeper()]), *data)
    assert_has_every_batch(keeper)


def test_only_a_step_may_collect(trainer):
    callback = helpers.At(1, lambda context: context.collect(1))
    with pytest.raises(rt.ConfigError, match="in a step function"):
        trainer(callbacks=[callback]).fit(helpers.learner(), helpers.loader())


def test_a_gathered_loss_sees_each_accumulated_batchs_index(trainer):
    def step(model, batch):
        rt.context().log("index", rt.context().batch_index)
        return model(batch[0]).flatten().softmax(0)[0]

    learner = helpers.learner(step=step, grad_accumulation=2)
    assert trainer(workers=2).fit(learner, helpers.loader(16)).metrics["train/index"] == 0.5
