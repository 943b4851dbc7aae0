"""Holds what the commands share: argument types, finding a run, and printing results."""

from __future__ import annotations

import json
import math
import os
import sys
from typing import Annotated, Any

import typer

from raytrainer.redaction import for_display
from raytrainer.run import Run, read_run_metadata
from raytrainer.storage.files import Files
from raytrainer.ui.display import print_line

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_text(text: str) -> None:
    """Print text to stdout, without secrets or control codes."""
    print_line(for_display(text), sys.stdout)


def print_json(document: Any) -> None:
    """Print a document to stdout as JSON, with null for NaN and infinity."""
    print_line(json.dumps(_without_nonfinite(document), indent=2), sys.stdout)


def open_storage(path: str) -> Files:
    """Open a folder or URI so that storage errors are retried only briefly, since a user waits."""
    return Files.at(path).with_short_retries()


def resolve_folder(path: str) -> Files:
    """Open the folder of a run or sweep, given its path, its URI or its name under `runs/`."""
    files = open_storage(path)
    may_be_name = "://" not in path and not os.path.isabs(path) and not files.exists()
    return (
        open_storage("runs") / path if may_be_name and open_storage("runs").exists(path) else files
    )


def resolve_run(path: str) -> Run:
    """Open a run by its path, URI or name, or raise `CheckpointError` if there is no such run."""
    read_run_metadata(files := resolve_folder(path))
    return Run(files)


def _without_nonfinite(value: Any) -> Any:
    """Replace NaN and infinity with None at any depth, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
