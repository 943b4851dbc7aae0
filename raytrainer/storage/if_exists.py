"""Refuses or moves aside the existing folder of a run or sweep, as the `if_exists` setting asks."""

from __future__ import annotations

import time
from functools import partial
from itertools import count

import pyarrow.fs as pafs

from raytrainer.errors import ConfigError
from raytrainer.storage import layout
from raytrainer.storage.files import Files, wrap_storage_errors
from raytrainer.storage.lock import LEASE, acquire_run_lock

_MARKER_FILES = (layout.RUN, layout.SWEEP, layout.PREDICTIONS)


def apply_if_exists(storage: Files, name: str, if_exists: str) -> Files | None:
    """Refuse an existing run if `if_exists` is `"error"`, or move it aside if `"restart"`.

    Returns the old run's new folder, or None if nothing was moved.
    """
    files = storage.with_short_retries() / name
    if if_exists in ("auto", "resume"):
        return None
    with wrap_storage_errors(files, "move aside" if if_exists == "restart" else "read"):
        if not (files.exists(layout.RUN) or files.exists(layout.SWEEP)):
            return None
        if if_exists == "error":
            raise ConfigError(
                f'{files} exists already, and if_exists="error". Choose another name, or pass '
                '"auto", "resume" or "restart".'
            )
        lock = acquire_run_lock(files)
        try:
            return move_aside(files)
        finally:
            lock.release()


def move_aside(files: Files) -> Files:
    """Rename a folder to `<name>.<time>`, and return the renamed folder."""
    stem = f"{files.name}.{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (files.sibling(f"{stem}-{number}" if number else stem) for number in count())
    _move_folder(files, aside := next(folder for folder in folders if not folder.exists()))
    return aside


def _move_folder(old: Files, new: Files) -> None:
    """Move a folder: by renaming it locally, and otherwise by copying and then deleting it."""
    if old.is_local:
        old.fs.move(old.root, new.root)
        return
    # Remote storage may have no rename. Nothing is removed until everything is copied, and the
    # files that mark the folder as a run go last, so an interrupted restart can be repeated.
    entries = old.with_retries(
        lambda: old.fs.get_file_info(pafs.FileSelector(old.root, recursive=True))
    )
    for name in (info.path.removeprefix(f"{old.root}/") for info in entries if info.is_file):
        if name != LEASE:
            old.with_retries(partial(_copy_file, old / name, new / name), writing=True)
    for name in sorted(set(old.list_names()) - {LEASE}, key=_MARKER_FILES.__contains__):
        old.remove(name)


def _copy_file(old: Files, new: Files) -> None:
    """Copy one file within a filesystem, creating its parent folder."""
    new.fs.create_dir(new.root.rpartition("/")[0])
    old.fs.copy_file(old.root, new.root)
