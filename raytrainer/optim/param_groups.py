"""Saves and restores an optimizer's `param_groups`: their parameters, and their settings."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.errors import ConfigError
from raytrainer.model.build import plain_name

Group = dict[str, Any]

MEMBER_KEYS = ("params", "param_names")


class GroupMembership:
    """Remembers which parameters are in which of an optimizer's `param_groups`, for a rollback."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.groups = optimizer, list(optimizer.param_groups)
        self._lists = [{k: list(g[k]) for k in MEMBER_KEYS if k in g} for g in self.groups]

    @property
    def parameters(self) -> list[list[torch.Tensor]]:
        """Return each optimizer group's parameters as they were when this object was created."""
        return [members_by_key["params"] for members_by_key in self._lists]

    @property
    def ids(self) -> list[list[int]]:
        """Return the `id()` of each optimizer group's parameters when this object was created."""
        return [list(map(id, members_by_key)) for members_by_key in self.parameters]

    def restore(self) -> None:
        """Give the optimizer the groups and parameters that it had when this object was created."""
        self._optimizer.param_groups[:] = self.groups
        for group, lists in zip(self.groups, self._lists, strict=True):
            for key, members in lists.items():
                if type(group.get(key)) is list:  # A wrapped optimizer may share the list.
                    group[key][:] = members
                else:
                    group[key] = list(members)


class ParamGroupTracker:
    """Saves and restores the changes that user code makes to one optimizer's `param_groups`.

    The user's code may call `add_param_group`. It may also *edit* the groups: change a group's
    `params`, or remove, replace or reorder groups.
    """

    def __init__(self, optimizer: Any, model: nn.Module) -> None:
        self._optimizer, self._model = optimizer, model
        self._built = GroupMembership(optimizer)
        # The restored groups, until `on_start` has run.
        self._restored: GroupMembership | None = None
        self._set_in_on_start = False

    @property
    def is_edited(self) -> bool:
        """Return whether user code has changed the optimizer's original `param_groups`.

        Removing or reordering groups, or changing their parameters, counts. Appending does not.
        """
        return GroupMembership(self._optimizer).ids[: len(self._built.groups)] != self._built.ids

    def state_dict(self, names: Mapping[int, str]) -> dict[str, Any]:
        """Return which parameters, by name, are in each of the optimizer's `param_groups`.

        `names` maps parameter ids to names. The result also has each group's index in the newly
        built optimizer, or None for a group that was added later. The original groups' parameters
        are listed only if user code has edited those groups.
        """
        current, built = GroupMembership(self._optimizer), self._built
        if edited := self.is_edited:
            places = {id(group): index for index, group in enumerate(built.groups)}
            origins = [places.get(id(group)) for group in current.groups]
        else:  # Match by position, since the optimizer's `load_state_dict` makes new dicts.
            origins = [n if n < len(built.groups) else None for n in range(len(current.groups))]
        listed = zip(current.ids, origins, strict=True)
        return {
            "origins": origins,
            "members": [
                [names.get(id_) for id_ in ids] if edited or origin is None else None
                for ids, origin in listed
            ],
            "built": [[names.get(id_) for id_ in ids] for ids in built.ids] if edited else None,
            "set_in_on_start": self._set_in_on_start,
        }

    def restore(self, saved: Mapping[str, Any], settings: Sequence[Mapping[str, Any]]) -> None:
        """Rearrange a newly built optimizer's `param_groups` to match those in a checkpoint.

        A saved group that the optimizer lacks is added, with its hyperparameters from `settings`.
        """
        optimizer, built = self._optimizer, self._built
        named = {plain_name(n): p for n, p in self._model.named_parameters(remove_duplicate=False)}

        def find(names: Sequence[str | None]) -> dict[str, torch.Tensor]:
            known = (plain_name(name) for name in names if name)
            return {name: named[name] for name in known if name in named}

        groups: list[Group | None] = list(built.groups)
        if saved["built"] is None:
            groups += [None] * saved["origins"].count(None)
            added = [index for index, origin in enumerate(saved["origins"]) if origin is None]
            sources = [*[None] * len(built.groups), *added]
        elif [list(map(id, find(names).values())) for names in saved["built"]] == built.ids:
            groups = [
                None if built_index is None else built.groups[built_index]
                for built_index in saved["origins"]
            ]
            sources = list(range(len(groups)))
            optimizer.param_groups[:] = [group for group in groups if group is not None]
            for group, names in zip(groups, saved["members"], strict=True):
                if group is not None:
                    _set_members(group, find(names))
        else:
            raise ConfigError(
                "Cannot resume: the run had changed its optimizer's param_groups, and `optimizer` "
                "now builds other groups than it did then. Build them as before, or start a run "
                "under another name, with Learner(init=...) for the weights."
            )
        labelled = any("param_names" in group for group in built.groups)
        for place, source in enumerate(sources):
            if groups[place] is None and source is not None:
                members = find(saved["members"][source])
                groups[place] = self._add_group(members, settings[source], labelled, saved["built"])
        optimizer.param_groups[:] = [group for group in groups if group is not None]
        self._set_in_on_start, self._restored = saved["set_in_on_start"], GroupMembership(optimizer)
        self._ignore_repeated_adds()

    @contextlib.contextmanager
    def during_on_start(self) -> Iterator[None]:
        """Wrap the callbacks' `on_start` hooks, so that a resume repeats no `param_groups` edit.

        `on_start` runs again on every resume, but the groups restored from the checkpoint already
        include its edits, such as an added group.
        """
        restored, self._restored = self._restored, None
        before = GroupMembership(self._optimizer)
        # If `on_start` edited the groups in the first run, show it the original groups again, and
        # then put the restored groups back.
        repeats = restored is not None and self._set_in_on_start and self.is_edited
        if repeats:
            self._built.restore()
        try:
            yield
        finally:
            if repeats:
                before.restore()
            elif GroupMembership(self._optimizer).ids != before.ids:
                self._set_in_on_start |= restored is None
                if restored is not None:
                    self._drop_repeats(restored)

    def _add_group(
        self, members: dict[str, torch.Tensor], settings: Any, labelled: bool, edited: Any
    ) -> Group | None:
        """Add a parameter group from a checkpoint to the optimizer, and return the new group.

        `members` has the group's parameters by name, and `settings` its hyperparameters. `labelled`
        says that the optimizer's groups store parameter names too. If user code had `edited` the
        original groups, the new group gets all of `members`. Otherwise it gets only the parameters
        that are in no group yet, and if there are none, nothing is added and the result is None.
        """
        taken = set(map(id, optimized_parameters([self._optimizer])))
        new = {name: parameter for name, parameter in members.items() if id(parameter) not in taken}
        if not (new or edited):
            return None
        given = list(new.items() if labelled else new.values())
        self._optimizer.add_param_group({**copy.deepcopy(settings), "params": given})
        group: Group = self._optimizer.param_groups[-1]
        if edited:
            _set_members(group, members)
        return group

    def _ignore_repeated_adds(self) -> None:
        """Patch `add_param_group` to ignore a group that a resume has already restored."""
        optimizer, add = self._optimizer, getattr(self._optimizer, "add_param_group", None)
        built = {id_ for ids in self._built.ids for id_ in ids}
        restored = set(map(id, optimized_parameters([optimizer]))) - built

        def add_once(group: Group) -> None:
            given = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
            present = restored.intersection(map(id, optimized_parameters([optimizer])))
            if add and not present.issuperset(id(p[1] if type(p) is tuple else p) for p in given):
                add(group | {"params": given})

        if restored and add:
            optimizer.add_param_group = add_once

    def _drop_repeats(self, restored: GroupMembership) -> None:
        """Remove duplicates from `param_groups` after a resume.

        They arise when `on_start` adds parameters that the checkpoint has already restored.
        """
        restored_group_ids = {
            p: id(g) for g, ids in zip(restored.groups, restored.ids, strict=True) for p in ids
        }
        groups = self._optimizer.param_groups
        in_restored_group = {
            id(p) for g in groups for p in g["params"] if restored_group_ids.get(id(p)) == id(g)
        }
        for group in list(groups):
            by_id = {id(p): p for p in group["params"]}
            remaining = [
                p
                for key, p in by_id.items()
                if key not in in_restored_group or restored_group_ids[key] == id(group)
            ]
            if len(remaining) < len(group["params"]):
                group["params"][:] = remaining
                if not remaining:
                    groups[:] = [other for other in groups if other is not group]


