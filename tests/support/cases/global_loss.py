"""Checks that the example losses match the plain loop, for any split and strategy."""

import example_losses
import helpers
import pytest
import scenarios
import torch
from example_losses import (
    LOSSES,
    Tagger,
    assert_as_plain_loop,
    loader,
    make_learner,
    methods,
)
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, default_collate

import raytrainer as rt

# The losses, workers and microbatch sizes for tests/unit: each method of combining microbatches.
QUICK_LOSSES = [
    ("mean", 2, None),
    ("padded", 2, None),
    ("two terms", 0, 3),
    ("contrastive", 2, None),
]


def assert_loss_matches_plain_loop(trainer, loss, workers, micro):
    """Assert the plain loop's result, and that outputs are gathered only where they must be."""
    learner = make_learner(loss, micro_batch_size=micro)
    result = trainer(workers=workers, checkpoints=None).fit(learner, loader(), loader())
    assert_as_plain_loop(result, learner, loader(), valid=loader())
    # Only the losses from "dice by class" on relate the samples, and so need gathering.
    gathers = list(LOSSES).index(loss) >= list(LOSSES).index("dice by class")
    assert ("gathered" in methods(result)[-1]) == gathers


# A loss that is rescaled by a count, one that is rescaled term by term, and a gathered one.
EACH_METHOD = pytest.mark.parametrize("loss", ["padded", "two terms", "contrastive"])


class WithDropout(Tagger):
    """Draws random numbers in its forward pass."""

    def forward(self, tokens):
        return super().forward(nn.functional.dropout(tokens, 0.3, self.training))


class WithBatchNorm(Tagger):
    """Has a BatchNorm layer between its blocks."""

    def __init__(self):
        super().__init__()
        self.blocks.insert(1, nn.BatchNorm1d(4))


def assert_batch_norm_matches_plain_loop(trainer, loss, strategy):
    """Train with global BatchNorm on data in which one rank has no label."""
    data = loader(18, lengths=[1, 2, 3, 4, 4, 2, 0, 0] * 2 + [1, 3])
    learner = make_learner(loss, model=WithBatchNorm)
    assert_as_plain_loop(trainer(workers=3, strategy=strategy).fit(learner, data), learner, data)


def assert_error_in_loss_ends_the_run(trainer, loss, strategy, rank):
    """Raise in the loss on `rank`, and assert that `fit` reports the error."""

    def failing(*parts):
        assert (rt.context().rank, rt.context().step) != (rank, 4), "on purpose"
        return LOSSES[loss](*parts)

    with pytest.raises(rt.TrainingError, match="on purpose"):
        trainer(workers=2, strategy=strategy, epochs=2).fit(make_learner(failing), loader())


def assert_mixed_precision_keeps_method(trainer, loss, precision):
    """Assert the method that float32 takes, and the weights of one process."""
    unsplit, split = (
        trainer(workers=n, epochs=3).fit(make_learner(loss, precision=precision), loader())
        for n in (0, 2)
    )
    exact = trainer().fit(make_learner(loss, micro_batch_size=4), loader())
    assert (
        example_losses.methods(split)[-1].split("The loss")[1] in example_losses.methods(exact)[-1]
    )
    helpers.assert_close(split.model, unsplit.model, 5e-3)


def assert_replay_gives_recorded_loss(trainer, loss, model):
    """Replay steps of a run on three workers, and assert the recorded losses."""
    learner, runner = make_learner(loss, model=model), trainer(name="r", workers=3, epochs=2)
    runner.fit(learner, loader(18))
    for step in (2, 5, 6):
        replay = runner.replay(learner, loader(18), step)
        assert (replay.warnings, replay.loss) == ([], pytest.approx(replay.recorded_loss, rel=1e-5))
        assert replay.run() == pytest.approx(replay.loss, rel=1e-6)


def assert_unlabelled_microbatches_have_no_effect(trainer, loss, workers, micro):
    """Assert the plain loop's result on data in which some microbatches have no label."""
    data = loader(24, lengths=[0, 0, 0, 0, 1, 2, 3, 4, 4, 1, 2, 1, 0, 0, 0, 0] + [0] * 7 + [2])
    learner = make_learner(loss, micro_batch_size=micro)
    assert_as_plain_loop(
        trainer(workers=workers).fit(learner, data, data), learner, data, valid=data
    )


