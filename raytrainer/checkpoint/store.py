"""Checkpoint folders: a folder is a checkpoint once its manifest is there."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from raytrainer.control.early_stopping import Monitor, Row
from raytrainer.errors import CheckpointError
from raytrainer.storage import layout
from raytrainer.storage.files import Data, Files, Stream, check_file_size, wrap_storage_errors
from raytrainer.utils import validation

INDEX = "model.safetensors.index.json"
STATE = "state.json"
MANIFEST = "manifest.json"

# A step saved again (say, once its validation is done) gets a new folder, `step-N.1`, because
# overwriting the old one would leave a moment without a whole checkpoint.
_FOLDER = re.compile(r"step-(\d{8,})(?:\.(\d+))?")
SEAL = "raytrainer_manifest_sha256"  # The attribute that ties Ray's `Checkpoint` to its contents.

Entries = dict[str, dict[str, Any]]  # Each file's size and checksum, by its name.


class ReplacedError(CheckpointError):
    """A checkpoint is gone, and its path now leads to another."""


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

    with wrap_storage_errors(folder, "write the checkpoint"):
        folder.write(name, measured, guard=guard)
    return {name: entry}


def files_of(checkpoint: StoredCheckpoint) -> Files:
    return checkpoint._files


def manifest_of(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    return checkpoint._manifest


def open_checkpoint(files: Files) -> StoredCheckpoint:
    with wrap_storage_errors(files, "read"):
        manifest = files.read_json(MANIFEST)
    if not manifest:
        raise CheckpointError(f"{files} is not a checkpoint: it has no {MANIFEST}")
    seal = manifest.pop("sha256", None)
    try:
        if seal != _seal(manifest):
            raise ValueError("its checksum is wrong")
        layout.check_format(manifest, files)
        for entry in manifest["files"].values():
            validation.check_integer("size", entry["size"], 0)
        if not (tensor_files(manifest, "model") and tensor_files(manifest, "state")):
            raise ValueError("it lacks a file of tensors")
        if manifest["files"][STATE]["size"] > validation.STATE_BYTES:
            raise ValueError(f"{STATE} is larger than {validation.STATE_BYTES:,} bytes")
        step, epoch, metrics = int(manifest["step"]), int(manifest["epoch"]), manifest["metrics"]
        return StoredCheckpoint(step, epoch, files.uri, dict(metrics), files, manifest)
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{files / MANIFEST} is damaged: {error}") from None


def is_finished(files: Files) -> bool:
    """Whether its writer got to the end. On Azure a kill can leave the manifest empty."""
    with wrap_storage_errors(files, "read"):
        return files.exists(MANIFEST) and not (files.in_object_store and not files.read(MANIFEST))


def locate(checkpoint: Any) -> StoredCheckpoint:
    """Open what a user may call a checkpoint: ours, Ray's, or a checkpoint's or run's path."""
    if isinstance(checkpoint, StoredCheckpoint):
        return find_again(checkpoint)
    # Ray's comes first: it passes for a path, but raises when used as one.
    if hasattr(checkpoint, "filesystem") and hasattr(checkpoint, "path"):
        files = Files.at(checkpoint.path, checkpoint.filesystem)
        if seal := getattr(checkpoint, SEAL, None):
            return _find(files, seal)
    elif isinstance(checkpoint, str | os.PathLike):
        files = Files.at(checkpoint)
    else:
        validation.refuse("checkpoint", checkpoint, "use a checkpoint or its path")
    with wrap_storage_errors(files, "read"):
        is_run = files.exists(layout.RUN)
    return newest_of(files) if is_run else open_checkpoint(files)


def seal_of(checkpoint: StoredCheckpoint) -> str:
    """Return the checksum of its manifest, and so of all its contents."""
    return _seal(checkpoint._manifest)


def find_again(checkpoint: StoredCheckpoint) -> StoredCheckpoint:
    """Open the same checkpoint where it is now. `if_exists="restart"` gives its path to another."""
    return _find(checkpoint._files, seal_of(checkpoint))


