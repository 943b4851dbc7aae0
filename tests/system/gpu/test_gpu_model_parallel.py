"""Trains with context and tensor parallelism and FSDP over NCCL. The oracle is a plain loop."""

import helpers
import pytest
import split_language_models as lm
from fault_injection import Strike, kill

BOTH_AXES = lm.layout(4, context=2, tensor=2, strategy="fsdp")


def test_both_axes_with_fsdp_match_a_plain_loop(trainer):
    train, valid = lm.loader(), lm.loader(samples=3, seed=1)
    result = trainer(**BOTH_AXES).fit(lm.learner(clip_norm=0.5), train, valid)
    expected = lm.plain_loop("llama", train, clip_norm=0.5, device="cuda")
    helpers.assert_close(result.model, expected, 2e-5)
    assert result.metrics["valid/loss"] == pytest.approx(lm.mean_loss(expected, valid), rel=1e-5)


def test_run_survives_a_worker_that_is_killed_while_its_peers_wait_in_nccl(trainer, tmp_path):
    """The worker dies after it has agreed with its peers on an all-gather, which they launch."""
    gather = "raytrainer.distributed.peer_collectives.all_gather_slices"
    strike = Strike(tmp_path / "fault", kill, "on_step_end", then=gather, step=1, rank=2)
    result = trainer(**BOTH_AXES, callbacks=[strike]).fit(lm.learner(), lm.loader())
    assert (tmp_path / "fault-2").exists()
    helpers.assert_close(result.model, lm.plain_loop("llama", lm.loader(), device="cuda"), 2e-5)
