"""Converts a `TrainState` to a checkpoint's contents and back.

It also checks that a run with the current model, data and workers can resume from a checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, fits_safetensors
from raytrainer.checkpoint.migrate import upgrade_manifest, upgrade_state
from raytrainer.data.resume.saved_position import LoaderState
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.errors import ConfigError
from raytrainer.model.build import module_versions, name_translator, plain_name
from raytrainer.model.load import all_reduce_signatures, base_mismatch, matched_weights
from raytrainer.optim.ema import tensors_by_name
from raytrainer.optim.parameter_states import ParameterStates
from raytrainer.progress import Progress
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import TensorShard
from raytrainer.state.parts import VERSIONS_KEY
from raytrainer.state.train_state import StateDict, TrainState
from raytrainer.state.worker_state import saved_world_size


def data_identity(state: TrainState) -> dict[str, Any]:
    """Return the run's seed, training data length, batch size and any batch limit, by name.

    A checkpoint's position in the training data is valid only while these are unchanged.
    """
    loader = state.loader
    limit = {"limit_train_batches": loader.max_batches} if loader.max_batches else {}
    sizes = {"data length": loader.num_samples, "batch size": loader.batch_size}
    return {"seed": state.seed, **sizes, **limit}


def encode(state: TrainState, parallel: DataParallel, stored: StateDict) -> CheckpointContents:
    """Return the weights and other training state that this rank must write to a checkpoint.

    This is a collective. Each rank contributes its shards and the optimizer states that it saves.
    Rank 0 contributes all the rest, from `stored`, the result of
    `DistributedState.gather_state_dict`. The tensors in the result are not copies, so further
    training changes them.
    """
    layout, is_rank0 = state.layout, parallel.mesh.world.rank == 0
    by_optimizer: list[dict[str, Any]] = [{} for _ in state.optimizers.optimizers]
    for (index, name), value in ParameterStates(state.optimizers, parallel).state_dict().items():
        by_optimizer[index][name] = value
    contents = CheckpointContents({}, {"parameter_states": by_optimizer}, {}, "")
    adapter = state.exports.broadcast_adapter(parallel.mesh.world)
    if not (is_rank0 or layout.is_sharded):
        return contents
    named = dict(state.model.named_parameters(remove_duplicate=False))
    exported = set(adapter.values())
    left_out = {
        name: signature
        for name, signature in _unchanged_signatures(state).items()
        if name not in exported
    }

    def select_local(values: Mapping[str, Any]) -> dict[str, Any]:
        wrapped = layout.wrap_all_shards(values).items()
        return {
            k: v
            for k, v in wrapped
            if is_rank0 or (type(v) is TensorShard and layout.holds_first_copy(named[k]))
        }

    names, raw = state.optimizers.parameter_names, state.model.state_dict()
    eval_mode_names = [
        names.get(id(parameter))
        for parameter in optimized_parameters(state.optimizers.with_eval_mode)
    ]
    weights = {
        plain_name(name): value
        for name, value in select_local(state.weights.published_state_dict()).items()
    }
    contents.weights = {name: value for name, value in weights.items() if name not in left_out}
    contents.state |= {
        "raw": select_local(
            {name: raw[name] for name in (*state.ema.averages, *eval_mode_names) if name in raw}
        ),
        "ema": select_local(state.ema.averages),
        "gradients": select_local(stored.get("gradients", state.gradients.state_dict())),
    }
    if is_rank0:
        # With a config, from_pretrained would fill the left-out weights with random numbers.
        files = state.exports.files(with_model=bool(exported or not left_out))
        exports = {"files": files, "adapter": adapter}
        contents.state = _encode_other_parts(stored) | contents.state | {"exports": exports}
        contents.manifest = _describe_checkpoint(state, contents.weights, left_out)
        contents.manifest["other_weights"] |= bool(stored["extra_state"])
        contents.history = state.history.to_json()
    return contents


def _encode_other_parts(gathered: StateDict) -> dict[str, Any]:
    """Convert the training state gathered from all ranks to the keys that a checkpoint uses.

    The weights and the metric history are left out, because they are stored separately.
    """
    metric_states = gathered["tally"]
    stored = {
        k: v for k, v in gathered.items() if k not in ("weights", "tally", "history", "guards")
    }
    return stored | {
        "position": gathered["position"] | gathered["guards"],
        "strategy": gathered["strategy"][0],
        "shares": [shares[0] for shares in metric_states],
        "inherited": [share for shares in metric_states for share in shares[1:]],
    }


def _describe_checkpoint(
    state: TrainState, weights: dict[str, Any], left_out: dict[str, Any]
) -> dict[str, Any]:
    """Return the manifest's description of a checkpoint: step, metrics and omitted weights."""
    progress = state.progress
    return {
        "step": progress.step,
        "epoch": progress.last_epoch,
        "epochs_done": progress.epoch,
        "progress": progress.change_count,
        "metrics": dict(state.history.row_at(progress.step)),
        "left_out": sorted(left_out),
        "left_out_sums": left_out,
        "versions": module_versions(state.model),
        "other_weights": not all(map(fits_safetensors, weights.values())),
    }


