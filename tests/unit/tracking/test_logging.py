"""Curves for each step, pictures and texts, and what the summary makes of a long run."""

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
    """A sample weighs 3 or 5, and only some workers may have a reward to log."""
    weights, context = 3 + 2 * (batch[0][:, 0] > 0), rt.context()
    errors = (model(batch[0]) - batch[1]).square().mean(1)
    context.log("error", loss := (errors * weights).sum() / weights.sum())
    if context.step % 2 and context.rank == 0:
        context.log("lr", context.step)
    return rt.Output(loss, weight=weights.sum())


class Showing(rt.Callback):
    def on_step_end(self, context):
        context.log("late", 10 * context.step)

    def on_epoch_end(self, context):
        context.log("eye", rt.Image(torch.eye(5) / context.epoch))
        context.log("weights", rt.Histogram(context.model.weight))
        context.log("<b>note</b>", f"# epoch {context.epoch}")


def media(result):
    rows = pq.read_table(f"{result.path}/metrics/media").to_pylist()
    return sorted((r["name"], r["step"], Path(result.path, r["file"]).read_bytes()) for r in rows)


def pixels(data):
    return torch.from_numpy(np.array(PIL.Image.open(io.BytesIO(data))))


@scenarios.PLACES
def test_each_step_has_its_numbers_and_each_picture_is_kept_once(trainer, workers, strategy):
    settings = {"workers": workers, "strategy": strategy, "epochs": 2, "callbacks": [Showing()]}
    arguments = helpers.learner(step=step, micro_batch_size=2), helpers.loader()
    whole, batches = trainer(**settings).fit(*arguments), list(helpers.loader()) * 2
    weights, errors = [3 + 2 * (inputs[:, 0] > 0) for inputs, _ in batches], []

    def plain(model, batch):
        own = weights[len(errors)]
        errors.append(((model(batch[0]) - batch[1]).square().mean(1) * own).sum() / own.sum())
        return errors[-1]

    model, steps = (
        helpers.plain_loop(batches, step=plain),
        rt.open_run(whole.path).steps().to_pydict(),
    )
    assert steps["error"] == pytest.approx([error.item() for error in errors], rel=1e-5)
    assert steps["weight"] == [each.sum().item() for each in weights]
    assert (steps["late"], steps["lr"]) == ([10, 20, 30, 40, 50, 60], [0.05] * 6)
    assert steps["logged/lr"] == [1, None, 3, None, 5, None]
    assert whole.metrics["train/error"] == pytest.approx(whole.metrics["train/loss"])
    *notes, _, eye, _, histogram = media(whole)
    assert notes == [("<b>note</b>", 3, b"# epoch 1"), ("<b>note</b>", 6, b"# epoch 2")]
    assert torch.equal(pixels(eye[2]), 128 * torch.eye(5, dtype=torch.uint8))
    counts = np.histogram(model.weight.detach(), 64)[0].tolist()
    assert json.loads(histogram[2])["counts"] == counts
    again = scenarios.resumed(trainer, *arguments, stop=4, **settings)
    scenarios.assert_same_run(again, whole)
    assert media(again) == media(whole)


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_a_lost_worker_leaves_no_gap_and_no_double(trainer, tmp_path, strategy):
    own = trainer(workers=2, epochs=2, strategy=strategy, callbacks=[Showing()])
    dying = scenarios.dying(step, tmp_path / "died", step=6, rank=0)
    struck, whole = (
        own.fit(helpers.learner(step=each), helpers.loader()) for each in (dying, step)
    )
    scenarios.assert_same_run(struck, whole)
    assert media(struck) == media(whole)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("given", "shape", "brightest"),
    [
        (torch.full((5, 6), 0.2), (5, 6), 51),
        (torch.full((3, 5, 6), 7, dtype=torch.uint8), (5, 6, 3), 7),
        (np.ones((5, 6, 4), bool), (5, 6, 4), 255),
        (torch.linspace(-1, 0.5, 150).view(5, 1, 5, 6).bfloat16(), (12, 22), 255),
        (torch.tensor([[torch.nan, 0.4]]), (1, 2), 102),
        (PIL.Image.new("CMYK", (6, 5)), (5, 6, 4), 255),
    ],
)
def test_an_image_takes_the_usual_forms(trainer, given, shape, brightest):
    show = helpers.At(1, lambda context: context.log("x", rt.Image(given)))
    ((*_, data),) = media(trainer(callbacks=[show]).fit(helpers.learner(), helpers.loader()))
    assert (pixels(data).shape, pixels(data).max()) == (shape, brightest)


