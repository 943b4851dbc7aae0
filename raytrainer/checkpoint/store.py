"""Finds, verifies and commits checkpoints. A folder is a checkpoint once it has a manifest."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
# overwriting the old one would leave a moment without a complete checkpoint.
_FOLDER = re.compile(r"step-(\d{8,})(?:\.(\d+))?")
# This attribute of Ray's `Checkpoint` ties it to its contents.
CHECKSUM_ATTRIBUTE = "raytrainer_manifest_sha256"
_SMALL_CHUNK_BYTES = 1 << 18

ManifestEntries = dict[str, dict[str, Any]]  # Each file's size and checksum, by its name.


class ReplacedError(CheckpointError):
    """Reports that a checkpoint is gone, and that its path now holds another run's checkpoint."""


@dataclass(frozen=True)
class StoredCheckpoint:
    """Describes a checkpoint in storage.

    Attributes:
        step: The number of steps that the run had taken.
        epoch: The epoch, from 1, that this step belongs to.
        path: The path or URI of the checkpoint's folder.
        metrics: The metrics in the run's history at this step, or an empty dict if there are none.
    """

    step: int
    epoch: int
    path: str = field(repr=False)
    metrics: dict[str, Any]
    _files: Files = field(repr=False, compare=False)
    _manifest: dict[str, Any] = field(repr=False, compare=False)


def tensor_files(manifest: Mapping[str, Any], kind: str) -> list[str]:
    """Return the names of a manifest's safetensors files of one kind, "model" or "state"."""
    pattern = rf"{kind}(-\d+-of-\d+)?\.safetensors"
    return sorted(name for name in manifest["files"] if re.fullmatch(pattern, name))


def is_editable(name: str) -> bool:
    """Return whether a checkpoint's file is only for other loaders, as a config or tokenizer is."""
    return name not in (STATE, INDEX) and not name.endswith(".safetensors")


def read_part(folder: Files, name: str, offset: int, length: int) -> Data:
    """Read a range of bytes from a checkpoint's file. Raise `CheckpointError` on failure."""
    with _wrap_read_errors(folder / name):
        return folder.read_range(name, offset, length)


def verify_file(folder: Files, name: str, entry: Mapping[str, Any]) -> None:
    """Raise `CheckpointError` if a file is missing or differs from its manifest entry."""
    with _wrap_read_errors(folder / name):
        if folder.size(name) != entry["size"] or folder.sha256(name) != entry["sha256"]:
            raise CheckpointError(f"{folder / name} is damaged: its checksum is wrong")


def write_file(
    folder: Files, name: str, stream: Stream, guard: Callable[[], None]
) -> ManifestEntries:
    """Write one file of a checkpoint, and return its manifest entry with size and checksum.

    `stream()` yields the file's bytes in chunks. `guard()` is called before each attempt, and may
    raise to cancel the write. The caller must then call `Files.sync_folders`.
    """
    entry: dict[str, Any] = {}

    def hash_chunks() -> Iterator[Data]:
        digest, size = hashlib.sha256(), 0
        for chunk in _join_small(stream()):
            digest.update(chunk)
            size += len(chunk)
            yield chunk
        entry.update(size=size, sha256=digest.hexdigest())

    with wrap_storage_errors(folder, "write the checkpoint"):
        folder.write(name, hash_chunks, guard=guard, sync_folder=False)
    return {name: entry}


def _join_small(chunks: Iterable[Data]) -> Iterator[Data]:
    """Yield the same bytes as `chunks`, with consecutive small chunks joined.

    Hashing or writing a chunk releases the GIL, and each handover of it delays the training thread.
    """
    joined = bytearray()
    for chunk in chunks:
        if joined and len(joined) + len(chunk) > _SMALL_CHUNK_BYTES:
            yield memoryview(joined)
            joined = bytearray()
        if len(chunk) > _SMALL_CHUNK_BYTES:
            yield chunk
        else:
            joined += chunk
    if joined:
        yield memoryview(joined)


def checkpoint_folder(checkpoint: StoredCheckpoint) -> Files:
    """Return a checkpoint's folder."""
    return checkpoint._files


