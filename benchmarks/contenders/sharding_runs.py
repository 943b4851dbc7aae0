"""Defines the FSDP trainings that `sharding.py` measures, and their hand-written peer."""

import contextlib
import math
import os
import shutil
import signal
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import harness
import models
import processes
import torch
import torch.distributed as dist
import training_data
from sharding import SHAPE
from torch.utils.data import DataLoader
from workloads import adamw

import raytrainer as rt

STEPS, BATCH = 4, 8  # The steps in one turn, and the global batch size.
transformer = partial(models.Transformer, **SHAPE)


def learner(model=transformer, **options):
    """Return a `Learner` for `model` with the benchmarks' loss and AdamW."""
    return rt.Learner(model=model, step=models.loss_of, optimizer=adamw, **options)


def text_loader(steps, shape=SHAPE):
    """Return a loader of `steps` batches of text."""
    return DataLoader(training_data.text(steps * BATCH, shape["context"]), BATCH)


def timed(work):
    """Call `work` between two barriers, and return the seconds and its result. A collective."""
    dist.barrier()
    began = time.perf_counter()
    result = work()
    dist.barrier()
    return time.perf_counter() - began, result


class HandWrittenFSDP:
    """Trains the transformer with PyTorch's `fully_shard`, and saves it with `async_save`."""

    def __init__(self, shape):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        self.shape, self.model = shape, transformer(**shape)
        for module in (*self.model.blocks, self.model):
            fully_shard(module)
        self.optimizer = adamw(self.model)
        self.folder = harness.folder() / "by-hand"
        self.group = dist.new_group()  # The save's thread must not share one with the timing.

    def train_turn(self):
        """Train for one turn, and return this rank's mean loss."""
        losses = []
        for batch in text_loader(STEPS, self.shape):
            rank_batch = [part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch]
            losses.append(models.loss_of(self.model, rank_batch))
            losses[-1].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack(losses).detach().mean()

    def time_save(self):
        """Save a checkpoint, wait for it, and return the seconds that `async_save` blocked."""
        from torch.distributed.checkpoint import async_save

        def save():
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            return async_save(state, checkpoint_id=self.folder, process_group=self.group)

        seconds, written = timed(save)
        written.result()
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder)
        return seconds


def time_steps_and_saves(turns, shape):
    """Alternate raytrainer with the hand-written loop, and record their step and save times."""

    def loop(training):
        peer = HandWrittenFSDP(shape)
        while not training.should_stop():
            our_seconds, _ = timed(training.train)
            peer_seconds, loss = timed(peer.train_turn)
            training.validate()  # This ends the epoch, and gives its loss.
            pause, _ = timed(training.save)
            while [saved.step for saved in rt.open_run("runs/r").checkpoints] != [training.step]:
                time.sleep(0.05)
            time.sleep(0.3)
            pauses = {"raytrainer": pause, "async_save": peer.time_save()}
            dist.all_reduce(loss)
            mean = loss.item() / dist.get_world_size()
            assert math.isclose(mean, training.history[-1]["train/loss"], rel_tol=1e-2)
            if dist.get_rank() == 0:
                steps = {
                    "raytrainer": our_seconds / STEPS,
                    "fully_shard by hand": peer_seconds / STEPS,
                }
                harness.record(step=steps, pause=pauses)

    keep = rt.Checkpoints(keep=rt.KeepLast(1))
    trainer = rt.Trainer(name="r", epochs=turns, strategy="fsdp", loop=loop, checkpoints=keep)
    trainer.fit(learner(partial(transformer, **shape)), text_loader(STEPS, shape))


class TimeReplication(rt.Callback):
    """Times each in-memory replication, and stops the run after 100 seconds."""

    def on_start(self, context):
        from raytrainer.checkpoint.manager import CheckpointManager

        replicate, self.copies, self.began = CheckpointManager.replicate, [], time.perf_counter()

        def timing(*arguments):
            began = time.perf_counter()
            assert replicate(*arguments)
            self.copies.append(time.perf_counter() - began)

        CheckpointManager.replicate = timing

    def on_step_end(self, context):
        if (
            context.rank == 0
            and self.copies
            and (seconds := time.perf_counter() - self.began) > 100
        ):
            harness.record(copies=self.copies, seconds=seconds)
            self.copies = []
            context.stop()


def time_replication():
    """Train under FSDP on Ray, and record the time spent on in-memory replicas."""
    trainer = rt.Trainer(workers=harness.WORKERS, strategy="fsdp", callbacks=[TimeReplication()])
    trainer.fit(learner(), text_loader(5000))


class KillWorker(rt.Callback):
    """Kills the victim rank at step 7, and records when the other two next finish a step."""

    def __init__(self, victim):
        self._victim = victim

    def on_step_end(self, context):
        if (context.step, context.rank) == (7, self._victim) and not harness.records():
            assert context.world_size == 3
            harness.record(time=time.time())
            os.kill(os.getpid(), signal.SIGKILL)
        if (context.world_size, context.rank) == (2, 0) and len(harness.records()) == 1:
            assert context.step == 6  # The step after the in-memory replica's.
            harness.record(time=time.time())


def time_recovery(victim):
    """Train on three elastic workers, and kill the rank `victim` along the way."""
    from ray.train import ScalingConfig

    trainer = rt.Trainer(
        workers=ScalingConfig(num_workers=(2, 3)),
        strategy="fsdp",
        recovery=rt.Recovery(spare_every=rt.Every(steps=5)),
        callbacks=[KillWorker(victim)],
    )
    trainer.fit(learner(), text_loader(9))


def _peak_gb(pid):
    """Return a process's peak RSS in GB, or 0 if it has exited."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024e-9
    return 0.0


def _init_uniform(model):
    """Initialize the model's parameters from a uniform distribution."""
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, -0.05, 0.05)


def measure_peaks(strategy, times, storage_path):
    """Train and then resume an MLP of `times` x 0.4 GB, and record four peak RSS values.

    They are of a fresh worker, a resumed worker, any other process, and the driver after it has
    loaded `result.model`.
    """

    def poll_peaks():
        while True:
            for process in processes.descendants(os.getpid()):
                kind = "worker" if "TrainWorker" in processes.title(process) else "other"
                highest[kind] = max(highest[kind], _peak_gb(process.pid))
            time.sleep(0.1)

    highest = defaultdict(float)
    threading.Thread(target=poll_peaks, daemon=True).start()
    mlp_learner = learner(partial(models.mlp, *[2000] * (25 * times + 1)), init=_init_uniform)
    for epochs in (1, 2):
        highest["worker"] = 0.0
        result = rt.Trainer(
            name=harness.folder().name,
            storage_path=storage_path,
            epochs=epochs,
            workers=4,
            strategy=strategy,
            recovery=rt.Recovery(spare_every=rt.Every(steps=2)),
            checkpoints=rt.Checkpoints(keep=rt.KeepLast(1)),
        ).fit(mlp_learner, DataLoader(training_data.vectors(32, 2000), 8))
        harness.record(gb=highest["worker"])
    harness.record(gb=max(highest["other"], _peak_gb("self")))
    assert result.model is not None
    harness.record(gb=_peak_gb("self"))
