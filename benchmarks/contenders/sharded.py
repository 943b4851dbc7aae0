"""The trainings of `sharding.py`."""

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
import samples
import torch
import torch.distributed as dist
from sharding import SHAPE
from torch.utils.data import DataLoader
from workloads import adamw

import raytrainer as rt

STEPS, BATCH = 4, 8  # In a turn.
transformer = partial(models.Transformer, **SHAPE)


def learner(model=transformer, **options):
    return rt.Learner(model=model, step=models.loss_of, optimizer=adamw, **options)


def text(steps):
    return DataLoader(samples.text(steps * BATCH, SHAPE["context"]), BATCH)


def timed(work):
    dist.barrier()
    began = time.perf_counter()
    result = work()
    dist.barrier()
    return time.perf_counter() - began, result


class ByHand:
    def __init__(self):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        self.model = transformer()
        for module in (*self.model.blocks, self.model):
            fully_shard(module)
        self.optimizer = adamw(self.model)
        self.folder = harness.folder() / "by-hand"
        self.group = dist.new_group()  # The save's thread must not share one with the timing.

    def turn(self):
        losses = []
        for batch in text(STEPS):
            own = [part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch]
            losses.append(models.loss_of(self.model, own))
            losses[-1].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack(losses).detach().mean()

    def pause(self):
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


def in_turns(turns):
    def loop(training):
        peer = ByHand()
        while not training.should_stop():
            ours, _ = timed(training.train)
            theirs, loss = timed(peer.turn)
            training.validate()  # This ends the epoch, and gives its loss.
            pause, _ = timed(training.save)
            while [each.step for each in rt.open_run("runs/r").checkpoints] != [training.step]:
                time.sleep(0.05)
            time.sleep(0.3)
            pauses = {"raytrainer": pause, "async_save": peer.pause()}
            dist.all_reduce(loss)
            mean = loss.item() / dist.get_world_size()
            assert math.isclose(mean, training.history[-1]["train/loss"], rel_tol=1e-2)
            if dist.get_rank() == 0:
                steps = {"raytrainer": ours / STEPS, "fully_shard by hand": theirs / STEPS}
                harness.record(step=steps, pause=pauses)

    keep = rt.Checkpoints(keep=rt.KeepLast(1))
    trainer = rt.Trainer(name="r", epochs=turns, strategy="fsdp", loop=loop, checkpoints=keep)
    trainer.fit(learner(), text(STEPS))


class TimingSpares(rt.Callback):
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


def with_spares():
    trainer = rt.Trainer(workers=harness.WORKERS, strategy="fsdp", callbacks=[TimingSpares()])
    trainer.fit(learner(), text(5000))


class Dying(rt.Callback):
    def __init__(self, victim):
        self._victim = victim

    def on_step_end(self, context):
        if (context.step, context.rank) == (7, self._victim) and not harness.records():
            assert context.world_size == 3
            harness.record(time=time.time())
            os.kill(os.getpid(), signal.SIGKILL)
        if (context.world_size, context.rank) == (2, 0) and len(harness.records()) == 1:
            assert context.step == 6  # The one after the spare copy.
            harness.record(time=time.time())


def dying(victim):
    from ray.train import ScalingConfig

    trainer = rt.Trainer(
        workers=ScalingConfig(num_workers=(2, 3)),
        strategy="fsdp",
        recovery=rt.Recovery(spare_every=rt.Every(steps=5)),
        callbacks=[Dying(victim)],
    )
    trainer.fit(learner(), text(9))


def _peak(pid):
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024e-9
    return 0.0


def _draw(model):
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, -0.05, 0.05)


def peaks(strategy, times, storage_path):
    def watch():
        while True:
            for each in processes.descendants(os.getpid()):
                kind = "worker" if "TrainWorker" in processes.title(each) else "other"
                highest[kind] = max(highest[kind], _peak(each.pid))
            time.sleep(0.1)

    highest = defaultdict(float)
    threading.Thread(target=watch, daemon=True).start()
    own = learner(partial(models.mlp, *[2000] * (25 * times + 1)), init=_draw)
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
        ).fit(own, DataLoader(samples.vectors(32, 2000), 8))
        harness.record(gb=highest["worker"])
    harness.record(gb=max(highest["other"], _peak("self")))
    assert result.model is not None
    harness.record(gb=_peak("self"))
