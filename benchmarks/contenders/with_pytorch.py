"""Trains in hand-written PyTorch loops: with DDP, without communication, or in one process."""

import os
from itertools import chain, islice, repeat

import torch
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


def validate(model, loader):
    """Return the mean loss over all ranks' validation batches."""
    model.eval()
    with torch.no_grad():
        loss = torch.stack([loss_of(model, batch) for batch in loader]).mean()
    model.train()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def save(model, optimizer, path):
    """Replace the checkpoint at `path` with one that is synced to disk."""
    with open(f"{path}.tmp", "wb") as file:
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def train_loop(run, model, optimizer, loader, end_epoch=lambda: None, **options):
    """Train and time the run. It logs nothing, so that no trainer could do less."""
    stopwatch = Stopwatch(
        run, getattr(model, "module", model), dist.is_initialized() and dist.get_rank()
    )
    for step, batch in enumerate(cycle_batches(loader, run.total_steps), 1):
        train_step(model, optimizer, batch, **options)
        stopwatch.tick()
        if step % run.steps == 0:
            end_epoch()


def train_distributed(run):
    """Train this rank in the initialized process group, under DDP unless it is "floor"."""
    rank, workers = dist.get_rank(), dist.get_world_size()
    module, loader, valid = run.model(), run.loader(rank, workers), run.valid_loader(rank, workers)
    model = module if run.contender == "floor" else DistributedDataParallel(module, **TUNED_DDP)
    optimizer = run.optimizer(model)

    def end_epoch():
        if valid is not None:
            validate(module, valid)
            if rank == 0:
                save(module, optimizer, "checkpoint.pt")

    dist.barrier()  # Start together, so that the "floor" workers also compete for the cores.
    train_loop(run, model, optimizer, loader, end_epoch)


def train(run):
    """Train the contender "plain", "ddp" or "floor". `run` has the fields of a `Run`."""
    run = Run(**run)
    if run.contender == "plain":
        model = run.model()
        train_loop(run, model, run.optimizer(model), run.loader())
        return
    dist.init_process_group("gloo")
    train_distributed(run)
    dist.barrier()  # Otherwise a rank sometimes aborts as it exits.
    dist.destroy_process_group()
