"""Whether what a run stores will still be there for the next one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from raytrainer.loggers.mlflow.destination import Destination
from raytrainer.storage.files import Files

_RAYS_CACHE = "/runtime_resources/working_dir_files/"


def doubts(files: Files, loggers: Iterable[object]) -> Iterator[str]:
    """A job's working folder is a copy in Ray's cache, and each edit of it gives another."""
    cached = "lies in Ray's copy of the job's working folder, which Ray will delete"
    if not files.shared and _RAYS_CACHE in files.root:
        yield (
            f"THIS RUN WILL BE LOST: {files} {cached}. A job that is submitted again will start "
            "over. Set storage_path to an absolute path, such as ~/runs, or to an object store."
        )
    elif any(isinstance(each, Destination) and _RAYS_CACHE in str(each.file) for each in loggers):
        yield f"MLflow's file {cached}. Set MLFLOW_TRACKING_URI, or MLflow(tracking_uri=)."
