"""A plain loop and raytrainer with `workers=0`, taking turns in one process."""

from workloads import Run

from contenders import by_hand, with_raytrainer


def train(runs):
    for run in (Run(**run) for run in runs):
        if run.contender == "plain":
            by_hand.alone(run)
        else:
            with_raytrainer.fit(run, workers=0)
