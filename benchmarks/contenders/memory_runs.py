"""The trainings whose memory `memory.py` measures."""

import os
from functools import partial

import harness
import measurement
import models
import processes
import psutil
import torch
import training_data
from torch.utils.data import DataLoader

import raytrainer as rt
from contenders.with_raytrainer import learner

CONTEXT = 256
TRANSFORMER = partial(models.Transformer, context=CONTEXT, width=256, layers=8, heads=4)
BARE = {"threads": 1, "loggers": [], "checkpoints": None}


class Census(rt.Callback):
    """The RSS of every process of the run, after each of `steps`."""

    def __init__(self, steps):
        self._steps, self._driver = steps, os.getpid()

    def on_step_end(self, context):
        if context.step in self._steps and context.rank == 0:
            (coordinator,) = processes.actors(self._driver, "StepCoordinator")
            (metrics,) = processes.actors(self._driver, "MetricsActor")
            workers = processes.actors(self._driver, "TrainWorker")
            (other,) = (worker for worker in workers if worker.pid != os.getpid())
            named = {
                "driver": psutil.Process(self._driver),
                "worker 0": psutil.Process(),
                "worker 1": other,
                "coordinator": coordinator,
                "metrics actor": metrics,
            }
            for process in processes.descendants(self._driver):
                if (name := process.name()) in ("gcs_server", "raylet"):
                    named[f"Ray's {name}"] = process
            sizes = {name: process.memory_info().rss / 1e6 for name, process in named.items()}
            harness.record(step=context.step, mb=sizes)


class Weighing(rt.Callback):
    def __init__(self, label):
        self._label = label

    def on_start(self, context):
        measurement.reset_peak()

    def on_epoch_end(self, context):
        state = [value for each in context.optimizer.state.values() for value in each.values()]
        harness.record(
            label=self._label,
            rank=context.rank,
            state_mb=sum(value.nbytes for value in state) / 1e6,
            peak_mb=measurement.peak_mb(),
            added_mb=measurement.peak_mb() - measurement.baseline_mb(),
            loss=context.history[-1]["train/loss"],
        )


def long_run(steps):
    """With the defaults on, and a validation and a save every 1,000 steps."""
    trainer = rt.Trainer(
        max_steps=steps, workers=2, threads=1, callbacks=[Census((steps // 10, steps))]
    )
    tiny = learner(
        partial(models.mlp, 8, 10), optimizer=lambda model: torch.optim.SGD(model.parameters())
    )
    train, valid = training_data.vectors(8000, 8), training_data.vectors(256, 8)
    trainer.fit(tiny, DataLoader(train, 8, shuffle=True), DataLoader(valid, 64))


def strategies():
    with rt.keep_workers():
        for strategy in ("ddp", "zero1"):
            trainer = rt.Trainer(
                workers=2, strategy=strategy, callbacks=[Weighing(strategy)], **BARE
            )
            trainer.fit(learner(TRANSFORMER), DataLoader(training_data.text(4, CONTEXT), 2))


def recomputing(on):
    measurement.baseline_mb()
    trainer = rt.Trainer(workers=0, callbacks=[Weighing(on)], **BARE)
    data = DataLoader(training_data.text(32, CONTEXT), 16)
    trainer.fit(learner(TRANSFORMER, grad_checkpointing=on), data)
