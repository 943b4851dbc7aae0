"""BatchNorm over the global batch. The oracle is the plain loop, running statistics included."""

import copy
import os
import signal
from functools import partial

import helpers
import pytest
import torch
import torch.nn.functional as F
from cases.batch_norm import (
    TOLERANCE,
    assert_checkpointing_matches_plain_loop,
    assert_encode_matches_plain_loop,
    assert_error_between_layers_ends_the_run,
    assert_every_kind_matches_plain_loop,
    assert_matches_plain_loop,
    block,
    float64_data,
    log_of,
    normed_model,
    step_with_fault,
)
from torch import nn

import raytrainer as rt


def accumulated(steps, model=normed_model):
    """Return the plain loop's model, for steps of several batches."""

    def step(model, batches):
        total = sum(helpers.mse(model, batch).loss * len(batch[0]) for batch in batches)
        return total / sum(len(batch[0]) for batch in batches)

    return helpers.plain_loop(steps, model=model, step=step)


def in_steps(batches, count):
    batches = list(batches)
    return [batches[first : first + count] for first in range(0, len(batches), count)]


def test_every_kind_matches_the_plain_loop_with_uneven_and_idle_ranks(trainer):
    assert_every_kind_matches_plain_loop(trainer, "ddp")


def test_large_mean_does_not_cancel_the_variance(trainer):
    def step(model, batch):
        return helpers.mse(model, [batch[0] + 1e6, batch[1]])

    def model():
        return nn.Sequential(nn.BatchNorm1d(4), helpers.linear()).double()

    assert_matches_plain_loop(
        trainer, float64_data(), settings={"workers": 2}, model=model, step=step
    )


@pytest.mark.parametrize("strategy", ["ddp"])
def test_checkpointed_block_called_twice_reuses_the_statistics_of_each_call(trainer, strategy):
    assert_checkpointing_matches_plain_loop(trainer, strategy)


