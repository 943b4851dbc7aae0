"""The all-reduce of objects, on ranks that are spread over simulated machines."""

import operator

import pytest
from thread_group import run_ranks

PLACEMENTS = {
    "one machine": None,
    "three ranks each": lambda rank: rank // 3,
    "alternating": lambda rank: rank % 2,
    "one rank each": lambda rank: rank,
}


@pytest.mark.parametrize("size", [2, 3, 5, 8, 11])
def test_values_are_merged_in_rank_order_and_alike_on_any_machines(size):
    def merges(group):
        order = group.all_reduce_object([group.rank], operator.add)
        return order, group.all_reduce_object(group.rank, lambda low, high: (low, high))

    results = [
        result
        for machine_of in PLACEMENTS.values()
        for result in run_ranks(size, merges, machine_of=machine_of)
    ]
    _, pairs = results[0]
    assert results == [(list(range(size)), pairs)] * (size * len(PLACEMENTS))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_messages_of_any_length_arrive_complete(placement):
    lengths = [0, *range(4050, 4090, 3), 1 << 20]

    def message(rank, length):
        return bytes([rank]) * length * (rank != 1)

    def exchanges(group):
        return [
            (
                group.all_reduce_object(message(group.rank, length), operator.add),
                group.broadcast_object(message(group.rank, length), 2),
            )
            for length in lengths
        ]

    expected = [(message(0, n) + message(2, n), message(2, n)) for n in lengths]
    assert run_ranks(3, exchanges, machine_of=PLACEMENTS[placement]) == [expected] * 3


def test_one_rank_that_differs_is_noticed_by_all():
    def checks(group):
        odd_ones = [group.rank == odd for odd in range(group.size + 1)]
        return [(group.all_reduce_any(odd), group.all_reduce_equal(odd)) for odd in odd_ones]

    assert run_ranks(5, checks) == [[(True, False)] * 5 + [(False, True)]] * 5
