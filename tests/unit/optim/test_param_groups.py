"""Tests that edits to an optimizer's parameter groups survive a resume and a lost worker.

The oracle is the plain loop with the same edits.
"""

import helpers
import pytest
import scenarios
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler as lr

import raytrainer as rt


def model():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))


def optimizer(model, optimizer_class=Adam):
    """Return an optimizer with two groups, which leave out the first layer's bias."""
    return optimizer_class(
        [{"params": model[1].parameters()}, {"params": [model[0].weight], "lr": 0.05}], 0.02
    )


def learner(**fields):
    return helpers.learner(**{"model": model, "optimizer": optimizer, **fields})


def append(optimizer, model):
    optimizer.param_groups[0]["params"].append(model[0].bias)


def add(optimizer, model):
    optimizer.add_param_group({"params": [model[0].bias], "lr": 0.1})


def move(optimizer, model):
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop())


def replace(optimizer, model):
    optimizer.param_groups = [optimizer.param_groups[1] | {"params": list(model.parameters())}]


def take_out(optimizer, model):
    optimizer.param_groups[0]["params"].pop()


def put_back(optimizer, model):
    optimizer.param_groups[0]["params"].append(model[1].bias)


def drop_first(optimizer, model):
    del optimizer.param_groups[0]


# Each entry maps a step to the edit that follows it. Step 0 stands for `on_start`.
EDITS = {
    "appended": {2: append},
    "moved": {2: move},
    "replaced": {2: replace},
    "dropped": {2: drop_first},
    "reversed": {2: lambda optimizer, model: optimizer.param_groups.reverse()},
    "added, then dropped": {2: add, 3: drop_first},
    "taken out and put back": {2: take_out, 6: put_back},
    "appended at the start": {0: append},
    "dropped at the start": {0: drop_first},
    "added at the start, then edited": {0: add, 2: move},
}


class Editing(rt.Callback):
    """Applies an entry of `EDITS`."""

    def __init__(self, edits):
        self.edits = edits

    def on_start(self, context):
        self.edit(0, context.optimizer, context.model)

    def on_step_end(self, context):
        self.edit(context.step, context.optimizer, context.model)

    def edit(self, step, optimizer, model):
        if step in self.edits:
            self.edits[step](optimizer, model)


def plain_loop(edits):
    """Train for three epochs in a plain loop with the edits, and return the model."""
    torch.manual_seed(0)
    adam = optimizer(net := model())
    for step, batch in enumerate([*helpers.loader()] * 3):
        Editing(edits).edit(step, adam, net)
        net.zero_grad()
        helpers.mse(net, batch).loss.backward()
        adam.step()
    return net


@pytest.mark.parametrize("name", EDITS)
def test_edited_groups_resume(trainer, name):
    settings = {"name": "r", "epochs": 3}
    for stops in ([helpers.stop_at(4)], [helpers.stop_at(5)], []):
        run_trainer = trainer(callbacks=[Editing(EDITS[name]), *stops], **settings)
        result = run_trainer.fit(learner(), helpers.loader())
    helpers.assert_close(result.model, plain_loop(EDITS[name]))
    assert result.warnings == []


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


@pytest.mark.parametrize("name", ["dropped", "added, then dropped", "reversed"])
def test_edited_groups_keep_their_scheduled_rates(trainer, name):
    scheduled = learner(scheduler=lambda o, _: lr.StepLR(o, 2, 0.8))
    settings = {"epochs": 3, "callbacks": [Editing(EDITS[name])]}
    resumed = scenarios.resumed(trainer, scheduled, helpers.loader(), stop=5, **settings)
    helpers.assert_same_bits(
        resumed.model, trainer(**settings).fit(scheduled, helpers.loader()).model
    )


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
