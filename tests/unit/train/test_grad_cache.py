"""Losses over the whole batch."""

import runpy

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

import raytrainer as rt


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = block_models.Net(), nn.Linear(2, 2)
        self.head, self.heat = nn.Linear(2, 2), nn.Parameter(torch.tensor(0.5))  # Only the step's.
        self.register_buffer("batches", torch.zeros(()))


def encode(model, batch):
    return {"left": model.left(batch[0]), "rest": (model.right(batch[1]), batch[1].sum(1) > 0)}


def contrast(model, encoded):
    right, signs = encoded["rest"]
    model.batches += model.training
    logits = F.normalize(model.head(encoded["left"])) @ F.normalize(right).T * model.heat.exp()
    loss = F.cross_entropy(logits, torch.arange(len(logits))) + logits[:, 0].mul(signs).mean()
    return rt.Output(loss, preds=logits.diagonal().softmax(0))


def whole_step(model, batch):
    return contrast(model, encode(model, batch))


def learner(**overrides):
    return helpers.learner(**{"model": Towers, "encode": encode, "step": contrast, **overrides})


def data():
    return helpers.loader(18)  # The last batch leaves a third worker idle.


def plain_loop(batches=None, **overrides):
    parts = {"model": Towers, "step": whole_step, "epochs": 2}
    return helpers.plain_loop(batches or data(), **parts | overrides)


@pytest.mark.parametrize("micro", [None, 2])
@scenarios.PLACES
def test_the_gradient_is_the_whole_batchs_also_through_a_resume(trainer, workers, strategy, micro):
    settings = {"workers": workers, "strategy": strategy, "epochs": 2}
    arguments = learner(micro_batch_size=micro), data(), data()
    whole, model = trainer(**settings).fit(*arguments), plain_loop()
    helpers.assert_close(whole.model, model, 1e-5)
    losses = [whole_step(model.eval(), batch).loss.item() * len(batch[0]) for batch in data()]
    assert whole.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)
    assert whole.warnings == []
    if micro:
        scenarios.assert_same_run(scenarios.resumed(trainer, *arguments, stop=4, **settings), whole)


def test_a_worker_lost_while_it_encodes_changes_nothing(trainer, tmp_path):
    own, dying = trainer(workers=3, epochs=2), scenarios.dying(encode, tmp_path / "died", step=5)
    runs = [own.fit(learner(encode=e, micro_batch_size=2), data()) for e in (dying, encode)]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("wrap", [lambda loader: loader, rt.WholeBatches], ids=["cut", "whole"])
def test_each_accumulated_batch_is_a_loss_of_its_own(trainer, wrap):
    def both(model, batches):
        sizes = [len(batch[0]) for batch in batches]
        return sum(whole_step(model, b).loss * len(b[0]) for b in batches) / sum(sizes)

    result = trainer(workers=3, epochs=2).fit(
        learner(grad_accumulation=2), wrap(data()), wrap(data())
    )
    model = plain_loop([list(data())[:2], list(data())[2:]], step=both)
    helpers.assert_close(
        dict(result.model.named_parameters()), dict(model.named_parameters()), 1e-5
    )
    losses = [whole_step(model.eval(), batch).loss.item() * len(batch[0]) for batch in data()]
    assert result.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)


def test_shards_of_unequal_length_make_one_batch(trainer):
    samples, parts = helpers.regression(18), [range(12), range(12, 18)]
    shards = rt.Shards(lambda shard: DataLoader(Subset(samples, parts[shard.rank]), 4))
    rows = [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 16, 17], [8, 9, 10, 11]]
    result = trainer(workers=2, epochs=2).fit(learner(), shards, shards)
    model = plain_loop([samples[each] for each in rows])
    helpers.assert_close(result.model, model, 1e-5)
    losses = [whole_step(model, samples[each]).loss.item() * len(each) for each in rows]
    assert result.metrics["valid/loss"] == pytest.approx(sum(losses) / 18, rel=1e-5)


class Restless(Towers):
    """Its forward pass draws, counts, and depends on a buffer that it changes."""

    def __init__(self):
        super().__init__()
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6), n_power_iterations=1)
        self.left = nn.Sequential(spectral, nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))


