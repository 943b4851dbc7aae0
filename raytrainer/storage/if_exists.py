"""What `if_exists` does with a run or a sweep that is there already."""

from __future__ import annotations

import time
from functools import partial
from itertools import count

import pyarrow.fs as pafs

from raytrainer.errors import ConfigError
from raytrainer.storage import layout
from raytrainer.storage.files import Files, naming
from raytrainer.storage.lock import LEASE, claim

_HEADS = (layout.RUN, layout.SWEEP, layout.PREDICTIONS)


def make_way(storage: Files, name: str, if_exists: str) -> Files | None:
    """Returns where the old one has gone, if it was moved."""
    files = storage.impatient() / name
    if if_exists in ("auto", "resume"):
        return None
    with naming(files, "move aside" if if_exists == "restart" else "read"):
        if not (files.exists(layout.RUN) or files.exists(layout.SWEEP)):
            return None
        if if_exists == "error":
            raise ConfigError(
                f'{files} exists already, and if_exists="error". Choose another name, or pass '
                '"auto", "resume" or "restart".'
            )
        held = claim(files)
        try:
            return move_aside(files)
        finally:
            held.release()


def move_aside(files: Files) -> Files:
    """Rename a folder to `<name>.<time>`, and return its new place."""
    stem = f"{files.name}.{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (files.beside(f"{stem}-{number}" if number else stem) for number in count())
    _move(files, aside := next(folder for folder in folders if not folder.exists()))
    return aside


def _move(old: Files, new: Files) -> None:
    if old.local:
        old.fs.move(old.root, new.root)
        return
    # Other storage may have no rename. Nothing is removed until all is copied, and the folder
    # passes for a run until the very end, so that a restart that is cut off can be repeated.
    found = old.attempt(lambda: old.fs.get_file_info(pafs.FileSelector(old.root, recursive=True)))
    for name in (info.path.removeprefix(f"{old.root}/") for info in found if info.is_file):
        if name != LEASE:
            old.attempt(partial(_copy, old / name, new / name), writing=True)
    for name in sorted(set(old.names()) - {LEASE}, key=_HEADS.__contains__):
        old.remove(name)


def _copy(old: Files, new: Files) -> None:
    new.fs.create_dir(new.root.rpartition("/")[0])
    old.fs.copy_file(old.root, new.root)
