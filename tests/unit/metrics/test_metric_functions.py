"""Tests metric functions. The oracle is one call of the function on the entire split."""

import functools
import math
from collections import namedtuple
from dataclasses import dataclass
from fractions import Fraction

import helpers
import pytest
import scenarios
import torch
import torchmetrics as tm
from cases.metric_functions import (
    FUNCTIONS,
    SPLITS,
    accuracy,
    assert_functions_cover_the_split,
    expected_metrics,
    f1,
    full_batch_output,
    in_batches,
    language,
    measured,
    rare_positives,
    scoring_step,
    sentences,
    strict_auc,
)
from torch.utils.data import DataLoader

import raytrainer as rt
from raytrainer.metrics.accumulator import MetricAccumulator
from raytrainer.metrics.output_store import StoreSizes
from raytrainer.state import checkpoint_schema
from raytrainer.utils import validation


@pytest.mark.parametrize(("workers", "micro_batch_size"), [(0, None), (3, 4)])
def test_each_function_gives_its_value_on_the_entire_split(trainer, workers, micro_batch_size):
    assert_functions_cover_the_split(trainer, workers, micro_batch_size)


def test_resume_on_other_workers_keeps_the_epochs_outputs(trainer):
    data = rare_positives()
    for workers, callbacks in ((2, [helpers.stop_at(3)]), (0, [])):
        result = trainer(name="r", workers=workers, metrics=FUNCTIONS, callbacks=callbacks).fit(
            helpers.learner(step=scoring_step), in_batches(*data)
        )
    assert measured(result.metrics) == expected_metrics(
        FUNCTIONS, full_batch_output(scoring_step, data), ["train"]
    )


def test_skipped_step_does_not_count(trainer):
    def step(model, batch):
        output = scoring_step(model, batch)
        output.loss = output.loss * (math.nan if rt.context().step == 3 else 1)
        return output

    data = rare_positives()
    learner = helpers.learner(step=step, on_nonfinite="skip", micro_batch_size=5)
    result = trainer(metrics=FUNCTIONS).fit(learner, in_batches(*data))
    rest = [torch.cat([tensor[:32], tensor[48:]]) for tensor in data]
    assert measured(result.metrics) == expected_metrics(
        FUNCTIONS, full_batch_output(scoring_step, rest), ["train"]
    )


class LogsOnLastRank(rt.Callback):
    def on_step_end(self, context):
        context.log("everywhere", context.step)
        if context.rank == 1:
            context.log("alone", context.step**2)


def test_only_metric_objects_are_partial_after_a_lost_worker(trainer, tmp_path):
    def step(model, batch):
        rt.context().log("score", batch[0].mean())
        return scoring_step(model, batch)

    data, metrics = rare_positives(), FUNCTIONS | {"object": tm.MeanMetric()}
    learner = helpers.learner(step=scenarios.dying(step, tmp_path / "died", step=7))
    run_trainer = trainer(workers=2, metrics=metrics, callbacks=[LogsOnLastRank()])
    row = run_trainer.fit(learner, in_batches(*data, size=12)).history[0]
    assert row["partial"] == ["train/object"]
    logged = {
        "score": lambda output: output.preds.mean(),
        "everywhere": lambda _: 4.5,
        "alone": lambda _: 25.5,
    }
    del row["train/object"]
    assert measured(row) == expected_metrics(
        FUNCTIONS | logged, full_batch_output(scoring_step, data), ["train"]
    )


def test_local_batch_scope_gives_the_mean_over_microbatches(trainer):
    data, metrics = rare_positives(), {"max": lambda output: output.preds.max()}
    learner = helpers.learner(step=scoring_step, batch_scope="local", micro_batch_size=8)
    result = trainer(metrics=metrics).fit(learner, in_batches(*data))
    assert result.metrics["train/max"] == pytest.approx(float(data[0].view(-1, 8).amax(1).mean()))


