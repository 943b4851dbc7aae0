"""Computes BatchNorm over all ranks' samples in a replay, where one process runs every rank.

Each rank's forward and backward passes run on a separate thread, and only one thread runs at a
time. At each all-reduce of BatchNorm statistics, a thread yields to the next. When a thread
continues, its rank's random number generators, gradients, buffers and module attributes are
restored.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from raytrainer.data.loader import Microbatch
from raytrainer.debug.replay.rank_states import RankStates
from raytrainer.distributed.batch_norm.layers import GlobalBatchNorm
from raytrainer.distributed.batch_norm.running_stats import RunningStatistics
from raytrainer.distributed.batch_norm.statistics_exchange import StatisticsExchange
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.object_tree import merge_like_tree
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.train.context import Context, UserRequests
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.seeding import preserve_rng_state

T = TypeVar("T")


@dataclass(kw_only=True, eq=False)
class InterleavedBatchNorm(GlobalBatchNorm):
    """Computes BatchNorm over the samples of all the ranks that one process is replaying.

    The ranks' forward and backward passes take turns on threads, and switch at each all-reduce.
    """

    workers: Callable[[], int]  # Returns the run's worker count in the step in progress.
    context: Context
    user_requests: UserRequests
    rank_states: RankStates

    def __post_init__(self) -> None:
        super().__post_init__()
        # In the current step, these buffers carry over from each rank to the next.
        self.chained_buffers = BufferTracker.from_slots([])

    def for_each(self, microbatches: Sequence[Microbatch], run: Callable[[int], None]) -> None:
        """Call `run(index)` for each microbatch on its rank's thread, and sum the ranks' gradients.

        The model is left with the buffers and attributes of the first microbatch's rank.
        """
        if not (self._is_rerouted and microbatches):
            super().for_each(microbatches, run)
            return
        model, device = self.context.model, self.context.device
        initial, is_grad_enabled = _ModelSnapshot(model), torch.is_grad_enabled()
        final_by_rank: dict[int, _ModelSnapshot] = {}

        def run_rank(rank: int) -> None:
            initial.restore()
            model.zero_grad()
            self._exchange = exchange = self._exchanges[rank]
            with (
                accelerator_for(device).as_current(),
                torch.set_grad_enabled(is_grad_enabled),
                torch.autograd.set_multithreading_enabled(False),
            ):
                for index, microbatch in enumerate(microbatches):
                    if microbatch.origin.rank == rank:
                        exchange.select(microbatch.batch_index)
                        run(index)
                exchange.sync_finished()
            final_by_rank[rank] = _ModelSnapshot(model)

        self._round_robin.run(run_rank)
        final_by_rank[microbatches[0].origin.rank].restore()
        snapshots = [initial, *(final_by_rank[rank] for rank in sorted(final_by_rank))]
        for index, parameter in enumerate(model.parameters()):
            terms = [
                grad for snapshot in snapshots if (grad := snapshot.gradients[index]) is not None
            ]
            terms.sort(key=lambda term: term.is_sparse)  # torch needs a dense term first.
            parameter.grad = sum(terms[1:], terms[0]) if terms else None

    def select(self, batch: int) -> None:
        """Do nothing, since a replay tracks the current gradient-accumulation batch by itself.

        In a real run, this is called with that batch's index before a forward pass, because
        BatchNorm pools statistics only within one batch. In a replay, `for_each` sets the index
        separately on each rank's thread.
        """

    def join_remaining_all_reduces(self) -> None:
        """Do nothing, since in a replay no rank is left waiting in a BatchNorm all-reduce.

        In a real run, a rank that has finished its microbatches calls this to take part in the
        other ranks' remaining all-reduces. In a replay, `for_each` runs every rank's forward and
        backward passes to their end before it returns.
        """

    @property
    def _world_size(self) -> int:
        return self.workers()

    def _any_share_is_split(self, microbatches: Sequence[Microbatch]) -> bool:
        shares = {(microbatch.origin.rank, microbatch.batch_index) for microbatch in microbatches}
        return len(shares) < len(microbatches)

    @contextlib.contextmanager
    def _pooling(self, is_step_abandoned: Callable[[], bool]) -> Iterator[None]:
        """Make BatchNorm use the statistics of all ranks' samples inside the block.

        Each rank's thread gets its own `StatisticsExchange`, which all-reduces with the other
        threads.
        """
        self._round_robin = _RoundRobin(self._world_size, self._preserving_rank_state)
        groups = [_ThreadGroup(self._round_robin, rank) for rank in range(self._world_size)]
        self._exchanges = [StatisticsExchange(group, lambda: None, self.layers) for group in groups]
        for exchange in self._exchanges:
            exchange.reset(is_step_abandoned)
        try:
            with self._global_mode():
                yield
        finally:
            for exchange in self._exchanges:
                exchange.handles.clear()

    @contextlib.contextmanager
    def _chaining(self) -> Iterator[None]:
        """Let each rank update BatchNorm's running statistics where the previous rank left off.

        This holds inside the block. Other buffers are still reset before each rank's passes.
        """
        self.chained_buffers = RunningStatistics(self.layers.values()).buffers
        try:
            yield
        finally:
            self.chained_buffers = BufferTracker.from_slots([])

    @contextlib.contextmanager
    def _preserving_rank_state(self) -> Iterator[None]:
        """Restore this rank's state on exit, after the other ranks' threads have run in the block.

        The state is the model's buffers, gradients and attributes, the random number generators,
        `context().state`, and the values that the rank has logged.
        """
        snapshot = _ModelSnapshot(self.context.model)
        saved = self._exchange, self.context.rank, self.user_requests.take_logged()
        torch.clear_autocast_cache()
        with preserve_rng_state(self.context.device):
            yield
        snapshot.restore()
        self._exchange, self.context.rank, self.user_requests.logged = saved
        self.rank_states.switch_to(self.context.rank)


class _ModelSnapshot:
    """Holds the model's attributes, buffers, gradients and `requires_grad` flags at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
        self._bindings = [(module._buffers, dict(module._buffers)) for module in model.modules()]
        self._buffers = BufferTracker(model)
        self._values = self._buffers.copy()
        self._requires_grad = [
            (parameter, parameter.requires_grad) for parameter in model.parameters()
        ]
        self.gradients = [parameter.grad for parameter in model.parameters()]

    def restore(self) -> None:
        """Put the model back into the state that this snapshot holds."""
        for current, saved in (*self._attributes, *self._bindings):
            current.clear()
            current.update(saved)
        self._buffers.restore(self._values)
        for (parameter, requires_grad), gradient in zip(
            self._requires_grad, self.gradients, strict=True
        ):
            parameter.requires_grad, parameter.grad = requires_grad, gradient


