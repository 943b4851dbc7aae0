"""Loops without a trainer: DDP, the same without communication, and one process alone."""

from itertools import chain, islice, repeat

import torch.distributed as dist
from models import loss_of
from torch.nn.parallel import DistributedDataParallel
from workloads import Run, Stopwatch

# What an expert turns on for these models. Every peer that wraps DDP gets the same.
TUNED_DDP = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}


def batches(loader, steps=None):
    return islice(chain.from_iterable(repeat(loader)), steps)


def update(model, optimizer, batch, backward=lambda loss: loss.backward()):
    loss = loss_of(model, batch)
    backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def loop(run, model, optimizer, loader, **options):
    """It logs and saves nothing, so no trainer's peer could do less."""
    stopwatch = Stopwatch(
        run, getattr(model, "module", model), dist.is_initialized() and dist.get_rank()
    )
    for batch in batches(loader, run.total):
        update(model, optimizer, batch, **options)
        stopwatch.tick()


def in_group(run):
    model, loader = run.model(), run.loader(dist.get_rank(), dist.get_world_size())
    if run.contender != "floor":
        model = DistributedDataParallel(model, **TUNED_DDP)
    optimizer = run.optimizer(model)
    dist.barrier()  # The floor's workers, too, must compete for the machine.
    loop(run, model, optimizer, loader)


def train(run):
    run = Run(**run)
    if run.contender == "plain":
        model = run.model()
        loop(run, model, run.optimizer(model), run.loader())
        return
    dist.init_process_group("gloo")
    in_group(run)
    dist.destroy_process_group()
