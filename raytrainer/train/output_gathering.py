"""Runs the step on the global batch, and splits only its calls of the model over the ranks.

This is `encode` with each of those calls as the encoder. Every rank that has a microbatch runs the
step, to get the calls' inputs. Only the leader's run of it counts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from raytrainer.data.loader import Microbatch
from raytrainer.errors import ConfigError
from raytrainer.losses import model_calls
from raytrainer.losses.model_calls import ModelCall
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
    """Unwinds the user's step once some rank has stopped. It passes `except Exception`."""


@dataclass(kw_only=True)
class OutputGathering(GradCache):
    """Its pieces are whole batches, unless the data gives each rank its own part."""

    def probe_size(self, piece: Microbatch) -> int:
        if self.window is None or self.window.per_rank:
            return super().probe_size(piece)
        first = (
            self.cut().first_microbatch_size(piece.samples)
            if self.window.lengths
            else piece.samples
        )
        return first if first < piece.samples else 0

    def normalising(self, pieces: list[Microbatch]) -> contextlib.AbstractContextManager[None]:
        """`run` does this itself, once it knows the microbatches."""
        return contextlib.nullcontext()

    def run(self, pieces: list[Microbatch], fetch: Fetch, transaction: StepTransaction) -> None:
        self._begin_batches()
        if not (batches := self._all_gather_batches(pieces, fetch)):
            return
        microbatches = self.microbatches_of(batches)
        with super().normalising(microbatches):
            for self._batch in batches:
                own = [each for each in microbatches if each.batch_index == self._batch.batch_index]
                if not self._learn_from_batch(own, last=self._batch is batches[-1]):
                    return

    def microbatches_of(self, batches: list[Microbatch]) -> list[Microbatch]:
        """Return this rank's, each with its place in its batch and without data."""
        return [
            batches[index]._replace(number=number, samples=stop - start, batch=None, start=start)
            for number, index, start, stop in self.cut().spans([each.samples for each in batches])
        ]

    def _all_gather_batches(self, pieces: list[Microbatch], fetch: Fetch) -> list[Microbatch]:
        """Return the step's batches, or none if any rank has stopped. It is a collective."""
        per_rank, own = (
            self.state.feed.is_presharded or bool(self.window and self.window.per_rank),
            [],
        )
        for index, piece in enumerate(pieces):
            if piece.samples and not self.is_stopped:
                with self.trying(piece._replace(samples=0)):
                    again = self.reuses_data
                    own.append(piece if per_rank else self.fetched(fetch, pieces, index, again))
        told = self.all_gather(None if self.is_stopped else own if per_rank else [])
        if None in told or not per_rank:
            return [] if None in told else own
        parts, batches = [piece for theirs in told for piece in theirs or ()], []
        with self.faults.held():  # All ranks fail alike.
            for of in sorted({piece.batch_index for piece in parts}):
                batches.append(self._joined([piece for piece in parts if piece.batch_index == of]))
            return batches
        return []

    def _joined(self, parts: list[Microbatch]) -> Microbatch:
        try:
            batch = concatenate_batches([copy_batch(part.batch) for part in parts])
        except (RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(
                "The loss relates samples, so the workers' batches must be joined into one, but "
                f"they cannot be: {error} Pad them to one shape, or reduce each sample to a row in "
                f"Learner(encode=...). {LOCAL_SCOPE}"
            ) from None
        device = self.state.sharding.device
        batch = map_tensors(batch, lambda tensor: tensor.to(device))
        return parts[0]._replace(samples=sum(part.samples for part in parts), batch=batch)

    def _forward(self, pieces: list[Microbatch]) -> tuple[int | None, list[Rows] | None] | None:
        leads, found, stopped = bool(pieces) and pieces[0].start == 0, None, False
        if pieces and not self.is_stopped:
            try:
                with self.trying(self._batch._replace(samples=0)):
                    found = self._run_step(pieces, leads)
            except _StoppedError:
                stopped = True
        while not stopped:  # A rank without a microbatch only takes part in the exchanges.
            exchanged = self._all_gather_rows([], more=False)
            if exchanged.stopped or not exchanged.more:
                stopped = exchanged.stopped
                break
        if stopped:
            return None
        leaders = [
            rank for rank, own in enumerate(self.parallel.mesh.data.all_gather_object(leads)) if own
        ]
        return next(iter(leaders), None), found

    def _run_step(self, pieces: list[Microbatch], leads: bool) -> list[Rows] | None:
        """Returns, on the leader, the gradients of each call's joined outputs."""
        leaves: list[Rows] = []

        def split(call: ModelCall) -> Any:
            if (shared := (self.plan.calls or {}).get(call.name)) is None:
                return call.run_unsplit()
            output = self._split_model_call(call, shared, pieces, leaves)
            self.reseed("batch", self._batch.batch_index, len(leaves))
            return output

        step = self.forward.splitting(self.step, self._batch.samples, split)
        self.reseed("batch", self._batch.batch_index)
        with self.batch_norm.local():
            if not leads:
                self.forward.call(step, self._batch)
                return None
            if not self._learn_from_step(step, self._batch, last=False):
                return None
        for call, own in zip(self._calls, leaves, strict=True):
            for path, leaf in own.items():
                if (
                    model_calls.UNUSED + path in call.shared
                    and leaf.grad is not None
                    and leaf.grad.any()
                ):
                    raise ConfigError(_NOW_USED.format(path))
        return [grad_cache.gradients_of(self.parallel.mesh.data, each) for each in leaves]

    def _split_model_call(
        self, call: ModelCall, shared: list[str], pieces: list[Microbatch], leaves: list[Rows]
    ) -> Any:
        number, outputs = len(self._calls), list[Any]()
        settings = _settings_of_call(self.state.model, self.state.sharding.device)
        arguments = map_tensors(call.arguments, torch.clone) if self._twice else call.arguments
        call = ModelCall(call.name, call.function, arguments, call.samples, call.rows)

        def part(index: int) -> Rows:
            piece = pieces[index]
            self.reseed(piece.number, *[number] * bool(number))
            with settings():
                output = call.run_slice(piece.start, piece.start + piece.samples, shared)
            outputs[:] = [output]
            return model_calls.tensors_by_path(output)

        def again(index: int) -> Rows:
            return self.forward.call(lambda *_: part(index), pieces[index]._replace(batch=()))  # type: ignore[no-any-return]

        trains = torch.is_grad_enabled() and not call.name.startswith("frozen[")
        with self.batch_norm.pooled():
            split = self._split(SplitCall(part, again, shared), pieces)
        if split.gathered.stopped:
            raise _StoppedError
        joined = split.gathered.joined(self.state.sharding.device, shared)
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
    """Return a context that repeats the modes and the autocast that the step has set just now."""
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
