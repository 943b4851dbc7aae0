"""The work and the traffic of a save or a replica grow at most linearly with the ranks.

Work is counted as the lines of the library that run, so no test here depends on a clock.
"""

import os
import pickle
import sys
from collections import Counter
from unittest import mock

import helpers
import pytest
import torch
from thread_processes import current_process

import raytrainer as rt
from raytrainer.checkpoint import staging
from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.checkpoint.peer_rpc import PeerAddress, PeerRpc
from raytrainer.checkpoint.replication import ReplicaNeed, choose_holders
from raytrainer.serialization.lazy_tensor import TensorShard
from raytrainer.state.distributed_state import DistributedState

LIBRARY = os.path.dirname(rt.__file__)


def count_lines(call):
    """Return how many lines of the library `call()` runs on this thread."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(LIBRARY) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return count


def assert_linear(prepare):
    """Assert that four times the ranks cost about four times as much. `prepare` gives the work."""
    small, large = (count_lines(prepare(ranks)) for ranks in (64, 256))
    assert 0 < large <= 4.2 * small


@pytest.mark.parametrize(
    "machine",
    [lambda rank: rank // 8, lambda rank: rank, lambda rank: rank == 0, lambda rank: 0],
    ids=["eight each", "one each", "all but one together", "all together"],
)
@pytest.mark.parametrize("leaving", [0, 3])
def test_choosing_holders_is_linear(machine, leaving):
    def prepare(ranks):
        needs = [ReplicaNeed(str(machine(n)), n, 0, leaving=n % 8 < leaving) for n in range(ranks)]
        return lambda: choose_holders(needs)

    assert_linear(prepare)


def test_merging_a_sharded_snapshot_is_linear():
    def prepare(ranks):
        rpc, whole = PeerRpc(), torch.arange(ranks * 2.0).view(ranks, 2)
        buffers, snapshot = staging.StagingBuffers(rpc), staging.SnapshotId(0, 0, 0, ranks)
        for rank in range(ranks):
            shard = TensorShard(whole[rank : rank + 1], tuple(whole.shape))
            state = {"moments": [{"step": torch.tensor(rank), "mean": shard, rank: "owned"}]}
            contents = CheckpointContents({"weight": shard}, state, {}, "")
            buffers.put(snapshot, rank, staging.RankContents(contents))

        def merge():
            with rpc.connect() as call:
                merged = staging.open_snapshot(call, snapshot, dict.fromkeys(range(ranks), 0))
                (moments,) = merged.state["moments"]
                assert torch.equal(merged.weights["weight"].read(), whole)
                assert torch.equal(moments.pop("mean").read(), whole)
                assert moments.pop("step").read() == 0
                assert moments == dict.fromkeys(range(ranks), "owned")

        return merge

    assert_linear(prepare)


def test_opening_a_connection_for_each_writer_is_linear():
    def prepare(ranks):
        rpc, addresses = PeerRpc(), [PeerAddress("127.0.0.1", 0, b"")] * ranks
        rpc._addresses = addresses

        def connect_for_each():
            for _ in range(ranks):
                with rpc.connect():
                    pass

        return connect_for_each

    assert_linear(prepare)


def test_only_rank_0_receives_the_ranks_own_states(trainer, monkeypatch):
    own_bytes, gather = 1 << 16, DistributedState.gather_checkpoint_contents
    received, counting, loads = Counter(), {}, pickle.loads

    def counting_loads(data):
        if (rank := counting.get(current_process())) is not None:
            received[rank] += len(data)
        return loads(data)

    def counting_gather(distributed_state):
        world = distributed_state.parallel.mesh.world
        broadcast, counting[current_process()] = world.broadcast, world.rank

        def counting_broadcast(tensor, source):
            received[world.rank] += tensor.nbytes * (source != world.rank)
            broadcast(tensor, source)

        with mock.patch.object(world, "broadcast", counting_broadcast):
            contents = gather(distributed_state)
        del counting[current_process()]
        return contents

    def step(model, batch):
        rt.context().state["own"] = torch.full((own_bytes,), rt.context().rank, dtype=torch.uint8)
        return helpers.mse(model, batch)

    monkeypatch.setattr(DistributedState, "gather_checkpoint_contents", counting_gather)
    monkeypatch.setattr(pickle, "loads", counting_loads)
    trainer(workers=4, max_steps=1).fit(helpers.learner(step=step), helpers.loader())
    assert 3 * own_bytes <= received.pop(0) < 4 * own_bytes
    assert max(received.values()) < own_bytes
