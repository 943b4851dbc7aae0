"""Brings the workers of a new group to one state: a survivor's, a checkpoint's or a fresh one."""

from __future__ import annotations

from dataclasses import dataclass

from raytrainer.engine.replica import Replica, State
from raytrainer.engine.saving import Saver


@dataclass
class Memory:
    """What a worker carries from its last group into the next."""

    workers: int = 0  # In that group; 0 if it has had no state yet.
    handover: State | None = None  # The whole state, gathered when the group parted on purpose.


def can_go_on(replica: Replica, memory: Memory) -> bool:
    """Whether the survivors' state is enough to go on from. Every worker calls this."""
    # A stream's own position, like a share of the optimizer, is lost with its worker.
    alone = not replica.strategy.replicated or (
        replica.feed.own_split and replica.stream is not None
    )
    standings = replica.site.group.gather((memory.workers, memory.handover is not None, alone))
    workers, handed_over, _ = standings[0]
    return bool(workers) and (handed_over or not any(alone for _, _, alone in standings))


def take_over(replica: Replica, saver: Saver, memory: Memory) -> None:
    """Go on from the state of worker 0. Workers that have it already keep theirs."""
    site, group = replica.site, replica.site.group
    progress = replica.position.progress if memory.workers else None
    standings = group.gather((progress, memory.workers, memory.handover is not None, saver.saved))
    lead, workers, handed_over, saved = standings[0]
    current = [standing[0] == lead for standing in standings]
    state = memory.handover
    if not handed_over:
        if sum(current) < workers and replica.position.epoch_steps and current[group.rank]:
            replica.position.partial = True
        state = None if all(current) else replica.capture(current=current[group.rank])
    if handed_over or not all(current):
        state = group.share(state, 0)
        if current[group.rank] and replica.strategy.replicated:
            replica.take_shares(state)
        else:
            replica.restore(state)
            replica.begin(state)
    saver.saved = site.on_first(saver.newest_progress)
    if saver.saved < saved:  # The old worker 0 did not live to finish writing.
        saver.save(replica)


def start(replica: Replica, saver: Saver) -> None:
    """Begin from storage, or from the model as it was built."""
    site, group = replica.site, replica.site.group
    loaded: list[State | None] = [None]

    def load() -> int:
        loaded[0] = saver.load(replica)
        return saver.newest_progress()

    saver.saved = site.on_first(load)
    state = group.share(loaded.pop(), 0)
    if state is None:
        site.take_first_model()
    else:
        replica.restore(state)
    replica.begin(state)
