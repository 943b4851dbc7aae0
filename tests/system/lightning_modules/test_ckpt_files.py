"""Reads and writes Lightning's `.ckpt` files. The oracle is Lightning, with the same file."""

import argparse
import copy
import datetime
import shutil
from functools import partial
from pathlib import Path

import fsspec
import helpers
import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from fault_injection import Strike, kill
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler

import raytrainer as rt

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    """Has a scheduler of each kind, and a loss that depends on the epoch and the step."""

    def build(self, width):
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch, batch_idx):
        return F.mse_loss(
            self(batch), batch[1] + 0.1 * self.current_epoch + 0.01 * self.global_step
        )

    def validation_step(self, batch, batch_idx):
        self.log("error", F.mse_loss(self(batch), batch[1]))

    def configure_optimizers(self):
        groups = [
            {"params": self.net[2].parameters(), "lr": 0.02},
            {"params": self.net[0].parameters()},
        ]
        optimizer = torch.optim.AdamW(groups, 0.05)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
        return [optimizer], [
            {"scheduler": lr_scheduler.StepLR(optimizer, 4, 0.9), "interval": "step"},
            lr_scheduler.MultiStepLR(optimizer, [2, 3], 0.7),
            {"scheduler": plateau, "monitor": "error"},
        ]


class Module(Steps, pl.LightningModule):
    def __init__(self, width=8, settings=None):
        super().__init__()
        self.save_hyperparameters()
        self.build(width)


