"""All that a training changes, as one worker holds it; and its copy that any group can take on."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict
from typing import Any

from torch import nn

from raytrainer.checkpoint import codec
from raytrainer.control.monitor import Row
from raytrainer.engine.ema import Ema
from raytrainer.engine.model import check_fit
from raytrainer.engine.optimization import Optimization
from raytrainer.engine.position import Position, power_of_two
from raytrainer.engine.site import Site
from raytrainer.engine.strategy import Owned, Peers, make_strategy
from raytrainer.errors import ConfigError
from raytrainer.metrics.tally import Tally, for_split

State = dict[str, Any]


class Replica:
    def __init__(self, site: Site) -> None:
        self.site = site
        plan, learner = site.plan, site.learner
        self.feed = site.feeds["train"]
        nominal = (self.feed.batch_size or 1) * learner.grad_accumulation
        self.position = Position(ref=power_of_two(nominal))
        self.history: list[Row] = site.context.history
        self.stream: Any = None  # The train data's own position, if it has one.
        self.strategy = make_strategy(plan.strategy)
        self.tally = Tally(for_split(plan.metrics, "train"), site.device)
        self.ema = Ema(site.model, learner.ema) if learner.ema else None
        self.ever_trained: set[str] = set()
        self._coded_switches: dict[str, bool] = {}
        site.model.train()
        self._build_optimization()
        for number, callback in enumerate(plan.callbacks):
            codec.pack(callback.state_dict(), f"callbacks[{number}].state_dict()")

    @property
    def epoch_steps(self) -> int | None:
        """Steps in an epoch, where the data tells."""
        batches = self.feed.batches
        return None if batches is None else -(-batches // self.site.learner.grad_accumulation)

    def total_steps(self, per_epoch: int | None) -> int | None:
        plan, at = self.site.plan, self.position
        totals = [plan.max_steps]
        if plan.epochs is not None and per_epoch is not None:
            totals.append(at.step - at.epoch_steps + max(plan.epochs - at.epoch, 0) * per_epoch)
        return min((total for total in totals if total is not None), default=None)

    @property
    def run_total(self) -> int | None:
        """The run's steps, as far as they are known or have been learnt."""
        return self.total_steps(self.epoch_steps or self.position.learnt_steps)

    def peers(self) -> Peers:
        site = self.site
        return Peers(site.group, site.model, self.optimization.optimizers, site.context.step)

    def agree(self) -> None:
        self.strategy.agree(self.peers())

    def owns(self, parameter: nn.Parameter) -> bool:
        if not isinstance(self.strategy, Owned):
            return True
        owners = self.strategy.owners(self.optimization.optimizers)
        return owners.get(id(parameter), 0) == self.site.group.rank

    def begin(self, saved: State | None) -> None:
        """Once the group is there, and any saved state has been restored."""
        if saved is None:
            self._assign_owners()
        self.site.context.epoch = self.position.epoch + 1
        self.site.context.step = self.position.step
        self.call_back("on_start")
        self._coded_switches = self._switches()
        if saved is not None:
            # What a callback or a loop has frozen or thawed holds, unless the code now differs.
            coded, current = saved["switches"]["coded"], saved["switches"]["current"]
            self._set_switches(
                {k: current[k] for k, on in self._coded_switches.items() if coded.get(k) == on}
            )

    def call_back(self, hook: str) -> None:
        for callback in self.site.plan.callbacks:
            try:
                getattr(callback, hook)(self.site.context)
            except Exception as error:
                self.site.fail(error)
                return

    def weights(self) -> dict[str, Any]:
        """The weights that are validated and published."""
        raw = self.site.model.state_dict()
        return self.ema.averaged(raw) if self.ema else raw

    def capture(self, *, everywhere: bool = False, current: bool = True) -> State:
        """The state, by reference, whole on worker 0 or on all. Every worker calls this.

        A worker that is not `current` is behind, and adds nothing to it.
        """
        site, group = self.site, self.site.group
        keep = everywhere or group.rank == 0
        states = self.optimization.parameter_states(self.owns)
        own = {
            "shares": self.tally.shares() if current else None,
            "stream": self.stream,
            "states": states if isinstance(self.strategy, Owned) else None,
        }
        parts = [group.share(own, rank, keep) for rank in range(group.size)]
        if not keep:
            return {}
        if isinstance(self.strategy, Owned):
            by_optimizer = zip(*(part["states"] for part in parts), strict=True)
            states = [{k: v for owned in each for k, v in owned.items()} for each in by_optimizer]
        shares = [part["shares"] for part in parts if part["shares"]]
        return {
            "weights": site.model.state_dict(),
            "position": asdict(self.position),
            "history": self.history,
            "data": self._identity(),
            "workers": group.size,
            "streams": [part["stream"] for part in parts[: None if self.feed.own_split else 1]],
            "shares": [held[0] for held in shares],
            "inherited": [share for held in shares for share in held[1:]],
            "optimization": self.optimization.state(),
            "parameter_states": states,
            "ema": self.ema.averages if self.ema else {},
            "ever_trained": sorted(self.ever_trained),
            "switches": {"coded": self._coded_switches, "current": self._switches()},
            "strategy": [type(self.strategy).__name__, self.strategy.state_dict()],
            "callbacks": [[type(c).__name__, c.state_dict()] for c in site.plan.callbacks],
            "micro": site.micro,
        }

    def check(self, saved: State, where: str, *, branch: bool) -> None:
        """Refuse state that this code would not continue exactly."""
        check_fit(self.site.model, saved["weights"], saved.get("left_out", []), where)
        at, now = Position(**saved["position"]), self._identity()
        within_epoch = at.batches > 0 and not at.trained
        for name, was in saved["data"].items():
            if was != now[name] and (name == "seed" or within_epoch or not branch):
                raise ConfigError(
                    f"Cannot resume {where}: its {name} was {was}, and is now {now[name]}. Put it "
                    "back, or start a run under another name. With resume_from, the data and the "
                    "batch size may change at the end of an epoch."
                )
        workers = self.site.group.size
        bound = within_epoch and self.feed.own_split and self.feed.resumable
        if bound and saved["workers"] != workers:
            raise ConfigError(
                f"Cannot resume {where} within an epoch on {workers} workers: its Shards were "
                f"split for {saved['workers']}. Finish the epoch on that many."
            )

    def restore(self, saved: State) -> None:
        site = self.site
        site.model.load_state_dict(saved["weights"], strict=False)
        self.position = at = Position(**saved["position"])
        self.history[:] = [dict(row) for row in saved["history"]]
        self.ever_trained = set(saved["ever_trained"])
        if site.learner.micro_batch_size == "auto":
            site.micro = saved["micro"]
        if self.ema:
            self.ema.load(saved["ema"])
        self._build_optimization()
        self._assign_owners()
        steps = at.updates if site.learner.schedule_every == "step" else at.epoch
        states = saved["parameter_states"]
        for change in self.optimization.load(saved["optimization"], states, steps, self.owns):
            site.outbox.note(change)
        if saved["strategy"][0] == type(self.strategy).__name__:
            self.strategy.load_state_dict(copy.deepcopy(saved["strategy"][1]))
        unclaimed = list(saved["callbacks"])
        for callback in site.plan.callbacks:  # By class, since the code may add or drop one.
            kinds = [kind for kind, _ in unclaimed]
            if (kind := type(callback).__name__) in kinds:
                callback.load_state_dict(copy.deepcopy(unclaimed.pop(kinds.index(kind))[1]))
        self.take_shares(saved)

    def take_shares(self, saved: State) -> None:
        """This worker's part of what was split among the workers that saved it."""
        rank, size = self.site.group.rank, self.site.group.size
        shares, streams = saved["shares"], saved["streams"]
        inherited = [*shares[size:], *saved["inherited"]] if rank == 0 else []
        self.tally.load(shares[rank] if rank < len(shares) else None, inherited)
        place = rank if self.feed.own_split else 0
        self.stream = streams[place] if place < len(streams) else None

    def _build_optimization(self) -> None:
        site = self.site
        self.optimization = Optimization(site.learner, site.model, self._schedule_length())
        optimizers = self.optimization.optimizers
        site.context.optimizer = optimizers if len(optimizers) > 1 else optimizers[0]

    def _schedule_length(self) -> int | None:
        per_epoch, at = self.epoch_steps, self.position
        steps = self.total_steps(per_epoch)
        if self.site.learner.schedule_every == "step":
            return steps
        if steps is None or per_epoch is None:
            return self.site.plan.epochs
        return at.epoch + math.ceil((steps - at.step + at.epoch_steps) / per_epoch)

    def _assign_owners(self) -> None:
        if isinstance(self.strategy, Owned):
            self.strategy.reset(self.site.group.size)
            self.optimization.disown(self.owns)

    def _identity(self) -> dict[str, Any]:
        return {
            "seed": self.site.plan.seed,
            "data length": self.feed.samples,
            "batch size": self.feed.batch_size,
        }

    def _switches(self) -> dict[str, bool]:
        model = self.site.model
        trained = {f"train {name}": p.requires_grad for name, p in model.named_parameters()}
        return trained | {f"mode {name}": module.training for name, module in model.named_modules()}

    def _set_switches(self, switches: dict[str, bool]) -> None:
        for name, parameter in self.site.model.named_parameters():
            parameter.requires_grad_(switches.get(f"train {name}", parameter.requires_grad))
        for name, module in self.site.model.named_modules():
            module.training = switches.get(f"mode {name}", module.training)
