"""A step written for one process gives that process's gradient, however a batch is split."""

import example_losses
import helpers
import numpy as np
import pytest
import scenarios
import torch
import torch.nn.functional as F
from example_losses import (
    LOSSES,
    Tagger,
    assert_as_plain_loop,
    learner,
    loader,
    methods,
    token_loss,
)
from hypothesis import HealthCheck, given, settings, strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, default_collate

import raytrainer as rt

# A loss for each method, with words of the line that the log has for it.
METHODS = {
    "mean": "is a mean, so",
    "padded": "a count such as tokens",
    "two terms": "term by term",
    "contrastive": "gathered outputs of model",
}
SPLITS = pytest.mark.parametrize(("workers", "micro"), [(2, None), (0, 3)])


@SPLITS
@pytest.mark.parametrize("loss", LOSSES)
def test_each_ordinary_loss_follows_the_plain_loop(trainer, loss, workers, micro):
    own = learner(loss, micro_batch_size=micro)
    result = trainer(workers=workers, checkpoints=None).fit(own, loader(), loader())
    assert_as_plain_loop(result, own, loader(), valid=loader())
    # Only what relates the samples is worth gathering.
    gathers = list(LOSSES).index(loss) >= list(LOSSES).index("dice by class")
    assert ("gathered" in methods(result)[-1]) == gathers


@pytest.mark.parametrize("loss", METHODS)
def test_one_line_names_the_method(trainer, loss):
    (line,) = methods(trainer(epochs=2).fit(learner(loss, micro_batch_size=4), loader()))
    assert METHODS[loss] in line


@SPLITS
@pytest.mark.parametrize("loss", ["padded", "clamped", "python count", "two terms, weight="])
def test_microbatches_without_a_label_count_for_nothing(trainer, loss, workers, micro):
    data = loader(24, lengths=[0, 0, 0, 0, 1, 2, 3, 4, 4, 1, 2, 1, 0, 0, 0, 0] + [0] * 7 + [2])
    own = learner(loss, micro_batch_size=micro)
    assert_as_plain_loop(trainer(workers=workers).fit(own, data, data), own, data, valid=data)


def test_a_batch_without_a_label_updates_as_in_the_plain_loop(trainer):
    data, own = loader(24, lengths=[1, 2, 3, 4] * 2 + [0] * 8 + [2] * 8), learner("clamped")
    assert_as_plain_loop(trainer(workers=2).fit(own, data), own, data)


def test_a_step_may_return_zero_early_when_no_label_counts(trainer):
    own = learner(lambda m, z, y, c: token_loss(z, y) if (y >= 0).any() else z.sum() * 0)
    data = loader(32, lengths=[1, 2, 3, 4, 4, 4, 4, 4] * 3 + [2, 3, 1, 4, 0, 0, 0, 0])
    result = trainer(workers=2).fit(own, data)
    assert_as_plain_loop(result, own, data)
    assert "a count such as tokens" in methods(result)[-1]


@pytest.mark.parametrize("loss", ["padded", "masked", "python count", "selected"])
def test_padding_that_no_probe_has_seen_is_noticed(trainer, loss):
    data, own = loader(32, lengths=[4] * 24 + [1, 1, 2, 1, 4, 4, 3, 4]), learner(loss)
    assert_as_plain_loop(trainer(workers=2).fit(own, data), own, data)


@pytest.mark.parametrize("late", ["padded", "contrastive"])
def test_a_term_that_starts_later_is_noticed(trainer, late):
    def loss(model, logits, labels, classes):
        mean = LOSSES["mean"](model, logits, labels, classes)
        return mean + LOSSES[late](model, logits, labels, classes) if len(classes) == 3 else mean

    def by_step(model, *parts):
        mean = LOSSES["mean"](model, *parts)
        return mean + LOSSES[late](model, *parts) if rt.context().step == 4 else mean

    result = trainer(workers=2).fit(learner(by_step), loader(27))
    assert_as_plain_loop(result, learner(loss), loader(27))


def test_mixing_that_starts_later_under_the_same_loss_is_noticed(trainer):
    def centred_from(start):
        def loss(model, logits, labels, classes):
            logits = logits - logits.mean(0) if start(classes) else logits
            return LOSSES["mean"](model, logits, labels, classes)

        return learner(loss)

    result = trainer(workers=2).fit(centred_from(lambda _: rt.context().step == 4), loader(29))
    assert_as_plain_loop(result, centred_from(lambda classes: len(classes) == 5), loader(29))


