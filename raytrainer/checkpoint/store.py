"""Checkpoint folders: a folder is a checkpoint once its manifest is there."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from raytrainer import checks, limits
from raytrainer.errors import CheckpointError
from raytrainer.storage import layout
from raytrainer.storage.files import Data, Files, Stream, naming, readable

INDEX = "model.safetensors.index.json"
STATE = "state.json"
MANIFEST = "manifest.json"

# A step saved again (say, once its validation is done) gets a new folder, `step-N.1`, because
# overwriting the old one would leave a moment without a whole checkpoint.
_FOLDER = re.compile(r"step-(\d+)(?:\.(\d+))?")

Entries = dict[str, dict[str, Any]]  # Each file's size and checksum, by its name.


@dataclass(frozen=True)
class StoredCheckpoint:
    """A checkpoint in storage. `metrics` is the history's row for its step, if there is one."""

    step: int
    epoch: int
    path: str = field(repr=False)
    metrics: dict[str, Any]
    _files: Files = field(repr=False, compare=False)
    _manifest: dict[str, Any] = field(repr=False, compare=False)

    def _verify(self, names: Iterable[str]) -> None:
        def verify(name: str) -> None:
            entry, files = self._manifest["files"][name], self._files
            with _present(files / name):
                if files.size(name) != entry["size"] or files.sha256(name) != entry["sha256"]:
                    raise CheckpointError(f"{files / name} is damaged: its checksum is wrong")

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(verify, names))


def tensor_files(manifest: Mapping[str, Any], kind: str) -> list[str]:
    """Those of the `"model"`, or of the `"state"`."""
    pattern = rf"{kind}(-\d+-of-\d+)?\.safetensors"
    return sorted(name for name in manifest["files"] if re.fullmatch(pattern, name))


def read_part(folder: Files, name: str, offset: int, length: int) -> Data:
    with _present(folder / name):
        return folder.read_range(name, offset, length)


def write_file(folder: Files, name: str, stream: Stream, guard: Callable[[], None]) -> Entries:
    entry: dict[str, Any] = {}

    def measured() -> Iterator[Data]:
        digest, size = hashlib.sha256(), 0
        for chunk in stream():
            digest.update(chunk)
            size += len(chunk)
            yield chunk
        entry.update(size=size, sha256=digest.hexdigest())

    with naming(folder, "write the checkpoint"):
        folder.write(name, measured, guard=guard)
    return {name: entry}


def files_of(checkpoint: StoredCheckpoint) -> Files:
    return checkpoint._files


def manifest_of(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    return checkpoint._manifest


def open_checkpoint(files: Files) -> StoredCheckpoint:
    with naming(files, "read"):
        manifest = files.read_json(MANIFEST)
    if not manifest:
        raise CheckpointError(f"{files} is not a checkpoint: it has no {MANIFEST}")
    seal = manifest.pop("sha256", None)
    try:
        if seal != _seal(manifest):
            raise ValueError("its checksum is wrong")
        layout.check_format(manifest, files)
        for entry in manifest["files"].values():
            checks.whole("size", entry["size"], 0)
        if not (tensor_files(manifest, "model") and tensor_files(manifest, "state")):
            raise ValueError("it lacks a file of tensors")
        if manifest["files"][STATE]["size"] > limits.STATE_BYTES:
            raise ValueError(f"{STATE} is larger than {limits.STATE_BYTES:,} bytes")
        step, epoch, metrics = int(manifest["step"]), int(manifest["epoch"]), manifest["metrics"]
        return StoredCheckpoint(step, epoch, files.uri, dict(metrics), files, manifest)
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{files / MANIFEST} is damaged: {error}") from None


def is_finished(files: Files) -> bool:
    """Whether its writer got to the end. On Azure a kill can leave the manifest empty."""
    with naming(files, "read"):
        return files.exists(MANIFEST) and not (files.shared and not files.read(MANIFEST))


def locate(checkpoint: Any) -> StoredCheckpoint:
    """Open what a user may call a checkpoint: ours, Ray's, or a checkpoint's or run's path."""
    if isinstance(checkpoint, StoredCheckpoint):
        return checkpoint
    # Ray's comes first: it passes for a path, but raises when used as one.
    if hasattr(checkpoint, "filesystem") and hasattr(checkpoint, "path"):
        files = Files.at(checkpoint.path, checkpoint.filesystem)
    elif isinstance(checkpoint, str | os.PathLike):
        files = Files.at(checkpoint)
    else:
        checks.refuse("checkpoint", checkpoint, "use a checkpoint or its path")
    with naming(files, "read"):
        is_run = files.exists(layout.RUN)
    return newest_of(files) if is_run else open_checkpoint(files)


def newest_of(run: Files) -> StoredCheckpoint:
    if found := CheckpointStore(run).newest():
        return found
    raise CheckpointError(f"The run {run} has no checkpoint")


class CheckpointStore:
    """The checkpoints of one run."""

    def __init__(self, run: Files) -> None:
        self.files = run / layout.CHECKPOINTS

    def folders(self) -> list[str]:
        """Every checkpoint's folder, whole or not, oldest first."""
        with naming(self.files, "list"):
            return sorted(filter(_FOLDER.fullmatch, self.files.names()), key=_order)

    def whole(self) -> list[StoredCheckpoint]:
        """The newest readable manifest of each step, oldest first."""
        by_step = {}
        for name in self.folders():
            try:
                checkpoint = open_checkpoint(self.files / name)
            except CheckpointError as error:
                if not is_damage(error):
                    raise
            else:
                by_step[checkpoint.step] = checkpoint
        return list(by_step.values())

    def newest(self) -> StoredCheckpoint | None:
        return next(reversed(self.whole()), None)

    def write(
        self,
        fill: Callable[[Files], Entries],
        about: dict[str, Any],
        folders: Iterable[str],
        guard: Callable[[], None],
    ) -> StoredCheckpoint:
        """`fill` has all other files written to a folder. `folders` are there already."""
        step = about["step"]
        name = f"step-{step:08d}"
        taken = [_order(folder)[1] for folder in folders if folder.startswith(name)]
        folder = self.files / (name + (f".{max(taken) + 1}" if taken else ""))
        manifest = {"format": layout.FORMAT, **about, "files": fill(folder)}
        text = json.dumps({**manifest, "sha256": _seal(manifest)}, indent=1).encode()
        with naming(folder, "write the checkpoint"):
            folder.write(MANIFEST, readable(text, folder / MANIFEST), guard=guard)
        return StoredCheckpoint(
            step, about["epoch"], folder.uri, about["metrics"], folder, manifest
        )

    def remove(self, name: str) -> None:
        with naming(self.files, f"remove {name} from"):
            self.files.remove(f"{name}/{MANIFEST}")  # First, so that no half of it ever counts.
            self.files.remove(name)


def is_damage(error: CheckpointError) -> bool:
    """Whether the checkpoint itself is at fault, rather than the storage or our version."""
    return not isinstance(error, layout.NewerFormatError) and not isinstance(
        error.__cause__, OSError
    )


def _order(name: str) -> tuple[int, int]:
    step, _, revision = name.removeprefix("step-").partition(".")
    return int(step), int(revision or 0)


@contextlib.contextmanager
def _present(file: Files) -> Iterator[None]:
    with naming(file, "read"):
        try:
            yield
        except FileNotFoundError:
            raise CheckpointError(f"{file} is missing") from None


def _seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
