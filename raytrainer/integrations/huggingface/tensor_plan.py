"""Chooses the layers that tensor parallelism splits: by the user's plan, or the model's own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from raytrainer.distributed.tensor_parallel import plan
from raytrainer.distributed.tensor_parallel.config import STYLES, TensorParallel
from raytrainer.distributed.tensor_parallel.layers import SplitLayer
from raytrainer.errors import ConfigError

_WITH_WHOLE_ACTIVATIONS = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}


def split_layers_of(
    model: nn.Module, settings: TensorParallel, note: Callable[[str], None]
) -> list[SplitLayer]:
    """Return the layers of `model` to split, and `note` if they are under 90% of its weights."""
    if settings.plan is None:
        styles = _own_styles(model, settings.size)
    else:
        styles = plan.match_plan(model, settings.plan)
    layers = plan.build_layers(model, styles, settings.size)
    split = {parameter for layer in layers for parameter in layer.dims}
    share = sum(p.numel() for p in split) / sum(p.numel() for p in model.parameters())
    if share < 0.9:
        note(
            f"tensor_parallel splits {share:.0%} of the weights. Its peers each hold all the rest."
        )
    return layers


def _own_styles(root: nn.Module, size: int) -> dict[nn.Module, str]:
    """Return the styles in the plans of the transformers models in `root`.

    Their embeddings and heads are split too. A style that raytrainer lacks leaves its module whole.
    """
    library = sys.modules.get("transformers.modeling_utils")
    models: list[Any] = [
        m for m in root.modules() if library and isinstance(m, library.PreTrainedModel)
    ]
    models = [model for model in models if model.tp_plan]
    styles: dict[nn.Module, str] = {}
    for model in models:
        for pattern, style in model.tp_plan.items():
            if style in STYLES:
                styles |= dict.fromkeys(plan.modules_matching(model, pattern), style)
    if not styles:
        raise ConfigError(
            f"tensor_parallel needs a plan, since {type(root).__name__} has none of its own. Pass "
            'rt.TensorParallel(size, {"blocks.*.fc1": "colwise", "blocks.*.fc2": "rowwise"}), with '
            "the names of your layers."
        )
    for model in models:
        ends = {
            model.get_input_embeddings(): "embedding_rowwise",
            model.get_output_embeddings(): "colwise_gather_output",
        }
        for module, style in ends.items():
            if module is not None and plan.is_splittable(module, style):
                styles[module] = style
    for parent in root.modules():
        if _splits_a_head(parent, styles, size):
            for child in filter(styles.__contains__, parent.children()):
                styles[child] = _WITH_WHOLE_ACTIVATIONS.get(styles[child], styles[child])
    return styles


def _splits_a_head(parent: nn.Module, styles: dict[nn.Module, str], size: int) -> bool:
    """Return whether `parent` is an attention layer whose heads `size` peers cannot divide."""
    if not isinstance(
        head_size := vars(parent).get("head_dim", vars(parent).get("head_size")), int
    ):
        return False
    widths = (
        getattr(child, "out_features" if styles[child] == "colwise" else "in_features", 0)
        for child in parent.children()
        if styles.get(child) in _WITH_WHOLE_ACTIVATIONS
    )
    return any(width % (head_size * size) for width in widths)
