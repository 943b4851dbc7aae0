"""Trains in hand-written PyTorch loops: with DDP, without communication, or in one process."""

from itertools import chain, islice, repeat

import torch.distributed as dist
from models import loss_of
from torch.nn.parallel import DistributedDataParallel
from workloads import Run, Stopwatch

# These are the options an expert would set for these models. Every peer that wraps DDP gets them.
TUNED_DDP = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}


def cycle_batches(loader, steps=None):
    """Return an iterator of `steps` batches, which restarts the loader after each epoch."""
    return islice(chain.from_iterable(repeat(loader)), steps)


def train_step(model, optimizer, batch, backward=lambda loss: loss.backward()):
    """Run the forward pass, the backward pass and the optimizer step, and return the loss."""
    loss = loss_of(model, batch)
    backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def train_loop(run, model, optimizer, loader, **options):
    """Train and time the run, with no logging or saving, so that no trainer could do less."""
    stopwatch = Stopwatch(
        run, getattr(model, "module", model), dist.is_initialized() and dist.get_rank()
    )
    for batch in cycle_batches(loader, run.total_steps):
        train_step(model, optimizer, batch, **options)
        stopwatch.tick()


def train_distributed(run):
    """Train this rank in the initialized process group, under DDP unless it is "floor"."""
    model, loader = run.model(), run.loader(dist.get_rank(), dist.get_world_size())
    if run.contender != "floor":
        model = DistributedDataParallel(model, **TUNED_DDP)
    optimizer = run.optimizer(model)
    dist.barrier()  # Start together, so that the "floor" workers also compete for the cores.
    train_loop(run, model, optimizer, loader)


def train(run):
    """Train the contender "plain", "ddp" or "floor". `run` has the fields of a `Run`."""
    run = Run(**run)
    if run.contender == "plain":
        model = run.model()
        train_loop(run, model, run.optimizer(model), run.loader())
        return
    dist.init_process_group("gloo")
    train_distributed(run)
    dist.destroy_process_group()
