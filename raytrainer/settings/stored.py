"""Writes a trainer's settings as the YAML that a run stores and `--print_config` shows."""

from __future__ import annotations

import json
from typing import Any

from raytrainer.config import TrainerConfig
from raytrainer.redaction import register_named_secrets
from raytrainer.settings.options import OptionsSetting
from raytrainer.settings.placeholders import find_placeholders, with_secrets_replaced
from raytrainer.settings.yaml_text import dump_yaml

_MAX_SETTING_BYTES = 128 << 10  # PyYAML needs seconds for a megabyte, and every fit would wait.
_HEADER = "# The settings of a raytrainer.Trainer, for Trainer.from_config and --config.\n"
_PLACEHOLDER_NOTE = (
    "# Values in angle brackets are not here: <redacted> was a secret, and <not stored> was a\n"
    "# Python object. Pass them to from_config or from_cli, whose arguments fill these places.\n"
)


def settings_data(config: TrainerConfig, **resolved: Any) -> dict[str, Any]:
    """Return every setting as plain data, with placeholders for secrets and Python objects.

    `resolved` replaces settings that the run has decided, such as a generated name.
    """
    register_named_secrets(config.params)
    data = OptionsSetting(type(config)).dump(config) | resolved
    del data["interrupter"]  # Every trainer makes its own.
    for name, value in data.items():
        if len(json.dumps(value)) > _MAX_SETTING_BYTES:
            data[name] = "<not stored: too large>"
    safe: dict[str, Any] = with_secrets_replaced(data)
    return safe


def settings_yaml(config: TrainerConfig, *, as_ascii: bool = False, **resolved: Any) -> str:
    """Return `settings_data` as the text of a file that `from_config` reads."""
    data = settings_data(config, **resolved)
    note = _PLACEHOLDER_NOTE if any(find_placeholders(data)) else ""
    return _HEADER + note + dump_yaml(data, as_ascii=as_ascii)
