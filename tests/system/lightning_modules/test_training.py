"""Tests that a module's steps, schedulers and hooks give what Lightning's `Trainer` gives."""

import copy

import helpers
import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning_oracle import (
    Classifier,
    assert_like_lightning,
    classes,
    lightning_fit,
    lightning_trainer,
)
from omegaconf import OmegaConf
from torch import nn
from torch.optim import SGD, lr_scheduler

import raytrainer as rt


def compare(trainer, module, *, workers=2, epochs=3, fields=None, oracle=None, **settings):
    """Train `module` here and under Lightning, and assert that the results are the same."""
    data = classes(), classes(13, 4, seed=1)
    expected = lightning_fit(module, *data, **{"max_epochs": epochs or -1} | (oracle or {}))
    learner = rt.from_lightning(module, **fields) if fields else module
    result = trainer(workers=workers, epochs=epochs, **settings).fit(learner, *data)
    assert_like_lightning(result, expected)
    return result, expected


@pytest.mark.parametrize("workers", [0, 3])
def test_a_module_trains_as_under_lightning(trainer, workers):
    module = Classifier()
    result, _ = compare(trainer, module, workers=workers)
    assert result.model is module
    assert rt.open_run(result.path).params == {"lr": 0.3}


@pytest.mark.parametrize(
    ("fields", "oracle", "settings"),
    [
        ({"clip_norm": 0.1}, {"gradient_clip_val": 0.1}, {}),
        ({"micro_batch_size": 3}, {}, {}),
        ({"compile": {"backend": "eager"}}, {}, {}),
        ({"grad_checkpointing": (nn.Linear,)}, {}, {}),
        ({}, {}, {"strategy": "fsdp"}),
        ({}, {}, {"strategy": "zero1"}),
        ({}, {"max_steps": 4}, {"max_steps": 4, "validate_every": rt.Every(epochs=1)}),
    ],
)
def test_further_settings_apply(trainer, fields, oracle, settings):
    if "max_steps" in settings:  # A run validates when it completes, and Lightning's does not.
        oracle |= {"check_val_every_n_epoch": None, "val_check_interval": 2}
        settings = {"max_steps": 4, "validate_every": rt.Every(steps=2)}
    compare(trainer, Classifier(), fields=fields, oracle=oracle, **settings)


def test_accumulated_batches_are_logged_one_by_one(trainer):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=False, on_epoch=True, reduce_fx="sum")
            self.log(
                "largest", loss := self.loss(batch), on_step=False, on_epoch=True, reduce_fx=max
            )
            return loss * (1 + batch_idx)

    train = classes(32)
    expected = lightning_fit(Module(), train, max_epochs=2, accumulate_grad_batches=2)
    learner = rt.from_lightning(Module(), grad_accumulation=2)
    assert_like_lightning(trainer(workers=2, epochs=2).fit(learner, train), expected)


