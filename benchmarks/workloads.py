"""Defines what every contender trains, and the stopwatch that times them all."""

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
    """Holds the model factory, data set factory and batch size of one benchmark task."""

    model: Callable
    dataset: Callable  # Takes the number of samples and the folder of Fashion-MNIST.
    batch_size: int  # The global batch size, over all workers.
    validates: bool = False  # Each epoch ends with a validation of one batch, and a save.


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
WORKLOADS["short-epochs"] = replace(WORKLOADS["mlp"], validates=True)
WORKLOADS["cnn-batch-norm"] = replace(WORKLOADS["cnn"], model=partial(models.cnn, batch_norm=True))
WORKLOADS["transformer-padded"] = replace(
    WORKLOADS["transformer"], dataset=lambda n, _: training_data.padded_text(n, 64)
)


def adamw(model, **options):
    """Return AdamW for the model, with the benchmarks' learning rate unless one is given."""
    return torch.optim.AdamW(model.parameters(), **{"lr": _LR, **options})


@dataclass(frozen=True)
class Run:
    """Describes one training of a contender on a workload, and builds its parts.

    An epoch has `steps` steps. The run lasts one epoch, unless it is `endless`.
    """

    contender: str
    workload: str
    steps: int
    data: str = ""  # The folder of Fashion-MNIST.
    endless: bool = False
    decay_groups: bool = False

    @property
    def total_steps(self):
        """Return the number of steps after which the training stops."""
        return timeline.STEPS if self.endless else self.steps

    def baseline_mb(self):
        """Return the RSS before any model or data was built, or None unless endless.

        Measuring it takes time, which would distort a run that is timed from launch to exit.
        """
        return measurement.baseline_mb() if self.endless else None

    def model(self):
        """Build the workload's model, with the same initial weights in every process."""
        self.baseline_mb()
        torch.manual_seed(0)
        return WORKLOADS[self.workload].model()

    def optimizer(self, model):
        """Build AdamW. With `decay_groups`, biases and norms get no weight decay."""
        if not self.decay_groups:
            return adamw(model)
        matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
        others = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
        return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], _LR)

    def dataset(self, batches):
        """Build the workload's data set, with enough samples for `batches` global batches."""
        self.baseline_mb()
        workload = WORKLOADS[self.workload]
        return workload.dataset(batches * workload.batch_size, self.data)

    def valid_loader(self, rank=0, workers=1):
        """Build the loader of one rank's part of the validation batch, if the workload has one."""
        validates = WORKLOADS[self.workload].validates
        return replace(self, steps=1).loader(rank, workers) if validates else None

    def loader(self, rank=0, workers=1):
        """Build the loader of one rank's part of each global batch.

        It does not shuffle: no two libraries shuffle alike, and a step must hold the same samples.
        """
        dataset = self.dataset(self.steps)
        sampler = DistributedSampler(dataset, workers, rank, shuffle=False) if workers > 1 else None
        return DataLoader(dataset, WORKLOADS[self.workload].batch_size // workers, sampler=sampler)


class Stopwatch:
    """Records a worker's loss and memory after one epoch, and an endless run's step times.

    Each worker creates one just before its first step, and ticks it after every update.
    """

    def __init__(self, run, model, rank):
        self._run, self._model, self._step = run, model, 0
        self._step_ends = None
        if run.endless:
            measurement.reset_peak()
            self._step_ends = None if rank else timeline.create(harness.folder())

    def tick(self):
        """Count a finished step, and record the loss and memory if it ends the first epoch."""
        if self._step_ends is not None:
            self._step_ends[self._step] = time.monotonic()
        self._step += 1
        if self._step == self._run.steps:
            memory = {"peak_mb": measurement.peak_mb(), "baseline_mb": self._run.baseline_mb()}
            with torch.no_grad():
                loss = models.loss_of(self._model.eval(), self._run.dataset(4).tensors).item()
            self._model.train()
            harness.record(**memory, loss=loss)
