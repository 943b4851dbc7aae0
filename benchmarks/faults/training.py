"""Defines the training that `chaos.py` injects faults into. A relaunch resumes it by name."""

import json
import math
import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import training_data
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchmetrics import Accuracy

import raytrainer as rt
from faults import ray_datasets
from faults.injection_callback import InjectionCallback
from faults.memory import MemoryCallback
from faults.throttle import RunProgress, Throttle

SAVE_STEPS, EPOCH_STEPS = 15, 47


class ThrottleCallback(rt.Callback):
    """Reports each step to the injector, and sleeps after steps beyond the allowed one."""

    def __init__(self, throttle):
        self._throttle, self._step_start = throttle, 0.0

    def on_step_end(self, context):
        if context.rank == 0:
            self._throttle.report(RunProgress(self._step_start, context.step, context.world_size))
        time.sleep(self._throttle.pause_after(context.step))
        self._step_start = time.time()


class CountingCallback(rt.Callback):
    """Counts its hook calls and changes the optimizer, so a skipped or repeated hook shows."""

    def __init__(self):
        self.calls = Counter()

    def on_step_end(self, context):
        self.calls["steps"] += 1
        context.log("steps", self.calls["steps"])

    def on_validation_end(self, context):
        self.calls["validations"] += 1
        if context.rank == 0:
            context.log("calls", self.calls.total())

    def on_epoch_end(self, context):
        context.log("validations", self.calls["validations"])
        context.optimizer.param_groups[0]["weight_decay"] *= 0.9

    def state_dict(self):
        return dict(self.calls)

    def load_state_dict(self, state):
        self.calls = Counter(state)


def keep_scheduled_and_best(epoch_steps, checkpoints):
    """Return the checkpoints that were due or a new best, but none saved only for a stop."""
    kept, best_loss = [], math.inf
    for checkpoint in checkpoints:
        loss = checkpoint.metrics.get("valid/loss", math.inf)
        if (
            loss < best_loss
            or checkpoint.step % SAVE_STEPS == 0
            or checkpoint.step % epoch_steps == 0
        ):
            kept.append(checkpoint)
        best_loss = min(best_loss, loss)
    return kept


def make_model(norm):
    """Return a small MLP with dropout and the normalization layer `norm`."""
    hidden = [nn.Linear(16, 64), norm(64), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def step(model, batch):
    """Return the batch's cross-entropy loss, with predictions and targets for the metrics."""
    inputs, targets = batch
    logits = model(inputs)
    return rt.Output(F.cross_entropy(logits, targets), preds=logits, targets=targets)


def make_data(ray_data):
    """Return the training data, the validation data and the number of steps in an epoch.

    An epoch's last batch is so short that a deterministic run leaves a worker without a microbatch.
    """
    if ray_data:
        ray_datasets.write_files(folder := Path.cwd() / "rows")
        return (
            partial(ray_datasets.train_data, folder),
            ray_datasets.valid_data,
            ray_datasets.EPOCH_STEPS,
        )
    train, valid = random_split(training_data.vectors(1300, 16), [741, 559], torch.Generator())
    return DataLoader(train, 16, shuffle=True), DataLoader(valid, 64), EPOCH_STEPS


def train(
    name,
    steps,
    workers,
    strategy,
    deterministic,
    device,
    sync_batch_norm,
    ray_data,
    stall_seconds,
    mlflow,
):
    """Train or resume the run, and write its weights and history to the working folder.

    `workers` is a count, or the two ends of an elastic range.
    """
    if isinstance(workers, list):
        from ray.train import ScalingConfig

        workers = ScalingConfig(num_workers=tuple(workers))
    train, valid, epoch_steps = make_data(ray_data)
    learner = rt.Learner(
        model=partial(make_model, nn.SyncBatchNorm if sync_batch_norm else nn.BatchNorm1d),
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
        batch_scope="local"
        if sync_batch_norm
        else "global",  # For SyncBatchNorm's own collectives.
        micro_batch_size=6,
        clip_norm=1.0,
        ema=0.99,
    )
    trainer = rt.Trainer(
        name=name,
        max_steps=steps,
        workers=workers,
        device=device,
        strategy=strategy,
        deterministic=deterministic,
        metrics={"accuracy": Accuracy("multiclass", num_classes=10)},
        validate_every=rt.Every(epochs=1, steps=20),
        checkpoints=rt.Checkpoints(
            every=rt.Every(epochs=1, steps=SAVE_STEPS),
            keep=[partial(keep_scheduled_and_best, epoch_steps)],
        ),
        recovery=rt.Recovery(
            max_failures=9, stall_seconds=stall_seconds, spare_every=rt.Every(steps=4)
        ),
        loggers=[rt.MLflow(mlflow, experiment=name, every_steps=1)],
        progress="plain",
        callbacks=[
            CountingCallback(),
            InjectionCallback(Path.cwd()),
            MemoryCallback(Path.cwd()),
            ThrottleCallback(Throttle(Path.cwd())),
        ],
    )
    result = trainer.fit(learner, train, valid)
    save_file(result.model.state_dict(), "weights.safetensors")
    Path("history.json").write_text(json.dumps(result.history))
