"""BatchNorm over the global batch. The oracle is the plain loop, running statistics included."""

import copy
import os
import signal
from functools import partial
from pathlib import Path

import helpers
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt

TOLERANCE = 1e-9


def data(samples=21, batch_size=8, dtype=torch.float64):
    """In float64, so that a small fault cannot pass for rounding."""
    tensors = (tensor.to(dtype) for tensor in helpers.regression(samples).tensors)
    return DataLoader(TensorDataset(*tensors), batch_size)


def block(norm=nn.BatchNorm1d):
    return nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh())


def normed(norm=nn.BatchNorm1d, dtype=torch.float64):
    return nn.Sequential(block(norm), block(norm), helpers.linear()).to(dtype)


class WithActivation(nn.BatchNorm2d):
    """As timm's, it has a `forward` of its own."""

    def forward(self, inputs):
        mean, variance = self.running_mean, self.running_var
        normalized = F.batch_norm(inputs, mean, variance, self.weight, self.bias, self.training)
        self.num_batches_tracked += self.training
        return normalized.relu_()


def every_kind():
    return nn.Sequential(
        nn.BatchNorm1d(4, momentum=None),
        nn.Linear(4, 24),
        nn.Unflatten(1, (3, 2, 2, 2)),
        nn.BatchNorm3d(3, affine=False),
        nn.Tanh(),
        nn.Flatten(3),
        WithActivation(3),
        nn.Conv2d(3, 2, 1).to(memory_format=torch.channels_last),
        nn.BatchNorm2d(2, momentum=0.3),
        nn.Flatten(2),
        nn.BatchNorm1d(2, track_running_stats=False),
        nn.Flatten(),
        nn.SyncBatchNorm(16),
        nn.BatchNorm1d(16).eval(),
        nn.Linear(16, 2),
    ).double()


def assert_plain(trainer, batches, learner=None, *, settings, model=normed, step=helpers.mse):
    result = trainer(**settings).fit(
        helpers.learner(model=model, step=step, **learner or {}), batches
    )
    helpers.assert_close(
        result.model, helpers.plain_loop(batches, model=model, step=step), TOLERANCE
    )
    assert result.warnings == []
    return result


def accumulated(steps, model=normed):
    """The plain loop, for steps of several batches."""

    def step(model, batches):
        total = sum(helpers.mse(model, batch).loss * len(batch[0]) for batch in batches)
        return total / sum(len(batch[0]) for batch in batches)

    return helpers.plain_loop(steps, model=model, step=step)


def in_steps(batches, count):
    batches = list(batches)
    return [batches[first : first + count] for first in range(0, len(batches), count)]


def log_of(result):
    return Path(result.path, "experiment.log").read_text()


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "main", "fsdp", rt.FSDP(replicas=2)], ids=str)
def test_every_kind_equals_the_plain_loop_with_uneven_and_idle_ranks(trainer, strategy):
    """Four ranks get 3, 2, 2 and 2 samples, and in the last step 1, 1, 1 and 0."""
    settings = {"workers": 4, "strategy": strategy}
    result = assert_plain(trainer, data(21, 9), settings=settings, model=every_kind)
    for module, built in zip(result.model, every_kind(), strict=True):
        assert type(module) is type(built)
        assert "forward" not in vars(module)


def test_gradient_buckets_wait_for_the_exchanges_over_gloo(trainer, monkeypatch):
    def model():
        wide = nn.Linear(4, 400), nn.BatchNorm1d(400), nn.Linear(400, 400), nn.Linear(400, 2)
        return nn.Sequential(*wide).double()

    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
    result = assert_plain(trainer, data(18), settings={"workers": 3}, model=model)
    assert "Gloo" in log_of(result)


