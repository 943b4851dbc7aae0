"""Tests that every kind of data gives each sample once, in the steps that one process takes."""

import collections
import dataclasses
import itertools

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import data as td

import raytrainer as rt


def batches(count):
    return list(helpers.loader(2 * count, 2))


def concatenate(parts):
    """Concatenate batches field by field."""
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def recording_learner(notes):
    """Return a learner on batches of sample numbers, which records (step, sample) for each."""

    def step(model, numbers):
        for number in numbers.tolist():
            notes.add(rt.context().step, number)
        return model(numbers.float()[:, None].expand(-1, 4)).mean()

    return helpers.learner(step=step)


def samples_by_step(notes):
    """Return the recorded sample numbers as one sorted list for each step."""
    steps = collections.defaultdict(list)
    for step, number in sorted(notes.rows()):
        steps[step].append(number)
    return list(steps.values())


@pytest.mark.parametrize("lengths", [(3, 5), (0, 5)])
def test_uneven_shards_take_as_many_steps_as_the_longest(trainer, tmp_path, lengths):
    everything = batches(sum(lengths))
    shards = [everything[: lengths[0]], everything[lengths[0] :]]

    def save_weights(context):
        torch.save(context.model.state_dict(), tmp_path / f"{context.rank}.pt")

    result = trainer(workers=2, callbacks=[helpers.At(5, save_weights)]).fit(
        helpers.learner(), rt.Shards(lambda shard: shards[shard.rank])
    )
    steps = [concatenate(filter(None, pair)) for pair in itertools.zip_longest(*shards)]
    assert result.steps == 5
    helpers.assert_close(result.model, helpers.plain_loop(steps))
    helpers.assert_same_bits(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))


def test_uneven_validation_shards_count_each_sample_once(trainer):
    right, wrong = torch.ones(2), torch.zeros(2)
    result = trainer(workers=2, metrics={"valid/accuracy": lambda out: out.extras.mean()}).fit(
        helpers.learner(valid_step=lambda model, batch: rt.Output(extras=batch)),
        helpers.loader(),
        rt.Shards(lambda shard: [[right], [right, wrong]][shard.rank]),
    )
    assert result.metrics["valid/accuracy"] == 4 / 6


def test_length_of_shards_is_learned_in_the_first_epoch(trainer):
    events = helpers.Events()
    trainer(epochs=2, progress=events).fit(helpers.learner(), rt.Shards(lambda _: iter(batches(3))))
    assert [(e.total, e.run_total) for e in events.of(rt.SplitStarted)] == [(None, None), (3, 6)]


def test_endless_shards_end_at_max_steps(trainer):
    endless = rt.Shards(lambda shard: itertools.cycle(batches(2)))
    result = trainer(max_steps=5, workers=2).fit(helpers.learner(), endless)
    assert (result.status, result.steps, result.epochs) == ("completed", 5, 0)
    helpers.assert_close(result.model, helpers.plain_loop((batches(2) * 3)[:5]))


class Rotating(td.Sampler):
    """Rotates its order by the epoch that `set_epoch` gives."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(6), -self.epoch).tolist())

    def __len__(self):
        return 6


class Counting(td.IterableDataset):
    """Streams 0 to 5, split among the loader's processes."""

    def __iter__(self):
        info = td.get_worker_info()
        return iter(range(info.id, 6, info.num_workers) if info else range(6))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            td.DataLoader(range(6), 4, sampler=Rotating()),
            [[0, 1, 2, 3], [4, 5], [1, 2, 3, 4], [0, 5]],
        ),
        (td.DataLoader(range(6), batch_sampler=[[5], [0, 2, 4]]), [[5], [0, 2, 4]] * 2),
        (td.DataLoader(range(6), 4, drop_last=True), [[0, 1, 2, 3]] * 2),
        (td.DataLoader(range(6), 4, num_workers=2), [[0, 1, 2, 3], [4, 5]] * 2),
        (td.DataLoader(range(3), 3, collate_fn=lambda s: 10 * torch.tensor(s)), [[0, 10, 20]] * 2),
        (td.DataLoader(Counting(), 4), [[0, 1, 2, 3], [4, 5]] * 2),
        (td.DataLoader(Counting(), 2, num_workers=2), [[0, 2], [1, 3], [4], [5]] * 2),
        (lambda: td.DataLoader(range(3), 2), [[0, 1], [2]] * 2),
    ],
    ids=["sampler", "batches", "drop", "processes", "collate", "stream", "streams", "factory"],
)
def test_dataloader_settings_are_honored(trainer, tmp_path, data, expected):
    notes = helpers.Notes(tmp_path / "notes")
    trainer(workers=2, epochs=2).fit(recording_learner(notes), data)
    assert samples_by_step(notes) == expected


def test_stream_that_differs_between_workers_is_refused(trainer):
    class PerProcess(td.IterableDataset):
        def __iter__(self):
            return iter(
                [(torch.full((4,), float(helpers.process_id() % 2**24)), torch.zeros(2))] * 4
            )

    with pytest.raises(rt.ConfigError, match="Shards"):
        trainer(workers=2).fit(helpers.learner(), td.DataLoader(PerProcess(), 2))


Pair = collections.namedtuple("Pair", "inputs targets")


@dataclasses.dataclass
class Record:
    inputs: torch.Tensor
    targets: torch.Tensor


def encoding(inputs, targets):
    from transformers import BatchEncoding

    return BatchEncoding({"inputs": inputs, "targets": targets})


@pytest.mark.parametrize("batch_class", [Pair, Record, encoding])
def test_nested_batch_keeps_its_type_and_is_weighted_by_its_samples(trainer, batch_class):
    def step(model, batch):
        return F.mse_loss(model(batch.inputs), batch.targets)

    uneven = [batch_class(*batch) for batch in helpers.loader(11, 8)]
    result = trainer().fit(
        helpers.learner(step=step, grad_accumulation=2), rt.Shards(lambda _: uneven)
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(11, 11)))


def test_batch_that_a_loader_process_cannot_pickle_is_an_error(trainer):
    data = td.DataLoader(
        helpers.regression(), 8, num_workers=1, collate_fn=lambda rows: [lambda: rows]
    )
    with pytest.raises(rt.TrainingError, match=r"(?s)cannot be sent to the training.*pickle"):
        trainer().fit(helpers.learner(), data)
