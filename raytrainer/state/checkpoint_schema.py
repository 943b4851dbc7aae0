"""Maps the parts of `TrainState` to a checkpoint's keys and back, and checks that one fits."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from raytrainer.checkpoint.contents import CheckpointContents, is_plain
from raytrainer.checkpoint.migrate import upgrade_manifest, upgrade_state
from raytrainer.data.resume.loader_state import LoaderState
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.strategy import optimized
from raytrainer.errors import ConfigError
from raytrainer.model.build import own_names, plain_name, versions
from raytrainer.model.load import all_reduce_signatures, fitted, other_base
from raytrainer.optim.container import ParameterStates
from raytrainer.optim.ema import tensors_by_name
from raytrainer.progress import Progress
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import TensorShard
from raytrainer.state.stateful import VERSIONS
from raytrainer.state.train_state import StateDict, TrainState
from raytrainer.state.worker_state import workers_of


def data_identity(state: TrainState) -> dict[str, Any]:
    """Return the facts that a place within the data means nothing without."""
    loader = state.feed
    return {"seed": state.seed, "data length": loader.num_samples, "batch size": loader.batch_size}


def encode(state: TrainState, parallel: DataParallel, stored: StateDict) -> CheckpointContents:
    """Return what this rank adds to a checkpoint, by reference. This is a collective.

    Each rank gives its shards and the optimizer states that it saves. Rank 0 gives all the rest,
    from the gathered state in `stored`.
    """
    sharding, first = state.sharding, parallel.mesh.world.rank == 0
    by_optimizer: list[dict[str, Any]] = [{} for _ in state.optimization.optimizers]
    for (number, name), value in ParameterStates(state.optimization, parallel).state_dict().items():
        by_optimizer[number][name] = value
    own = CheckpointContents({}, {"parameter_states": by_optimizer}, {}, "")
    exports = state.exports.broadcast(parallel.mesh.world)
    if not (first or sharding.is_split):
        return own
    named = dict(state.model.named_parameters(remove_duplicate=False))
    exported = set(exports.get("adapter", {}).values())
    left_out = {name: mark for name, mark in _as_built(state).items() if name not in exported}

    if left_out and not exported:  # from_pretrained would fill the gaps with random numbers.
        exports = {}

    def held(values: Mapping[str, Any]) -> dict[str, Any]:
        marked = sharding.mark_all(values).items()
        return {
            k: v
            for k, v in marked
            if first or (type(v) is TensorShard and parallel.saves(named[k]))
        }

    names, raw = state.optimization.names, state.model.state_dict()
    modal = [names.get(id(parameter)) for parameter in optimized(state.optimization.modal)]
    weights = {
        plain_name(name): value
        for name, value in held(state.weights.published_state_dict()).items()
    }
    own.weights = {name: value for name, value in weights.items() if name not in left_out}
    own.state |= {
        "raw": held({name: raw[name] for name in (*state.ema.averages, *modal) if name in raw}),
        "ema": held(state.ema.averages),
        "gradients": held(stored.get("gradients", state.gradients.state_dict())),
    }
    if first:
        own.state = _rest(stored) | own.state | {"exports": exports}
        own.about, own.history = _about(state, own.weights, left_out), state.history.encoded()
    return own


def _rest(captured: StateDict) -> dict[str, Any]:
    tallies = captured["tally"]
    stored = {
        k: v for k, v in captured.items() if k not in ("weights", "tally", "history", "guards")
    }
    return stored | {
        "position": captured["position"] | captured["guards"],
        "strategy": captured["strategy"][0],
        "shares": [shares[0] for shares in tallies],
        "inherited": [share for shares in tallies for share in shares[1:]],
    }


def _about(state: TrainState, weights: dict[str, Any], left_out: dict[str, Any]) -> dict[str, Any]:
    at = state.position
    return {
        "step": at.step,
        "epoch": at.last_epoch,
        "epochs_done": at.epoch,
        "progress": at.progress,
        "metrics": dict(state.history.row_at(at.step)),
        "left_out": sorted(left_out),
        "left_out_sums": left_out,
        "versions": versions(state.model),
        "other_weights": not all(map(is_plain, weights.values())),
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
    """What `state` can restore. It is refused if this code would not continue it exactly.

    With `adapts`, another seed, data length or batch size begins the epoch again instead.

    Call it while the model is not split, and `check_base` once it is filled.
    """
    manifest, where = upgrade_manifest(contents.about), contents.where
    weights = fitted(state.sharding, contents)
    stored = upgrade_state(contents.state, [phase.name for phase in state.phases.each], warn)
    if contents.history is not None:
        stored["history"] = nested_state.unpack(json.loads(contents.history), {})
    _rename(stored, own_names(state.model))
    tensors = tensors_by_name(state.model)
    raw = {id(tensors[name]): value for name, value in stored.pop("raw").items()}
    weights |= {name: raw[id(each)] for name, each in tensors.items() if id(each) in raw}
    guards = dict(stored["position"])
    first, *others = stored.pop("shares")
    by_optimizer = enumerate(stored["parameter_states"])
    inherited = stored.pop("inherited")
    captured: StateDict = dict(stored)
    captured |= {
        "weights": weights | {VERSIONS: manifest["versions"]},
        "position": {field.name: guards.pop(field.name) for field in fields(Progress)},
        "guards": guards,
        "parameter_states": {(n, k): v for n, states in by_optimizer for k, v in states.items()},
        "strategy": [stored["strategy"]],
        "tally": [[first, *inherited], *([share] for share in others)],
    }
    if branch:
        captured["bookmarks"] = {n: b | {"branch": True} for n, b in captured["bookmarks"].items()}
        captured["effects"] = {"phases": {}, "measured": None}  # A branch must train for itself.
    if adapts and captured["data"] != data_identity(state):
        new_data, captured["data"] = True, data_identity(state)
    if new_data:
        _forget_data(captured)
    elif not state.feed.can_resume_mid_epoch(
        LoaderState.from_state_dict(captured["bookmarks"].get(0, {}))
    ):
        _restart_epoch(captured)
    _check_data(state, captured, where, workers, branch)
    return captured


def check_base(state: TrainState, about: dict[str, Any], where: str) -> None:
    """All call this."""
    base = state.weights.base or all_reduce_signatures(state.sharding, about["left_out"])
    if text := other_base(base, about, where):
        raise ConfigError(f"Cannot resume: {text}")


def check_worker_state(state: TrainState, saved: StateDict, where: str, workers: int) -> None:
    """Refuse to go on within an epoch if the ranks' own states would be lost."""
    at, had = Progress(**saved["position"]), workers_of(saved["worker_state"])
    if at.batches and not at.trained and had not in (None, workers):
        raise ConfigError(
            f"Cannot resume {where} within an epoch on {workers} workers: it holds a "
            f"context().state for each of {had}. Finish the epoch on that many."
        )