def test_a_large_mean_does_not_cancel_the_variance(trainer):
    def step(model, batch):
        return helpers.mse(model, [batch[0] + 1e6, batch[1]])

    def model():
        return nn.Sequential(nn.BatchNorm1d(4), helpers.linear()).double()

    assert_plain(trainer, data(), settings={"workers": 2}, model=model, step=step)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_one_worker(trainer, precision):
    def step(model, batch):
        return helpers.mse(model, batch).loss / 16  # Else fp16 overflows, and skips steps.

    model, batches = partial(normed, dtype=torch.float32), data(48, dtype=torch.float32)
    learner = helpers.learner(model=model, step=step, precision=precision)
    alone, together = (trainer(workers=n).fit(learner, batches) for n in (0, 3))
    assert not any(rt.open_run(together.path).steps()["skipped"].to_pylist())
    helpers.assert_close(together.model, alone.model, 1e-2 if precision == "bf16" else 2e-3)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_checkpointed_blocks_that_run_twice_recall_each_calls_statistics(trainer, strategy):
    def step(model, batch):
        return helpers.mse(model, batch).loss + model(batch[0].square()).square().mean()

    settings = {"workers": 3, "strategy": strategy}
    assert_plain(trainer, data(18), {"grad_checkpointing": True}, settings=settings, step=step)


def test_a_compiled_model_equals_the_plain_loop(trainer):
    assert_plain(trainer, data(), {"compile": {"backend": "aot_eager"}}, settings={"workers": 2})