@pytest.fixture
def limit_outputs(monkeypatch):
    """Return a function that lowers the limits on stored outputs to a few batches."""

    def set_limits(small, maximum):
        monkeypatch.setattr(validation, "METRIC_SMALL_OUTPUT_BYTES", small)
        monkeypatch.setattr(validation, "METRIC_OUTPUT_BYTES", maximum)

    return set_limits


@pytest.mark.parametrize("limit", [None, 600, 0], ids=["kept", "dropped", "never kept"])
def test_accuracy_is_over_samples_when_the_loss_weight_sums_class_weights(
    trainer, limit_outputs, limit
):
    def step(model, batch):
        output = scoring_step(model, batch)
        output.weight = torch.tensor([1.0, 9.0])[batch[1]].sum()
        return output

    if limit is not None:
        limit_outputs(limit, limit)
    data, metrics = rare_positives(), {"accuracy": accuracy}
    result = trainer(metrics=metrics).fit(helpers.learner(step=step), *[in_batches(*data)] * 2)
    assert measured(result.metrics) == expected_metrics(
        metrics, full_batch_output(scoring_step, data)
    )


def test_function_is_not_taken_for_a_mean_while_its_values_are_all_zero(trainer, limit_outputs):
    limit_outputs(100, 1 << 20)
    scores, labels = rare_positives(400)
    labels[:300] = 0
    result = trainer(metrics={"f1": f1}).fit(
        helpers.learner(step=scoring_step), *[in_batches(scores, labels)] * 2
    )
    assert measured(result.metrics) == expected_metrics(
        {"f1": f1}, full_batch_output(scoring_step, (scores, labels))
    )


@pytest.mark.parametrize("name", ["f1", "strict_auc", "std", "rmse"])
@pytest.mark.parametrize("split", SPLITS)
def test_function_that_needs_more_outputs_than_the_limit_is_refused(
    trainer, limit_outputs, name, split
):
    limit_outputs(300, 600)
    data = in_batches(*rare_positives(400))
    with pytest.raises(rt.ConfigError, match=f"'{name}'.*torchmetrics object.*'valid/{name}'"):
        trainer(metrics={f"{split}/{name}": FUNCTIONS[name]}).fit(
            helpers.learner(step=scoring_step), data, data
        )


def test_outputs_that_exceed_the_limit_only_across_ranks_still_give_a_mean(limit_outputs):
    limit_outputs(1000, 1000)
    data = rare_positives()
    options = {"replicated": False, "plain_means": False}
    cpu = torch.device("cpu")
    accumulators = [
        MetricAccumulator({"accuracy": accuracy}, cpu, rt.Output, **options) for _ in range(3)
    ]
    for number, (accumulator, batch) in enumerate(
        zip(accumulators, in_batches(*data, size=32), strict=True)
    ):
        accumulator.add_output(
            vars(rt.Output(preds=batch[0], targets=batch[1])), 32, 32, (number,), 3
        )
        accumulator.flush()
    first, *_ = aggregators = [accumulator.aggregator for accumulator in accumulators]
    sizes = functools.reduce(StoreSizes.merge, (StoreSizes.of(each.store) for each in aggregators))
    for aggregator in aggregators:
        aggregator.enforce_size_limit(sizes)
    for aggregator in aggregators[1:]:
        first.merge(aggregator.state_dict())
    assert "targets" not in first.store.data
    assert first.compute() == {
        "accuracy": pytest.approx(accuracy(full_batch_output(scoring_step, data)))
    }


