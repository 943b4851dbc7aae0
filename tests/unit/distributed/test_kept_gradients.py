"""A gradient that a hook keeps stays as it was, as after `zero_grad()` in a plain loop."""

import block_models
import helpers
import pytest
import torch

import raytrainer as rt

REFERENCES = {
    "itself": lambda gradient: gradient,
    "view": lambda gradient: gradient.detach().view(-1),
    "array": lambda gradient: gradient.numpy(),
}


class KeepGradients(rt.Callback):
    """Keeps gradients on rank 0 from the second step on, and checks them in later steps."""

    def __init__(self, way):
        self.way, self.kept = way, []

    def on_step_end(self, context):
        for kept, copy in self.kept:
            assert torch.equal(torch.as_tensor(kept).flatten(), copy.flatten())
        if context.step >= 2 and context.rank == 0:
            gradient = context.model.weight.grad
            self.kept.append((REFERENCES[self.way](gradient), gradient.clone()))
            context.log("kept", len(self.kept))


def in_place(model, batch):
    return helpers.mse(model, [batch[0].mul_(2), batch[1]])


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        ("itself", {}),
        ("array", {}),
        ("view", {"strategy": "zero1"}),
        ("itself", {"deterministic": True}),
        ("itself", {"deterministic": True, "workers": 0}),
    ],
    ids=str,
)
def test_kept_gradient_is_not_overwritten(trainer, way, settings):
    runner = trainer(**{"workers": 2, "callbacks": [KeepGradients(way)], **settings})
    result = runner.fit(helpers.learner(step=in_place, micro_batch_size=2), helpers.loader(40))
    assert result.metrics["train/kept"] > 0
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(40), step=in_place), 1e-5)


def test_kept_gradient_is_not_overwritten_under_fsdp(trainer):
    class KeepOnAllRanks(rt.Callback):
        kept = ()

        def on_step_end(self, context):
            for kept, copy in self.kept:
                assert torch.equal(kept, copy)
            gradients = [p.grad for p in context.model.parameters() if p.grad is not None]
            self.kept += tuple((gradient, gradient.clone()) for gradient in gradients)

    runner = trainer(workers=2, strategy="fsdp", callbacks=[KeepOnAllRanks()])
    result = runner.fit(block_models.learner(), helpers.loader())
    helpers.assert_close(result.model, block_models.plain_loop(helpers.loader()), 2e-5)


def test_gradients_are_not_copied_for_a_hook_that_keeps_none(trainer):
    class CheckStorage(rt.Callback):
        def on_step_end(self, context):
            weight, bias = (p.grad.untyped_storage().data_ptr() for p in context.model.parameters())
            assert weight == bias == vars(self).setdefault("bucket", weight)
            context.log("gradient", context.model.weight.grad[0, 0])

    result = trainer(workers=2, callbacks=[CheckStorage()]).fit(
        helpers.learner(), helpers.loader(40)
    )
    assert result.steps == 5
