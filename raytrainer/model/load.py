"""Loads a checkpoint's weights into the model on every rank.

A checkpoint may leave out frozen weights, such as a LoRA model's base. It then stores each omitted
weight's signature (dtype and checksums), to verify that the model has the same base when loading.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.checkpoint.contents import CheckpointContents, open_contents
from raytrainer.checkpoint.migrate import upgrade_manifest
from raytrainer.checkpoint.peer_rpc import PeerCall, PeerRpc
from raytrainer.checkpoint.store import read_part
from raytrainer.checkpoint.verification import Verdict
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.state_transfer import HOST
from raytrainer.errors import ConfigError
from raytrainer.model.build import (
    check_weights_fit,
    load_state,
    load_targets,
    name_translator,
    plain_name,
)
from raytrainer.storage.files import Files

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # A base may be converted to these.


def all_reduce_signatures(
    layout: ModelLayout, names: Collection[str] | None = None
) -> dict[str, list[Any]]:
    """Return `[dtype, checksum, checksums after casts to other dtypes]` by parameter name.

    These signatures identify the frozen weights that a checkpoint omits. `names` limits the
    parameters. If the model is sharded, this is a collective.
    """
    named = {plain_name(n): p for n, p in layout.model.named_parameters(remove_duplicate=False)}
    chosen = {name: p for name, p in named.items() if names is None or name in names}
    sums = zip(chosen.items(), layout.all_reduce_checksums(list(chosen.values())), strict=True)
    signatures: dict[str, list[Any]] = {
        name: [str(p.dtype), checksum, {}] for (name, p), checksum in sums
    }
    for dtype in _DTYPES:
        others = {name: p for name, p in chosen.items() if _is_convertible(p) and p.dtype != dtype}
        for name, checksum in zip(
            others, layout.all_reduce_checksums([*others.values()], dtype), strict=True
        ):
            signatures[name][2][str(dtype)] = checksum
    return signatures


def base_mismatch(
    signatures: Mapping[str, Any], manifest: Mapping[str, Any], where: str
) -> str | None:
    """Return an error message if the frozen weights that a checkpoint omits differ in this model.

    `signatures` has the dtypes and checksums of this model's weights. Two weights of different
    dtypes count as equal if casting one gives the other.
    """
    sums = upgrade_manifest(manifest)["left_out_sums"]
    start = f"{where} holds only the trained weights"
    for name in dict.fromkeys([*sums, *manifest["left_out"]]):  # In the model's order.
        if (signature := signatures.get(plain_name(name))) is None:
            return (
                f"{start}, and the model lacks {name}, which they were trained with. Build the "
                "model from the same base weights."
            )
        if name in sums and not _is_same(signature, sums[name]):
            dtype = sums[name][0]
            dtype_hint = (
                "" if dtype == signature[0] else f", in {dtype}, and convert it after loading"
            )
            return (
                f"{start}, and {name} is not the one that they were trained with. Build the model "
                f"from the same base weights{dtype_hint}."
            )
    return None


def _is_convertible(parameter: torch.Tensor) -> bool:
    """Return whether a parameter could be cast to another floating-point dtype."""
    return type(parameter) is torch.nn.Parameter and parameter.is_floating_point()


def _is_same(first: list[Any], second: list[Any]) -> bool:
    """Return whether two weight tensors are equal, judging by their dtypes and checksums.

    Each argument is `[dtype, checksum, checksums after casts to other dtypes]`. Tensors of
    different dtypes count as equal if casting one gives the other.
    """
    return any(
        {one[0]: one[1], **one[2]}.get(other[0]) == other[1]
        for one, other in ((first, second), (second, first))
    )


def matched_weights(layout: ModelLayout, contents: CheckpointContents) -> dict[str, Any]:
    """Return a checkpoint's weights under the model's names, or raise if names or shapes differ.

    Call this while the model is not sharded.
    """
    translate = name_translator(layout.model)
    weights = {translate(name): value for name, value in contents.weights.items()}
    check_weights_fit(layout.model, weights, contents.manifest, contents.location)
    return weights


def load_checkpoint_weights(
    layout: ModelLayout, weights: dict[str, Any], contents: CheckpointContents
) -> None:
    """Load a checkpoint's weights into the model.

    Raise `ConfigError` first if the checkpoint omits frozen weights, and the model's frozen weights
    are not those that the checkpoint was trained with.
    """
    manifest = contents.manifest
    if text := base_mismatch(
        all_reduce_signatures(layout, manifest["left_out"]), manifest, contents.location
    ):
        raise ConfigError(text)
    load_state(
        layout.model, layout.take_all_shards(weights), upgrade_manifest(manifest)["versions"]
    )


def weight_destinations(model: nn.Module) -> dict[str, Any]:
    """Return where `broadcast_state` should put each weight, so as to need no more device memory.

    That is the model's own tensor, or host memory if a module loads the weight in its own way.
    """
    current = model.state_dict()
    return dict.fromkeys(current, HOST) | load_targets(model, current)


def serve_checkpoint(peer_rpc: PeerRpc, folder: Files) -> None:
    """Serve a checkpoint's files from rank 0, for the ranks that cannot read its folder."""
    peer_rpc.handlers["file"] = partial(read_part, folder)


def open_served_checkpoint(
    call: PeerCall,
    verdict: Verdict,
    manifest: dict[str, Any],
    location: str,
    *,
    only_weights: bool = False,
) -> CheckpointContents:
    """Open a checkpoint that the ranks have verified, or raise the error that they have found.

    The files are read from this rank's own path if that leads to a sound copy, and otherwise from
    rank 0 by RPC. `location` names the checkpoint in error messages.
    """
    if verdict.error is not None:
        raise verdict.error
    read: Any = partial(read_part, verdict.folder) if verdict.folder else partial(call, 0, "file")
    return open_contents(manifest, location, read, only_weights=only_weights)
