"""Trains with raytrainer and its defaults: MLflow, checkpoints and progress output.

`revision.py` runs this module against older revisions, so it must use only the public API.
"""

import os
import time

import harness
from models import loss_of
from workloads import WORKLOADS, Run, Stopwatch, adamw

import raytrainer as rt


class TimedStep:
    """Computes the loss, and ticks the stopwatch whenever a new step begins.

    Timing inside the step function means that raytrainer, like its peers, needs no callback.
    """

    def __init__(self, run):
        self._run, self._stopwatch, self._step = run, None, 1

    def __call__(self, model, batch):
        context = rt.context()
        if self._stopwatch is None:
            self._stopwatch = Stopwatch(self._run, model, context.rank)
        elif context.step > self._step:  # A loss probe or a validation repeats a step's number.
            self._step = context.step
            self._stopwatch.tick()
        return loss_of(model, batch)


def learner(model, **options):
    """Return a `Learner` for `model` with the benchmarks' loss and AdamW, unless overridden."""
    return rt.Learner(**{"model": model, "step": loss_of, "optimizer": adamw, **options})


_SETTINGS = {
    "raytrainer-zero1": {"strategy": "zero1"},
    "raytrainer-deterministic": {"deterministic": True},
    "raytrainer-panel": {"progress": "auto"},
    "raytrainer-local": {"workers": 0},
}


def train(run):
    """Train one of the raytrainer contenders. `run` has the fields of a `Run`."""
    run = Run(**run)
    os.environ["RAYTRAINER_SHARED_MEMORY"] = "0" if run.contender == "raytrainer-tcp" else "1"
    settings = {"workers": harness.WORKERS, "progress": "plain"} | _SETTINGS.get(run.contender, {})
    # The deterministic mode gets the microbatches that two workers have by default.
    micro_batch_size = (
        WORKLOADS[run.workload].batch_size // 2 if "deterministic" in settings else None
    )
    options = {"batch_scope": "local"} if run.contender == "raytrainer-local-scope" else {}
    run_learner = learner(
        run.model,
        step=TimedStep(run),
        optimizer=run.optimizer,
        micro_batch_size=micro_batch_size,
        **options,
    )
    result = rt.Trainer(max_steps=run.total_steps, threads=1, **settings).fit(
        run_learner, run.loader, run.valid_loader()
    )
    harness.record(steps=result.steps)


def train_twice(run):
    """Train twice inside `keep_workers`, and record the seconds that each call took."""
    seconds = []
    with rt.keep_workers():
        for _ in range(2):
            start = time.perf_counter()
            train(run)
            seconds.append(time.perf_counter() - start)
    harness.record(seconds=seconds)


def sweep(run, rates):
    """Run a `Trainer.sweep` trial for each learning rate, and record its validation loss."""
    from ray import tune

    run = Run(**run)

    def build(config):
        run_learner = learner(run.model, optimizer=lambda model: adamw(model, lr=config["lr"]))
        return run_learner, run.loader(), run.loader()

    trainer = rt.Trainer(epochs=2, workers=harness.WORKERS, threads=1)
    for result in trainer.sweep(build, {"lr": tune.grid_search(rates)}):
        harness.record(lr=result.config["lr"], loss=result.metrics["valid/loss"])
