"""Controls randomness and rounding while a loss is compared on a few samples and their parts.

That comparison, the loss probe, runs the user's step function to find how microbatch losses
combine. Random numbers and rounding both make its results differ, even when the losses combine
exactly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# The value that fills the result of each random operator.
_FILL_VALUES = {
    **dict.fromkeys(("bernoulli", "poisson", "binomial"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like"), 0.618),
    **dict.fromkeys(("exponential", "log_normal", "cauchy", "standard_gamma"), 0.618),
}
_MATRIX_PRODUCTS = ("linear", "conv", "matmul", "mm", "bmm", "addmm", "einsum", "scaled_dot")


class ConstantDraws(TorchDispatchMode):
    """Replaces the random numbers that torch generates with constants, and turns dropout off.

    A sample's result then cannot depend on its position in the batch. Permutations stay random,
    since they really do make one sample's result depend on other samples.
    """

    supports_higher_order_operators = True  # Such operators, like flex_attention, have no tags.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # How many more random operations to replace. The limit ends loops that reject the constant.
        self.remaining_draws = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.remaining_draws or torch.Tag.nondeterministic_seeded not in getattr(
            func, "tags", ()
        ):
            return func(*args, **kwargs)
        self.remaining_draws -= 1
        name, schema = func.overloadpacket.__name__.strip("_"), func._schema.arguments
        arguments = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        if "generator" in arguments:
            arguments["generator"] = None  # The user's generator must not advance.
        for rate in ("dropout_p", "dropout", *["p"] * ("dropout" in name)):
            if rate in arguments:
                arguments[rate] = 0.0
        if name == "multinomial":
            return _most_likely_indices(
                arguments["self"], arguments["num_samples"], arguments.get("replacement", False)
            )
        values = list(arguments.values())
        result = func(*values[: len(args)], **{key: arguments[key] for key in kwargs})
        if name in _FILL_VALUES:
            result.fill_(_FILL_VALUES[name])
        elif name == "normal":
            result.zero_().add_(arguments.get("mean", 0.0)).add_(0.618 * arguments.get("std", 1.0))
        elif name == "uniform":
            result.fill_(0.382 * arguments.get("from", 0.0) + 0.618 * arguments.get("to", 1.0))
        elif name in ("randint", "randint_like", "random"):
            low = arguments.get("low", arguments.get("from", 0))
            high = arguments.get("high", arguments.get("to"))
            result.fill_((low + high) // 2 if high else 1)
        elif name == "sample_dirichlet":
            result.copy_(arguments["self"] / arguments["self"].sum(-1, keepdim=True))
        return result


def _most_likely_indices(weights: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    """Return the indices of the largest weights, as a deterministic stand-in for `multinomial`."""
    if replacement:
        return weights.argmax(-1, keepdim=True).repeat_interleave(count, -1)
    return weights.topk(count).indices


class RoundingNoise(TorchFunctionMode):
    """Perturbs the results of matrix products, to measure how sensitive a loss is to rounding.

    The noise is as large as the difference that the kernels for another batch size may cause.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._phase = float(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_product = func.__name__.strip("_").startswith(_MATRIX_PRODUCTS)
        if not (is_product and type(result) is torch.Tensor and result.is_floating_point()):
            return result
        amplitude = torch.finfo(result.dtype).eps * (8 if result.itemsize > 2 else 0.5)
        if result.dtype == torch.float32 and not result.is_cpu:
            amplitude = 2.0**-12  # GPUs may multiply in TF32.
        self._phase += 1.0
        indices = torch.arange(result.numel(), device=result.device, dtype=torch.float32)
        noise = (indices * 12.9898 + self._phase * 78.233).sin().view(result.shape)
        return result + (noise * amplitude * result.detach().abs().mean()).to(result.dtype)
