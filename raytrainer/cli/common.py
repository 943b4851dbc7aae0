"""Holds what the commands share: argument types, finding a run, and printing results."""

from __future__ import annotations

import json
import math
import os
import sys
from typing import Annotated, Any

import typer

from raytrainer.redaction import for_display
from raytrainer.run import Run, read_about
from raytrainer.storage.files import Files
from raytrainer.ui.display import say

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def tell(text: str) -> None:
    """Print text to stdout, without secrets or control codes."""
    say(for_display(text), sys.stdout)


def tell_json(document: Any) -> None:
    """Print a document to stdout as JSON, with null for NaN and infinity."""
    say(json.dumps(_without_nonfinite(document), indent=2), sys.stdout)


def files_at(path: str) -> Files:
    """Open a folder or URI with short retries, since a user is waiting for the answer."""
    return Files.at(path).impatient()


def folder_at(path: str) -> Files:
    """Open the folder of a run or sweep, given its path, its URI or its name under `runs/`."""
    files = files_at(path)
    may_be_name = "://" not in path and not os.path.isabs(path) and not files.exists()
    return files_at("runs") / path if may_be_name and files_at("runs").exists(path) else files


def run_at(path: str) -> Run:
    """Open the run that a command's argument names. Raises `CheckpointError` if it is no run."""
    read_about(files := folder_at(path))
    return Run(files)


def _without_nonfinite(value: Any) -> Any:
    """Replace NaN and infinity with None at any depth, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: _without_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
