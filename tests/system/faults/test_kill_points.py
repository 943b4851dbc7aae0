"""A worker is killed at each named point of the best step, and the run ends as the unbroken one.

Each kill costs a worker's start, so these are `make test-faults`.
"""

import time

import fault_injection
import helpers
import pytest
from fault_injection import BEST, Strike
from ray.train import ScalingConfig

import raytrainer as rt

WRITE = "raytrainer.checkpoint.store:CheckpointStore.write"
PRUNE = "raytrainer.checkpoint.pruning.remove_checkpoint"
# The hook, the call after it, the step, the victim, and whether train metrics are in the balance.
POINTS = {
    "on_step_end": ("on_step_end", None, BEST, 1, True),
    "an update": ("on_step_end", "raytrainer.optim.ema:MovingAverage.update", BEST - 1, 0, True),
    "on_validation_end": ("on_validation_end", None, BEST, 1, False),
    "on_epoch_end": ("on_epoch_end", None, BEST, 0, False),
    "a meeting": (
        "on_epoch_end",
        "raytrainer.runtime.ray.worker_client:RayControlClient.verdict",
        BEST,
        0,
        False,
    ),
    "before the save": ("on_epoch_end", "raytrainer:Training.save", BEST, 1, False),
    "the copy": (
        "on_epoch_end",
        "raytrainer.state.distributed_state:DistributedState.gather_state_dict",
        BEST,
        0,
        False,
    ),
    "the write": ("on_epoch_end", WRITE, BEST, 0, False),
    "the last write": ("on_epoch_end", WRITE, 12, 0, False),
    "the last pruning": ("on_epoch_end", PRUNE, 12, 0, False),
}


def strike_at(point, tmp_path):
    hook, then, step, rank, _ = POINTS[point]

    def blow():
        time.sleep(0.5 * (then == WRITE))  # The others get as far ahead as they can.
        fault_injection.kill()

    return Strike(tmp_path / "struck", blow, hook, then=then, step=step, rank=rank)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
@pytest.mark.parametrize("point", POINTS)
def test_a_kill_with_the_default_sums(trainer, tmp_path, point, strategy):
    events, settings = helpers.Events(), {"workers": 2, "strategy": strategy}
    settings["checkpoints"] = rt.Checkpoints(keep=[rt.KeepLast(1), rt.KeepBest()])
    result = fault_injection.fit(trainer, strike_at(point, tmp_path), progress=events, **settings)
    assert "died" in events.of(rt.WorkersChanged)[0].reason
    lossy = POINTS[point][-1] and strategy == "ddp"
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **settings), lossy=lossy)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
@pytest.mark.parametrize("first_blow", [fault_injection.kill, fault_injection.preempt])
@pytest.mark.parametrize("where", ["the survivor", "on_start"])
def test_a_second_kill_in_the_regroup(trainer, tmp_path, where, first_blow, strategy):
    first = Strike(tmp_path / "first", first_blow, "on_epoch_end", rank=1)
    second = Strike(
        tmp_path / "second",
        fault_injection.kill,
        "on_validation_end",
        then="raytrainer.runtime.fit_session:FitSession.run",
        rank=0,
    )
    if where == "on_start":
        second = rt.Callback()
        second.on_start = lambda context: (
            context.rank == 1
            and context.step
            and helpers.once(tmp_path / "second")
            and fault_injection.kill()
        )
    events, settings = helpers.Events(), {"workers": 2, "strategy": strategy}
    result = fault_injection.fit(trainer, first, second, progress=events, **settings)
    assert len(events.of(rt.WorkersChanged)) == 2
    fault_injection.assert_same_end(result, fault_injection.fit(trainer, **settings))


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_an_early_stop_is_decided_again_after_its_save_is_lost(trainer, tmp_path, strategy):
    settings = {"workers": 2, "strategy": strategy, "early_stopping": rt.EarlyStopping(patience=1)}
    strike = Strike(
        tmp_path / "struck", fault_injection.kill, "on_epoch_end", then=WRITE, step=9, rank=0
    )
    result, whole = (
        fault_injection.fit(trainer, strike, **settings),
        fault_injection.fit(trainer, **settings),
    )
    assert (whole.status, whole.steps) == ("early_stopped", 9)
    fault_injection.assert_same_end(result, whole)


@pytest.mark.parametrize("point", ["on_validation_end", "the write"])
def test_mlflow_gets_each_value_once_from_an_elastic_run(trainer, tmp_path, mlflow_server, point):
    from mlflow import MlflowClient

    def fit(*strike, **settings):
        logger = rt.MLflow(mlflow_server.uri, every_steps=1)
        exact = {"learner": {"micro_batch_size": 4}, "deterministic": True, "loggers": [logger]}
        result = fault_injection.fit(trainer, *strike, **exact, **settings)
        names = ["step/loss", "step/lr", "valid/loss", "valid/first", "train/calls"]
        history = MlflowClient(mlflow_server.uri).get_metric_history
        points = [
            sorted((p.step, p.value) for p in history(result.mlflow_run_id, n)) for n in names
        ]
        return fault_injection.kept(result), points

    kept, points = fit(strike_at(point, tmp_path), workers=ScalingConfig(num_workers=(1, 2)))
    whole_kept, whole_points = fit()
    helpers.assert_same_bits(kept, whole_kept)
    assert (points, all(points)) == (whole_points, True)
