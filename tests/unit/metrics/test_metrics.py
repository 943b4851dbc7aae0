"""Tests metrics, evaluation and prediction on several workers against one pass over all data."""

import helpers
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt


def passthrough(model, batch):
    """Return a batch as its own predictions and targets."""
    return rt.Output(preds=batch[0], targets=batch[1])


def test_recall_is_over_all_samples_not_a_mean_of_batches(trainer):
    preds = [torch.tensor([1]), torch.tensor([1, 0, 0, 0])]
    data = rt.Shards(lambda shard: [(p, torch.ones_like(p)) for p in preds[shard.rank :: 2]])
    scores = trainer(workers=2, metrics={"recall": tm.Recall("binary")}).evaluate(
        helpers.learner(valid_step=passthrough), {"test": data}
    )
    assert scores == {"test/recall": pytest.approx(0.4)}


class Largest(tm.Metric):
    """Tracks a maximum and a count, in states that reduce by "max" and "cat"."""

    def __init__(self):
        super().__init__()
        self.add_state("top", torch.tensor(-1e9), dist_reduce_fx="max")
        self.add_state("seen", [], dist_reduce_fx="cat")

    def update(self, preds, targets):
        self.top = torch.maximum(self.top, preds.max())
        self.seen.append(targets)

    def compute(self):
        return {"top": self.top, "count": torch.cat(self.seen).numel()}


@pytest.mark.parametrize("samples", [3, 50], ids=["one worker sees nothing", "all see some"])
def test_merged_metrics_equal_a_single_pass(trainer, samples):
    generator = torch.Generator().manual_seed(0)
    # torchmetrics guesses anew in each update whether it was given logits or probabilities.
    probabilities = torch.randn(samples, 3, generator=generator).softmax(1)
    labels = torch.arange(samples) % 3
    classes = {"task": "multiclass", "num_classes": 3}
    metrics = {
        "auroc": tm.AUROC(**classes),
        "top2": tm.Accuracy(**classes, top_k=2),
        "f1": tm.F1Score(**classes, average=None),
        "own": Largest(),
        "both": tm.MetricCollection({"p": tm.Precision(**classes), "r": tm.Recall(**classes)}),
    }
    scores = trainer(workers=4, metrics=metrics).evaluate(
        helpers.learner(valid_step=passthrough),
        {"test": DataLoader(TensorDataset(probabilities, labels), 8)},
    )
    single_pass = {name: metric(probabilities, labels) for name, metric in metrics.items()}
    expected = {"auroc": single_pass["auroc"], "top2": single_pass["top2"]}
    expected |= {f"f1/{index}": value for index, value in enumerate(single_pass["f1"])}
    expected |= {f"{name}/{k}": v for name in ("own", "both") for k, v in single_pass[name].items()}
    assert scores == pytest.approx({f"test/{name}": float(v) for name, v in expected.items()})


def test_custom_reductions_and_text_metrics_merge(trainer):
    preds, targets = torch.randn(2, 21, generator=torch.Generator().manual_seed(0))
    scores = trainer(workers=3, metrics={"r": tm.PearsonCorrCoef()}).evaluate(
        helpers.learner(valid_step=passthrough),
        {"test": DataLoader(TensorDataset(preds, targets), 8)},
    )
    assert scores["test/r"] == pytest.approx(float(tm.PearsonCorrCoef()(preds, targets)), abs=1e-6)

    pairs = [("a cat sat", "the cat sat down"), ("yes", "yes"), ("no more", "one more")]
    scores = trainer(workers=2, metrics={"wer": tm.text.WordErrorRate()}).evaluate(
        helpers.learner(valid_step=passthrough), {"test": DataLoader(pairs, 2)}
    )
    assert scores["test/wer"] == pytest.approx(3 / 7)


