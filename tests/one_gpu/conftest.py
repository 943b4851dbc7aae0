"""Provides ranks that share one GPU. A test file says how many in its fixture `rank_count`."""

from types import SimpleNamespace

import helpers
import pytest
import servers
from rank_processes import RankProcesses

import raytrainer as rt
from raytrainer.distributed.nccl_environment import FAULT_TOLERANT


@pytest.fixture(scope="module")
def kept(rank_count):
    """Holds the processes from one test to the next."""
    kept = SimpleNamespace(size=rank_count, ranks=None)
    yield kept
    if kept.ranks:
        kept.ranks.close()


@pytest.fixture
def ranks(kept):
    """The processes. A test that leaves a call unfinished or failed costs the next its start."""
    kept.ranks = kept.ranks or RankProcesses(kept.size, *servers.free_ports(1), FAULT_TOLERANT)
    yield kept.ranks
    if kept.ranks.is_busy:
        kept.ranks.close()
        kept.ranks = None


@pytest.fixture
def expect_nccl(record_property):
    """Return a function that puts the ranks' transports into the report, and requires NCCL."""

    def expect(transports):
        record_property("transport", ", ".join(sorted(set(transports))))
        assert set(transports) == {"NCCL"}

    return expect


@pytest.fixture
def fit(ranks, expect_nccl, tmp_path):
    """Return a function that trains on all ranks, and returns each one's weights and metrics."""

    def fit(gpu_learner, *data, **settings):
        def on_rank(rank):
            events = helpers.Events()
            quiet = {"storage_path": tmp_path, "loggers": [], "progress": events}
            result = rt.Trainer(device="cuda", **quiet, **settings).fit(gpu_learner, *data)
            devices = [event.device for event in events.of(rt.RunStarted)]
            return SimpleNamespace(model=result.model, metrics=result.metrics, devices=devices)

        results = ranks.run(on_rank)
        expect_nccl([device.removeprefix("cuda, ") for device in results[0].devices])
        for other in results[1:]:
            helpers.assert_same_bits(other.model, results[0].model)
        return results[0]

    return fit
