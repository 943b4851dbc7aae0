"""Refuses to store anything in a folder that Ray will delete."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow.fs as pafs

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.destination import resolved
from raytrainer.loggers.mlflow.settings import MLflow
from raytrainer.machine import is_in_rays_cache
from raytrainer.storage.files import Files

_CACHED = "lies in Ray's copy of the job's working folder, which Ray will delete"


def check_lasting(setting: str, files: Files, loggers: Iterable[object] = ()) -> None:
    """Raise `ConfigError` if `files`, or the file of an MLflow logger, would be lost.

    `setting` is the argument that gave `files`. Call this before anything is written.
    """
    if (path := _path_on_disk(files)) is not None and is_in_rays_cache(path):
        raise ConfigError(
            f"{setting}: {files} {_CACHED}, with all that is stored there. Set {setting} to an "
            "absolute path, such as ~/runs, or to an object store."
        )
    for logger in loggers:
        file = resolved(logger, files).file if isinstance(logger, MLflow) else None
        if file is not None and is_in_rays_cache(file):
            raise ConfigError(
                f"MLflow's file {file} {_CACHED}. Give MLFLOW_TRACKING_URI or "
                "MLflow(tracking_uri=) an absolute path, or a server's URL."
            )


def _path_on_disk(files: Files) -> str | None:
    filesystem, path = files.fs, files.root
    while isinstance(filesystem, pafs.SubTreeFileSystem):
        filesystem, path = filesystem.base_fs, filesystem.base_path + path
    return path if "local" in filesystem.type_name else None
