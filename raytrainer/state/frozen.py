"""Weights that a checkpoint leaves out: they must stay as built, and be built the same again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from raytrainer.parallel.replicas import checksums
from raytrainer.state.model import plain_name


def signatures(model: nn.Module, names: Collection[str] | None = None) -> dict[str, list[Any]]:
    """Each parameter's dtype and checksum."""
    named = {plain_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
    chosen = {name: p for name, p in named.items() if names is None or name in names}
    sums = checksums(list(chosen.values()))
    return {
        name: [str(p.dtype), each] for (name, p), each in zip(chosen.items(), sums, strict=True)
    }


def other_base(own: Mapping[str, Any], manifest: Mapping[str, Any], where: str) -> str | None:
    """What is wrong, if `own` signatures are not those of the weights that were left out.

    A weight of another dtype cannot be compared, and was converted on purpose.
    """
    for name, (dtype, checksum) in manifest.get("left_out_sums", {}).items():
        if name in own and own[name][0] == dtype and own[name][1] != checksum:
            return (
                f"{where} holds only the trained weights, and {name} is not the one that they "
                "were trained with. Build the model from the same base weights."
            )
    return None
