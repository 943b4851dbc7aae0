"""Checks on real Ray nodes that tensor peers share a machine, also after they have moved."""

import time
from concurrent.futures import ThreadPoolExecutor

import helpers
import pytest
import ray
import split_mlp
from ray.train import ScalingConfig

import raytrainer as rt
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray.nodes import resolve
from raytrainer.runtime.ray.worker_group import ActorPool

PEERS = PeerLayout(tensor=2)


def nodes_of(pool):
    """Return the id of the node on which each of the pool's actors runs."""
    calls = [
        slot.actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        for slot in pool.slots
    ]
    return ray.get(calls, timeout=200)


def test_strict_spread_spreads_whole_bundles(nodes):
    large = nodes.add_node(num_cpus=3)
    nodes.add_node(num_cpus=1)
    with pytest.raises(rt.ConfigError, match="hold 2 since tensor_parallel=2"):
        resolve(4, "cpu", False, PEERS)
    other = nodes.add_node(num_cpus=4)
    scaling = ScalingConfig(num_workers=4, placement_strategy="STRICT_SPREAD")
    pool = ActorPool(resolve(scaling, "cpu", False, PEERS))
    try:
        places = nodes_of(pool)
        assert places[::2] == places[1::2]
        assert set(places) == {large.node_id, other.node_id}
        assert pool.placement.misplaced(()) == []
        assert pool.placement.misplaced({places[2]}) == pool.slots[2:]
    finally:
        pool.close()


def test_tensor_peers_leave_a_draining_node_together(trainer, nodes, tmp_path):
    def step(model, batch):
        notes.add(int(ray.get_runtime_context().get_node_id(), 16))
        time.sleep(0.02)
        return helpers.mse(model, batch)

    def wait_for_step_on(node):
        helpers.wait_until(lambda: fitting.done() or node.node_id in used())

    def used():
        return {f"{node:056x}" for (node,) in notes.rows()}

    notes, data = helpers.Notes(tmp_path / "notes"), helpers.loader(24, 8)
    nodes.add_node(num_cpus=1)  # It could take one worker, but never both peers.
    drained = nodes.add_node(num_cpus=2)
    split = trainer(workers=2, tensor_parallel=split_mlp.TWO_PEERS, epochs=10**6)
    split.checkpoints = rt.Checkpoints(every=rt.Every(steps=10**9))
    with ThreadPoolExecutor(1) as threads:
        fitting = threads.submit(split.fit, split_mlp.learner(step=step), data)
        try:
            wait_for_step_on(drained)
            replacement = nodes.add_node(num_cpus=2)
            gcs = ray._raylet.GcsClient(address=nodes.address)
            assert gcs.drain_node(drained.node_id, 2, "preempted", 0)[0]  # 2 means preemption.
            wait_for_step_on(replacement)
        finally:
            split.interrupter.stop("the test is over")
            result = fitting.result()
    assert used() == {drained.node_id, replacement.node_id}
    split_mlp.assert_matches_plain_loop(result.model, (list(data) * result.steps)[: result.steps])
