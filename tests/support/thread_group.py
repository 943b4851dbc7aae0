"""A process group whose ranks are simulated processes (see `thread_processes`).

It is the real `TorchProcessGroup`, with its real shared memory. Only two things are replaced: Gloo,
and the way in which a rank waits for another.
"""

import contextlib
import functools
import itertools
import select
from collections import defaultdict
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import torch
from thread_processes import Scheduler, current_process, deadlock, refuse

from raytrainer.distributed import shared_memory as shm
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.distributed.rendezvous import Rendezvous
from raytrainer.distributed.shared_memory import ShmGroup
from raytrainer.distributed.torch_process_group import TorchProcessGroup
from raytrainer.tracking.timers import ActivityTimer


class ThreadWorld:
    """Holds what the ranks of one group share: the collectives that not all have reached yet."""

    def __init__(self, size, shared_memory=True, machine_of=None):
        self.size, self.shared_memory = size, shared_memory
        self.machine_of = machine_of  # Gives a rank's machine. By default all ranks share one.
        self._pending = {}
        self._counters = defaultdict(itertools.count)

    def group(self, rank, activity=None):
        """Return the group of `rank`, which has yet to connect."""
        if self.size == 1:
            return ProcessGroup()
        return ThreadProcessGroup(self, rank, activity or ActivityTimer())

    def arrive(self, channel, rank, size, signature, arguments=None):
        """Add `rank` to its next collective on `channel`, and return that collective.

        It fails the simulation if another rank has come with another `signature`.
        """
        key = channel, next(self._counters[channel, rank])
        collective = self._pending.setdefault(key, _Collective(signature, {}))
        if collective.signature != signature:
            refuse(
                f"Mismatched collectives: rank {rank} calls {signature}, but rank "
                f"{min(collective.arguments)} has called {collective.signature}"
            )
        collective.arguments[rank] = arguments
        if len(collective.arguments) == size:
            del self._pending[key]
        return collective


@dataclass
class _Collective:
    signature: str
    arguments: dict  # By rank.
    is_done: bool = False


def _checked(name):
    """Return the method `name` of the real group, with a check that all ranks call it alike."""

    def method(self, *arguments, **options):
        forms = [_form(each) for each in arguments if torch.is_tensor(each)] * (
            "object" not in name
        )
        self.raise_if_aborted()
        self._world.arrive("calls", self.rank, self.size, f"{name}({', '.join(forms)})")
        return getattr(TorchProcessGroup, name)(self, *arguments, **options)

    return method


class ThreadProcessGroup(TorchProcessGroup):
    """One rank's group. Shared memory has unnamed barriers, so it compares the ranks' calls."""

    def __init__(self, world, rank, activity):
        self._world = world
        rendezvous = _ThreadRendezvous(
            rank=rank,
            size=world.size,
            store=torch.distributed.HashStore,
            address="127.0.0.1",
            timeout=timedelta.max,
            world=world,
            check=self.raise_if_aborted,
        )
        super().__init__(rendezvous, torch.device("cpu"), activity, world.shared_memory)

    start_all_reduce = _checked("start_all_reduce")
    all_reduce_shared = _checked("all_reduce_shared")
    broadcast_from_owners = _checked("broadcast_from_owners")
    start_all_gather = _checked("start_all_gather")
    start_reduce_scatter = _checked("start_reduce_scatter")
    all_reduce_object = _checked("all_reduce_object")
    all_reduce_with_object = _checked("all_reduce_with_object")
    all_gather_object = _checked("all_gather_object")
    broadcast_object = _checked("broadcast_object")
    gather_object = _checked("gather_object")

    def connect(self):
        if machine_of := self._world.machine_of:
            current_process().machine = machine_of(self.rank)
        super().connect()

    def become_default(self, device):
        refuse("torch's default group needs real processes: test it in tests/integration")


@dataclass(frozen=True, kw_only=True)
class _ThreadRendezvous(Rendezvous):
    world: ThreadWorld
    check: object  # Raises once this rank's group is aborted.

    def gloo(self, name, rank, size):
        # A subgroup shows its name only as the prefix of its store's keys.
        store = self.store()
        store.set(name, "")
        (channel,) = getattr(store, "underlying_store", store).list_keys()
        return _ThreadGloo(self.world, channel, rank, size, self.check)


