"""Kills and preempts real worker processes. The oracle is the same run without the fault.

These are a few cases of each kind. tests/unit runs many more with workers on threads.
"""

import fault_injection
import helpers
import pytest
import recovery_checks
from ray.train import ScalingConfig

import raytrainer as rt


@pytest.mark.parametrize(
    ("point", "strategy"),
    [("update", "ddp"), ("control sync", "zero1"), ("write", "zero1"), ("last pruning", "ddp")],
)
def test_kill_at_point_does_not_change_the_result(trainer, tmp_path, point, strategy):
    recovery_checks.check_kill_at_point(trainer, tmp_path, point, strategy)


@pytest.mark.parametrize(
    ("victim", "first_fault", "strategy"),
    [("survivor", fault_injection.kill, "ddp"), ("replacement", fault_injection.preempt, "zero1")],
)
def test_second_kill_during_recovery(trainer, tmp_path, victim, first_fault, strategy):
    recovery_checks.check_second_kill(trainer, tmp_path, victim, first_fault, strategy)


def test_survivors_continue_without_rank_0(trainer, tmp_path):
    recovery_checks.check_survivors_continue(trainer, tmp_path, rank=0)


def test_elastic_run_grows_back(trainer, tmp_path):
    recovery_checks.check_elastic_regrowth(trainer, tmp_path)


def test_run_that_loses_all_workers_continues_from_a_checkpoint(trainer, tmp_path):
    recovery_checks.check_restore_from_checkpoint(trainer, tmp_path, rank=None, strategy="ddp")


def test_preempted_worker_hands_its_state_over(trainer, tmp_path):
    recovery_checks.check_preemption(trainer, tmp_path)


def test_lost_fsdp_worker_costs_the_steps_since_the_replica(trainer, tmp_path):
    recovery_checks.check_rollback_to_replica(trainer, tmp_path, "fsdp", rank=0)


@pytest.mark.parametrize(
    ("call", "rank"), [("replica fetch", 0), ("shard write", 1), ("reduce-scatter", 1)]
)
def test_kill_in_a_sharded_save_or_backward_pass(trainer, tmp_path, call, rank):
    recovery_checks.check_kill_in_sharded_call(trainer, tmp_path, call, rank)


def test_predictions_are_written_once_despite_a_kill(trainer, tmp_path):
    recovery_checks.check_kill_in_predict(trainer, tmp_path)


@pytest.mark.parametrize("point", ["on_validation_end", "write"])
def test_mlflow_gets_each_value_once_from_an_elastic_run(trainer, tmp_path, mlflow_server, point):
    from mlflow import MlflowClient

    def fit(*callbacks, **settings):
        logger = rt.MLflow(mlflow_server.uri, every_steps=1)
        settings |= {"learner": {"micro_batch_size": 4}, "deterministic": True, "loggers": [logger]}
        result = fault_injection.fit(trainer, *callbacks, **settings)
        names = ["step/loss", "step/lr", "valid/loss", "valid/first", "train/calls"]
        history = MlflowClient(mlflow_server.uri).get_metric_history
        series = [
            sorted((metric.step, metric.value) for metric in history(result.mlflow_run_id, name))
            for name in names
        ]
        return fault_injection.kept(result), series

    kill = recovery_checks.kill_at_point(point, tmp_path)
    checkpoints, series = fit(kill, workers=ScalingConfig(num_workers=(1, 2)))
    expected_checkpoints, expected_series = fit()
    helpers.assert_same_bits(checkpoints, expected_checkpoints)
    assert (series, all(series)) == (expected_series, True)
