"""Tests saving and restoring custom optimizers, schedulers, modules and callbacks.

The oracles are the unbroken run and the plain loop.
"""

import helpers
import pytest
import torch
from cases.custom_state import (
    ZERO1,
    assert_custom_optimizer_resumes,
    assert_reshaped_buffers_resume,
    assert_state_from_on_start_resumes,
)
from custom_objects import MODULES, OPTIMIZERS, resumed
from safetensors.torch import load_file
from torch import nn

import raytrainer as rt


@pytest.mark.parametrize(
    ("kind", "settings"), [("nested", {}), ("wrapper", ZERO1), ("coupled", ZERO1)], ids=str
)
def test_custom_optimizer_resumes_and_is_sharded_only_if_it_can_be(trainer, kind, settings):
    assert_custom_optimizer_resumes(trainer, kind, settings)


def test_scheduler_still_reaches_a_wrapped_optimizer_after_a_resume(trainer):
    def learner():
        scheduler = lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)  # noqa: E731
        return helpers.learner(optimizer=OPTIMIZERS["wrapper"], scheduler=scheduler)

    unbroken = trainer(epochs=3).fit(learner(), helpers.loader())
    helpers.assert_same_bits(resumed(trainer, learner).model, unbroken.model)


def test_optimizer_that_needs_a_closure_is_refused(trainer):
    learner = helpers.learner(optimizer=lambda model: torch.optim.LBFGS(model.parameters()))
    with pytest.raises(rt.ConfigError, match=r"LBFGS.*closure"):
        trainer().fit(learner, helpers.loader())


class ByCount:
    """Sets the rate from the count that its `step` is given."""

    def __init__(self, optimizer, total):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.05 / (epoch + 1)


class ByMetric(ByCount):
    """Takes a metric in its `step`, and sets the rate from its own count."""

    seen = 0

    def step(self, val_loss):
        self.seen += 1
        self.optimizer.param_groups[0]["lr"] = 0.05 / (self.seen + 1)


@pytest.mark.parametrize("scheduler", [ByCount, ByMetric])
def test_custom_scheduler_gets_the_argument_that_its_step_takes(trainer, scheduler):
    def learner():
        return helpers.learner(scheduler=scheduler, schedule_every="epoch")

    result = resumed(trainer, learner, monitor="train/loss")
    rates = rt.open_run(result.path).steps()["lr"].to_pylist()
    assert rates == pytest.approx([0.05 / epoch for epoch in (1, 2, 3) for _ in range(3)])


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
@pytest.mark.parametrize("cause", ["max_norm", "own optimizer", "callback"])
def test_diverging_replicas_are_an_error_and_are_not_saved(trainer, tmp_path, cause, strategy):
    def model():
        table = nn.Embedding(22, 4, max_norm=1 if cause == "max_norm" else None)
        return nn.Sequential(table, helpers.linear())

    def step(model, batch):
        if cause == "own optimizer":
            (gradient,) = torch.autograd.grad(model(batch).mean(), model[0].weight)
            model[0].weight.data.sub_(gradient, alpha=0.01)
        return model(batch).mean()

    nudge = helpers.At(3, lambda context: context.model[0].weight.data.add_(0.1), rank=1)
    callbacks = [nudge] * (cause == "callback")
    with pytest.raises(rt.ConfigError, match=r"copies of 0\.weight differ"):
        trainer(name="r", workers=2, strategy=strategy, callbacks=callbacks).fit(
            helpers.learner(model=model, step=step), torch.utils.data.DataLoader(range(22), 8)
        )
    assert rt.open_run(tmp_path / "runs/r").checkpoints == []


def test_rounding_differences_between_replicas_are_repaired(trainer):
    nudge = helpers.At(1, lambda context: context.model.weight.data.mul_(1 + 2e-7), rank=1)
    result = trainer(workers=2, callbacks=[nudge]).fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert "as rounding would" in result.warnings[0]


def test_hooks_of_a_model_instance_reach_the_workers(trainer):
    def step(model, batch):
        assert torch.backends.cuda.is_built() in (True, False)
        assert torch.backends.cudnn.enabled
        return helpers.mse(model, batch)

    torch.manual_seed(0)
    result = trainer(workers=2).fit(
        helpers.learner(model=MODULES["hook"](), step=step), helpers.loader()
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), model=MODULES["hook"]))


@pytest.mark.parametrize("kind", ["frozen norm", "frozen part"])
def test_submodule_in_eval_mode_stays_in_eval_mode(trainer, capsys, kind):
    learner = helpers.learner(model=MODULES[kind])
    result = trainer(epochs=2, progress="plain").fit(learner, helpers.loader(), helpers.loader())
    helpers.assert_close(
        result.model, helpers.plain_loop(helpers.loader(), model=MODULES[kind], epochs=2)
    )
    assert "In eval mode" in capsys.readouterr().out


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_model_loaded_in_eval_mode_trains_with_dropout(trainer, wrap):
    modes = []
    record_modes = helpers.At(
        1, lambda context: modes.extend(m.training for m in context.model.modules())
    )
    trainer(callbacks=[record_modes]).fit(
        helpers.learner(model=wrap(helpers.noisy_model().eval())), helpers.loader()
    )
    assert set(modes) == {True}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("workers", [0])
