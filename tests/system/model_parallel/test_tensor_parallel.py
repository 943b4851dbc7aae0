"""What is particular to tensor parallelism: plans, and their refusals."""

import copy
from functools import partial

import helpers
import pytest
import split_language_models as lm
import split_mlp
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import raytrainer as rt


def mlp(middle=nn.Tanh, dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 64), middle(), nn.Linear(64, 2)).to(dtype)


def fit(trainer, plan, workers=2, **overrides):
    runner = trainer(workers=workers, tensor_parallel=rt.TensorParallel(2, plan))
    return runner.fit(helpers.learner(**{"model": mlp} | overrides), helpers.loader())


def test_parameter_that_is_used_on_split_features_needs_no_rule(trainer):
    model = partial(mlp, nn.PReLU)
    result = fit(trainer, split_mlp.PLAN, 4, model=model)
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), model=model))


def test_batch_norm_outside_the_split_layers_sees_the_global_batch(trainer):
    def model():
        return nn.Sequential(*mlp(), nn.BatchNorm1d(2))

    result = fit(trainer, split_mlp.PLAN, 4, model=model)
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), model=model), 1e-5)


def test_loss_that_relates_the_samples_is_that_of_the_global_batch(trainer):
    def contrastive(model, batch):
        return F.cross_entropy(model(batch[0]) @ batch[1].T, torch.arange(len(batch[0])))

    result = fit(trainer, split_mlp.PLAN, 4, step=contrastive)
    expected = helpers.plain_loop(helpers.loader(), model=mlp, step=contrastive)
    helpers.assert_close(result.model, expected, 1e-5)


def test_optimizer_that_normalizes_rows_gets_whole_tensors(trainer):
    """It would be right on FSDP's shards, but a rowwise layer's slices are columns."""

    class RowNormalized(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is None:  # As in Muon's reference code.
                    parameter.grad = torch.zeros_like(parameter)
                update = F.normalize(parameter.grad) if parameter.ndim > 1 else parameter.grad
                parameter.data.mul_(0.99).sub_(update, alpha=0.1)

    def optimizer(model):
        return RowNormalized(model.parameters())

    expected = helpers.plain_loop(helpers.loader(), model=mlp, optimizer=optimizer)
    helpers.assert_close(fit(trainer, split_mlp.PLAN, optimizer=optimizer).model, expected, 1e-5)


def test_peers_draw_their_own_dropout_masks_between_split_layers(trainer):
    """With equal masks, the same features would be left out of both halves of the gradient."""

    def compare(context):
        halves = (context.model[2].weight.grad[0] == 0).chunk(2)
        context.log("same", float(torch.equal(*halves)))

    runner = trainer(
        workers=2, tensor_parallel=split_mlp.TWO_PEERS, callbacks=[helpers.At(1, compare)]
    )
    learner = helpers.learner(model=partial(mlp, nn.Dropout))
    assert runner.fit(learner, helpers.loader(1, 1)).metrics["train/same"] == 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_penalty_that_begins_late_sees_whole_weights(trainer, strategy):
    def penalized(model, batch):
        loss = helpers.mse(model, batch).loss
        if rt.context().step > 10:
            for weight in (model[0].weight, model[2].weight):
                loss = loss + (weight / weight.data.norm()).abs().sum() / weight.numel()
        return loss

    def train(**settings):
        learner = helpers.learner(model=mlp, step=penalized)
        return trainer(**settings, epochs=5).fit(learner, helpers.loader()).model

    split = train(workers=4, tensor_parallel=split_mlp.TWO_PEERS, strategy=strategy)
    helpers.assert_close(split, train(), 1e-5)


class ScaledByItsWeight(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) * self[0].weight.norm()


def test_checkpointed_block_may_use_a_split_weight(trainer):
    def model():
        return nn.Sequential(ScaledByItsWeight(*mlp()))

    plan = {"0.0": "colwise", "0.2": "rowwise"}
    result = fit(trainer, plan, model=model, grad_checkpointing=(ScaledByItsWeight,))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), model=model), 1e-5)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return tensor.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_own_checkpoint_and_function_may_take_a_split_weight(trainer, strategy):
    def step(model, batch):
        def scale(outputs):
            return outputs * model[2].weight.norm()

        outputs, weight = checkpoint(scale, model(batch[0]), use_reentrant=True), model[0].weight
        return F.mse_loss(outputs, batch[1]) + 0.01 * Squares.apply(weight.view_as(weight))

    runner = trainer(workers=4, tensor_parallel=split_mlp.TWO_PEERS, strategy=strategy)
    result = runner.fit(helpers.learner(model=mlp, step=step), helpers.loader())
    expected = helpers.plain_loop(helpers.loader(), model=mlp, step=step)
    helpers.assert_close(result.model, expected, 1e-5)


