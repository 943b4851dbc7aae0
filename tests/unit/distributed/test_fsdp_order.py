"""Ranks follow a recorded order of FSDP's collectives, and may still leave it in any step."""

import gc
import weakref

import block_models
import helpers
import pytest
import recovery_checks
import torch
from block_models import Block, Net
from cases.fsdp import TOLERANCE
from thread_group import ThreadProcessGroup
from torch import nn
from torch.utils.checkpoint import checkpoint

import raytrainer as rt

STEPS = 12  # The order is followed from the third.


def data():
    """Return batches of six samples. A fifth input column holds each sample's step and place."""
    inputs, targets = helpers.regression(6 * STEPS).tensors
    marked = torch.cat([inputs, torch.arange(6.0 * STEPS)[:, None]], 1)
    return list(zip(marked.split(6), targets.split(6), strict=True))


class Branching(Net):
    """Runs each sample through the blocks that `path(step, place in the batch)` lists."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def forward(self, inputs):
        hidden = self.stem(inputs[:, :4])
        output = hidden.clone()
        paths = [self.path(int(mark) // 6 + 1, int(mark) % 6) for mark in inputs[:, 4]]
        for path in dict.fromkeys(paths):
            chosen = torch.tensor([other == path for other in paths])
            output[chosen] = nn.Sequential(*(self.blocks[n] for n in path))(hidden[chosen])
        return self.head(output)


USUAL = (0, 1, 2)
PATHS = {
    "one rank skips a block": lambda step, place: (0, 2) if step in (6, 9) and place < 2 else USUAL,
    "all skip a block": lambda step, place: (0, 2) if step >= 6 else USUAL,
    "one rank repeats one": lambda step, place: (0, 1, 1, 2) if step > 5 and place > 3 else USUAL,
    "one rank reverses": lambda step, place: (2, 1, 0) if step in (6, 7) and place < 2 else USUAL,
    "a block joins": lambda step, place: USUAL if step >= 7 else (0, 1),
    "a block for each rank": lambda step, place: (place // 2,),
}


def decaying(model):
    """Return an optimizer that shows a zero gradient where there should be none."""
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=0.1)


def fit(trainer, path, *callbacks, strategy="fsdp", workers=3, name=None):
    learner = helpers.learner(model=lambda: Branching(path), optimizer=decaying)
    runner = trainer(workers=workers, strategy=strategy, callbacks=callbacks, name=name)
    return runner.fit(learner, rt.Shards(lambda shard: shares(shard.rank, shard.world_size)))


def shares(rank, ranks):
    return [[part.chunk(ranks)[rank].clone() for part in batch] for batch in data()]


def plain_loop(path):
    return helpers.plain_loop(data(), model=lambda: Branching(path), optimizer=decaying)


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_ranks_that_leave_the_order_match_the_plain_loop(trainer, path):
    helpers.assert_close(fit(trainer, path).model, plain_loop(path), TOLERANCE)


def test_a_replica_that_leaves_the_order_matches_the_plain_loop(trainer):
    path = PATHS["one rank reverses"]
    result = fit(trainer, path, strategy=rt.FSDP(replicas=3), workers=6)
    helpers.assert_close(result.model, plain_loop(path), TOLERANCE)


def test_resume_just_before_a_rank_leaves_the_order_has_the_same_bits(trainer):
    def path(step, place):
        return (0, 1, 1, 2) if step == 6 and place < 2 else USUAL

    def run(name, *callbacks):
        return fit(trainer, path, *callbacks, name=name).model

    run("stopped", helpers.stop_at(5))
    helpers.assert_same_bits(run("stopped", helpers.stop_at(-1)), run("unbroken"))


@pytest.mark.parametrize("in_backward", [False, True], ids=["forward", "backward"])
def test_running_out_of_memory_within_the_order_only_redoes_the_step(trainer, in_backward):
    def fail(_=None):
        raise torch.OutOfMemoryError("CUDA out of memory")

    class MemoryLimited(Block):
        def forward(self, inputs):
            output, context = super().forward(inputs), rt.context()
            if (context.step, context.rank) == (7, 1) and len(inputs) > 2:
                output.register_hook(fail) if in_backward else fail()
            return output

    batches = helpers.loader(8 * STEPS)
    learner = block_models.learner(model=lambda: Net(MemoryLimited), micro_batch_size="auto")
    result = trainer(workers=2, strategy="fsdp").fit(learner, batches)
    helpers.assert_close(result.model, block_models.plain_loop(batches), TOLERANCE)


def test_a_validation_has_two_host_exchanges_for_each_forward_pass(trainer, monkeypatch):
    exchanges, exchange = [], ThreadProcessGroup.all_reduce_object

    def counted(group, *arguments):
        exchanges.append(group.rank)
        return exchange(group, *arguments)

    def count(batches):
        exchanges.clear()
        runner = trainer(workers=2, strategy="fsdp")
        runner.fit(block_models.learner(), helpers.loader(8), helpers.loader(8 * batches))
        return exchanges.count(0)

    monkeypatch.setattr(ThreadProcessGroup, "all_reduce_object", counted)
    assert 0 < count(9) - count(6) <= 2 * 3


class Recomputed(Net):
    """Checkpoints its blocks from outside, as torch's `checkpoint_sequential` does."""

    reentrant = False

    def body(self, hidden):
        first_two = nn.Sequential(*self.blocks[:2])
        hidden = checkpoint(first_two, hidden, use_reentrant=self.reentrant)
        return checkpoint(self.blocks[2], hidden, use_reentrant=self.reentrant)


class ReentrantlyRecomputed(Recomputed):
    reentrant = True


class PassingOn(Block):
    """Returns one of its inputs unchanged, as T5's layers return their position bias."""

    def forward(self, inputs, bias):
        return super().forward(inputs + bias), bias


class WithSharedBias(Net):
    def __init__(self):
        super().__init__(PassingOn)

    def body(self, hidden):
        bias = hidden.sin()
        for block in self.blocks:
            hidden, bias = block(hidden, bias)
        return hidden


class InPlace(Block):
    def forward(self, inputs):
        return inputs.add_(self.linear(self.norm(inputs.clone())).tanh())


@pytest.mark.parametrize(
    "model", [Recomputed, ReentrantlyRecomputed, WithSharedBias, lambda: Net(InPlace)]
)
def test_unusual_backward_passes_match_the_plain_loop(trainer, model):
    batches = helpers.loader(40)
    result = trainer(workers=2, strategy="fsdp").fit(block_models.learner(model=model), batches)
    helpers.assert_close(result.model, block_models.plain_loop(batches, model=model), TOLERANCE)


STORAGES = weakref.WeakSet()


class WatchShards(rt.Callback):
    """Keeps weak references to the memory of each block's shard, and of its moments."""

    def __init__(self, notes):
        self.notes = notes

    def on_step_end(self, context):
        for weight in (block.linear.weight for block in context.model.blocks):
            tensors = weight.to_local(), context.optimizer.state[weight]["exp_avg"]
            STORAGES.update(tensor.untyped_storage() for tensor in tensors)
        self.notes.add(len(STORAGES))


def test_no_shard_outlives_a_fit_or_a_recovery(trainer, tmp_path):
    seen = helpers.Notes(tmp_path / "seen")
    callbacks = [WatchShards(seen), recovery_checks.fault_after_step(tmp_path, 3, 1)]
    runner = trainer(workers=3, strategy="fsdp", callbacks=callbacks)
    runner.fit(block_models.learner(), helpers.loader(40))
    gc.collect()
    assert max(seen.rows()) >= (3 * 3 * 2,)  # Ranks, blocks and tensors.
    assert not STORAGES
