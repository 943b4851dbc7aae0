"""Tests logged curves, images and texts, and the run's summary. The oracle is the plain loop."""

import json
from pathlib import Path

import helpers
import numpy as np
import PIL.Image
import pytest
import scenarios
import torch
from cases.logged_values import (
    assert_lost_worker_leaves_no_gap,
    assert_values_and_media_are_stored_once,
    media,
    pixels,
)
from torch.optim.lr_scheduler import StepLR

import raytrainer as rt
from raytrainer.utils import validation


@scenarios.QUICK_SETUPS
def test_each_step_has_its_values_and_each_image_is_stored_once(trainer, workers, strategy):
    assert_values_and_media_are_stored_once(trainer, workers, strategy)


@pytest.mark.parametrize("strategy", ["ddp"])
def test_lost_worker_leaves_no_gap_and_no_duplicate(trainer, tmp_path, strategy):
    assert_lost_worker_leaves_no_gap(trainer, tmp_path, strategy)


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
