"""Global BatchNorm in a replay, where one process computes the microbatches of all ranks.

Each rank's passes run on a thread of their own, and only one thread runs at a time. At each
exchange it hands over to the next, and later gets back all that was its own in the run: the
generators' states, the gradients, the buffers and the modules' attributes.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from raytrainer.data.loader import Microbatch
from raytrainer.debug.replay.rank_states import RankStates
from raytrainer.distributed.batch_norm.protocol import StatisticsExchange
from raytrainer.distributed.batch_norm.running_stats import RunningStatistics
from raytrainer.distributed.batch_norm.scope import GlobalBatchNorm
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.train.context import Context, UserRequests
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.seeding import preserve_rng_state


@dataclass(kw_only=True, eq=False)
class InterleavedBatchNorm(GlobalBatchNorm):
    """`workers` returns how many the run had in the step in progress."""

    workers: Callable[[], int]
    context: Context
    inbox: UserRequests
    states: RankStates

    def __post_init__(self) -> None:
        super().__post_init__()
        self.chained = BufferTracker.at([])  # In this step, these go on from each rank to the next.

    def for_each(self, microbatches: Sequence[Microbatch], run: Callable[[int], None]) -> None:
        if not (self._is_rerouted and microbatches):
            super().for_each(microbatches, run)
            return
        model, device = self.context.model, self.context.device
        origin, recording = _RankState(model), torch.is_grad_enabled()
        ends: dict[int, _RankState] = {}

        def run_rank(rank: int) -> None:
            origin.restore()
            model.zero_grad()
            self._exchange = exchange = self._exchanges[rank]
            with (
                accelerator_for(device).as_current(),
                torch.set_grad_enabled(recording),
                torch.autograd.set_multithreading_enabled(False),
            ):
                for index, microbatch in enumerate(microbatches):
                    if microbatch.origin.rank == rank:
                        exchange.select(microbatch.batch_index)
                        run(index)
                exchange.sync_finished()
            ends[rank] = _RankState(model)

        self._turns.run(run_rank)
        ends[microbatches[0].origin.rank].restore()
        states = [origin, *(ends[rank] for rank in sorted(ends))]
        for index, parameter in enumerate(model.parameters()):
            terms = [each for state in states if (each := state.gradients[index]) is not None]
            terms.sort(key=lambda term: term.is_sparse)  # torch wants a dense term first.
            parameter.grad = sum(terms[1:], terms[0]) if terms else None

    def select(self, batch: int) -> None:
        """Only `for_each` knows whose pass it is."""

    def sync_statistics(self) -> None:
        """`for_each` returns only once all ranks are done."""

    @property
    def _ranks(self) -> int:
        return self.workers()

    def _any_share_is_split(self, microbatches: Sequence[Microbatch]) -> bool:
        return len({(each.origin.rank, each.batch_index) for each in microbatches}) < len(
            microbatches
        )

    @contextlib.contextmanager
    def _pooling(self, is_stopped: Callable[[], bool]) -> Iterator[None]:
        self._turns = _Turns(self._ranks, self._keeping_own)
        groups = [_ThreadGroup(self._turns, rank) for rank in range(self._ranks)]
        self._exchanges = [StatisticsExchange(g, lambda: None, self.layers) for g in groups]
        for exchange in self._exchanges:
            exchange.reset(is_stopped)
        try:
            with self._global():
                yield
        finally:
            for exchange in self._exchanges:
                exchange.handles.clear()

    @contextlib.contextmanager
    def _chaining(self) -> Iterator[None]:
        self.chained = RunningStatistics(self.layers.values()).buffers
        try:
            yield
        finally:
            self.chained = BufferTracker.at([])

    @contextlib.contextmanager
    def _keeping_own(self) -> Iterator[None]:
        """Enclose the other ranks' turns."""
        state = _RankState(self.context.model)
        own = self._exchange, self.context.rank, self.inbox.take_logged()
        torch.clear_autocast_cache()
        with preserve_rng_state(self.context.device):
            yield
        state.restore()
        self._exchange, self.context.rank, self.inbox.logged = own
        self.states.turn_to(self.context.rank)


class _RankState:
    """What a pass may change in the model."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
        self._bindings = [(module._buffers, dict(module._buffers)) for module in model.modules()]
        self._buffers = BufferTracker(model)
        self._values = self._buffers.copy()
        self._trained = [(each, each.requires_grad) for each in model.parameters()]
        self.gradients = [parameter.grad for parameter in model.parameters()]

    def restore(self) -> None:
        for current, saved in (*self._attributes, *self._bindings):
            current.clear()
            current.update(saved)
        self._buffers.restore(self._values)
        for (parameter, trained), gradient in zip(self._trained, self.gradients, strict=True):
            parameter.requires_grad, parameter.grad = trained, gradient


class _Turns:
    """Runs one thread for each rank, one at a time and in the order of the ranks."""

    def __init__(self, size: int, keeping: Callable[[], AbstractContextManager[None]]) -> None:
        self.size, self._keeping = size, keeping
        self._terms: list[torch.Tensor] = []

    def run(self, work: Callable[[int], None]) -> None:
        """Rank 0 runs on the caller's thread. The first error ends all ranks, and is raised."""
        self._gates = [threading.Semaphore(0) for _ in range(self.size)]
        self._errors: list[BaseException] = []
        threads = [
            threading.Thread(
                target=partial(contextvars.copy_context().run, self._run_rank, work, rank),
                name=f"raytrainer-rank-{rank}",
                daemon=True,
            )
            for rank in range(1, self.size)
        ]
        for thread in threads:
            thread.start()
        self._gates[0].release()
        self._run_rank(work, 0)
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def all_reduce(self, rank: int, tensor: torch.Tensor) -> None:
        """The last rank to come adds the terms up, in the order of the ranks."""
        self._terms.append(tensor)
        if len(self._terms) == self.size:
            terms, self._terms = self._terms, []
            total = sum(terms[1:], terms[0])
            for term in terms:
                term.copy_(total)
        with self._keeping():
            self._gates[(rank + 1) % self.size].release()
            self._await_turn(rank)

    def _run_rank(self, work: Callable[[int], None], rank: int) -> None:
        try:
            self._await_turn(rank)
            work(rank)
        except BaseException as error:
            self._errors.append(error)
        self._gates[(rank + 1) % self.size].release()

    def _await_turn(self, rank: int) -> None:
        self._gates[rank].acquire()
        if self._errors:
            raise GroupBrokenError("Another rank of the replay has failed")


class _ThreadGroup(ProcessGroup):
    """It has the one collective that BatchNorm needs."""

    def __init__(self, turns: _Turns, rank: int) -> None:
        self._turns, self.rank, self.size = turns, rank, turns.size

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._turns.all_reduce(self.rank, tensor)
