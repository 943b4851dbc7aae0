"""A student with an EMA, a frozen teacher and two validation sets, and its plain loop."""

import copy

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import MeanAbsoluteError

import raytrainer as rt

INPUTS = torch.linspace(-1, 1, 8).view(2, 4)


class Student(block_models.Net):
    """Has buffers that move as BatchNorm's do, but alike on any number of workers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(2))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, inputs):
        if self.training:
            self.level = 0.5 * self.level + self.gain.detach()
        return super().forward(inputs) + self.level + self.mask.exp()


def teacher():
    """Return a model whose output would differ in training mode."""
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def distil(model, batch, frozen=None):
    """Return the student's loss against the frozen teacher."""
    targets = (frozen or rt.context().frozen["teacher"])(batch[0])
    preds = model(batch[0])
    return rt.Output(F.mse_loss(preds, targets), preds=preds, targets=targets)


def valid_step(model, batch):
    """Validate, and log a value that tells the validation sets apart."""
    rt.context().log("letters", len(rt.context().split))
    return distil(model, batch)


def make_learner(**overrides):
    """Return the learner of the student, with its teacher and an EMA."""
    parts = {"model": Student, "frozen": {"teacher": teacher}, "ema": rt.EMA(0.2)}
    return helpers.learner(**parts | {"step": distil, "valid_step": valid_step} | overrides)


class LogAverage(rt.Callback):
    """Reads the EMA on the first rank while the last rank reads the raw weights."""

    def on_step_end(self, context):
        if context.rank == 0:
            with context.averaged(), torch.no_grad():
                context.log("averaged", context.model(INPUTS).sum())
        if context.rank == context.world_size - 1:
            context.log("raw", context.model.blocks[0].linear.weight.detach().sum())


def plain_loop():
    """Return the EMA, the teacher, and what `LogAverage` should log in each step."""
    torch.manual_seed(0)
    model, frozen, logged = Student(), teacher().eval().requires_grad_(False), []
    optimizer, average = helpers.sgd(model), copy.deepcopy(model).eval().requires_grad_(False)
    for number, batch in enumerate(list(helpers.loader()) * 2):
        optimizer.zero_grad()
        distil(model, batch, frozen).loss.backward()
        optimizer.step()
        decay = min(0.2, number / (number + 10))
        for name, mean in average.state_dict().items():
            if name != "mask":
                mean.lerp_(model.state_dict()[name], 1 - decay)
        logged.append((average(INPUTS).sum().item(), model.blocks[0].linear.weight.sum().item()))
    return average, frozen, logged


def validation_sets():
    """Return two validation sets, of which one has fewer samples than three workers."""
    return {"wiki": helpers.loader(7, 4), "c": helpers.loader(2, 4)}


def trainer_settings(**overrides):
    """Return settings that monitor a metric of the second validation set."""
    metrics = {"valid/mae": MeanAbsoluteError()}
    return {
        "epochs": 2,
        "metrics": metrics,
        "monitor": "valid/c/mae",
        "callbacks": [LogAverage()],
    } | overrides


def assert_distillation_matches_plain_loop(trainer, workers, strategy):
    """Assert the plain loop's EMA and metrics, and that a resumed run has the same bits."""
    arguments = (make_learner(), helpers.loader(), validation_sets())
    settings = trainer_settings(workers=workers, strategy=strategy)
    uninterrupted, (average, frozen, logged) = trainer(**settings).fit(*arguments), plain_loop()
    helpers.assert_close(uninterrupted.model, average)
    assert (
        block_models.stored_weights(uninterrupted.checkpoint_path).keys()
        == average.state_dict().keys()
    )
    seen = [(row["averaged"], row["raw"]) for row in scenarios.curves(uninterrupted)]
    torch.testing.assert_close(torch.tensor(seen), torch.tensor(logged))
    expected = {}
    for name, loader in validation_sets().items():
        output = distil(average, loader.dataset.tensors, frozen)
        mae = F.l1_loss(output.preds, output.targets).item()
        values = {"loss": output.loss.item(), "mae": mae, "letters": len(name)}
        for prefix in [f"valid/{name}", *["valid"] * (name == "wiki")]:
            expected |= {f"{prefix}/{key}": value for key, value in values.items()}
    actual = {
        key: value for key, value in uninterrupted.metrics.items() if key.startswith("valid/")
    }
    assert actual == pytest.approx(expected, rel=1e-5)
    assert len(uninterrupted.history) == 2
    assert rt.open_run(uninterrupted.path).find_epoch("valid/c/mae") == uninterrupted.best_epoch
    scenarios.assert_same_run(
        scenarios.resumed(trainer, *arguments, stop=4, **settings), uninterrupted
    )
