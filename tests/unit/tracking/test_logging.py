"""Tests logged curves, images and texts, and the run's summary. The oracle is the plain loop."""

import io
import json
from pathlib import Path

import helpers
import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest
import scenarios
import torch
from torch.optim.lr_scheduler import StepLR

import raytrainer as rt
from raytrainer.utils import validation


def step(model, batch):
    """Give each sample a loss weight of 3 or 5, and log one value only on rank 0."""
    weights, context = 3 + 2 * (batch[0][:, 0] > 0), rt.context()
    errors = (model(batch[0]) - batch[1]).square().mean(1)
    context.log("error", loss := (errors * weights).sum() / weights.sum())
    if context.step % 2 and context.rank == 0:
        context.log("lr", context.step)
    return rt.Output(loss, weight=weights.sum())


class LoggingCallback(rt.Callback):
    """Logs a number after each step, and an image, a histogram and a text after each epoch."""

    def on_step_end(self, context):
        context.log("late", 10 * context.step)

    def on_epoch_end(self, context):
        context.log("eye", rt.Image(torch.eye(5) / context.epoch))
        context.log("weights", rt.Histogram(context.model.weight))
        context.log("<b>note</b>", f"# epoch {context.epoch}")


def media(result):
    """Return (name, step, file contents) for each of a run's stored media."""
    rows = pq.read_table(f"{result.path}/metrics/media").to_pylist()
    return sorted((r["name"], r["step"], Path(result.path, r["file"]).read_bytes()) for r in rows)


def pixels(data):
    """Decode an image file to a tensor."""
    return torch.from_numpy(np.array(PIL.Image.open(io.BytesIO(data))))


@scenarios.PLACES
def test_each_step_has_its_values_and_each_image_is_stored_once(trainer, workers, strategy):
    settings = {
        "workers": workers,
        "strategy": strategy,
        "epochs": 2,
        "callbacks": [LoggingCallback()],
    }
    arguments = helpers.learner(step=step, micro_batch_size=2), helpers.loader()
    unbroken, batches = trainer(**settings).fit(*arguments), list(helpers.loader()) * 2
    weights, errors = [3 + 2 * (inputs[:, 0] > 0) for inputs, _ in batches], []

    def plain(model, batch):
        batch_weights = weights[len(errors)]
        errors.append(
            ((model(batch[0]) - batch[1]).square().mean(1) * batch_weights).sum()
            / batch_weights.sum()
        )
        return errors[-1]

    model = helpers.plain_loop(batches, step=plain)
    steps = rt.open_run(unbroken.path).steps().to_pydict()
    assert steps["error"] == pytest.approx([error.item() for error in errors], rel=1e-5)
    assert steps["weight"] == [batch_weights.sum().item() for batch_weights in weights]
    assert (steps["late"], steps["lr"]) == ([10, 20, 30, 40, 50, 60], [0.05] * 6)
    assert steps["logged/lr"] == [1, None, 3, None, 5, None]
    assert unbroken.metrics["train/error"] == pytest.approx(unbroken.metrics["train/loss"])
    *notes, _, eye, _, histogram = media(unbroken)
    assert notes == [("<b>note</b>", 3, b"# epoch 1"), ("<b>note</b>", 6, b"# epoch 2")]
    assert torch.equal(pixels(eye[2]), 128 * torch.eye(5, dtype=torch.uint8))
    counts = np.histogram(model.weight.detach(), 64)[0].tolist()
    assert json.loads(histogram[2])["counts"] == counts
    resumed = scenarios.resumed(trainer, *arguments, stop=4, **settings)
    scenarios.assert_same_run(resumed, unbroken)
    assert media(resumed) == media(unbroken)


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_lost_worker_leaves_no_gap_and_no_duplicate(trainer, tmp_path, strategy):
    run_trainer = trainer(workers=2, epochs=2, strategy=strategy, callbacks=[LoggingCallback()])
    dying = scenarios.dying(step, tmp_path / "died", step=6, rank=0)
    recovered, unbroken = (
        run_trainer.fit(helpers.learner(step=function), helpers.loader())
        for function in (dying, step)
    )
    scenarios.assert_same_run(recovered, unbroken)
    assert media(recovered) == media(unbroken)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("image", "shape", "brightest"),
    [
        (torch.full((5, 6), 0.2), (5, 6), 51),
        (torch.full((3, 5, 6), 7, dtype=torch.uint8), (5, 6, 3), 7),
        (np.ones((5, 6, 4), bool), (5, 6, 4), 255),
        (torch.linspace(-1, 0.5, 150).view(5, 1, 5, 6).bfloat16(), (12, 22), 255),
        (torch.tensor([[torch.nan, 0.4]]), (1, 2), 102),
        (PIL.Image.new("CMYK", (6, 5)), (5, 6, 4), 255),
    ],
)
def test_image_accepts_the_usual_formats(trainer, image, shape, brightest):
    show = helpers.At(1, lambda context: context.log("x", rt.Image(image)))
    ((*_, data),) = media(trainer(callbacks=[show]).fit(helpers.learner(), helpers.loader()))
    assert (pixels(data).shape, pixels(data).max()) == (shape, brightest)


