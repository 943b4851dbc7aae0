"""Accelerate, under torchrun."""

from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.utils.data import DataLoader
from workloads import Run, adamw

from contenders.by_hand import TUNED_DDP, loop


def train(runs):
    handlers = [DistributedDataParallelKwargs(**TUNED_DDP)]
    accelerator = Accelerator(cpu=True, kwargs_handlers=handlers)
    for run in runs:
        _fit(accelerator, Run(**run))
        accelerator.free_memory()
    accelerator.end_training()


def _fit(accelerator, run):
    model = run.model()
    # `prepare` deals whole batches out to the workers, so each is one worker's share of a step.
    whole = run.loader()
    loader = DataLoader(whole.dataset, whole.batch_size // accelerator.num_processes)
    loop(run, *accelerator.prepare(model, adamw(model), loader), backward=accelerator.backward)