class OldNameModule(Steps, pytorch_lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.build(width)


class Shifted(Module):
    """Keeps a number through the checkpoint hooks."""

    shift = 0.0

    def forward(self, batch):
        return super().forward(batch) + self.shift

    def on_train_epoch_end(self):
        self.shift += 0.25

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"], checkpoint["limit"] = self.shift, self.trainer.max_epochs

    def on_load_checkpoint(self, checkpoint):
        self.shift = checkpoint["shift"]


class Data(pl.LightningDataModule):
    def __init__(self, samples=22):
        super().__init__()
        self.samples = samples

    def train_dataloader(self):
        return helpers.loader(self.samples)

    def val_dataloader(self):
        return helpers.loader(10)

    def state_dict(self):
        return {"samples": self.samples}

    def load_state_dict(self, state):
        self.samples = state["samples"]


def lightning_fit(module, epochs, folder, start=None, data=None, saving=None, **settings):
    """Train with Lightning. Return its trainer, whose newest checkpoint is `folder/x.ckpt`."""
    package = pl if isinstance(module, pl.LightningModule) else pytorch_lightning
    saver = package.callbacks.ModelCheckpoint(
        folder, "x", enable_version_counter=False, **saving or {}
    )
    callbacks = [saver, *settings.pop("callbacks", ())]
    trainer = package.Trainer(
        max_epochs=epochs, accelerator="cpu", callbacks=callbacks, **QUIET, **settings
    )
    loaders = () if data else (helpers.loader(), helpers.loader(10))
    trainer.fit(module, *loaders, datamodule=data, ckpt_path=start)
    return trainer


def fit(trainer, module, **options):
    return trainer.fit(module, helpers.loader(), helpers.loader(10), **options)


def predictions(module):
    return module(helpers.regression()[:]).detach()


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    """A module that Lightning has trained for two epochs, and its file."""
    lightning_fit(module := Shifted(), 2, folder := tmp_path_factory.mktemp("ckpt"))
    return module, folder / "x.ckpt"


def plain_learner(model, **fields):
    step = lambda model, batch: rt.Output(F.mse_loss(preds := model(batch), batch[1]), preds=preds)  # noqa: E731
    return helpers.learner(model=model, **{"step": step} | fields)


@pytest.mark.parametrize("settings", [{}, {"workers": 2}, {"workers": 2, "strategy": "fsdp"}])
def test_every_argument_takes_a_file(trainer, shifted, settings):
    module, path = shifted
    check = partial(torch.testing.assert_close, expected=predictions(module))
    predict = partial(trainer(**settings).predict, data=helpers.loader())
    check(predictions(rt.load_weights(Shifted(), path)))
    before = predictions(own := Shifted())
    check(predict(own, checkpoint=path))
    torch.testing.assert_close(predictions(own), before)
    check(predict(plain_learner(Shifted, init=path)))
    frozen = {"teacher": rt.Frozen(Shifted, init=str(path))}
    teach = lambda model, batch: rt.context().frozen["teacher"](batch)  # noqa: E731
    check(predict(helpers.learner(frozen=frozen, predict_step=teach)))


def test_run_resumes_without_its_init_file(trainer, tmp_path):
    lightning_fit(Module(), 1, tmp_path)
    expected = helpers.plain_loop(
        helpers.loader(),
        model=partial(Module.load_from_checkpoint, path := tmp_path / "x.ckpt"),
        step=(learner := plain_learner(Module, init=path)).step,
        epochs=2,
    )
    trainer(name="a").fit(learner, helpers.loader())
    path.unlink()
    helpers.assert_close(trainer(name="a", epochs=2).fit(learner, helpers.loader()).model, expected)
    with pytest.raises(rt.ConfigError, match=r"x\.ckpt.*no such file"):
        trainer().fit(learner, helpers.loader())


def test_weights_load_beside_objects_in_the_hparams(tmp_path):
    config = OmegaConf.create({"a": {"b": [1, "${a.c}"], "c": 2}})
    objects = [config, argparse.Namespace(a=1), pl.utilities.AttributeDict(a=1), nn.L1Loss()]
    lightning_fit(module := Module(settings=[*objects, pd.DataFrame({"a": [1]})]), 1, tmp_path)
    helpers.assert_same_bits(rt.load_weights(Module(), tmp_path / "x.ckpt"), module)


class Larger(Module):
    def __init__(self, strict=True):
        super().__init__()
        self.extra, self.strict_loading = nn.Parameter(torch.full((2,), 3.0)), strict

    def forward(self, batch):
        return super().forward(batch) + self.extra


def test_strict_loading(trainer, shifted, caplog):
    module, path = shifted
    with pytest.raises(rt.ConfigError, match="the checkpoint has no extra"):
        rt.load_weights(Larger(), path)
    check = partial(torch.testing.assert_close, expected=predictions(module) - module.shift + 3)
    check(predictions(rt.load_weights(Larger(strict=False), path)))
    assert "has no extra, which strict_loading=False allows" in caplog.text
    learner = plain_learner(partial(Larger, strict=False), init=path)
    check(trainer().predict(learner, helpers.loader()))


class Reading(Module):
    def on_load_checkpoint(self, checkpoint):
        self.date = checkpoint["hyper_parameters"]["settings"]


def test_hook_that_keeps_an_unbuilt_object_is_refused(tmp_path):
    lightning_fit(Module(settings=datetime.date(2020, 1, 1)), 1, tmp_path)
    module = Reading()
    del module.hparams["settings"]
    with pytest.raises(rt.ConfigError, match=r"\['date'\] is a pickled datetime\.date"):
        rt.load_weights(module, tmp_path / "x.ckpt")
    assert not hasattr(module, "date")


@pytest.mark.parametrize(
    ("kind", "settings", "saving"),
    [
        (Shifted, {"workers": 2}, None),
        (Shifted, {"workers": 2, "strategy": "fsdp"}, None),
        (OldNameModule, {"workers": 2, "strategy": "zero1"}, None),
        (Module, {}, {"save_on_train_epoch_end": False}),
        (Module, {}, {"every_n_train_steps": 3}),
        (Module, {}, "after fit"),
    ],
)
def test_fit_continues_as_lightning_does(trainer, tmp_path, kind, settings, saving):
    first = lightning_fit(kind(), 2, tmp_path, saving=saving if isinstance(saving, dict) else None)
    if saving == "after fit":
        first.save_checkpoint(tmp_path / "x.ckpt")
    oracle = lightning_fit(expected := kind(), 5, tmp_path / "next", tmp_path / "x.ckpt")
    result = fit(trainer(epochs=5, **settings), kind(), resume_from=tmp_path / "x.ckpt")
    assert (result.steps, [row["epoch"] for row in result.history]) == (
        oracle.global_step,
        [3, 4, 5],
    )
    helpers.assert_close(result.model, expected, 1e-5)


def test_continued_run_survives_a_lost_worker_and_resumes_alone(trainer, tmp_path):
    lightning_fit(Shifted(), 2, tmp_path, data=Data(30))
    lightning_fit(expected := Shifted(), 5, tmp_path / "next", path := tmp_path / "x.ckpt", Data())
    strike = Strike(tmp_path / "struck", kill, "on_step_end", step=10, rank=0)
    settings = {"name": "a", "workers": 2}
    trainer(epochs=5, callbacks=[strike, helpers.stop_at(14)], **settings).fit(
        Shifted(), Data(), resume_from=path
    )
    assert (tmp_path / "struck-0").exists()
    path.unlink()
    result = trainer(epochs=5, **settings).fit(Shifted(), Data(30), resume_from=path)
    torch.testing.assert_close(predictions(result.model), predictions(expected))


class WithSGD(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD([{"params": self.net[n].parameters()} for n in (2, 0)])
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1) for _ in range(3)]