def decode(
    state: TrainState,
    contents: CheckpointContents,
    workers: int,
    warn: Callable[[str], None],
    branch: bool,
    new_data: bool = False,
    adapts: bool = False,
) -> StateDict:
    """Convert a checkpoint's contents to the state dict that `DistributedState` loads.

    Call this while the model is unsharded, and call `check_base_weights` once the weights are
    loaded. `branch` means that a new run starts from another run's checkpoint. With `new_data` the
    unfinished epoch restarts. With `adapts` the epoch restarts if the seed, the data length or the
    batch size has changed.

    Raises:
        ConfigError: The current model, data or workers cannot continue the checkpoint exactly.
    """
    manifest, where = upgrade_manifest(contents.manifest), contents.location
    weights = matched_weights(state.layout, contents)
    stored = upgrade_state(contents.state, [phase.name for phase in state.phases.definitions], warn)
    if contents.history is not None:
        stored["history"] = nested_state.unpack(json.loads(contents.history), {})
    _rename_parameters(stored, name_translator(state.model))
    tensors = tensors_by_name(state.model)
    raw = {id(tensors[name]): value for name, value in stored.pop("raw").items()}
    weights |= {name: raw[id(tensor)] for name, tensor in tensors.items() if id(tensor) in raw}
    guards = dict(stored["position"])
    first, *others = stored.pop("shares")
    by_optimizer = enumerate(stored["parameter_states"])
    inherited = stored.pop("inherited")
    gathered: StateDict = dict(stored)
    gathered |= {
        "weights": weights | {VERSIONS_KEY: manifest["versions"]},
        "position": {key: guards.pop(key) for key in state.progress.state_dict()},
        "guards": guards,
        "parameter_states": {(n, k): v for n, states in by_optimizer for k, v in states.items()},
        "strategy": [stored["strategy"]],
        "tally": [[first, *inherited], *([share] for share in others)],
    }
    if branch:
        gathered["bookmarks"] = {n: b | {"branch": True} for n, b in gathered["bookmarks"].items()}
        gathered["effects"] = {"phases": {}, "measured": None}  # A branch must train for itself.
    if adapts and gathered["data"] != data_identity(state):
        new_data, gathered["data"] = True, data_identity(state)
    if new_data:
        _forget_data(gathered)
    elif not state.loader.can_resume_mid_epoch(
        LoaderState.from_state_dict(gathered["bookmarks"].get(0, {}))
    ):
        _restart_epoch(gathered)
    _check_data(state, gathered, where, workers, branch)
    return gathered


def check_base_weights(state: TrainState, manifest: dict[str, Any], where: str) -> None:
    """Raise if the frozen weights that a checkpoint omits differ from the model's.

    This is a collective.
    """
    base = state.weights.base_signatures or all_reduce_signatures(
        state.layout, manifest["left_out"]
    )
    if text := base_mismatch(base, manifest, where):
        raise ConfigError(f"Cannot resume: {text}")


