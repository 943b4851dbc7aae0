"""Tests saving and restoring the rarer custom optimizers, modules and callbacks.

The representative cases are in tests/unit/state/test_custom_objects.py.
"""

import itertools

import helpers
import pytest
import torch
from cases.custom_state import (
    ZERO1,
    assert_custom_optimizer_resumes,
    assert_reshaped_buffers_resume,
    assert_state_from_on_start_resumes,
)
from custom_objects import resumed
from safetensors.torch import load_file
from torch import nn

import raytrainer as rt


@pytest.mark.parametrize(
    ("kind", "settings"), [("wrapper", {}), ("coupled", {}), ("nested", ZERO1)], ids=str
)
def test_custom_optimizer_resumes_and_is_sharded_only_if_it_can_be(trainer, kind, settings):
    assert_custom_optimizer_resumes(trainer, kind, settings)


@pytest.mark.parametrize("settings", [{}, ZERO1], ids=str)
@pytest.mark.parametrize("when", ["in a step", "on every start"])
def test_added_parameter_group_resumes(trainer, when, settings):
    class Adding(rt.Callback):
        def add(self, context):
            context.optimizer.add_param_group({"params": context.model.bias, "lr": 0.01})

        def on_start(self, context):
            if when == "on every start":
                self.add(context)

        def on_step_end(self, context):
            if when == "in a step" and context.step == 2:
                self.add(context)

    def learner():
        return helpers.learner(optimizer=lambda model: torch.optim.SGD([model.weight], 0.05, 0.9))

    unbroken = trainer(epochs=3, callbacks=[Adding()]).fit(learner(), helpers.loader())
    result = resumed(trainer, learner, callbacks=lambda: [Adding()], **settings)
    helpers.assert_close(result.model, unbroken.model)


def test_optimizer_state_keeps_its_wider_dtype(trainer):
    class Master(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                master = self.state[parameter].setdefault("master", parameter.float())
                parameter.copy_(master.sub_(parameter.grad, alpha=0.003))

    def learner():
        return helpers.learner(
            model=lambda: helpers.linear().bfloat16(),
            step=lambda model, batch: helpers.mse(model, [tensor.bfloat16() for tensor in batch]),
            optimizer=lambda model: Master(model.parameters(), {}),
        )

    unbroken = trainer(epochs=3).fit(learner(), helpers.loader())
    helpers.assert_same_bits(resumed(trainer, learner).model, unbroken.model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("workers", [3])
def test_buffers_may_change_their_shape(trainer, workers):
    assert_reshaped_buffers_resume(trainer, workers)


def test_compiled_submodule_is_saved_under_plain_keys(trainer):
    def model(compiled):
        inner = helpers.linear()
        return nn.Sequential(torch.compile(inner, backend="eager") if compiled else inner)

    learners = (helpers.learner(model=lambda c=c: model(c), ema=0.9) for c in (True, False, False))
    result = resumed(trainer, lambda: next(learners))
    helpers.assert_same_bits(
        result.model, trainer(epochs=3).fit(next(learners), helpers.loader()).model
    )
    first = trainer().fit(helpers.learner(model=lambda: model(True)), helpers.loader())
    model(False).load_state_dict(load_file(f"{first.checkpoint_path}/model.safetensors"))
    helpers.assert_same_bits(rt.load_weights(model(True), first.path), first.model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_complex_sparse_and_float8_buffers_are_saved(trainer, workers):
    def model(scale=1):
        net, values = helpers.linear(), torch.eye(4) * scale
        net.register_buffer("wide", values.to(torch.complex128) * 1j)
        net.register_buffer("column", net.wide.clone()[:1, 0])
        net.register_buffer("rows", values.to_sparse_csr())
        net.register_buffer("blocks", values.to_sparse_bsr((2, 2)))
        net.register_buffer("narrow", values.to(torch.float8_e4m3fnuz))
        return net

    result = resumed(trainer, lambda: helpers.learner(model=model), workers=workers)
    helpers.assert_same_bits(rt.load_weights(model(2), result.path), result.model)
    assert torch.equal(result.model.rows.to_dense(), torch.eye(4))


@pytest.mark.parametrize(
    ("built", "fresh"),
    [({}, False), *itertools.product([{"total": None}, {"total": 0}], [True, False])],
    ids=str,
)
def test_callback_may_create_its_state_in_on_start(trainer, built, fresh):
    assert_state_from_on_start_resumes(trainer, built, fresh)
