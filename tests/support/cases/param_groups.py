"""Edits to an optimizer's parameter groups, and a plain loop that makes the same edits."""

import helpers
import scenarios
import torch
from torch import nn
from torch.optim import Adam, lr_scheduler as lr

import raytrainer as rt


def model():
    """Return two linear layers."""
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))


def optimizer(model, optimizer_class=Adam):
    """Return an optimizer with two groups, which leave out the first layer's bias."""
    return optimizer_class(
        [{"params": model[1].parameters()}, {"params": [model[0].weight], "lr": 0.05}], 0.02
    )


def learner(**fields):
    """Return a learner of `model` and `optimizer`."""
    return helpers.learner(**{"model": model, "optimizer": optimizer, **fields})


def append(optimizer, model):
    """Append the first layer's bias to the first group."""
    optimizer.param_groups[0]["params"].append(model[0].bias)


def add(optimizer, model):
    """Add a group for the first layer's bias."""
    optimizer.add_param_group({"params": [model[0].bias], "lr": 0.1})


def move(optimizer, model):
    """Move a parameter from the first group to the second."""
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop())


def replace(optimizer, model):
    """Replace the groups by one that has all parameters."""
    optimizer.param_groups = [optimizer.param_groups[1] | {"params": list(model.parameters())}]


def take_out(optimizer, model):
    """Remove the first group's last parameter."""
    optimizer.param_groups[0]["params"].pop()


def put_back(optimizer, model):
    """Undo `take_out`."""
    optimizer.param_groups[0]["params"].append(model[1].bias)


def drop_first(optimizer, model):
    """Remove the first group."""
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
QUICK_EDITS = ["taken out and put back", "added at the start, then edited"]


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


def assert_edited_groups_resume(trainer, name):
    """Stop twice during an entry of `EDITS`, and end with the weights of the plain loop."""
    settings = {"name": "r", "epochs": 3}
    for stops in ([helpers.stop_at(4)], [helpers.stop_at(5)], []):
        run_trainer = trainer(callbacks=[Editing(EDITS[name]), *stops], **settings)
        result = run_trainer.fit(learner(), helpers.loader())
    helpers.assert_close(result.model, plain_loop(EDITS[name]))
    assert result.warnings == []


def assert_scheduled_rates_are_kept(trainer, name):
    """Resume an entry of `EDITS` under a scheduler, to the bits of the unbroken run."""
    scheduled = learner(scheduler=lambda o, _: lr.StepLR(o, 2, 0.8))
    settings = {"epochs": 3, "callbacks": [Editing(EDITS[name])]}
    resumed = scenarios.resumed(trainer, scheduled, helpers.loader(), stop=5, **settings)
    helpers.assert_same_bits(
        resumed.model, trainer(**settings).fit(scheduled, helpers.loader()).model
    )
