"""Counts what the ranks of a run on threads send each other in a step, a save and a validation.

A host exchange is one pass over the `ObjectTree`, or a gather on rank 0. A tree's hops are counted
on its messages: one arrives a hop later than the last that its sender had received. Collectives on
tensors, which NCCL runs if the tensors are on GPUs, are counted apart.
"""

import contextlib
import functools
from collections import Counter, defaultdict, deque
from typing import NamedTuple
from unittest import mock

import thread_backend
import torch
from thread_group import ThreadWorld
from thread_processes import current_process

from raytrainer.distributed.object_tree import GlooLink, ObjectTree
from raytrainer.distributed.torch_process_group import TorchProcessGroup
from raytrainer.train.between_steps import ActionRunner
from raytrainer.train.step import TrainStep

# The first steps, and those after a power of two, also compare the ranks' batches and weights.
QUIET_STEPS = (10, 11)
STEPS = 12
_TENSOR_COLLECTIVES = (
    "start_all_reduce",
    "all_reduce_with_object",
    "all_reduce_shared",
    "broadcast",
    "broadcast_from_owners",
    "start_all_gather",
    "start_reduce_scatter",
)


class Cost(NamedTuple):
    """Holds the communication in one step, save or validation."""

    exchanges: int  # The most host exchanges that one rank took part in.
    gathers: int  # Those among them that Gloo ran, outside the tree.
    hops: int  # The longest chain of messages in which each waited for the one before.
    network_hops: int  # The most messages between machines in such a chain.
    largest_message: int  # In bytes.
    total_bytes: int  # Of all ranks' messages, and of what they gathered on rank 0.
    tensor_collectives: int  # The most that one rank took part in.
    tensor_bytes: int  # The most that one rank passed to them.


class _Window:
    """Collects the communication of all ranks in one step, save or validation."""

    def __init__(self):
        self.exchanges, self.tensor_collectives, self.tensor_bytes = Counter(), Counter(), Counter()
        self.gathers, self.messages, self.gathered_bytes = Counter(), [], 0
        self.depths = defaultdict(lambda: (0, 0))  # Each process's hops and network hops so far.

    def cost(self):
        return Cost(
            max(self.exchanges.values(), default=0),
            max(self.gathers.values(), default=0),
            max((hops for hops, _ in self.depths.values()), default=0),
            max((hops for _, hops in self.depths.values()), default=0),
            max(self.messages, default=0),
            sum(self.messages) + self.gathered_bytes,
            max(self.tensor_collectives.values(), default=0),
            max(self.tensor_bytes.values(), default=0),
        )


class ExchangeCounts:
    """Counts the communication of the groups that connect inside `counting`."""

    def __init__(self):
        self._windows = defaultdict(_Window)
        self._labels = {}  # What each process is doing.
        self._in_flight = defaultdict(deque)  # The senders' depths, by link and direction.
        self._in_tensor_collective = set()

    def cost(self, *label):
        """Return the cost of what had this label, such as `("save", 12)` for a save at step 12."""
        assert label in self._windows, f"Nothing was labelled {label}"
        return self._windows[label].cost()

    def quiet_step(self):
        """Return the cost of a quiet step, with its hooks. A timer may add to some steps."""
        return min(self.cost("step", step) for step in QUIET_STEPS)

    def label(self, *label):
        """Count this rank's communication under `label` from now on."""
        self._labels[current_process()] = label
        self._windows[label]

    @contextlib.contextmanager
    def counting(self, ranks_per_machine):
        """Count inside the block, with consecutive ranks on simulated machines."""
        world = functools.partial(ThreadWorld, machine_of=lambda rank: rank // ranks_per_machine)
        wrappers = [
            (TrainStep, "train_step", self._step),
            (ActionRunner, "save", functools.partial(self._action, "save")),
            (ActionRunner, "validate", functools.partial(self._action, "validation")),
            (ObjectTree, "all_reduce", self._exchange),
            (ObjectTree, "reduce", self._exchange),
            (TorchProcessGroup, "_connect_link", self._connect_link),
            (TorchProcessGroup, "_start", self._gloo_collective),
            *((TorchProcessGroup, name, self._tensor_collective) for name in _TENSOR_COLLECTIVES),
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(thread_backend, "ThreadWorld", world))
            for owner, name, wrapper in wrappers:
                method = _wrapped(getattr(owner, name), wrapper)
                stack.enter_context(mock.patch.object(owner, name, method))
            yield self

    @property
    def _window(self):
        return self._windows[self._labels.get(current_process())]

    def _step(self, original, step, *arguments):
        self.label("step", step.state.progress.step + 1)
        return original(step, *arguments)

    def _action(self, kind, original, runner):
        self.label(kind, runner.state.progress.step)
        try:
            return original(runner)
        finally:
            self.label("other")

    def _exchange(self, original, *arguments):
        self._window.exchanges[current_process()] += 1
        return original(*arguments)

    def _connect_link(self, original, group, peer):
        link, process = original(group, peer), current_process()
        # Subgroups number their ranks anew, and differ in the prefix of their store's keys.
        channel = group._gloo._channel
        outgoing = self._in_flight[channel, group.rank, peer]
        incoming = self._in_flight[channel, peer, group.rank]

        def counted(message, receives):
            window = self._window
            if message is not None:
                window.messages.append(len(message))
                outgoing.append(window.depths[process])
            received = link(message, receives)
            if receives:
                hops, network_hops = incoming.popleft()
                arrival = hops + 1, network_hops + isinstance(link, GlooLink)
                window.depths[process] = tuple(map(max, window.depths[process], arrival))
            return received

        return counted

    def _gloo_collective(self, original, group, backend, name, *arguments):
        """Count what reaches Gloo past the tree and the collectives on tensors, like a gather."""
        process = current_process()
        if backend is group._gloo and process not in self._in_tensor_collective:
            self._window.exchanges[process] += 1
            self._window.gathers[process] += 1
            self._window.gathered_bytes += _tensor_bytes(arguments[0])
        return original(group, backend, name, *arguments)

    def _tensor_collective(self, original, group, *arguments):
        process = current_process()
        if process in self._in_tensor_collective:
            return original(group, *arguments)
        self._window.tensor_collectives[process] += 1
        self._window.tensor_bytes[process] += _tensor_bytes(arguments[0])
        self._in_tensor_collective.add(process)
        try:
            return original(group, *arguments)
        finally:
            self._in_tensor_collective.discard(process)


def _wrapped(original, wrapper):
    return lambda *arguments: wrapper(original, *arguments)


def _tensor_bytes(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    return value.nbytes if torch.is_tensor(value) else 0
