"""For a strategy that does not share gradients: each worker updates from its own samples."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import nn

from raytrainer.parallel import vote as flags
from raytrainer.parallel.parallelism import DataParallel
from raytrainer.parallel.sums import GradReducer
from raytrainer.parallel.vote import RankStatus, StepStatus


class LocalGradients(DataParallel):
    def _filled(self, ballot: RankStatus) -> RankStatus:
        # No sum would show the others that this worker's gradient is not finite.
        if ballot.weight and not math.isfinite(self._norm or 0.0):
            ballot = ballot._replace(flags=ballot.flags | flags.NONFINITE)
        return super()._filled(ballot)

    def _make_sums(self, trained: Sequence[nn.Parameter]) -> GradReducer:
        return GradReducer(trained, self.group)

    def _weight_in_sums(self, vote: StepStatus) -> float:
        return vote.ballots[self.group.rank].weight or 1.0
