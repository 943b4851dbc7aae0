"""A step written for one process gives that process's gradient, however a batch is split.

The oracle is the plain loop on unsplit batches.
"""

import example_losses
import helpers
import numpy as np
import pytest
import scenarios
import torch
import torch.nn.functional as F
from cases.global_loss import assert_loss_matches_plain_loop
from example_losses import (
    LOSSES,
    Tagger,
    assert_as_plain_loop,
    loader,
    make_learner,
    methods,
    token_loss,
)
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, default_collate

import raytrainer as rt

# A loss for each method of combining microbatches, with a phrase of its line in the log.
METHODS = {
    "mean": "is a mean, so",
    "padded": "a count such as tokens",
    "two terms": "term by term",
    "contrastive": "gathered outputs of model",
}

SPLITS = pytest.mark.parametrize(("workers", "micro"), [(2, None), (0, 3)])


@pytest.mark.parametrize(
    ("loss", "workers", "micro"),
    [(loss, 0, 3) for loss in LOSSES] + [(loss, 2, None) for loss in METHODS],
)
def test_ordinary_loss_matches_the_plain_loop(trainer, loss, workers, micro):
    assert_loss_matches_plain_loop(trainer, loss, workers, micro)


@pytest.mark.parametrize("loss", METHODS)
def test_one_log_line_names_the_method(trainer, loss):
    (line,) = methods(trainer(epochs=2).fit(make_learner(loss, micro_batch_size=4), loader()))
    assert METHODS[loss] in line


@SPLITS
@pytest.mark.parametrize("loss", ["padded", "clamped", "python count", "two terms, weight="])
def test_microbatches_without_a_label_have_no_effect(trainer, loss, workers, micro):
    data = loader(24, lengths=[0, 0, 0, 0, 1, 2, 3, 4, 4, 1, 2, 1, 0, 0, 0, 0] + [0] * 7 + [2])
    learner = make_learner(loss, micro_batch_size=micro)
    assert_as_plain_loop(
        trainer(workers=workers).fit(learner, data, data), learner, data, valid=data
    )


def test_batch_without_a_label_updates_as_in_the_plain_loop(trainer):
    data = loader(24, lengths=[1, 2, 3, 4] * 2 + [0] * 8 + [2] * 8)
    learner = make_learner("clamped")
    assert_as_plain_loop(trainer(workers=2).fit(learner, data), learner, data)


def test_step_may_return_zero_early_when_there_is_no_label(trainer):
    learner = make_learner(lambda m, z, y, c: token_loss(z, y) if (y >= 0).any() else z.sum() * 0)
    data = loader(32, lengths=[1, 2, 3, 4, 4, 4, 4, 4] * 3 + [2, 3, 1, 4, 0, 0, 0, 0])
    result = trainer(workers=2).fit(learner, data)
    assert_as_plain_loop(result, learner, data)
    assert "a count such as tokens" in methods(result)[-1]


@pytest.mark.parametrize("loss", ["padded", "masked", "python count", "selected"])
def test_padding_that_the_probe_has_not_seen_is_noticed(trainer, loss):
    data, learner = loader(32, lengths=[4] * 24 + [1, 1, 2, 1, 4, 4, 3, 4]), make_learner(loss)
    assert_as_plain_loop(trainer(workers=2).fit(learner, data), learner, data)


@pytest.mark.parametrize("late", ["padded", "contrastive"])
def test_term_that_starts_later_is_noticed(trainer, late):
    def loss(model, logits, labels, classes):
        mean = LOSSES["mean"](model, logits, labels, classes)
        return mean + LOSSES[late](model, logits, labels, classes) if len(classes) == 3 else mean

    def by_step(model, *parts):
        mean = LOSSES["mean"](model, *parts)
        return mean + LOSSES[late](model, *parts) if rt.context().step == 4 else mean

    result = trainer(workers=2).fit(make_learner(by_step), loader(27))
    assert_as_plain_loop(result, make_learner(loss), loader(27))


def test_mixing_that_starts_later_under_the_same_loss_is_noticed(trainer):
    def centred_from(start):
        def loss(model, logits, labels, classes):
            logits = logits - logits.mean(0) if start(classes) else logits
            return LOSSES["mean"](model, logits, labels, classes)

        return make_learner(loss)

    result = trainer(workers=2).fit(centred_from(lambda _: rt.context().step == 4), loader(29))
    assert_as_plain_loop(result, centred_from(lambda classes: len(classes) == 5), loader(29))


