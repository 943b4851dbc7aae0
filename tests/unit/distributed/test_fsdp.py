"""Under FSDP, the same code gives what the plain loop gives."""

import copy

import block_models
import helpers
import pytest
import torch
import torch.nn.functional as F
from block_models import Block, Net
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

import raytrainer as rt

CLOSE = 2e-5


def fit(trainer, data, strategy="fsdp", workers=3, callbacks=(), **learner):
    own = trainer(workers=workers, strategy=strategy, epochs=2, callbacks=callbacks)
    return own.fit(block_models.learner(**learner), data)


@pytest.mark.parametrize(
    ("workers", "strategy", "options"),
    [
        (3, "fsdp", {}),
        (2, rt.FSDP(reshard=False), {"micro_batch_size": 3}),
        (4, rt.FSDP(replicas=2), {"micro_batch_size": 1}),
        (2, rt.FSDP(replicas=2), {}),
        (2, rt.FSDP((nn.Linear,), offload=True), {"grad_checkpointing": True}),
        (3, "fsdp", {"grad_checkpointing": True}),
        (2, "fsdp", {"compile": {"backend": "aot_eager"}}),
    ],
)
def test_uneven_and_empty_pieces(trainer, workers, strategy, options):
    data = helpers.loader(17, 8)
    result = fit(trainer, data, strategy, workers, clip_norm=0.5, **options)

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=2, before=clip), CLOSE)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_worker_is_the_plain_loop(trainer, workers):
    data = helpers.loader(16, 8)
    helpers.assert_same_bits(
        fit(trainer, data, workers=workers).model, block_models.plain_loop(data, epochs=2)
    )


def test_a_worker_holds_only_its_rows(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    def note(context):
        weight = context.model.blocks[0].linear.weight
        held = context.optimizer.state[weight]["exp_avg"]
        assert (weight.to_local().shape, weight.full_tensor().shape) == (held.shape, (5, 5))
        notes.add(context.rank, *held.shape)

    fit(trainer, helpers.loader(), callbacks=[helpers.At(1, note)])
    assert sorted(notes.rows()) == [(0, 2, 5), (1, 2, 5), (2, 1, 5)]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_validation_metrics_ema_and_predict_are_those_of_ddp(trainer, precision):
    learner = block_models.learner(
        optimizer=helpers.sgd, ema=0.5, grad_accumulation=2, precision=precision
    )
    learner.clip_norm, valid, ends = 1.0, helpers.loader(7, 3), []
    for strategy in ("ddp", "fsdp"):
        metrics = {"mae": MeanAbsoluteError()}
        own = trainer(workers=2, strategy=strategy, epochs=4, metrics=metrics)
        result = own.fit(learner, helpers.loader(), valid)
        scores = own.evaluate(learner, {"test": valid})
        ends.append(
            (result.model.state_dict(), result.history, scores, own.predict(learner, valid))
        )
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-4)


class Routed(Net):
    """Each sample goes through one block, so the workers run different ones, and some none."""

    def body(self, hidden):
        routes, output = hidden.detach().abs().argmax(1) % 3, hidden.clone()
        for number, block in enumerate(self.blocks):
            if (chosen := routes == number).any():
                output[chosen] = block(hidden[chosen])
        return output


class Choosy(Block):
    """Workers differ in which of its parameters get a gradient, and one never gets any."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, inputs):
        output = super().forward(inputs)
        if (chosen := inputs[:, :1] > 0.8).any():
            output = output + chosen * self.rare(inputs)
        return output


def tied():
    model = Net()
    model.blocks[2].linear.weight = model.blocks[0].linear.weight
    model.blocks.append(model.blocks[1])
    model.stem.bias = model.blocks[1].norm.bias
    return model


def partly_frozen():
    model = Net()
    for part in (model.stem, model.blocks[0], model.blocks[1].linear):
        part.requires_grad_(False)
    return model


class Wide(Block):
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


class Routing(Block):
    """It leaves one loss in a list that it is given, and another on itself."""

    def forward(self, inputs, losses):
        output = super().forward(inputs)
        losses.append(self.linear(output).square().mean(1, keepdim=True))
        self.balance = self.linear(output).sin()
        return output


class Balanced(Net):
    def __init__(self):
        super().__init__(Routing)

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


def normed():
    model = Net()
    nn.utils.parametrizations.weight_norm(model.blocks[0].linear)
    return model


@pytest.mark.parametrize(
    "model",
    [
        Routed,
        lambda: Net(Choosy),
        tied,
        partly_frozen,
        lambda: Net(Wide),
        Shifted,
        Balanced,
        in_place,
        attention,
        normed,
    ],
    ids=[
        "routed",
        "choosy",
        "tied",
        "frozen",
        "dtypes",
        "views",
        "aside",
        "in place",
        "attention",
        "normed",
    ],
)
def test_models_that_fully_shard_alone_would_get_wrong(trainer, model):
    def decaying(model):
        return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.1)

    data, parts = helpers.loader(14, 4), {"model": model, "optimizer": decaying}
    helpers.assert_close(
        fit(trainer, data, **parts).model, block_models.plain_loop(data, epochs=2, **parts), CLOSE
    )


def penalized(model, batch):
    return helpers.mse(model, batch).loss + 0.01 * sum(p.square().sum() for p in model.parameters())


def in_parts(model, batch):
    hidden = model.blocks[1].forward(model.blocks[0](model.stem(batch[0])))
    return F.mse_loss(F.linear(hidden, model.blocks[2].linear.weight[:2]), batch[1])


def against_a_reference(model, batch):
    """As under PEFT's `disable_adapter`."""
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
    (slope,) = torch.autograd.grad(F.mse_loss(model(inputs), batch[1]), inputs)
    return F.mse_loss(model(batch[0] + 0.1 * slope.sign()), batch[1])


