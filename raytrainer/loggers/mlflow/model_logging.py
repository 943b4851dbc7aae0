"""Logs a trained model to MLflow for `MLflow(log_model=True)`, with the code that it needs.

Only the user's modules that the pickled model depends on are copied: others may hold secrets.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import inspect
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import PathFinder
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import cloudpickle

from raytrainer.errors import ConfigError
from raytrainer.loggers.mlflow.client import MLflowClient
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.logger import log_warning
from raytrainer.redaction import secrets_in
from raytrainer.utils.machine import is_user_file


def log_model(destination: MLflowDestination, run_id: str, model: Any) -> None:
    """Pickle `model` and upload it, with its code, as `runs:/<run_id>/model`."""
    client = MLflowClient(destination, log_warning)
    import mlflow.pytorch
    import torch

    with tempfile.TemporaryDirectory() as scratch:
        folder, save = os.path.join(scratch, "model"), mlflow.pytorch.save_model
        # Where there is a choice of format, the default needs an example input, and a model that
        # can be exported.
        has_format_option = "serialization_format" in inspect.signature(save).parameters
        options: dict[str, Any] = {"serialization_format": "pickle"} if has_format_option else {}
        save(
            model,
            folder,
            code_paths=_copy_user_modules(model, os.path.join(scratch, "code")) or None,
            # Without these, MLflow would load the model in a new process to infer them.
            pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", "cloudpickle"],
            **options,
        )
        _refuse_secrets(Path(folder))
        client.api.log_artifacts(run_id, folder, "model")


def _refuse_secrets(folder: Path) -> None:
    """Raise `ConfigError` if the pickled model or its copied source contains a secret."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
                if secrets_in(data):
                    raise ConfigError(
                        f"its file {path.relative_to(folder)} would hold a secret. Keep that out "
                        "of the model's attributes and source."
                    )


def _copy_user_modules(model: Any, folder: str) -> list[str]:
    """Copy the user's modules that the model needs into `folder`, following their imports.

    Returns the path of each top-level module and package in `folder`.
    """
    pending, seen = list(_pickled_modules(model)), {"__main__"}
    # The main script is never copied, since loading the model would run it.
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
    while pending:
        if (name := pending.pop()) in seen or name.partition(".")[0] == "raytrainer":
            continue
        seen.add(name)
        pending += filter(None, [name.rpartition(".")[0]])
        if (file := _user_source_file(name)) is not None and file != script:
            is_package = file.name == "__init__.py"
            target = Path(
                folder, name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            pending += _imported_names(file, name if is_package else name.rpartition(".")[0])
    return sorted(map(str, Path(folder).glob("*")))


def _pickled_modules(model: Any) -> set[str]:
    """Return the names of the modules that a pickle of the model refers to."""
    modules = set()

    class ModuleRecordingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            if inspect.ismodule(value):
                modules.add(value.__name__)
            elif inspect.isclass(value) or inspect.isfunction(value):
                modules.add(str(value.__module__))
            is_data = type(value).__name__ in ("TypedStorage", "UntypedStorage")
            return "left out" if is_data else None

    ModuleRecordingPickler(io.BytesIO()).dump(model)
    return modules


def _user_source_file(name: str) -> Path | None:
    """Return the source file of module `name` if it is the user's own code, and else `None`.

    Unlike `importlib.util.find_spec`, this imports no parent package. A parent may be the training
    script, which importing would run again.
    """
    spec, (top, *rest) = None, name.split(".")
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    origin = spec and spec.origin
    return Path(origin) if origin and origin.endswith(".py") and is_user_file(origin) else None


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Yield the absolute name of everything that a source file imports."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
