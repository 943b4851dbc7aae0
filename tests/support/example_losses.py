"""Ordinary losses as they are written for one process, with one model and data set for all."""

import helpers
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.5])


class Tagger(nn.Module):
    """Gives logits for each of a sample's four tokens. Only the step uses `log_scale`."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 6)])
        self.head, self.log_scale = nn.Linear(6, 3), nn.Parameter(torch.tensor(0.3))

    def forward(self, tokens):
        for block in self.blocks:
            tokens = block(tokens).tanh()
        return self.head(tokens)


def dataset(samples=22, lengths=None):
    """Return features, token labels with -100 for padding, and a class for each sample."""
    generator = torch.Generator().manual_seed(3)
    tokens = torch.randn(samples, 4, 4, generator=generator)
    labels = torch.randint(3, (samples, 4), generator=generator)
    drawn = torch.randint(1, 5, (samples,), generator=generator)
    labels[torch.arange(4) >= (drawn if lengths is None else torch.tensor(lengths))[:, None]] = -100
    return TensorDataset(tokens, labels, torch.randint(3, (samples,), generator=generator))


def loader(samples=22, batch_size=8, lengths=None, **options):
    """Return a loader of `dataset`. `lengths` gives each sample's number of labelled tokens."""
    return DataLoader(dataset(samples, lengths), batch_size, **options)


def token_loss(logits, labels, **options):
    """Return the cross entropy over all tokens that are not padding."""
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked_sum(logits, labels):
    """Return the sum of the tokens' losses, with the padding masked by hand."""
    return (token_loss(logits, labels, reduction="none") * (labels.flatten() >= 0)).sum()


def penalty(model):
    """Return the squared L2 norm of the parameters."""
    return sum(parameter.square().sum() for parameter in model.parameters())


def dice(logits, labels, dims=()):
    """Return the Dice loss, with the overlap summed over `dims`."""
    probabilities, truth = logits.softmax(2), F.one_hot(labels.clamp(min=0), 3)
    overlap, sizes = (term.sum(*dims) for term in (probabilities * truth, probabilities + truth))
    return 1 - ((2 * overlap + 1) / (sizes + 1)).mean()


def contrastive(model, logits):
    """Return a loss in which the batch's other samples are the negatives."""
    left, right = F.normalize(logits[:, 0]), F.normalize(logits[:, 1])
    return F.cross_entropy(left @ right.T * model.log_scale.exp(), torch.arange(len(left)))


def in_place(logits, labels, classes):
    """Return a loss of two terms that is built with in-place operations."""
    loss = torch.zeros(1)
    loss += masked_sum(logits, labels)
    loss /= (labels >= 0).sum()
    loss += F.cross_entropy(logits.mean(1), classes)
    return loss


def rare_term(logits, classes):
    """Return a loss with a term that only batches with class 2 have."""
    loss = logits.square().mean()
    if (rare := classes == 2).any():
        loss = loss + logits[rare].exp().mean()
    return loss


