"""A checkpoint's weights in a model that is not to be trained on."""

from __future__ import annotations

import logging

from torch import nn

from raytrainer.checkpoint.snapshot import read_weights
from raytrainer.checkpoint.store import StoredCheckpoint, files_of, manifest_of
from raytrainer.state.frozen import other_base, signatures
from raytrainer.state.model import check_fit, own_names, put


def fill(model: nn.Module, stored: StoredCheckpoint) -> None:
    manifest, where, own = manifest_of(stored), str(files_of(stored)), own_names(model)
    weights = {own(name): value for name, value in read_weights(stored).items()}
    check_fit(model, weights, manifest, where)
    # Adapters are sometimes put on another base on purpose.
    if text := other_base(signatures(model, manifest["left_out"]), manifest, where):
        logging.getLogger("raytrainer").warning(text)
    put(model, weights, manifest.get("versions"))
