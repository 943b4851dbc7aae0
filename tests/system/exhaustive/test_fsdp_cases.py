"""FSDP with more options, irregular models and steps, against the plain loop or refused.

The representative cases are in tests/unit/distributed/test_fsdp.py.
"""

import block_models
import helpers
import pytest
import torch
import torch.nn.functional as F
from block_models import Block, Net
from cases.fsdp import (
    TOLERANCE,
    assert_fsdp_matches_ddp,
    assert_model_matches_plain_loop,
    assert_optimizer_is_accepted,
    assert_uneven_batches_match_plain_loop,
    fit_sharded,
)
from torch import nn

import raytrainer as rt


@pytest.mark.parametrize(
    ("workers", "strategy", "options"),
    [
        (3, "fsdp", {}),
        (4, rt.FSDP(replicas=2), {"micro_batch_size": 1}),
        (3, "fsdp", {"grad_checkpointing": True}),
        (2, "fsdp", {"compile": {"backend": "aot_eager"}}),
    ],
)
def test_uneven_and_empty_microbatches_match_the_plain_loop(trainer, workers, strategy, options):
    assert_uneven_batches_match_plain_loop(trainer, workers, strategy, options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_validation_metrics_ema_and_predict_match_ddp(trainer, precision):
    assert_fsdp_matches_ddp(trainer, precision)


class PartlyUsed(Block):
    """Has a layer that gets a gradient on only some ranks, and one that never gets any."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, inputs):
        output = super().forward(inputs)
        if (chosen := inputs[:, :1] > 0.8).any():
            output = output + chosen * self.rare(inputs)
        return output


def partly_frozen():
    model = Net()
    for part in (model.stem, model.blocks[0], model.blocks[1].linear):
        part.requires_grad_(False)
    return model


class MixedDtypes(Block):
    def __init__(self):
        super().__init__()
        self.norm.double()

    def forward(self, inputs):
        return inputs + self.linear(self.norm(inputs.double()).float())


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, 5))

    def forward(self, inputs):
        return self.table[1]  # A view of a parameter outlives the block.


class Shifted(Net):
    def __init__(self):
        super().__init__(Offset)

    def body(self, hidden):
        return hidden * self.blocks[0](hidden) + self.blocks[1](hidden)


class WithAuxiliaryLosses(Block):
    """Leaves one loss in a list that it is given, and another in an attribute."""

    def forward(self, inputs, losses):
        output = super().forward(inputs)
        losses.append(self.linear(output).square().mean(1, keepdim=True))
        self.balance = self.linear(output).sin()
        return output


class Balanced(Net):
    def __init__(self):
        super().__init__(WithAuxiliaryLosses)

    def body(self, hidden):
        losses = []
        for block in self.blocks:
            hidden = block(hidden, losses)
        return hidden + 0.1 * sum(losses) + sum(block.balance for block in self.blocks)


def in_place():
    layers = [nn.Unflatten(1, (1, 4)), nn.Linear(4, 5), nn.ReLU(True), nn.Linear(5, 5)]
    return nn.Sequential(*layers, nn.ReLU(True), nn.Linear(5, 2), nn.Flatten())


def attention():
    layer = nn.TransformerEncoderLayer(2, 1, 7, dropout=0.0, batch_first=True)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), body, nn.Flatten(), nn.Linear(4, 2))


def tied():
    model = Net()
    model.blocks[2].linear.weight = model.blocks[0].linear.weight
    model.blocks.append(model.blocks[1])
    model.stem.bias = model.blocks[1].norm.bias
    return model


def weight_normed():
    model = Net()
    nn.utils.parametrizations.weight_norm(model.blocks[0].linear)
    return model


@pytest.mark.parametrize(
    "model",
    [
        lambda: Net(PartlyUsed),
        partly_frozen,
        lambda: Net(MixedDtypes),
        Shifted,
        Balanced,
        in_place,
        attention,
        weight_normed,
        tied,
    ],
    ids=[
        "partly used",
        "frozen",
        "dtypes",
        "views",
        "auxiliary losses",
        "in place",
        "attention",
        "weight norm",
        "tied",
    ],
)
def test_irregular_model_matches_the_plain_loop(trainer, model):
    assert_model_matches_plain_loop(trainer, model)


def in_parts(model, batch):
    hidden = model.blocks[1].forward(model.blocks[0](model.stem(batch[0])))
    return F.mse_loss(F.linear(hidden, model.blocks[2].linear.weight[:2]), batch[1])


def penalized(model, batch):
    return helpers.mse(model, batch).loss + 0.01 * sum(p.square().sum() for p in model.parameters())


def against_a_reference(model, batch):
    """Run the model frozen as its own reference, as under PEFT's `disable_adapter`."""
    preds = model(batch[0])
    model.requires_grad_(False)
    reference = model(batch[0].flip(1))
    model.requires_grad_(True)
    return F.mse_loss(preds - reference, batch[1])


def with_other_weights(model, batch):
    halved = {name: p.detach() / 2 for name, p in model.named_parameters()}
    return F.mse_loss(model(batch[0]), torch.func.functional_call(model, halved, batch[0]))


def adversarial(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.mse_loss(model(inputs), batch[1]), inputs)
    return F.mse_loss(model(batch[0] + 0.1 * gradient.sign()), batch[1])


@pytest.mark.parametrize(
    "step", [in_parts, penalized, against_a_reference, with_other_weights, adversarial]
)
def test_step_may_use_parameters_outside_their_blocks(trainer, step):
    data = helpers.loader(17, 8)
    expected = block_models.plain_loop(data, epochs=2, step=step)
    helpers.assert_close(fit_sharded(trainer, data, step=step).model, expected, TOLERANCE)


def test_loss_weights_left_out_microbatches_and_a_rank_without_data(trainer):
    def step(model, batch):
        counts = batch[1][:, 0] > 0
        loss = F.mse_loss(model(batch[0])[counts], batch[1][counts])  # NaN if none counts.
        return rt.Output(loss, weight=counts.sum())

    data = helpers.loader(16, 8)
    expected = block_models.plain_loop(data, epochs=2, step=step)
    helpers.assert_close(
        fit_sharded(trainer, data, step=step, micro_batch_size=1).model, expected, TOLERANCE
    )
    shards = rt.Shards(lambda shard: data if shard.rank == 1 else [])
    helpers.assert_close(fit_sharded(trainer, shards, step=step).model, expected, TOLERANCE)


def test_optimizer_is_built_on_unsharded_shapes(trainer):
    def by_size(model):
        groups = [{"params": [p], "lr": 0.3 / p.numel()} for p in model.parameters()]
        return torch.optim.Adagrad(groups, initial_accumulator_value=0.1)

    data, settings = helpers.loader(), {"name": "r", "workers": 3, "strategy": "fsdp"}
    trainer(epochs=1, **settings).fit(block_models.learner(optimizer=by_size), data)
    result = trainer(epochs=2, **settings).fit(block_models.learner(optimizer=by_size), data)
    helpers.assert_close(
        result.model, block_models.plain_loop(data, epochs=2, optimizer=by_size), TOLERANCE
    )


def test_out_of_memory_inside_a_block_on_one_rank_shrinks_microbatches(trainer):
    class MemoryLimited(Block):
        def forward(self, inputs):
            if rt.context().rank == 1 and len(inputs) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(inputs)

    data = helpers.loader()
    result = fit_sharded(
        trainer, data, workers=2, model=lambda: Net(MemoryLimited), micro_batch_size="auto"
    )
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=2), TOLERANCE)


@pytest.mark.parametrize("name", ["Adamax", "RAdam", "Adadelta", "ASGD", "Rprop"])
def test_elementwise_torch_optimizers_are_accepted(trainer, name):
    assert_optimizer_is_accepted(trainer, name)


def replacing(model, batch):
    model.stem.weight.data = model.stem.weight.data.clone()
    return helpers.mse(model, batch)


def importance(context):
    context.model(torch.ones(1, 4)).sum().backward()
    return context.model.stem.weight.grad


def gradient_penalty(model, batch):
    inputs = batch[0].requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": replacing}, "changes stem.weight in place"),
        ({"callbacks": [helpers.At(1, importance)]}, "summed one"),
        ({"step": gradient_penalty}, "create_graph"),
        (
            {"callbacks": [helpers.At(1, lambda c: c.model.stem.bias.data.zero_(), 1)]},
            "different ways",
        ),
    ],
)
def test_code_that_would_give_another_result_is_refused(trainer, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        fit_sharded(trainer, helpers.loader(), workers=2, **options)
