"""Supports Hugging Face models with a step function and the files that `from_pretrained` needs.

This module imports neither transformers nor PEFT. If the user has such a model, its library is
already imported.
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

IGNORE_INDEX = -100  # The label that a loss leaves out.
# These decoders take labels that are shifted already. Nothing in their configs says so.
_PRESHIFTED_MODEL_TYPES = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"),
    *("musicgen_decoder", "musicgen_melody_decoder", "pegasus", "plbart", "prophetnet", "trocr"),
    *("whisper", "cpmant", "flaubert", "xlm", "xlnet"),
}
_PEFT_PREFIX = "base_model.model."  # What `PeftModel` puts before the names of its tensors.


def transformers_step(model: Any, batch: Mapping[str, Any]) -> Output:
    """Run a transformers model on a batch, and return its own loss, weighted by the label count.

    Use it as `Learner(step=rt.transformers_step)`.

    Args:
        model: A transformers or PEFT model, which is called as `model(**batch)`.
        batch: The model's keyword arguments. For training they must include the labels.

    Returns:
        An `Output` with the model's loss, its logits as `preds` and the batch's labels as
        `targets`. Its `weight` is the number of labels that the loss is a mean over, or None for a
        loss that is a mean over samples.

    Raises:
        ConfigError: If the batch is not a mapping, or the model returns no loss while gradients are
            enabled.
    """
    validation.check_instance("a batch", batch, Mapping, "a dict of the model's arguments")
    model_output = model(**batch)
    output = from_model_output(model_output, batch) or Output(
        preds=_get_field(model_output, "logits")
    )
    if output.loss is None and torch.is_grad_enabled():
        fix = "the model gives no loss for it. Add labels, and use a model with a head"
        validation.refuse("a batch", list(batch), fix)
    output.weight = count_labels(model, batch)
    return output


def count_labels(model: Any, batch: Any) -> torch.Tensor | None:
    """Count the labels in a batch that a transformers model averages its loss over.

    Returns `None` if the batch has no class labels, so that the loss is a mean over samples.
    """
    shifted = _get_field(batch, "shift_labels")
    labels = _get_field(batch, "labels") if shifted is None else shifted
    if not (isinstance(labels, torch.Tensor) and _has_class_labels(model, labels)):
        return None
    if shifted is None and _shifts_labels(model):
        labels = labels[..., 1:]
    return (labels != IGNORE_INDEX).sum()


def from_model_output(model_output: Any, batch: Any) -> Output | None:
    """Convert a Hugging Face style output with `loss` and `logits` to an `Output`.

    Returns `None` if `model_output` has no `loss` field.
    """
    if torch.is_tensor(model_output) or (loss := _get_field(model_output, "loss")) is None:
        return None
    return Output(
        loss, preds=_get_field(model_output, "logits"), targets=_get_field(batch, "labels")
    )


def _get_field(value: Any, name: str) -> Any:
    """Return a mapping's item or an object's attribute by name, or None if it is missing."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _has_class_labels(model: Any, labels: torch.Tensor) -> bool:
    """Return whether a transformers model's loss is a mean over class labels, such as tokens.

    Otherwise the loss is a mean over samples, as for regression or speech recognition.
    """
    config = getattr(model, "config", None)
    problem = getattr(config, "problem_type", None)
    has_ctc_loss = hasattr(config, "ctc_loss_reduction")
    by_sample = problem in ("regression", "multi_label_classification") or has_ctc_loss
    return not (by_sample or labels.is_floating_point())


def _shifts_labels(model: Any) -> bool:
    """Return whether the model shifts the labels by one position itself, as a causal LM does.

    The first label of each sequence then does not count in the loss.
    """
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False
    if model.config.model_type in _PRESHIFTED_MODEL_TYPES:
        return False
    return not getattr(model.config, "is_encoder_decoder", False)


class ExportFiles:
    """Produces the config files and tensor names that let `from_pretrained` load a checkpoint.

    If producing them fails, `note` is called with a message and a log level.
    """

    def __init__(self, model: nn.Module, note: Callable[[str, str], None]) -> None:
        self._model: Any = model
        self._note = note

    def broadcast(self, group: ProcessGroup) -> dict[str, Any]:
        """Return rank 0's Hugging Face config files and adapter tensor names on every rank.

        This is a collective for models with `save_pretrained`. In the result, "files" maps file
        names to their text, and "adapter" maps PEFT's tensor names to the model's. The result is
        empty for any other model, or if the export failed.
        """
        if not hasattr(self._model, "save_pretrained"):
            return {}
        return group.broadcast_object(self._export_data if group.rank == 0 else None)

    @cached_property
    def _export_data(self) -> dict[str, Any]:
        """The model's Hugging Face config files and PEFT tensor names, or `{}` on failure."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                adapted = getattr(self._model, "peft_config", None)
                adapter = (
                    self._save_adapter_config(folder)
                    if adapted
                    else self._save_model_config(folder)
                )
                files = {p.name: p.read_text("utf-8") for p in Path(folder).glob("*config.json")}
        except Exception as error:  # The run can resume from a checkpoint without these files.
            self._note(f"from_pretrained will not load the checkpoints: {error!r}", "WARNING")
            return {}
        return {"files": files, "adapter": adapter}

    def _save_model_config(self, folder: str) -> dict[str, str]:
        """Write the config files of a model without a PEFT adapter to `folder`.

        Returns an empty dict, since such a model has no adapter tensors to rename.
        """
        model = self._model
        if hasattr(config := copy.deepcopy(getattr(model, "config", None)), "save_pretrained"):
            config.architectures, config.dtype = [type(model).__name__], model.dtype  # type: ignore[union-attr]
            config.save_pretrained(folder)  # type: ignore[union-attr]
        if (generation := getattr(model, "generation_config", None)) is not None:
            generation.to_json_file(Path(folder, "generation_config.json"))
        return {}

    def _save_adapter_config(self, folder: str) -> dict[str, str]:
        """Write the active PEFT adapter's config to `folder`, and return its tensors' names.

        The result maps each name in a PEFT adapter file to that tensor's name in the model. PEFT
        itself selects and renames the tensors, from views, so no tensor is copied.
        """
        model = self._model
        active = model.active_adapters
        (name,) = active() if callable(active) else active
        config = copy.deepcopy(model.peft_config[name])
        config.inference_mode = True
        config.save_pretrained(folder)
        tensors = {plain_name(key): value for key, value in model.state_dict().items()}
        names = {id(value): key for key, value in tensors.items()}
        adapter_tensors = sys.modules["peft"].get_peft_model_state_dict(model, tensors, name)
        if not names.keys() >= set(map(id, adapter_tensors.values())):
            raise ValueError(f"PEFT converts the tensors of {config.peft_type} when it saves them")
        prefix = "" if hasattr(model, "get_base_model") else _PEFT_PREFIX
        return {prefix + key: names[id(value)] for key, value in adapter_tensors.items()}