def test_a_step_may_return_a_dict_or_none(trainer):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("seen", self.loss(batch), on_epoch=True)
            return None if batch_idx == 1 else {"loss": self.loss(batch), "other": "text"}

        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), lr=0.3)
            scheduler = lr_scheduler.ExponentialLR(optimizer, 0.8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    compare(trainer, Module())


def test_a_loss_that_changes_with_the_batchs_index_is_probed_as_it_is(trainer):
    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx == 0 else self(batch[0]).std()

    compare(trainer, Module())


class Halving:
    """A scheduler with an interface of its own, as timm's have."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def set_epoch(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.3 / 2**epoch

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def decay(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.7)


def plateau(optimizer, **options):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, **options)


FORMS = {
    "list": lambda o, _: [o],
    "two lists": lambda o, _: ([o], [decay(o)]),
    "dict": lambda o, _: {"optimizer": o, "lr_scheduler": decay(o)},
    "dicts": lambda o, _: ({"optimizer": o, "lr_scheduler": {"scheduler": decay(o)}},),
    "frequency": lambda o, _: ([o], [{"scheduler": decay(o), "interval": "step", "frequency": 2}]),
    "two schedulers": lambda o, _: ([o], [decay(o), {"scheduler": decay(o), "interval": "step"}]),
    "plateau": lambda o, _: {
        "optimizer": o,
        "lr_scheduler": plateau(o, mode="max"),
        "monitor": "val_loss",
    },
    "plateau by step": lambda o, _: (
        [o],
        [{"scheduler": plateau(o), "monitor": "train_loss", "interval": "step"}],
    ),
    "not strict": lambda o, _: ([o], [{"scheduler": plateau(o), "monitor": "x", "strict": False}]),
    "total": lambda o, t: (
        [o],
        [
            {
                "scheduler": lr_scheduler.OneCycleLR(o, 0.5, t.estimated_stepping_batches),
                "interval": "step",
            }
        ],
    ),
    "epochs": lambda o, t: ([o], [lr_scheduler.CosineAnnealingLR(o, t.max_epochs)]),
    "own interface": lambda o, _: ([o], [Halving(o)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_configure_optimizers_survives_a_resume(trainer, form):
    class Module(Classifier):
        def configure_optimizers(self):
            return FORMS[form](super().configure_optimizers(), self.trainer)

        def lr_scheduler_step(self, scheduler, metric):
            if isinstance(scheduler, Halving):
                scheduler.set_epoch(self.current_epoch + 1)
            else:
                super().lr_scheduler_step(scheduler, metric)

    stopping = trainer(name="run", epochs=4, callbacks=[helpers.stop_at(5)])
    assert stopping.fit(Module(), classes(), classes(13, 4, seed=1)).steps == 5
    compare(trainer, Module(), epochs=4, name="run")


class Observer(Classifier):
    """Notes the hooks that are called, and what its trainer tells it in each."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, hook):
        t, rate = self.trainer, self.optimizers().param_groups[0]["lr"]
        facts = t.training, t.validating, t.world_size, t.num_training_batches, t.max_steps
        self.calls.append((hook, self.current_epoch, self.global_step, self.training, rate, *facts))

    def configure_optimizers(self):
        return FORMS["two schedulers"](super().configure_optimizers(), None)


for _hook in """
    on_train_start on_train_epoch_start on_before_zero_grad on_after_backward
    on_before_optimizer_step on_train_batch_end on_validation_start on_validation_epoch_start
    on_validation_epoch_end on_validation_end on_train_epoch_end on_train_end
""".split():  # noqa: SIM905
    setattr(Observer, _hook, lambda self, *arguments, hook=_hook: self.note(hook))


@pytest.mark.parametrize("workers", [0, 2])
def test_hooks_run_in_lightnings_order_and_see_its_counters(trainer, workers):
    result, expected = compare(trainer, Observer(), workers=workers, epochs=2)
    assert result.model.calls == expected.module.calls


def test_hooks_that_change_the_training_have_their_effect(trainer):
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.scale, self.teacher = 1.0, copy.deepcopy(self.net).requires_grad_(False)

        def on_train_epoch_start(self):
            self.scale *= 0.5
            self.net[0].requires_grad_(self.current_epoch > 0)

        def on_train_batch_start(self, batch, batch_idx):
            self.smoothing = 0.02 * self.global_step

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * (2 if self.trainer.training else 1), batch[1]

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1], label_smoothing=self.smoothing)
            return loss + self.scale * F.mse_loss(logits, self.teacher(batch[0]))

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(lightning.pytorch.utilities.grad_norm(self.net[2], 2))
            optimizer.param_groups[0]["lr"] = 0.3 * min(1, (self.global_step + 1) / 4)

        def configure_gradient_clipping(
            self, optimizer, gradient_clip_val, gradient_clip_algorithm
        ):
            self.clip_gradients(optimizer, gradient_clip_val, "value")

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("twice", 2 * outputs["loss"])
            for mean, weight in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.1)

    oracle = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    compare(trainer, Module(), fields={"clip_norm": 0.05}, oracle=oracle)


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append(f"setup {stage.value}")
        self.width = 4

    def teardown(self, stage):
        self.calls.append(f"teardown {stage.value}")

    def train_dataloader(self):
        return classes()

    def val_dataloader(self):
        return [classes(13, 4, seed=1), classes(7, 4, seed=2)]

    def test_dataloader(self):
        return classes(9, 4, seed=3)

    predict_dataloader = test_dataloader

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + dataloader_idx + 1, batch[1]