def test_a_figure_is_an_image_and_what_is_none_is_refused(trainer):
    from matplotlib.figure import Figure

    show = helpers.At(1, lambda context: context.log("x", rt.Image(Figure((2, 1), dpi=50))))
    ((*_, data),) = media(trainer(callbacks=[show]).fit(helpers.learner(), helpers.loader()))
    assert pixels(data).shape == (50, 100, 4)
    wrong = {
        "use \\(H, W\\)": torch.ones(7, 5, 6),
        "4096": torch.ones(1, 5000),
        "an array": "a.png",
    }
    for words, given in wrong.items():
        with pytest.raises(rt.ConfigError, match=words):
            rt.Image(given)


def test_a_flood_ends_at_the_limit_with_one_warning_and_spares_other_names(trainer, monkeypatch):
    class Flood(rt.Callback):
        def on_step_end(self, context):
            context.log("often" if context.step < 6 else "seldom", "text")

    monkeypatch.setattr(validation, "MEDIA_PER_NAME", 2)
    result = trainer(epochs=2, callbacks=[Flood()]).fit(helpers.learner(), helpers.loader())
    assert [item[:2] for item in media(result)] == [("often", 1), ("often", 2), ("seldom", 6)]
    assert Path(result.path, "experiment.log").read_text().count("stores no more") == 1


def test_the_summary_has_a_matrix_once_and_steps_where_epochs_say_nothing(trainer):
    metrics = {"valid/grid": lambda output: torch.eye(4), "valid/pair": lambda output: [1, 2]}
    own = trainer(metrics=metrics, validate_every=rt.Every(steps=1))
    result = own.fit(helpers.learner(), helpers.loader(), helpers.loader())
    rows = {line.split()[0]: line.split()[1:] for line in result.summary().splitlines()[3:]}
    assert list(rows) == [
        "metric",
        "train/loss",
        "valid/loss",
        "valid/grid",
        "valid/pair/0",
        "valid/pair/1",
    ]
    assert (rows["metric"][2], rows["valid/loss"][2], rows["valid/grid"][0]) == (
        "step",
        "3",
        "[4x4]",
    )
    assert result.metrics["valid/grid/3/3"] == 1


def test_the_record_has_the_optimizers_and_the_schedulers_settings(trainer):
    def optimizer(model):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)

    learner = helpers.learner(optimizer=optimizer, scheduler=lambda own, _: StepLR(own, 2, 0.5))
    result = trainer().fit(learner, helpers.loader())
    settings = json.loads(Path(result.path, "run.json").read_text())["settings"]
    expected = {"optimizer": "AdamW", "optimizer.lr": 0.02, "optimizer.weight_decay": "[0.1, 0.0]"}
    expected |= {"scheduler": "StepLR", "scheduler.step_size": 2, "scheduler.gamma": 0.5}
    assert settings.items() >= expected.items()


def test_numbered_names_do_not_hide_the_number_that_they_begin_with(trainer):
    def by_layer(model, batch):
        for layer in range(12):
            rt.context().log(f"loss/{layer}", layer)
        return helpers.mse(model, batch)

    result = trainer().fit(helpers.learner(step=by_layer), helpers.loader())
    rows = {line.split()[0]: line.split()[1] for line in result.summary().splitlines()[3:]}
    assert float(rows["train/loss"]) == pytest.approx(result.metrics["train/loss"], rel=1e-3)
    assert rows["train/loss/*"] == "[12]"