@SPLITS
def test_each_accumulated_batch_is_a_loss_of_its_own(trainer, workers, micro):
    def both(model, batches):
        step, samples = learner("padded").step, sum(len(batch[0]) for batch in batches)
        return sum(step(model, batch) * len(batch[0]) for batch in batches) / samples

    own = learner("padded", grad_accumulation=2, micro_batch_size=micro)
    batches = list(loader())
    expected = helpers.plain_loop([batches[:2], batches[2:]], model=Tagger, step=both)
    helpers.assert_close(trainer(workers=workers).fit(own, loader()).model, expected, 1e-5)


@pytest.mark.parametrize(
    "noise",
    [torch.randn_like, lambda z: torch.tensor(np.random.rand(*z.shape))],  # noqa: NPY002
)
def test_dropout_and_noise_hide_nothing_and_are_not_refused(trainer, noise):
    def model():
        return nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), Tagger())

    own = learner(
        lambda m, z, y, c: token_loss(z + 0 * noise(z), y), model=model, micro_batch_size=4
    )
    assert "a count such as tokens" in methods(trainer().fit(own, loader()))[-1]
    own = learner(lambda m, z, y, c: (z + noise(z)).square().mean(), micro_batch_size=4)
    assert trainer().fit(own, loader()).warnings == []


def test_mixup_mixes_the_whole_batch(trainer):
    def step(model, batch):
        tokens, _, classes = batch
        logits = model(tokens.lerp(tokens.flip(0), 0.3)).mean(1)
        return F.cross_entropy(logits, classes).lerp(F.cross_entropy(logits, classes.flip(0)), 0.3)

    own = helpers.learner(model=Tagger, step=step)
    assert_as_plain_loop(trainer(workers=3).fit(own, loader(18)), own, loader(18))


def test_several_calls_of_the_model_and_of_its_parts_are_gathered(trainer):
    def step(model, batch):
        views = model(torch.cat([batch[0], -batch[0]])).chunk(2)
        own = model.head(model.blocks[0](batch[0]))
        return example_losses.contrastive(model, own + views[0] * views[1].mean(0))

    for workers, micro in ((3, None), (2, 2)):
        own = helpers.learner(model=Tagger, step=step, micro_batch_size=micro)
        result = trainer(workers=workers).fit(own, loader(18), loader(18))
        assert_as_plain_loop(result, own, loader(18), valid=loader(18))


def standardised(samples):
    tokens, *rest = default_collate(samples)
    return (tokens - tokens.mean(0)) / (tokens.std() + 1), *rest


def unmasked_padding(samples):
    rows = [tokens[: int((labels >= 0).sum())] for tokens, labels, _ in samples]
    return pad_sequence(rows, batch_first=True), None, default_collate(samples)[2]


@SPLITS
@pytest.mark.parametrize("collate", [standardised, unmasked_padding])
def test_a_collate_fn_that_relates_samples_sees_the_whole_batch(trainer, collate, workers, micro):
    data = loader(lengths=[1, 4, 2, 2, 1, 1, 2, 1] * 2 + [2, 1, 3, 1, 1, 2], collate_fn=collate)
    own = learner("mean", micro_batch_size=micro)
    assert_as_plain_loop(trainer(workers=workers).fit(own, data, data), own, data, valid=data)


@pytest.mark.parametrize("loss", ["sum over len", "padded", "two terms", "contrastive"])
@pytest.mark.parametrize("size", [1, 4])
def test_under_shards_the_batch_is_all_workers_together(trainer, loss, size):
    samples, parts = example_losses.dataset(5 * size), [range(3 * size), range(3 * size, 5 * size)]
    shards = rt.Shards(lambda shard: DataLoader(Subset(samples, parts[shard.rank]), size))
    rows = [[i for part in parts for i in part[n * size : (n + 1) * size]] for n in range(3)]
    own = learner(loss)
    assert_as_plain_loop(trainer(workers=2).fit(own, shards), own, [samples[each] for each in rows])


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
    ("model", "words"),
    [(Counting, "buffer seen"), (Centring, "output of model"), (Balancing, "model.balance")],
)
def test_mixing_inside_the_model_is_refused_before_an_update(trainer, model, words, workers, micro):
    def loss(model, *parts):
        return LOSSES["mean"](model, *parts) + getattr(model, "balance", 0)

    own, run = (
        learner(loss, model=model, micro_batch_size=micro),
        trainer(workers=workers, name="r"),
    )
    with pytest.raises(rt.ConfigError, match=f'{words}.*batch_scope="local"'):
        run.fit(own, loader())
    assert rt.open_run(f"{run.storage_path}/r").steps().num_rows == 0


