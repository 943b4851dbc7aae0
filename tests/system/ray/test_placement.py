"""Where workers go: on Ray's logical GPUs, and on a cluster that is busy."""

import json

import helpers
import pytest
import ray
import torch
from ray.train import ScalingConfig

import raytrainer as rt
from raytrainer.control.coordinator import Coordinator, DriverCommand
from raytrainer.runtime.ray.resources import choose_spec
from raytrainer.utils.device import device_for_gpu_id

TWO_NODES = """
    import json, os, ray
    from ray.cluster_utils import Cluster
    from raytrainer.runtime.ray.worker_actor import WorkerInfo
    from raytrainer.runtime.ray.nodes import resolve
    from raytrainer.runtime.ray.worker_group import ActorPool
    from raytrainer.runtime.ray.worker_group import WorkerHandle, in_rank_order

    def look(worker):
        worker._set_environment()
        names = ["CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]
        node = ray.get_runtime_context().get_node_id()
        return Ready(node, 1, False), worker._gpu, [os.environ.get(name) for name in names]

    cluster = Cluster()
    cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False)
    cluster.add_node(num_cpus=2, num_gpus=1)
    try:
        ray.init(cluster.address, log_to_driver=False)
        pool = Pool(resolve(None, "auto", own=False))
        seen = ray.get([slot.actor.__ray_call__.remote(look) for slot in pool.slots])
        members = [Member(None, gpu, ready=ready) for ready, gpu, _ in seen]
        members.sort(key=lambda member: (member.worker, member.place.node != pool.node))
        ranked = in_rank_order(members, pool.node)
        found = {
            "ranks": [[m.place.node == pool.node, m.worker] for m in ranked],
            "environments": [environment for *_, environment in seen],
        }
        json.dump(found, open("found.json", "w"))
    finally:
        ray.shutdown()
        cluster.shutdown()
"""


def test_each_gpu_gets_a_worker_and_ranks_are_grouped_by_node(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    process = helpers.python(TWO_NODES, cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert json.loads((tmp_path / "found.json").read_text()) == {
        "ranks": [[True, "4"], [True, "6"], [False, "4"]],
        "environments": [["4,6", "=lo", "0"]] * 3,
    }


@pytest.mark.parametrize(
    ("hip", "variable", "index"), [(None, "CUDA", 1), (None, "HIP", 6), ("7", "HIP", 1)]
)
def test_rays_name_for_a_gpu_leads_to_its_place_among_the_visible(
    monkeypatch, hip, variable, index
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", "4, 6")
    monkeypatch.setattr(torch.version, "hip", hip)
    assert device_for_gpu_id("6") == torch.device("cuda", index)


def test_only_a_private_ray_lets_workers_share_a_gpu():
    nodes = [{"CPU": 8, "GPU": 2}]
    assert [choose_spec(4, "auto", nodes, own).gpu for own in (True, False)] == [0.5, 1]


def test_a_busy_cluster_is_waited_for_and_the_wait_is_explained(cluster, warm_workers, tmp_path):
    taken = ray.util.placement_group([{"CPU": 4}])
    ray.get(taken.ready())
    events, workers = helpers.Events(), ScalingConfig(num_workers=1)
    settings = {"storage_path": tmp_path, "loggers": [], "recovery": rt.Recovery(start_seconds=7)}
    try:
        with pytest.raises(rt.TrainingError, match=r"start_seconds=7\. Free now: 0 of 8 CPU"):
            rt.Trainer(workers=workers, progress=events, **settings).fit(
                helpers.learner(), helpers.loader()
            )
    finally:
        ray.util.remove_placement_group(taken)
    assert "Waiting for room for 1 worker with 1 CPU each" in str(events)


def test_a_replaced_worker_may_not_write():
    coordinator = Coordinator()
    assert coordinator.may_write("old", 1) is None  # Just restarted: it must not guess.
    coordinator.set_command(DriverCommand("call", 1, frozenset({"old"})))
    assert coordinator.may_write("old", 1)
    assert coordinator.may_write("new", 2) is None  # It was quicker than its orders.
    coordinator.set_command(DriverCommand("call", 2, frozenset({"new"})))
    assert (coordinator.may_write("old", 1), coordinator.heartbeat_reply(1).abort) == (False, True)
