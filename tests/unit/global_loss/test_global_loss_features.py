"""Each method of combining microbatch losses holds with other features, and through faults.

The oracle is the plain loop, or an uninterrupted run.
"""

import pytest
import torch
from cases.global_loss import (
    EACH_METHOD,
    assert_batch_norm_matches_plain_loop,
    assert_deterministic_keeps_the_bits,
    assert_each_phase_has_its_own_method,
    assert_error_in_loss_ends_the_run,
    assert_lost_worker_changes_nothing,
    assert_mixed_precision_keeps_method,
    assert_out_of_memory_keeps_the_result,
)
from example_losses import Tagger, assert_as_plain_loop, loader, make_learner


@pytest.mark.parametrize(("loss", "strategy"), [("padded", "ddp")])
def test_global_batch_norm_matches_the_plain_loop(trainer, loss, strategy):
    assert_batch_norm_matches_plain_loop(trainer, loss, strategy)


@pytest.mark.parametrize("loss", ["two terms"])
def test_deterministic_gives_the_same_bits_on_any_worker_count(trainer, loss):
    assert_deterministic_keeps_the_bits(trainer, loss)


@pytest.mark.parametrize("loss", ["contrastive"])
def test_lost_worker_changes_nothing(trainer, tmp_path, loss):
    assert_lost_worker_changes_nothing(trainer, tmp_path, loss)


@EACH_METHOD
@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 1)])
def test_error_on_one_rank_does_not_hang(trainer, loss, strategy, rank):
    assert_error_in_loss_ends_the_run(trainer, loss, strategy, rank)


@pytest.mark.parametrize("losses", [("padded", "two terms")])
def test_each_phase_has_its_own_method(trainer, losses):
    assert_each_phase_has_its_own_method(trainer, losses)


@pytest.mark.parametrize(("loss", "precision"), [("padded", "bf16")])
def test_mixed_precision_takes_the_same_method(trainer, loss, precision):
    assert_mixed_precision_keeps_method(trainer, loss, precision)


@pytest.mark.parametrize("loss", ["contrastive"])
def test_out_of_memory_halves_microbatches_and_keeps_the_result(trainer, loss):
    assert_out_of_memory_keeps_the_result(trainer, loss)


def test_validation_batch_that_does_not_fit_on_one_worker_is_split(trainer):
    class MemoryLimited(Tagger):
        def forward(self, tokens):
            if len(tokens) > 5:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(tokens)

    result = trainer(workers=2).fit(make_learner("padded", model=MemoryLimited), loader(), loader())
    assert_as_plain_loop(result, make_learner("padded"), loader(), valid=loader())