def _set_members(group: Group, members: Mapping[str, torch.Tensor]) -> None:
    """Replace a group's parameters, and their names if the group has any."""
    group["params"][:] = members.values()
    if "param_names" in group:
        group["param_names"] = list(members)


@contextlib.contextmanager
def temporary_group(optimizer: Any, parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Temporarily add an optimizer group for those of `parameters` that are in no group.

    This lets the optimizer save and load their state. A parameter that user code has removed from
    its group keeps its state, which is used again if the parameter is put back.
    """
    members = set(map(id, optimized_parameters([optimizer])))
    outside = [parameter for parameter in parameters if id(parameter) not in members]
    if outside:
        optimizer.param_groups.append({**getattr(optimizer, "defaults", {}), "params": outside})
    try:
        yield
    finally:
        if outside:
            optimizer.param_groups.pop()


class ParamGroupsSnapshot:
    """Holds a copy of the optimizers' `param_groups`, so that changes can be rolled back."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._copies = [
            (optimizer, list(map(_copy_group, optimizer.param_groups))) for optimizer in optimizers
        ]

    @property
    def rates(self) -> list[float]:
        """Return each parameter group's learning rate as it was when this object was created."""
        return [
            float(settings_copy["lr"]) for _, groups in self._copies for _, settings_copy in groups
        ]

    def changes(self) -> list[dict[str, Any]]:
        """Return each parameter group's entries that were set since this object copied the groups.

        The learning rate, `lr`, is left out.
        """
        pairs = (pair for _, groups in self._copies for pair in groups)
        return [
            {k: v for k, v in g.items() if k != "lr" and v is not before.get(k)}
            for g, before in pairs
        ]

    def restore(self) -> None:
        """Reset the optimizers' `param_groups` to how they were when this object was created."""
        for optimizer, groups in self._copies:
            optimizer.param_groups[:] = [group for group, _ in groups]
            for group, settings_copy in groups:
                group.clear()
                group.update(settings_copy)


def _copy_group(group: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a parameter group together with a copy of its settings."""
    settings_copy = dict(group)
    if torch.is_tensor(rate := settings_copy.get("lr")):  # It is changed in place.
        settings_copy["lr"] = rate.clone()
    return group, settings_copy