def test_train_metrics_cover_one_epoch_each(trainer):
    data = TensorDataset(torch.eye(3)[torch.arange(300) % 3], torch.arange(300) % 2)

    def step(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return rt.Output(loss, preds=batch[0].roll(rt.context().epoch - 1, 1), targets=batch[1] * 0)

    metrics = {"train/accuracy": tm.Accuracy("multiclass", num_classes=3), "valid/one": lambda _: 1}
    result = trainer(workers=2, epochs=2, metrics=metrics).fit(
        helpers.learner(model=lambda: nn.Linear(3, 3), step=step),
        DataLoader(torch.utils.data.Subset(data, range(298)), 4),
        DataLoader(data, 300),
    )
    assert [row["train/accuracy"] for row in result.history] == pytest.approx([100 / 298, 99 / 298])
    assert {"valid/accuracy", "train/one"}.isdisjoint(result.metrics)
    assert result.metrics["valid/one"] == 1


def test_one_worker_may_log_alone(trainer):
    def step(model, batch):
        if rt.context().rank == 0:
            rt.context().log("own", 7)
        elif rt.context().step == 2:
            rt.context().log("sample", "[red]a text")
        return helpers.mse(model, batch)

    events = helpers.Events()
    result = trainer(workers=2, progress=events).fit(helpers.learner(step=step), helpers.loader())
    assert result.metrics["train/own"] == 7
    assert [(e.text, e.rank, e.step) for e in events.of(rt.TextLogged)] == [("[red]a text", 1, 2)]


def test_each_step_records_its_learning_rate_and_gradient_norm(trainer):
    norms = []
    helpers.plain_loop(
        helpers.loader(),
        before=lambda model: norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1e9))),
    )
    steps = rt.open_run(trainer(workers=2).fit(helpers.learner(), helpers.loader()).path).steps()
    assert steps["grad_norm"].to_pylist() == pytest.approx(norms, rel=1e-5)
    assert steps.select(["step", "lr", "samples"]).to_pydict() == {
        "step": [1, 2, 3],
        "lr": [0.05] * 3,
        "samples": [8, 8, 6],
    }


@pytest.mark.parametrize("workers", [0, 3])
def test_evaluate_and_predict_use_the_runs_latest_weights(trainer, workers):
    run_trainer = trainer(workers=workers, epochs=2)
    inputs, targets = helpers.regression().tensors
    with torch.no_grad():
        untrained = helpers.plain_loop([])(inputs)
    torch.testing.assert_close(run_trainer.predict(helpers.learner(), helpers.loader()), untrained)

    result = run_trainer.fit(helpers.learner(), helpers.loader())
    with torch.no_grad():
        expected = result.model(inputs)
    learner = helpers.learner(micro_batch_size=2)
    torch.testing.assert_close(run_trainer.predict(learner, helpers.loader()), expected)
    scores = run_trainer.evaluate(learner, {"a": helpers.loader(), "b": helpers.loader(22, 5)})
    loss = pytest.approx(float(F.mse_loss(expected, targets)))
    assert scores == {"a/loss": loss, "b/loss": loss}

    first = rt.open_run(result.path).checkpoint(epoch=1)
    early = helpers.plain_loop(helpers.loader())(inputs).detach()
    torch.testing.assert_close(
        run_trainer.predict(learner, helpers.loader(), checkpoint=first.path), early
    )


def test_lists_of_predictions_are_joined_in_order(trainer):
    learner = helpers.learner(predict_step=lambda model, words: [word.upper() for word in words])
    assert trainer(workers=3).predict(learner, DataLoader(list("abcdefg"), 4)) == list("ABCDEFG")


def test_summary_shows_the_model_and_each_metrics_extremes(trainer):
    learner = helpers.learner(valid_step=helpers.scripted([0.5, 0.25, 0.75]))
    result = trainer(epochs=3).fit(learner, helpers.loader(), helpers.loader())
    lines = [line.split() for line in result.summary().splitlines()]
    assert ["valid/loss", "0.75", "0.25", "2", "0.75", "3"] in lines
    assert "Linear, 10 parameters" in result.summary()
    run = rt.open_run(result.path)
    assert (run.find_epoch("valid/loss", "min"), run.find_epoch("valid/loss", "max")) == (2, 3)
    assert run.history == result.history
