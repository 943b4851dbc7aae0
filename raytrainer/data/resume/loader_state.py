"""Where data stands, as a checkpoint holds it. Its only text is in the user's `state_dict`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from raytrainer.data.fingerprint import BatchMarks, FieldMarks
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_own_state
from raytrainer.introspection.value_state import has_only_numbers

END = -1  # The mark of a batch that is not there.
UNMARKED = {-1: END}  # Marks that any batches satisfy.
UNKNOWN = "?"  # Stands for unsaved attributes that an earlier release named in its own way.

_NO_ATTRIBUTE = re.compile(r"""\[(?!\d+\])|<global>|<attribute>|<default>""")


class SavedAttribute(NamedTuple):
    """One that has changed since the data was built: its digests then and later, and its value."""

    built: int | None
    opening: int | None  # When the pass began, which is what `stored` holds.
    saved: int | None
    stored: list[Any]


@dataclass(kw_only=True)
class LoaderState:
    """The place of one rank's training data.

    Attributes:
        origin: The epoch in which this data had its first pass.
        place: The rank and the worker count, if the data depends on them.
        position: The stream's own `state_dict` at the next batch.
        marks: Digests of the pass's first batch, the last one used and the next, by number.
        fields: Digests of the fields of those batches and of a few early ones, by number.
        indices: A digest of the first indices that the loader's sampler gave, if they are known.
        first: The mark and the fields of the first batch of the first pass.
        broken_off: How many batches were read of each earlier pass that did not reach its end.
        attributes: Numbers, generator states and each `state_dict`, by their paths.
        unsaved: The paths of other attributes that have changed. Earlier releases have `None`.
        rest: A digest of the data's numbers as they were built, but for `attributes`.
        rows: A digest of the data set's rows, if they can be seen without loading any.
        branch: It is another run's, so perhaps of other data.
        seeded: The marks are of batches for which the data's own generators were seeded.
    """

    origin: int = 0
    place: tuple[int, ...] = ()
    position: Any = None
    marks: dict[int, int] = field(default_factory=dict)
    fields: dict[int, FieldMarks] = field(default_factory=dict)
    indices: int | None = None
    first: BatchMarks | None = None
    broken_off: dict[int, int] = field(default_factory=dict)
    attributes: dict[str, SavedAttribute] = field(default_factory=dict)
    unsaved: list[str] | None = None
    rest: int | None = None
    rows: int | None = None
    branch: bool = False
    seeded: bool = False

    @property
    def has_memory(self) -> bool:
        """Whether the data holds more than the run's position tells."""
        changed = any(len(set(each[:3])) > 1 for each in self.attributes.values())
        return self.position is not None or changed or bool(self.unsaved)

    def behind(self, digests: Mapping[str, int]) -> dict[str, SavedAttribute]:
        """The attributes that are still as they were built, by `digests`, and should not be."""
        return {p: a for p, a in self.attributes.items() if digests.get(p) == a.built != a.opening}

    def upgraded(self, built: ObjectSnapshot) -> Self:
        """Return it without the text, closures and globals that an earlier release stored."""
        if self.unsaved is not None:
            return self
        kept, unsaved = {}, set()
        for path, each in self.attributes.items():
            numeric = each.opening is None or has_only_numbers(each.stored)
            if _NO_ATTRIBUTE.search(path) or not built.has_place(path):
                unsaved.add(UNKNOWN)
            elif is_own_state(path) or (numeric and path not in built.unsaved):
                kept[path] = each
            elif each.built != each.opening:
                unsaved.add(path)
        return replace(self, attributes=kept, unsaved=sorted(unsaved), rest=None)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def of(cls, state: dict[str, Any]) -> Self:
        attributes = {
            path: SavedAttribute(*each) for path, each in state.get("attributes", {}).items()
        }
        return replace(cls(**state), attributes=attributes)
