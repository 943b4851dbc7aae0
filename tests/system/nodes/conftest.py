"""Runs real Ray nodes on one machine. This process connects to them, so no other Ray is used."""

import pytest
import ray
import servers
from ray.cluster_utils import Cluster

import raytrainer as rt


@pytest.fixture(scope="session")
def head():
    cluster = Cluster()
    (port,) = servers.free_ports(1)
    with pytest.MonkeyPatch.context() as patch:
        # Ray forks a server for each client. gRPC's fork handlers at times crash it before exec.
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
        cluster.add_node(num_cpus=0, include_dashboard=False, ray_client_server_port=port)
    try:
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def nodes(head):
    """The cluster, with only its head. Nodes that a test adds end with it."""
    yield head
    for node in list(head.worker_nodes):
        head.remove_node(node, allow_graceful=True)


@pytest.fixture
def trainer(nodes, tmp_path):
    quiet = {"storage_path": tmp_path / "runs", "loggers": [], "progress": "none"}
    return lambda **settings: rt.Trainer(**(quiet | settings))
