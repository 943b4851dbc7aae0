"""What Hugging Face's loaders want beside the weights. The model brings its libraries along.

Steps for Hugging Face's models. It imports none of their packages.
"""

from __future__ import annotations

import copy
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.learner import Output
from raytrainer.model.build import plain_name
from raytrainer.utils import validation

IGNORED = -100
# These decoders take labels that are shifted already. Nothing in their configs says so.
_UNSHIFTED = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"),
    *("musicgen_decoder", "musicgen_melody_decoder", "pegasus", "plbart", "prophetnet", "trocr"),
    *("whisper", "cpmant", "flaubert", "xlm", "xlnet"),
}
_WRAPPER = "base_model.model."


def transformers_step(model: Any, batch: Mapping[str, Any]) -> Output:
    """The model's own loss, weighed by the labels that count. `preds` are its logits."""
    validation.instance("a batch", batch, Mapping, "a dict of the model's arguments")
    given = model(**batch)
    output = output_of(given, batch) or Output(preds=_field(given, "logits"))
    if output.loss is None and torch.is_grad_enabled():
        fix = "the model gives no loss for it. Add labels, and use a model with a head"
        validation.refuse("a batch", list(batch), fix)
    output.weight = count_labels(model, batch)
    return output


def count_labels(model: Any, batch: Any) -> torch.Tensor | None:
    """Count the labels that the model's own loss is a mean over. Return None if there are none."""
    shifted = _field(batch, "shift_labels")
    labels = _field(batch, "labels") if shifted is None else shifted
    if not (isinstance(labels, torch.Tensor) and _is_of_classes(model, labels)):
        return None
    if shifted is None and _predicts_next(model):
        labels = labels[..., 1:]
    return (labels != IGNORED).sum()


def output_of(given: Any, batch: Any) -> Output | None:
    """From a model's own output object, if that is one with a loss."""
    if torch.is_tensor(given) or (loss := _field(given, "loss")) is None:
        return None
    return Output(loss, preds=_field(given, "logits"), targets=_field(batch, "labels"))


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _is_of_classes(model: Any, labels: torch.Tensor) -> bool:
    """Else the loss is a mean over samples, as for a regression or for speech."""
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    by_sample = problem in ("regression", "multi_label_classification") or hasattr(
        getattr(model, "config", None), "ctc_loss_reduction"
    )
    return not (by_sample or labels.is_floating_point())


def _predicts_next(model: Any) -> bool:
    """Such a model shifts the labels itself, so each row's first is never predicted."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False
    return model.config.model_type not in _UNSHIFTED and not getattr(
        model.config, "is_encoder_decoder", False
    )


class ExportFiles:
    def __init__(self, model: nn.Module, note: Callable[[str, str], None]) -> None:
        self._model: Any = model
        self._note = note

    def agreed(self, group: ProcessGroup) -> dict[str, Any]:
        """`files` has texts by their names, `adapter` the model's names by PEFT's. All call it."""
        if not hasattr(self._model, "save_pretrained"):
            return {}
        return group.broadcast_object(self._found if group.rank == 0 else None)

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