def _restart_epoch(captured: StateDict) -> None:
    """An epoch that was broken off has not ended, so the new one takes its number."""
    at = Progress(**captured["position"])
    if not at.trained:
        at.restart_epoch()
        captured |= {"tally": [], "last_step": captured["last_step"] | {"train_values": None}}
        captured["ledger"] = {}
        captured["phases"] = captured["phases"] | {"losses": {}}
        captured["position"] = at.state_dict()


def _forget_data(captured: StateDict) -> None:
    _restart_epoch(captured)
    at = Progress(**captured["position"])
    at.learnt_steps = None
    captured["position"] = at.state_dict()
    captured["bookmarks"] = {0: {"origin": at.epoch + at.trained}}


def _check_data(
    state: TrainState, saved: StateDict, where: str, workers: int, branch: bool
) -> None:
    at, now = Progress(**saved["position"]), data_identity(state)
    within_epoch = at.batches > 0 and not at.trained
    for name, was in saved["data"].items():
        if was != now[name] and (name == "seed" or within_epoch or not branch):
            raise ConfigError(
                f"Cannot resume {where}: its {name} was {was}, and is now {now[name]}. Put it "
                "back, or start a run under another name. With resume_from, the data and the "
                "batch size may change at the end of an epoch, or anywhere with new_data=True."
            )
    bound = within_epoch and state.feed.is_presharded
    if bound and saved["workers"] != workers:
        raise ConfigError(
            f"Cannot resume {where} within an epoch on {workers} workers: its Shards were "
            f"split for {saved['workers']}. Finish the epoch on that many."
        )


def _rename(stored: StateDict, own: Callable[[str], str]) -> None:
    """Give the parameters this model's names."""
    for part in ("raw", "ema", "gradients", "arrival"):
        stored[part] = {own(name): value for name, value in stored[part].items()}
    stored["ever_trained"] = list(map(own, stored["ever_trained"]))


def _as_built(state: TrainState) -> dict[str, Any]:
    """The signatures of the weights to leave out. The user's own code may move a frozen one."""
    if state.weights.base is None:
        return {}
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    trained = {id(parameters[name]) for name in state.ever_trained if name in parameters}
    frozen = {plain_name(name) for name, p in parameters.items() if id(p) not in trained}
    return {
        k: v
        for k, v in all_reduce_signatures(state.sharding, frozen).items()
        if state.weights.base.get(k) == v
    }
