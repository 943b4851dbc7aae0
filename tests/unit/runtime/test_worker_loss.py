"""Kills and preempts workers of fixed and elastic runs.

The oracle is the same deterministic run in a single process, which must be matched bit for bit.
"""

import fault_injection
import helpers
import pytest
import recovery_checks
from ray.train import ScalingConfig
from recovery_checks import assert_matches_single_process, deterministic_fit, signalling_step

import raytrainer as rt
from raytrainer.tracking import event_buffer


def test_survivors_continue_and_repeat_only_the_interrupted_step(trainer, tmp_path):
    recovery_checks.check_survivors_continue(trainer, tmp_path, rank=0)


def test_fixed_size_run_waits_for_a_replacement_in_validation(trainer, tmp_path):
    events, valid_step = helpers.Events(), signalling_step(tmp_path, 8, 0)
    result = deterministic_fit(trainer, valid_step=valid_step, workers=2, progress=events)
    assert_matches_single_process(result, trainer)
    assert [change.workers for change in events.of(rt.WorkersChanged)] == [2]


def test_elastic_run_grows_back(trainer, tmp_path):
    recovery_checks.check_elastic_regrowth(trainer, tmp_path)


@pytest.mark.parametrize(("rank", "strategy"), [(None, "ddp"), (1, "zero1")])
def test_state_that_no_worker_holds_comes_from_a_checkpoint(trainer, tmp_path, rank, strategy):
    recovery_checks.check_restore_from_checkpoint(trainer, tmp_path, rank, strategy)


@pytest.mark.parametrize("first", [0, 1])
def test_steps_stay_recorded_if_the_survivor_dies_after_a_join(
    trainer, tmp_path, monkeypatch, first
):
    monkeypatch.setattr(event_buffer, "_SEND_INTERVAL_SECONDS", 3600)

    def step(model, batch):
        context = rt.context()
        if context.step == 7 and (
            (context.rank == first and helpers.once(tmp_path / "first"))
            or (context.rank == 0 and joined.exists() and helpers.once(tmp_path / "second"))
        ):
            fault_injection.kill()
        return helpers.mse(model, batch)

    joined, callback = tmp_path / "joined", rt.Callback()
    callback.on_start = lambda context: context.step and joined.touch()
    result = deterministic_fit(trainer, step=step, workers=2, callbacks=[callback])
    assert (tmp_path / "second").exists()
    assert_matches_single_process(result, trainer)


def test_preempted_worker_hands_its_state_over(trainer, tmp_path):
    recovery_checks.check_preemption(trainer, tmp_path)


def test_too_many_failures_save_and_raise(trainer, tmp_path):
    settings = {
        "workers": ScalingConfig(num_workers=(1, 2)),
        "recovery": rt.Recovery(max_failures=0),
    }
    with pytest.raises(rt.TrainingError, match=r"Worker 1 died.*max_failures=0"):
        deterministic_fit(trainer, name="r", step=signalling_step(tmp_path, 6, 1), **settings)
    assert_matches_single_process(deterministic_fit(trainer, name="r"), trainer)


def test_predictions_are_written_once_despite_a_kill(trainer, tmp_path):
    recovery_checks.check_kill_in_predict(trainer, tmp_path)
