"""A metric function gives its value on the whole split, however that was divided."""

import math
from collections import namedtuple
from dataclasses import dataclass
from fractions import Fraction

import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
import torchmetrics as tm
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt
from raytrainer.utils import validation

SPLITS = ("train", "valid")


def rare_positives(samples=96):
    """Scores and labels. One in ten is positive, and none of the first twenty."""
    generator = torch.Generator().manual_seed(0)
    labels = ((torch.arange(samples) % 8 == 3) & (torch.arange(samples) >= 20)).long()
    return (torch.randn(samples, generator=generator) + 2 * labels - 1.2).sigmoid(), labels


def in_batches(*tensors, size=16):
    return DataLoader(TensorDataset(*tensors), size)


def with_loss(model, loss):
    """Give a loss a graph, without letting the training change it."""
    return loss + 0 * model.bias.sum()


def scored(model, batch):
    scores, labels = batch
    loss = with_loss(model, F.binary_cross_entropy(scores, labels.to(scores.dtype)))
    return rt.Output(loss, preds=scores, targets=labels, extras={"errors": scores - labels})


def f1(output):
    if not output.targets.any():
        return 0.0
    return f1_score(output.targets, output.preds > 0.5)


def strict_auc(output):
    if output.targets.min() == output.targets.max():
        raise ValueError("Only one class is present")
    return roc_auc_score(output.targets, output.preds)


def accuracy(output):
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


def on_whole(functions, output, splits=SPLITS):
    found = {}
    for name, function in functions.items():
        value = function(output)
        if torch.is_tensor(value) and value.ndim:
            value = dict(enumerate(value))
        items = value.items() if isinstance(value, dict) else [(None, value)]
        found |= {name if key is None else f"{name}/{key}": float(each) for key, each in items}
    named = {f"{split}/{name}": value for split in splits for name, value in found.items()}
    return pytest.approx(named, rel=1e-5)


def measured(row):
    return {k: v for k, v in row.items() if k.startswith(SPLITS) and not k.endswith("/loss")}


def whole_output(step, batch):
    with torch.no_grad():
        return step(helpers.linear(), batch)


@pytest.mark.parametrize(("workers", "micro"), [(0, None), (0, 1), (3, 4)])
def test_each_function_gives_its_value_on_the_whole_split(trainer, workers, micro):
    data = rare_positives()
    result = trainer(workers=workers, epochs=2, metrics=FUNCTIONS).fit(
        helpers.learner(step=scored, micro_batch_size=micro), in_batches(*data), in_batches(*data)
    )
    expected = on_whole(FUNCTIONS, whole_output(scored, data))
    assert [measured(row) for row in result.history] == [expected] * 2
    assert result.warnings == []


def test_a_resume_on_other_workers_goes_on_with_the_epochs_outputs(trainer):
    data = rare_positives()
    for workers, callbacks in ((2, [helpers.stop_at(3)]), (0, [])):
        result = trainer(name="r", workers=workers, metrics=FUNCTIONS, callbacks=callbacks).fit(
            helpers.learner(step=scored), in_batches(*data)
        )
    assert measured(result.metrics) == on_whole(FUNCTIONS, whole_output(scored, data), ["train"])


def test_a_skipped_step_leaves_no_trace(trainer):
    def step(model, batch):
        output = scored(model, batch)
        output.loss = output.loss * (math.nan if rt.context().step == 3 else 1)
        return output

    data = rare_positives()
    learner = helpers.learner(step=step, on_nonfinite="skip", micro_batch_size=5)
    result = trainer(metrics=FUNCTIONS).fit(learner, in_batches(*data))
    rest = [torch.cat([each[:32], each[48:]]) for each in data]
    assert measured(result.metrics) == on_whole(FUNCTIONS, whole_output(scored, rest), ["train"])


class LogsOnLastRank(rt.Callback):
    def on_step_end(self, context):
        context.log("everywhere", context.step)
        if context.rank == 1:
            context.log("alone", context.step**2)


def test_only_metric_objects_are_partial_after_a_lost_worker(trainer, tmp_path):
    def step(model, batch):
        rt.context().log("score", batch[0].mean())
        return scored(model, batch)

    data, metrics = rare_positives(), FUNCTIONS | {"object": tm.MeanMetric()}
    learner = helpers.learner(step=scenarios.dying(step, tmp_path / "died", step=7))
    own = trainer(workers=2, metrics=metrics, callbacks=[LogsOnLastRank()])
    row = own.fit(learner, in_batches(*data, size=12)).history[0]
    assert row["partial"] == ["train/object"]
    logged = {
        "score": lambda output: output.preds.mean(),
        "everywhere": lambda _: 4.5,
        "alone": lambda _: 25.5,
    }
    del row["train/object"]
    assert measured(row) == on_whole(FUNCTIONS | logged, whole_output(scored, data), ["train"])


def test_a_local_batch_scope_keeps_the_mean_over_microbatches(trainer):
    data, metrics = rare_positives(), {"max": lambda output: output.preds.max()}
    learner = helpers.learner(step=scored, batch_scope="local", micro_batch_size=8)
    result = trainer(metrics=metrics).fit(learner, in_batches(*data))
    assert result.metrics["train/max"] == pytest.approx(float(data[0].view(-1, 8).amax(1).mean()))