def test_image_accepts_a_figure_and_refuses_other_values(trainer):
    from matplotlib.figure import Figure

    show = helpers.At(1, lambda context: context.log("x", rt.Image(Figure((2, 1), dpi=50))))
    ((*_, data),) = media(trainer(callbacks=[show]).fit(helpers.learner(), helpers.loader()))
    assert pixels(data).shape == (50, 100, 4)
    wrong = {
        "use \\(H, W\\)": torch.ones(7, 5, 6),
        "4096": torch.ones(1, 5000),
        "an array": "a.png",
    }
    for message, image in wrong.items():
        with pytest.raises(rt.ConfigError, match=message):
            rt.Image(image)


def test_media_beyond_the_limit_are_dropped_with_one_warning(trainer, monkeypatch):
    class Flood(rt.Callback):
        def on_step_end(self, context):
            context.log("often" if context.step < 6 else "seldom", "text")

    monkeypatch.setattr(validation, "MEDIA_PER_NAME", 2)
    result = trainer(epochs=2, callbacks=[Flood()]).fit(helpers.learner(), helpers.loader())
    assert [item[:2] for item in media(result)] == [("often", 1), ("often", 2), ("seldom", 6)]
    assert Path(result.path, "experiment.log").read_text().count("stores no more") == 1


def test_summary_shows_a_matrix_in_one_row_and_steps_within_an_epoch(trainer):
    metrics = {"valid/grid": lambda output: torch.eye(4), "valid/pair": lambda output: [1, 2]}
    run_trainer = trainer(metrics=metrics, validate_every=rt.Every(steps=1))
    result = run_trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())
    rows = {line.split()[0]: line.split()[1:] for line in result.summary().splitlines()[3:]}
    names = ["train/loss", "valid/loss", "valid/grid", "valid/pair/0", "valid/pair/1"]
    assert list(rows) == ["metric", *names]
    assert (rows["metric"][2], rows["valid/loss"][2]) == ("step", "3")
    assert rows["valid/grid"][0] == "[4x4]"
    assert result.metrics["valid/grid/3/3"] == 1


def test_run_records_the_optimizer_and_scheduler_settings(trainer):
    def optimizer(model):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)

    learner = helpers.learner(
        optimizer=optimizer, scheduler=lambda wrapped, _: StepLR(wrapped, 2, 0.5)
    )
    result = trainer().fit(learner, helpers.loader())
    settings = json.loads(Path(result.path, "run.json").read_text())["settings"]
    expected = {"optimizer": "AdamW", "optimizer.lr": 0.02, "optimizer.weight_decay": "[0.1, 0.0]"}
    expected |= {"scheduler": "StepLR", "scheduler.step_size": 2, "scheduler.gamma": 0.5}
    assert settings.items() >= expected.items()


def test_summary_groups_numbered_names_without_hiding_their_prefix(trainer):
    def by_layer(model, batch):
        for layer in range(12):
            rt.context().log(f"loss/{layer}", layer)
        return helpers.mse(model, batch)

    result = trainer().fit(helpers.learner(step=by_layer), helpers.loader())
    rows = {line.split()[0]: line.split()[1] for line in result.summary().splitlines()[3:]}
    assert float(rows["train/loss"]) == pytest.approx(result.metrics["train/loss"], rel=1e-3)
    assert rows["train/loss/*"] == "[12]"
