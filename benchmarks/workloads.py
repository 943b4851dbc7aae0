"""What every contender trains, and the one stopwatch that times them all."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import harness
import measurement
import models
import timeline
import torch
import training_data
from torch.utils.data import DataLoader, DistributedSampler

_LR = 3e-4


@dataclass(frozen=True)
class Workload:
    model: Callable
    dataset: Callable  # Given the number of samples, and the folder that has Fashion-MNIST.
    batch_size: int  # Over all workers.


WORKLOADS = {
    "mlp": Workload(
        partial(models.mlp, 48, 160, 10), lambda n, _: training_data.vectors(n, 48), 64
    ),
    "fashion": Workload(partial(models.mlp, 784, 448, 448, 10), training_data.fashion, 128),
    "cnn": Workload(models.cnn, training_data.fashion, 64),
    "transformer": Workload(
        partial(models.Transformer, context=64, width=128, layers=2, heads=4),
        lambda n, _: training_data.text(n, 64),
        32,
    ),
}
WORKLOADS["cnn-batch-norm"] = replace(WORKLOADS["cnn"], model=partial(models.cnn, batch_norm=True))
WORKLOADS["transformer-padded"] = replace(
    WORKLOADS["transformer"], dataset=lambda n, _: training_data.padded_text(n, 64)
)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": _LR, **options})


@dataclass(frozen=True)
class Run:
    """One training. An epoch has `steps` steps. It lasts for one, unless it is `endless`."""

    contender: str
    workload: str
    steps: int
    data: str = ""
    endless: bool = False
    decay_groups: bool = False

    @property
    def total(self):
        return timeline.STEPS if self.endless else self.steps

    def baseline_mb(self):
        """Taking it costs time, which a run that is timed from launch to exit must not lose."""
        return measurement.baseline_mb() if self.endless else None

    def model(self):
        self.baseline_mb()
        torch.manual_seed(0)
        return WORKLOADS[self.workload].model()

    def optimizer(self, model):
        if not self.decay_groups:
            return adamw(model)
        matrices = [each for each in model.parameters() if each.ndim > 1]
        others = [each for each in model.parameters() if each.ndim <= 1]
        return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], _LR)

    def dataset(self, batches):
        self.baseline_mb()
        workload = WORKLOADS[self.workload]
        return workload.dataset(batches * workload.batch_size, self.data)

    def loader(self, rank=0, workers=1):
        """Unshuffled: no two libraries shuffle alike, and a step must hold the same samples."""
        dataset = self.dataset(self.steps)
        sampler = DistributedSampler(dataset, workers, rank, shuffle=False) if workers > 1 else None
        return DataLoader(dataset, WORKLOADS[self.workload].batch_size // workers, sampler=sampler)


class Stopwatch:
    """Each worker makes one just before its first step, and ticks it after every update."""

    def __init__(self, run, model, rank):
        self._run, self._model, self._step = run, model, 0
        self._ends = None
        if run.endless:
            measurement.reset_peak()
            self._ends = None if rank else timeline.create(harness.folder())

    def tick(self):
        if self._ends is not None:
            self._ends[self._step] = time.monotonic()
        self._step += 1
        if self._step == self._run.steps:
            memory = {"peak_mb": measurement.peak_mb(), "baseline_mb": self._run.baseline_mb()}
            with torch.no_grad():
                loss = models.loss_of(self._model.eval(), self._run.dataset(4).tensors).item()
            self._model.train()
            harness.record(**memory, loss=loss)
