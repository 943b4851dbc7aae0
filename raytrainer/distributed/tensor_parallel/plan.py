"""Matches a tensor-parallel plan to a model's modules, and finds the parameters to split."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from torch import nn

from raytrainer.distributed.tensor_parallel.layers import SplitLayer
from raytrainer.errors import ConfigError

_LEAVE_OUT = 'Give it the style "replicate" in rt.TensorParallel(size, plan).'
# PEFT and torch.compile put these into a module's name, and a plan need not.
_WRAPPER_PREFIXES = ("base_model.model.", "_orig_mod.")


def match_plan(model: nn.Module, plan: Mapping[str, str]) -> dict[nn.Module, str]:
    """Return the style of each module whose name matches a pattern. A later pattern wins.

    In a pattern, `*` stands for any text without a dot. Raises `ConfigError` if it matches none.
    """
    styles: dict[nn.Module, str] = {}
    for pattern, style in plan.items():
        if not (matched := list(modules_matching(model, pattern))):
            names = [name for name, module in model.named_modules() if _is_linear(module)]
            raise ConfigError(
                f"The pattern {pattern!r} in the tensor-parallel plan matches no module. The "
                f"model's linear layers have names such as {', '.join(names[:3]) or 'none'}."
            )
        styles |= dict.fromkeys(matched, style)
    return styles


def modules_matching(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    """Yield the submodules whose names match `pattern`, with or without wrappers' prefixes."""
    wanted = pattern.split(".")
    for name, module in model.named_modules(remove_duplicate=False):
        plain = name
        for prefix in _WRAPPER_PREFIXES:
            plain = plain.replace(prefix, "")
        for parts in (name.split("."), plain.split(".")):
            if len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)):
                yield module


def build_layers(model: nn.Module, styles: Mapping[nn.Module, str], size: int) -> list[SplitLayer]:
    """Return the layers to split over `size` peers, including those tied to a split weight.

    Raises `ConfigError` if a module cannot be split in its style.
    """
    names = {module: name for name, module in model.named_modules()}
    layers = [
        _build_layer(name, module, styles[module], size)
        for module, name in names.items()
        if styles.get(module, "replicate") != "replicate"
    ]
    dims = {parameter: dim for layer in layers for parameter, dim in layer.dims.items()}
    covered = {module for layer in layers for module in layer.module.modules()}
    for module, name in names.items():
        is_tied = any(parameter in dims for parameter in module.parameters(recurse=False))
        if is_tied and module not in covered:
            is_table = isinstance(module, nn.Embedding)
            style = "embedding_rowwise" if is_table else "colwise_gather_output"
            layers.append(_build_layer(name, module, style, size))
    owners: dict[nn.Parameter, SplitLayer] = {}
    for layer in layers:
        for parameter in layer.module.parameters():
            first = owners.setdefault(parameter, layer)
            is_kept_whole = styles.get(layer.module) == "replicate"
            if is_kept_whole or first.dims.get(parameter) != layer.dims.get(parameter):
                raise ConfigError(
                    f"{first.name} and {layer.name} share a parameter, which the tensor-parallel "
                    'plan splits in two ways. Give both the style "replicate", or use '
                    '"embedding_rowwise" for an embedding and "colwise_gather_output" for its head.'
                )
    if not layers:
        raise ConfigError("The tensor-parallel plan splits no layer")
    return layers


def is_splittable(module: nn.Module, style: str) -> bool:
    """Return whether `module` is a layer that can be split in `style`."""
    try:
        _build_layer("", module, style, 1)
    except ConfigError:
        return False
    return True


def _build_layer(name: str, module: nn.Module, style: str, size: int) -> SplitLayer:
    """Return the description of `module` split in `style`, or raise if that is impossible."""
    layer, is_table = SplitLayer(name, module, style), style == "embedding_rowwise"
    splits_outputs, known = style.startswith("colwise"), set[nn.Parameter]()
    # LoRA multiplies by A and then by B. Only the factor on the divided side is split.
    whole_factor = "lora_A" if splits_outputs else "lora_B"
    for path, part in module.named_modules():
        own = dict(part.named_parameters(recurse=False))
        if is_table and path.endswith(("lora_embedding_A", "lora_embedding_B")):
            known.update(own.values())
            layer.dims |= dict.fromkeys(own.values() if path.endswith("A") else (), 1)
        elif _is_plain_table(part) if is_table else _is_linear(part):
            weight, bias = own.get("weight"), own.get("bias")
            if type(weight) is not nn.Parameter or not weight.is_floating_point():
                continue
            known.update(own[key] for key in ("weight", "bias") if key in own)
            if bias is not None and not splits_outputs:
                layer.bias_owners.append(part)
            if whole_factor not in path.split("."):
                output_dim = int(not isinstance(part, nn.Linear | nn.Embedding))
                layer.transposed += [part] * output_dim
                dim = output_dim if splits_outputs or is_table else 1 - output_dim
                layer.dims[weight], layer.length = dim, weight.shape[dim]
                layer.dims |= {bias: 0} if bias is not None and splits_outputs else {}
    unknown = [key for key, parameter in module.named_parameters() if parameter not in known]
    if unknown or not layer.dims:
        kind = "an nn.Embedding without max_norm or sparse" if is_table else "a linear layer"
        found = f"has the parameter {unknown[0]}" if unknown else "has no weight"
        raise ConfigError(
            f"The style {style!r} splits {kind}, with or without LoRA, but {name} is a "
            f"{type(module).__name__} that {found}. {_LEAVE_OUT}"
        )
    if layer.length < size:
        raise ConfigError(f"{name} has {layer.length} features for {size} workers. {_LEAVE_OUT}")
    return layer


def _is_linear(module: nn.Module) -> bool:
    """Return whether a module is an `nn.Linear`, or GPT-2's, whose weight is transposed."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def _is_plain_table(module: nn.Module) -> bool:
    """Return whether a module is an embedding whose lookups do not depend on each other."""
    return isinstance(module, nn.Embedding) and not (
        module.max_norm or module.scale_grad_by_freq or module.sparse
    )
