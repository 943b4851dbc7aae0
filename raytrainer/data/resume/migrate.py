"""Upgrades a data position that an earlier release stored, which needs the user's data at hand."""

from __future__ import annotations

import re
from dataclasses import replace

from raytrainer.data.resume.saved_position import END, LoaderState
from raytrainer.introspection.object_snapshot import ObjectSnapshot, is_state_dict_path
from raytrainer.introspection.value_state import has_only_numbers

# Stands for unsaved attributes whose paths an earlier release wrote differently.
_UNKNOWN_PATH = "?"
_NOT_AN_ATTRIBUTE = re.compile(r"""\[(?!\d+\])|<global>|<attribute>|<default>""")


def upgrade_loader_state(state: LoaderState, built: ObjectSnapshot, is_seeded: bool) -> LoaderState:
    """Return a checkpoint's data position in the current format, converting an older format.

    The conversion drops the saved values of text attributes, closures and globals.

    Args:
        state: The data position as it was stored.
        built: A snapshot of the user's sampler or stream as this process received it.
        is_seeded: Whether raytrainer now seeds the data's own random generators.
    """
    if state.batch_digests and is_seeded and not state.seeded:  # The stored digests cannot match.
        state = replace(state, batch_digests={-1: END})  # Any data satisfies these.
    if state.unsaved is not None:
        return state
    attributes, unsaved = {}, set()
    for path, attribute in state.attributes.items():
        is_numeric = attribute.epoch_start_digest is None or has_only_numbers(
            attribute.epoch_start_value
        )
        if _NOT_AN_ATTRIBUTE.search(path) or not built.has_owner(path):
            unsaved.add(_UNKNOWN_PATH)
        elif is_state_dict_path(path) or (is_numeric and path not in built.unsaved):
            attributes[path] = attribute
        elif attribute.initial_digest != attribute.epoch_start_digest:
            unsaved.add(path)
    return replace(
        state, attributes=attributes, unsaved=sorted(unsaved), other_attributes_digest=None
    )
