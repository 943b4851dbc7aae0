"""Tests that the ways in which people write modules give what Lightning's `Trainer` gives."""

import pytest
import scenarios
import torchmetrics as tm
from lightning_oracle import Classifier, assert_like_lightning, classes, lightning_fit
from torch import nn
from torch.nn.utils import parametrizations

import raytrainer as rt


class Aggregating(Classifier):
    """Gives its batch's loss, and not one for each sample, to metric objects."""

    def __init__(self):
        super().__init__()
        kinds = tm.MeanMetric, tm.SumMetric, tm.MaxMetric
        self.losses = nn.ModuleDict({kind.__name__: kind() for kind in kinds})
        self.weighted, self.correct, self.all = tm.MeanMetric(), tm.SumMetric(), tm.CatMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        for metric in self.losses.values():
            metric(loss)
        self.weighted.update(loss.item(), len(batch[0]))
        self.correct.update((self(batch[0]).argmax(1) == batch[1]).sum())
        self.all.update(loss.detach())
        self.log_dict(dict(self.losses), on_step=True, on_epoch=True)
        self.log_dict(
            {"weighted": self.weighted, "correct": self.correct}, False, None, False, True
        )
        return loss

    def on_train_epoch_end(self):
        self.log("spread", self.all.compute().std())


class Pretrained(Classifier):
    """Has a trained backbone in eval mode, as `from_pretrained` returns it."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(6)).eval()


class Unfreezing(Pretrained):
    """Unfreezes a layer, which stays in eval mode."""

    def on_train_epoch_start(self):
        self.net[1].requires_grad_(self.current_epoch > 0)


class Flagging(Classifier):
    """Sets flags in batches that some workers have no part of."""

    is_late = has_validated = False

    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            self.is_late = True
        return self.loss(batch) * (1 + self.is_late)

    def validation_step(self, batch, batch_idx):
        if batch_idx == 1:
            self.has_validated = True

    def on_validation_epoch_end(self):
        self.log("has_validated", float(self.has_validated))


class Sampling(Classifier):
    """Keeps the first validation batch's outputs for the hook that ends the validation."""

    def validation_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.sample = self(batch[0])

    def on_validation_epoch_end(self):
        self.log("sample", self.sample.sum())
        self.log("rate", self.optimizers().optimizer.param_groups[0]["lr"])


class Parametrized(Classifier):
    """Has layers that torch refuses to pickle."""

    def __init__(self):
        super().__init__()
        parametrizations.spectral_norm(self.net[0])
        parametrizations.weight_norm(self.net[2])


class Averaging(Classifier):
    """Moves a teacher toward its network in the step."""

    def __init__(self):
        super().__init__()
        self.teacher = Classifier().net.requires_grad_(False)
        self.teacher[0].weight.zero_()

    def training_step(self, batch, batch_idx):
        for average, weights in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            average.data.lerp_(weights.data, 0.5)
        return self.loss(batch) + (self(batch[0]) - self.teacher(batch[0])).square().mean()


def test_an_average_that_would_move_once_for_each_microbatch_is_refused(trainer):
    with pytest.raises(rt.RaytrainerError, match=r"writes to self\.teacher"):
        trainer().fit(rt.from_lightning(Averaging(), micro_batch_size=4), classes())


def test_an_average_moves_once_for_each_batch(trainer):
    expected = lightning_fit(Averaging(), classes(), max_epochs=2)
    assert_like_lightning(trainer(workers=2, epochs=2).fit(Averaging(), classes()), expected)


@pytest.mark.parametrize(
    "kind", [Aggregating, Pretrained, Unfreezing, Flagging, Sampling, Parametrized]
)
def test_a_module_trains_as_under_lightning(trainer, kind):
    module, data = kind(), (classes(18), classes(13, 4, seed=1))
    expected = lightning_fit(module, *data, max_epochs=2)
    assert_like_lightning(trainer(workers=3, epochs=2).fit(module, *data), expected)


def test_what_on_fit_start_freezes_stays_frozen_when_a_worker_is_lost(trainer, tmp_path):
    die = scenarios.dying(lambda: None, tmp_path / "died", step=3, rank=0)

    class Module(Pretrained):
        def on_fit_start(self):
            self.net[0].requires_grad_(False)
            self.net[1].train()

        def on_train_batch_start(self, batch, batch_idx):
            if not hasattr(self.logger, "values"):  # Only Lightning's logger has them.
                die()

    expected = lightning_fit(Module(), classes(), max_epochs=2)
    assert_like_lightning(trainer(workers=2, epochs=2).fit(Module(), classes()), expected)
    assert (tmp_path / "died").exists()


def test_a_step_cannot_read_what_each_validation_sets_anew(trainer):
    class Module(Sampling):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (self.sample.sum() if self.current_epoch > 1 else 0)

    with pytest.raises(rt.RaytrainerError, match=r"reads self\.sample"):
        trainer(workers=2, epochs=3).fit(Module(), classes(), classes())
