"""What every contender trains, and the one stopwatch that times them all."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import harness
import models
import probes
import samples
import torch
from torch.utils.data import DataLoader, DistributedSampler


@dataclass(frozen=True)
class Workload:
    model: Callable
    dataset: Callable  # Given the number of samples, and the folder that has Fashion-MNIST.
    batch_size: int  # Over all workers.


WORKLOADS = {
    "mlp": Workload(partial(models.mlp, 64, 128, 10), lambda n, _: samples.vectors(n, 64), 64),
    "fashion": Workload(partial(models.mlp, 784, 512, 512, 10), samples.fashion, 128),
    "cnn": Workload(models.cnn, samples.fashion, 64),
    "transformer": Workload(
        partial(models.Transformer, context=64, width=128, layers=2, heads=4),
        lambda n, _: samples.text(n, 64),
        32,
    ),
}


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 3e-4, **options})


@dataclass(frozen=True)
class Run:
    """One training. An epoch has `steps` steps, so the timed stretch holds one epoch's end."""

    contender: str
    workload: str
    steps: int
    warmup: int = 0
    data: str = ""
    number: int = 0

    @property
    def total(self):
        return self.warmup + self.steps

    def model(self):
        probes.baseline_mb()
        torch.manual_seed(0)
        return WORKLOADS[self.workload].model()

    def dataset(self, batches):
        probes.baseline_mb()
        workload = WORKLOADS[self.workload]
        return workload.dataset(batches * workload.batch_size, self.data)

    def loader(self, rank=0, workers=1):
        """Unshuffled: no two libraries shuffle alike, and a step must hold the same samples."""
        dataset = self.dataset(self.steps)
        sampler = DistributedSampler(dataset, workers, rank, shuffle=False) if workers > 1 else None
        return DataLoader(dataset, WORKLOADS[self.workload].batch_size // workers, sampler=sampler)


class Stopwatch:
    """Each worker makes one just before its first step, and ticks it after every update."""

    def __init__(self, run, model):
        self._run, self._model = run, model
        probes.reset_peak()
        self._clock = probes.Clock(run.warmup, run.total)

    def tick(self):
        run, clock = self._run, self._clock
        clock.tick()
        if clock.step == run.steps:  # Before the epoch's end, where some contenders save.
            self._memory = {"peak_mb": probes.peak_mb(), "baseline_mb": probes.baseline_mb()}
        if clock.step == run.total:
            with torch.no_grad():
                loss = models.loss_of(self._model, run.dataset(4).tensors).item()
            harness.record(**asdict(run), **self._memory, ms=clock.step_seconds * 1e3, loss=loss)
