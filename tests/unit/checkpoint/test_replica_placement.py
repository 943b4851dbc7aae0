"""Which rank holds each in-memory replica, and when a new replica is due."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from raytrainer import Every
from raytrainer.checkpoint.replication import (
    ReplicaNeed,
    ReplicationTimer,
    choose_holders,
    find_memory_shortage,
)


@pytest.mark.parametrize(
    ("machines", "holders"),
    [
        ("a", [0]),
        ("aaa", [1, 2, 0]),
        ("aabb", [2, 3, 0, 1]),
        ("aaab", [3, 3, 3, 0]),
        ("AAa", [2, 2, 0]),  # Those in capitals are leaving.
    ],
)
def test_holder_is_not_leaving_and_is_on_another_machine(machines, holders):
    assert (
        choose_holders([ReplicaNeed(m.lower(), 5, 99, leaving=m.isupper()) for m in machines])
        == holders
    )


def test_every_small_cluster_gets_holders_of_the_best_kind():
    for size in range(2, 6):
        for machines in itertools.product("abcAB", repeat=size):
            needs = [ReplicaNeed(m.lower(), 5, 99, leaving=m.isupper()) for m in machines]
            holders = choose_holders(needs)
            for owner, holder in enumerate(holders):
                kinds = {
                    rank: (need.leaving, need.machine == needs[owner].machine)
                    for rank, need in enumerate(needs)
                    if rank != owner
                }
                assert kinds[holder] == min(kinds.values()), machines


@pytest.mark.parametrize(("machines", "most"), [("abcabcaa", 1), ("aaaaaabb", 3), ("AAbbcc", 2)])
def test_replicas_are_spread_evenly(machines, most):
    needs = [ReplicaNeed(m.lower(), 5, 99, leaving=m.isupper()) for m in machines]
    assert max(Counter(choose_holders(needs)).values()) == most


def test_machine_needs_memory_for_its_staging_buffers_and_the_replicas_it_holds():
    needs = [ReplicaNeed("a", 30, 100), ReplicaNeed("a", 30, 100), ReplicaNeed("b", 10, 80)]
    assert find_memory_shortage(needs, [2, 2, 0]) == (70, 80)
    needs[2] = needs[2]._replace(reclaimable=70)
    assert find_memory_shortage(needs, [2, 2, 0]) is None


def test_timer_trains_sixty_times_as_long_as_replication_takes():
    progress, now = SimpleNamespace(step=0, epoch=0), [0.0]
    timer = ReplicationTimer(Every(seconds=30), progress, lambda: now[0])

    def due(seconds, **options):
        progress.step, now[0] = progress.step + 1, seconds
        return timer.is_due(**options)

    assert [due(29), due(30, busy=True), due(30)] == [False, False, True]
    timer.restart(2.0)
    assert [due(149), due(150)] == [False, True]


def test_timer_counts_steps_and_epochs():
    progress = SimpleNamespace(step=0, epoch=0)
    timer = ReplicationTimer(Every(steps=3, epochs=2), progress)
    progress.step = 2
    assert (timer.is_due(), timer.is_due(ahead=1)) == (False, True)
    progress.epoch = 2
    assert timer.is_due(busy=True)
