"""Trains on a loss over the global batch with the memory of one microbatch (gradient caching).

All ranks run `Learner.encode` on their microbatches, and all-gather the encodings, which have one
row per sample. The leader, the rank with the first microbatch, runs the user's step function on all
encodings. So only the leader has gradients for parameters that `encode` does not use. Each rank
then backpropagates its encodings' gradients through `encode`. For that it runs `encode` again under
the same seeds, unless it has one microbatch and has kept the autograd graph.

The encodings travel through host memory even between GPUs, because an exchange on the host either
completes or raises.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from raytrainer.data.loader import Microbatch
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.global_loss import model_calls
from raytrainer.learner import StepFunction
from raytrainer.state.transaction import StepTransaction
from raytrainer.train import lockstep
from raytrainer.train.error_sync import ErrorSync
from raytrainer.train.forward_backward import Fetch, ForwardBackward
from raytrainer.train.user_step import UserStep
from raytrainer.utils.pytree import leaves_with_paths, map_tensors

Rows = dict[str, torch.Tensor]  # A nested output's tensors, in order, keyed by their paths in it.
UNREPEATED_ROWS = (
    "gives other rows when it sees a microbatch again, so the gradient is not that of the loss. "
    "Draw from a global generator or from one that exists before the fit, and keep state in "
    "buffers or in rt.context().state."
)
_ALL_TRAINED = (
    "In the step, all floating-point rows from encode require a gradient. Detach those that have "
    "none, such as weights or targets."
)


class EncodedMicrobatch(NamedTuple):
    """Holds `Learner.encode`'s output for a microbatch, as returned and as a flat dict."""

    microbatch: Microbatch
    nest: Any
    rows: Rows


class GatheredEncodings(NamedTuple):
    """Holds the encodings of all ranks' microbatches of one global batch, after an all-gather."""

    stopped: bool  # Some worker will not go on.
    has_more: bool  # Some worker had a batch.
    rows_by_rank: list[list[Rows]]  # Each rank's encodings, by microbatch.

    @property
    def leader(self) -> int | None:
        """Return the rank that has the batch's first microbatch, or None if no rank has any."""
        return next((rank for rank, rank_rows in enumerate(self.rows_by_rank) if rank_rows), None)

    def concatenate(self, device: torch.device, shared: Collection[str] = ()) -> Rows:
        """Concatenate all microbatches' encodings along the batch dimension, on `device`.

        A tensor whose key is in `shared` has no batch dimension, and is taken from the first
        microbatch.
        """
        microbatches = [rows for part in self.rows_by_rank for rows in part]
        forms = [
            {k: (tuple(t.shape[1:]), t.dtype) for k, t in rows.items() if k not in shared}
            for rows in microbatches
        ]
        if other := next((form for form in forms if form != forms[0]), None):
            raise ConfigError(
                f"encode gives rows of {_describe_shapes(forms[0])} for one microbatch and of "
                f"{_describe_shapes(other)} for another. Give them the same keys, and one shape, "
                "as by pooling, or by padding to a fixed length."
            )
        moved = [
            {path: tensor.detach().to(device) for path, tensor in part.items()}
            for part in microbatches
        ]
        return model_calls.concatenate_rows(moved, shared)

    def split_for_rank(self, joined: Rows, rank: int, shared: Collection[str] = ()) -> list[Rows]:
        """Slice whole-batch tensors, such as gradients, into a dict for each microbatch of `rank`.

        A tensor of `joined` whose key is in `shared` is not sliced. It appears only in the dict of
        the global batch's first microbatch.
        """
        microbatches = [rows for part in self.rows_by_rank for rows in part]
        parts = {
            path: [value]
            if path in shared
            else value.split([len(rows[path]) for rows in microbatches])
            for path, value in joined.items()
        }
        first = sum(map(len, self.rows_by_rank[:rank]))
        part = range(first, first + len(self.rows_by_rank[rank]))
        return [{path: value[n] for path, value in parts.items() if n < len(value)} for n in part]


