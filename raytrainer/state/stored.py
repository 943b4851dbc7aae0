"""The state's parts under the keys that checkpoints have, and whether a saved one fits."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from raytrainer.checkpoint import snapshot
from raytrainer.checkpoint.store import StoredCheckpoint, files_of, manifest_of
from raytrainer.errors import ConfigError
from raytrainer.state.model import check_fit
from raytrainer.state.position import Position
from raytrainer.state.train_state import Captured, TrainState
from raytrainer.storage.files import Data

# What a checkpoint lacks that the first release wrote.
_ADDED: Captured = {"agenda": {"owed": [], "ages": {}}, "last_step": {}, "gradients": {}}


def encode(
    state: TrainState, captured: Captured, trainable_only: bool
) -> tuple[dict[str, Data], dict[str, Any]]:
    """A checkpoint's files, and what its manifest says of it."""
    stored, at = dict(captured), state.position
    raw, tallies = stored.pop("weights"), stored.pop("tally")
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
        "raw": {name: raw[name] for name in stored["ema"]},
    }
    del stored["history"]
    left_out = _never_trained(state) if trainable_only else set()
    weights = {k: v for k, v in state.ema.averaged(raw).items() if k not in left_out}
    about = {
        "step": at.step,
        "epoch": at.last_epoch,
        "epochs_done": at.epoch,
        "progress": at.progress,
        "metrics": dict(state.history.row_at(at.step)),
        "left_out": sorted(left_out),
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
    where = str(files_of(checkpoint))
    check_fit(state.model, weights, manifest_of(checkpoint)["left_out"], where)
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    raw = {id(parameters[name]): value for name, value in stored.pop("raw").items()}
    weights |= {name: raw[id(p)] for name, p in parameters.items() if id(p) in raw}
    guards, streams = dict(stored["position"]), stored.pop("streams")
    first, *others = stored.pop("shares")
    by_optimizer = enumerate(stored["parameter_states"])
    captured = _ADDED | stored
    captured |= {
        "weights": weights,
        "position": {field.name: guards.pop(field.name) for field in fields(Position)},
        "guards": guards,
        "parameter_states": {(n, k): v for n, states in by_optimizer for k, v in states.items()},
        "strategy": [stored["strategy"]],
        "tally": [[first, *captured.pop("inherited")], *([share] for share in others)],
    }
    captured.setdefault("bookmarks", {n: {"position": each} for n, each in enumerate(streams)})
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


def _never_trained(state: TrainState) -> set[str]:
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    trained = {id(parameters[name]) for name in state.ever_trained}
    return {name for name, parameter in parameters.items() if id(parameter) not in trained}
