"""Unusual losses, models and batches, and sweeps of the usual ones, against the plain loop.

The representative cases are in tests/unit/global_loss/test_global_loss.py.
"""

import example_losses
import helpers
import pytest
import torch
import torch.nn.functional as F
from cases.global_loss import (
    assert_collate_fn_sees_global_batch,
    assert_late_padding_is_noticed,
    assert_logged_values_are_global,
    assert_shards_form_one_batch,
    assert_unlabelled_microbatches_have_no_effect,
    standardised,
    unmasked_padding,
)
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

import raytrainer as rt


@pytest.mark.parametrize(
    ("loss", "workers", "micro"),
    [
        ("padded", 0, 3),
        ("clamped", 2, None),
        ("python count", 2, None),
        ("python count", 0, 3),
        ("two terms, weight=", 2, None),
        ("two terms, weight=", 0, 3),
    ],
)
def test_microbatches_without_a_label_have_no_effect(trainer, loss, workers, micro):
    assert_unlabelled_microbatches_have_no_effect(trainer, loss, workers, micro)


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


@pytest.mark.parametrize("loss", ["masked", "python count", "selected"])
def test_padding_that_the_probe_has_not_seen_is_noticed(trainer, loss):
    assert_late_padding_is_noticed(trainer, loss)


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


def test_several_calls_of_the_model_and_its_submodules_are_gathered(trainer):
    def step(model, batch):
        views = model(torch.cat([batch[0], -batch[0]])).chunk(2)
        direct = model.head(model.blocks[0](batch[0]))
        return example_losses.contrastive(model, direct + views[0] * views[1].mean(0))

    for workers, micro in ((3, None), (2, 2)):
        learner = helpers.learner(model=Tagger, step=step, micro_batch_size=micro)
        result = trainer(workers=workers).fit(learner, loader(18), loader(18))
        assert_as_plain_loop(result, learner, loader(18), valid=loader(18))


@pytest.mark.parametrize(
    ("collate", "workers", "micro"),
    [(standardised, 0, 3), (unmasked_padding, 2, None), (unmasked_padding, 0, 3)],
)
def test_collate_fn_that_relates_samples_sees_the_global_batch(trainer, collate, workers, micro):
    assert_collate_fn_sees_global_batch(trainer, collate, workers, micro)


@pytest.mark.parametrize(
    ("loss", "size"),
    [
        ("sum over len", 1),
        ("sum over len", 4),
        ("padded", 1),
        ("two terms", 1),
        ("two terms", 4),
        ("contrastive", 4),
    ],
)
def test_with_shards_the_batch_joins_all_ranks(trainer, loss, size):
    assert_shards_form_one_batch(trainer, loss, size)


class SpectralNormed(Tagger):
    """Updates a buffer in each call, whatever the samples are."""

    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.spectral_norm(self.head)


@pytest.mark.parametrize("loss", ["mean", "two terms", "contrastive"])
def test_buffer_updated_once_per_call_is_updated_once_per_batch(trainer, loss):
    learner = make_learner(loss, model=SpectralNormed, micro_batch_size=2)
    assert_as_plain_loop(trainer(workers=2).fit(learner, loader()), learner, loader())


@pytest.mark.parametrize(
    ("loss", "workers", "micro"), [("padded", 0, 3), ("two terms", 2, None), ("two terms", 0, 3)]
)
def test_logged_terms_and_token_means_are_those_of_the_global_batch(trainer, loss, workers, micro):
    assert_logged_values_are_global(trainer, loss, workers, micro)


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
