"""What follows from a vote. It is pure, so all workers take the same branch."""

from __future__ import annotations

from enum import Enum, auto

from raytrainer.parallel import vote as flags
from raytrainer.parallel.vote import StepStatus


class StepDecision(Enum):
    WHOLE = auto()  # Every worker has done its part of a step.
    HALT = auto()  # One has failed, or was asked to stop before it began.
    RELAYOUT = auto()
    OUT_OF_MEMORY = auto()
    TOO_SMALL = auto()
    AGAIN = auto()
    REPLAN = auto()
    DISAGREEMENT = auto()  # They should have read the same data, and have not.
    NO_DATA = auto()


def decide(vote: StepStatus, *, same_data: bool) -> StepDecision:
    if vote.flags & flags.HALT:
        return StepDecision.HALT
    if vote.flags & flags.RELAYOUT:
        return StepDecision.RELAYOUT
    if vote.flags & flags.OUT_OF_MEMORY:
        return StepDecision.OUT_OF_MEMORY
    if vote.flags & flags.TOO_SMALL:
        return StepDecision.TOO_SMALL
    if vote.flags & flags.REPLAN:
        return StepDecision.REPLAN
    if vote.flags & flags.AGAIN:
        return StepDecision.AGAIN
    if same_data and not vote.agreed:
        return StepDecision.DISAGREEMENT
    return StepDecision.WHOLE if vote.flags & flags.DATA else StepDecision.NO_DATA