@SPLITS
def test_each_accumulated_batch_has_its_own_loss(trainer, workers, micro):
    def accumulated(model, batches):
        step, samples = make_learner("padded").step, sum(len(batch[0]) for batch in batches)
        return sum(step(model, batch) * len(batch[0]) for batch in batches) / samples

    learner = make_learner("padded", grad_accumulation=2, micro_batch_size=micro)
    batches = list(loader())
    expected = helpers.plain_loop([batches[:2], batches[2:]], model=Tagger, step=accumulated)
    helpers.assert_close(trainer(workers=workers).fit(learner, loader()).model, expected, 1e-5)


@pytest.mark.parametrize(
    "noise",
    [torch.randn_like, lambda z: torch.tensor(np.random.rand(*z.shape))],  # noqa: NPY002
)
def test_dropout_and_noise_do_not_mislead_the_probe(trainer, noise):
    def model():
        return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), Tagger())

    learner = make_learner(
        lambda m, z, y, c: token_loss(z + 0 * noise(z), y), model=model, micro_batch_size=4
    )
    assert "a count such as tokens" in methods(trainer().fit(learner, loader()))[-1]
    learner = make_learner(lambda m, z, y, c: (z + noise(z)).square().mean(), micro_batch_size=4)
    assert trainer().fit(learner, loader()).warnings == []


def test_mixup_mixes_the_global_batch(trainer):
    def step(model, batch):
        tokens, _, classes = batch
        logits = model(tokens.lerp(tokens.flip(0), 0.3)).mean(1)
        return F.cross_entropy(logits, classes).lerp(F.cross_entropy(logits, classes.flip(0)), 0.3)

    learner = helpers.learner(model=Tagger, step=step)
    assert_as_plain_loop(trainer(workers=3).fit(learner, loader(18)), learner, loader(18))


def test_several_calls_of_the_model_and_its_submodules_are_gathered(trainer):
    def step(model, batch):
        views = model(torch.cat([batch[0], -batch[0]])).chunk(2)
        direct = model.head(model.blocks[0](batch[0]))
        return example_losses.contrastive(model, direct + views[0] * views[1].mean(0))

    for workers, micro in ((3, None), (2, 2)):
        learner = helpers.learner(model=Tagger, step=step, micro_batch_size=micro)
        result = trainer(workers=workers).fit(learner, loader(18), loader(18))
        assert_as_plain_loop(result, learner, loader(18), valid=loader(18))


def standardised(samples):
    tokens, *rest = default_collate(samples)
    return (tokens - tokens.mean(0)) / (tokens.std() + 1), *rest


def unmasked_padding(samples):
    rows = [tokens[: int((labels >= 0).sum())] for tokens, labels, _ in samples]
    return pad_sequence(rows, batch_first=True), None, default_collate(samples)[2]


@SPLITS
@pytest.mark.parametrize("collate", [standardised, unmasked_padding])
def test_collate_fn_that_relates_samples_sees_the_global_batch(trainer, collate, workers, micro):
    data = loader(lengths=[1, 4, 2, 2, 1, 1, 2, 1] * 2 + [2, 1, 3, 1, 1, 2], collate_fn=collate)
    learner = make_learner("mean", micro_batch_size=micro)
    assert_as_plain_loop(
        trainer(workers=workers).fit(learner, data, data), learner, data, valid=data
    )


@pytest.mark.parametrize("loss", ["sum over len", "padded", "two terms", "contrastive"])
@pytest.mark.parametrize("size", [1, 4])
def test_with_shards_the_batch_joins_all_ranks(trainer, loss, size):
    samples, parts = example_losses.dataset(5 * size), [range(3 * size), range(3 * size, 5 * size)]
    shards = rt.Shards(lambda shard: DataLoader(Subset(samples, parts[shard.rank]), size))
    rows = [[i for part in parts for i in part[n * size : (n + 1) * size]] for n in range(3)]
    learner = make_learner(loss)
    assert_as_plain_loop(
        trainer(workers=2).fit(learner, shards), learner, [samples[indices] for indices in rows]
    )


class Counting(Tagger):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, tokens):
        self.seen += len(tokens)
        return super().forward(tokens)


class Centring(Tagger):
    def forward(self, tokens):
        return super().forward(tokens - tokens.mean(0))


class Balancing(Tagger):
    def forward(self, tokens):
        logits = super().forward(tokens)
        self.balance = logits.softmax(2).mean((0, 1)).square().sum()
        return logits


@SPLITS
@pytest.mark.parametrize(
    ("model", "message"),
    [(Counting, "buffer seen"), (Centring, "output of model"), (Balancing, "model.balance")],
)
def test_mixing_inside_the_model_is_refused_before_an_update(
    trainer, model, message, workers, micro
):
    def loss(model, *parts):
        return LOSSES["mean"](model, *parts) + getattr(model, "balance", 0)

    learner = make_learner(loss, model=model, micro_batch_size=micro)
    runner = trainer(workers=workers, name="r")
    with pytest.raises(rt.ConfigError, match=f'{message}.*batch_scope="local"'):
        runner.fit(learner, loader())
    assert rt.open_run(f"{runner.storage_path}/r").steps().num_rows == 0


