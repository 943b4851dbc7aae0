"""The training that the faults hit. Launched again under its name, it resumes."""

import json
import time
from pathlib import Path

import samples
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, random_split

import raytrainer as rt
from faults.pace import Pace, Progress


class Paced(rt.Callback):
    def __init__(self, pace):
        self._pace, self._since = pace, 0.0

    def on_step_end(self, context):
        if context.rank == 0:
            self._pace.report(Progress(self._since, context.step, context.world_size))
        time.sleep(self._pace.pause_after(context.step))
        self._since = time.time()


def model():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


def step(model, batch):
    inputs, targets = batch
    logits = model(inputs)
    return rt.Output(F.cross_entropy(logits, targets), preds=logits, targets=targets)


def accuracy(output):
    return (output.preds.argmax(1) == output.targets).float().mean()


def train(name, steps, workers, strategy, stall_seconds, mlflow):
    """`workers` is a count, or the two ends of a range. It all goes into the working folder."""
    if isinstance(workers, list):
        from ray.train import ScalingConfig

        workers = ScalingConfig(num_workers=tuple(workers))
    learner = rt.Learner(
        model=model,
        step=step,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
        micro_batch_size=6,
        clip_norm=1.0,
    )
    trainer = rt.Trainer(
        name=name,
        max_steps=steps,
        workers=workers,
        device="cpu",
        strategy=strategy,
        deterministic=True,
        metrics={"valid/accuracy": accuracy},
        validate_every=rt.Every(epochs=1, steps=20),
        checkpoints=rt.Checkpoints(every=rt.Every(epochs=1, steps=15)),
        recovery=rt.Recovery(stall_seconds=stall_seconds),
        loggers=[rt.MLflow(mlflow, experiment=name, every_steps=1)],
        progress="plain",
        callbacks=[Paced(Pace(Path.cwd()))],
    )
    # An epoch's last batch is so short that it leaves a worker without a piece.
    train, valid = random_split(samples.vectors(1300, 16), [741, 559], torch.Generator())
    result = trainer.fit(learner, DataLoader(train, 16, shuffle=True), DataLoader(valid, 64))
    save_file(result.model.state_dict(), "weights.safetensors")
    Path("history.json").write_text(json.dumps(result.history))
