"""Defines the trainings whose memory `memory.py` measures."""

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
MINIMAL_SETTINGS = {"threads": 1, "loggers": [], "checkpoints": None}


class RecordProcessMemory(rt.Callback):
    """Records the RSS of every process of the run, after each of `steps`."""

    def __init__(self, steps):
        self._steps, self._driver = steps, os.getpid()

    def on_step_end(self, context):
        if context.step in self._steps and context.rank == 0:
            (coordinator,) = processes.actors(self._driver, "StepCoordinator")
            (metrics,) = processes.actors(self._driver, "MetricsActor")
            workers = processes.actors(self._driver, "TrainWorker")
            (other_worker,) = (worker for worker in workers if worker.pid != os.getpid())
            by_name = {
                "driver": psutil.Process(self._driver),
                "rank 0": psutil.Process(),
                "rank 1": other_worker,
                "coordinator": coordinator,
                "metrics actor": metrics,
            }
            for process in processes.descendants(self._driver):
                if (name := process.name()) in ("gcs_server", "raylet"):
                    by_name[f"Ray's {name}"] = process
            sizes = {name: process.memory_info().rss / 1e6 for name, process in by_name.items()}
            harness.record(step=context.step, mb=sizes)


class RecordWorkerMemory(rt.Callback):
    """Records a worker's optimizer state size, peak RSS and loss at the end of each epoch."""

    def __init__(self, label):
        self._label = label

    def on_start(self, context):
        measurement.reset_peak()

    def on_epoch_end(self, context):
        state = [value for entry in context.optimizer.state.values() for value in entry.values()]
        harness.record(
            label=self._label,
            rank=context.rank,
            state_mb=sum(value.nbytes for value in state) / 1e6,
            peak_mb=measurement.peak_mb(),
            added_mb=measurement.peak_mb() - measurement.baseline_mb(),
            loss=context.history[-1]["train/loss"],
        )


def long_run(steps):
    """Train a tiny model with the defaults, and record the RSS at a tenth and at the end.

    The run validates and saves every 1,000 steps.
    """
    trainer = rt.Trainer(
        max_steps=steps, workers=2, threads=1, callbacks=[RecordProcessMemory((steps // 10, steps))]
    )
    tiny = learner(
        partial(models.mlp, 8, 10), optimizer=lambda model: torch.optim.SGD(model.parameters())
    )
    train, valid = training_data.vectors(8000, 8), training_data.vectors(256, 8)
    trainer.fit(tiny, DataLoader(train, 8, shuffle=True), DataLoader(valid, 64))


def compare_strategies():
    """Train a transformer under "ddp" and under "zero1", and record each worker's memory."""
    with rt.keep_workers():
        for strategy in ("ddp", "zero1"):
            trainer = rt.Trainer(
                workers=2,
                strategy=strategy,
                callbacks=[RecordWorkerMemory(strategy)],
                **MINIMAL_SETTINGS,
            )
            trainer.fit(learner(TRANSFORMER), DataLoader(training_data.text(4, CONTEXT), 2))


def activation_checkpointing(enabled):
    """Train a transformer with or without activation checkpointing, and record its memory."""
    measurement.baseline_mb()
    trainer = rt.Trainer(workers=0, callbacks=[RecordWorkerMemory(enabled)], **MINIMAL_SETTINGS)
    data = DataLoader(training_data.text(32, CONTEXT), 16)
    trainer.fit(learner(TRANSFORMER, grad_checkpointing=enabled), data)
