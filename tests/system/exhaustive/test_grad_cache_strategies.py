"""Gradient caching under each strategy and in rare cases, against the plain loop.

The representative cases are in tests/unit/train/test_grad_cache.py.
"""

import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from cases.two_towers import (
    StatefulTowers,
    Towers,
    assert_error_ends_the_run,
    assert_towers_match_plain_loop,
    contrast,
    encode,
    full_step,
    make_learner,
    tower_data,
    train_towers,
)
from torch.utils.data import DataLoader, Subset

import raytrainer as rt


@pytest.mark.parametrize("micro", [None, 2])
@scenarios.OTHER_SETUPS
def test_gradient_is_that_of_the_global_batch_and_resumes(trainer, workers, strategy, micro):
    assert_towers_match_plain_loop(trainer, workers, strategy, micro)


@pytest.mark.parametrize(("workers", "micro"), [(0, None), (3, 2)])
def test_gradient_is_that_of_the_global_batch_on_other_worker_counts(trainer, workers, micro):
    assert_towers_match_plain_loop(trainer, workers, "ddp", micro)


@pytest.mark.parametrize(
    ("strategy", "split", "part", "rank"),
    [
        ("ddp", "train", "step", 0),
        ("ddp", "valid", "encode", 1),
        ("ddp", "valid", "step", 0),
        ("fsdp", "train", "encode", 1),
        ("fsdp", "train", "step", 0),
        ("fsdp", "valid", "encode", 1),
        ("fsdp", "valid", "step", 0),
    ],
)
def test_error_on_one_rank_does_not_hang(trainer, strategy, split, part, rank):
    assert_error_ends_the_run(trainer, strategy, split, part, rank)


def test_worker_lost_while_encoding_changes_nothing(trainer, tmp_path):
    runner, dying = trainer(workers=3, epochs=2), scenarios.dying(encode, tmp_path / "died", step=5)
    runs = [
        runner.fit(make_learner(encode=e, micro_batch_size=2), tower_data())
        for e in (dying, encode)
    ]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


def test_shards_of_unequal_length_form_one_batch(trainer):
    samples, parts = helpers.regression(18), [range(12), range(12, 18)]
    shards = rt.Shards(lambda shard: DataLoader(Subset(samples, parts[shard.rank]), 4))
    rows = [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 16, 17], [8, 9, 10, 11]]
    result = trainer(workers=2, epochs=2).fit(make_learner(), shards, shards)
    model = train_towers([samples[indices] for indices in rows])
    helpers.assert_close(result.model, model, 1e-5)
    losses = [full_step(model, samples[indices]).loss.item() * len(indices) for indices in rows]
    assert result.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)


def test_deterministic_gives_the_same_bits_on_any_worker_count(trainer):
    learner = make_learner(model=StatefulTowers, micro_batch_size=2, grad_accumulation=2)
    single, *others = (
        trainer(workers=n, deterministic=True).fit(learner, tower_data()) for n in (0, 2, 3)
    )
    for other in others:
        scenarios.assert_same_run(other, single)


def test_each_phase_encodes_with_the_latest_weights(trainer):
    parts = [lambda model: helpers.sgd(model.head), lambda model: helpers.sgd(model.left)]
    phases = [rt.Phase(str(n), contrast, part) for n, part in enumerate(parts)]
    torch.manual_seed(0)
    model = Towers()
    optimizers = [part(model) for part in parts]
    for batch in tower_data():
        for optimizer in optimizers:
            model.zero_grad()
            full_step(model, batch).loss.backward()
            optimizer.step()
    learner = rt.Learner(model=Towers, encode=encode, phases=phases, micro_batch_size=3)
    helpers.assert_close(trainer(workers=2).fit(learner, tower_data()).model, model, 1e-5)


def test_encode_with_its_own_generator_gets_the_right_gradient(trainer):
    generator, draws = torch.Generator().manual_seed(0), {}

    def drawing(model, batch):
        noise = torch.randn(batch[0].shape, generator=generator)
        for row, drawn in zip(batch[0].tolist(), noise, strict=True):
            draws[tuple(row)] = drawn  # The probe comes first.
        return encode(model, [batch[0] + noise, batch[1]])

    def repeating(model, batch):
        noise = torch.stack([draws[tuple(row)] for row in batch[0].tolist()])
        return encode(model, [batch[0] + noise, batch[1]])

    result = trainer().fit(make_learner(encode=drawing, micro_batch_size=2), tower_data())
    helpers.assert_close(
        result.model, trainer().fit(make_learner(encode=repeating), tower_data()).model, 1e-5
    )
    assert result.warnings == []


def test_encoded_rows_are_joined_by_key_in_any_order(trainer):
    def shuffled(model, batch):
        rows = {"left": model.left(batch[0]), "right": model.right(batch[1])}
        return dict(sorted(rows.items(), reverse=bool(batch[0][0, 0] > 0)))

    def step(model, rows):
        return F.cross_entropy(rows["left"] @ rows["right"].T, torch.arange(len(rows["left"])))

    learner = make_learner(encode=shuffled, step=step, micro_batch_size=2)
    expected = train_towers(
        step=lambda model, batch: rt.Output(step(model, shuffled(model, batch)))
    )
    helpers.assert_close(
        trainer(workers=2, epochs=2).fit(learner, tower_data()).model, expected, 1e-5
    )

    def renamed(model, batch):
        return {"left" if batch[0][0, 0] > 0 else "right": model.left(batch[0])}

    with pytest.raises(rt.ConfigError, match=r"\['left'\].*\['right'\]|\['right'\].*\['left'\]"):
        trainer().fit(make_learner(encode=renamed, step=step, micro_batch_size=2), tower_data())