def test_a_gradient_penalty_equals_the_plain_loop(trainer):
    def step(model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        return helpers.mse(model, batch).loss + 0.1 * slopes.square().mean()

    assert_plain(trainer, data(19), settings={"workers": 4}, step=step)


@pytest.mark.parametrize("wrap", [lambda loader: loader, rt.WholeBatches], ids=["split", "whole"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_each_accumulated_batch_has_its_own_statistics(trainer, wrap, momentum):
    model = partial(normed, partial(nn.BatchNorm1d, momentum=momentum))
    learner, own = helpers.learner(model=model, grad_accumulation=4), trainer(workers=3)
    result = own.fit(learner, wrap(data(42)))
    helpers.assert_close(result.model, accumulated(in_steps(data(42), 4), model), TOLERANCE)
    first = accumulated(in_steps(data(42), 4)[:1], model)
    helpers.assert_close(own.replay(learner, wrap(data(42)), 2).model, first, TOLERANCE)


def test_under_shards_a_batch_is_the_nth_of_all_ranks(trainer):
    """Rank 0 runs out first, and its buffers are those that count."""
    batches = list(data(28, 4))
    shards = [batches[:3], batches[3:]]
    learner = helpers.learner(model=normed, grad_accumulation=2)
    result = trainer(workers=2).fit(learner, rt.Shards(lambda shard: shards[shard.rank]))
    joined = [list(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*shards, strict=False)]
    helpers.assert_close(result.model, accumulated(in_steps([*joined, batches[-1]], 2)), TOLERANCE)


@pytest.mark.slow
def test_under_ray_data_a_batch_is_all_ranks_rows(trainer, pool):
    import ray

    def step(model, batch):
        return helpers.mse(model, [batch["x"], batch["y"]])

    rows = [{"x": x.numpy(), "y": y.numpy()} for x, y in data(16).dataset]
    batches = rt.RayData(ray.data.from_items(rows, override_num_blocks=2), batch_size=16)
    result = trainer(workers=2).fit(helpers.learner(model=normed, step=step), batches)
    helpers.assert_close(result.model, helpers.plain_loop(data(16, 16), model=normed), TOLERANCE)


class Routed(nn.Module):
    """Only the samples with a mark pass `rare`."""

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
    """Rank 0 of three never has a mark."""
    batches = data(18, 9)
    batches.dataset.tensors[0][:, 0].clamp_(max=2)[[4, 6, 8, 15, 16, 17]] = 3
    return batches


def test_a_layer_that_some_ranks_skip_sees_the_samples_of_the_others(trainer):
    assert_plain(trainer, marked(), settings={"workers": 3}, model=Routed)


def test_a_skipped_layer_that_is_defined_out_of_order_is_refused(trainer):
    learner = helpers.learner(model=partial(Routed, ("stem", "head", "rare")))
    with pytest.raises(rt.ConfigError, match=r"BatchNorm head\.1 in different orders"):
        trainer(workers=3).fit(learner, marked())


def leaving_out(model, batch):
    loss = helpers.mse(model, batch).loss
    return None if rt.context().rank == 0 else loss


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_rank_that_returns_none_still_has_its_samples_in_the_statistics(trainer, strategy):
    def second_half(model, batch):
        return F.mse_loss(model(batch[0])[4:], batch[1][4:])

    learner = helpers.learner(model=normed, step=leaving_out)
    result = trainer(workers=2, strategy=strategy).fit(learner, data(16))
    expected = helpers.plain_loop(data(16), model=normed, step=second_half)
    helpers.assert_close(result.model, expected, TOLERANCE)


def test_a_layer_that_only_some_ranks_losses_depend_on_is_refused(trainer):
    def step(model, batch):
        hidden = model[0](batch[0])
        deeper = model[1](hidden)
        return (deeper if rt.context().rank else hidden).square().mean()

    with pytest.raises(rt.ConfigError, match=r"statistics of 1\.1, but its backward pass"):
        trainer(workers=2).fit(helpers.learner(model=normed, step=step), data())


def test_phases_equal_one_worker(trainer):
    def critic(model, batch):
        made = model["maker"](batch[0]).detach()
        return (model["critic"](made) - model["critic"](batch[0]) + 1).square().mean()

    def maker(model, batch):
        return model["critic"](model["maker"](batch[0])).square().mean()

    learner = rt.Learner(
        model=lambda: nn.ModuleDict({"maker": block().double(), "critic": normed()}),
        phases=[
            rt.Phase("critic", critic, lambda model: helpers.sgd(model["critic"])),
            rt.Phase("maker", maker, lambda model: helpers.sgd(model["maker"])),
        ],
    )
    alone, together = (trainer(workers=n).fit(learner, data(18)).model for n in (0, 3))
    helpers.assert_close(together, alone, TOLERANCE)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_encode_and_its_step_each_see_the_whole_batch(trainer, strategy):
    def encode(model, batch):
        return model[0](batch[0]), batch[1]

    def step(model, rows):
        return F.mse_loss(model[2](model[1](rows[0])), rows[1].detach())

    learner = helpers.learner(model=normed, encode=encode, step=step)
    own = trainer(workers=3, strategy=strategy)
    result = own.fit(learner, data(18))
    helpers.assert_close(result.model, helpers.plain_loop(data(18), model=normed), TOLERANCE)
    replay = own.replay(learner, data(18), 3)
    assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-6)
    helpers.assert_close(
        replay.model, helpers.plain_loop(list(data(18))[:2], model=normed), TOLERANCE
    )


def test_sync_batch_norm_works_on_cpus_beside_a_steps_own_collectives(trainer):
    def step(model, batch):
        output = helpers.mse(model, batch)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))
        return output

    model = partial(normed, nn.SyncBatchNorm)
    settings = {"workers": 2}
    assert_plain(trainer, data(), {"lockstep": True}, settings=settings, model=model, step=step)


def test_a_replay_leaves_sync_batch_norm_as_torch_has_it(trainer):
    learner, own = helpers.learner(model=partial(normed, nn.SyncBatchNorm)), trainer(workers=2)
    forward = nn.SyncBatchNorm.forward
    own.fit(learner, data())
    assert own.replay(learner, data(), 2).warnings == []
    assert nn.SyncBatchNorm.forward is forward


def test_callbacks_validation_and_copies_start_no_exchange(trainer):
    def step(model, batch):
        if rt.context().rank == 1:
            copy.deepcopy(model)(batch[0])
        return helpers.mse(model, batch)

    def model():
        return normed(partial(nn.BatchNorm1d, track_running_stats=False))

    alone = helpers.At(1, lambda context: context.model(torch.randn(4, 4).double()), rank=1)
    own = trainer(workers=2, callbacks=[alone])
    result = own.fit(
        helpers.learner(model=model, step=step, valid_step=helpers.mse), data(), data(12, 4)
    )
    helpers.assert_close(result.model, helpers.plain_loop(data(), model=model), TOLERANCE)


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
    result = trainer(**settings).fit(helpers.learner(model=normed, **learner), data(24))
    expected = helpers.plain_loop(data(24), model=normed, step=halves)
    helpers.assert_close(*(dict(m.named_parameters()) for m in (result.model, expected)), TOLERANCE)
    assert log_of(result).count("BatchNorm normalises each microbatch") == notes


