"""Keeps the collectives in a user's step function from hanging, under `Learner(lockstep=True)`.

It checks that all ranks call the function, and backpropagate its loss, equally often.

Over Gloo these checks use the default process group, as the user's code does. A rank that fails can
therefore free the others, wherever they wait, by ending that group.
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

_MAX_MICROBATCHES = 1 << 24


def check_loader(loader: StepLoader, splitter: BatchSplitter) -> None:
    """Raise if the loader's batch sizes would give the ranks unequal numbers of microbatches.

    This runs before the first step, so it covers only the batch sizes that are known in advance.
    """
    for lengths in loader.known_batch_lengths(splitter):
        counts = [
            len(replace(splitter, rank=rank).spans(lengths)) for rank in range(splitter.world_size)
        ]
        check_counts(loader.name, counts)


def sync_microbatch_counts(
    group: ProcessGroup,
    name: str,
    halt: bool,
    microbatches: Sequence[Microbatch],
    event_buffer: EventBuffer,
) -> bool:
    """Raise unless all ranks have equally many microbatches in this step. This is a collective.

    If any rank passes `halt=True`, the check is skipped and all ranks return True, to stop
    together.
    """
    sizes = [microbatch.samples for microbatch in microbatches if microbatch.samples]
    by_rank = _all_gather_int(group, -1 if halt else sum(sizes) * _MAX_MICROBATCHES + len(sizes))
    if -1 in by_rank:
        return True
    samples, counts = zip(*(divmod(packed, _MAX_MICROBATCHES) for packed in by_rank), strict=True)
    check_counts(name, counts)
    if len(set(samples)) > 1:
        event_buffer.hint_failure(
            f"The workers' microbatches of {name} were uneven, with {list(samples)} samples. A "
            "collective in the step, such as all_gather, needs the same shape on every worker: "
            "pad it, or set drop_last=True with a batch size that the workers divide."
        )
        _all_gather_int(group, 0)  # No worker may crash before the driver can know why.
    return False


def sync_left_out(group: ProcessGroup, left_out: bool) -> None:
    """Raise if the step function has skipped its microbatch on some ranks but not on all.

    The other ranks' backward passes could otherwise hang in a collective of the user's.
    """
    if len(set(_all_gather_int(group, left_out))) > 1:
        raise ConfigError(
            "Under lockstep, a microbatch must be left out on all workers or on none. Instead "
            "of None or weight=0, return a loss multiplied by zero."
        )


def _all_gather_int(group: ProcessGroup, value: int) -> list[int]:
    """All-gather one integer without using NCCL.

    NCCL would wait for the device, and would give garbage after an abort.
    """
    if not default_group.uses_nccl():
        return default_group.all_gather_int(value)
    return [value] * group.size if group.all_reduce_equal(value) else group.all_gather_object(value)


def check_counts(name: str, counts: Sequence[int]) -> None:
    """Raise a `ConfigError` unless all ranks have the same number of microbatches."""
    if len(set(counts)) > 1:
        raise ConfigError(
            f"lockstep needs equally many microbatches on every worker, but a step of {name} gives "
            f"them {list(counts)}. Set drop_last=True with a batch size that every worker gets "
            "a share of, or give all Shards the same length."
        )