def test_old_checkpoint_without_outputs_resumes_from_its_means(trainer, tmp_path, monkeypatch):
    """The first releases kept a weighted sum for each name, in each worker's share."""

    def as_released(gathered):
        state = current(gathered)
        del state["ledger"]  # The stored key of the metric aggregator.
        means = {"max": (Fraction(64), Fraction(32)), "counted": (Fraction(3), Fraction(2))}
        return state | {"shares": [{"means": means, "objects": {}}]}

    current, data = checkpoint_schema._encode_other_parts, rare_positives()
    settings = {"name": "r", "epochs": 2, "metrics": {"max": lambda output: output.preds.max()}}
    arguments = helpers.learner(step=scoring_step), in_batches(*data)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_schema, "_encode_other_parts", as_released)
        trainer(callbacks=[helpers.Counter(), helpers.stop_at(2)], **settings).fit(*arguments)
    first, second = trainer(callbacks=[helpers.Counter()], **settings).fit(*arguments).history
    rest = float(data[0][32:].view(4, 16).amax(1).sum())
    assert measured(first) == pytest.approx({"train/max": (4 + rest) / 6, "train/counted": 3.5})
    assert second["train/max"] == float(data[0].max())


@pytest.mark.parametrize("pad", [-100, 0])
def test_batches_of_different_lengths_are_padded_as_the_function_expects(trainer, pad):
    data, (step, metrics) = sentences(pad=pad), language(pad)
    metrics["median"] = lambda output: output.targets[output.targets != pad].median()
    result = trainer(metrics=metrics).fit(helpers.learner(step=step), data, data)
    full_output = full_batch_output(step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == expected_metrics(metrics, full_output)


@pytest.mark.parametrize(("micro_batch_size", "even"), [(None, 0), (1, 0), (None, 40)])
def test_means_and_perplexity_need_no_stored_logits(trainer, limit_outputs, micro_batch_size, even):
    limit_outputs(0, 0)
    data, (step, metrics) = sentences(64, even=even), language()
    learner = helpers.learner(step=step, micro_batch_size=micro_batch_size)
    result = trainer(metrics=metrics).fit(learner, data, data)
    full_output = full_batch_output(step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == expected_metrics(metrics, full_output)


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_token_means_need_neither_stored_logits_nor_a_loss_weight(
    trainer, limit_outputs, micro_batch_size
):
    def unweighted(model, batch):
        output = step(model, batch)
        output.weight = None
        return output

    limit_outputs(0, 0)
    data, (step, metrics) = sentences(64), language()
    learner = helpers.learner(step=unweighted, micro_batch_size=micro_batch_size)
    result = trainer(metrics=metrics).fit(learner, data, data)
    full_output = full_batch_output(step, data.collate_fn(data.dataset))
    assert measured(result.metrics) == expected_metrics(metrics, full_output)


def test_lists_of_strings_are_joined_in_data_order(trainer):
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
def test_extras_of_any_ordinary_type_are_joined(trainer, kind):
    (build, read), (scores, _) = EXTRAS[kind], rare_positives(50)
    learner = helpers.learner(valid_step=lambda model, batch: rt.Output(extras=build(batch[0])))
    run_trainer = trainer(metrics={"m": lambda output: read(output.extras)})
    values = run_trainer.evaluate(learner, {"test": in_batches(scores, size=6)})
    assert values == {"test/m": pytest.approx(float(read(build(scores))))}


def test_outputs_that_cannot_be_joined_give_a_mean_or_an_error(trainer):
    images = [torch.arange(2.0 * width).view(2, width) for width in (3, 5, 4)]
    learner = helpers.learner(
        valid_step=lambda model, batch: rt.Output(preds=batch, extras=Box(batch))
    )
    data = {"test": DataLoader(images, None)}
    values = trainer(metrics={"m": lambda output: output.preds.mean()}).evaluate(learner, data)
    assert values == {"test/m": pytest.approx(3.5)}
    for function in (lambda output: output.preds.std(), lambda output: output.extras.scores.max()):
        with pytest.raises(rt.ConfigError, match="'m' cannot be computed on the joined outputs"):
            trainer(metrics={"m": function}).evaluate(learner, data)


def test_function_that_always_raises_fails_the_run_with_its_own_error(trainer):
    with pytest.raises(rt.TrainingError, match="Only one class"):
        trainer(metrics={"auc": strict_auc}).fit(
            helpers.learner(step=scoring_step), in_batches(*rare_positives(16), size=4)
        )
