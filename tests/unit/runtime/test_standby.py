"""Tests that a standby worker takes a lost worker's place, and otherwise changes nothing."""

import fault_injection
import helpers
import pytest
import recovery_checks
from ray.train import ScalingConfig

import raytrainer as rt
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray import resources
from raytrainer.runtime.ray.worker_group import WorkerGroup

STANDBY = rt.Recovery(standby_workers=1)


def test_standby_worker_trains_nothing_while_no_worker_is_lost(trainer):
    events = helpers.Events()
    result = fault_injection.fit(trainer, workers=2, recovery=STANDBY, progress=events)
    assert [event.workers for event in events.of(rt.RunStarted | rt.WorkersChanged)] == [2]
    fault_injection.assert_same_end(result, recovery_checks.reference_run(trainer, workers=2))


@pytest.mark.parametrize(
    "workers", [2, ScalingConfig(num_workers=(1, 2))], ids=["fixed", "elastic"]
)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_standby_worker_takes_the_place_of_a_lost_one(
    trainer, tmp_path, monkeypatch, workers, strategy
):
    """No group is formed with fewer workers, or with a worker that was started after the loss."""
    expected = recovery_checks.reference_run(trainer, workers=2, strategy=strategy)
    groups, first_workers, events = [], set(), helpers.Events()
    replace_dead = WorkerGroup.replace_dead

    def record(group, waiting):
        groups.append(frozenset(member.worker for member in group.ready if member not in waiting))
        first_workers.update(() if first_workers else (m.worker for m in group.members))
        replace_dead(group, waiting)

    monkeypatch.setattr(WorkerGroup, "replace_dead", record)
    kill = fault_injection.Strike(
        tmp_path / "kill", fault_injection.kill, "on_step_end", step=5, rank=1
    )
    result = fault_injection.fit(
        trainer, kill, workers=workers, strategy=strategy, recovery=STANDBY, progress=events
    )
    assert [event.workers for event in events.of(rt.WorkersChanged)] == [2]
    assert groups[0] != groups[-1]
    assert groups[-1] < first_workers
    fault_injection.assert_same_end(result, expected, lossy=strategy == "ddp")


def plan(workers, nodes, standby, addable=(), **options):
    addable = None if addable is None else list(addable)
    options = {"is_private": False, "standby_workers": standby, **options}
    return resources.plan_resources(workers, "auto", nodes, addable, **options)


def test_standby_workers_are_limited_to_what_the_cluster_can_hold():
    """One that could not fit might take the GPU for which the run's own workers are waiting."""
    node = {"CPU": 8, "GPU": 4}
    assert (plan(3, [node], 1).actors, plan(3, [node], 1).warning) == (4, "")
    assert plan(3, [node], 2).actors == 4
    assert "keeps 1 on standby" in plan(3, [node], 2).warning
    assert plan(4, [node], 1, addable=[node]).actors == 5
    assert plan(4, [node], 1, addable=None).actors == 5
    alone = plan(None, [node], 1, is_private=True)
    assert (alone.actors, alone.gpu) == (4, 1)


def test_standby_workers_come_in_whole_groups_of_tensor_peers():
    spec = plan(2, [{"CPU": 8}], 1, peers=PeerLayout(tensor=2))
    assert (spec.max_workers, spec.actors, spec.max_bundles) == (2, 4, 2)


def test_standby_worker_has_a_label_selector():
    spec = plan(ScalingConfig(num_workers=2, label_selector={"zone": "a"}), [{"CPU": 8}], 1)
    assert [spec.labels_of(bundle) for bundle in range(spec.max_bundles)] == [{"zone": "a"}] * 3


@pytest.mark.parametrize("count", [-1, 1.5, True, "1"])
def test_bad_number_of_standby_workers_is_rejected(count):
    with pytest.raises(rt.ConfigError, match="standby_workers"):
        rt.Recovery(standby_workers=count)
