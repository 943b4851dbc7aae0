"""Removes what raytrainer has written into a checkpoint's folder, and nothing else."""

from __future__ import annotations

import re
from collections.abc import Iterable

from raytrainer.checkpoint.store import (
    INDEX,
    MANIFEST,
    STATE,
    StoredCheckpoint,
    files_of,
    is_finished,
    manifest_of,
)
from raytrainer.storage.files import Files, naming

DAMAGED_MANIFEST = "manifest.damaged.json"

_TENSORS = re.compile(r"(model|state)(-\d{5}-of-\d{5})?\.safetensors")
_TEMPORARY = re.compile(r"\..+\.[0-9a-f]{8}\.tmp|\.reserved-[0-9a-f]{32}")
_EXPORTS = {"config.json", "generation_config.json", "adapter_config.json"}
_ADAPTER = "adapter_model.safetensors"


def remove_checkpoint(checkpoint: StoredCheckpoint) -> None:
    """Remove the files that its manifest lists. Files that the user has added or edited stay."""
    folder, listed = files_of(checkpoint), manifest_of(checkpoint)["files"]
    with naming(folder, "remove"):
        folder.remove(MANIFEST)  # First, so that no half of it ever counts.
        present = folder.names()
        own = [name for name in present if name in listed or _TEMPORARY.fullmatch(name)]
        texts = [name for name in own if name.endswith("config.json")]
        edited = {name for name in texts if folder.sha256(name) != listed[name]["sha256"]}
        _remove(folder, set(own) - edited)


def remove_leftovers(folder: Files, *, redone: bool) -> bool:
    """Clear a folder of what an interrupted save or removal has left. Return whether it is clear.

    Weights without a manifest may be a checkpoint that has lost only that. So they stay, unless the
    run has since `redone` their step from an earlier checkpoint.
    """
    with naming(folder, "remove"):
        if not folder.is_folder() or is_finished(folder):
            return True
        if DAMAGED_MANIFEST in (names := folder.names()):
            return True
        kinds = {found[1] for found in map(_TENSORS.fullmatch, names) if found}
        half_removed = "state" in kinds and STATE not in names
        saved_by_us = STATE in names or "model.safetensors" not in names
        if "model" in kinds and not (half_removed or (redone and saved_by_us)):
            return False
        own = {MANIFEST, STATE, INDEX} | ({*_EXPORTS, _ADAPTER} if STATE in names else set())
        patterns = (_TENSORS, _TEMPORARY)
        _remove(folder, (n for n in names if n in own or any(p.fullmatch(n) for p in patterns)))
    return True


def mark_damaged(folder: Files) -> None:
    """Rename its manifest, so that the folder keeps its files but is no checkpoint any more."""
    with naming(folder, "write to"):
        if folder.exists(MANIFEST):
            folder.write(DAMAGED_MANIFEST, lambda: folder.chunks(MANIFEST))
            folder.remove(MANIFEST)


def _remove(folder: Files, names: Iterable[str]) -> None:
    # State tensors without their JSON show that a removal was interrupted, so they go last.
    for name in sorted(names, key=lambda name: (name != STATE, name.startswith("state"))):
        folder.remove(name)
    if not folder.names():
        folder.remove("")