def encode_microbatch(
    user_step: UserStep, encode: StepFunction, microbatch: Microbatch
) -> EncodedMicrobatch | None:
    """Call `encode` on a microbatch, and check that each output tensor has one row per sample.

    Return None if `encode` does, which skips the microbatch.
    """
    if (output := user_step.call(encode, microbatch)) is None:
        return None
    # Without a graph, a view must not keep all that it is a view of.
    nest = map_tensors(
        output, lambda t: t if torch.is_grad_enabled() else t.clone(), _reject_non_tensor
    )
    if not (rows := {path: leaf for path, leaf in leaves_with_paths(nest) if leaf is not None}):
        raise ConfigError(
            "encode returned no tensor. Return one or more, with a row for each sample."
        )
    length = (
        (microbatch.samples,) if microbatch.is_count_exact else next(iter(rows.values())).shape[:1]
    )
    for tensor in rows.values():
        if not tensor.ndim or tensor.shape[:1] != length:
            raise ConfigError(
                f"encode gives a tensor of shape {tuple(tensor.shape)} for "
                f"{length[0] if length else microbatch.samples} samples. Each must have one row "
                "for each sample. Use anything else, such as a temperature, in the step."
            )
    return EncodedMicrobatch(microbatch._replace(batch=None), nest, rows)


def all_gather_rows(
    group: ProcessGroup,
    error_sync: ErrorSync,
    local_rows: Sequence[Rows],
    serve: Callable[[], object],
    stop: bool,
    more: bool = True,
) -> GatheredEncodings:
    """All-gather the outputs of `Learner.encode`, or of a model call, for all ranks' microbatches.

    The result also says whether any rank has failed or passed `stop`, and whether any has `more`
    data. The callable `serve` runs first, so that this rank can join the FSDP or BatchNorm
    collectives that slower ranks' forward passes are waiting in.
    """
    outgoing: list[Rows] = []
    with error_sync.capturing():
        outgoing = [] if stop else [to_sendable(group, rows) for rows in local_rows]
    serve()
    by_rank = group.all_gather_object((stop or error_sync.failure is not None, more, outgoing))
    stops, has_more, rows_by_rank = zip(*by_rank, strict=True)
    return GatheredEncodings(any(stops), any(has_more), list(rows_by_rank))


def to_sendable(group: ProcessGroup, rows: Rows) -> Rows:
    """Detach a dict of tensors, and copy them to the CPU if there are other ranks to send to."""
    rows = {path: tensor.detach() for path, tensor in rows.items()}
    return rows if group.size == 1 else {k: t.to("cpu", copy=True) for k, t in rows.items()}


def as_leaves(rows: Rows) -> Rows:
    """Make the gathered encodings collect the loss's gradient, by setting `requires_grad`.

    Tensors that are neither floating-point nor complex are returned unchanged.
    """
    return {k: t.requires_grad_(t.is_floating_point() or t.is_complex()) for k, t in rows.items()}


def gradients_of(group: ProcessGroup, leaves: Rows) -> Rows:
    """Return the `.grad` of each leaf tensor that has one, for sending to the ranks of `group`.

    The gradients are detached, and copied to the CPU if the group has other ranks.
    """
    return to_sendable(group, {path: t.grad for path, t in leaves.items() if t.grad is not None})


def as_one_microbatch(first: EncodedMicrobatch, rows: Rows) -> Microbatch:
    """Wrap a whole batch's encodings as one `Microbatch`, to pass to the step function.

    The tensors get the nested structure that `encode` returned for the microbatch `first`.
    """
    tensors = map(rows.__getitem__, first.rows)
    batch = map_tensors(first.nest, lambda _: next(tensors))
    return first.microbatch._replace(samples=_row_count(rows), batch=batch, is_count_exact=True)


