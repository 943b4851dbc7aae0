"""A checkpoint's weights in a model, and its contents on every worker."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, opened
from raytrainer.checkpoint.store import manifest_of, open_checkpoint, read_part
from raytrainer.comm.switchboard import Call, PeerRpc
from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.parallel.sharding import ModelLayout
from raytrainer.state.base import other_base, signatures
from raytrainer.state.model import check_fit, own_names, put
from raytrainer.storage.files import Files


def fitted(sharding: ModelLayout, contents: CheckpointContents) -> dict[str, Any]:
    """The weights under the model's names. Call it while the model is not split."""
    own = own_names(sharding.model)
    weights = {own(name): value for name, value in contents.weights.items()}
    check_fit(sharding.model, weights, contents.about, contents.where)
    return weights


def fill(sharding: ModelLayout, weights: dict[str, Any], contents: CheckpointContents) -> None:
    """Load the weights, or raise a `ConfigError` if they were trained on another base."""
    about = contents.about
    if text := other_base(signatures(sharding, about["left_out"]), about, contents.where):
        raise ConfigError(text)
    put(sharding.model, sharding.cut_all(weights), about.get("versions"))


def offer(board: PeerRpc, folder: Files) -> None:
    """On worker 0, for those that cannot read the checkpoint themselves."""
    board.handlers["file"] = partial(read_part, folder)


def open_on_any(
    call: Call, folder: Files, about: dict[str, Any], *, only_weights: bool = False
) -> CheckpointContents:
    """A checkpoint that worker 0 has verified and offered. `about` is its manifest."""
    read: Any = partial(call, 0, "file")
    with contextlib.suppress(CheckpointError):
        if manifest_of(open_checkpoint(folder.impatient())) == about:
            read = partial(read_part, folder)
    return opened(about, str(folder), read, only_weights=only_weights)