def test_the_second_pass_repeats_the_first_and_counts_for_nothing(trainer):
    seeds = []

    def noting(model, batch):
        seeds.extend([] if torch.is_grad_enabled() else [torch.initial_seed()])
        rt.context().log("graphs", torch.is_grad_enabled())
        return encode(model, [batch[0].mul_(2), batch[1]])

    def in_pieces(model, batch):
        parts = []
        for piece in zip(*(each.split(4) for each in batch), strict=True):
            torch.manual_seed(seeds.pop(0))
            parts.append(encode(model, [2 * piece[0], piece[1]]))
        rest = [torch.cat(each) for each in zip(*(part["rest"] for part in parts), strict=True)]
        return contrast(model, {"left": torch.cat([part["left"] for part in parts]), "rest": rest})

    given = learner(model=Restless, encode=noting, micro_batch_size=4)
    result = trainer(epochs=2).fit(given, helpers.loader(16))
    helpers.assert_close(
        result.model, plain_loop(helpers.loader(16), model=Restless, step=in_pieces), 1e-5
    )
    assert (result.metrics["train/graphs"], result.warnings) == (0, [])


def test_deterministic_gives_the_same_bits_on_any_workers(trainer):
    given = learner(model=Restless, micro_batch_size=2, grad_accumulation=2)
    one, *others = (trainer(workers=n, deterministic=True).fit(given, data()) for n in (0, 2, 3))
    for other in others:
        scenarios.assert_same_run(other, one)


def test_phases_each_encode_on_the_weights_before_them(trainer):
    parts = [lambda model: helpers.sgd(model.head), lambda model: helpers.sgd(model.left)]
    phases = [rt.Phase(str(n), contrast, part) for n, part in enumerate(parts)]
    torch.manual_seed(0)
    model = Towers()
    optimizers = [part(model) for part in parts]
    for batch in data():
        for optimizer in optimizers:
            model.zero_grad()
            whole_step(model, batch).loss.backward()
            optimizer.step()
    given = rt.Learner(model=Towers, encode=encode, phases=phases, micro_batch_size=3)
    helpers.assert_close(trainer(workers=2).fit(given, data()).model, model, 1e-5)


def test_predict_gives_the_steps_preds_or_a_predict_steps_own(trainer, tmp_path):
    import pyarrow.parquet as pq

    own, model = trainer(workers=3), plain_loop(epochs=0)
    expected = torch.cat([whole_step(model, batch).preds for batch in data()])
    torch.testing.assert_close(own.predict(learner(), data()), expected)
    table = pq.read_table(own.predict(learner(), data(), output=tmp_path / "out")).sort_by("index")
    torch.testing.assert_close(torch.tensor(table["preds"].to_pylist()), expected)
    raw = learner(predict_step=lambda model, batch: batch[0])
    assert torch.equal(own.predict(raw, data()), helpers.regression(18).tensors[0])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("split", ["train", "valid"])
@pytest.mark.parametrize(("part", "rank"), [("encode", 1), ("step", 0)])
def test_an_error_on_one_worker_hangs_nobody(trainer, strategy, split, part, rank):
    def failing(model, batch):
        context = rt.context()
        assert (context.split, context.rank, context.step) != (split, rank, 3), "on purpose"
        return getattr(learner(), part)(model, batch)

    with pytest.raises(rt.TrainingError, match="on purpose"):
        trainer(workers=2, strategy=strategy).fit(learner(**{part: failing}), data(), data())


def test_running_out_of_memory_halves_the_pieces_and_changes_nothing(trainer):
    def hungry(model, batch):
        if len(batch[0]) > 2 - rt.context().rank:
            raise torch.OutOfMemoryError("out of memory")
        return encode(model, batch)

    given = learner(encode=hungry, micro_batch_size="auto")
    helpers.assert_close(trainer(workers=2, epochs=2).fit(given, data()).model, plain_loop(), 1e-5)


def test_an_encode_that_does_not_repeat_is_refused(trainer):
    def drawing(model, batch):
        generator = torch.Generator()
        generator.seed()
        return encode(model, [torch.randn(batch[0].shape, generator=generator), batch[1]])

    updated = helpers.At(1, lambda context: pytest.fail("It has updated the weights"))
    with pytest.raises(rt.ConfigError, match="encode gives other rows"):
        trainer(callbacks=[updated]).fit(learner(encode=drawing, micro_batch_size=2), data())