class WithOneGroup(Module):
    def configure_optimizers(self):
        optimizer = helpers.adamw(self)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1) for _ in range(3)]


class WithOneScheduler(Module):
    def configure_optimizers(self):
        optimizers, schedulers = super().configure_optimizers()
        return optimizers, schedulers[1:2]


@pytest.mark.parametrize(
    ("saved", "saving", "kind", "message"),
    [
        (Module, {"every_n_train_steps": 2}, Module, "within an epoch, after batch 2"),
        (Module, {"save_weights_only": True}, Module, "no optimizer state"),
        (
            Shifted,
            {"save_on_train_epoch_end": False},
            Shifted,
            "before the module's on_train_epoch",
        ),
        (Module, None, WithSGD, "its optimizer is no SGD"),
        (Module, None, WithOneGroup, r"groups of \[2, 2\] parameters, and AdamW has \[4\]"),
        (Module, None, WithOneScheduler, "3 schedulers, and the module has 1"),
    ],
)
def test_inexact_continuation_is_refused(trainer, tmp_path, saved, saving, kind, message):
    lightning_fit(saved(), 1, tmp_path, saving=saving)
    with pytest.raises(rt.ConfigError, match=f"(?s){message}.*rt.load_weights"):
        fit(trainer(epochs=2), kind(), resume_from=tmp_path / "x.ckpt")


def test_new_data_starts_a_new_epoch_and_callbacks_are_named(trainer, tmp_path):
    stopping = [pl.callbacks.EarlyStopping("error")]
    lightning_fit(Module(), 1, tmp_path, saving={"every_n_train_steps": 2}, callbacks=stopping)
    result = fit(trainer(epochs=1), Module(), resume_from=tmp_path / "x.ckpt", new_data=True)
    assert result.steps == 2 + 3
    assert "is not continued: EarlyStopping" in "".join(result.warnings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Shifted, {"workers": 2, "strategy": "fsdp"}),
        (OldNameModule, {"workers": 2, "strategy": "zero1"}),
    ],
)
def test_lightning_continues_from_an_export(trainer, tmp_path, kind, settings):
    lightning_fit(expected := copy.deepcopy(module := kind(6)), 5, tmp_path / "whole")
    path = fit(trainer(epochs=2, **settings), module).export(tmp_path / "out" / "x.ckpt")
    loaded = kind.load_from_checkpoint(path, weights_only=True)
    torch.testing.assert_close(predictions(loaded), predictions(module))
    saved = torch.load(path, weights_only=True)
    assert (saved["epoch"], saved["global_step"], saved.get("limit", 2)) == (1, 6, 2)
    continued = kind(6)
    assert lightning_fit(continued, 5, tmp_path / "next", path).global_step == 15
    helpers.assert_close(continued, expected, 1e-5)
    helpers.assert_close(fit(trainer(epochs=5), kind(6), resume_from=path).model, expected, 1e-5)


def test_export_takes_a_checkpoint_a_dtype_and_a_uri(trainer):
    keep = rt.Checkpoints(keep=(rt.KeepLast(2),))
    result = trainer(epochs=2, checkpoints=keep).fit(Shifted(), Data(30))
    first = rt.open_run(result.path).checkpoint(epoch=1)
    uri = result.export("fsspec+memory://exports/x.ckpt", checkpoint=first, dtype="bfloat16")
    with fsspec.open("memory://exports/x.ckpt") as stream:
        saved = torch.load(stream, weights_only=True)
    assert (saved["global_step"], saved["shift"], saved["Data"]) == (4, 0.25, {"samples": 30})
    expected = rt.load_weights(Shifted(), first).bfloat16()
    helpers.assert_same_bits(dict(saved["state_dict"]), expected)
    helpers.assert_same_bits(rt.load_weights(Shifted().bfloat16(), uri), expected)