def test_the_local_scope_is_ordinary_ddp(trainer):
    def loss(*parts):
        assert not helpers.in_dry_run()
        return LOSSES["contrastive"](*parts)

    def halves(model, batch):
        parts = zip(*(each.chunk(2) for each in batch), strict=True)
        return sum(learner("contrastive").step(model, part) for part in parts) / 2

    result = trainer(workers=2).fit(learner(loss, batch_scope="local"), loader(24))
    helpers.assert_close(
        result.model, helpers.plain_loop(loader(24), model=Tagger, step=halves), 1e-5
    )
    assert (methods(result), result.warnings) == ([], [])


def test_an_encode_that_relates_its_samples_is_refused(trainer):
    own = helpers.learner(
        model=Centring,
        encode=lambda model, batch: model(batch[0]),
        step=example_losses.contrastive,
        micro_batch_size=4,
    )
    with pytest.raises(rt.ConfigError, match="output of encode"):
        trainer().fit(own, loader())


class Restless(Tagger):
    """Each call moves a buffer and a frozen parameter, whatever its samples."""

    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.spectral_norm(self.head)


@pytest.mark.parametrize("loss", ["mean", "two terms", "contrastive"])
def test_a_buffer_that_moves_once_in_a_call_moves_once_in_a_batch(trainer, loss):
    own = learner(loss, model=Restless, micro_batch_size=2)
    assert_as_plain_loop(trainer(workers=2).fit(own, loader()), own, loader())


def test_the_probe_leaves_no_trace(trainer):
    class Teaching(Tagger):
        def __init__(self):
            super().__init__()
            self.slow, self.calls = nn.Parameter(torch.zeros(3), requires_grad=False), 0

    def step(model, batch):
        model.calls += 1
        model.slow.data.lerp_(model.head.bias.detach(), 0.5)
        return (model(batch[0]) - model.slow * model.calls).square().mean()

    own = helpers.learner(model=Teaching, step=step)
    assert_as_plain_loop(trainer(workers=2).fit(own, loader()), own, loader())


@SPLITS
@pytest.mark.parametrize("loss", ["padded", "two terms"])
def test_logged_terms_and_token_means_are_those_of_the_whole_batch(trainer, loss, workers, micro):
    def logging(model, logits, labels, classes):
        value = LOSSES[loss](model, logits, labels, classes)
        rt.context().log("copy", value)
        rt.context().log("hits", (logits.argmax(2) == labels).sum() / (labels >= 0).sum())
        rt.context().log("size", logits.square().mean())
        return value

    whole, split = (
        trainer(workers=n).fit(learner(logging, micro_batch_size=size), loader(), loader())
        for n, size in ((0, None), (workers, micro))
    )
    for found, expected in zip(scenarios.curves(split), scenarios.curves(whole), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-4)


def test_a_converged_model_is_not_taken_for_one_that_mixes(trainer):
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


TERMS = st.tuples(st.sampled_from(list(LOSSES)), st.sampled_from([0.1, 0.5, 1.0]))


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    terms=st.lists(TERMS.filter(lambda term: "weight=" not in term[0]), min_size=1, max_size=3),
    outer=st.sampled_from([lambda x: x, lambda x: x / 3, lambda x: (x.square() + 1).log()]),
    lengths=st.lists(st.integers(1, 4), min_size=2, max_size=20),
    batch_size=st.integers(2, 9),
    micro=st.none() | st.integers(1, 4),
    workers=st.integers(0, 3),
    strategy=st.sampled_from(["ddp", "zero1", "fsdp"]),
)
def test_any_composed_loss_follows_the_plain_loop(
    trainer, pool, terms, outer, lengths, batch_size, micro, workers, strategy
):
    def loss(*parts):
        return outer(sum(factor * LOSSES[name](*parts) for name, factor in terms))

    own, data = learner(loss, micro_batch_size=micro), loader(len(lengths), batch_size, lengths)
    result = trainer(workers=workers, strategy=strategy, checkpoints=None).fit(own, data, data)
    assert_as_plain_loop(result, own, data, valid=data)


