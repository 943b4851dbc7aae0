"""Tests that resources are reserved, and generations are formed, in whole sets of peers."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import fault_injection
import helpers
import pytest
import recovery_checks
import thread_backend
from hypothesis import given, strategies as st
from ray.train import ScalingConfig

import raytrainer as rt
from raytrainer.runtime.peer_layout import Candidate, PeerLayout, choose_members, choose_savers
from raytrainer.runtime.ray import resources
from raytrainer.runtime.ray.worker_group import ActorPool, in_rank_order
from raytrainer.tuning import trial_peers

TENSOR, CONTEXT, BOTH = PeerLayout(tensor=2), PeerLayout(context=2), PeerLayout(2, 2)
CANDIDATES = st.lists(
    st.builds(Candidate, st.sampled_from("abc"), st.none() | st.integers(0, 2), st.booleans()),
    max_size=14,
)
LAYOUTS = st.builds(PeerLayout, st.integers(1, 3), st.integers(1, 3))


@given(CANDIDATES, LAYOUTS)
def test_members_are_the_most_whole_sets_and_tensor_peers_share_a_node(candidates, peers):
    chosen = [candidates[index] for index in choose_members(candidates, peers)]
    counts = Counter(candidate.node for candidate in candidates)
    groups = sum(count // peers.tensor for count in counts.values())
    assert len(chosen) == groups // peers.context * peers.size
    if not chosen:
        return
    usable = [candidate for candidate in candidates if counts[candidate.node] >= peers.tensor]
    handles = [SimpleNamespace(info=c, change_count=c.change_count) for c in chosen]
    ranked = [handle.info for handle in in_rank_order(handles, "b")]
    assert ranked[0].priority[0] == max(candidate.priority[0] for candidate in usable)
    assert all(c.node == ranked[rank - rank % peers.tensor].node for rank, c in enumerate(ranked))


def test_workers_that_hold_state_are_preferred():
    fresh, holder, inconsistent = (
        Candidate("a"),
        Candidate("a", 5, True),
        Candidate("a", None, True),
    )
    assert choose_members([fresh, inconsistent, holder], TENSOR) == [1, 2]
    assert choose_members([fresh, fresh, holder], CONTEXT) == [0, 2]
    elsewhere = [Candidate("b")] * 2 + [Candidate("c", 5, True)] * 2
    assert choose_members([*elsewhere, fresh, holder], BOTH) == [2, 3, 4, 5]
    assert choose_members([*elsewhere, fresh, holder], TENSOR, limit=2) == [2, 3]


def test_a_last_save_needs_only_whole_groups_of_tensor_peers():
    fresh, holder, other = Candidate("a"), Candidate("a", 5, True), Candidate("b")
    assert choose_savers([fresh, holder, holder, holder], CONTEXT) == [1, 2, 3]
    assert choose_savers([other, other, fresh, holder], BOTH) == [2, 3]
    assert choose_savers([other, other, holder], BOTH) == []


def plan(workers, nodes, peers, device="auto", is_private=False):
    return resources.plan_resources(workers, device, nodes, [], is_private, peers)


@pytest.mark.parametrize(
    ("nodes", "peers", "expected"),
    [
        ([{"CPU": 8, "GPU": 4}] * 2, BOTH, 8),
        ([{"CPU": 8}], BOTH, 4),
        ([{"CPU": 2}] * 3 + [{"CPU": 1}], TENSOR, 6),
        ([{"CPU": 2}] * 3, BOTH, 4),
    ],
)
def test_the_default_worker_count_is_whole_sets(nodes, peers, expected):
    spec = plan(None, nodes, peers)
    assert (spec.min_workers, spec.max_workers, spec.bundle["CPU"]) == (expected, expected, 2)


def test_an_idle_autoscaler_starts_one_set():
    addable = [{"CPU": 4, "GPU": 2}] * 8
    assert resources.plan_resources(None, "auto", [{}], addable, False, BOTH).max_workers == 4


@pytest.mark.parametrize(
    ("workers", "gpus", "message"),
    [
        (None, [3], "one for each GPU, which makes 3, but tensor_parallel=2 needs a multiple of 2"),
        (4, [3, 1], "which hold 2 since tensor_parallel=2 puts as many on one machine"),
        (4, [2], "which hold 2, and"),
        (ScalingConfig(num_workers=4, placement_strategy="STRICT_SPREAD"), [4], "2 under STRICT"),
        (
            ScalingConfig(num_workers=2, label_selector=[{"a": "1"}, {"a": "2"}]),
            [2],
            "one selector",
        ),
    ],
)
def test_a_cluster_that_cannot_hold_the_peers_is_refused(workers, gpus, message):
    with pytest.raises(rt.ConfigError, match=message):
        plan(workers, [{"CPU": 8, "GPU": count} for count in gpus], TENSOR)


def test_strict_spread_and_label_selectors_apply_to_bundles():
    labels = [{"zone": zone} for zone in "aabb"]
    scaling = ScalingConfig(
        num_workers=4, placement_strategy="STRICT_SPREAD", label_selector=labels
    )
    spec = plan(scaling, [{"CPU": 2}] * 2, TENSOR)
    assert [spec.labels_of(bundle) for bundle in range(spec.max_bundles)] == labels[::2]


def test_a_bundle_holds_the_fractions_of_gpus_of_its_workers():
    def bundle(gpu, size):
        return resources.ResourceSpec(size, size, {"GPU": gpu}, bundle_size=size).bundle["GPU"]

    assert [bundle(0.25, 2), bundle(0.5, 4), bundle(0.6, 2), bundle(0.4, 5)] == [0.5, 2, 2, 3]
    assert plan(6, [{"CPU": 6, "GPU": 2}], TENSOR, is_private=True).bundle_size == 1


def test_kept_workers_serve_only_their_own_bundle_size():
    pool = SimpleNamespace(spec=plan(2, [{"CPU": 2}], TENSOR))
    assert ActorPool.can_serve(pool, pool.spec)
    assert not ActorPool.can_serve(pool, plan(2, [{"CPU": 2}], CONTEXT))


def test_a_trial_finds_its_workers_in_the_reserved_bundles():
    bundles = [{"node:10.0.0.1": 0.001}, *[{"CPU": 2.0, "GPU": 2.0}] * 2]
    spec = trial_peers.reserved_resources(rt.Trainer(workers=4), TENSOR, bundles)
    assert (spec.max_workers, spec.bundle_size, spec.resources) == (4, 2, {"CPU": 1, "GPU": 1})
    trial_peers.check_reserved(spec, BOTH, machines=2)
    trial_peers.check_reserved(spec, PeerLayout(tensor=4), machines=1)
    with pytest.raises(rt.ConfigError, match="in bundles of 2"):
        trial_peers.check_reserved(spec, PeerLayout(tensor=4), machines=2)


@pytest.fixture
def run(trainer, tmp_path, monkeypatch):
    """Fit with the driver's layout, on workers that run unsplit, so that any model will do."""
    job_loader = thread_backend._job_loader

    def unsplit_loader(job):
        config = replace(job.config, context_parallel=1, tensor_parallel=rt.TensorParallel(1))
        return job_loader(replace(job, config=config))

    def fit(*callbacks, **settings):
        events = helpers.Events()
        settings = {"recovery": recovery_checks.FREQUENT_REPLICAS, "name": "r", **settings}
        kill = recovery_checks.fault_after_step(tmp_path, 6, 1)
        result = fault_injection.fit(trainer, kill, *callbacks, progress=events, **settings)
        assert result.status == "completed"
        return events

    monkeypatch.setattr(thread_backend, "_job_loader", unsplit_loader)
    return fit


