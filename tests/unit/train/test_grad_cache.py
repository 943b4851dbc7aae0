"""Losses over the global batch through `encode` (gradient caching), against the plain loop."""

import runpy

import helpers
import pytest
import torch
import torch.nn.functional as F
from cases.two_towers import (
    StatefulTowers,
    assert_error_ends_the_run,
    assert_towers_match_plain_loop,
    contrast,
    encode,
    full_step,
    make_learner,
    tower_data,
    train_towers,
)

import raytrainer as rt


@pytest.mark.parametrize(("workers", "strategy", "micro"), [(0, "ddp", 2), (3, "ddp", None)])
def test_gradient_is_that_of_the_global_batch_and_resumes(trainer, workers, strategy, micro):
    assert_towers_match_plain_loop(trainer, workers, strategy, micro)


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
    [("ddp", "train", "encode", 1)],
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


def test_row_that_must_be_detached_is_explained(trainer):
    def weighted(model, rows):
        return F.binary_cross_entropy_with_logits(rows[0], rows[0].detach().sigmoid(), rows[1])

    with pytest.raises(rt.ConfigError, match="Detach those that have none"):
        trainer().fit(
            make_learner(encode=lambda m, b: (m.left(b[0]), b[1]), step=weighted), tower_data()
        )
