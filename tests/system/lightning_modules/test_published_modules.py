"""Tests that modules from Lightning's demos and from other libraries train unchanged.

The tests that use `on_ray` run on real Ray workers, and the others on threads.
"""

import functools

import fault_injection
import helpers
import lightning
import pytest
import pytorch_lightning
from lightning_oracle import (
    Classifier,
    assert_like_lightning,
    classes,
    lightning_fit,
    lightning_trainer,
)
from published_modules import BUILDERS
from ray import tune

import raytrainer as rt

EPOCHS = 2
ON_RAY = ["demo_transformer", "n_beats", "temporal_fusion_transformer"]
ON_THREADS = [name for name in BUILDERS if name not in (*ON_RAY, "demo_lstm")]


@pytest.fixture
def on_ray(cluster, tmp_path):
    """Return a function that builds a quiet trainer with Ray workers."""
    quiet = {"device": "cpu", "threads": 1, "loggers": [], "progress": "none"}
    return functools.partial(rt.Trainer, storage_path=tmp_path / "runs", epochs=EPOCHS, **quiet)


@pytest.mark.parametrize("name", ON_THREADS)
def test_two_workers_reach_lightnings_weights_and_logged_values(trainer, monkeypatch, name):
    module, *data = BUILDERS[name]()
    if isinstance(module, pytorch_lightning.LightningModule):
        monkeypatch.setattr(lightning, "Trainer", pytorch_lightning.Trainer)
    expected = lightning_fit(module, *data, max_epochs=EPOCHS)
    assert_like_lightning(trainer(workers=2, epochs=EPOCHS).fit(*BUILDERS[name]()), expected)


@pytest.mark.parametrize("name", ["deep_ar", "neuralforecast_mlp"])
def test_a_module_trains_with_its_own_random_defaults(trainer, name):
    assert trainer(workers=2).fit(*BUILDERS[name](random=True)).steps == 3


def test_evaluate_gives_lightnings_values(trainer):
    module, _, valid = BUILDERS["n_hits"]()
    (expected,) = lightning_trainer().validate(module, valid, verbose=False)
    scores = trainer(workers=2).evaluate(BUILDERS["n_hits"]()[0], {"valid": valid})
    assert {name: scores[f"valid/{name}"] for name in expected} == pytest.approx(expected)


def test_a_hidden_state_that_goes_from_batch_to_batch_is_refused(trainer):
    with pytest.raises(rt.ConfigError, match=r"reads self\.hidden"):
        trainer(workers=2).fit(*BUILDERS["demo_lstm"]())


@pytest.mark.parametrize("name", ON_RAY)
def test_a_killed_worker_and_a_resume_change_nothing(on_ray, pool, tmp_path, name):
    expected = lightning_fit(*BUILDERS[name](), max_epochs=EPOCHS)
    kill = fault_injection.Strike(
        tmp_path / "killed", fault_injection.kill, "on_step_end", step=2, rank=1
    )
    stopping = on_ray(name="run", workers=2, callbacks=[kill, helpers.stop_at(4)])
    assert stopping.fit(*BUILDERS[name]()).steps == 4
    assert (tmp_path / "killed-1").exists()
    assert_like_lightning(on_ray(name="run", workers=2).fit(*BUILDERS[name]()), expected)


def test_a_sweep_builds_a_module_and_a_data_module(on_ray):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return classes()

        def val_dataloader(self):
            return classes(13, 4, seed=1)

    def build(config):
        return Classifier(config["lr"]), Data()

    losses = {
        lr: lightning_fit(*build({"lr": lr}), max_epochs=EPOCHS).values["val_loss"][-1]
        for lr in (0.01, 0.3)
    }
    grid = on_ray(workers=2, monitor="val_loss").sweep(build, {"lr": tune.grid_search([*losses])})
    assert {r.config["lr"]: r.metrics["val_loss"] for r in grid} == pytest.approx(losses)
    assert grid.get_best_result().config["lr"] == min(losses, key=losses.get)
