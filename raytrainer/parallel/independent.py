"""For a strategy that does not share gradients: each worker updates from its own samples."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import nn

from raytrainer.parallel import vote as flags
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.parallel.sums import Sums
from raytrainer.parallel.vote import Ballot, Vote


class Independent(Parallelism):
    def _filled(self, ballot: Ballot) -> Ballot:
        # No sum would show the others that this worker's gradient is not finite.
        if ballot.weight and not math.isfinite(self._norm or 0.0):
            ballot = ballot._replace(flags=ballot.flags | flags.NONFINITE)
        return super()._filled(ballot)

    def _make_sums(self, trained: Sequence[nn.Parameter]) -> Sums:
        return Sums(trained, self.group)

    def _weight_in_sums(self, vote: Vote) -> float:
        return vote.ballots[self.group.rank].weight or 1.0