def assert_late_padding_is_noticed(trainer, loss):
    """Assert the plain loop's result on data in which only the last batch is padded."""
    data, learner = loader(32, lengths=[4] * 24 + [1, 1, 2, 1, 4, 4, 3, 4]), make_learner(loss)
    assert_as_plain_loop(trainer(workers=2).fit(learner, data), learner, data)


def standardised(samples):
    """Collate with the batch's own mean and spread."""
    tokens, *rest = default_collate(samples)
    return (tokens - tokens.mean(0)) / (tokens.std() + 1), *rest


def unmasked_padding(samples):
    """Pad to the batch's longest sample, and give no mask."""
    rows = [tokens[: int((labels >= 0).sum())] for tokens, labels, _ in samples]
    return pad_sequence(rows, batch_first=True), None, default_collate(samples)[2]


def assert_collate_fn_sees_global_batch(trainer, collate, workers, micro):
    """Assert the plain loop's result with a `collate` that relates the samples."""
    data = loader(lengths=[1, 4, 2, 2, 1, 1, 2, 1] * 2 + [2, 1, 3, 1, 1, 2], collate_fn=collate)
    learner = make_learner("mean", micro_batch_size=micro)
    assert_as_plain_loop(
        trainer(workers=workers).fit(learner, data, data), learner, data, valid=data
    )


def assert_shards_form_one_batch(trainer, loss, size):
    """Train on two shards of unequal length, and assert the result of their joined batches."""
    samples, parts = example_losses.dataset(5 * size), [range(3 * size), range(3 * size, 5 * size)]
    shards = rt.Shards(lambda shard: DataLoader(Subset(samples, parts[shard.rank]), size))
    rows = [[i for part in parts for i in part[n * size : (n + 1) * size]] for n in range(3)]
    learner = make_learner(loss)
    assert_as_plain_loop(
        trainer(workers=2).fit(learner, shards), learner, [samples[indices] for indices in rows]
    )


def assert_logged_values_are_global(trainer, loss, workers, micro):
    """Assert that a split batch logs the values of an unsplit one."""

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


def assert_deterministic_keeps_the_bits(trainer, loss):
    """Assert the same run in one process and on two and three workers."""
    learner = make_learner(loss, model=WithDropout, micro_batch_size=2)
    single, *others = (
        trainer(workers=n, deterministic=True).fit(learner, loader(18), loader(18))
        for n in (0, 2, 3)
    )
    for other in others:
        scenarios.assert_same_run(other, single)


def assert_lost_worker_changes_nothing(trainer, tmp_path, loss):
    """Kill a worker in a step, and assert the uninterrupted run's result."""
    step, runner = make_learner(loss).step, trainer(workers=2, epochs=2)
    dying = scenarios.dying(step, tmp_path / "died", step=4)
    runs = [
        runner.fit(make_learner(loss, model=WithDropout, step=step_function), loader())
        for step_function in (dying, step)
    ]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


def assert_each_phase_has_its_own_method(trainer, losses):
    """Train a phase for each of two losses, and assert the plain loop's weights."""
    parts = [lambda model: helpers.sgd(model.head), lambda model: helpers.sgd(model.blocks)]
    phases = [
        rt.Phase(name, make_learner(name).step, part)
        for name, part in zip(losses, parts, strict=True)
    ]
    torch.manual_seed(0)
    model = Tagger()
    optimizers = [part(model) for part in parts]
    for batch in loader():
        for phase, optimizer in zip(phases, optimizers, strict=True):
            model.zero_grad()
            phase.step(model, batch).backward()
            optimizer.step()
    result = trainer(workers=2).fit(rt.Learner(model=Tagger, phases=phases), loader())
    helpers.assert_close(result.model, model, 1e-5)


def assert_out_of_memory_keeps_the_result(trainer, loss):
    """Let only three samples fit in memory, and assert the plain loop's result."""

    class MemoryLimited(Tagger):
        def forward(self, tokens):
            if len(tokens) > 3 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(tokens)

    result = trainer(workers=2).fit(
        make_learner(loss, model=MemoryLimited, micro_batch_size="auto"), loader()
    )
    assert_as_plain_loop(result, make_learner(loss), loader())