def _row_count(rows: Rows) -> int:
    """Return the batch size of a dict of encoded tensors: the length of its first tensor."""
    return len(next(iter(rows.values())))


def _describe_shapes(form: dict[str, Any]) -> str:
    """Format each encoded tensor's key, per-sample shape and dtype for an error message."""
    return ", ".join(f"{path} {shape} {dtype}".lstrip() for path, (shape, dtype) in form.items())


def _reject_non_tensor(value: Any) -> None:
    """Raise a `ConfigError` for a value from `encode` that is neither a tensor nor None."""
    if value is not None:
        raise ConfigError(
            f"encode returned a {type(value).__name__}, which cannot be joined over the "
            "microbatches. Return tensors with a row for each sample, in dicts, tuples or lists."
        )


@dataclass
class SplitCall:
    """Holds an encoder or model call that runs on each microbatch, and its all-gathered outputs.

    Attributes:
        compute: Returns the output tensors for the microbatch with this index, or None to skip it.
        recompute: Does the same for the backward pass.
        shared: The keys of the outputs that are not per sample, but equal for all microbatches.
        local_rows: What `compute` has returned on this rank.
        buffers: The model's buffers before each `compute`, if the call must be recomputed.
    """

    compute: Callable[[int], Rows | None]
    recompute: Callable[[int], Rows | None]
    shared: Collection[str] = ()
    local_rows: dict[int, Rows] = field(default_factory=dict)
    buffers: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    gathered: GatheredEncodings = field(init=False)


