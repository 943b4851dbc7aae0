"""A run that logs numbers and media, and checks of what it has stored."""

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

import raytrainer as rt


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


def assert_values_and_media_are_stored_once(trainer, workers, strategy):
    """Assert the plain loop's values and media, and that a resumed run stores the same."""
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


def assert_lost_worker_leaves_no_gap(trainer, tmp_path, strategy):
    """Kill rank 0 in the last step, and assert the unbroken run's values and media."""
    run_trainer = trainer(workers=2, epochs=2, strategy=strategy, callbacks=[LoggingCallback()])
    dying = scenarios.dying(step, tmp_path / "died", step=6, rank=0)
    recovered, unbroken = (
        run_trainer.fit(helpers.learner(step=function), helpers.loader())
        for function in (dying, step)
    )
    scenarios.assert_same_run(recovered, unbroken)
    assert media(recovered) == media(unbroken)
    assert (tmp_path / "died").exists()
