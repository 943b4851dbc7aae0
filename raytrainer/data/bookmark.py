"""Where data stands, as a checkpoint holds it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

END = -1  # The mark of a batch that is not there.
UNMARKED = {-1: END}  # Marks that any batches satisfy.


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
        rest: A digest of the data as it was built, but for `attributes`.
        rows: A digest of the data set's rows, if they can be seen without loading any.
        branch: It is another run's, so perhaps of other data.
        seeded: The marks are of batches for which the data's own generators were seeded.
    """

    origin: int = 0
    place: tuple[int, ...] = ()
    position: Any = None
    marks: dict[int, int] = field(default_factory=dict)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    rest: int | None = None
    rows: int | None = None
    branch: bool = False
    seeded: bool = False

    @property
    def has_memory(self) -> bool:
        """Whether the data holds more than the run's position tells."""
        return self.position is not None or bool(self.attributes)

    def behind(self, digests: Mapping[str, int]) -> dict[str, Attribute]:
        """The attributes that are still as they were built, by `digests`, and should not be."""
        return {p: a for p, a in self.attributes.items() if digests.get(p) == a.built != a.opening}

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        attributes = {path: Attribute(*each) for path, each in state.get("attributes", {}).items()}
        return replace(cls(**state), attributes=attributes)
