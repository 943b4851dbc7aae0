"""Reads settings from a file or a mapping, and puts them over the script's defaults."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrainer.errors import CheckpointError, ConfigError
from raytrainer.settings.options import Draft, OptionsSetting
from raytrainer.settings.values import is_null
from raytrainer.settings.yaml_text import load_yaml
from raytrainer.storage import layout
from raytrainer.storage.files import Files
from raytrainer.utils import validation


def add_layer(draft: Draft, source: Any) -> Draft:
    """Return `draft` with the settings of `source` over its own.

    `source` is a mapping, or the path or URI of a YAML file or of a run's folder.
    """
    if isinstance(source, Mapping):
        merged: Draft = OptionsSetting(draft.cls).override(draft, source, "")
        return merged
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        validation.refuse("source", source, "use a mapping, or the path of a YAML file or a run")
    path = os.fspath(source)
    document = load_yaml(_read_file(path), path)
    if is_null(document):
        return draft
    if not isinstance(document, dict):
        raise ConfigError(
            f"{path} must hold lines such as 'epochs: 3', with a space after the colon"
        )
    try:
        return add_layer(draft, document)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read_file(path: str) -> bytes:
    """Return the contents of a settings file, or of the one that a run's folder holds."""
    try:
        if (files := Files.at(path)).is_folder():
            if not files.exists(layout.SETTINGS):
                raise ConfigError(
                    f"{path} is a folder without {layout.SETTINGS}. A run from an earlier version "
                    "has that file only once it has been resumed."
                )
            return files.read(layout.SETTINGS, validation.JSON_BYTES)
        if files.is_local:  # It may be a pipe, which pyarrow cannot read.
            with Path(files.root).open("rb") as file:
                return file.read()
        folder, _, name = path.rpartition("/")
        return Files.at(folder).read(name, validation.JSON_BYTES)
    except (OSError, CheckpointError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the settings file {path}: {cause}") from None