def test_local_batch_scope_is_ordinary_ddp(trainer):
    def loss(*parts):
        assert not helpers.in_dry_run()
        return LOSSES["contrastive"](*parts)

    def halves(model, batch):
        parts = zip(*(tensor.chunk(2) for tensor in batch), strict=True)
        return sum(make_learner("contrastive").step(model, part) for part in parts) / 2

    result = trainer(workers=2).fit(make_learner(loss, batch_scope="local"), loader(24))
    helpers.assert_close(
        result.model, helpers.plain_loop(loader(24), model=Tagger, step=halves), 1e-5
    )
    assert (methods(result), result.warnings) == ([], [])


def test_encode_that_relates_its_samples_is_refused(trainer):
    learner = helpers.learner(
        model=Centring,
        encode=lambda model, batch: model(batch[0]),
        step=example_losses.contrastive,
        micro_batch_size=4,
    )
    with pytest.raises(rt.ConfigError, match="output of encode"):
        trainer().fit(learner, loader())


class SpectralNormed(Tagger):
    """Updates a buffer in each call, whatever the samples are."""

    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.spectral_norm(self.head)


@pytest.mark.parametrize("loss", ["mean", "two terms", "contrastive"])
def test_buffer_updated_once_per_call_is_updated_once_per_batch(trainer, loss):
    learner = make_learner(loss, model=SpectralNormed, micro_batch_size=2)
    assert_as_plain_loop(trainer(workers=2).fit(learner, loader()), learner, loader())


def test_probe_has_no_side_effects(trainer):
    class Teaching(Tagger):
        def __init__(self):
            super().__init__()
            self.slow, self.calls = nn.Parameter(torch.zeros(3), requires_grad=False), 0

    def step(model, batch):
        model.calls += 1
        model.slow.data.lerp_(model.head.bias.detach(), 0.5)
        return (model(batch[0]) - model.slow * model.calls).square().mean()

    learner = helpers.learner(model=Teaching, step=step)
    assert_as_plain_loop(trainer(workers=2).fit(learner, loader()), learner, loader())


@SPLITS
@pytest.mark.parametrize("loss", ["padded", "two terms"])
def test_logged_terms_and_token_means_are_those_of_the_global_batch(trainer, loss, workers, micro):
    def logging(model, logits, labels, classes):
        value = LOSSES[loss](model, logits, labels, classes)
        rt.context().log("copy", value)
        rt.context().log("hits", (logits.argmax(2) == labels).sum() / (labels >= 0).sum())
        rt.context().log("size", logits.square().mean())
        return value

    unsplit, split = (
        trainer(workers=n).fit(make_learner(logging, micro_batch_size=size), loader(), loader())
        for n, size in ((0, None), (workers, micro))
    )
    for actual, expected in zip(scenarios.curves(split), scenarios.curves(unsplit), strict=True):
        assert actual == pytest.approx(expected, rel=1e-4)
    assert split.metrics == pytest.approx(unsplit.metrics, rel=1e-4)


def test_converged_model_is_not_taken_for_one_that_mixes(trainer):
    def model():
        linear = helpers.linear()
        linear.weight.data = torch.linalg.lstsq(
            *helpers.regression(22).tensors
        ).solution.T.contiguous()
        linear.bias.data.zero_()
        return linear

    result = trainer(epochs=3).fit(
        helpers.learner(model=model, micro_batch_size=3), helpers.loader()
    )
    assert result.metrics["train/loss"] < 1e-10
    assert all("is a mean, so" in line for line in methods(result))


def test_step_with_a_hard_coded_batch_size_gets_the_global_batch(trainer):
    learner = make_learner(
        lambda m, z, y, c: F.cross_entropy(z.mean(1) @ z.mean(1).T, torch.arange(8))
    )
    assert_as_plain_loop(trainer(workers=2).fit(learner, loader(24)), learner, loader(24))


def test_hand_written_batch_norm_is_refused(trainer):
    class ByHand(nn.BatchNorm1d):
        def forward(self, inputs):
            return inputs - inputs.mean(0) if self.training else inputs

    learner = make_learner("mean", model=lambda: nn.Sequential(ByHand(4), Tagger()))
    with pytest.raises(rt.ConfigError, match="output of model"):
        trainer(workers=2).fit(learner, loader())


def test_loss_that_fails_on_the_small_batches_of_the_probe_is_gathered(trainer):
    learner = make_learner(lambda m, z, y, c: z.mean((1, 2)).topk(3).values.square().mean())
    assert_as_plain_loop(trainer(workers=2).fit(learner, loader(24)), learner, loader(24))


class WithDistribution(Tagger):
    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, self.log_scale.exp(), torch.distributions.Normal(logits, 1.0)


