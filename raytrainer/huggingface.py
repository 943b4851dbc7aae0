"""Steps for Hugging Face's models. It imports none of their packages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from raytrainer import checks
from raytrainer.learner import Output

IGNORED = -100
# These decoders take labels that are shifted already. Nothing in their configs says so.
_UNSHIFTED = {
    *("bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp"),
    *("musicgen_decoder", "musicgen_melody_decoder", "pegasus", "plbart", "prophetnet", "trocr"),
    *("whisper", "cpmant", "flaubert", "xlm", "xlnet"),
}


def transformers_step(model: Any, batch: Mapping[str, Any]) -> Output:
    """The model's own loss, weighed by the labels that count. `preds` are its logits."""
    checks.instance("a batch", batch, Mapping, "a dict of the model's arguments")
    given = model(**batch)
    output = output_of(given, batch) or Output(preds=_field(given, "logits"))
    if output.loss is None and torch.is_grad_enabled():
        fix = "the model gives no loss for it. Add labels, and use a model with a head"
        checks.refuse("a batch", list(batch), fix)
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