def test_an_encode_with_its_own_generator_gets_the_gradient_of_its_loss(trainer):
    generator, draws = torch.Generator().manual_seed(0), {}

    def drawing(model, batch):
        noise = torch.randn(batch[0].shape, generator=generator)
        for row, drawn in zip(batch[0].tolist(), noise, strict=True):
            draws[tuple(row)] = drawn  # The probe comes first.
        return encode(model, [batch[0] + noise, batch[1]])

    def repeating(model, batch):
        noise = torch.stack([draws[tuple(row)] for row in batch[0].tolist()])
        return encode(model, [batch[0] + noise, batch[1]])

    result = trainer().fit(learner(encode=drawing, micro_batch_size=2), data())
    helpers.assert_close(result.model, trainer().fit(learner(encode=repeating), data()).model, 1e-5)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda model, batch: (batch[0], model.heat), r"shape \(\) for 3 samples"),
        (lambda model, batch: batch[0].repeat(2, 1), "one row for each sample"),
        (lambda model, batch: (batch[0], ["a"] * len(batch[0])), "returned a str"),
        (lambda model, batch: batch[0][:, : len(batch[0])], "one shape"),
    ],
)
def test_what_has_no_row_for_each_sample_is_refused(trainer, given, words):
    with pytest.raises(rt.ConfigError, match=words):
        trainer().fit(learner(encode=given, micro_batch_size=3), data())


def test_memory_follows_the_piece(monkeypatch):
    monkeypatch.syspath_prepend(helpers.ROOT / "benchmarks")
    measure = runpy.run_path(str(helpers.ROOT / "benchmarks/grad_cache.py"))["measure"]
    (whole, _), (pieces, _), gap = measure(1024, 32, length=2)
    assert 0 < pieces < whole / 4
    assert gap < 1e-5


def test_rows_are_joined_by_their_keys_in_any_order(trainer):
    def shuffled(model, batch):
        rows = {"left": model.left(batch[0]), "right": model.right(batch[1])}
        return dict(sorted(rows.items(), reverse=bool(batch[0][0, 0] > 0)))

    def step(model, rows):
        return F.cross_entropy(rows["left"] @ rows["right"].T, torch.arange(len(rows["left"])))

    given = learner(encode=shuffled, step=step, micro_batch_size=2)
    expected = plain_loop(step=lambda model, batch: rt.Output(step(model, shuffled(model, batch))))
    helpers.assert_close(trainer(workers=2, epochs=2).fit(given, data()).model, expected, 1e-5)

    def renamed(model, batch):
        return {"left" if batch[0][0, 0] > 0 else "right": model.left(batch[0])}

    with pytest.raises(rt.ConfigError, match=r"\['left'\].*\['right'\]|\['right'\].*\['left'\]"):
        trainer().fit(learner(encode=renamed, step=step, micro_batch_size=2), data())


def test_a_row_that_must_have_no_gradient_is_explained(trainer):
    def weighed(model, rows):
        return F.binary_cross_entropy_with_logits(rows[0], rows[0].detach().sigmoid(), rows[1])

    with pytest.raises(rt.ConfigError, match="Detach those that have none"):
        trainer().fit(learner(encode=lambda m, b: (m.left(b[0]), b[1]), step=weighed), data())


def test_lockstep_refuses_what_would_leave_a_collective_in_encode_alone(trainer):
    def summing(model, batch):
        torch.distributed.all_reduce(torch.ones(1))
        return encode(model, batch)

    def leaving(model, batch):
        return [summing(model, batch), None][rt.context().rank]

    own, even = trainer(workers=2), helpers.loader(16)
    with pytest.raises(rt.ConfigError, match="equally many pieces"):
        own.fit(learner(encode=summing, lockstep=True, grad_accumulation=2), rt.WholeBatches(even))
    with pytest.raises(rt.ConfigError, match="on all workers or on none"):
        own.fit(learner(encode=leaving, lockstep=True), even)
