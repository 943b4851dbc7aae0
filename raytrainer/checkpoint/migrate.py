"""Upgrades what earlier releases have stored in a checkpoint to the current format.

The code that loads a checkpoint may then rely on every current key. When you add a component to
`TrainState`, or a key to a component's state dict, add a default for older checkpoints here.
Upgrades that need the user's data are in `data/resume/migrate.py` and
`train/prediction_migration.py`.

docs/format.md explains a checkpoint's keys. For example, "bookmarks" holds the loader states,
"ledger" the metric aggregator, "agenda" the actions due between steps, and "cuts" the changes of
worker count and microbatch size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raytrainer.metrics.means import ExactMean

_TRAINED = 5  # The stored value of `StepEffect.TRAINED`.
_GROUPS_NOT_SAVED = (
    "The optimizer's param_groups had been edited, and the earlier raytrainer that wrote this "
    "checkpoint did not save how. They are now as they were built."
)


def upgrade_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a checkpoint's manifest, with defaults for keys that older releases lack.

    The manifest's checksum is valid only for the original, not for this copy.
    """
    signatures = {
        # The third item has a weight's checksums in other dtypes.
        name: [dtype, checksum, dict(*converted)]
        for name, (dtype, checksum, *converted) in manifest.get("left_out_sums", {}).items()
    }
    return {"versions": None, **manifest, "left_out_sums": signatures}


def upgrade_state(
    stored: Mapping[str, Any], phase_names: Sequence[str], warn: Callable[[str], None]
) -> dict[str, Any]:
    """Return a checkpoint's training state, converted from an older format to the current one.

    `warn` is called for anything that the older format did not save and that cannot be restored.
    """
    state = _added_parts(phase_names) | dict(stored)
    state["phases"] = _empty_phases() | state["phases"]
    state["position"] = {"hook_positions": {}} | state["position"]
    state["optimization"] = _upgrade_optimizers(state["optimization"], warn)
    state["bookmarks"] = loader_states_of(state)
    state.pop("streams", None)
    if "ledger" not in state:
        first, *others = state["shares"]
        state["ledger"] = _move_means_to_aggregator([first, *state["inherited"], *others])
    return state


def loader_states_of(stored: Mapping[str, Any]) -> Any:
    """Return each rank's position in the training data, from a checkpoint's state of any format."""
    streams = enumerate(stored.get("streams", ()))
    return stored.get("bookmarks", {rank: {"position": position} for rank, position in streams})


def _added_parts(phase_names: Sequence[str]) -> dict[str, Any]:
    """Return defaults for the training state's keys that the first release did not save."""
    return {
        "agenda": {"owed": [], "ages": {}},
        "last_step": {},
        "collected": [],
        "gradients": {},
        "callback_starts": {},
        "remembered": {},
        "arrival": {},
        "fsdp_order": {},
        "on_device": {},
        "phases": {},
        "cuts": [],
        "loss_plans": {},
        "worker_state": {},
        "extra_state": {},
        # A run that did not note its steps' effects is taken to have trained and measured.
        "effects": {"phases": dict.fromkeys(phase_names, _TRAINED), "measured": True},
    }


def _empty_phases() -> dict[str, Any]:
    """Return a blank `PhaseStates.state_dict()`, to fill in keys that older checkpoints lack.

    `PhaseStates` tracks which of a step's optimizer updates (phases) are done, and their losses.
    """
    return {"done": [], "logged": {}, "updates": {}, "passed_over": [], "losses": {}, "guards": {}}


def _upgrade_optimizers(stored: Mapping[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    """Return an older checkpoint's `OptimizerContainer` state, with the missing keys filled in.

    New keys must go at the end, because the checkpoint's "on_device" entry refers to this state's
    tensors by their position.
    """
    state = _upgrade_schedulers(stored)
    state["later_phases"] = list(map(_upgrade_schedulers, stored.get("later_phases", ())))
    state.setdefault("scalars", [{} for _ in stored["kinds"]])
    state.setdefault("dtypes", {})
    if "parts" not in stored:  # Only the outermost optimizer was saved.
        state["parts"] = [{"": (loose, {})} for loose in stored["loose"]]
    if "groups" not in stored:
        if any(stored.get("regrouped", ())):
            warn(_GROUPS_NOT_SAVED)
        added = stored.get("added", [[] for _ in stored["coded"]])
        state["groups"] = list(map(_upgrade_param_groups, map(len, stored["coded"]), added))
    return state


def _upgrade_schedulers(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return an older checkpoint's LR scheduler state, with the missing keys filled in.

    If the checkpoint has no hashes of the schedulers' code, a resume steps the schedulers forward
    to the run's step instead of loading their state.
    """
    state = dict(stored)
    state.setdefault("digests", [])
    state.setdefault("last_move", None)
    return state


def _upgrade_param_groups(built_count: int, added: Sequence[Any]) -> dict[str, Any]:
    """Convert an older checkpoint's record of an optimizer's `param_groups` to the current format.

    The result is the state of a `ParamGroupTracker`, which restores the user's changes to those
    groups. The older checkpoint lists only the groups that were `added` after the optimizer was
    built with `built_count` groups.
    """
    return {
        "origins": [*range(built_count), *[None] * len(added)],
        "members": [*[None] * built_count, *added],
        "built": None,
        "set_in_on_start": False,
    }


def _move_means_to_aggregator(shares: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge an older checkpoint's per-rank metric means into one state for the metric aggregator.

    The means are removed from `shares`, the ranks' metric states. The model outputs that they came
    from were not saved. So for the rest of that epoch, metric functions are averaged over
    microbatches, as in the older release.
    """
    numbers: dict[str, ExactMean] = {}
    for share in shares:
        for name, (total, weight) in share.pop("means", {}).items():
            mean = ExactMean.of_sums(float(total), float(weight))
            numbers[name] = numbers.get(name, ExactMean()).merged(mean)
    return {"numbers": numbers, "plain_means": bool(numbers)}
