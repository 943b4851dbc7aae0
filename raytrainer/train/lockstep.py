"""Guards that keep a step's own collectives from hanging.

Over Gloo they use the default group too. So a worker that fails frees the others, wherever they
wait, by ending that group.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from raytrainer.data.loader import Microbatch, StepLoader
from raytrainer.data.microbatch import BatchSplitter
from raytrainer.distributed import default_group
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.tracking.event_buffer import EventBuffer

_MOST_PIECES = 1 << 24


def check_feed(feed: StepLoader, cut: BatchSplitter) -> None:
    """Refuse before the first step what would otherwise fail at the end of the epoch."""
    for lengths in feed.known_batch_lengths(cut):
        counts = [len(replace(cut, rank=rank).spans(lengths)) for rank in range(cut.world_size)]
        check_counts(feed.name, counts)


def sync_microbatch_counts(
    group: ProcessGroup, name: str, halt: bool, pieces: Sequence[Microbatch], outbox: EventBuffer
) -> bool:
    """Before a window. Returns whether any worker is to `halt`, in which case all do."""
    sizes = [piece.samples for piece in pieces if piece.samples]
    told = _all_gather_int(group, -1 if halt else sum(sizes) * _MOST_PIECES + len(sizes))
    if -1 in told:
        return True
    samples, counts = zip(*(divmod(each, _MOST_PIECES) for each in told), strict=True)
    check_counts(name, counts)
    if len(set(samples)) > 1:
        outbox.hint_failure(
            f"The workers' pieces of {name} were uneven, with {list(samples)} samples. A "
            "collective in the step, such as all_gather, needs the same shape on every worker: "
            "pad it, or set drop_last=True with a batch size that the workers divide."
        )
        _all_gather_int(group, 0)  # No worker may crash before the driver can know why.
    return False


def sync_left_out(group: ProcessGroup, left_out: bool) -> None:
    """Before a backward pass, which may hold collectives too."""
    if len(set(_all_gather_int(group, left_out))) > 1:
        raise ConfigError(
            "Under lockstep, a piece must be left out on all workers or on none. Instead of "
            "None or weight=0, return a loss multiplied by zero."
        )


def _all_gather_int(group: ProcessGroup, value: int) -> list[int]:
    """Never through NCCL, where it would wait for the device, and be garbage after an abort."""
    return (
        group.all_gather_object(value)
        if default_group.uses_nccl()
        else default_group.all_gather_int(value)
    )


def check_counts(name: str, counts: Sequence[int]) -> None:
    if len(set(counts)) > 1:
        raise ConfigError(
            f"lockstep needs equally many pieces on every worker, but a step of {name} gives "
            f"them {list(counts)}. Set drop_last=True with a batch size that every worker gets "
            "a share of, or give all Shards the same length."
        )
