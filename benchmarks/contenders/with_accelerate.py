"""Trains with Accelerate, under torchrun."""

from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.utils.data import DataLoader
from workloads import Run

from contenders.with_pytorch import TUNED_DDP, train_loop


def train(run):
    """Train with Accelerate on the CPU, using the tuned DDP options."""
    handlers = [DistributedDataParallelKwargs(**TUNED_DDP)]
    accelerator = Accelerator(cpu=True, kwargs_handlers=handlers)
    _fit(accelerator, Run(**run))
    accelerator.end_training()


def _fit(accelerator, run):
    """Prepare the model, optimizer and loader, and run the hand-written loop on them."""
    model = run.model()
    # `prepare` assigns entire batches to the ranks, so the loader needs the per-rank batch size.
    global_loader = run.loader()
    loader = DataLoader(
        global_loader.dataset, global_loader.batch_size // accelerator.num_processes
    )
    train_loop(
        run,
        *accelerator.prepare(model, run.optimizer(model), loader),
        backward=accelerator.backward,
    )