@pytest.fixture
def tight(monkeypatch):
    """Limits that a few batches exceed. They hold for `workers=0`."""

    def tighten(small, most):
        monkeypatch.setattr(validation, "METRIC_SMALL_OUTPUT_BYTES", small, raising=False)
        monkeypatch.setattr(validation, "METRIC_OUTPUT_BYTES", most, raising=False)

    return tighten


@pytest.mark.parametrize("limit", [None, 600, 0], ids=["kept", "dropped", "never kept"])
def test_accuracy_is_over_samples_while_the_loss_weight_sums_class_weights(trainer, tight, limit):
    def step(model, batch):
        output = scored(model, batch)
        output.weight = torch.tensor([1.0, 9.0])[batch[1]].sum()
        return output

    if limit is not None:
        tight(limit, limit)
    data, metrics = rare_positives(), {"accuracy": accuracy}
    result = trainer(metrics=metrics).fit(helpers.learner(step=step), *[in_batches(*data)] * 2)
    assert measured(result.metrics) == on_whole(metrics, whole_output(scored, data))


def test_a_function_is_not_taken_for_a_mean_while_its_values_are_all_zero(trainer, tight):
    tight(100, 1 << 20)
    scores, labels = rare_positives(400)
    labels[:300] = 0
    result = trainer(metrics={"f1": f1}).fit(
        helpers.learner(step=scored), *[in_batches(scores, labels)] * 2
    )
    assert measured(result.metrics) == on_whole({"f1": f1}, whole_output(scored, (scores, labels)))


