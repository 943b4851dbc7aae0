"""Losses over the global batch through `encode` (gradient caching), against the plain loop."""

import runpy

import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from cases.two_towers import (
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
from torch import nn
from torch.utils.data import DataLoader, Subset

import raytrainer as rt


@pytest.mark.parametrize("micro", [None, 2])
@scenarios.QUICK_SETUPS
def test_gradient_is_that_of_the_global_batch_and_resumes(trainer, workers, strategy, micro):
    assert_towers_match_plain_loop(trainer, workers, strategy, micro)


def test_worker_lost_while_encoding_changes_nothing(trainer, tmp_path):
    runner, dying = trainer(workers=3, epochs=2), scenarios.dying(encode, tmp_path / "died", step=5)
    runs = [
        runner.fit(make_learner(encode=e, micro_batch_size=2), tower_data())
        for e in (dying, encode)
    ]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("wrap", [lambda loader: loader, rt.WholeBatches], ids=["split", "whole"])
def test_each_accumulated_batch_has_its_own_loss(trainer, wrap):
    def accumulated(model, batches):
        sizes = [len(batch[0]) for batch in batches]
        return sum(full_step(model, b).loss * len(b[0]) for b in batches) / sum(sizes)

    result = trainer(workers=3, epochs=2).fit(
        make_learner(grad_accumulation=2), wrap(tower_data()), wrap(tower_data())
    )
    model = train_towers([list(tower_data())[:2], list(tower_data())[2:]], step=accumulated)
    helpers.assert_close(
        dict(result.model.named_parameters()), dict(model.named_parameters()), 1e-5
    )
    losses = [full_step(model.eval(), batch).loss.item() * len(batch[0]) for batch in tower_data()]
    assert result.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)


def test_shards_of_unequal_length_form_one_batch(trainer):
    samples, parts = helpers.regression(18), [range(12), range(12, 18)]
    shards = rt.Shards(lambda shard: DataLoader(Subset(samples, parts[shard.rank]), 4))
    rows = [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 16, 17], [8, 9, 10, 11]]
    result = trainer(workers=2, epochs=2).fit(make_learner(), shards, shards)
    model = train_towers([samples[indices] for indices in rows])
    helpers.assert_close(result.model, model, 1e-5)
    losses = [full_step(model, samples[indices]).loss.item() * len(indices) for indices in rows]
    assert result.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)


class StatefulTowers(Towers):
    """Has a forward pass that draws random numbers, and both reads and changes buffers."""

    def __init__(self):
        super().__init__()
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6), n_power_iterations=1)
        self.left = nn.Sequential(spectral, nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))


def test_second_forward_pass_repeats_the_first_without_side_effects(trainer):
    seeds = []

    def recording(model, batch):
        seeds.extend([] if torch.is_grad_enabled() else [torch.initial_seed()])
        rt.context().log("graphs", torch.is_grad_enabled())
        return encode(model, [batch[0].mul_(2), batch[1]])

    def in_microbatches(model, batch):
        parts = []
        for microbatch in zip(*(tensor.split(4) for tensor in batch), strict=True):
            torch.manual_seed(seeds.pop(0))
            parts.append(encode(model, [2 * microbatch[0], microbatch[1]]))
        rest = [
            torch.cat(columns) for columns in zip(*(part["rest"] for part in parts), strict=True)
        ]
        return contrast(model, {"left": torch.cat([part["left"] for part in parts]), "rest": rest})

    learner = make_learner(model=StatefulTowers, encode=recording, micro_batch_size=4)
    result = trainer(epochs=2).fit(learner, helpers.loader(16))
    helpers.assert_close(
        result.model,
        train_towers(helpers.loader(16), model=StatefulTowers, step=in_microbatches),
        1e-5,
    )
    assert (result.metrics["train/graphs"], result.warnings) == (0, [])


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


def test_predict_returns_preds_of_step_or_of_predict_step(trainer, tmp_path):
    import pyarrow.parquet as pq

    runner, model = trainer(workers=3), train_towers(epochs=0)
    expected = torch.cat([full_step(model, batch).preds for batch in tower_data()])
    torch.testing.assert_close(runner.predict(make_learner(), tower_data()), expected)
    table = pq.read_table(
        runner.predict(make_learner(), tower_data(), output=tmp_path / "out")
    ).sort_by("index")
    torch.testing.assert_close(torch.tensor(table["preds"].to_pylist()), expected)
    raw = make_learner(predict_step=lambda model, batch: batch[0])
    assert torch.equal(runner.predict(raw, tower_data()), helpers.regression(18).tensors[0])


@pytest.mark.parametrize(
    ("strategy", "split", "part", "rank"),
    [("ddp", "train", "encode", 1), ("ddp", "valid", "step", 0), ("fsdp", "train", "step", 0)],
)
def test_error_on_one_rank_does_not_hang(trainer, strategy, split, part, rank):
    assert_error_ends_the_run(trainer, strategy, split, part, rank)


def test_out_of_memory_halves_microbatches_and_keeps_the_result(trainer):
    def limited(model, batch):
        if len(batch[0]) > 2 - rt.context().rank:
            raise torch.OutOfMemoryError("out of memory")
        return encode(model, batch)

    learner = make_learner(encode=limited, micro_batch_size="auto")
    helpers.assert_close(
        trainer(workers=2, epochs=2).fit(learner, tower_data()).model, train_towers(), 1e-5
    )


def test_unrepeatable_encode_is_refused(trainer):
    def drawing(model, batch):
        generator = torch.Generator()
        generator.seed()
        return encode(model, [torch.randn(batch[0].shape, generator=generator), batch[1]])

    updated = helpers.At(1, lambda context: pytest.fail("It has updated the weights"))
    with pytest.raises(rt.ConfigError, match="encode gives other rows"):
        trainer(callbacks=[updated]).fit(
            make_learner(encode=drawing, micro_batch_size=2), tower_data()
        )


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


@pytest.mark.parametrize(
    ("bad_encode", "message"),
    [
        (lambda model, batch: (batch[0], model.log_scale), r"shape \(\) for 3 samples"),
        (lambda model, batch: batch[0].repeat(2, 1), "one row for each sample"),
        (lambda model, batch: (batch[0], ["a"] * len(batch[0])), "returned a str"),
        (lambda model, batch: batch[0][:, : len(batch[0])], "one shape"),
    ],
)
def test_output_without_a_row_for_each_sample_is_refused(trainer, bad_encode, message):
    with pytest.raises(rt.ConfigError, match=message):
        trainer().fit(make_learner(encode=bad_encode, micro_batch_size=3), tower_data())


def test_activation_memory_scales_with_the_microbatch(monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT / "benchmarks")
    measure = runpy.run_path(str(helpers.ROOT / "benchmarks/grad_cache.py"))["measure"]
    (unsplit, _), (microbatched, _), gap = measure(1024, 32, length=2)
    assert 0 < microbatched < unsplit / 4
    assert gap < 1e-5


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


def test_row_that_must_be_detached_is_explained(trainer):
    def weighted(model, rows):
        return F.binary_cross_entropy_with_logits(rows[0], rows[0].detach().sigmoid(), rows[1])

    with pytest.raises(rt.ConfigError, match="Detach those that have none"):
        trainer().fit(
            make_learner(encode=lambda m, b: (m.left(b[0]), b[1]), step=weighted), tower_data()
        )
