"""The state's parts under the keys that checkpoints have, and whether a saved one fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from raytrainer.checkpoint import snapshot
from raytrainer.checkpoint.store import StoredCheckpoint, files_of, manifest_of
from raytrainer.errors import ConfigError
from raytrainer.parallel.strategy import optimized
from raytrainer.state.frozen import other_base, signatures
from raytrainer.state.model import check_fit, own_names, plain_name, versions
from raytrainer.state.parts import VERSIONS
from raytrainer.state.position import Position
from raytrainer.state.train_state import Captured, TrainState
from raytrainer.storage.files import Data

# What a checkpoint lacks that the first release wrote.
_ADDED: Captured = {
    "agenda": {"owed": [], "ages": {}},
    "last_step": {},
    "gradients": {},
    "callback_starts": {},
    "remembered": {},
    "arrival": {},
    "on_device": {},
}


def encode(state: TrainState, captured: Captured) -> tuple[dict[str, Data], dict[str, Any]]:
    """A checkpoint's files, and what its manifest says of it."""
    stored, at = dict(captured), state.position
    raw, tallies = stored.pop("weights"), stored.pop("tally")
    names = state.optimization.names
    modal = [names.get(id(parameter)) for parameter in optimized(state.optimization.modal)]
    by_optimizer: list[dict[str, Any]] = [{} for _ in state.optimization.optimizers]
    for (number, name), value in stored["parameter_states"].items():
        by_optimizer[number][name] = value
    stored |= {
        "position": stored["position"] | stored.pop("guards"),
        "parameter_states": by_optimizer,
        "strategy": stored["strategy"][0],
        "shares": [shares[0] for shares in tallies],
        "inherited": [share for shares in tallies for share in shares[1:]],
        "streams": [None] * stored["workers"],  # The first release reads this for "bookmarks".
        "raw": {name: raw[name] for name in (*stored["ema"], *modal) if name in raw},
    }
    del stored["history"]
    left_out = _as_built(state)
    weights = {
        plain_name(k): v for k, v in state.weights().items() if plain_name(k) not in left_out
    }
    about = {
        "step": at.step,
        "epoch": at.last_epoch,
        "epochs_done": at.epoch,
        "progress": at.progress,
        "metrics": dict(state.history.row_at(at.step)),
        "left_out": sorted(left_out),
        "left_out_sums": left_out,
        "versions": versions(state.model),
        "other_weights": not all(map(snapshot.is_plain, weights.values())),
    }
    return snapshot.encode(weights, stored, {"history": state.history.encoded()}), about


def decode(
    state: TrainState,
    checkpoint: StoredCheckpoint,
    workers: int,
    branch: bool,
    new_data: bool = False,
) -> Captured:
    """What `state` can restore. It is refused if this code would not continue it exactly."""
    weights, stored = snapshot.decode(checkpoint)
    where, manifest = str(files_of(checkpoint)), manifest_of(checkpoint)
    weights = _renamed(weights, stored, own_names(state.model))
    check_fit(state.model, weights, manifest, where)
    base = state.base or signatures(state.model, manifest["left_out"])
    if text := other_base(base, manifest, where):
        raise ConfigError(f"Cannot resume: {text}")
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    raw = {id(parameters[name]): value for name, value in stored.pop("raw").items()}
    weights |= {name: raw[id(p)] for name, p in parameters.items() if id(p) in raw}
    guards, streams = dict(stored["position"]), stored.pop("streams")
    first, *others = stored.pop("shares")
    by_optimizer = enumerate(stored["parameter_states"])
    captured = _ADDED | stored
    captured |= {
        "weights": weights | {VERSIONS: manifest.get("versions")},
        "position": {field.name: guards.pop(field.name) for field in fields(Position)},
        "guards": guards,
        "parameter_states": {(n, k): v for n, states in by_optimizer for k, v in states.items()},
        "strategy": [stored["strategy"]],
        "tally": [[first, *captured.pop("inherited")], *([share] for share in others)],
    }
    captured.setdefault("bookmarks", {n: {"position": each} for n, each in enumerate(streams)})
    if branch:
        captured["bookmarks"] = {n: b | {"branch": True} for n, b in captured["bookmarks"].items()}
    if new_data:
        _forget_data(captured)
    _check_data(state, captured, where, workers, branch)
    return captured


def _forget_data(captured: Captured) -> None:
    """An epoch that was broken off has not ended, so the new one takes its number."""
    at = Position(**captured["position"])
    if not at.trained:
        at.restart_epoch()
        captured |= {"tally": [], "last_step": captured["last_step"] | {"train_values": None}}
    at.learnt_steps = None
    captured["position"] = at.state_dict()
    captured["bookmarks"] = {0: {"origin": at.epoch + at.trained}}


def _check_data(state: TrainState, saved: Captured, where: str, workers: int, branch: bool) -> None:
    at, now = Position(**saved["position"]), state.identity
    within_epoch = at.batches > 0 and not at.trained
    for name, was in saved["data"].items():
        if was != now[name] and (name == "seed" or within_epoch or not branch):
            raise ConfigError(
                f"Cannot resume {where}: its {name} was {was}, and is now {now[name]}. Put it "
                "back, or start a run under another name. With resume_from, the data and the "
                "batch size may change at the end of an epoch, or anywhere with new_data=True."
            )
    bound = within_epoch and state.feed.own_split and state.feed.resumable
    if bound and saved["workers"] != workers:
        raise ConfigError(
            f"Cannot resume {where} within an epoch on {workers} workers: its Shards were "
            f"split for {saved['workers']}. Finish the epoch on that many."
        )


def _renamed(
    weights: dict[str, Any], stored: Captured, own: Callable[[str], str]
) -> dict[str, Any]:
    """Give the parameters this model's names, in `stored` too."""
    for part in ("raw", "ema", "gradients", "arrival"):
        stored[part] = {own(name): value for name, value in stored.get(part, {}).items()}
    stored["ever_trained"] = list(map(own, stored["ever_trained"]))
    return {own(name): value for name, value in weights.items()}


def _as_built(state: TrainState) -> dict[str, Any]:
    """The signatures of the weights to leave out. The user's own code may move a frozen one."""
    if state.base is None:
        return {}
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    trained = {id(parameters[name]) for name in state.ever_trained if name in parameters}
    frozen = {plain_name(name) for name, p in parameters.items() if id(p) not in trained}
    return {k: v for k, v in signatures(state.model, frozen).items() if state.base.get(k) == v}
