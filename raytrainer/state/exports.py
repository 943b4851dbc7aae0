"""What Hugging Face's loaders want beside the weights. The model brings its libraries along."""

from __future__ import annotations

import copy
import sys
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from raytrainer.comm.group import ProcessGroup
from raytrainer.state.model import plain_name

_WRAPPER = "base_model.model."


class ExportFiles:
    def __init__(self, model: nn.Module, note: Callable[[str, str], None]) -> None:
        self._model: Any = model
        self._note = note

    def agreed(self, group: ProcessGroup) -> dict[str, Any]:
        """`files` has texts by their names, `adapter` the model's names by PEFT's. All call it."""
        if not hasattr(self._model, "save_pretrained"):
            return {}
        return group.tell(self._found if group.rank == 0 else None)

    @cached_property
    def _found(self) -> dict[str, Any]:
        try:
            with tempfile.TemporaryDirectory() as folder:
                adapted = getattr(self._model, "peft_config", None)
                adapter = self._adapter(folder) if adapted else self._whole(folder)
                files = {p.name: p.read_text("utf-8") for p in Path(folder).glob("*config.json")}
        except Exception as error:  # A checkpoint serves its run without them.
            self._note(f"from_pretrained will not load the checkpoints: {error!r}", "WARNING")
            return {}
        return {"files": files, "adapter": adapter}

    def _whole(self, folder: str) -> dict[str, str]:
        model = self._model
        if hasattr(config := copy.deepcopy(getattr(model, "config", None)), "save_pretrained"):
            config.architectures, config.dtype = [type(model).__name__], model.dtype  # type: ignore[union-attr]
            config.save_pretrained(folder)  # type: ignore[union-attr]
        if (generation := getattr(model, "generation_config", None)) is not None:
            generation.to_json_file(Path(folder, "generation_config.json"))
        return {}

    def _adapter(self, folder: str) -> dict[str, str]:
        """The active one. PEFT picks and renames the tensors, of which it is shown only views."""
        model = self._model
        active = model.active_adapters
        (name,) = active() if callable(active) else active
        config = copy.deepcopy(model.peft_config[name])
        config.inference_mode = True
        config.save_pretrained(folder)
        own = {plain_name(key): value for key, value in model.state_dict().items()}
        names = {id(value): key for key, value in own.items()}
        chosen = sys.modules["peft"].get_peft_model_state_dict(model, own, name)
        if not names.keys() >= set(map(id, chosen.values())):
            raise ValueError(f"PEFT converts the tensors of {config.peft_type} when it saves them")
        prefix = "" if hasattr(model, "get_base_model") else _WRAPPER
        return {prefix + key: names[id(value)] for key, value in chosen.items()}