@dataclass(kw_only=True)
class GradCache(ForwardBackward):
    """Trains by gradient caching: encodes each microbatch, then takes one loss over all encodings.

    It serves a learner that has `encode`. Every rank takes part in the same collectives, even if it
    has no microbatch, or one has failed or been skipped.
    """

    deterministic: bool

    def run(
        self, microbatches: list[Microbatch], fetch: Fetch, transaction: StepTransaction
    ) -> None:
        """Accumulate the gradients of each of the step's global batches by gradient caching.

        The ranks first all-gather which batches they hold a part of, so that all visit the same
        ones.
        """
        self._fetch = fetch
        counts = Counter(
            microbatch.batch_index
            for microbatch in microbatches
            if microbatch.samples or not self.lockstep
        )
        by_rank = self.parallel.mesh.data.all_gather_object(
            None if self.is_step_abandoned else counts
        )
        batches = [] if None in by_rank else sorted(set().union(*by_rank))  # type: ignore[arg-type]
        with self.error_sync.capturing():
            for batch in batches if self.lockstep else ():
                lockstep.check_counts(
                    "train",
                    [rank_counts[batch] for rank_counts in by_rank if rank_counts is not None],
                )
        self._begin_batches()
        for batch in batches:
            batch_microbatches = [
                microbatch for microbatch in microbatches if microbatch.batch_index == batch
            ]
            if not self._train_batch(batch_microbatches, last=batch == batches[-1]):
                return

    def _begin_batches(self) -> None:
        """Snapshot the model's buffers before a step's first batch, if `deterministic` is set.

        Every batch of the step then starts from the same buffer values. In any mode, this also
        makes the ranks read each loss weight before the backward pass.
        """
        self.waits_for_weights, self._buffers = True, BufferTracker(self.state.model)
        # Under `deterministic`, every batch starts from these, and only the first's changes stay.
        self._initial_buffers = self._final_buffers = (
            self._buffers.copy() if self.deterministic else []
        )

    def _train_batch(self, microbatches: list[Microbatch], last: bool) -> bool:
        """Run one global batch's forward and backward passes. This is a collective.

        Return False on all ranks if any has failed or needs a retry in the forward passes. `last`
        marks the last batch before the optimizer update.
        """
        self._recomputes = (
            len(microbatches) > 1 or self.deterministic or self.state.layout.is_sharded
        )
        self._calls: list[SplitCall] = []
        self._buffers.restore(self._initial_buffers)
        if (result := self._forward(microbatches)) is None:
            return False
        leader, gradients = result
        self.error_sync.sync_shards()
        gradients = (
            None if leader is None else self.parallel.mesh.data.broadcast_object(gradients, leader)
        )
        if self._recomputes and (
            not self.deterministic or (microbatches and microbatches[0].number == 0)
        ):
            self._final_buffers = self._buffers.copy()
        gradients_by_call = [
            dict(
                zip(
                    call.local_rows,
                    call.gathered.split_for_rank(
                        call_gradients, self.parallel.mesh.data.rank, call.shared
                    ),
                    strict=True,
                )
            )
            for call, call_gradients in zip(self._calls, gradients or (), strict=False)
        ]
        is_counted = gradients is not None and bool(microbatches)
        last_index = max(
            (index for call_gradients in gradients_by_call for index in call_gradients), default=-1
        )

        def backward(index: int) -> None:
            if not self.is_step_abandoned:
                with self.attempting(microbatches[index]):
                    self._backpropagate_rows(index, gradients_by_call, last and index == last_index)
                    self.parallel.end_microbatch(microbatches[index], counts=is_counted)

        self.batch_norm.for_each(microbatches, backward)
        self.batch_norm.join_remaining_all_reduces()
        if self._recomputes:
            self._buffers.restore(self._final_buffers)
        return True

    def _forward(
        self, microbatches: list[Microbatch]
    ) -> tuple[int | None, list[Rows] | None] | None:
        """Encode a batch's microbatches, and run the step function on all encodings on one rank.

        This is a collective. The result is None on all ranks if any has failed or needs a retry.
        Otherwise it is a pair: the rank that has run the step function, and the loss's gradients
        with respect to the encodings. Those gradients are None on the other ranks, or if the step
        function skips the batch.
        """
        encodings: dict[int, EncodedMicrobatch] = {}

        def encode(index: int) -> Rows | None:
            encoding = self._encode(microbatches, index)
            ForwardBackward._sync_left_out(self, left_out=encoding is None)
            if encoding is None:
                return None
            encodings[index] = encoding
            self._record_logged(microbatches[index], float(microbatches[index].samples))
            return encoding.rows

        def encode_again(index: int) -> Rows | None:
            return (encoding := self._encode(microbatches, index)) and encoding.rows

        batch = self._run_split_call(SplitCall(encode, encode_again), microbatches).gathered
        if batch.stopped:
            return None
        if batch.leader == self.parallel.mesh.data.rank:
            leading = encodings[min(encodings)]
            with self.attempting(leading.microbatch._replace(samples=0)), self.batch_norm.local():
                return batch.leader, self._step_on_rows(
                    leading, batch.concatenate(self.state.layout.device)
                )
        return batch.leader, None

    def _run_split_call(self, call: SplitCall, microbatches: list[Microbatch]) -> SplitCall:
        """Run an encoder or model call on this rank's microbatches, and all-gather the outputs.

        Under `deterministic` the first microbatch runs last, so that the model's buffers keep the
        values that it gave them.
        """
        repeated = (
            self._buffers
            if self.deterministic
            else BufferTracker(self.state.model, self.plan.call_buffers)
        )
        start, keeps_graph = repeated.copy(), torch.is_grad_enabled() and not self._recomputes

        def run(turn: int) -> None:
            index = len(microbatches) - 1 - turn if self.deterministic else turn
            if self.is_step_abandoned:
                return
            with self.attempting(microbatches[index]), torch.set_grad_enabled(keeps_graph):
                if turn:
                    repeated.restore(start)
                if self._recomputes:
                    call.buffers[index] = start if self.deterministic else self.state.buffers.copy()
                if (rows := call.compute(index)) is not None:
                    call.local_rows[index] = rows

        self.batch_norm.for_each(microbatches, run)
        call.local_rows = dict(sorted(call.local_rows.items()))
        call.gathered = self._all_gather_rows(list(call.local_rows.values()), more=True)
        self._calls.append(call)
        return call

    def _all_gather_rows(self, local_rows: list[Rows], more: bool) -> GatheredEncodings:
        """All-gather this rank's encodings, and whether the rank has failed or needs a retry.

        `more` says that this rank has just run an encoder or model call. The result says whether
        any rank has, so that ranks without a microbatch know when to stop joining these
        all-gathers.
        """
        return all_gather_rows(
            self.parallel.mesh.data,
            self.error_sync,
            local_rows,
            self._sync_passes,
            stop=self.is_step_abandoned,
            more=more,
        )

    def _encode(self, microbatches: list[Microbatch], index: int) -> EncodedMicrobatch | None:
        """Run `Learner.encode` on the microbatch at `index`, under that microbatch's random seed.

        Return None if `encode` does, which skips the microbatch.
        """
        assert self.learner.encode is not None
        microbatch = self.fetch_microbatch(
            self._fetch, microbatches, index, self.reuses_data or not torch.is_grad_enabled()
        )
        self.reseed(microbatch.number)
        with self.parallel.forward_context():
            return encode_microbatch(self.user_step, self.learner.encode, microbatch)

    def _step_on_rows(self, first: EncodedMicrobatch, joined: Rows) -> list[Rows] | None:
        """Run the user's step function on the whole batch's encodings, and backpropagate its loss.

        Return the gradients with respect to the encodings, or None if the function skips the batch.
        """
        leaves = as_leaves(joined)
        self.reseed("batch", first.microbatch.batch_index)
        batch = as_one_microbatch(first, {path: leaf.clone() for path, leaf in leaves.items()})
        try:
            if not self._train_microbatch(batch, last=False):
                return None
        except RuntimeError as error:
            if re.search("requires.grad|differentiable", str(error)):
                raise ConfigError(f"{error} {_ALL_TRAINED}") from error
            raise
        return [gradients_of(self.parallel.mesh.data, leaves)]

    def _backpropagate_rows(
        self, index: int, gradients_by_call: list[dict[int, Rows]], last: bool
    ) -> None:
        """Backpropagate the cached gradients of microbatch `index`'s encodings into the model.

        `gradients_by_call` has the gradients for each encoder or model call, by microbatch index.
        `last` marks this rank's last backward pass before the optimizer update.
        """
        products = []
        for call, by_index in zip(self._calls, gradients_by_call, strict=False):
            if gradients := by_index.get(index):
                rows = (
                    self._recompute_rows(call, index)
                    if self._recomputes
                    else call.local_rows[index]
                )
                products += [
                    (tensor * gradients[path].to(tensor.device).conj()).real.sum().float()
                    for path, tensor in rows.items()
                    if path in gradients and tensor.requires_grad
                ]
        if products:
            self.parallel.backward_prescaled(
                torch.stack(products).sum(), last=last, run=self.learner.backward
            )

    def _recompute_rows(self, call: SplitCall, index: int) -> Rows:
        """Compute a microbatch's encodings again, this time with an autograd graph.

        Raise a `ConfigError` if they are found to differ from those of the first forward pass.
        """
        self.state.buffers.restore(call.buffers[index])
        culprit = "The model" if self.learner.encode is None else "encode"
        if (recomputed := call.recompute(index)) is None:
            raise ConfigError(f"{culprit} {UNREPEATED_ROWS}")
        if self.consistency_checker.is_due:
            tolerance = 1e-2 if self.learner.precision == "fp32" else 5e-2
            for path, tensor in call.local_rows[index].items():
                before, after = tensor.double(), recomputed[path].detach().double()
                if (before - after).norm() > tolerance * before.norm():
                    raise ConfigError(f"{culprit} {UNREPEATED_ROWS}")
        return recomputed

    def _sync_left_out(self, *, left_out: bool) -> None:
        """Omit the base class's check that all ranks skip a microbatch together or none does.

        Only one rank runs the step function here, so there is nothing to compare.
        """
