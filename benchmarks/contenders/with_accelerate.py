"""Accelerate, under torchrun."""

from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.utils.data import DataLoader
from workloads import Run

from contenders.with_pytorch import TUNED_DDP, loop


def train(run):
    handlers = [DistributedDataParallelKwargs(**TUNED_DDP)]
    accelerator = Accelerator(cpu=True, kwargs_handlers=handlers)
    _fit(accelerator, Run(**run))
    accelerator.end_training()


def _fit(accelerator, run):
    model = run.model()
    # `prepare` deals whole batches out to the workers, so each is one worker's share of a step.
    whole = run.loader()
    loader = DataLoader(whole.dataset, whole.batch_size // accelerator.num_processes)
    loop(
        run,
        *accelerator.prepare(model, run.optimizer(model), loader),
        backward=accelerator.backward,
    )