def manifest_of(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    """Return a checkpoint's parsed manifest."""
    return checkpoint._manifest


def open_checkpoint(files: Files) -> StoredCheckpoint:
    """Return the `StoredCheckpoint` in the folder `files`, after validating its manifest.

    Raises `CheckpointError` if the manifest is absent or damaged.
    """
    with wrap_storage_errors(files, "read"):
        manifest = files.read_json(MANIFEST)
    if not manifest:
        raise CheckpointError(f"{files} is not a checkpoint: it has no {MANIFEST}")
    checksum = manifest.pop("sha256", None)
    try:
        if checksum != _hash_manifest(manifest):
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
    """Return whether a checkpoint folder's save has finished, that is, it has a manifest.

    In an object store an empty manifest does not count, since a killed upload to Azure leaves one.
    """
    with wrap_storage_errors(files, "read"):
        return files.exists(MANIFEST) and not (files.in_object_store and not files.read(MANIFEST))


def locate_checkpoint(checkpoint: Any) -> StoredCheckpoint:
    """Open a checkpoint given as a `StoredCheckpoint`, a Ray `Checkpoint` or a path.

    The path of a run stands for its newest checkpoint.
    """
    if isinstance(checkpoint, StoredCheckpoint):
        return reopen_checkpoint(checkpoint)
    # Ray's comes first: it passes for a path, but raises when used as one.
    if hasattr(checkpoint, "filesystem") and hasattr(checkpoint, "path"):
        files = Files.at(checkpoint.path, checkpoint.filesystem)
        if checksum := getattr(checkpoint, CHECKSUM_ATTRIBUTE, None):
            return _find_by_checksum(files, checksum)
    elif isinstance(checkpoint, str | os.PathLike):
        files = Files.at(checkpoint)
    else:
        validation.refuse("checkpoint", checkpoint, "use a checkpoint or its path")
    with wrap_storage_errors(files, "read"):
        is_run = files.exists(layout.RUN)
    return open_newest_checkpoint(files) if is_run else open_checkpoint(files)


def manifest_checksum(checkpoint: StoredCheckpoint) -> str:
    """Return the checksum of a checkpoint's manifest, which identifies the whole checkpoint.

    The manifest lists the checksum of every file.
    """
    return _hash_manifest(checkpoint._manifest)


def reopen_checkpoint(checkpoint: StoredCheckpoint) -> StoredCheckpoint:
    """Open a checkpoint again, even if `if_exists="restart"` has renamed its run's folder."""
    return _find_by_checksum(checkpoint._files, manifest_checksum(checkpoint))


def _find_by_checksum(files: Files, checksum: str) -> StoredCheckpoint:
    """Open the checkpoint whose manifest has this checksum, or raise `CheckpointError`.

    `files` is the folder in which the checkpoint was last seen. If it is no longer there, look in
    the run folders that `if_exists="restart"` has renamed.
    """
    try:
        if manifest_checksum(candidate := open_checkpoint(files)) == checksum:
            return candidate
        error: CheckpointError = ReplacedError(
            f"{files} now holds another run's checkpoint, and the one that it held is gone"
        )
    except CheckpointError as cause:
        if not is_damage(cause):
            raise
        hint = "A later fit may have pruned it, and Checkpoints(keep=...) says which stay"
        error = cause if is_finished(files) else CheckpointError(f"{cause}. {hint}")
    for folder in _moved_aside_folders(files):
        with contextlib.suppress(CheckpointError):
            if manifest_checksum(candidate := open_checkpoint(folder)) == checksum:
                return candidate
    raise error


def _moved_aside_folders(checkpoint: Files) -> list[Files]:
    """Return the paths that a checkpoint may have if its run's folder was renamed.

    `if_exists="restart"` renames a run's folder to `<name>.<time>`.
    """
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


def open_newest_checkpoint(run: Files) -> StoredCheckpoint:
    """Open a run's newest checkpoint. If it is damaged, raise instead of using an older one."""
    store = CheckpointStore(run)
    newest = store.newest()
    store.check_readable(lambda step: newest is None or step > newest.step)
    if newest is None:
        raise CheckpointError(f"The run {run} has no checkpoint")
    return newest


class CheckpointStore:
    """Lists, opens and commits the checkpoints of one run."""

    def __init__(self, run: Files) -> None:
        self.files = run / layout.CHECKPOINTS

    def folders(self) -> list[str]:
        """Return the names of all checkpoint folders, complete or not, oldest first."""
        with wrap_storage_errors(self.files, "list"):
            return sorted(
                filter(_FOLDER.fullmatch, self.files.list_names()), key=_parse_folder_name
            )

    def readable(self) -> list[StoredCheckpoint]:
        """Return the checkpoints whose manifests can be read, oldest first."""
        checkpoints = []
        for name in self.folders():
            try:
                checkpoints.append(open_checkpoint(self.files / name))
            except CheckpointError as error:
                if not is_damage(error):
                    raise
        return checkpoints

    def latest_per_step(self) -> list[StoredCheckpoint]:
        """Return the newest readable checkpoint of each step, oldest first."""
        return latest_by_step(self.readable())

    def check_readable(self, wanted: Callable[[int], bool]) -> None:
        """Raise `CheckpointError` if any of the selected checkpoints has a damaged manifest.

        `wanted` takes a checkpoint's step number, and returns whether to check that checkpoint.
        """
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
        """Return the stored checkpoint with the best value of `monitor`'s metric.

        The result is None if no checkpoint has a value of that metric. Raises `CheckpointError` if
        the run's metric `history` shows a better step whose checkpoint exists but is damaged.
        """
        checkpoints = self.latest_per_step()
        best = [
            checkpoints[index]
            for index in monitor.best([checkpoint.metrics for checkpoint in checkpoints])
        ]
        cost = monitor.cost(best[0].metrics if best else {})
        better = {row["step"] for row in history if monitor.cost(row) < cost}
        self.check_readable((better - {checkpoint.step for checkpoint in checkpoints}).__contains__)
        return best[0] if best else None

    def newest(self) -> StoredCheckpoint | None:
        """Return the newest readable checkpoint, or None if there is none."""
        return next(reversed(self.latest_per_step()), None)

    def write(
        self,
        write_files: Callable[[Files], ManifestEntries],
        description: dict[str, Any],
        folders: Iterable[str],
        guard: Callable[[], None],
    ) -> StoredCheckpoint:
        """Write a checkpoint into a new folder, and commit it by writing its manifest last.

        `write_files(folder)` writes every file but the manifest. `description` has the manifest's
        metadata, such as the step. `folders` lists the existing checkpoint folders, so that the new
        folder gets an unused name. `guard()` is called before the manifest is written, and may
        raise to cancel the commit.
        """
        step = description["step"]
        name = f"step-{step:08d}"
        revisions = [_parse_folder_name(folder)[1] for folder in folders if folder.startswith(name)]
        folder = self.files / (name + (f".{max(revisions) + 1}" if revisions else ""))
        manifest = {"format": layout.FORMAT, **description, "files": write_files(folder)}
        text = json.dumps({**manifest, "sha256": _hash_manifest(manifest)}, indent=1).encode()
        with wrap_storage_errors(folder, "write the checkpoint"):
            folder.write(MANIFEST, check_file_size(text, folder / MANIFEST), guard=guard)
        return StoredCheckpoint(
            step, description["epoch"], folder.uri, description["metrics"], folder, manifest
        )


def latest_by_step(checkpoints: Iterable[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """Keep only the newest checkpoint of each step, since a step can be saved more than once.

    `checkpoints` must be ordered oldest first.
    """
    return list({checkpoint.step: checkpoint for checkpoint in checkpoints}.values())


def step_of(folder: str) -> int:
    """Return the step in a checkpoint folder's name."""
    return _parse_folder_name(folder)[0]


def is_damage(error: CheckpointError) -> bool:
    """Return whether an error means a damaged checkpoint, not a storage failure or newer format."""
    is_storage_error = isinstance(error.__cause__, OSError)
    return not isinstance(error, layout.NewerFormatError) and not is_storage_error


def _parse_folder_name(name: str) -> tuple[int, int]:
    """Parse a checkpoint folder's name, `step-N` or `step-N.R`, into the sort key `(N, R)`.

    The revision R is above 0 if the same step was saved again.
    """
    step, _, revision = name.removeprefix("step-").partition(".")
    return int(step), int(revision or 0)


@contextlib.contextmanager
def _wrap_read_errors(file: Files) -> Iterator[None]:
    """Turn a missing file or a failed read into a `CheckpointError` that names the file."""
    with wrap_storage_errors(file, "read"):
        try:
            yield
        except FileNotFoundError:
            raise CheckpointError(f"{file} is missing") from None


def _hash_manifest(manifest: dict[str, Any]) -> str:
    """Return the SHA-256 checksum of a manifest."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