def test_a_micro_batch_size_that_splits_no_share_changes_nothing(trainer):
    result = assert_plain(trainer, data(), {"micro_batch_size": 4}, settings={"workers": 2})
    assert "BatchNorm" not in log_of(result)


def test_a_global_batch_of_one_sample_is_refused_as_in_torch(trainer):
    with pytest.raises(rt.TrainingError, match="Expected more than 1 value per channel"):
        trainer(workers=2).fit(helpers.learner(model=normed), data(9))


def striking(blow, backward=False):
    """In step 2, rank 1 calls `blow` between the two layers."""

    def step(model, batch):
        hidden = model[0](batch[0])
        if (rt.context().step, rt.context().rank) == (2, 1):
            hidden.register_hook(lambda _: blow()) if backward else blow()
        return F.mse_loss(model[2](model[1](hidden)), batch[1])

    return step


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("how", ["ddp", "fsdp", "lockstep"])
def test_an_error_between_two_layers_hangs_nobody(trainer, how, backward):
    def fail():
        raise RuntimeError("on one rank")

    learner = helpers.learner(
        model=normed, step=striking(fail, backward), lockstep=how == "lockstep"
    )
    with pytest.raises(rt.TrainingError, match="on one rank"):
        trainer(workers=2, strategy="fsdp" if how == "fsdp" else "ddp").fit(learner, data(6, 2))


def test_running_out_of_memory_redoes_the_step_in_microbatches(trainer, tmp_path):
    def exhaust():
        if helpers.once(tmp_path / "exhausted"):
            raise torch.OutOfMemoryError

    def step(model, batch):
        steps.append(None)
        quarters = zip(
            *(tensor.chunk(1 if len(steps) == 1 else 4) for tensor in batch), strict=True
        )
        return torch.stack([helpers.mse(model, each).loss for each in quarters]).mean()

    learner = helpers.learner(model=normed, step=striking(exhaust), micro_batch_size="auto")
    result, steps = trainer(workers=2).fit(learner, data(32, 16)), []
    expected = helpers.plain_loop(data(32, 16), model=normed, step=step)
    helpers.assert_close(*(dict(m.named_parameters()) for m in (result.model, expected)), TOLERANCE)
    assert log_of(result).count("BatchNorm normalises each microbatch") == 1


def test_a_death_between_two_layers_changes_nothing(trainer, tmp_path):
    def die():
        if helpers.once(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    result = trainer(workers=2).fit(helpers.learner(model=normed, step=striking(die, True)), data())
    assert (tmp_path / "died").exists()
    helpers.assert_close(result.model, helpers.plain_loop(data(), model=normed), TOLERANCE)


def test_a_replay_pools_the_statistics_and_keeps_each_ranks_draws_and_attributes(trainer):
    def model():
        return nn.Sequential(block(), nn.Dropout(0.3), block(), nn.Dropout(0.3), helpers.linear())

    def step(model, batch):
        model.targets = batch[1] + rt.context().rank
        return F.mse_loss(model(batch[0]), model.targets + rt.context().rank)

    learner, own = helpers.learner(model=model, step=step, grad_accumulation=2), trainer(workers=3)
    rows = rt.open_run(own.fit(learner, helpers.loader(42)).path).steps().to_pylist()
    replay = own.replay(learner, helpers.loader(42), 3)
    assert replay.warnings == []
    assert [replay.loss, replay.run()] == pytest.approx([rows[2]["loss"]] * 2, rel=1e-5)
    norm = nn.utils.get_total_norm([each.grad for each in replay.model.parameters()])
    assert norm.item() == pytest.approx(rows[2]["grad_norm"], rel=1e-5)