@pytest.mark.parametrize(
    "step", [penalized, in_parts, against_a_reference, with_other_weights, adversarial]
)
def test_a_step_may_use_parameters_outside_their_blocks(trainer, step):
    data = helpers.loader(17, 8)
    expected = block_models.plain_loop(data, epochs=2, step=step)
    helpers.assert_close(fit(trainer, data, step=step).model, expected, CLOSE)


def test_token_weights_left_out_pieces_and_an_empty_shard(trainer):
    def step(model, batch):
        counts = batch[1][:, 0] > 0
        loss = F.mse_loss(model(batch[0])[counts], batch[1][counts])  # NaN if none counts.
        return rt.Output(loss, weight=counts.sum())

    data = helpers.loader(16, 8)
    expected = block_models.plain_loop(data, epochs=2, step=step)
    helpers.assert_close(fit(trainer, data, step=step, micro_batch_size=1).model, expected, CLOSE)
    shards = rt.Shards(lambda shard: data if shard.rank == 1 else [])
    helpers.assert_close(fit(trainer, shards, step=step).model, expected, CLOSE)


class Meddler(rt.Callback):
    def on_start(self, context):
        self.kept = context.model.blocks[1].norm.weight.data
        context.model.blocks[0].requires_grad_(False)
        context.model.head.bias.data = torch.tensor([0.5, -0.5])

    def on_step_end(self, context):
        model = context.model
        with_gradient = [p for p in model.parameters() if p.grad is not None]
        context.log("slope", sum(p.grad.abs().sum() for p in with_gradient))
        context.log("size", sum(p.numel() for p in with_gradient))
        if context.rank == 0:
            context.log("norm", model.blocks[1].linear.weight.norm() + model.stem.weight.norm())
        self.kept.mul_(0.9)
        with torch.no_grad():
            model.blocks[1].linear.weight.clamp_(-0.3, 0.3)
            model.stem.weight *= 0.9
        model.blocks[2].linear.weight.data[3].zero_()
        if context.step == 2:
            model.blocks[0].requires_grad_(True)

    def on_epoch_end(self, context):
        if context.rank == 0:
            context.log("sample", context.model(torch.ones(1, 4)).sum())
            context.log("twin", copy.deepcopy(context.model)(torch.ones(1, 4)).sum())
            context.log("stem", context.model.state_dict()["stem.weight"][4, 0])


def test_callbacks_and_loops_see_and_change_whole_parameters(trainer):
    def loop(training):
        while not training.should_stop():
            training.train()
            training.model.head.weight.data.mul_(training.model.stem.weight.norm().item())

    ends = [
        trainer(workers=3, strategy=strategy, epochs=2, callbacks=[Meddler()], loop=loop).fit(
            block_models.learner(), helpers.loader()
        )
        for strategy in ("ddp", "fsdp")
    ]
    helpers.assert_close(ends[1].model, ends[0].model, CLOSE)
    assert ends[1].history == [pytest.approx(row, rel=1e-4) for row in ends[0].history]


