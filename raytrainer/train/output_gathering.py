"""Runs the step function on the global batch, and splits only its model calls over the ranks.

This is gradient caching (`grad_cache.py`) with each model call as the encoder. Every rank that has
a microbatch runs the step function, to get the calls' inputs. Only the leader, the rank with the
first microbatch, backpropagates the function's loss.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from raytrainer.data.loader import Microbatch
from raytrainer.errors import ConfigError
from raytrainer.global_loss import model_calls
from raytrainer.global_loss.model_calls import ModelCall
from raytrainer.state.transaction import StepTransaction
from raytrainer.train import grad_cache
from raytrainer.train.forward_backward import Fetch
from raytrainer.train.grad_cache import GradCache, Rows, SplitCall
from raytrainer.train.loss_probe import LOCAL_SCOPE
from raytrainer.utils.pytree import concatenate_batches, copy_batch, map_tensors

_DIVERGED = (
    "The step calls the model in other ways on different workers, although all have the same "
    f"batch. Make it independent of the rank. {LOCAL_SCOPE}"
)
_NOW_USED = (
    "The loss has begun to use the model's output{}, which cannot be joined over the parts of a "
    f"batch. {LOCAL_SCOPE}"
)


class _StoppedError(BaseException):
    """Unwinds the user's step function once a rank has failed or asked for a retry.

    It is a `BaseException`, so that a user's `except Exception` does not catch it.
    """


@dataclass(kw_only=True)
class OutputGathering(GradCache):
    """Trains on a loss that mixes samples, by all-gathering the outputs of the model's calls.

    Every rank needs each whole global batch. It loads that itself, or, if the data is already split
    by rank, the ranks all-gather their parts.
    """

    def probe_size(self, microbatch: Microbatch) -> int:
        if self.step_batch is None or self.step_batch.per_rank:
            return super().probe_size(microbatch)
        first = (
            self.make_splitter().first_microbatch_size(microbatch.samples)
            if self.step_batch.lengths
            else microbatch.samples
        )
        return first if first < microbatch.samples else 0

    def syncing_batch_norm(
        self, microbatches: list[Microbatch]
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that does nothing, instead of one that syncs BatchNorm.

        This class splits the global batches into microbatches only in `run`, so `run` sets up the
        syncing of BatchNorm statistics across the ranks itself.
        """
        return contextlib.nullcontext()

    def run(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Give every rank the step's global batches unsplit, and accumulate their gradients."""
        self._begin_batches()
        if not (batches := self._all_gather_batches(microbatches, fetch)):
            return
        local = self.microbatches_of(batches)
        with super().syncing_batch_norm(local):
            for self._batch in batches:
                index = self.state.progress.batches + self._batch.batch_index
                self.user_step.context.batch_index = index
                batch_microbatches = [
                    item for item in local if item.batch_index == self._batch.batch_index
                ]
                if not self._train_batch(batch_microbatches, last=self._batch is batches[-1]):
                    return

    def microbatches_of(self, batches: list[Microbatch]) -> list[Microbatch]:
        """Return this rank's share of the global `batches`, as microbatches that carry no data.

        Each has only its offset in its batch and its number of samples.
        """
        return [
            batches[index]._replace(number=number, samples=stop - start, batch=None, start=start)
            for number, index, start, stop in self.make_splitter().spans(
                [item.samples for item in batches]
            )
        ]

    def _all_gather_batches(self, microbatches: list[Microbatch], fetch: Fetch) -> list[Microbatch]:
        """Return the step's global batches unsplit, all-gathering their parts if necessary.

        This is a collective. The list is empty if any rank has failed or needs a retry.
        """
        per_rank = self.state.loader.is_presharded or bool(
            self.step_batch and self.step_batch.per_rank
        )
        local = []
        for index, microbatch in enumerate(microbatches):
            if microbatch.samples and not self.is_step_abandoned:
                with self.attempting(microbatch._replace(samples=0)):
                    needs_copy = self.reuses_data
                    local.append(
                        microbatch
                        if per_rank
                        else self.fetch_microbatch(fetch, microbatches, index, needs_copy)
                    )
        by_rank = self.all_gather(None if self.is_step_abandoned else local if per_rank else [])
        if None in by_rank or not per_rank:
            return [] if None in by_rank else local
        parts = [microbatch for rank_parts in by_rank for microbatch in rank_parts or ()]
        batches = []
        with self.error_sync.capturing():  # All ranks fail alike.
            for batch_index in sorted({microbatch.batch_index for microbatch in parts}):
                batch_parts = [part for part in parts if part.batch_index == batch_index]
                batches.append(self._concatenate_parts(batch_parts))
            return batches
        return []

    def _concatenate_parts(self, parts: list[Microbatch]) -> Microbatch:
        """Concatenate the ranks' parts of one batch on the device, or raise a `ConfigError`."""
        try:
            batch = concatenate_batches([copy_batch(part.batch) for part in parts])
        except (RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(
                "The loss relates samples, so the workers' batches must be joined into one, but "
                f"they cannot be: {error} Pad them to one shape, or reduce each sample to a row in "
                f"Learner(encode=...). {LOCAL_SCOPE}"
            ) from None
        device = self.state.layout.device
        batch = map_tensors(batch, lambda tensor: tensor.to(device))
        return parts[0]._replace(samples=sum(part.samples for part in parts), batch=batch)

    def _forward(
        self, microbatches: list[Microbatch]
    ) -> tuple[int | None, list[Rows] | None] | None:
        """Run the step function on a global batch, with its model calls split over the ranks.

        This is a collective. Return the rank that has backpropagated the loss and, on that rank,
        the gradients of the calls' outputs. Return None on all ranks if any has failed or needs a
        retry.
        """
        is_leader = bool(microbatches) and microbatches[0].start == 0
        gradients = None
        stopped = False
        if microbatches and not self.is_step_abandoned:
            try:
                with self.attempting(self._batch._replace(samples=0)):
                    gradients = self._run_step(microbatches, is_leader)
            except _StoppedError:
                stopped = True
        while not stopped:  # A rank without a microbatch only takes part in the exchanges.
            exchanged = self._all_gather_rows([], more=False)
            if exchanged.stopped or not exchanged.has_more:
                stopped = exchanged.stopped
                break
        if stopped:
            return None
        leaders = [
            rank
            for rank, rank_leads in enumerate(self.parallel.mesh.data.all_gather_object(is_leader))
            if rank_leads
        ]
        return next(iter(leaders), None), gradients

    def _run_step(self, microbatches: list[Microbatch], is_leader: bool) -> list[Rows] | None:
        """Call the step function on the whole batch, running its model calls on microbatches.

        One rank, the leader, also backpropagates the loss and returns the gradients of each call's
        outputs. The other ranks return None.
        """
        leaves: list[Rows] = []

        def split(call: ModelCall) -> Any:
            if (shared := (self.plan.calls or {}).get(call.name)) is None:
                return call.run_unsplit()
            output = self._split_model_call(call, shared, microbatches, leaves)
            self.reseed("batch", self._batch.batch_index, len(leaves))
            return output

        step = self.user_step.with_intercepted_calls(self.step_function, self._batch.samples, split)
        self.reseed("batch", self._batch.batch_index)
        with self.batch_norm.local():
            if not is_leader:
                self.user_step.call(step, self._batch)
                return None
            if not self._train_with_step(step, self._batch, last=False):
                return None
        for call, call_leaves in zip(self._calls, leaves, strict=True):
            for path, leaf in call_leaves.items():
                if (
                    model_calls.UNUSED + path in call.shared
                    and leaf.grad is not None
                    and leaf.grad.any()
                ):
                    raise ConfigError(_NOW_USED.format(path))
        return [grad_cache.gradients_of(self.parallel.mesh.data, item) for item in leaves]

    def _split_model_call(
        self, call: ModelCall, shared: list[str], microbatches: list[Microbatch], leaves: list[Rows]
    ) -> Any:
        """Run a model call on this rank's microbatches, and return all ranks' joined outputs.

        The tensors that will collect the outputs' gradients are appended to `leaves`.
        """
        number, outputs = len(self._calls), list[Any]()
        settings = _settings_of_call(self.state.model, self.state.layout.device)
        arguments = map_tensors(call.arguments, torch.clone) if self._recomputes else call.arguments
        call = ModelCall(call.name, call.function, arguments, call.samples, call.rows)

        def compute(index: int) -> Rows:
            microbatch = microbatches[index]
            self.reseed(microbatch.number, *[number] * bool(number))
            with settings():
                output = call.run_slice(
                    microbatch.start, microbatch.start + microbatch.samples, shared
                )
            outputs[:] = [output]
            return model_calls.tensors_by_path(output)

        def recompute(index: int) -> Rows:
            rows: Rows = self.user_step.call(
                lambda *_: compute(index), microbatches[index]._replace(batch=())
            )
            return rows

        trains = torch.is_grad_enabled() and not call.name.startswith("frozen[")
        with self.batch_norm.pooled():
            split = self._run_split_call(SplitCall(compute, recompute, shared), microbatches)
        if split.gathered.stopped:
            raise _StoppedError
        joined = split.gathered.concatenate(self.state.layout.device, shared)
        lengths = {len(tensor) for path, tensor in joined.items() if path not in shared}
        if lengths - {call.samples * call.rows}:
            raise ConfigError(_DIVERGED)
        leaves.append(grad_cache.as_leaves(joined) if trains else joined)
        return model_calls.replace_tensors(
            outputs[0], {k: t.clone() for k, t in leaves[-1].items()}
        )


def _settings_of_call(
    model: torch.nn.Module, device: torch.device
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Capture the model's train/eval modes and the autocast settings, for recomputing a call later.

    Return a function that makes a context manager in which those settings apply again.
    """
    modes = [(module, module.training) for module in model.modules()]
    casts, dtype = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module, training in modes:
                if module.training != training:
                    undo.callback(setattr, module, "training", module.training)
                    module.training = training
            undo.enter_context(torch.autocast(device.type, dtype, enabled=casts))
            yield

    return settings