def test_buffers_may_change_their_shape(trainer, workers):
    assert_reshaped_buffers_resume(trainer, workers)


def test_module_receives_the_version_that_saved_it(trainer):
    model = MODULES["versioned"]
    result = resumed(trainer, lambda: helpers.learner(model=model))
    expected = helpers.plain_loop(helpers.loader(), model=model, epochs=3)
    helpers.assert_close(result.model, expected)
    helpers.assert_close(rt.load_weights(model(), result.path), expected)
    older = trainer().fit(helpers.learner(), helpers.loader())
    assert torch.equal(rt.load_weights(model(), older.path).weight, -older.model.weight)


def test_frozen_weights_that_are_not_saved_must_match_on_load(trainer):
    def learner(seed):
        torch.manual_seed(seed)
        return helpers.learner(model=MODULES["frozen part"]())

    settings = {"name": "r", "checkpoints": rt.Checkpoints(weights="trainable")}
    first = trainer(**settings).fit(learner(0), helpers.loader())
    with pytest.raises(rt.ConfigError, match=r"0\.0\.\w+ is not the one"):
        trainer(epochs=2, **settings).fit(learner(1), helpers.loader())
    with pytest.raises(rt.ConfigError, match="same base weights"):
        rt.load_weights(learner(1).model, first.path)
    assert trainer(epochs=2, **settings).fit(learner(0), helpers.loader()).steps == 6


def test_frozen_weight_that_the_code_changes_is_saved(trainer):
    def callbacks():
        return [helpers.At(2, lambda context: context.model[0][0].weight.data.mul_(0.5))]

    def learner():
        return helpers.learner(model=MODULES["frozen part"])

    trainable_only = rt.Checkpoints(weights="trainable")
    result = resumed(trainer, learner, callbacks=callbacks, checkpoints=trainable_only)
    unbroken = trainer(epochs=3, callbacks=callbacks()).fit(learner(), helpers.loader())
    helpers.assert_same_bits(result.model, unbroken.model)
    assert "0.0.bias" not in load_file(f"{result.checkpoint_path}/model.safetensors")


def test_unsavable_extra_state_is_refused_before_the_first_step(trainer):
    class Unsavable(nn.Linear):
        def get_extra_state(self):
            return object()

    def step(model, batch):
        raise AssertionError("a step was taken")

    with pytest.raises(rt.ConfigError, match="_extra_state"):
        trainer().fit(helpers.learner(model=lambda: Unsavable(4, 2), step=step), helpers.loader())


@pytest.mark.parametrize(("built", "fresh"), [({}, True)], ids=str)
def test_callback_may_create_its_state_in_on_start(trainer, built, fresh):
    assert_state_from_on_start_resumes(trainer, built, fresh)


@pytest.mark.parametrize("name", ["on_train_epoch_end", "onStepEnd", "after_step", "epoch_end"])
def test_hook_name_of_another_framework_is_refused(trainer, name):
    foreign = type("Foreign", (rt.Callback,), {name: lambda self, context: None})
    with pytest.raises(rt.ConfigError, match=f"Foreign.{name} would never .* on_validation_end"):
        trainer(callbacks=[foreign()]).fit(helpers.learner(), helpers.loader())


def test_foreign_hook_that_only_calls_super_is_refused(trainer):
    class Foreign(rt.Callback):
        def on_train_end(self, context):
            super().on_train_end(context)

    with pytest.raises(rt.ConfigError, match="on_train_end would never"):
        trainer(callbacks=[Foreign()]).fit(helpers.learner(), helpers.loader())


def test_helper_method_may_be_named_like_a_hook(trainer):
    called = []

    class Helped(rt.Callback):
        def on_epoch_end(self, context):
            called.extend(self.on_best(kind) for kind in ["loss"])

        def on_best(self, kind):
            return getattr(self, f"on_new_{kind}")()

        def on_new_loss(self):
            return "loss"

        def on_batch(self):
            called.append("batch")

    def step(model, batch):
        helped.on_batch()
        return helpers.mse(model, batch)

    helped = Helped()
    result = trainer(callbacks=[helped]).fit(helpers.learner(step=step), helpers.loader())
    assert result.warnings == []
    assert set(called) == {"batch", "loss"}


def test_buffer_may_change_its_dtype_while_a_worker_has_no_microbatch(trainer):
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("last", torch.zeros(4))

        def forward(self, inputs):
            self.last = inputs[0].double()
            return super().forward(inputs)

    def check_buffer(context):
        assert context.model.last.tolist() == helpers.regression(1)[0][0].tolist()

    run_trainer = trainer(workers=2, callbacks=[helpers.At(1, check_buffer)])
    assert (
        run_trainer.fit(helpers.learner(model=Remembering), helpers.loader(1)).status == "completed"
    )
