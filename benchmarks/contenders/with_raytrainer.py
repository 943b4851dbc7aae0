"""raytrainer with its defaults on: MLflow, checkpoints and progress."""

import os
import time

import harness
from models import loss_of
from workloads import WORKLOADS, Run, Stopwatch, adamw

import raytrainer as rt


class TimedStep:
    """A step that begins shows that the last has ended. So it needs no callback, like the peers."""

    def __init__(self, run):
        self._run, self._stopwatch, self._step = run, None, 1

    def __call__(self, model, batch):
        context = rt.context()
        if self._stopwatch is None:
            self._stopwatch = Stopwatch(self._run, model, context.rank)
        elif context.step != self._step:  # The probe calls it several times in one step.
            self._step = context.step
            self._stopwatch.tick()
        return loss_of(model, batch)


def learner(model, **options):
    return rt.Learner(**{"model": model, "step": loss_of, "optimizer": adamw, **options})


_SETTINGS = {
    "raytrainer-zero1": {"strategy": "zero1"},
    "raytrainer-deterministic": {"deterministic": True},
    "raytrainer-panel": {"progress": "auto"},
    "raytrainer-local": {"workers": 0},
}


def train(run):
    run = Run(**run)
    os.environ["RAYTRAINER_SHARED_MEMORY"] = "0" if run.contender == "raytrainer-tcp" else "1"
    settings = {"workers": harness.WORKERS, "progress": "plain"} | _SETTINGS.get(run.contender, {})
    # The pieces that the default gives two workers.
    piece = WORKLOADS[run.workload].batch_size // 2 if "deterministic" in settings else None
    options = {"batch_scope": "local"} if run.contender == "raytrainer-local-scope" else {}
    own = learner(
        run.model, step=TimedStep(run), optimizer=run.optimizer, micro_batch_size=piece, **options
    )
    result = rt.Trainer(max_steps=run.total, threads=1, **settings).fit(own, run.loader)
    harness.record(steps=result.steps)


def twice(run):
    seconds = []
    with rt.keep_workers():
        for _ in range(2):
            began = time.perf_counter()
            train(run)
            seconds.append(time.perf_counter() - began)
    harness.record(seconds=seconds)


def sweep(run, rates):
    from ray import tune

    run = Run(**run)

    def build(config):
        own = learner(run.model, optimizer=lambda model: adamw(model, lr=config["lr"]))
        return own, run.loader(), run.loader()

    trainer = rt.Trainer(epochs=2, workers=harness.WORKERS, threads=1)
    for result in trainer.sweep(build, {"lr": tune.grid_search(rates)}):
        harness.record(lr=result.config["lr"], loss=result.metrics["valid/loss"])
