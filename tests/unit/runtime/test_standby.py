"""Tests that a standby worker takes a lost worker's place, and otherwise changes nothing."""

import fault_injection
import helpers
import pytest
import recovery_checks
from ray.train import ScalingConfig

import raytrainer as rt
from raytrainer.runtime.peer_layout import Candidate, PeerLayout, choose_members
from raytrainer.runtime.ray import resources
from raytrainer.runtime.ray.recovery_controller import Controller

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
    assign_ranks = Controller._assign_ranks

    def record(controller, members, first):
        groups.append({member.worker for member in members})
        first_workers.update(m.worker for m in controller._worker_group.members if first)
        assign_ranks(controller, members, first)

    monkeypatch.setattr(Controller, "_assign_ranks", record)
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


def test_standby_worker_does_not_displace_one_on_another_node():
    candidates = [Candidate("a"), Candidate("a", is_standby=True), Candidate("b")]
    assert choose_members(candidates, PeerLayout(), limit=2) == [0, 2]


def plan(workers, nodes, standby, addable=(), **options):
    addable = None if addable is None else list(addable)
    options = {"is_private": False, "standby_workers": standby, **options}
    return resources.plan_resources(workers, "auto", nodes, addable, **options)


def test_standby_workers_are_limited_to_what_the_cluster_can_hold():
    node = {"CPU": 8, "GPU": 4}
    assert (plan(3, [node], 1).standby_workers, plan(3, [node], 1).warning) == (1, "")
    assert plan(3, [node], 2).standby_workers == 1
    assert "keeps 1 on standby" in plan(3, [node], 2).warning
    assert plan(4, [node], 1, addable=[node]).standby_workers == 1
    assert plan(4, [node], 1, addable=None).standby_workers == 1
    alone = plan(None, [node], 1, is_private=True)
    assert (alone.standby_workers, alone.gpu) == (0, 1)


def test_standby_workers_come_in_whole_groups_of_tensor_peers():
    spec = plan(2, [{"CPU": 8}], 1, peers=PeerLayout(tensor=2))
    assert (spec.max_workers, spec.standby_workers) == (2, 2)


def test_standby_worker_has_a_label_selector():
    spec = plan(ScalingConfig(num_workers=2, label_selector={"zone": "a"}), [{"CPU": 8}], 1)
    assert [spec.labels_of(bundle) for bundle in range(3)] == [{"zone": "a"}] * 3


@pytest.mark.parametrize("count", [-1, 1.5, True, "1"])
def test_bad_number_of_standby_workers_is_rejected(count):
    with pytest.raises(rt.ConfigError, match="standby_workers"):
        rt.Recovery(standby_workers=count)