@pytest.mark.parametrize("wrap", [lambda loader: loader, rt.WholeBatches], ids=["split", "whole"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_each_accumulated_batch_has_its_own_statistics(trainer, wrap, momentum):
    model = partial(normed_model, partial(nn.BatchNorm1d, momentum=momentum))
    learner, runner = helpers.learner(model=model, grad_accumulation=4), trainer(workers=3)
    result = runner.fit(learner, wrap(float64_data(42)))
    helpers.assert_close(result.model, accumulated(in_steps(float64_data(42), 4), model), TOLERANCE)
    first = accumulated(in_steps(float64_data(42), 4)[:1], model)
    helpers.assert_close(runner.replay(learner, wrap(float64_data(42)), 2).model, first, TOLERANCE)


def test_with_shards_a_batch_joins_the_nth_batch_of_all_ranks(trainer):
    """Rank 0 runs out first, and its buffers are those that count."""
    batches = list(float64_data(28, 4))
    shards = [batches[:3], batches[3:]]
    learner = helpers.learner(model=normed_model, grad_accumulation=2)
    result = trainer(workers=2).fit(learner, rt.Shards(lambda shard: shards[shard.rank]))
    joined = [list(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*shards, strict=False)]
    helpers.assert_close(result.model, accumulated(in_steps([*joined, batches[-1]], 2)), TOLERANCE)


class Routed(nn.Module):
    """Passes only the samples whose first feature exceeds 2 through `rare`."""

    def __init__(self, names=("stem", "rare", "head")):
        super().__init__()
        for name in names:
            self.add_module(name, block().double())

    def forward(self, inputs):
        hidden, marked = self.stem(inputs), inputs[:, 0] > 2
        if marked.any():
            hidden = hidden.index_put((marked,), self.rare(hidden[marked]))
        return self.head(hidden)[:, :2]


def marked():
    """Return data in which rank 0 of three never has a sample for `rare`."""
    batches = float64_data(18, 9)
    batches.dataset.tensors[0][:, 0].clamp_(max=2)[[4, 6, 8, 15, 16, 17]] = 3
    return batches


def test_layer_that_some_ranks_skip_sees_the_samples_of_the_others(trainer):
    assert_matches_plain_loop(trainer, marked(), settings={"workers": 3}, model=Routed)


def test_skipped_layer_that_is_defined_out_of_order_is_refused(trainer):
    learner = helpers.learner(model=partial(Routed, ("stem", "head", "rare")))
    with pytest.raises(rt.ConfigError, match=r"BatchNorm head\.1 in different orders"):
        trainer(workers=3).fit(learner, marked())


def leaving_out(model, batch):
    loss = helpers.mse(model, batch).loss
    return None if rt.context().rank == 0 else loss


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_rank_that_returns_none_still_contributes_to_the_statistics(trainer, strategy):
    def second_half(model, batch):
        return F.mse_loss(model(batch[0])[4:], batch[1][4:])

    learner = helpers.learner(model=normed_model, step=leaving_out)
    result = trainer(workers=2, strategy=strategy).fit(learner, float64_data(16))
    expected = helpers.plain_loop(float64_data(16), model=normed_model, step=second_half)
    helpers.assert_close(result.model, expected, TOLERANCE)


def test_layer_with_a_gradient_on_only_some_ranks_is_refused(trainer):
    def step(model, batch):
        hidden = model[0](batch[0])
        deeper = model[1](hidden)
        return (deeper if rt.context().rank else hidden).square().mean()

    with pytest.raises(rt.ConfigError, match=r"statistics of 1\.1, but its backward pass"):
        trainer(workers=2).fit(helpers.learner(model=normed_model, step=step), float64_data())


@pytest.mark.parametrize("strategy", ["ddp"])
def test_encode_and_step_each_see_the_global_batch(trainer, strategy):
    assert_encode_matches_plain_loop(trainer, strategy)


def test_callbacks_validation_and_copies_start_no_exchange(trainer):
    def step(model, batch):
        if rt.context().rank == 1:
            copy.deepcopy(model)(batch[0])
        return helpers.mse(model, batch)

    def model():
        return normed_model(partial(nn.BatchNorm1d, track_running_stats=False))

    forward_on_rank_1 = helpers.At(
        1, lambda context: context.model(torch.randn(4, 4).double()), rank=1
    )
    runner = trainer(workers=2, callbacks=[forward_on_rank_1])
    result = runner.fit(
        helpers.learner(model=model, step=step, valid_step=helpers.mse),
        float64_data(),
        float64_data(12, 4),
    )
    helpers.assert_close(result.model, helpers.plain_loop(float64_data(), model=model), TOLERANCE)


def halves(model, batch):
    return (
        sum(
            helpers.mse(model, half).loss for half in zip(*(t.chunk(2) for t in batch), strict=True)
        )
        / 2
    )


@pytest.mark.parametrize(
    ("learner", "settings", "notes"),
    [
        ({"batch_scope": "local"}, {"workers": 2}, 0),
        ({"micro_batch_size": 4}, {"workers": 2, "deterministic": True}, 1),
        ({"micro_batch_size": 4}, {"workers": 0}, 1),
    ],
    ids=["local", "deterministic", "micro_batch_size"],
)
def test_microbatches_keep_their_own_statistics_on_request(trainer, learner, settings, notes):
    result = trainer(**settings).fit(
        helpers.learner(model=normed_model, **learner), float64_data(24)
    )
    expected = helpers.plain_loop(float64_data(24), model=normed_model, step=halves)
    helpers.assert_close(*(dict(m.named_parameters()) for m in (result.model, expected)), TOLERANCE)
    assert log_of(result).count("BatchNorm normalises each microbatch") == notes


def test_micro_batch_size_that_splits_nothing_has_no_effect(trainer):
    result = assert_matches_plain_loop(
        trainer, float64_data(), {"micro_batch_size": 4}, settings={"workers": 2}
    )
    assert "BatchNorm" not in log_of(result)


def test_global_batch_of_one_sample_is_refused_as_in_torch(trainer):
    with pytest.raises(rt.TrainingError, match="Expected more than 1 value per channel"):
        trainer(workers=2).fit(helpers.learner(model=normed_model), float64_data(9))


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_error_between_two_batch_norm_layers_does_not_hang(trainer, backward):
    assert_error_between_layers_ends_the_run(trainer, "ddp", backward)


def test_out_of_memory_redoes_the_step_in_microbatches(trainer, tmp_path):
    def exhaust():
        if helpers.once(tmp_path / "exhausted"):
            raise torch.OutOfMemoryError

    def step(model, batch):
        steps.append(None)
        quarters = zip(
            *(tensor.chunk(1 if len(steps) == 1 else 4) for tensor in batch), strict=True
        )
        return torch.stack([helpers.mse(model, quarter).loss for quarter in quarters]).mean()

    learner = helpers.learner(
        model=normed_model, step=step_with_fault(exhaust), micro_batch_size="auto"
    )
    result, steps = trainer(workers=2).fit(learner, float64_data(32, 16)), []
    expected = helpers.plain_loop(float64_data(32, 16), model=normed_model, step=step)
    helpers.assert_close(*(dict(m.named_parameters()) for m in (result.model, expected)), TOLERANCE)
    assert log_of(result).count("BatchNorm normalises each microbatch") == 1


def test_worker_lost_between_two_layers_changes_nothing(trainer, tmp_path):
    def die():
        if helpers.once(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    result = trainer(workers=2).fit(
        helpers.learner(model=normed_model, step=step_with_fault(die, True)), float64_data()
    )
    assert (tmp_path / "died").exists()
    helpers.assert_close(
        result.model, helpers.plain_loop(float64_data(), model=normed_model), TOLERANCE
    )