class _ThreadGloo:
    """Stands in for `ProcessGroupGloo`. The last rank to arrive moves the data."""

    def __init__(self, world, channel, rank, size, check):
        self._world, self._channel, self._check = world, channel, check
        self._rank, self._size = rank, size

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def allreduce(self, tensors):
        (tensor,) = tensors

        def add(by_rank):
            total = functools.reduce(torch.add, by_rank)
            for each in by_rank:
                each.copy_(total)

        return self._start(f"allreduce({_form(tensor)})", tensor.data, add)

    def broadcast(self, tensor, source):
        def copy(by_rank):
            for each in by_rank:
                each.copy_(by_rank[source])

        return self._start(f"broadcast({_form(tensor)}, {source})", tensor.data, copy)

    def allgather(self, outputs, inputs):
        def copy(by_rank):
            for parts, _ in by_rank:
                for part, (_, tensor) in zip(parts, by_rank, strict=True):
                    part.copy_(tensor)

        return self._start(f"allgather({_form(inputs[0])})", (outputs[0], inputs[0]), copy)

    def gather(self, outputs, inputs):
        def copy(by_rank):
            (parts,), _ = by_rank[0]
            for part, (_, tensor) in zip(parts, by_rank, strict=True):
                part.copy_(tensor)

        return self._start(f"gather({_form(inputs[0])})", (outputs, inputs[0]), copy)

    def alltoall_base(self, output, tensor, output_lengths, lengths):
        def split(flat, lengths):
            return flat.data.split(lengths or [len(flat) // self._size] * self._size)

        def copy(by_rank):
            for receiver, (parts, _) in enumerate(by_rank):
                for part, (_, sent) in zip(parts, by_rank, strict=True):
                    part.copy_(sent[receiver])

        arguments = split(output, output_lengths), split(tensor, lengths)
        form = tensor.dtype if lengths else _form(tensor)  # Given lengths may differ by rank.
        return self._start(f"alltoall({form})", arguments, copy)

    def _start(self, signature, arguments, move):
        current_process().stop_if_dead()
        collective = self._world.arrive(self._channel, self._rank, self._size, signature, arguments)
        if len(collective.arguments) == self._size:
            with torch.inference_mode():  # Another rank's tensor may have been made in that mode.
                move([collective.arguments.pop(rank) for rank in range(self._size)])
            collective.is_done = True
        return _ThreadWork(collective, self._check)


class _ThreadWork:
    def __init__(self, collective, check):
        self._collective, self._check = collective, check

    def is_completed(self):
        return self._collective.is_done

    def wait(self, timeout=None):
        _wait(self.is_completed, self._check)


@contextlib.contextmanager
def simulation():
    """Yield a scheduler on whose processes the groups of a `ThreadWorld` work."""
    with (
        mock.patch.object(ShmGroup, "_wait_for", _wait_for_socket),
        mock.patch.object(shm, "_machine_id", _simulated_machine),
        Scheduler() as scheduler,
    ):
        yield scheduler


def run_ranks(size, function, *, shared_memory=True, machine_of=None):
    """Call `function(group)` on each of `size` connected ranks, and return the results by rank."""
    world, results = ThreadWorld(size, shared_memory, machine_of), {}

    def main(rank):
        with contextlib.closing(world.group(rank)) as group:
            group.connect()
            results[rank] = function(group)
            current_process().wait(lambda: len(results) == size)  # Closing would break the others.

    with simulation() as scheduler:
        ranks = [scheduler.spawn(f"rank {n}", functools.partial(main, n)) for n in range(size)]
        scheduler.wait(lambda: len(results) == size or all(rank.is_blocked for rank in ranks))
        if len(results) < size:
            raise deadlock(ranks)
    return [results[rank] for rank in range(size)]


def _simulated_machine():
    return getattr(current_process(), "machine", 0)


def _wait_for_socket(host, peer, events, spin=0.0):
    poll = select.poll()
    poll.register(peer, events)
    _wait(lambda: bool(poll.poll(0)), host._check)


def _wait(is_done, check):
    """Let the other ranks run until `is_done()`. If `check()` raises before that, so does this."""

    def is_over():
        try:
            check()
        except GroupBrokenError:
            return True
        return is_done()

    process = current_process()
    process.stop_if_dead()
    if not is_done():
        process.wait(is_over)
        if not is_done():
            check()


def _form(tensor):
    return f"{tensor.numel()} x {tensor.dtype}"
