"""Tests that edits to an optimizer's parameter groups survive a resume and a lost worker.

The oracle is the plain loop with the same edits.
"""

import helpers
import pytest
import scenarios
from cases.param_groups import (
    QUICK_EDITS,
    Editing,
    add,
    append,
    assert_edited_groups_resume,
    assert_scheduled_rates_are_kept,
    learner,
    move,
    optimizer,
    plain_loop,
    put_back,
    take_out,
)
from torch.optim import SGD, Adam, lr_scheduler as lr

import raytrainer as rt


@pytest.mark.parametrize("name", QUICK_EDITS)
def test_edited_groups_resume(trainer, name):
    assert_edited_groups_resume(trainer, name)


def test_callback_that_repeats_its_edit_in_on_start_adds_nothing_twice(trainer):
    class Again(Editing):
        def on_start(self, context):
            if context.step >= 2:
                append(context.optimizer, context.model)

    callbacks = [Again({2: append})]
    result = scenarios.resumed(
        trainer, learner(), helpers.loader(), stop=4, epochs=3, callbacks=callbacks
    )
    helpers.assert_close(result.model, plain_loop({2: append}))


@pytest.mark.parametrize("name", ["added, then dropped"])
def test_edited_groups_keep_their_scheduled_rates(trainer, name):
    assert_scheduled_rates_are_kept(trainer, name)


def test_edit_of_a_failed_hook_is_rolled_back(trainer):
    def failing(optimizer, model):
        move(optimizer, model)
        raise RuntimeError("after the edit")

    with pytest.raises(rt.TrainingError, match="after the edit"):
        trainer(name="r", epochs=3, callbacks=[Editing({2: failing})]).fit(
            learner(), helpers.loader()
        )
    result = trainer(name="r", epochs=3, callbacks=[Editing({2: move})]).fit(
        learner(), helpers.loader()
    )
    helpers.assert_close(result.model, plain_loop({2: move}))


def test_optimizer_of_another_class_gets_the_edited_groups(trainer):
    seen = []
    trainer(name="r", callbacks=[Editing({1: add, 2: take_out})]).fit(learner(), helpers.loader())
    record_groups = helpers.At(4, lambda context: seen.extend(context.optimizer.param_groups))
    other = learner(optimizer=lambda model: optimizer(model, SGD))
    trainer(name="r", epochs=2, callbacks=[record_groups]).fit(other, helpers.loader())
    assert [(len(group["params"]), group["lr"]) for group in seen] == [
        (1, 0.02),
        (1, 0.05),
        (1, 0.1),
    ]


def test_edits_are_refused_if_the_code_builds_other_groups(trainer):
    trainer(name="r", callbacks=[Editing({2: move})]).fit(learner(), helpers.loader())
    other = learner(optimizer=lambda model: Adam(model.parameters()))
    with pytest.raises(rt.ConfigError, match="now builds other groups"):
        trainer(name="r", epochs=2).fit(other, helpers.loader())


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_replacement_worker_gets_the_edited_groups_and_the_learning_rate(
    trainer, tmp_path, strategy
):
    def scheduler(optimizer, _):
        return lr.LambdaLR(optimizer, lambda n: 1 / (1 + rt.context().loss) if n else 1)

    settings = {"epochs": 3, "callbacks": [Editing({2: take_out, 3: append, 7: put_back})]}
    unbroken = trainer(**settings).fit(learner(scheduler=scheduler), helpers.loader())
    dying = learner(
        scheduler=scheduler, step=scenarios.dying(helpers.mse, tmp_path / "died", step=5)
    )
    result = trainer(workers=2, strategy=strategy, **settings).fit(dying, helpers.loader())
    assert (tmp_path / "died").exists()
    helpers.assert_close(result.model, unbroken.model)
