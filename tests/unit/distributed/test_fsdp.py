"""Under FSDP, unchanged user code gives what the plain loop gives, or is refused."""

import copy

import block_models
import helpers
import pytest
import torch
from block_models import Net
from cases.fsdp import (
    TOLERANCE,
    assert_fsdp_matches_ddp,
    assert_model_matches_plain_loop,
    assert_optimizer_is_accepted,
    assert_uneven_batches_match_plain_loop,
    fit_sharded,
)
from torch import nn
from torch.utils.data import DataLoader

import raytrainer as rt


@pytest.mark.parametrize(
    ("workers", "strategy", "options"),
    [
        (2, rt.FSDP(reshard=False), {"micro_batch_size": 3}),
        (2, rt.FSDP(replicas=2), {}),
        (2, rt.FSDP((nn.Linear,), offload=True), {"grad_checkpointing": True}),
    ],
)
def test_uneven_and_empty_microbatches_match_the_plain_loop(trainer, workers, strategy, options):
    assert_uneven_batches_match_plain_loop(trainer, workers, strategy, options)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_worker_has_the_bits_of_the_plain_loop(trainer, workers):
    data = helpers.loader(16, 8)
    helpers.assert_same_bits(
        fit_sharded(trainer, data, workers=workers).model, block_models.plain_loop(data, epochs=2)
    )


def test_rank_holds_only_its_shard(trainer, tmp_path):
    notes = helpers.Notes(tmp_path / "notes")

    def record_shape(context):
        weight = context.model.blocks[0].linear.weight
        exp_avg = context.optimizer.state[weight]["exp_avg"]
        assert (weight.to_local().shape, weight.full_tensor().shape) == (exp_avg.shape, (5, 5))
        notes.add(context.rank, *exp_avg.shape)

    runner = trainer(workers=3, strategy="fsdp", callbacks=[helpers.At(1, record_shape)])
    runner.fit(block_models.learner(), helpers.loader(8))
    assert sorted(notes.rows()) == [(0, 2, 5), (1, 2, 5), (2, 1, 5)]


@pytest.mark.parametrize("precision", ["bf16"])
def test_validation_metrics_ema_and_predict_match_ddp(trainer, precision):
    assert_fsdp_matches_ddp(trainer, precision)


class Routed(Net):
    """Sends each sample through one block, so ranks run different blocks, and some none."""

    def body(self, hidden):
        routes, output = hidden.detach().abs().argmax(1) % 3, hidden.clone()
        for number, block in enumerate(self.blocks):
            if (chosen := routes == number).any():
                output[chosen] = block(hidden[chosen])
        return output


def test_irregular_model_matches_the_plain_loop(trainer):
    assert_model_matches_plain_loop(trainer, Routed)


class EditParameters(rt.Callback):
    def on_start(self, context):
        self.norm_weight = context.model.blocks[1].norm.weight.data
        context.model.blocks[0].requires_grad_(False)
        context.model.head.bias.data = torch.tensor([0.5, -0.5])

    def on_step_end(self, context):
        model = context.model
        with_gradient = [p for p in model.parameters() if p.grad is not None]
        context.log("gradient", sum(p.grad.abs().sum() for p in with_gradient))
        context.log("size", sum(p.numel() for p in with_gradient))
        if context.rank == 0:
            context.log("norm", model.blocks[1].linear.weight.norm() + model.stem.weight.norm())
        self.norm_weight.mul_(0.9)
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


def test_callbacks_and_loops_see_and_change_unsharded_parameters(trainer):
    def loop(training):
        while not training.should_stop():
            training.train()
            training.model.head.weight.data.mul_(training.model.stem.weight.norm().item())

    results = [
        trainer(
            workers=3, strategy=strategy, epochs=2, callbacks=[EditParameters()], loop=loop
        ).fit(block_models.learner(), helpers.loader())
        for strategy in ("ddp", "fsdp")
    ]
    helpers.assert_close(results[1].model, results[0].model, TOLERANCE)
    assert results[1].history == [pytest.approx(row, rel=1e-4) for row in results[0].history]


def test_module_is_trained_in_place_without_checkpoints(trainer):
    torch.manual_seed(0)
    model, data = Net(), helpers.loader()
    trainer(workers=2, strategy="fsdp", checkpoints=None).fit(
        block_models.learner(model=model), data
    )
    helpers.assert_close(model, block_models.plain_loop(data), TOLERANCE)


class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.Adafactor(model.parameters()),
        lambda model: torch.optim.Muon([p for p in model.parameters() if p.ndim == 2]),
    ],
    ids=["adafactor", "muon"],
)
def test_optimizer_that_needs_whole_tensors_gets_them(trainer, optimizer):
    """Muon orthogonalizes in bfloat16, which magnifies rounding."""
    learner = block_models.learner(optimizer=optimizer)
    expected = trainer().fit(learner, helpers.loader())
    for workers, steps in ((3, 1), (2, 3)):
        runner = trainer(name="resumed", workers=workers, strategy="fsdp", max_steps=steps)
        result = runner.fit(learner, helpers.loader())
    helpers.assert_close(result.model, expected.model, 1e-4)


def test_optimizer_that_needs_all_parameters_together_is_refused(trainer):
    with pytest.raises(rt.ConfigError, match=r"Noisy needs whole tensors, all on one worker"):
        fit_sharded(trainer, helpers.loader(), workers=0, optimizer=lambda m: Noisy(m.parameters()))


def test_elementwise_torch_optimizer_is_accepted(trainer):
    assert_optimizer_is_accepted(trainer, "NAdam")


class Replacing(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data = parameter.data - 0.05 * parameter.grad


@pytest.mark.parametrize("strategy", ["fsdp", "zero1"])
def test_optimizer_that_assigns_new_data_matches_the_plain_loop(trainer, strategy):
    data, parts = helpers.loader(), {"optimizer": lambda model: Replacing(model.parameters())}
    expected = block_models.plain_loop(data, epochs=2, **parts)
    helpers.assert_close(fit_sharded(trainer, data, strategy, **parts).model, expected, TOLERANCE)


def test_step_may_freeze_a_parameter_through_the_optimizer(trainer):
    def step(model, batch):
        if rt.context().step == 2:
            rt.context().optimizer.param_groups[0]["params"][1].requires_grad_(False)
        return helpers.mse(model, batch)

    models = (fit_sharded(trainer, helpers.loader(), s, 2, step=step) for s in ("fsdp", "ddp"))
    helpers.assert_close(*(result.model for result in models), TOLERANCE)


def clamping(model, batch):
    if rt.context().step == 3:
        model.stem.weight.data.clamp_(-0.1, 0.1)
    return helpers.mse(model, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": clamping}, "changes stem.weight in place"),
        ({"strategy": rt.FSDP((nn.Conv2d,))}, "no module of these classes"),
    ],
)
def test_code_that_would_give_another_result_is_refused(trainer, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        fit_sharded(trainer, helpers.loader(), workers=2, **options)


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
def test_invalid_settings_are_refused(build, message):
    with pytest.raises(rt.ConfigError, match=message):
        build()


def test_out_of_memory_error_names_the_remedies(trainer):
    def step(model, batch):
        return torch.empty(1 << 60)

    with pytest.raises(rt.TrainingError, match=r'(?s)micro_batch_size.*strategy="fsdp".*init'):
        trainer().fit(helpers.learner(step=step), DataLoader([1.0]))