def test_an_optimizer_is_built_on_the_whole_shapes(trainer):
    def by_size(model):
        groups = [{"params": [p], "lr": 0.3 / p.numel()} for p in model.parameters()]
        return torch.optim.Adagrad(groups, initial_accumulator_value=0.1)

    data, own = helpers.loader(), {"name": "r", "workers": 3, "strategy": "fsdp"}
    trainer(epochs=1, **own).fit(block_models.learner(optimizer=by_size), data)
    result = trainer(epochs=2, **own).fit(block_models.learner(optimizer=by_size), data)
    helpers.assert_close(
        result.model, block_models.plain_loop(data, epochs=2, optimizer=by_size), CLOSE
    )


def test_a_module_is_trained_in_place_also_without_checkpoints(trainer):
    torch.manual_seed(0)
    model, data = Net(), helpers.loader()
    trainer(workers=2, strategy="fsdp", checkpoints=None).fit(
        block_models.learner(model=model), data
    )
    helpers.assert_close(model, block_models.plain_loop(data), CLOSE)


def test_an_imported_part_outlives_its_sharding(trainer):
    from custom_objects import on_backbone

    losses = [
        fit(trainer, helpers.loader(), model=on_backbone).metrics["train/loss"] for _ in range(2)
    ]
    assert losses[1] == pytest.approx(losses[0])


def test_auto_pieces_shrink_when_one_worker_runs_out_of_memory_inside_a_block(trainer):
    class Hungry(Block):
        def forward(self, inputs):
            if rt.context().rank == 1 and len(inputs) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().forward(inputs)

    data = helpers.loader()
    result = fit(trainer, data, workers=2, model=lambda: Net(Hungry), micro_batch_size="auto")
    helpers.assert_close(result.model, block_models.plain_loop(data, epochs=2), CLOSE)


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.Adafactor(model.parameters()),
        lambda model: torch.optim.Muon([p for p in model.parameters() if p.ndim == 2]),
        lambda model: Noisy(model.parameters()),
    ],
)
def test_an_optimizer_that_needs_whole_tensors_is_refused(trainer, optimizer):
    with pytest.raises(rt.ConfigError, match=r"needs whole tensors.*zero1"):
        fit(trainer, helpers.loader(), workers=0, optimizer=optimizer)


@pytest.mark.parametrize("name", ["Adamax", "NAdam", "RAdam", "Adadelta", "ASGD", "Rprop"])
def test_the_other_optimizers_of_torch_are_taken(trainer, name):
    def optimizer(model):
        return getattr(torch.optim, name)(model.parameters())

    assert fit(trainer, helpers.loader(), workers=0, optimizer=optimizer).steps == 6


def clamping(model, batch):
    if rt.context().step == 3:
        model.stem.weight.data.clamp_(-0.1, 0.1)
    return helpers.mse(model, batch)


def replacing(model, batch):
    model.stem.weight.data = model.stem.weight.data.clone()
    return helpers.mse(model, batch)


def importance(context):
    context.model(torch.ones(1, 4)).sum().backward()
    return context.model.stem.weight.grad


def penalizing_slopes(model, batch):
    inputs = batch[0].requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": clamping}, "changes stem.weight in place"),
        ({"step": replacing}, "changes stem.weight in place"),
        ({"callbacks": [helpers.At(1, importance)]}, "summed one"),
        ({"step": penalizing_slopes}, "create_graph"),
        ({"strategy": rt.FSDP((nn.Conv2d,))}, "no module of these classes"),
        (
            {"callbacks": [helpers.At(1, lambda c: c.model.stem.bias.data.zero_(), 1)]},
            "different ways",
        ),
    ],
)
def test_what_would_give_another_result_is_an_error(trainer, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        fit(trainer, helpers.loader(), workers=2, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rt.Trainer(strategy="fsdp", deterministic=True), "depends on the worker count"),
        (lambda: rt.Trainer(strategy=rt.FSDP(replicas=2), workers=3), "divide the 3 workers"),
        (lambda: rt.FSDP("Block"), "module classes"),
        (lambda: rt.FSDP(replicas=0), "FSDP.replicas"),
        (lambda: rt.FSDP(offload="yes"), "FSDP.offload"),
        (lambda: rt.Recovery(spare_every=30), "rt.Every"),
        (lambda: helpers.learner(init=3), "a path"),
        (lambda: helpers.learner(init="weights", model=Net()), "a function that builds it"),
    ],
)
def test_settings_check_themselves(build, message):
    with pytest.raises(rt.ConfigError, match=message):
        build()


def test_running_out_of_memory_names_the_remedies(trainer):
    def step(model, batch):
        return torch.empty(1 << 60)

    with pytest.raises(rt.TrainingError, match=r'(?s)micro_batch_size.*strategy="fsdp".*init'):
        trainer().fit(helpers.learner(step=step), DataLoader([1.0]))
