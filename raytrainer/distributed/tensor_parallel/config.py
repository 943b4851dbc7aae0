"""Defines the public `TensorParallel` settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

STYLES = (
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "replicate",
)


@check_argument_names
@dataclass(frozen=True)
class TensorParallel:
    """Splits each layer of a plan over several workers, which are called tensor peers.

    Pass it as `tensor_parallel`. `tensor_parallel=2` is the same as `TensorParallel(2)`.

    Attributes:
        size: The number of workers that share each layer.
        plan: Maps patterns of module names, such as `"blocks.*.fc1"`, to styles. `"colwise"` splits
            a linear layer's outputs, and `"rowwise"` takes such split inputs. With
            `"colwise_gather_output"` and `"rowwise_split_input"`, inputs and outputs stay whole.
            `"embedding_rowwise"` splits a vocabulary, and `"replicate"` leaves a module whole. By
            default the plan is the transformers model's own.
    """

    size: int
    plan: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        validation.check_integer("TensorParallel.size", self.size)
        if self.plan is None:
            return
        expected = "a dict from patterns of module names to styles"
        validation.check_instance("TensorParallel.plan", self.plan, Mapping, expected)
        for pattern, style in self.plan.items():
            validation.check_instance("a pattern in TensorParallel.plan", pattern, str, "a string")
            validation.check_choice(f"TensorParallel.plan[{pattern!r}]", style, STYLES)
        object.__setattr__(self, "plan", dict(self.plan))
