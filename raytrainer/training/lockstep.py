"""Guards that keep a step's own collectives from hanging.

They use the default group too. So a worker that fails frees the others, wherever they wait, by
ending that group.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from raytrainer.comm import default_group
from raytrainer.data.cutting import Cut
from raytrainer.data.feed import Feed
from raytrainer.errors import ConfigError


def check_feed(feed: Feed, cut: Cut) -> None:
    """Refuse before the first step what would otherwise fail at the end of the epoch."""
    for lengths in feed.known_batches(cut):
        counts = [len(replace(cut, rank=rank).spans(lengths)) for rank in range(cut.size)]
        _check_counts(feed.name, counts)


def agree(name: str, halt: bool, pieces: int) -> bool:
    """Before a window. Returns whether any worker is to `halt`, in which case all do."""
    counts = default_group.gather(-1 if halt else pieces)
    if -1 not in counts:
        _check_counts(name, counts)
    return -1 in counts


def check_all_or_none(left_out: bool) -> None:
    """Before a backward pass, which may hold collectives too."""
    if len(set(default_group.gather(left_out))) > 1:
        raise ConfigError(
            "Under lockstep, a piece must be left out on all workers or on none. Instead of "
            "None or weight=0, return a loss multiplied by zero."
        )


def _check_counts(name: str, counts: Sequence[int]) -> None:
    if len(set(counts)) > 1:
        raise ConfigError(
            f"lockstep needs equally many pieces on every worker, but a step of {name} gives "
            f"them {list(counts)}. Set drop_last=True with a batch size that every worker gets "
            "a share of, or give all Shards the same length."
        )
