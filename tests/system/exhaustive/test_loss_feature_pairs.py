"""Each method of combining microbatch losses with each other feature, against the plain loop.

The representative cases are in tests/unit/global_loss/test_global_loss_features.py.
"""

import pytest
import scenarios
from cases.global_loss import (
    EACH_METHOD,
    WithBatchNorm,
    WithDropout,
    assert_batch_norm_matches_plain_loop,
    assert_deterministic_keeps_the_bits,
    assert_each_phase_has_its_own_method,
    assert_error_in_loss_ends_the_run,
    assert_lost_worker_changes_nothing,
    assert_mixed_precision_keeps_method,
    assert_out_of_memory_keeps_the_result,
    assert_replay_gives_recorded_loss,
)
from example_losses import assert_as_plain_loop, loader, make_learner


@EACH_METHOD
@pytest.mark.parametrize("micro", [None, 2])
def test_fsdp_matches_the_plain_loop_and_resumes(trainer, loss, micro):
    settings = {"workers": 3, "strategy": "fsdp", "epochs": 2}
    arguments = make_learner(loss, micro_batch_size=micro), loader(18), loader(18)
    uninterrupted = trainer(**settings).fit(*arguments)
    assert_as_plain_loop(uninterrupted, arguments[0], loader(18), epochs=2, valid=loader(18))
    scenarios.assert_same_run(
        scenarios.resumed(trainer, *arguments, stop=3, **settings), uninterrupted
    )


@pytest.mark.parametrize(
    ("loss", "strategy"),
    [
        ("padded", "fsdp"),
        ("two terms", "ddp"),
        ("two terms", "fsdp"),
        ("contrastive", "ddp"),
        ("contrastive", "fsdp"),
    ],
)
def test_global_batch_norm_matches_the_plain_loop(trainer, loss, strategy):
    assert_batch_norm_matches_plain_loop(trainer, loss, strategy)


@EACH_METHOD
@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("fsdp", 0), ("fsdp", 1)])
def test_error_on_one_rank_does_not_hang(trainer, loss, strategy, rank):
    assert_error_in_loss_ends_the_run(trainer, loss, strategy, rank)


@pytest.mark.parametrize(
    ("loss", "precision"),
    [
        ("padded", "fp16"),
        ("two terms", "bf16"),
        ("two terms", "fp16"),
        ("contrastive", "bf16"),
        ("contrastive", "fp16"),
    ],
)
def test_mixed_precision_takes_the_same_method(trainer, loss, precision):
    assert_mixed_precision_keeps_method(trainer, loss, precision)


@pytest.mark.parametrize(
    ("loss", "model"),
    [
        ("padded", WithDropout),
        ("padded", WithBatchNorm),
        ("two terms", WithDropout),
        ("two terms", WithBatchNorm),
        ("contrastive", WithDropout),
        ("contrastive", WithBatchNorm),
    ],
)
def test_replay_gives_the_recorded_loss(trainer, loss, model):
    assert_replay_gives_recorded_loss(trainer, loss, model)


@pytest.mark.parametrize("loss", ["padded", "contrastive"])
def test_deterministic_gives_the_same_bits_on_any_worker_count(trainer, loss):
    assert_deterministic_keeps_the_bits(trainer, loss)


@pytest.mark.parametrize("loss", ["two terms"])
def test_lost_worker_changes_nothing(trainer, tmp_path, loss):
    assert_lost_worker_changes_nothing(trainer, tmp_path, loss)


@pytest.mark.parametrize("losses", [("padded", "contrastive")])
def test_each_phase_has_its_own_method(trainer, losses):
    assert_each_phase_has_its_own_method(trainer, losses)


@EACH_METHOD
def test_compiled_model_matches_the_plain_loop(trainer, loss):
    learner = make_learner(loss, compile={"backend": "aot_eager"}, micro_batch_size=4)
    assert_as_plain_loop(trainer().fit(learner, loader(24)), learner, loader(24))


@pytest.mark.parametrize("loss", ["padded", "two terms"])
def test_out_of_memory_halves_microbatches_and_keeps_the_result(trainer, loss):
    assert_out_of_memory_keeps_the_result(trainer, loss)
