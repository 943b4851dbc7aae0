"""A contrastive model that is trained through `encode`, and its plain loop."""

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from torch import nn

import raytrainer as rt


class Towers(nn.Module):
    """Two encoders. Only the step uses `head` and `log_scale`, and it counts the batches."""

    def __init__(self):
        super().__init__()
        self.left, self.right = block_models.Net(), nn.Linear(2, 2)
        self.head, self.log_scale = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("batches", torch.zeros(()))


def encode(model, batch):
    """Return a nested structure with one row for each sample."""
    return {"left": model.left(batch[0]), "rest": (model.right(batch[1]), batch[1].sum(1) > 0)}


def contrast(model, encoded):
    """Return a loss and predictions that relate all rows of the batch."""
    right, signs = encoded["rest"]
    model.batches += model.training
    logits = F.normalize(model.head(encoded["left"])) @ F.normalize(right).T * model.log_scale.exp()
    loss = F.cross_entropy(logits, torch.arange(len(logits))) + logits[:, 0].mul(signs).mean()
    return rt.Output(loss, preds=logits.diagonal().softmax(0))


def full_step(model, batch):
    """Encode and contrast a batch, as one process would."""
    return contrast(model, encode(model, batch))


def make_learner(**overrides):
    """Return the learner of `Towers`."""
    return helpers.learner(**{"model": Towers, "encode": encode, "step": contrast, **overrides})


def tower_data():
    """Return three batches, of which the last leaves a third worker idle."""
    return helpers.loader(18)


def train_towers(batches=None, **overrides):
    """Return `Towers` as the plain loop trains it in two epochs."""
    parts = {"model": Towers, "step": full_step, "epochs": 2}
    return helpers.plain_loop(batches or tower_data(), **parts | overrides)


def assert_towers_match_plain_loop(trainer, workers, strategy, micro):
    """Assert the plain loop's weights and, with microbatches, that a resume keeps the bits."""
    settings = {"workers": workers, "strategy": strategy, "epochs": 2}
    arguments = make_learner(micro_batch_size=micro), tower_data(), tower_data()
    uninterrupted, model = trainer(**settings).fit(*arguments), train_towers()
    helpers.assert_close(uninterrupted.model, model, 1e-5)
    losses = [full_step(model.eval(), batch).loss.item() * len(batch[0]) for batch in tower_data()]
    assert uninterrupted.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)
    assert uninterrupted.warnings == []
    if micro:
        scenarios.assert_same_run(
            scenarios.resumed(trainer, *arguments, stop=4, **settings), uninterrupted
        )


def assert_error_ends_the_run(trainer, strategy, split, part, rank):
    """Raise in `part` of the learner on `rank`, and assert that `fit` reports the error."""

    def failing(model, batch):
        context = rt.context()
        assert (context.split, context.rank, context.step) != (split, rank, 3), "on purpose"
        return getattr(make_learner(), part)(model, batch)

    with pytest.raises(rt.TrainingError, match="on purpose"):
        trainer(workers=2, strategy=strategy).fit(
            make_learner(**{part: failing}), tower_data(), tower_data()
        )


class StatefulTowers(Towers):
    """Has a forward pass that draws random numbers, and both reads and changes buffers."""

    def __init__(self):
        super().__init__()
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6), n_power_iterations=1)
        self.left = nn.Sequential(spectral, nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))