def check_worker_state(state: TrainState, saved: StateDict, where: str, workers: int) -> None:
    """Refuse to resume mid-epoch on another number of workers if `context().state` was saved.

    Each rank has its own `context().state` dict, which would be lost with another worker count.
    """
    progress, saved_workers = (
        Progress.from_state_dict(saved["position"]),
        saved_world_size(saved["worker_state"]),
    )
    if progress.batches and not progress.is_data_exhausted and saved_workers not in (None, workers):
        raise ConfigError(
            f"Cannot resume {where} within an epoch on {workers} workers: it holds a "
            f"context().state for each of {saved_workers}. Finish the epoch on that many."
        )


def _restart_epoch(gathered: StateDict) -> None:
    """Rewind a checkpoint's training state, in place, to the start of its unfinished epoch.

    The data position and the epoch's training metrics are reset, but the epoch number is not.
    """
    progress = Progress.from_state_dict(gathered["position"])
    if not progress.is_data_exhausted:
        progress.restart_epoch()
        gathered |= {"tally": [], "last_step": gathered["last_step"] | {"train_values": None}}
        gathered["ledger"] = {}
        gathered["phases"] = gathered["phases"] | {"losses": {}}
        gathered["position"] = progress.state_dict()


def _forget_data(gathered: StateDict) -> None:
    """Reset a loaded checkpoint's data position, so that training can go on with new data.

    The unfinished epoch restarts, and the loader states and the measured epoch length are dropped.
    """
    _restart_epoch(gathered)
    progress = Progress.from_state_dict(gathered["position"])
    progress.last_epoch_steps = None
    progress.hook_positions.pop("on_epoch_start", None)
    gathered["position"] = progress.state_dict()
    gathered["bookmarks"] = {0: {"origin": progress.epoch + progress.is_data_exhausted}}


def _check_data(
    state: TrainState, saved: StateDict, where: str, workers: int, branch: bool
) -> None:
    """Raise `ConfigError` if the training data cannot continue exactly from a checkpoint.

    It cannot if the seed, the data length or the batch size has changed. A new run that starts from
    another run's checkpoint (`branch`) may change the data length and the batch size between
    epochs. Data that divides itself among the ranks also needs the same number of `workers` to
    finish an epoch.
    """
    progress, current = Progress.from_state_dict(saved["position"]), data_identity(state)
    within_epoch = progress.batches > 0 and not progress.is_data_exhausted
    for name, saved_value in ({"limit_train_batches": None} | saved["data"]).items():
        if saved_value != (now := current.get(name)) and (
            name == "seed" or within_epoch or not branch
        ):
            raise ConfigError(
                f"Cannot resume {where}: its {name} was {saved_value}, and is now {now}. "
                "Put it back, or start a run under another name. With resume_from, the data and "
                "the batch size may change at the end of an epoch, or anywhere with new_data=True."
            )
    needs_same_workers = within_epoch and state.loader.is_presharded
    if needs_same_workers and saved["workers"] != workers:
        raise ConfigError(
            f"Cannot resume {where} within an epoch on {workers} workers: its Shards were "
            f"split for {saved['workers']}. Finish the epoch on that many."
        )


def _rename_parameters(stored: StateDict, to_model_name: Callable[[str], str]) -> None:
    """Replace the parameter names in a stored state with this model's names."""
    for part in ("raw", "ema", "gradients", "arrival"):
        stored[part] = {to_model_name(name): value for name, value in stored[part].items()}
    stored["ever_trained"] = list(map(to_model_name, stored["ever_trained"]))


def _unchanged_signatures(state: TrainState) -> dict[str, Any]:
    """Return the dtype and checksums of each frozen weight that a checkpoint may omit.

    A weight qualifies if it was never trained and still equals its value in the model as built. The
    comparison is needed because the user's code may change a frozen weight.
    """
    if state.weights.base_signatures is None:
        return {}
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    trained = {id(parameters[name]) for name in state.ever_trained if name in parameters}
    frozen = {plain_name(name) for name, p in parameters.items() if id(p) not in trained}
    return {
        k: v
        for k, v in all_reduce_signatures(state.layout, frozen).items()
        if state.weights.base_signatures.get(k) == v
    }