@pytest.mark.parametrize("name", ["f1", "strict_auc", "std", "rmse"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_function_that_needs_more_outputs_than_are_kept_is_refused(trainer, tight, name, split):
    tight(300, 600)
    data = in_batches(*rare_positives(400))
    with pytest.raises(rt.ConfigError, match=f"'{name}'.*torchmetrics object.*'valid/{name}'"):
        trainer(metrics={f"{split}/{name}": FUNCTIONS[name]}).fit(
            helpers.learner(step=scored), data, data
        )


def test_ranks_whose_outputs_are_too_large_only_together_still_give_a_mean(tight):
    from raytrainer.metrics.accumulator import MetricAccumulator

    tight(1000, 1000)
    data = rare_positives()
    options = {"replicated": False, "plain_means": False}
    cpu = torch.device("cpu")
    tallies = [
        MetricAccumulator({"accuracy": accuracy}, cpu, rt.Output, **options) for _ in range(3)
    ]
    for number, (tally, batch) in enumerate(zip(tallies, in_batches(*data, size=32), strict=True)):
        tally.add_output(vars(rt.Output(preds=batch[0], targets=batch[1])), 32, 32, (number,), 3)
        tally.flush()
    first, *_ = ledgers = [tally.aggregator for tally in tallies]
    sizes = [dict(ledger.store.sizes) for ledger in ledgers]
    for ledger in ledgers:
        ledger.enforce_size_limit(sizes)
    for ledger in ledgers[1:]:
        first.merge(ledger.state_dict())
    assert "targets" not in first.store.data
    assert first.compute() == {"accuracy": pytest.approx(accuracy(whole_output(scored, data)))}


def test_a_checkpoint_without_outputs_goes_on_with_its_means(trainer, tmp_path, monkeypatch):
    """The first releases kept a weighted sum for each name, in each worker's share."""
    from raytrainer.state import checkpoint_schema

    def as_released(captured):
        state = current(captured)
        del state["ledger"]
        means = {"max": (Fraction(64), Fraction(32)), "counted": (Fraction(3), Fraction(2))}
        return state | {"shares": [{"means": means, "objects": {}}]}

    current, data = checkpoint_schema._encode_other_parts, rare_positives()
    settings = {"name": "r", "epochs": 2, "metrics": {"max": lambda output: output.preds.max()}}
    arguments = helpers.learner(step=scored), in_batches(*data)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_schema, "_rest", as_released)
        trainer(callbacks=[helpers.Counter(), helpers.stop_at(2)], **settings).fit(*arguments)
    first, second = trainer(callbacks=[helpers.Counter()], **settings).fit(*arguments).history
    rest = float(data[0][32:].view(4, 16).amax(1).sum())
    assert measured(first) == pytest.approx({"train/max": (4 + rest) / 6, "train/counted": 3.5})
    assert second["train/max"] == float(data[0].max())


def sentences(count=24, vocabulary=7, pad=-100, even=0):
    """A loader that pads each batch to its own length. The first `even` need no padding."""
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


@pytest.mark.parametrize("pad", [-100, 0])
def test_batches_of_different_lengths_are_padded_as_the_function_expects(trainer, pad):
    data, (step, metrics) = sentences(pad=pad), language(pad)
    metrics["median"] = lambda output: output.targets[output.targets != pad].median()
    result = trainer(metrics=metrics).fit(helpers.learner(step=step), data, data)
    whole = whole_output(step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == on_whole(metrics, whole)


@pytest.mark.parametrize(("micro", "even"), [(None, 0), (1, 0), (None, 40)])
def test_means_and_perplexity_need_no_logits_kept(trainer, tight, micro, even):
    tight(0, 0)
    data, (step, metrics) = sentences(64, even=even), language()
    learner = helpers.learner(step=step, micro_batch_size=micro)
    result = trainer(metrics=metrics).fit(learner, data, data)
    whole = whole_output(step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == on_whole(metrics, whole)


@pytest.mark.parametrize("micro", [None, 3])
def test_token_means_need_neither_logits_kept_nor_a_loss_weight(trainer, tight, micro):
    def unweighted(model, batch):
        output = step(model, batch)
        output.weight = None
        return output

    tight(0, 0)
    data, (step, metrics) = sentences(64), language()
    learner = helpers.learner(step=unweighted, micro_batch_size=micro)
    result = trainer(metrics=metrics).fit(learner, data, data)
    whole = whole_output(step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == on_whole(metrics, whole)


def test_large_logits_are_neither_sent_nor_saved_for_a_mean(trainer):
    def step(model, batch):
        output = small_step(model, batch)
        output.preds = F.pad(output.preds, (0, 150_000))  # About 10 MB for each worker.
        return output

    data, (small_step, metrics) = sentences(), language()
    for callbacks in ([helpers.stop_at(5)], []):
        result = trainer(name="r", workers=2, metrics=metrics, callbacks=callbacks).fit(
            helpers.learner(step=step), data, data
        )
        assert len(helpers.stored_bytes(result.path)) < 1 << 20
    whole = whole_output(small_step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == on_whole(metrics, whole)


def test_lists_of_strings_are_joined_in_the_datas_order(trainer):
    words = list("abracadabra")
    metrics = {
        "distinct": lambda output: len(set(output.preds)),
        "in_order": lambda output: "".join(output.targets) == "abracadabra",
    }

    def step(model, batch):
        return rt.Output(preds=[word.upper() for word in batch], targets=batch)

    scores = trainer(workers=3, metrics=metrics).evaluate(
        helpers.learner(valid_step=step), {"test": DataLoader(words, 4)}
    )
    assert scores == {"test/distinct": 5, "test/in_order": 1}


Heads = namedtuple("Heads", ["left", "right"])


@dataclass
class Details:
    scores: object


class Box:
    def __init__(self, scores):
        self.scores = scores


EXTRAS = {
    "named tuple": (lambda x: Heads(x, -x), lambda extras: extras.right.std()),
    "list of heads": (lambda x: [x, -x], lambda extras: extras[1].std()),
    "dataclass": (Details, lambda extras: extras.scores.std()),
    "array": (lambda x: x.numpy(), lambda extras: extras.std()),
    "numbers": (lambda x: x.tolist(), max),
    "selected rows": (lambda x: x[x > 0.6], lambda extras: extras.max()),
    "length first": (lambda x: torch.stack([x, -x, x]), lambda extras: extras[1].std()),
    "constant": (lambda x: (x, torch.ones(3)), lambda extras: extras[0].std() * extras[1].sum()),
    "unused object": (lambda x: (x, Box(x)), lambda extras: extras[0].std()),
    "a mean": (lambda x: {"mean": x.mean()}, lambda extras: extras["mean"]),
    "a ratio": (lambda x: (x.sum(), len(x)), lambda extras: extras[0] / extras[1]),
}


@pytest.mark.parametrize("kind", EXTRAS)
def test_extras_of_any_ordinary_form(trainer, kind):
    (build, read), (scores, _) = EXTRAS[kind], rare_positives(50)
    learner = helpers.learner(valid_step=lambda model, batch: rt.Output(extras=build(batch[0])))
    own = trainer(metrics={"m": lambda output: read(output.extras)})
    found = own.evaluate(learner, {"test": in_batches(scores, size=6)})
    assert found == {"test/m": pytest.approx(float(read(build(scores))))}


def test_outputs_that_cannot_be_joined_give_a_mean_or_a_refusal(trainer):
    images = [torch.arange(2.0 * width).view(2, width) for width in (3, 5, 4)]
    learner = helpers.learner(
        valid_step=lambda model, batch: rt.Output(preds=batch, extras=Box(batch))
    )
    data = {"test": DataLoader(images, None)}
    found = trainer(metrics={"m": lambda output: output.preds.mean()}).evaluate(learner, data)
    assert found == {"test/m": pytest.approx(3.5)}
    for function in (lambda output: output.preds.std(), lambda output: output.extras.scores.max()):
        with pytest.raises(rt.ConfigError, match="'m' cannot be computed on the joined outputs"):
            trainer(metrics={"m": function}).evaluate(learner, data)


def test_a_function_that_always_raises_fails_the_run_with_its_own_error(trainer):
    with pytest.raises(rt.TrainingError, match="Only one class"):
        trainer(metrics={"auc": strict_auc}).fit(
            helpers.learner(step=scored), in_batches(*rare_positives(16), size=4)
        )
