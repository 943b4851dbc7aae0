"""Keeps context and tensor peers in step, so that an error on one of them hangs nobody.

Peers run the same code on the same microbatches, and so need the same collectives. Before each,
they compare what they are about to do, in a round on their hosts. A peer that has raised says
instead that it has left the user's code, and the others then leave it too. To all other ranks, a
set of peers therefore behaves like one rank.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from raytrainer.distributed import step_status
from raytrainer.distributed.process_group import GroupBrokenError, ProcessGroup
from raytrainer.distributed.step_status import RankStatus
from raytrainer.errors import ConfigError

_SAME_ON_ALL_PEERS = (
    "They must all run the same code on the same samples: do not branch on context().rank in a "
    "step, and take its random numbers and those of the data from torch, NumPy or random."
)


class PeerMismatchError(GroupBrokenError):
    """Signals that a peer is not about to run the same collective, usually since it has raised.

    The code that runs the user's step catches it, and then calls `PeerSync.sync_exit`.

    Attributes:
        own_error: What this peer's step function has raised, if the others' have not.
    """

    own_error: Exception | None = None


@contextlib.contextmanager
def raising_own_errors() -> Iterator[None]:
    """Turn a `PeerMismatchError` back into this peer's own error, if it carries one."""
    try:
        yield
    except PeerMismatchError as mismatch:
        if mismatch.own_error is None:
            raise
        error = mismatch.own_error
    else:
        return
    raise error


def different_paths_error() -> ConfigError:
    """Return the error for peers that have needed different collectives, although none raised."""
    return ConfigError(
        "The workers that share a sequence or a layer have taken different paths through the step. "
        + _SAME_ON_ALL_PEERS
    )


def different_losses_error() -> ConfigError:
    """Return the error for a step in which peers have computed different losses."""
    return ConfigError(
        "The workers that share a sequence or a layer have got different losses. "
        f"{_SAME_ON_ALL_PEERS} Each has only a part of every gradient, so the loss "
        "cannot be computed from one."
    )


class PeerExit(IntEnum):
    """Lists the points at which peers wait for each other after the user's code."""

    MICROBATCH = auto()
    PASSES = auto()  # The end of a step's forward and backward passes, or of an evaluation's.


class _Announcement(NamedTuple):
    """Holds the distinct things that one or more peers are about to do, and their flags."""

    intents: frozenset[Hashable]
    flags: int

    def merge(self, higher: _Announcement) -> _Announcement:
        """Return the announcements of these peers together with some higher ones."""
        return _Announcement(self.intents | higher.intents, self.flags | higher.flags)


class PeerSync:
    """Matches the collectives of a set of peers. With a single peer, every method returns at once.

    Attributes:
        is_active: Whether all peers are running the same code, so that the model may be split.
        has_mismatch: Whether `sync_intent` has raised since the last `sync_exit`.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self.is_active, self.has_mismatch = group, False, False

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        """Mark a block that all peers enter. It must end with `sync_exit(PeerExit.PASSES)`."""
        self.is_active = True
        try:
            yield
        finally:
            self.is_active = False

    def sync_intent(self, intent: Hashable, flags: int = 0) -> int:
        """Raise `PeerMismatchError` unless all peers are about to do `intent`, such as a gather.

        Return the union of the peers' `flags`. Outside `activated`, this checks nothing.
        """
        if not self.is_active:
            return flags
        if not self.has_mismatch:
            merged = self._announce(intent, flags)
            if len(merged.intents) == 1:
                return merged.flags
            self.has_mismatch = True
        raise PeerMismatchError("A context or tensor peer has left the step")

    def sync_error(self, error: Exception) -> None:
        """Raise `PeerMismatchError` unless the step function has raised alike on all peers.

        Code that tries the step, as the loss probe does, may go on only after such an error.
        """
        try:
            self.sync_intent(("an error", type(error).__name__))
        except PeerMismatchError as mismatch:
            mismatch.own_error = error
            raise

    def sync_exit(self, point: PeerExit, flags: int) -> int:
        """Wait until all peers have reached `point` or a later one, and return their joint flags.

        Peers that are still in the user's code get a `PeerMismatchError` at their next collective.
        The flags then include `PEERS_DIFFER`.
        """
        flags |= step_status.PEERS_DIFFER if self.has_mismatch else 0
        while self._group.size > 1:
            merged = self._announce(point, flags)
            flags = merged.flags
            if all(isinstance(intent, PeerExit) and intent >= point for intent in merged.intents):
                break
        self.has_mismatch = False
        return flags

    def all_reduce_status(self, local: RankStatus, tolerance: float) -> RankStatus:
        """Return the status of this set of peers, in which their loss and samples count once.

        It has the flag `PEERS_DIFFER` if their data differs, or their losses by more than the
        relative `tolerance`.
        """
        if self._group.size == 1:
            return local

        def merge(lower: RankStatus, higher: RankStatus) -> RankStatus:
            are_alike = (lower.weight, lower.fingerprint) == (higher.weight, higher.fingerprint)
            if math.isfinite(lower.loss) or math.isfinite(higher.loss):
                are_alike &= math.isclose(lower.loss, higher.loss, rel_tol=tolerance)
            flags = lower.flags | higher.flags | (0 if are_alike else step_status.PEERS_DIFFER)
            report = step_status.merge_optional(lower.report, higher.report)
            return lower._replace(flags=flags, report=report)

        if self._group.rank and local.report is not None:
            local = local._replace(report=local.report.without_step())
        return self._group.all_reduce_object(local, merge)

    def _announce(self, intent: Hashable, flags: int) -> _Announcement:
        """Tell the peers what this one does next, and return what all do. This is a collective."""
        return self._group.all_reduce_object(
            _Announcement(frozenset([intent]), flags), _Announcement.merge
        )
