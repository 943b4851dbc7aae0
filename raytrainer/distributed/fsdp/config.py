"""The setting."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from torch import nn

from raytrainer.utils import validation


@dataclass(frozen=True)
class FSDP:
    """Splits the parameters, their gradients and the optimizer's state over the workers.

    Attributes:
        blocks: Module classes that are gathered as one. By default, the model's repeated blocks.
        replicas: Copies of the model, each split over its share of the workers.
        reshard: If false, a block stays gathered until its backward pass.
        offload: Keeps the shards on the host, and updates them there.
    """

    blocks: tuple[type[nn.Module], ...] | None = None
    _: KW_ONLY
    replicas: int = 1
    reshard: bool = True
    offload: bool = False

    def __post_init__(self) -> None:
        if (given := self.blocks) is not None:
            blocks = tuple(given) if isinstance(given, list | tuple | set) else (given,)
            if not blocks or not all(
                isinstance(b, type) and issubclass(b, nn.Module) for b in blocks
            ):
                validation.refuse("FSDP.blocks", given, "use a tuple of module classes")
            object.__setattr__(self, "blocks", blocks)
        validation.check_integer("FSDP.replicas", self.replicas)
        validation.check_choice("FSDP.reshard", self.reshard, (False, True))
        validation.check_choice("FSDP.offload", self.offload, (False, True))

    def _copies(self, workers: int) -> int:
        """Fewer than were asked for, if those do not divide the workers that there are."""
        return max(count for count in range(1, self.replicas + 1) if not workers % count)