class Late(Classifier):
    """Builds a layer in `setup`, from what its data module knows."""

    def setup(self, stage):
        if not hasattr(self, "shift"):
            self.shift = nn.Parameter(torch.zeros(self.trainer.datamodule.width))

    def forward(self, inputs):
        return self.net(inputs + self.shift)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch) + dataloader_idx)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def on_test_epoch_end(self):
        self.log("test_perplexity", self.trainer.callback_metrics["test_loss"].exp())

    def predict_step(self, batch, batch_idx):
        return self(batch[0]) + batch_idx


def test_a_data_module_serves_fit_evaluate_and_predict(trainer):
    expected = lightning_fit(Late(), their_data := Data(), max_epochs=2)
    module, data, runner = Late(), Data(), trainer(workers=2, epochs=2)
    assert_like_lightning(runner.fit(module, data), expected)
    (scores,) = lightning_trainer().test(expected.module, their_data, verbose=False)
    assert runner.evaluate(module, data) == pytest.approx(
        {f"test/{k}": v for k, v in scores.items()}
    )
    predictions = torch.cat(lightning_trainer().predict(expected.module, their_data))
    torch.testing.assert_close(runner.predict(module, data), predictions)
    assert data.calls == their_data.calls


def test_a_data_module_serves_a_plain_learner(trainer):
    class Plain(lightning.LightningDataModule):
        def train_dataloader(self):
            return helpers.loader()

    result = trainer().fit(helpers.learner(), Plain())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


def test_the_other_import_name_works_with_the_modules_own_loaders(trainer):
    class Module(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Classifier().net

        def training_step(self, batch):
            assert self.trainer.state.fn is pytorch_lightning.trainer.states.TrainerFn.FITTING
            self.log("train_loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return SGD(self.parameters(), lr=0.3, momentum=0.5)

        def train_dataloader(self):
            return classes()

    expected = lightning_fit(Classifier(), classes(), max_epochs=1)
    assert_like_lightning(trainer(workers=2).fit(Module()), expected)


def test_monitors_take_the_modules_names(trainer):
    stopping = rt.EarlyStopping("val_loss", mode="max", patience=1)
    runner = trainer(epochs=9, monitor="train_loss", early_stopping=stopping)
    result = runner.fit(Classifier(), classes(), classes(13, 4, seed=1))
    assert (result.status, result.epochs, result.best_epoch) == ("early_stopped", 2, 2)
    assert runner.evaluate(Classifier(), {"valid": classes(13, 4, seed=1)}) == pytest.approx(
        {"valid/val_loss": result.metrics["valid/val_loss"]}
    )


def test_the_debugging_tools_take_a_module(trainer):
    module, runner = Observer(), trainer(name="run", epochs=2)
    before = copy.deepcopy(module)
    assert runner.check(module, classes(), classes()).ok
    assert runner.find_lr(module, classes(), steps=20).losses
    helpers.assert_same_bits(module, before)
    assert module.calls == []
    runner.fit(module, classes())
    replay = runner.replay(Observer(), classes(), 5)
    assert replay.loss == pytest.approx(replay.recorded_loss)


def test_a_resume_notices_changed_code_but_not_more_epochs(trainer):
    class Changed(Classifier):
        def loss(self, batch):
            return 2 * super().loss(batch)

    Changed.__name__ = "Classifier"
    trainer(name="run", epochs=1).fit(Classifier(), classes())
    with pytest.raises(rt.ConfigError, match="loss"):
        trainer(name="run", epochs=2).fit(Changed(), classes())
    assert trainer(name="run", epochs=2).fit(Classifier(), classes()).epochs == 2


def test_hyperparameters_may_hold_an_omegaconf_tuple(trainer):
    module = Classifier()
    module.save_hyperparameters(OmegaConf.create({"lr": 0.3, "widths": (4, 6)}))
    assert rt.open_run(trainer().fit(module, classes()).path).params["widths"] == [4, 6]
