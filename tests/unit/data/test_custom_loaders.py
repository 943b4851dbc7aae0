"""Tests custom loaders, samplers and streams. The oracle is the plain loop."""

import os

import helpers
import numpy as np
import pytest
import torch
from cases.custom_loaders import (
    QUICK_SOURCES,
    assert_in_place_shuffle_resumes,
    assert_resumes_like_the_plain_loop,
)
from custom_objects import Counting, Rows, Scaled
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import raytrainer as rt


@pytest.mark.parametrize("workers", [0, 2])
def test_overridden_iter_is_called(trainer, workers):
    data = Scaled(helpers.regression(), 8)
    result = trainer(workers=workers, epochs=2).fit(helpers.learner(), data, data)
    expected = helpers.plain_loop(data, epochs=2)
    helpers.assert_close(result.model, expected)
    full_batch = next(iter(Scaled(helpers.regression(), 22)))
    assert result.metrics["valid/loss"] == pytest.approx(
        helpers.mse(expected, full_batch).loss.item()
    )
    assert result.warnings == []


def test_batch_that_the_loader_reshapes_is_not_split(trainer):
    class Transposed(DataLoader):
        def __iter__(self):
            return ((inputs.T, targets) for inputs, targets in super().__iter__())

    def step(model, batch):
        return rt.Output(helpers.mse(model, (batch[0].T, batch[1])).loss, weight=len(batch[1]))

    result = trainer().fit(
        helpers.learner(step=step, micro_batch_size=3), Transposed(helpers.regression(), 8)
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))


@pytest.mark.parametrize("kind", QUICK_SOURCES)
def test_stateful_data_resumes_like_the_plain_loop(trainer, kind):
    assert_resumes_like_the_plain_loop(trainer, kind)


@pytest.mark.parametrize("samples", [22], ids=["saved"])
def test_sampler_that_shuffles_in_place_resumes(trainer, samples):
    assert_in_place_shuffle_resumes(trainer, samples)


def test_replacement_worker_restores_the_samplers_position(trainer, tmp_path):
    die = helpers.At(5, lambda context: helpers.once(tmp_path / "died") and os._exit(1), rank=1)

    def data():
        return DataLoader(helpers.regression(), 8, sampler=Counting(22))

    result = trainer(workers=2, epochs=3, callbacks=[die]).fit(helpers.learner(), data())
    assert (tmp_path / "died").exists()
    helpers.assert_close(result.model, helpers.plain_loop(data(), epochs=3))


def test_sampler_keeps_its_own_generator_unchanged(trainer):
    generator = torch.Generator().manual_seed(3)
    before, data = generator.get_state(), helpers.loader(shuffle=True, generator=generator)
    trainer(max_steps=2).fit(helpers.learner(), data)
    assert data.sampler.generator is generator
    assert torch.equal(generator.get_state(), before)


@pytest.mark.parametrize("wrapped", [False, True])
def test_validation_leaves_a_shared_dataset_at_the_training_epoch(trainer, wrapped):
    class ReturnsEpoch(Dataset):
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.epoch

    class View(ReturnsEpoch):
        def __init__(self, base):
            self.base = base

        def set_epoch(self, epoch):
            self.base.epoch = epoch

        def __getitem__(self, index):
            return self.base[index]

    def step(model, batch):
        seen.extend(batch.tolist() if model.training else ())
        return model.weight.sum()

    seen, base = [], ReturnsEpoch()
    train, valid = (DataLoader(View(base) if wrapped else base, 1) for _ in range(2))
    trainer(epochs=2, validate_every=rt.Every(steps=2)).fit(
        helpers.learner(step=step), train, valid
    )
    assert seen == [0] * 4 + [1] * 4


@pytest.mark.parametrize("wrap", [lambda s: rt.Shards(lambda _: s), lambda s: DataLoader(s, None)])
def test_source_may_reuse_one_tensor_for_all_batches(trainer, wrap):
    class Refilled(IterableDataset):
        def __iter__(self):
            inputs, targets = torch.empty(4, 4), torch.empty(4, 2)
            for batch in helpers.loader(24, 4):
                yield inputs.copy_(batch[0]), targets.copy_(batch[1])

    result = trainer().fit(helpers.learner(grad_accumulation=2), wrap(Refilled()))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(24, 8)))


class Keyed(Rows):
    """Saves its position under `key`, and negates its inputs if `flip` is set."""

    def __init__(self, key, flip):
        super().__init__()
        self.key, self.flip = key, flip

    def __iter__(self):
        return ((-x, y) if self.flip else (x, y) for x, y in super().__iter__())

    def state_dict(self):
        return {self.key: self.next}

    def load_state_dict(self, state):
        self.next = state[self.key]


@pytest.mark.parametrize("key", ["a", "b"])
def test_branch_on_another_stream_needs_new_data(trainer, tmp_path, key):
    first = trainer(name="a", max_steps=2).fit(helpers.learner(), DataLoader(Keyed("a", False), 4))
    branch = trainer(name="b")
    with pytest.raises(rt.ConfigError, match="new_data=True"):
        branch.fit(helpers.learner(), DataLoader(Keyed(key, True), 4), resume_from=first.path)
    other = DataLoader(Keyed(key, True), 8)
    result = branch.fit(helpers.learner(), other, resume_from=first.path, new_data=True)
    assert result.steps == 5
    helpers.assert_close(
        result.model, helpers.plain_loop([*list(helpers.loader(22, 4))[:2], *other])
    )


