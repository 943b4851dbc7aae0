"""Checks the placement of workers on Ray's logical GPUs, and on a cluster that is busy."""

import json

import helpers
import pytest
import ray
from ray.train import ScalingConfig

import raytrainer as rt

TWO_NODES = """
    import json, os, ray
    from ray.cluster_utils import Cluster
    from raytrainer.runtime.ray.worker_actor import WorkerInfo
    from raytrainer.runtime.ray.nodes import resolve
    from raytrainer.runtime.ray.worker_group import ActorPool, WorkerHandle, in_rank_order

    def describe(worker):
        worker._set_environment()
        names = ["CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]
        node = ray.get_runtime_context().get_node_id()
        return WorkerInfo(node, 1, False), worker._gpu, [os.environ.get(name) for name in names]

    cluster = Cluster()
    cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False)
    cluster.add_node(num_cpus=2, num_gpus=1)
    try:
        ray.init(cluster.address, log_to_driver=False)
        pool = ActorPool(resolve(None, "auto", is_private=False))
        descriptions = ray.get([slot.actor.__ray_call__.remote(describe) for slot in pool.slots])
        members = [WorkerHandle(None, gpu, ready=ready) for ready, gpu, _ in descriptions]
        members.sort(key=lambda member: (member.worker, member.info.node != pool.node))
        ranked = in_rank_order(members, pool.node)
        result = {
            "ranks": [[m.info.node == pool.node, m.worker] for m in ranked],
            "environments": [environment for *_, environment in descriptions],
        }
        json.dump(result, open("result.json", "w"))
    finally:
        ray.shutdown()
        cluster.shutdown()
"""


def test_each_gpu_gets_a_worker_and_ranks_are_grouped_by_node(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    process = helpers.python(TWO_NODES, cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert json.loads((tmp_path / "result.json").read_text()) == {
        "ranks": [[True, "4"], [True, "6"], [False, "4"]],
        "environments": [["4,6", "=lo", "0"]] * 3,
    }


def test_wait_for_a_busy_cluster_is_explained_and_times_out(cluster, warm_workers, tmp_path):
    reservation = ray.util.placement_group([{"CPU": 4}])
    ray.get(reservation.ready())
    events, workers = helpers.Events(), ScalingConfig(num_workers=1)
    settings = {"storage_path": tmp_path, "loggers": [], "recovery": rt.Recovery(start_seconds=7)}
    try:
        with pytest.raises(rt.TrainingError, match=r"start_seconds=7\. Free now: 0 of 8 CPU"):
            rt.Trainer(workers=workers, progress=events, **settings).fit(
                helpers.learner(), helpers.loader()
            )
    finally:
        ray.util.remove_placement_group(reservation)
    assert "Waiting for room for 1 worker with 1 CPU each" in str(events)
