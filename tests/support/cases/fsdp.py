"""Checks of FSDP against the plain loop and against DDP, for any model or option."""

import block_models
import helpers
import torch
from torch import nn
from torchmetrics import MeanAbsoluteError

TOLERANCE = 2e-5


def fit_sharded(trainer, data, strategy="fsdp", workers=3, callbacks=(), **learner):
    """Train for two epochs, by default `Net` under FSDP on three workers."""
    runner = trainer(workers=workers, strategy=strategy, epochs=2, callbacks=callbacks)
    return runner.fit(block_models.learner(**learner), data)


def assert_uneven_batches_match_plain_loop(trainer, workers, strategy, options):
    """Train with clipping on data whose last batch has one sample, against the plain loop."""
    data = helpers.loader(17, 8)
    result = fit_sharded(trainer, data, strategy, workers, clip_norm=0.5, **options)

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    helpers.assert_close(
        result.model, block_models.plain_loop(data, epochs=2, before=clip), TOLERANCE
    )


def assert_fsdp_matches_ddp(trainer, precision):
    """Assert that `fit`, `evaluate` and `predict` with an EMA give the same under both."""
    learner = block_models.learner(
        optimizer=helpers.sgd, ema=0.5, grad_accumulation=2, precision=precision
    )
    learner.clip_norm, valid, results = 1.0, helpers.loader(7, 3), []
    for strategy in ("ddp", "fsdp"):
        metrics = {"mae": MeanAbsoluteError()}
        runner = trainer(workers=2, strategy=strategy, epochs=4, metrics=metrics)
        result = runner.fit(learner, helpers.loader(), valid)
        scores = runner.evaluate(learner, {"test": valid})
        results.append(
            (result.model.state_dict(), result.history, scores, runner.predict(learner, valid))
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def assert_model_matches_plain_loop(trainer, model):
    """Train `model` with weight decay, which shows a zero gradient where there should be none."""

    def decaying(model):
        return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.1)

    data, parts = helpers.loader(14, 4), {"model": model, "optimizer": decaying}
    helpers.assert_close(
        fit_sharded(trainer, data, **parts).model,
        block_models.plain_loop(data, epochs=2, **parts),
        TOLERANCE,
    )


def assert_optimizer_is_accepted(trainer, name):
    """Train under FSDP with the class `name` of `torch.optim`."""

    def optimizer(model):
        return getattr(torch.optim, name)(model.parameters())

    assert fit_sharded(trainer, helpers.loader(), workers=0, optimizer=optimizer).steps == 6