def test_resume_on_another_stream_needs_exact_streams_false(trainer):
    trainer(name="r", max_steps=2).fit(helpers.learner(), DataLoader(Keyed("a", False), 4))
    with pytest.raises(rt.ConfigError, match="does not give the batches"):
        trainer(name="r").fit(helpers.learner(), DataLoader(Keyed("a", True), 4))
    lenient = trainer(name="r", recovery=rt.Recovery(exact_streams=False))
    (warning,) = lenient.fit(helpers.learner(), DataLoader(Keyed("a", True), 4)).warnings
    assert "lost or repeated" in warning


def test_unrepeatable_stream_resumes_only_with_exact_streams_false(trainer):
    def noise(shard):
        draws = np.random.default_rng().random((5, 4, 6), np.float32)
        return [batch.split([4, 2], 1) for batch in torch.from_numpy(draws)]

    trainer(name="r", max_steps=2).fit(helpers.learner(), rt.Shards(noise))
    with pytest.raises(rt.ConfigError, match="exact_streams=False"):
        trainer(name="r").fit(helpers.learner(), rt.Shards(noise))
    lenient = trainer(name="r", recovery=rt.Recovery(exact_streams=False))
    result = lenient.fit(helpers.learner(), rt.Shards(noise))
    assert result.steps == 5
    assert "may repeat some samples" in result.warnings[0]


def test_stream_that_a_callback_changes_resumes_exactly(trainer):
    class Curriculum(helpers.Counter):
        def __init__(self, stream):
            super().__init__()
            self.stream = stream

        def on_step_end(self, context):
            self.load_state_dict({"steps": context.step})

        def load_state_dict(self, state):
            self.steps, self.stream.scale = state["steps"], 1 + state["steps"] / 10

    class Steered(IterableDataset):
        scale = 1

        def __iter__(self):
            return ((x * self.scale, y) for x, y in helpers.loader(24, 4))

    def fit(name, *more):
        stream = Steered()
        settings = {"name": name, "epochs": 2, "callbacks": [Curriculum(stream), *more]}
        return trainer(**settings).fit(helpers.learner(), DataLoader(stream, None))

    fit("broken", helpers.stop_at(9))
    helpers.assert_same_bits(fit("broken").model, fit("unbroken").model)


def test_whole_batches_are_never_split(trainer):
    def centred(model, batch):
        return helpers.mse(model, (batch[0] - batch[0].mean(0), batch[1]))

    learner = helpers.learner(step=centred, grad_accumulation=2, micro_batch_size=1)
    result = trainer(workers=2).fit(learner, rt.WholeBatches(helpers.loader(24, 4)))
    steps = [
        (torch.cat([x - x.mean(0) for x in inputs.split(4)]), y)
        for inputs, y in helpers.loader(24, 8)
    ]
    helpers.assert_close(result.model, helpers.plain_loop(steps))


@pytest.mark.parametrize("when_empty", ["raises", "None"])
@pytest.mark.parametrize("settings", [{"workers": 2}, {"deterministic": True}])
def test_loss_weight_counts_only_the_samples_that_collate_fn_keeps(trainer, when_empty, settings):
    rows = [None if n in (0, 4, 5, 9) else row for n, row in enumerate(helpers.regression(16))]

    def collate(samples):
        readable = [sample for sample in samples if sample is not None]
        return default_collate(readable) if readable or when_empty == "raises" else None

    data = DataLoader(rows, 8, collate_fn=collate)
    result = trainer(**settings).fit(helpers.learner(micro_batch_size=2), data)
    helpers.assert_close(result.model, helpers.plain_loop(data))


def test_time_first_collate_fn_is_not_taken_to_drop_samples(trainer):
    def step(model, batch):
        return helpers.mse(model, (batch[:4].T, batch[4:].T))

    data = helpers.loader(27, 27, collate_fn=lambda rows: torch.cat(default_collate(rows), 1).T)
    result = trainer().fit(helpers.learner(step=step, micro_batch_size=14), data)
    helpers.assert_close(result.model, helpers.plain_loop(data, step=step))


@pytest.mark.parametrize("settings", [{"workers": 2}, {"deterministic": True}])
def test_batch_norm_gets_no_microbatch_of_one_sample(trainer, settings):
    def model():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def step(model, batch):
        output = helpers.mse(model, batch)
        rt.context().log("samples", len(batch[0]))
        return output

    learner = helpers.learner(model=model, step=step, micro_batch_size=2, batch_scope="local")
    result = trainer(epochs=2, **settings).fit(learner, helpers.loader(19))
    assert result.steps == 6
    assert result.metrics["train/samples"] == pytest.approx((16 * 2 + 3 * 3) / 19)
    with pytest.raises(rt.TrainingError, match="more than 1 value"):  # As in the plain loop.
        trainer(**settings).fit(learner, helpers.loader(17))