def sizes(events):
    return [change.workers for change in events.of(rt.WorkersChanged)]


def test_an_elastic_run_shrinks_and_grows_by_whole_sets(run):
    assert sizes(run(workers=ScalingConfig(num_workers=(2, 4)), context_parallel=2)) == [2, 4]


@pytest.mark.parametrize("setting", ["context_parallel", "tensor_parallel"])
def test_peers_with_shards_wait_for_a_replacement_that_has_its_resources(run, setting):
    events = run(workers=ScalingConfig(num_workers=(2, 4)), strategy="fsdp", **{setting: 2})
    assert sizes(events) == [4]
    assert "going back to the last in-memory replica" in str(events)


def test_a_worker_without_peers_waits_and_causes_no_regrouping(run, tmp_path, monkeypatch):
    serve = thread_backend.ThreadActor._serve

    def serve_unless_lost(actor):
        if actor._id.startswith("1-") and (tmp_path / "fault-6-1").exists():
            actor.process.wait(lambda: False)  # Its machine is gone, and no other has room.
        serve(actor)

    monkeypatch.setattr(thread_backend.ThreadActor, "_serve", serve_unless_lost)
    placed = property(lambda slot: slot.bundle != 1 or not (tmp_path / "fault-6-1").exists())
    monkeypatch.setattr(thread_backend._PlacedSlot, "placed", placed)
    scaling = ScalingConfig(num_workers=(2, 4))
    assert sizes(run(workers=scaling, tensor_parallel=2, strategy="fsdp")) == [2]


@pytest.mark.parametrize(
    ("settings", "step"),
    [({"context_parallel": 2}, 6), ({"tensor_parallel": 2, "strategy": "fsdp"}, 4)],
)
def test_too_few_survivors_still_save_after_a_fatal_error(run, tmp_path, settings, step):
    recovery = replace(recovery_checks.FREQUENT_REPLICAS, max_failures=0)
    checkpoints = rt.Checkpoints(every=rt.Every(steps=1000), keep=[rt.KeepLast()])
    with pytest.raises(rt.TrainingError, match="max_failures=0"):
        run(workers=2, recovery=recovery, checkpoints=checkpoints, **settings)
    assert rt.open_run(tmp_path / "runs/r").checkpoint().step == step
