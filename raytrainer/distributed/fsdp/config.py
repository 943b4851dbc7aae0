"""Defines the public `FSDP` settings."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import nn

from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names


@check_argument_names
@dataclass(frozen=True)
class FSDP:
    """Shards the parameters, their gradients and the optimizer state over the workers.

    Pass it as `strategy`. `strategy="fsdp"` is the same as `FSDP()`.

    Attributes:
        blocks: The module classes whose parameters are all-gathered together. By default, the
            model's repeated blocks.
        replicas: The number of copies of the model, each sharded over its share of the workers
            (hybrid sharding).
        reshard: Whether to free a block after its forward pass. If false, it stays unsharded until
            its backward pass.
        offload: Whether to keep the shards on the CPU, and update them there.
        autocast_gather: Whether to all-gather in half precision the weights that autocast casts.
            It changes no result. Turn it off if a C++ extension reads such a weight directly.
    """

    blocks: tuple[type[nn.Module], ...] | None = None
    _: KW_ONLY
    replicas: int = 1
    reshard: bool = True
    offload: bool = False
    autocast_gather: bool = True

    def __post_init__(self) -> None:
        if (requested := self.blocks) is not None:
            blocks = tuple(requested) if isinstance(requested, list | tuple | set) else (requested,)
            if not blocks or not all(
                isinstance(b, type) and issubclass(b, nn.Module) for b in blocks
            ):
                validation.refuse("FSDP.blocks", requested, "use a tuple of module classes")
            object.__setattr__(self, "blocks", blocks)
        validation.check_integer("FSDP.replicas", self.replicas)
        validation.check_choice("FSDP.reshard", self.reshard, (False, True))
        validation.check_choice("FSDP.offload", self.offload, (False, True))
        validation.check_choice("FSDP.autocast_gather", self.autocast_gather, (False, True))

    def _replicas_for(self, workers: int) -> int:
        """Return the largest number of replicas, up to `replicas`, that divides `workers`."""
        return max(count for count in range(1, self.replicas + 1) if not workers % count)
