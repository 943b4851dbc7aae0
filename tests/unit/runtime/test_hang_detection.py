"""Which workers count as hung when a run makes no progress."""

import pytest

from raytrainer.control.coordinator import Heartbeat, WorkerHealth
from raytrainer.control.recovery_config import Recovery
from raytrainer.runtime.ray.hang_detection import all_workers_stuck, find_hung_workers

RECOVERY = Recovery(stall_seconds=10, start_seconds=100)


def worker(phase, seconds, silent=0):
    return WorkerHealth(silent, Heartbeat(phase, 1, phase, seconds))


def test_worker_that_waits_for_its_peers_is_not_hung():
    working = worker("computing", 11)
    others = [worker(phase, 500) for phase in ("exchanging", "connecting", "waiting")]
    assert find_hung_workers(RECOVERY, [*others, working]) == [working]


def test_only_missing_heartbeats_count_when_waiting_looks_like_work():
    working, silent = worker("computing", 11), worker("computing", 1, silent=11)
    assert find_hung_workers(RECOVERY, [working], silent_only=True) == []
    assert find_hung_workers(RECOVERY, [working, silent], silent_only=True) == [silent]


@pytest.mark.parametrize(
    ("phase", "seconds", "is_stuck"),
    [
        ("exchanging", 11, True),
        ("exchanging", 9, False),
        ("connecting", 11, False),
        ("connecting", 101, True),
        ("waiting", 500, False),
    ],
)
def test_all_are_stuck_when_each_exceeds_the_limit_of_its_activity(phase, seconds, is_stuck):
    assert (
        all_workers_stuck(RECOVERY, [worker("computing", 11), worker(phase, seconds)]) is is_stuck
    )
