"""Models with BatchNorm, and checks of them against the plain loop."""

from pathlib import Path

import helpers
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

TOLERANCE = 1e-9


def float64_data(samples=21, batch_size=8, dtype=torch.float64):
    """Return a loader in float64, so that a small fault cannot pass for rounding."""
    tensors = (tensor.to(dtype) for tensor in helpers.regression(samples).tensors)
    return DataLoader(TensorDataset(*tensors), batch_size)


def block(norm=nn.BatchNorm1d):
    """Return a linear layer with `norm` and an activation."""
    return nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh())


def normed_model(norm=nn.BatchNorm1d, dtype=torch.float64):
    """Return a model with two normalized blocks."""
    return nn.Sequential(block(norm), block(norm), helpers.linear()).to(dtype)


class WithActivation(nn.BatchNorm2d):
    """Has its own `forward`, as timm's layers do."""

    def forward(self, inputs):
        mean, variance = self.running_mean, self.running_var
        normalized = F.batch_norm(inputs, mean, variance, self.weight, self.bias, self.training)
        self.num_batches_tracked += self.training
        return normalized.relu_()


def every_kind():
    """Return a model with each class and option of BatchNorm."""
    return nn.Sequential(
        nn.BatchNorm1d(4, momentum=None),
        nn.Linear(4, 24),
        nn.Unflatten(1, (3, 2, 2, 2)),
        nn.BatchNorm3d(3, affine=False),
        nn.Tanh(),
        nn.Flatten(3),
        WithActivation(3),
        nn.Conv2d(3, 2, 1).to(memory_format=torch.channels_last),
        nn.BatchNorm2d(2, momentum=0.3),
        nn.Flatten(2),
        nn.BatchNorm1d(2, track_running_stats=False),
        nn.Flatten(),
        nn.SyncBatchNorm(16),
        nn.BatchNorm1d(16).eval(),
        nn.Linear(16, 2),
    ).double()


def assert_matches_plain_loop(
    trainer, batches, learner=None, *, settings, model=normed_model, step=helpers.mse
):
    """Fit, assert the plain loop's weights and buffers, and return the result."""
    result = trainer(**settings).fit(
        helpers.learner(model=model, step=step, **learner or {}), batches
    )
    helpers.assert_close(
        result.model, helpers.plain_loop(batches, model=model, step=step), TOLERANCE
    )
    assert result.warnings == []
    return result


def log_of(result):
    """Return the text of the run's log."""
    return Path(result.path, "experiment.log").read_text()


def assert_every_kind_matches_plain_loop(trainer, strategy):
    """Train on four ranks that get 3, 2, 2 and 2 samples, and in the last step 1, 1, 1 and 0."""
    settings = {"workers": 4, "strategy": strategy}
    result = assert_matches_plain_loop(
        trainer, float64_data(21, 9), settings=settings, model=every_kind
    )
    for module, built in zip(result.model, every_kind(), strict=True):
        assert type(module) is type(built)
        assert "forward" not in vars(module)


def assert_checkpointing_matches_plain_loop(trainer, strategy):
    """Call the model twice in a step with activation checkpointing, against the plain loop."""

    def step(model, batch):
        return helpers.mse(model, batch).loss + model(batch[0].square()).square().mean()

    settings = {"workers": 3, "strategy": strategy}
    assert_matches_plain_loop(
        trainer, float64_data(18), {"grad_checkpointing": True}, settings=settings, step=step
    )


def assert_encode_matches_plain_loop(trainer, strategy):
    """Fit and replay with BatchNorm in both `encode` and the step, against the plain loop."""

    def encode(model, batch):
        return model[0](batch[0]), batch[1]

    def step(model, rows):
        return F.mse_loss(model[2](model[1](rows[0])), rows[1].detach())

    learner = helpers.learner(model=normed_model, encode=encode, step=step)
    runner = trainer(workers=3, strategy=strategy)
    result = runner.fit(learner, float64_data(18))
    helpers.assert_close(
        result.model, helpers.plain_loop(float64_data(18), model=normed_model), TOLERANCE
    )
    replay = runner.replay(learner, float64_data(18), 3)
    assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-6)
    helpers.assert_close(
        replay.model, helpers.plain_loop(list(float64_data(18))[:2], model=normed_model), TOLERANCE
    )


def step_with_fault(fault, backward=False):
    """Return a step in which rank 1 calls `fault` between the two blocks, in step 2."""

    def step(model, batch):
        hidden = model[0](batch[0])
        if (rt.context().step, rt.context().rank) == (2, 1):
            hidden.register_hook(lambda _: fault()) if backward else fault()
        return F.mse_loss(model[2](model[1](hidden)), batch[1])

    return step


def assert_error_between_layers_ends_the_run(trainer, how, backward):
    """Raise on one rank, and assert that `fit` reports it. `how` is a strategy or "lockstep"."""

    def fail():
        raise RuntimeError("on one rank")

    learner = helpers.learner(
        model=normed_model, step=step_with_fault(fail, backward), lockstep=how == "lockstep"
    )
    with pytest.raises(rt.TrainingError, match="on one rank"):
        trainer(workers=2, strategy="fsdp" if how == "fsdp" else "ddp").fit(
            learner, float64_data(6, 2)
        )
