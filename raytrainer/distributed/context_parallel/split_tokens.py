"""Lets code treat a model's output as whole, although each context peer has only its own tokens.

A head, a shift, a reshape and a cross-entropy run on each peer's tokens, so the whole sequence's
logits are never built. Any other use all-gathers the tensor first, and so is exact too.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from raytrainer.distributed.fsdp.unshard_on_access import METADATA_ATTRIBUTES, attribute_name
from raytrainer.distributed.model_layout import placeholder
from raytrainer.distributed.peer_collectives import PeerAxis

_METADATA = METADATA_ATTRIBUTES | {
    *("requires_grad", "grad_fn", "is_leaf", "_base", "_version", "__hash__", "is_nested"),
    *("untyped_storage", "is_inference"),
}
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")
# These compute each token's result from that token alone.
_TOKENWISE = {
    *("float", "double", "half", "bfloat16", "to", "clone"),
    *("linear", "layer_norm", "rms_norm", "dropout", "tanh", "gelu", "relu", "silu", "sigmoid"),
    *_ARITHMETIC,
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
}
_RESHAPES = {"view", "reshape", "flatten"}
_ALONG_FEATURES = {"softmax", "log_softmax"}
_REDUCTIONS = {"argmax", "logsumexp", "amax"}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class SplitTokens(torch.Tensor):
    """Stands for a tensor whose vectors along the last dimension lie on different context peers.

    Attributes:
        local: This peer's vectors, as a matrix. All peers have equally many.
        rows: For each vector of the whole tensor, its row once all peers' matrices are joined.
            This is on the host.
    """

    local: torch.Tensor
    rows: torch.Tensor
    axis: PeerAxis
    _own_node: Any  # Its `grad_fn`, unless an `autograd.Function` has returned it since.
    _whole: torch.Tensor | None = None
    # For a view, the tensor that it views, and the function that makes it from that.
    _viewed: tuple[SplitTokens, Callable[[torch.Tensor], torch.Tensor]] | None = None

    @classmethod
    def of(cls, local: torch.Tensor, rows: torch.Tensor, axis: PeerAxis) -> SplitTokens:
        """Return the tensor that all peers' `local` vectors form, arranged as `rows` says."""
        if local.requires_grad and torch.is_grad_enabled():
            carrier = _Carrier.apply(local, rows, axis)  # type: ignore[no-untyped-call]
        else:
            carrier = placeholder((*rows.shape, local.shape[1]), local.dtype, local.device)
        tensor: SplitTokens = carrier.as_subclass(cls)
        tensor.local, tensor.rows, tensor.axis = local, rows, axis
        tensor._own_node = tensor.grad_fn
        return tensor

    @property
    def is_split(self) -> bool:
        """Return whether `local` still has this tensor's values and its place in the graph."""
        is_gathered = self._whole is not None or (self._viewed and not self._viewed[0].is_split)
        return not is_gathered and self.grad_fn is self._own_node

    def all_gather(self) -> torch.Tensor:
        """Return the whole tensor, which then takes the place of this one and of its views.

        So a change in place shows in all of them. The first call is a collective.
        """
        if self._whole is None:
            with torch.set_grad_enabled(self.requires_grad):
                if self.grad_fn is not self._own_node:
                    self._whole = _Values.apply(self)  # type: ignore[no-untyped-call]
                elif self._viewed is not None:
                    self._whole = self._viewed[1](self._viewed[0].all_gather())
                else:
                    self._whole = self._all_gather_rows(self.local)
        return self._whole

    def map_tokens(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> SplitTokens:
        """Apply a function that computes each token's result from that token alone."""
        return SplitTokens.of(function(self.local, *args, **kwargs), self.rows, self.axis)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = attribute_name(func), kwargs or {}
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        split = next((value for value in args[:2] if isinstance(value, cls)), None)
        if split is not None and split.is_split:
            result = split._run_locally(name, func, args, kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(cls, cls.all_gather, (args, kwargs))
        return func(*args, **kwargs)

    def _run_locally(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Return the result of a torch function from this peer's tokens, or None if impossible."""
        if name in _TOKENWISE:
            return self._run_tokenwise(func, args, kwargs)
        if args[0] is not self:
            return None
        if name == "__getitem__":
            return self._index(args[1])
        if name == "contiguous":
            return self._arranged(self.rows.contiguous(), func)
        if name in _RESHAPES:
            whole = torch.empty(self.shape, dtype=self.dtype, device="meta")
            reshaped = func(whole, *args[1:], **kwargs)
            keeps_vectors = (reshaped.shape[-1:], reshaped.dtype) == (self.shape[-1:], self.dtype)
            if not keeps_vectors:
                return None
            rows = self.rows.reshape(reshaped.shape[:-1])
            return self._arranged(rows, lambda whole: whole.reshape(reshaped.shape))
        if func is F.cross_entropy:
            return self._cross_entropy(_CROSS_ENTROPY.bind(*args, **kwargs).arguments)
        dim = args[1] if args[1:] else kwargs.get("dim")
        if type(dim) is not int or dim not in (-1, self.ndim - 1):
            return None
        options = {key: value for key, value in kwargs.items() if key != "dim"}
        if name in _ALONG_FEATURES:
            return self.map_tokens(func, -1, *args[2:], **options)
        if name in _REDUCTIONS:
            return self._all_gather_rows(func(self.local, -1, *args[2:], **options))
        if name == "gather" and not options.keys() - {"index"}:
            index = args[2] if args[2:] else options["index"]
            if (local := self._to_local(index, 0)) is not None:
                return self._all_gather_rows(self.local.gather(-1, local))
        return None

    def _run_tokenwise(self, func: Any, args: Any, kwargs: Any) -> SplitTokens | None:
        """Run a function on this peer's tokens, unless another argument differs between tokens."""

        def is_usable(value: Any) -> bool:
            if isinstance(value, SplitTokens):
                return value.is_split and torch.equal(value.rows, self.rows)
            return not torch.is_tensor(value) or value.ndim < 2

        is_linear = func is F.linear and args[0] is self
        is_move = func is torch.Tensor.to and ("copy" in kwargs or "cpu" in args[1:2])
        is_wide_norm = func in (F.layer_norm, F.rms_norm) and len(args[1]) > 1
        if is_move or is_wide_norm or kwargs.get("inplace") or kwargs.get("out") is not None:
            return None
        if not (is_linear or all(map(is_usable, (*args, *kwargs.values())))):
            return None
        args, kwargs = tree_map_only(SplitTokens, lambda split: split.local, (args, kwargs))
        local = func(*args, **kwargs)
        return self if local is self.local else SplitTokens.of(local, self.rows, self.axis)

    def _index(self, key: Any) -> SplitTokens | None:
        """Return `self[key]`, unless the key selects among a vector's features."""
        items, leading = list(key) if isinstance(key, tuple) else [key], self.rows.ndim
        used = sum(map(_dimensions_indexed, items))
        is_open_ended = not any(item is ... for item in items) or items[-1] is ...
        if not (is_open_ended and used <= leading):
            if not (isinstance(items[-1], slice) and items[-1] == slice(None)):
                return None
            items.pop()
        on_host = tuple(item.cpu() if torch.is_tensor(item) else item for item in items)
        return self._arranged(self.rows[on_host], lambda whole: whole[key])

    def _cross_entropy(self, arguments: dict[str, Any]) -> torch.Tensor | None:
        """Return the loss of these logits, for which only each token's loss is all-gathered."""
        target, ignored = arguments["target"], arguments.get("ignore_index", -100)
        rare = (arguments.get(name) for name in ("weight", "size_average", "reduce"))
        if self.ndim != 2 or target.is_floating_point() or any(item is not None for item in rare):
            return None
        if (local_target := self._to_local(target, ignored)) is None:
            return None
        smoothing = arguments.get("label_smoothing", 0.0)
        losses = F.cross_entropy(
            self.local, local_target, None, None, ignored, None, "none", smoothing
        )
        # This ends in the autograd node that an unsplit cross-entropy ends in.
        is_ignored, reduction = (target == ignored).long(), arguments.get("reduction", "mean")
        log_likelihoods = -self._all_gather_rows(losses)[:, None]
        return F.nll_loss(log_likelihoods, -is_ignored, ignore_index=-1, reduction=reduction)

    def _to_local(self, by_token: torch.Tensor, filler: int) -> torch.Tensor | None:
        """Return the entries of `by_token` for this peer's rows, and `filler` for unused rows.

        Return None unless it has one entry for each token, and each row is used at most once.
        """
        rows, count = self.rows.flatten(), len(self.local)
        if by_token.shape[: self.rows.ndim] != self.rows.shape or len(rows.unique()) < len(rows):
            return None
        trailing = by_token.shape[self.rows.ndim :]
        by_row = by_token.new_full((count * self.axis.size, *trailing), filler)
        by_row[rows.to(by_token.device)] = by_token.reshape(len(rows), *trailing)
        return by_row[count * self.axis.rank :][:count]

    def _all_gather_rows(self, local: torch.Tensor) -> torch.Tensor:
        """Return the whole tensor's entries, given one for each of this peer's rows."""
        gathered = self.axis.all_gather(local, 0, len(local) * self.axis.size)
        selected = gathered.index_select(0, self.rows.flatten().to(local.device))
        return selected.view((*self.rows.shape, *local.shape[1:]))

    def _arranged(self, rows: torch.Tensor, function: Callable[[Any], Any]) -> SplitTokens:
        """Return the same vectors in the arrangement `rows`, which `function` would give."""
        result = SplitTokens.of(self.local, rows, self.axis)
        if rows.untyped_storage() is self.rows.untyped_storage():
            result._viewed = self, function
        return result


class _Values(torch.autograd.Function):
    """All-gathers a `SplitTokens` that another `autograd.Function` has returned."""

    @staticmethod
    def forward(ctx: Any, split: SplitTokens) -> torch.Tensor:
        return split._all_gather_rows(split.local).data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _Carrier(torch.autograd.Function):
    """Ties a `SplitTokens` to its vectors, for an `autograd.Function` that takes it as an input."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, rows: torch.Tensor, axis: PeerAxis) -> torch.Tensor:
        ctx.rows, ctx.axis, ctx.count = rows, axis, len(local)
        return placeholder((*rows.shape, local.shape[1]), local.dtype, local.device).data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        vectors = gradient.reshape(-1, gradient.shape[-1])
        by_row = vectors.new_zeros(ctx.count * ctx.axis.size, vectors.shape[1])
        by_row.index_add_(0, ctx.rows.flatten().to(vectors.device), vectors)
        return ctx.axis.reduce_scatter(by_row, 0), None, None


def _dimensions_indexed(item: Any) -> int:
    """Return how many of a tensor's dimensions one item of an index refers to."""
    if torch.is_tensor(item) and item.dtype == torch.bool:
        return item.ndim
    return int(item is not None and item is not ...)
