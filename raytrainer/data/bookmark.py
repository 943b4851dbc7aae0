"""Where data stands, as a checkpoint holds it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

END = -1  # The mark of a batch that is not there.


class Attribute(NamedTuple):
    """One that has changed since the data was built: its digests then and later, and its value."""

    built: int | None
    opening: int | None  # When the pass began, which is what `stored` holds if it can.
    saved: int | None
    stored: list[Any]


@dataclass(kw_only=True)
class Bookmark:
    """
    Attributes:
        origin: The epoch in which this data had its first pass.
        place: The rank and the worker count, if the data depends on them.
        position: The stream's own `state_dict` at the next batch.
        marks: Digests of the pass's first batch, the last one used and the next, by number.
    """

    origin: int = 0
    place: tuple[int, ...] = ()
    position: Any = None
    marks: dict[int, int] = field(default_factory=dict)
    attributes: dict[str, Attribute] = field(default_factory=dict)

    @property
    def has_memory(self) -> bool:
        """Whether the data holds more than the run's position tells."""
        return self.position is not None or bool(self.attributes)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        attributes = {path: Attribute(*each) for path, each in state.get("attributes", {}).items()}
        return replace(cls(**state), attributes=attributes)