def test_a_step_with_the_batch_size_written_into_it_gets_the_whole_batch(trainer):
    own = learner(lambda m, z, y, c: F.cross_entropy(z.mean(1) @ z.mean(1).T, torch.arange(8)))
    assert_as_plain_loop(trainer(workers=2).fit(own, loader(24)), own, loader(24))


def test_a_batch_norm_that_computes_its_statistics_by_hand_is_refused(trainer):
    class ByHand(nn.BatchNorm1d):
        def forward(self, inputs):
            return inputs - inputs.mean(0) if self.training else inputs

    own = learner("mean", model=lambda: nn.Sequential(ByHand(4), Tagger()))
    with pytest.raises(rt.ConfigError, match="output of model"):
        trainer(workers=2).fit(own, loader())


def test_a_loss_that_needs_more_samples_than_the_probes_parts_have_is_gathered(trainer):
    own = learner(lambda m, z, y, c: z.mean((1, 2)).topk(3).values.square().mean())
    assert_as_plain_loop(trainer(workers=2).fit(own, loader(24)), own, loader(24))


class Uncertain(Tagger):
    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, self.heat.exp(), torch.distributions.Normal(logits, 1.0)


def test_gathering_passes_on_a_temperature_and_splits_no_call_whose_object_is_used(trainer):
    def loss(model, outputs, labels, classes):
        return example_losses.contrastive(model, outputs[0]) * outputs[1]

    own = learner(loss, model=Uncertain, micro_batch_size=2)
    assert_as_plain_loop(trainer(workers=2).fit(own, loader()), own, loader())
    own = learner(lambda m, out, y, c: example_losses.contrastive(m, out[2].mean), model=Uncertain)
    result = trainer(workers=2).fit(own, loader())
    assert_as_plain_loop(result, own, loader())
    assert "each worker computes the whole batch" in methods(result)[-1]


@pytest.mark.parametrize(
    "zero", [lambda z: z.sum() * 0, lambda z: torch.tensor(0.0, requires_grad=True)]
)
def test_an_early_zero_in_the_probes_own_samples_needs_no_gathering(trainer, zero):
    own = learner(
        lambda m, z, y, c: token_loss(z, y) if (y >= 0).any() else zero(z), micro_batch_size=3
    )
    data = loader(24, lengths=[0, 0, 0, 2, 0, 3, 1, 4, 0, 0, 3, 4, 1, 0, 0, 0] + [1, 2] * 4)
    result = trainer().fit(own, data, data)
    assert_as_plain_loop(result, own, data, valid=data)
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

    own = helpers.learner(model=lambda: Recurrent(batch_first), step=step, micro_batch_size=4)
    result = trainer().fit(own, loader(), loader())
    assert_as_plain_loop(result, own, loader(), valid=loader())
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
def test_what_the_first_batches_hide_is_right_later(trainer, loss):
    data = loader(32, lengths=[4] * 16 + [1, 1, 2, 1, 4, 4, 3, 4] * 2)
    late = data.dataset.tensors[0][16:]

    def step(model, batch):
        ramp = float((batch[0][0] == late).all(2).all(1).any())
        return loss(model(batch[0]), batch[1], ramp)

    own = helpers.learner(model=Tagger, step=step, micro_batch_size=4)
    assert_as_plain_loop(trainer().fit(own, data), own, data)


def test_a_step_that_drops_a_short_batch_judges_the_whole_batch(trainer):
    own = learner(lambda m, z, y, c: token_loss(z, y) if len(z) == 8 else None)
    expected = helpers.plain_loop(loader(drop_last=True), model=Tagger, step=own.step)
    helpers.assert_close(trainer(workers=2).fit(own, loader()).model, expected, 1e-5)


def test_a_validation_step_that_needs_the_whole_batch_gets_it(trainer):
    own = learner(lambda m, z, y, c: z.mean((1, 2)).topk(4).values.mean(), micro_batch_size=3)
    result = trainer().fit(own, loader(24), loader(24))
    assert_as_plain_loop(result, own, loader(24), valid=loader(24))


@pytest.mark.parametrize("otherwise", [lambda z: None, lambda z: z.sum() * 0])
def test_a_guard_judges_the_whole_batch(trainer, otherwise):
    def loss(model, logits, labels, classes):
        return logits.square().mean() if (classes == 1).any() else otherwise(logits)

    own = learner(loss, micro_batch_size=2)
    assert_as_plain_loop(
        trainer().fit(own, loader(16), loader(16)), own, loader(16), valid=loader(16)
    )