# Each takes the model, its logits, the tokens' labels and the samples' classes.
LOSSES = {
    "mean": lambda m, z, y, c: F.cross_entropy(z.mean(1), c),
    "sum over len": lambda m, z, y, c: F.cross_entropy(z.mean(1), c, reduction="sum") / len(c),
    "loop over samples": lambda m, z, y, c: sum(row.square().mean() for row in z) / len(z),
    "mean and penalty": lambda m, z, y, c: z.square().mean() + 0.01 * penalty(m),
    "padded": lambda m, z, y, c: token_loss(z, y),
    "smoothed": lambda m, z, y, c: token_loss(z, y, label_smoothing=0.1),
    "class weights": lambda m, z, y, c: F.cross_entropy(z.mean(1), c, CLASS_WEIGHTS),
    "masked": lambda m, z, y, c: masked_sum(z, y) / (y >= 0).sum(),
    "clamped": lambda m, z, y, c: masked_sum(z, y) / (y >= 0).sum().clamp(min=1),
    "python count": lambda m, z, y, c: masked_sum(z, y) / max(int((y >= 0).sum()), 1),
    "selected": lambda m, z, y, c: z[y >= 0].square().mean(),
    "tokens and penalty": lambda m, z, y, c: token_loss(z, y) + 0.01 * penalty(m),
    "sum": lambda m, z, y, c: 0.1 * token_loss(z, y, reduction="sum"),
    "constant divisor": lambda m, z, y, c: masked_sum(z, y) / 32,
    "two terms": lambda m, z, y, c: token_loss(z, y) + F.cross_entropy(z.mean(1), c),
    "two terms, weight=": lambda m, z, y, c: rt.Output(
        token_loss(z, y) + F.cross_entropy(z.mean(1), c), weight=(y >= 0).sum()
    ),
    "wrong weight=": lambda m, z, y, c: rt.Output(token_loss(z, y), weight=c.sum() + len(c)),
    "in place": lambda m, z, y, c: in_place(z, y, c),
    "stacked": lambda m, z, y, c: (
        torch.stack([token_loss(z, y), z.square().mean()]) * torch.tensor([1.0, 0.5])
    ).sum(),
    "learnt weight": lambda m, z, y, c: token_loss(z, y) * m.log_scale.neg().exp() + m.log_scale,
    "root of mean": lambda m, z, y, c: z.square().mean().sqrt(),
    "largest": lambda m, z, y, c: z.max(),
    "flooding": lambda m, z, y, c: (F.cross_entropy(z.mean(1), c) - 1.1).abs(),
    "larger of two": lambda m, z, y, c: torch.maximum(
        z[:, 0].square().mean(), z[:, 1].square().mean()
    ),
    "fractional mask": lambda m, z, y, c: (z[:, 0, 0] * c / 5).sum() / (c / 5).sum().clamp(min=1),
    "nanmean": lambda m, z, y, c: z.where((y >= 0)[..., None], torch.nan).nanmean(),
    "dice": lambda m, z, y, c: dice(z, y),
    "dice by class": lambda m, z, y, c: dice(z, y, [(0, 1)]),
    "contrastive": lambda m, z, y, c: contrastive(m, z),
    "centred": lambda m, z, y, c: (z - z.mean(0)).square().mean() + z.square().mean(),
    "normalised weights": lambda m, z, y, c: (
        z.square().mean((1, 2)) * ((c + 1) / (c + 1).sum())
    ).sum(),
    "hardest four": lambda m, z, y, c: z.mean((1, 2)).topk(min(4, len(z))).values.mean(),
    "rare term": lambda m, z, y, c: rare_term(z, c),
}


def step_of(loss):
    """Return the step function for a loss with the signature of those in `LOSSES`."""
    return lambda model, batch: loss(model, model(batch[0]), *batch[1:])


def make_learner(loss, **overrides):
    """Return a learner of `Tagger` with `loss`, which is a function or a key of `LOSSES`."""
    step = step_of(LOSSES[loss] if isinstance(loss, str) else loss)
    return helpers.learner(**{"model": Tagger, "step": step, **overrides})


def mean_loss(model, step, batches):
    """Return the mean of the batches' losses, each weighted by its samples or its loss weight."""
    with torch.no_grad():
        outputs = [(step(model, batch), len(batch[0])) for batch in batches]
    weights = [float(getattr(output, "weight", None) or samples) for output, samples in outputs]
    losses = [float(getattr(output, "loss", output)) for output, _ in outputs]
    return sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)


def assert_as_plain_loop(result, learner, data, epochs=1, valid=None):
    """Assert that the weights, each step's loss and the validation loss are the plain loop's."""
    losses = []

    def recording(model, batch):
        output = learner.step(model, batch)
        losses.append(getattr(output, "loss", output).item())
        return output

    parts = {"model": learner.model, "optimizer": learner.optimizer}
    model = helpers.plain_loop(data, step=recording, epochs=epochs, **parts)
    helpers.assert_close(result.model, model, 1e-5)
    recorded = rt.open_run(result.path).steps()["loss"].to_pylist()
    assert recorded == pytest.approx(losses, rel=1e-4, abs=1e-6)
    if valid is not None:
        expected = mean_loss(model.eval(), learner.step, valid)
        assert result.metrics["valid/loss"] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert result.warnings == []


def methods(result):
    """Return the lines of the run's log that say how the microbatches' losses are combined."""
    with open(f"{result.path}/experiment.log") as log:
        return [line for line in log if "The loss " in line and "not finite" not in line]
