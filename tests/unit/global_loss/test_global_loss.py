"""A step written for one process gives that process's gradient, however a batch is split.

The oracle is the plain loop on unsplit batches.
"""

import example_losses
import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases.global_loss import (
    QUICK_LOSSES,
    assert_collate_fn_sees_global_batch,
    assert_late_padding_is_noticed,
    assert_logged_values_are_global,
    assert_loss_matches_plain_loop,
    assert_shards_form_one_batch,
    assert_unlabelled_microbatches_have_no_effect,
    standardised,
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
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import raytrainer as rt

# A loss for each method of combining microbatches, with a phrase of its line in the log.
METHODS = {
    "mean": "is a mean, so",
    "padded": "a count such as tokens",
    "two terms": "term by term",
    "contrastive": "gathered outputs of model",
}

SPLITS = pytest.mark.parametrize(("workers", "micro"), [(2, None), (0, 3)])


@pytest.mark.parametrize(("loss", "workers", "micro"), QUICK_LOSSES)
def test_ordinary_loss_matches_the_plain_loop(trainer, loss, workers, micro):
    assert_loss_matches_plain_loop(trainer, loss, workers, micro)


@pytest.mark.parametrize("loss", METHODS)
def test_one_log_line_names_the_method(trainer, loss):
    (line,) = methods(trainer(epochs=2).fit(make_learner(loss, micro_batch_size=4), loader()))
    assert METHODS[loss] in line


@pytest.mark.parametrize(("loss", "workers", "micro"), [("padded", 2, None), ("clamped", 0, 3)])
def test_microbatches_without_a_label_have_no_effect(trainer, loss, workers, micro):
    assert_unlabelled_microbatches_have_no_effect(trainer, loss, workers, micro)


@pytest.mark.parametrize("loss", ["padded"])
def test_padding_that_the_probe_has_not_seen_is_noticed(trainer, loss):
    assert_late_padding_is_noticed(trainer, loss)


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


@pytest.mark.parametrize(("collate", "workers", "micro"), [(standardised, 2, None)])
def test_collate_fn_that_relates_samples_sees_the_global_batch(trainer, collate, workers, micro):
    assert_collate_fn_sees_global_batch(trainer, collate, workers, micro)


@pytest.mark.parametrize(("loss", "size"), [("padded", 4), ("contrastive", 1)])
def test_with_shards_the_batch_joins_all_ranks(trainer, loss, size):
    assert_shards_form_one_batch(trainer, loss, size)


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


@pytest.mark.parametrize(("loss", "workers", "micro"), [("padded", 2, None)])
def test_logged_terms_and_token_means_are_those_of_the_global_batch(trainer, loss, workers, micro):
    assert_logged_values_are_global(trainer, loss, workers, micro)


def test_the_probe_undoes_changes_in_place_to_a_plain_tensor_of_the_model(trainer):
    def counting():
        model = helpers.linear()
        model.calls = torch.zeros(())
        return model

    def step(model, batch):
        model.calls += 1
        return helpers.mse(model, batch).loss * model.calls.item()

    result = trainer(workers=2).fit(helpers.learner(model=counting, step=step), helpers.loader())
    expected = helpers.plain_loop(helpers.loader(), model=counting, step=step)
    helpers.assert_close(result.model, expected)


def test_validation_calls_a_model_unsplit_if_it_fails_on_a_slice_of_the_batch(trainer):
    class Padded(torch.nn.Linear):
        """Needs its input to be as wide as the longest sample, as a packed sequence does."""

        def forward(self, inputs, lengths):
            mask = torch.arange(int(lengths.max())) < lengths[:, None]
            return super().forward((inputs * mask).sum(1, keepdim=True))

    def loader(*lengths):
        def pad(samples):
            return pad_sequence(samples, batch_first=True), torch.tensor([*map(len, samples)])

        return DataLoader([torch.rand(length) + 1 for length in lengths], 8, collate_fn=pad)

    learner = helpers.learner(
        model=lambda: Padded(1, 1),
        step=lambda model, batch: model(*batch).mean(),
        valid_step=lambda model, batch: model(*batch).std(),
        micro_batch_size=4,
    )
    valid = loader(*[3] * 12, *[2] * 4)
    result = trainer().fit(learner, loader(*[3] * 8), valid)
    losses = [result.model(*batch).std().item() for batch in valid]
    assert result.metrics["valid/loss"] == pytest.approx(sum(losses) / 2)
