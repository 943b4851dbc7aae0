"""Tests the kinds of loaders that Lightning accepts besides a single `DataLoader`."""

import helpers
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from lightning_oracle import Classifier, assert_like_lightning, classes, lightning_fit
from torch.utils.data import DataLoader, Sampler, default_collate

import raytrainer as rt


class Joint(Classifier):
    """Trains on the sum of the losses of a list or a dict of batches."""

    def loss(self, batch):
        parts = batch.values() if isinstance(batch, dict) else batch
        return sum(Classifier.loss(self, part) for part in parts if part is not None)

    def on_train_epoch_end(self):
        self.log("batches", self.trainer.num_training_batches)


class Rotating(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 22

    def __iter__(self):
        return ((index + 3 * self.epoch) % 22 for index in range(22))


class Batches:
    """Is an iterable of batches that is no `DataLoader`."""

    def __iter__(self):
        return iter(list(classes()))


def pair(batch_size=8):
    return [classes(30), classes(16, batch_size, seed=1)]


SEVERAL = {
    "list": pair,
    "dict": lambda: dict(zip("ab", pair(), strict=True)),
    "two batch sizes": lambda: pair(5),
    "set_epoch": lambda: [classes(), DataLoader(classes().dataset, 8, sampler=Rotating())],
    "min_size": lambda: CombinedLoader(pair(), "min_size"),
    "max_size": lambda: CombinedLoader(pair(), "max_size"),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_loaders_are_combined_as_by_lightning_through_a_resume(trainer, form):
    def data():
        return SEVERAL[form](), CombinedLoader(pair(), "max_size_cycle")

    expected = lightning_fit(Joint(), *data(), max_epochs=3)
    trainer(name="run", workers=3, epochs=3, callbacks=[helpers.stop_at(5)]).fit(Joint(), *data())
    assert_like_lightning(trainer(name="run", workers=2, epochs=3).fit(Joint(), *data()), expected)


def test_combined_batches_of_one_size_are_split_over_the_workers(trainer):
    class Halved(Joint):
        def on_train_batch_start(self, batch, batch_idx):
            assert rt.context().is_trial or len(batch[1][0]) == 4

    assert trainer(workers=2).fit(Halved(), [classes(16), classes(16)]).steps == 2


def test_shuffled_loaders_give_the_same_on_any_number_of_workers(trainer):
    def fit(*callbacks, **settings):
        loaders = [DataLoader(part.dataset, 8, shuffle=True) for part in pair()]
        return trainer(epochs=3, callbacks=callbacks, **settings).fit(Joint(), loaders).model

    fit(helpers.stop_at(7), name="run", workers=3)
    helpers.assert_close(fit(name="run", workers=2), fit(workers=0))


def test_a_plain_iterable_and_a_sequential_combination_serve_as_loaders(trainer):
    def data():
        return Batches(), CombinedLoader({"a": Batches(), "b": classes(9, seed=2)}, "sequential")

    class Module(Classifier):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_loss", self.loss(batch))

    expected = lightning_fit(Module(), *data(), max_epochs=2)
    assert_like_lightning(trainer(workers=2, epochs=2).fit(Module(), *data()), expected)


def test_an_epochs_mean_is_weighted_by_the_length_of_the_batchs_first_tensor(trainer):
    def with_tokens(samples):
        inputs, labels = default_collate(samples)
        return torch.zeros(int(labels.sum()) + len(labels)), inputs, labels

    class Module(Classifier):
        def loss(self, batch):
            self.log(f"mean_{self.training}", batch[1].mean(), on_step=False, on_epoch=True)
            return super().loss(batch[1:])

    data = [DataLoader(classes().dataset, 8, collate_fn=with_tokens)] * 2
    expected = lightning_fit(Module(), *data, max_epochs=1)
    assert_like_lightning(trainer(workers=2).fit(Module(), *data), expected)
