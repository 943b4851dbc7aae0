"""Checks that the example losses match the plain loop, for any split and strategy."""

import example_losses
import helpers
import pytest
from example_losses import LOSSES, Tagger, assert_as_plain_loop, loader, make_learner, methods
from torch import nn

import raytrainer as rt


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