def _find(files: Files, seal: str) -> StoredCheckpoint:
    try:
        if seal_of(found := open_checkpoint(files)) == seal:
            return found
        error: CheckpointError = ReplacedError(
            f"{files} now holds another run's checkpoint, and the one that it held is gone"
        )
    except CheckpointError as cause:
        if not is_damage(cause):
            raise
        hint = "A later fit may have pruned it, and Checkpoints(keep=...) says which stay"
        error = cause if is_finished(files) else CheckpointError(f"{cause}. {hint}")
    for folder in _moved_aside(files):
        with contextlib.suppress(CheckpointError):
            if seal_of(found := open_checkpoint(folder)) == seal:
                return found
    raise error


def _moved_aside(checkpoint: Files) -> list[Files]:
    """Return where the folder may be if its run was moved aside to `<name>.<time>`."""
    if checkpoint.root.count("/") < 3:
        return []
    root, run, _, _ = checkpoint.root.rsplit("/", 3)
    inner = f"/{layout.CHECKPOINTS}/{checkpoint.name}"
    before, _, query = checkpoint.uri.rpartition(f"/{run}{inner}")
    storage = replace(checkpoint, root=root, uri=before + query)
    with contextlib.suppress(OSError):
        names = [name for name in storage.list_folders() if name.startswith(f"{run}.")]
        return [storage / f"{name}{inner}" for name in names]
    return []


def newest_of(run: Files) -> StoredCheckpoint:
    """Open a run's last checkpoint. If that is damaged, no earlier one stands in for it."""
    store = CheckpointStore(run)
    found = store.newest()
    store.check_readable(lambda step: found is None or step > found.step)
    if found is None:
        raise CheckpointError(f"The run {run} has no checkpoint")
    return found


class CheckpointStore:
    """The checkpoints of one run."""

    def __init__(self, run: Files) -> None:
        self.files = run / layout.CHECKPOINTS

    def folders(self) -> list[str]:
        """Every checkpoint's folder, whole or not, oldest first."""
        with wrap_storage_errors(self.files, "list"):
            return sorted(filter(_FOLDER.fullmatch, self.files.list_names()), key=_order)

    def readable(self) -> list[StoredCheckpoint]:
        """Return the checkpoints whose manifests can be read, oldest first."""
        found = []
        for name in self.folders():
            try:
                found.append(open_checkpoint(self.files / name))
            except CheckpointError as error:
                if not is_damage(error):
                    raise
        return found

    def whole(self) -> list[StoredCheckpoint]:
        """The newest readable manifest of each step, oldest first."""
        return latest_by_step(self.readable())

    def check_readable(self, wanted: Callable[[int], bool]) -> None:
        """Raise a `CheckpointError` if the manifest of a `wanted` step is damaged."""
        for name in self.folders():
            if wanted(step_of(name)) and is_finished(folder := self.files / name):
                try:
                    open_checkpoint(folder)
                except CheckpointError as error:
                    if not is_damage(error):
                        raise
                    fix = "Restore it from a copy, or name another checkpoint"
                    raise CheckpointError(f"{error}. {fix}.") from None

    def best(self, monitor: Monitor, history: Sequence[Row]) -> StoredCheckpoint | None:
        """Return the best checkpoint that is kept. Raise if a better one is damaged."""
        whole = self.whole()
        best = [whole[index] for index in monitor.best([each.metrics for each in whole])]
        cost = monitor.cost(best[0].metrics if best else {})
        better = {row["step"] for row in history if monitor.cost(row) < cost}
        self.check_readable((better - {each.step for each in whole}).__contains__)
        return best[0] if best else None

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
        with wrap_storage_errors(folder, "write the checkpoint"):
            folder.write(MANIFEST, check_file_size(text, folder / MANIFEST), guard=guard)
        return StoredCheckpoint(
            step, about["epoch"], folder.uri, about["metrics"], folder, manifest
        )


def latest_by_step(checkpoints: Iterable[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Of checkpoints that are oldest first, return the last one of each step."""
    return list({checkpoint.step: checkpoint for checkpoint in checkpoints}.values())


def step_of(folder: str) -> int:
    return _order(folder)[0]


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
    with wrap_storage_errors(file, "read"):
        try:
            yield
        except FileNotFoundError:
            raise CheckpointError(f"{file} is missing") from None


def _seal(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
