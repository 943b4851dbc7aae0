"""Assertions that custom optimizers, modules and callbacks resume with their state."""

import helpers
import torch
from custom_objects import OPTIMIZERS, resumed
from torch import nn

import raytrainer as rt

ZERO1 = {"workers": 2, "strategy": "zero1"}


def assert_custom_optimizer_resumes(trainer, kind, settings):
    """Resume an entry of `OPTIMIZERS`. One that cannot be sharded must give a warning."""
    optimizer = OPTIMIZERS[kind]
    result = resumed(trainer, lambda: helpers.learner(optimizer=optimizer), **settings)
    helpers.assert_close(
        result.model, helpers.plain_loop(helpers.loader(), optimizer=optimizer, epochs=3)
    )
    assert len(result.warnings) == bool(settings and kind != "wrapper")


def assert_reshaped_buffers_resume(trainer, workers):
    """Resume and evaluate a model whose quantization observers resize their buffers."""

    def model():
        from torch.ao import quantization

        net = nn.Sequential(helpers.linear())
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(net)

    # With batches of two, the third worker gets no microbatch.
    settings = {"workers": workers, "data": lambda: helpers.loader(6, 2)}
    learner = helpers.learner(model=model, batch_scope="local")  # Its observers follow the samples.
    result = resumed(trainer, lambda: learner, **settings)
    unbroken = trainer(epochs=3, workers=workers).fit(learner, helpers.loader(6, 2))
    helpers.assert_same_bits(result.model, unbroken.model)
    scores = trainer(name="resumed", workers=workers).evaluate(
        helpers.learner(model=model), {"test": helpers.loader()}
    )
    assert scores["test/loss"] > 0


def assert_state_from_on_start_resumes(trainer, built, fresh):
    """Resume a callback that is built with the attributes `built`, as a new object if `fresh`."""

    class Summing(rt.Callback):
        def __init__(self):
            vars(self).update(built)

        def on_start(self, context):
            self.total = 0 if built.get("total") == 0 else context.model.bias.detach() * 0

        def on_step_end(self, context):
            self.total += 1
            context.log("total", torch.as_tensor(self.total).sum())

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    same = Summing()
    result = resumed(trainer, helpers.learner, callbacks=lambda: [Summing() if fresh else same])
    unbroken = trainer(epochs=3, callbacks=[Summing()]).fit(helpers.learner(), helpers.loader())
    assert result.history == unbroken.history
