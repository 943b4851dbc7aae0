"""From the commands' arguments to runs, and from their answers to the terminal."""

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
AsJson = Annotated[bool, typer.Option("--json", help="For programs to read.")]


def tell(text: str) -> None:
    say(for_display(text), sys.stdout)


def tell_json(document: Any) -> None:
    say(json.dumps(_strict(document), indent=2), sys.stdout)


def files_at(path: str) -> Files:
    return Files.at(path).impatient()


def folder_at(path: str) -> Files:
    """It may also be a name as `ls` prints it."""
    files = files_at(path)
    named = "://" not in path and not os.path.isabs(path) and not files.exists()
    return files_at("runs") / path if named and files_at("runs").exists(path) else files


def run_at(path: str) -> Run:
    read_about(files := folder_at(path))
    return Run(files)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
