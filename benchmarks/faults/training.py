"""The training that the faults hit. Launched again under its name, it resumes."""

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
from faults.injection_callback import Ambush
from faults.throttle import Pace, Progress

SAVE_STEPS, EPOCH_STEPS = 15, 47


class Paced(rt.Callback):
    def __init__(self, pace):
        self._pace, self._since = pace, 0.0

    def on_step_end(self, context):
        if context.rank == 0:
            self._pace.report(Progress(self._since, context.step, context.world_size))
        time.sleep(self._pace.pause_after(context.step))
        self._since = time.time()


class Stateful(rt.Callback):
    """Whatever it does would show if it were skipped or done twice."""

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


def owed(epoch_steps, checkpoints):
    """All that the calendar or a new best called for, but none that only a stop did."""
    kept, best = [], math.inf
    for each in checkpoints:
        loss = each.metrics.get("valid/loss", math.inf)
        if loss < best or each.step % SAVE_STEPS == 0 or each.step % epoch_steps == 0:
            kept.append(each)
        best = min(best, loss)
    return kept


def model(norm):
    hidden = [nn.Linear(16, 64), norm(64), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


def step(model, batch):
    inputs, targets = batch
    logits = model(inputs)
    return rt.Output(F.cross_entropy(logits, targets), preds=logits, targets=targets)


def data(ray_data):
    """Return the training data, the validation data and the steps in an epoch.

    An epoch's last batch is so short that a deterministic run leaves a worker without a piece.
    """
    if ray_data:
        ray_datasets.write(folder := Path.cwd() / "rows")
        return partial(ray_datasets.train, folder), ray_datasets.valid, ray_datasets.EPOCH_STEPS
    train, valid = random_split(training_data.vectors(1300, 16), [741, 559], torch.Generator())
    return DataLoader(train, 16, shuffle=True), DataLoader(valid, 64), EPOCH_STEPS


def train(
    name, steps, workers, strategy, deterministic, device, synced, ray_data, stall_seconds, mlflow
):
    """`workers` is a count, or the two ends of a range. It all goes into the working folder."""
    if isinstance(workers, list):
        from ray.train import ScalingConfig

        workers = ScalingConfig(num_workers=tuple(workers))
    train, valid, epoch_steps = data(ray_data)
    learner = rt.Learner(
        model=partial(model, nn.SyncBatchNorm if synced else nn.BatchNorm1d),
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
        batch_scope="local" if synced else "global",  # For SyncBatchNorm's own collectives.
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
            every=rt.Every(epochs=1, steps=SAVE_STEPS), keep=[partial(owed, epoch_steps)]
        ),
        recovery=rt.Recovery(
            max_failures=9, stall_seconds=stall_seconds, spare_every=rt.Every(steps=4)
        ),
        loggers=[rt.MLflow(mlflow, experiment=name, every_steps=1)],
        progress="plain",
        callbacks=[Stateful(), Ambush(Path.cwd()), Paced(Pace(Path.cwd()))],
    )
    result = trainer.fit(learner, train, valid)
    save_file(result.model.state_dict(), "weights.safetensors")
    Path("history.json").write_text(json.dumps(result.history))
