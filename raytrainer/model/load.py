"""A checkpoint's weights in a model, and its contents on every worker.

Weights that a checkpoint leaves out: they must stay as built, and be built the same again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch

from raytrainer.checkpoint.contents import CheckpointContents, opened
from raytrainer.checkpoint.migrate import upgrade_manifest
from raytrainer.checkpoint.peer_rpc import Call, PeerRpc
from raytrainer.checkpoint.store import manifest_of, open_checkpoint, read_part
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.model.build import check_fit, own_names, plain_name, put
from raytrainer.storage.files import Files

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # A base may be converted to these.


def all_reduce_signatures(
    sharding: ModelLayout, names: Collection[str] | None = None
) -> dict[str, list[Any]]:
    """Return each parameter's dtype, its checksum, and those that it would have in other dtypes.

    If the model is split, this is a collective.
    """
    named = {plain_name(n): p for n, p in sharding.model.named_parameters(remove_duplicate=False)}
    chosen = {name: p for name, p in named.items() if names is None or name in names}
    sums = zip(chosen.items(), sharding.all_reduce_checksums(list(chosen.values())), strict=True)
    found: dict[str, list[Any]] = {name: [str(p.dtype), each, {}] for (name, p), each in sums}
    for dtype in _DTYPES:
        others = {name: p for name, p in chosen.items() if _converts(p) and p.dtype != dtype}
        for name, each in zip(
            others, sharding.all_reduce_checksums([*others.values()], dtype), strict=True
        ):
            found[name][2][str(dtype)] = each
    return found


def other_base(own: Mapping[str, Any], manifest: Mapping[str, Any], where: str) -> str | None:
    """Say what is wrong, if the `own` signatures are not those of the weights that were left out.

    A weight of another dtype is the same if converting one of the two gives the other.
    """
    sums = upgrade_manifest(manifest)["left_out_sums"]
    start = f"{where} holds only the trained weights"
    for name in dict.fromkeys([*sums, *manifest["left_out"]]):  # In the model's order.
        if (signature := own.get(plain_name(name))) is None:
            return (
                f"{start}, and the model lacks {name}, which they were trained with. Build the "
                "model from the same base weights."
            )
        if name in sums and not _is_same(signature, sums[name]):
            dtype = sums[name][0]
            same = "" if dtype == signature[0] else f", in {dtype}, and convert it after loading"
            return (
                f"{start}, and {name} is not the one that they were trained with. Build the model "
                f"from the same base weights{same}."
            )
    return None


def _converts(parameter: torch.Tensor) -> bool:
    return type(parameter) is torch.nn.Parameter and parameter.is_floating_point()


def _is_same(first: list[Any], second: list[Any]) -> bool:
    """Return whether two signatures are of one weight, perhaps in two dtypes."""
    return any(
        {one[0]: one[1], **one[2]}.get(other[0]) == other[1]
        for one, other in ((first, second), (second, first))
    )


def fitted(sharding: ModelLayout, contents: CheckpointContents) -> dict[str, Any]:
    """The weights under the model's names. Call it while the model is not split."""
    own = own_names(sharding.model)
    weights = {own(name): value for name, value in contents.weights.items()}
    check_fit(sharding.model, weights, contents.about, contents.where)
    return weights


def fill(sharding: ModelLayout, weights: dict[str, Any], contents: CheckpointContents) -> None:
    """Load the weights, or raise a `ConfigError` if they were trained on another base."""
    about = contents.about
    if text := other_base(
        all_reduce_signatures(sharding, about["left_out"]), about, contents.where
    ):
        raise ConfigError(text)
    put(sharding.model, sharding.cut_all(weights), upgrade_manifest(about)["versions"])


def offer(board: PeerRpc, folder: Files) -> None:
    """On worker 0, for those that cannot read the checkpoint themselves."""
    board.handlers["file"] = partial(read_part, folder)


def open_on_any(
    call: Call, folder: Files, about: dict[str, Any], *, only_weights: bool = False
) -> CheckpointContents:
    """A checkpoint that worker 0 has verified and offered. `about` is its manifest."""
    read: Any = partial(call, 0, "file")
    with contextlib.suppress(CheckpointError):
        if manifest_of(open_checkpoint(folder.with_short_retries())) == about:
            read = partial(read_part, folder)
    return opened(about, str(folder), read, only_weights=only_weights)