class _RoundRobin:
    """Runs one thread for each rank, one at a time and in the order of the ranks."""

    def __init__(self, size: int, preserving: Callable[[], AbstractContextManager[None]]) -> None:
        self.size, self._preserving = size, preserving
        self._terms: list[Any] = []
        self._results: dict[int, Any] = {}  # By rank, until it has its next turn.

    def run(self, work: Callable[[int], None]) -> None:
        """Call `work(rank)` for each rank on that rank's thread, and wait for all calls to end.

        Rank 0 runs on the caller's thread. The first error ends all ranks, and is raised.
        """
        self._semaphores = [threading.Semaphore(0) for _ in range(self.size)]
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
        self._semaphores[0].release()
        self._run_rank(work, 0)
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def all_reduce(self, rank: int, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge a value over the ranks, letting the other ranks run in the meantime.

        The last rank to arrive merges the terms, in the order in which the run's workers did.
        """
        self._terms.append(value)
        if len(self._terms) == self.size:
            terms, self._terms = self._terms, []
            self._results = dict.fromkeys(range(self.size), merge_like_tree(terms, merge))
        with self._preserving():
            self._semaphores[(rank + 1) % self.size].release()
            self._await_turn(rank)
        result: T = self._results.pop(rank)
        return result

    def _run_rank(self, work: Callable[[int], None], rank: int) -> None:
        """Run a rank's work in its turn, record any error, and then wake the next rank."""
        try:
            self._await_turn(rank)
            work(rank)
        except BaseException as error:
            self._errors.append(error)
        self._semaphores[(rank + 1) % self.size].release()

    def _await_turn(self, rank: int) -> None:
        """Block until a rank may run, and raise `GroupBrokenError` if another has failed."""
        self._semaphores[rank].acquire()
        if self._errors:
            raise GroupBrokenError("Another rank of the replay has failed")


class _ThreadGroup(ProcessGroup):
    """Imitates a process group whose ranks are threads. It supports only `all_reduce_object`."""

    def __init__(self, round_robin: _RoundRobin, rank: int) -> None:
        self._round_robin, self.rank, self.size = round_robin, rank, round_robin.size

    def all_reduce_object(self, value: T, merge: Callable[[T, T], T]) -> T:
        return self._round_robin.all_reduce(self.rank, value, merge)
