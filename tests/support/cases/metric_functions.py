"""Data, steps and metric functions, and their values on an entire split."""

import math

import helpers
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

SPLITS = ("train", "valid")


def rare_positives(samples=96):
    """Return scores and labels. One label in ten is positive, and none of the first twenty."""
    generator = torch.Generator().manual_seed(0)
    labels = ((torch.arange(samples) % 8 == 3) & (torch.arange(samples) >= 20)).long()
    return (torch.randn(samples, generator=generator) + 2 * labels - 1.2).sigmoid(), labels


def in_batches(*tensors, size=16):
    """Return a loader over the rows of the tensors."""
    return DataLoader(TensorDataset(*tensors), size)


def with_loss(model, loss):
    """Give a loss a graph, without letting the training change it."""
    return loss + 0 * model.bias.sum()


def scoring_step(model, batch):
    """Return the batch's scores as predictions, so that training changes no metric."""
    scores, labels = batch
    loss = with_loss(model, F.binary_cross_entropy(scores, labels.to(scores.dtype)))
    return rt.Output(loss, preds=scores, targets=labels, extras={"errors": scores - labels})


def f1(output):
    """Return the F1 score, or zero without a positive label."""
    if not output.targets.any():
        return 0.0
    return f1_score(output.targets, output.preds > 0.5)


def strict_auc(output):
    """Return the area under the ROC curve. Raise unless both classes are present."""
    if output.targets.min() == output.targets.max():
        raise ValueError("Only one class is present")
    return roc_auc_score(output.targets, output.preds)


def accuracy(output):
    """Return the share of scores on the right side of one half."""
    return ((output.preds > 0.5) == output.targets).float().mean()


FUNCTIONS = {
    "f1": f1,
    "auc": lambda output: roc_auc_score(output.targets, output.preds),
    "strict_auc": strict_auc,
    "accuracy": accuracy,
    "std": lambda output: output.preds.std(),
    "rmse": lambda output: output.extras["errors"].square().mean().sqrt(),
    "perplexity": lambda output: math.exp(output.loss),
    "both": lambda output: {"max": output.preds.max(), "mean": output.preds.mean()},
    "counts": lambda output: output.targets.bincount(),
    "in_order": lambda output: (output.preds * torch.arange(len(output.preds))).mean(),
}


def expected_metrics(functions, output, splits=SPLITS):
    """Return the metrics that the functions give on one output, named as in the history."""
    values = {}
    for name, function in functions.items():
        value = function(output)
        if torch.is_tensor(value) and value.ndim:
            value = dict(enumerate(value))
        items = value.items() if isinstance(value, dict) else [(None, value)]
        values |= {name if key is None else f"{name}/{key}": float(number) for key, number in items}
    named = {f"{split}/{name}": value for split in splits for name, value in values.items()}
    return pytest.approx(named, rel=1e-5)


def measured(row):
    """Return the metrics in a row of the history, without the losses."""
    return {k: v for k, v in row.items() if k.startswith(SPLITS) and not k.endswith("/loss")}


def full_batch_output(step, batch):
    """Return the step's output on all the data as one batch."""
    with torch.no_grad():
        return step(helpers.linear(), batch)


def assert_functions_cover_the_split(trainer, workers, micro_batch_size):
    """Assert that each of `FUNCTIONS` gives its value on the entire split, in each epoch."""
    data = rare_positives()
    result = trainer(workers=workers, epochs=2, metrics=FUNCTIONS).fit(
        helpers.learner(step=scoring_step, micro_batch_size=micro_batch_size),
        in_batches(*data),
        in_batches(*data),
    )
    expected = expected_metrics(FUNCTIONS, full_batch_output(scoring_step, data))
    assert [measured(row) for row in result.history] == [expected] * 2
    assert result.warnings == []


def sentences(count=24, vocabulary=7, pad=-100, even=0):
    """Return a loader that pads each batch to its own length. The first `even` need no padding."""
    generator = torch.Generator().manual_seed(0)
    lengths = [6 if n < even else 2 + (n * 5) % 9 + n // 8 for n in range(count)]
    rows = []
    for length in lengths:
        labels = torch.randint(1, vocabulary, (length,), generator=generator)
        right = torch.rand(length, generator=generator) < length / 12
        rows.append((torch.where(right, labels, 0), labels))

    def collate(rows):
        guesses, labels = zip(*rows, strict=True)
        padded = nn.utils.rnn.pad_sequence
        logits = 3 * F.one_hot(padded(guesses, True), vocabulary).float()
        return logits, padded(labels, True, pad)

    return DataLoader(rows, 4, collate_fn=collate)


def language(pad=-100):
    """Return a language model's step, and metrics by token and by sentence."""

    def step(model, batch):
        logits, labels = batch
        loss = F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=pad)
        count = (labels != pad).sum()
        return rt.Output(with_loss(model, loss), weight=count, preds=logits, targets=labels)

    def hits(output):
        return (output.preds.argmax(-1) == output.targets).float(), output.targets != pad

    def by_token(output):
        right, counts = hits(output)
        return right[counts].mean()

    def by_sentence(output):
        right, counts = hits(output)
        return ((right * counts).sum(1) / counts.sum(1)).mean()

    perplexity = {"perplexity": lambda output: output.loss.exp()}
    return step, {"tokens": by_token, "sentences": by_sentence} | perplexity
