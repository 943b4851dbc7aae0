"""Each prediction belongs to its own sample, whatever the sampler and the `collate_fn` do.

Each sample holds its own index, which the step returns as its prediction.
"""

import json
import random
from collections import namedtuple
from types import SimpleNamespace

import helpers
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils import data as td

import raytrainer as rt

LENGTHS = [2, 4, 1, 4, 3, 3, 5, 1, 2, 2, 6, 2]
SAMPLES = [torch.full((length,), n + 1.0) for n, length in enumerate(LENGTHS)]
ALL = list(range(12))
BUT_2 = [n for n in ALL if n != 2]


class Stream(td.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def padded(samples, **options):
    return pad_sequence(samples, batch_first=True, **options)


def sample_indices(model, batch):
    """Return the index of each row's sample."""
    return batch.amax(1).long() - 1


def without(*dropped):
    return lambda samples: padded([sample for sample in samples if sample[0] - 1 not in dropped])


def with_undoing(samples):
    order = torch.tensor(list(map(len, samples))).argsort(descending=True, stable=True)
    return padded([samples[n] for n in order]), order.argsort()


def sorting_in_place(samples):
    samples.sort(key=len, reverse=True)
    return {"x": padded(samples), "lengths": torch.tensor(list(map(len, samples)))}


def flattened(samples):
    lengths = torch.tensor(list(map(len, samples)))
    return SimpleNamespace(x=torch.cat(samples), starts=lengths.cumsum(0) - lengths)


def noisy(samples):
    batch = padded(sorted(samples, key=len))
    return batch + torch.rand_like(batch) / 2


def doubled(samples):
    return padded([sample for sample in samples for _ in range(int(sample[0] - 1) % 3)])


# The collate_fn, the step, and the samples that the rows belong to.
COLLATING = {
    "pads": (padded, sample_indices, ALL),
    "drops one": (without(2), sample_indices, BUT_2),
    "drops all but one": (without(0, 1, 3), sample_indices, [2, *ALL[4:]]),
    "sorts": (sorting_in_place, lambda model, batch: sample_indices(model, batch["x"]), ALL),
    "sorts and pads on the left": (
        lambda samples: padded(sorted(samples, key=len), padding_side="left"),
        sample_indices,
        ALL,
    ),
    "sorts, and the step undoes it": (
        with_undoing,
        lambda m, b: sample_indices(m, b[0])[b[1]],
        ALL,
    ),
    "sorts and drops": (
        lambda samples: without(2)(sorted(samples, key=len)),
        sample_indices,
        BUT_2,
    ),
    "sorts with time first": (
        lambda samples: pad_sequence(sorted(samples, key=len)),
        lambda model, batch: sample_indices(model, batch.T),
        ALL,
    ),
    "sorts a list": (
        lambda samples: sorted(samples, key=len),
        lambda model, batch: [int(row[0]) - 1 for row in batch],
        ALL,
    ),
    "reverses": (lambda samples: padded(samples[::-1]), sample_indices, ALL),
    "shuffles": (lambda samples: padded(random.sample(samples, len(samples))), sample_indices, ALL),
    "sorts and adds noise": (noisy, sample_indices, ALL),
    "packs": (
        lambda samples: pack_sequence(samples, enforce_sorted=False),
        lambda model, batch: sample_indices(model, pad_packed_sequence(batch, batch_first=True)[0]),
        ALL,
    ),
    "flattens": (flattened, lambda model, batch: batch.x[batch.starts].long() - 1, ALL),
    "flattens, with a row for each token": (
        flattened,
        lambda model, batch: batch.x.long() - 1,
        [n for n in ALL for _ in range(LENGTHS[n])],
    ),
    "expands and drops": (doubled, sample_indices, [n for n in ALL for _ in range(n % 3)]),
    "gives two views": (lambda samples: padded(samples * 2), sample_indices, sorted(ALL * 2)),
}


@pytest.fixture
def predict(trainer, tmp_path_factory):
    """Give a function that returns the written rows by index, and the returned predictions."""

    def predict(data, step, workers=0, **fields):
        runner, learner = trainer(workers=workers), helpers.learner(predict_step=step, **fields)
        path = runner.predict(learner, data, output=tmp_path_factory.mktemp("out"))
        return pq.read_table(path).sort_by("index").to_pydict(), runner.predict(learner, data)

    return predict


def assert_indices(outputs, expected, order=None):
    written, returned = outputs
    assert written == {"index": sorted(expected), "preds": sorted(expected)}
    assert list(map(int, returned)) == (order or sorted(expected))


@pytest.mark.parametrize("name", COLLATING)
@pytest.mark.parametrize(("samples", "micro"), [(SAMPLES, None), (Stream(SAMPLES), 3)])
def test_indices_follow_any_collate_fn(predict, name, samples, micro):
    collate, step, expected = COLLATING[name]
    data = td.DataLoader(samples, 4, collate_fn=collate)
    assert_indices(predict(data, step, micro_batch_size=micro), expected)


@pytest.mark.parametrize(
    ("name", "processes"), [("sorts and drops", 1), ("reverses", 0), ("expands and drops", 0)]
)
def test_indices_hold_with_several_workers_and_shuffling(predict, name, processes):
    collate, step, expected = COLLATING[name]
    data = td.DataLoader(SAMPLES, 12, shuffle=True, collate_fn=collate, num_workers=processes)
    assert_indices(predict(data, step, workers=2), expected)


@pytest.mark.parametrize("name", ["pads", "sorts", "flattens", "sorts with time first"])
def test_evident_order_needs_no_extra_call_of_the_step(trainer, name):
    (collate, step, _), calls = COLLATING[name], []
    learner = helpers.learner(predict_step=lambda *arguments: calls.append(1) or step(*arguments))
    trainer().predict(learner, td.DataLoader(SAMPLES, 4, collate_fn=collate))
    assert len(calls) == 3


@pytest.mark.parametrize("micro", [None, 1])
def test_unreadable_samples_are_left_out(predict, micro):
    def collate(samples):
        present = [sample for sample in samples if sample is not None]
        return padded(present) if present else None

    samples = [None if n in (1, 4, 5, 6, 7) else sample for n, sample in enumerate(SAMPLES)]
    data = td.DataLoader(samples, 4, collate_fn=collate)
    assert_indices(predict(data, sample_indices, micro_batch_size=micro), [0, 2, 3, 8, 9, 10, 11])


@pytest.mark.parametrize("workers", [0, 2])
def test_indices_hold_with_encode(trainer, tmp_path, workers):
    def step(model, rows):
        return rt.Output(preds=rows)

    learner = helpers.learner(encode=sample_indices, valid_step=step, micro_batch_size=3)
    data = td.DataLoader(SAMPLES, 6, shuffle=True, collate_fn=COLLATING["sorts and drops"][0])
    runner = trainer(workers=workers)
    written = pq.read_table(runner.predict(learner, data, output=tmp_path / "out")).sort_by("index")
    assert_indices((written.to_pydict(), runner.predict(learner, data)), BUT_2)


def test_normalizing_collate_fn_keeps_its_batch(predict):
    def centred(samples):
        return torch.stack(samples) - torch.stack(samples).mean()

    numbers = list(torch.arange(8.0) ** 2)
    written, returned = predict(td.DataLoader(numbers, 4, collate_fn=centred), lambda _, b: b)
    expected = [*centred(numbers[:4]).tolist(), *centred(numbers[4:]).tolist()]
    assert written["preds"] == returned.tolist() == expected
    with pytest.raises(rt.ConfigError, match="cannot tell which sample"):
        predict(td.DataLoader(numbers, 4, collate_fn=lambda s: centred(s[::-1])), lambda _, b: b)


class Shuffling(td.Sampler):
    def __iter__(self):
        return iter(random.sample(ALL, 12))


class Backwards(td.Sampler):
    def __iter__(self):
        return reversed(ALL)


@pytest.mark.parametrize(
    ("options", "expected", "keeps_order"),
    [
        ({"shuffle": True}, ALL, False),
        ({"sampler": Shuffling()}, ALL, False),
        ({"sampler": td.SubsetRandomSampler([9, 3, 7, 5, 0])}, [9, 3, 7, 5, 0], False),
        ({"sampler": td.WeightedRandomSampler([0, 0, 0, 1], 6)}, [3] * 6, False),
        ({"sampler": Backwards()}, ALL[::-1], True),
        ({"sampler": torch.tensor([7, 7, 2, 11, 2])}, [7, 7, 2, 11, 2], True),
        ({"batch_size": 1, "batch_sampler": [[8, 1, 4], [0], [11, 5]]}, [8, 1, 4, 0, 11, 5], True),
        ({"batch_size": None, "sampler": [[8, 1, 4], [11, 5]]}, [8, 1, 4, 11, 5], True),
    ],
)
@pytest.mark.parametrize("prebatched", [False, True])
def test_indices_follow_any_sampler(predict, options, expected, keeps_order, prebatched):
    """In memory, an order that the user can know is kept, and a random one is undone."""
    data = td.DataLoader(td.TensorDataset(torch.arange(12)), **{"batch_size": 4, **options})
    data = rt.WholeBatches(data) if prebatched else data
    outputs = predict(data, lambda model, batch: batch[0], micro_batch_size=3)
    assert_indices(outputs, expected, expected if keeps_order else None)


def test_string_keys_of_a_sampler_are_the_index(predict):
    data = td.DataLoader({"a": 1, "b": 2, "c": 3}, 2, sampler=["c", "a"])
    assert predict(data, lambda model, batch: batch)[0] == {"index": ["a", "c"], "preds": [1, 3]}


class CustomLoader(td.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    "data",
    [
        CustomLoader(SAMPLES, 4, shuffle=True, collate_fn=padded),
        CustomLoader(SAMPLES, 4, collate_fn=without(2)),
        td.DataLoader([padded(SAMPLES[:4]), padded(SAMPLES[4:])], None, sampler=[1, 0]),
    ],
)
def test_unknown_indices_are_refused(trainer, tmp_path, data):
    with pytest.raises(rt.ConfigError, match=r"indices are unknown|have no index"):
        trainer().predict(helpers.learner(predict_step=sample_indices), data, output=tmp_path)
    assert not list(tmp_path.glob("*.parquet"))


def test_loader_subclass_that_keeps_the_order_is_accepted(predict):
    assert_indices(predict(CustomLoader(SAMPLES, 5, collate_fn=padded), sample_indices), ALL)


Pair = namedtuple("Pair", ["first", "second"])


@pytest.mark.parametrize("kind", [list, tuple, lambda heads: Pair(*heads)])
@pytest.mark.parametrize(("size", "micro"), [(2, None), (4, None), (5, 2), (4, 1)])
def test_heads_are_recognized_when_as_many_as_samples(predict, kind, size, micro):
    def step(model, batch):
        return kind([batch, batch[:, None] * torch.tensor([2, 3])])

    written, returned = predict(td.DataLoader(range(8), size), step, micro_batch_size=micro)
    assert written["index"] == list(range(8))
    assert [list(row.values()) for row in written["preds"]] == [
        [n, [2 * n, 3 * n]] for n in range(8)
    ]
    assert type(returned) is type(step(None, torch.arange(8)))
    torch.testing.assert_close(returned, step(None, torch.arange(8)))


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_item_for_each_sample_is_not_taken_for_a_head(predict, kind, size):
    def step(model, batch):
        return {"items": kind(n + torch.arange(size) * 100 for n in batch), "heads": [batch] * size}

    written, returned = predict(td.DataLoader(range(6), size, shuffle=True), step)
    expected = [[n + 100 * column for column in range(size)] for n in range(6)]
    assert written["items"] == [row.tolist() for row in returned["items"]] == expected
    assert [head.tolist() for head in returned["heads"]] == [list(range(6))] * size


def test_stacked_heads_are_not_written_as_samples(predict):
    with pytest.raises(rt.ConfigError, match="put the batch first"):
        predict(td.DataLoader(range(6), 2), lambda model, batch: torch.stack([batch, -batch]))


def test_lengths_that_vary_between_batches_give_a_list(predict):
    data = td.DataLoader(SAMPLES, 4, collate_fn=padded)
    written, returned = predict(data, lambda model, batch: {"x": batch})
    expected = [row.tolist() for batch in data for row in batch]
    assert written["x"] == [row.tolist() for row in returned["x"]] == expected


def test_step_may_squeeze_a_batch_of_one(predict):
    data = td.DataLoader(torch.arange(15).reshape(5, 3), 4, shuffle=True)
    written, returned = predict(data, lambda model, batch: batch.squeeze())
    assert written["preds"] == returned.tolist() == data.dataset.tolist()


@pytest.mark.parametrize(
    ("options", "is_right"),
    [
        ({}, True),
        ({"collate_fn": without(2)}, False),
        ({"batch_size": 1, "batch_sampler": [[3, 4], [0, 1], [9]]}, False),
    ],
)
def test_folder_indexed_by_row_number_resumes_only_if_rows_were_the_samples(
    trainer, tmp_path, options, is_right
):
    seen, fails = [], [True]

    def step(model, batch):
        if 9 in sample_indices(model, batch) and fails and fails.pop():
            raise KeyError("the first time")
        seen.extend(sample_indices(model, batch).tolist())
        return sample_indices(model, batch)

    def predict():
        data = td.DataLoader(SAMPLES, **{"batch_size": 3, "collate_fn": padded, **options})
        return trainer().predict(helpers.learner(predict_step=step), data, output=tmp_path)

    with pytest.raises(rt.TrainingError, match="the first time"):
        predict()
    progress = json.loads((tmp_path / "_progress.json").read_text())
    del progress["index"]
    (tmp_path / "_progress.json").write_text(json.dumps(progress))
    before = pq.read_table(tmp_path)
    if is_right:
        assert pq.read_table(predict()).sort_by("index")["preds"].to_pylist() == ALL
        assert seen.count(0) == 1
    else:
        with pytest.raises(rt.ConfigError, match="earlier raytrainer"):
            predict()
        assert pq.read_table(tmp_path) == before


def test_foreign_parquet_file_in_the_folder_is_kept(trainer, tmp_path):
    trainer().predict(helpers.learner(), helpers.loader(), output=tmp_path)
    (foreign := tmp_path / "part-00007-00001.parquet").write_text("mine")
    trainer().predict(helpers.learner(), helpers.loader(), output=tmp_path)
    assert foreign.read_text() == "mine"


def test_heads_of_prebatched_data_with_time_first(predict):
    batches = [(torch.arange(3).expand(5, 3) + start, torch.ones(3)) for start in (0, 3)]
    written, returned = predict(rt.WholeBatches(batches), lambda _, b: [b[0][0], -b[0][0]])
    assert written == {"index": ALL[:6], "preds": [{"0": n, "1": -n} for n in range(6)]}
    assert [head.tolist() for head in returned] == [ALL[:6], [-n for n in range(6)]]
