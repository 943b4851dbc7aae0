"""Keeps a model's extra state through `on_save_checkpoint` and `on_load_checkpoint`.

The oracle is a plain loop. The hooks are Lightning's, but any module may have them.
"""

import datetime
from collections import defaultdict

import helpers
import pytest
import torch
from fault_injection import Strike, kill
from recovery_checks import FREQUENT_REPLICAS
from torch import nn

import raytrainer as rt


class Gain:
    def __init__(self):
        self.value, self.start = 1.0, datetime.date(2020, 1, 1)


class Annealed(nn.Linear):
    """Computes with state that is in no state dict, and that changes after every step."""

    def __init__(self):
        super().__init__(4, 2)
        self.gain, self.offset, self.counts = Gain(), torch.zeros(()), defaultdict(int)

    def forward(self, x):
        return super().forward(x) * self.gain.value + self.offset + 0.01 * len(self.counts)

    def anneal(self):
        self.gain.value, self.offset = self.gain.value * 0.9, self.offset + 0.1
        self.counts[len(self.counts)] += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["annealing"] = [self.gain, self.offset, self.counts]
        checkpoint["state_dict"]["old_bias"] = checkpoint["state_dict"].pop("bias")

    def on_load_checkpoint(self, checkpoint):
        self.gain, self.offset, self.counts = checkpoint["annealing"]
        checkpoint["state_dict"]["bias"] = checkpoint["state_dict"].pop("old_bias")


class Anneal(rt.Callback):
    def on_step_end(self, context):
        context.model.anneal()


def learner(model=Annealed, **fields):
    return helpers.learner(model=model, optimizer=helpers.sgd, **fields)


def outputs(model):
    return model(torch.ones(1, 4)).sum().item()


@pytest.fixture(scope="module")
def expected():
    torch.manual_seed(0)
    optimizer = helpers.sgd(model := Annealed())
    for batch in [*helpers.loader()] * 2:
        optimizer.zero_grad()
        helpers.mse(model, batch).loss.backward()
        optimizer.step()
        model.anneal()
    return pytest.approx(outputs(model), abs=1e-5)


def test_state_survives_a_resume_and_comes_with_the_weights(trainer, expected):
    trainer(name="a", max_steps=2, callbacks=[Anneal()]).fit(learner(), helpers.loader())
    result = trainer(name="a", epochs=2, callbacks=[Anneal()]).fit(learner(), helpers.loader())
    assert outputs(result.model) == expected
    assert outputs(rt.load_weights(Annealed(), result.path)) == expected

    def predict(model, workers=0, checkpoint=None, **fields):
        predictor = learner(model, predict_step=lambda model, batch: model(batch[0]), **fields)
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(2, 4)), 2)
        return (
            trainer(workers=workers)
            .predict(predictor, data, checkpoint=checkpoint)[-1]
            .sum()
            .item()
        )

    assert predict(Annealed, 2, result.path) == expected
    assert predict(Annealed, init=result.path) == expected
    before = outputs(own := Annealed())
    assert predict(own, checkpoint=result.path) == expected
    assert outputs(own) == before


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_state_survives_a_lost_worker(trainer, tmp_path, expected, strategy):
    callbacks = [Anneal(), Strike(tmp_path / "struck", kill, "on_step_end", step=5, rank=0)]
    settings = {"strategy": strategy, "checkpoints": None, "recovery": FREQUENT_REPLICAS}
    result = trainer(workers=2, epochs=2, callbacks=callbacks, **settings).fit(
        learner(), helpers.loader()
    )
    assert (tmp_path / "struck-0").exists()
    assert outputs(result.model) == expected


class Dated(Annealed):
    def anneal(self):
        self.gain.start += datetime.timedelta(1)


class Copying(Annealed):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["teacher"] = self.weight.detach().clone()


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (Dated, {}, r"checkpoint\['annealing'\]\[0\]\['start'\] that only pickling"),
        (Copying, {"workers": 2, "strategy": "fsdp"}, r"\['teacher'\], which has the shape of one"),
    ],
)
def test_state_that_cannot_be_restored_is_refused(trainer, model, settings, message):
    with pytest.raises(rt.ConfigError, match=message):
        trainer(callbacks=[Anneal()], **settings).fit(learner(model), helpers.loader())
