"""One generation of an `evaluate` or a `predict`."""

from __future__ import annotations

from functools import partial

from raytrainer.checkpoint.store import open_checkpoint
from raytrainer.control.coordinator import Request, Stop
from raytrainer.metrics.tally import Computed
from raytrainer.parallel.parallelism import take_first_model
from raytrainer.record.events import SplitEnded
from raytrainer.state.filling import fill
from raytrainer.state.model import put
from raytrainer.training.evaluation import Evaluator, Predictions
from raytrainer.training.meeting import RegroupError, ask
from raytrainer.worker.build import Build
from raytrainer.worker.job import Finished


def take_weights(build: Build, evaluator: Evaluator) -> None:
    faults, link = evaluator.faults, evaluator.link
    if (start := build.job.start_from) is not None:
        faults.on_first(lambda: fill(build.model, open_checkpoint(link.reach(start))))
        weights = evaluator.group.spread(build.model.state_dict(), 0)
        if evaluator.group.rank != 0:
            put(build.model, weights)
    else:
        take_first_model(evaluator.group, build.model)


def infer(build: Build, evaluator: Evaluator) -> Finished:
    faults, link = evaluator.faults, evaluator.link
    values: dict[str, float] = {}
    found: Predictions = []
    for name, feed in build.feeds.items():
        with evaluator.activity("computing"):
            done = (
                evaluator.predict(feed) if build.job.kind == "predict" else evaluator.measure(feed)
            )
        requests = faults.agree(Request(leaving=link.leaving))
        if done is None:
            verdict = faults.on_first(partial(ask, link, evaluator.activity, requests))
            if verdict.stop is None:
                raise RegroupError(verdict.parting)
            return Finished(stop=verdict.stop)
        if isinstance(done, Computed):
            values |= done.values
            evaluator.outbox.announce(SplitEnded(split=name, epoch=1, step=0, metrics=done.values))
        else:
            found = done
    return Finished(stop=Stop("completed", ""), values=values, predictions=found)
