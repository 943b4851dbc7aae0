"""Weights that a checkpoint leaves out: they must stay as built, and be built the same again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from raytrainer.parallel.sharding import Sharding
from raytrainer.state.model import plain_name


def signatures(sharding: Sharding, names: Collection[str] | None = None) -> dict[str, list[Any]]:
    """Each parameter's dtype and checksum. All call this, if the model is split."""
    named = {plain_name(n): p for n, p in sharding.model.named_parameters(remove_duplicate=False)}
    chosen = {name: p for name, p in named.items() if names is None or name in names}
    sums = sharding.checksums(list(chosen.values()))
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