def test_gathering_passes_scalars_through_and_does_not_split_calls_that_return_objects(trainer):
    def loss(model, outputs, labels, classes):
        return example_losses.contrastive(model, outputs[0]) * outputs[1]

    learner = make_learner(loss, model=WithDistribution, micro_batch_size=2)
    assert_as_plain_loop(trainer(workers=2).fit(learner, loader()), learner, loader())
    learner = make_learner(
        lambda m, out, y, c: example_losses.contrastive(m, out[2].mean), model=WithDistribution
    )
    result = trainer(workers=2).fit(learner, loader())
    assert_as_plain_loop(result, learner, loader())
    assert "each worker computes the whole batch" in methods(result)[-1]


@pytest.mark.parametrize(
    "zero", [lambda z: z.sum() * 0, lambda z: torch.tensor(0.0, requires_grad=True)]
)
def test_early_zero_during_the_probe_needs_no_gathering(trainer, zero):
    learner = make_learner(
        lambda m, z, y, c: token_loss(z, y) if (y >= 0).any() else zero(z), micro_batch_size=3
    )
    data = loader(24, lengths=[0, 0, 0, 2, 0, 3, 1, 4, 0, 0, 3, 4, 1, 0, 0, 0] + [1, 2] * 4)
    result = trainer().fit(learner, data, data)
    assert_as_plain_loop(result, learner, data, valid=data)
    assert "gathered" not in "".join(methods(result))


class Recurrent(Tagger):
    def __init__(self, batch_first):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=batch_first)

    def forward(self, tokens):
        outputs, hidden = self.rnn(tokens)
        return outputs, hidden, outputs.mean()


@pytest.mark.parametrize(
    ("batch_first", "logits", "is_split"),
    [
        (True, lambda model, tokens: model(tokens)[0], True),
        (True, lambda model, tokens: (out := model(tokens))[0] + out[1][0][:, None], False),
        (False, lambda model, tokens: model(tokens.transpose(0, 1))[0].transpose(0, 1), False),
    ],
)
def test_outputs_without_rows_do_not_stop_gathering(trainer, batch_first, logits, is_split):
    def step(model, batch):
        return example_losses.contrastive(model, logits(model, batch[0]))

    learner = helpers.learner(model=lambda: Recurrent(batch_first), step=step, micro_batch_size=4)
    result = trainer().fit(learner, loader(), loader())
    assert_as_plain_loop(result, learner, loader(), valid=loader())
    assert ("outputs of model" in methods(result)[-1]) == is_split


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, ramp: z.square().mean() + ramp * z.square().sum() / 50,
        lambda z, y, ramp: (z[..., 0] * ((y >= 0) / (y >= 0).float().mean())).mean(),
        lambda z, y, ramp: example_losses.masked_sum(z, y) * (1 / (y >= 0).sum().item()),
    ],
    ids=["a term that warms up", "a normalised mask", "a reciprocal"],
)
def test_behaviour_that_the_first_batches_hide_is_exact_later(trainer, loss):
    data = loader(32, lengths=[4] * 16 + [1, 1, 2, 1, 4, 4, 3, 4] * 2)
    late = data.dataset.tensors[0][16:]

    def step(model, batch):
        ramp = float((batch[0][0] == late).all(2).all(1).any())
        return loss(model(batch[0]), batch[1], ramp)

    learner = helpers.learner(model=Tagger, step=step, micro_batch_size=4)
    assert_as_plain_loop(trainer().fit(learner, data), learner, data)


def test_step_that_drops_a_short_batch_sees_the_global_batch_size(trainer):
    learner = make_learner(lambda m, z, y, c: token_loss(z, y) if len(z) == 8 else None)
    expected = helpers.plain_loop(loader(drop_last=True), model=Tagger, step=learner.step)
    helpers.assert_close(trainer(workers=2).fit(learner, loader()).model, expected, 1e-5)


def test_validation_step_that_needs_the_global_batch_gets_it(trainer):
    learner = make_learner(
        lambda m, z, y, c: z.mean((1, 2)).topk(4).values.mean(), micro_batch_size=3
    )
    result = trainer().fit(learner, loader(24), loader(24))
    assert_as_plain_loop(result, learner, loader(24), valid=loader(24))


@pytest.mark.parametrize("otherwise", [lambda z: None, lambda z: z.sum() * 0])
def test_condition_on_the_batch_sees_the_global_batch(trainer, otherwise):
    def loss(model, logits, labels, classes):
        return logits.square().mean() if (classes == 1).any() else otherwise(logits)

    learner = make_learner(loss, micro_batch_size=2)
    assert_as_plain_loop(
        trainer().fit(learner, loader(16), loader(16)), learner, loader(16), valid=loader(16)
    )