def test_probe_does_not_call_the_users_hooks(trainer):
    def step(model, batch):
        seen = []
        with model[0].register_forward_hook(lambda module, args, output: seen.append(output)):
            model(batch[0])
        (output,) = seen
        return F.mse_loss(output, batch[1])

    def model():
        return nn.Sequential(mlp())

    result = fit(trainer, {"0.0": "colwise", "0.2": "rowwise"}, model=model, step=step)
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), model=model, step=step))


def test_module_that_runs_only_in_training_is_probed_too(trainer):
    class WithAuxiliaryHead(nn.ModuleList):
        def forward(self, inputs):
            return self[0](inputs) + (self[1](inputs) if self.training else 0)

    def model():
        return WithAuxiliaryHead([mlp(), mlp(partial(nn.Softmax, -1))])

    with pytest.raises(rt.ConfigError, match=r"something else, first in what reaches 1\.2"):
        fit(trainer, {"*.0": "colwise", "*.2": "rowwise"}, model=model)


def test_model_object_gets_its_trained_weights_back(trainer):
    torch.manual_seed(0)
    model = mlp()
    fit(trainer, split_mlp.PLAN, model=model)
    helpers.assert_close(model, helpers.plain_loop(helpers.loader(), model=mlp))
    assert "forward" not in vars(model[0])


class NearlyLocal(nn.Module):
    """Mixes the features by less than bfloat16 could show, and only in training."""

    def forward(self, inputs):
        return inputs + 1e-3 * inputs.mean(-1, keepdim=True) if self.training else inputs


def hooked_mlp():
    model = mlp()
    model[1].register_forward_hook(lambda module, args, output: None)
    return model


def in_bfloat16(model, batch):
    return helpers.mse(model, [tensor.bfloat16() for tensor in batch])


REFUSED = {
    "softmax": ({"model": partial(mlp, partial(nn.Softmax, -1))}, "first in what reaches 2"),
    "layer norm": ({"model": partial(mlp, partial(nn.LayerNorm, 64))}, "only with whole layers"),
    "slight mixing": (
        {"model": partial(mlp, NearlyLocal, torch.bfloat16), "step": in_bfloat16},
        "computes something else",
    ),
    "hook": ({"model": hooked_mlp}, "hook on 1 would see only one worker's features"),
    "copy": ({"step": lambda model, batch: copy.deepcopy(model)(batch[0]).mean()}, "cannot copy"),
    "direct call": (
        {"step": lambda model, batch: model[2](model[0](batch[0])).mean()},
        "The step calls 0 itself",
    ),
    "change in place": (
        {
            "step": lambda model, batch: [
                model[0].weight.data.clamp_(-1, 1),
                model(batch[0]).mean(),
            ][1]
        },
        "changes 0.weight in place",
    ),
    "gradient penalty": (
        {"step": lambda model, batch: input_gradient(model, batch[0]).square().mean()},
        "create_graph=True",
    ),
}


def input_gradient(model, inputs):
    return torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs, create_graph=True)[0]


@pytest.mark.parametrize(("overrides", "message"), REFUSED.values(), ids=REFUSED)
def test_model_that_the_plan_would_change_is_refused(trainer, overrides, message):
    with pytest.raises(rt.ConfigError, match=message):
        fit(trainer, split_mlp.PLAN, **overrides)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (None, "needs a plan, since Sequential has none"),
        ({"fc1": "colwise"}, r"'fc1' .* matches no module.* such as 0, 2"),
        ({"1": "colwise"}, "1 is a Tanh that has no weight"),
        ({"0": "replicate"}, "splits no layer"),
        ({"2": "colwise"}, "computes something else"),
    ],
)
def test_bad_plan_is_refused(trainer, plan, message):
    with pytest.raises(rt.ConfigError, match=message):
        fit(trainer, plan)


def test_tied_weight_that_a_plan_splits_in_two_ways_is_refused(trainer):
    plan = {"model.embed_tokens": "embedding_rowwise", "lm_head": "rowwise_split_input"}
    with pytest.raises(rt.ConfigError, match="share a parameter"):
        trainer(workers=2, tensor_parallel=rt.TensorParallel(2, plan)).fit(
            lm.learner(), lm.loader()
        )


def test_token_outside_the_vocabulary_raises_as_on_one_worker(trainer):
    data = DataLoader([lm.pad_right([torch.tensor([1, lm.VOCABULARY])])], None)

    def step(model, batch):
        return model(batch["input_ids"]).logits.mean()

    with pytest.raises(rt.TrainingError, match="index out of range"):
        trainer(**lm.layout(2, tensor=2)).fit(lm.learner(step=step), data)
