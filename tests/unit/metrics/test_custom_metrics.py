"""Metrics that hold more than their declared states, or take other arguments."""

from collections import UserList, defaultdict

import helpers
import pytest
import torch
import torchmetrics as tm
from torchmetrics.clustering import DaviesBouldinScore
from torchmetrics.image import SpectralDistortionIndex
from torchmetrics.segmentation import MeanIoU
from torchmetrics.text import WordInfoPreserved

import raytrainer as rt
from raytrainer.config import resolve_monitor


@pytest.mark.parametrize("workers", [0, 2])
def test_a_metric_remembers_between_epochs_and_calls(trainer, workers):
    def step(model, batch):
        value = torch.full([len(batch[0])], [5.0, 9.0, 7.0][rt.context().epoch - 1])
        return rt.Output(helpers.mse(model, batch).loss, preds=value)

    for epochs in (2, 3):
        metrics = {"m": tm.MinMaxMetric(tm.MeanMetric())}
        result = trainer(name="r", epochs=epochs, workers=workers, metrics=metrics).fit(
            helpers.learner(step=step), helpers.loader(), helpers.loader()
        )
    for split in ("train", "valid"):
        assert [result.metrics[f"{split}/m/{key}"] for key in ("min", "max", "raw")] == [5, 9, 7]


def test_an_aggregator_is_not_weighted_by_the_targets(trainer):
    metrics = {"valid/mean": tm.MeanMetric(), "valid/max": tm.MaxMetric()}
    result = trainer(metrics=metrics).fit(helpers.learner(), helpers.loader(), helpers.loader())
    preds = result.model(helpers.regression().tensors[0])
    assert result.metrics["valid/mean"] == pytest.approx(preds.mean().item())
    assert result.metrics["valid/max"] == pytest.approx(preds.max().item())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_metric_that_declares_its_states_late_resumes(trainer, workers, stop):
    def masks(batch):
        return {
            "preds": (batch[0] > 0).view(-1, 2, 2, 1),
            "target": (batch[0] > -1).view(-1, 2, 2, 1),
        }

    def step(model, batch):
        preds, targets = masks(batch).values()
        return rt.Output(helpers.mse(model, batch).loss, preds=preds, targets=targets)

    for callbacks in ([helpers.stop_at(stop)], []):
        settings = {"metrics": {"iou": MeanIoU()}, "callbacks": callbacks, "workers": workers}
        result = trainer(name="r", epochs=3, **settings).fit(
            helpers.learner(step=step), helpers.loader()
        )
    expected = MeanIoU()(**masks(helpers.regression().tensors)).item()
    assert [row["train/iou"] for row in result.history] == pytest.approx([expected] * 3)
    assert result.warnings == []


class Counting(tm.Metric):
    """It counts its samples in a state, and in an attribute, which `compute` may use."""

    def __init__(self, result):
        super().__init__()
        self.add_state("declared", torch.tensor(0), dist_reduce_fx="sum")
        self.total, self.width, self.result = 0, None, result

    def update(self, preds, targets):
        self.declared += len(targets)
        self.total += len(targets)
        self.width = targets.shape[1]

    def compute(self):
        return self.result(self)


@pytest.mark.parametrize("samples", [16, 15], ids=["equal counts", "unequal counts"])
def test_a_count_outside_the_states_is_right_on_one_worker_and_refused_on_two(trainer, samples):
    metrics = {"count": Counting(lambda metric: metric.total)}
    result = trainer(metrics=metrics).fit(helpers.learner(), helpers.loader(samples))
    assert (result.metrics["train/count"], result.warnings) == (samples, [])
    with pytest.raises(rt.ConfigError, match=r"'count'.*attribute total.*add_state"):
        trainer(workers=2, metrics=metrics).fit(helpers.learner(), helpers.loader(samples))


def test_attributes_that_are_only_noted_or_never_used_are_not_refused(trainer):
    metrics = {"numbers": Counting(lambda metric: metric.declared * metric.width)}
    result = trainer(workers=2, metrics=metrics).fit(helpers.learner(), helpers.loader(15))
    assert (result.metrics["train/numbers"], result.warnings) == (30, [])


@pytest.mark.parametrize(
    ("metric", "mode"),
    [(WordInfoPreserved, "max"), (DaviesBouldinScore, "min"), (SpectralDistortionIndex, "min")],
)
def test_the_best_is_the_best_where_torchmetrics_has_it_wrong(trainer, metric, mode):
    assert resolve_monitor(trainer(metrics={"m": metric()}, monitor="valid/m")).mode == mode


class Largest(tm.Metric):
    """It declares no state, and keeps its result until it is reset."""

    def __init__(self, empty, add):
        super().__init__()
        self.empty, self.add, self.seen, self.cache = empty, add, empty(), None

    def update(self, preds, targets):
        self.add(self.seen, preds.max().item())

    def compute(self):
        if self.cache is None:
            self.cache = max(self.seen, default=-1)
        return torch.tensor(self.cache)

    def reset(self):
        super().reset()
        self.seen, self.cache = self.empty(), None


def falling(model, batch):
    value = torch.tensor([100.0 - rt.context().step])
    return rt.Output(helpers.mse(model, batch).loss, preds=value, targets=value)


@pytest.mark.parametrize(
    ("empty", "add"),
    [
        (set, set.add),
        (list, lambda seen, value: seen.extend([value] * 5000)),
        (lambda: defaultdict(list), lambda seen, value: seen[value].append(1)),
    ],
    ids=["set", "long list", "defaultdict"],
)
def test_plain_data_outside_a_metrics_states_counts_resumes_and_is_reset(trainer, empty, add):
    for callbacks in ([helpers.stop_at(4)], []):
        metrics = {"train/m": Largest(empty, add)}
        result = trainer(name="r", epochs=3, metrics=metrics, callbacks=callbacks).fit(
            helpers.learner(step=falling), helpers.loader()
        )
    assert ([row["train/m"] for row in result.history], result.warnings) == ([99, 96, 93], [])


def test_a_metric_that_counts_in_an_object_is_refused(trainer):
    metrics = {"train/m": Largest(UserList, UserList.append)}
    with pytest.raises(rt.ConfigError, match=r"attribute seen.*add_state"):
        trainer(metrics=metrics).fit(helpers.learner(step=falling), helpers.loader())