def test_export_replaces_only_an_export_and_only_on_success(trainer, shifted, tmp_path):
    result = fit(trainer(checkpoints=None), module := Module())
    shutil.copy(shifted[1], (folder := tmp_path / "runs") / "theirs.ckpt")
    result.export(result.export(folder / "x.ckpt"))
    helpers.assert_same_bits(Module.load_from_checkpoint(folder / "x.ckpt"), module)
    assert "optimizer_states" not in torch.load(folder / "x.ckpt")
    before = helpers.file_contents(folder)
    with pytest.raises(rt.ConfigError, match="no export has written it"):
        result.export(folder / "theirs.ckpt")
    module.hparams["settings"] = lambda: None
    with pytest.raises(rt.ConfigError, match="pickling fails"):
        result.export(folder / "x.ckpt")
    assert helpers.file_contents(folder) == before


def test_pytorch_forecasting_both_ways(trainer, tmp_path, caplog):
    import pytorch_forecasting as pf

    times = np.tile(np.arange(16), 2)
    frame = pd.DataFrame({"time": times, "y": np.sin(times) + 2, "id": np.repeat(["a", "b"], 16)})
    data = pf.TimeSeriesDataSet(
        frame,
        "time",
        "y",
        ["id"],
        max_encoder_length=4,
        time_varying_unknown_reals=["y"],
        time_varying_known_reals=["time"],
        static_categoricals=["id"],
        target_normalizer=pf.GroupNormalizer(groups=["id"]),
    )
    build = partial(pf.DecoderMLP.from_dataset, data, hidden_size=4, dropout=0.0, norm=False)
    loader = data.to_dataloader(train=False, batch_size=8)
    first = pl.Trainer(max_epochs=1, default_root_dir=tmp_path, accelerator="cpu", **QUIET)
    first.fit(module := build(), loader, loader)
    path = first.checkpoint_callback.best_model_path
    helpers.assert_same_bits(loaded := rt.load_weights(build(), path), module)
    assert loaded.dataset_parameters["target_normalizer"] is data.target_normalizer

    second = pl.Trainer(max_epochs=3, default_root_dir=tmp_path, accelerator="cpu", **QUIET)
    second.fit(expected := build(), loader, loader, ckpt_path=path, weights_only=False)
    trainer(name="a", epochs=2).fit(build(), loader, loader, resume_from=path)
    result = trainer(name="a", epochs=3).fit(build(), loader, loader)
    exported = pf.DecoderMLP.load_from_checkpoint(
        result.export(tmp_path / "x.ckpt"), weights_only=False
    )
    helpers.assert_close(exported, expected, 1e-5)
    assert exported.dataset_parameters.keys() == expected.dataset_parameters.keys()
    assert "keeps its own" not in caplog.text


def test_loss_scale_is_continued(trainer, shifted, tmp_path):
    saved = torch.load(shifted[1]) | {"MixedPrecision": {"scale": 2.0**40, "_growth_tracker": 0}}
    torch.save(saved, path := tmp_path / "x.ckpt")
    learner = rt.from_lightning(Shifted(), precision="fp16")
    result = fit(trainer(epochs=9), learner, resume_from=path)
    assert f"the loss scale is {2.0**39:g}" in (Path(result.path) / "experiment.log").read_text()


class NumPyRate(Shifted):
    def configure_optimizers(self):
        optimizer = helpers.adamw(self)
        return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 5))]


def test_export_of_a_run_that_max_steps_has_ended(trainer, tmp_path):
    first = lightning_fit(copy.deepcopy(module := NumPyRate()), -1, tmp_path, max_steps=4)
    first.save_checkpoint(theirs := tmp_path / "theirs.ckpt")
    with torch.serialization.safe_globals(
        [np.float64(0).__reduce__()[0], np.dtype, np.dtypes.Float64DType]
    ):
        lightning_fit(expected := NumPyRate(), 3, tmp_path / "a", theirs)
    ours = fit(trainer(max_steps=4), module).export(tmp_path / "ours.ckpt")
    NumPyRate.load_from_checkpoint(ours, weights_only=True)
    lightning_fit(continued := NumPyRate(), 3, tmp_path / "b", ours)
    torch.testing.assert_close(predictions(continued), predictions(expected))
