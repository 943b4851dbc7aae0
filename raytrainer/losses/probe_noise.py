"""Controls the two things that set a batch apart from its parts: random draws and rounding."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_CONSTANTS = {
    **dict.fromkeys(("bernoulli", "poisson", "binomial"), 1.0),
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like"), 0.618),
    **dict.fromkeys(("exponential", "log_normal", "cauchy", "standard_gamma"), 0.618),
}
_MATRIX_PRODUCTS = ("linear", "conv", "matmul", "mm", "bmm", "addmm", "einsum", "scaled_dot")


class ConstantDraws(TorchDispatchMode):
    """Gives every element of one of torch's random tensors the same value, and drops nothing out.

    A sample's result then cannot depend on its place in the batch. Permutations stay random,
    since they relate samples.
    """

    supports_higher_order_operators = True  # Such as flex_attention. They have no tags.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.left = 0  # So many more draws are held. A loop that rejects the constant must end.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.left or torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        self.left -= 1
        name, schema = func.overloadpacket.__name__.strip("_"), func._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        if "generator" in given:
            given["generator"] = None  # The user's own must stay where it stands.
        for rate in ("dropout_p", "dropout", *["p"] * ("dropout" in name)):
            if rate in given:
                given[rate] = 0.0
        if name == "multinomial":
            return _likeliest(given["self"], given["num_samples"], given.get("replacement", False))
        values = list(given.values())
        result = func(*values[: len(args)], **{key: given[key] for key in kwargs})
        if name in _CONSTANTS:
            result.fill_(_CONSTANTS[name])
        elif name == "normal":
            result.zero_().add_(given.get("mean", 0.0)).add_(0.618 * given.get("std", 1.0))
        elif name == "uniform":
            result.fill_(0.382 * given.get("from", 0.0) + 0.618 * given.get("to", 1.0))
        elif name in ("randint", "randint_like", "random"):
            low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
            result.fill_((low + high) // 2 if high else 1)
        elif name == "sample_dirichlet":
            result.copy_(given["self"] / given["self"].sum(-1, keepdim=True))
        return result


def _likeliest(weights: torch.Tensor, count: int, replacement: bool) -> torch.Tensor:
    if replacement:
        return weights.argmax(-1, keepdim=True).repeat_interleave(count, -1)
    return weights.topk(count).indices


class RoundingNoise(TorchFunctionMode):
    """Perturbs matrix products as much as another batch size may, which picks other kernels."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._phase = float(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        product = func.__name__.strip("_").startswith(_MATRIX_PRODUCTS)
        if not (product and type(result) is torch.Tensor and result.is_floating_point()):
            return result
        size = torch.finfo(result.dtype).eps * (8 if result.itemsize > 2 else 0.5)
        if result.dtype == torch.float32 and not result.is_cpu:
            size = 2.0**-12  # GPUs may multiply in TF32.
        self._phase += 1.0
        places = torch.arange(result.numel(), device=result.device, dtype=torch.float32)
        noise = (places * 12.9898 + self._phase * 78.233).sin().view(result.shape)
        return result + (noise * size * result.detach().abs().mean()).to(result.dtype)
