"""A step on one GPU, beside a tuned hand-written loop and Lightning. Needs neither Ray nor MLflow.

`gpt2` is GPT-2's smallest size, in bf16 with clipping; `small` is an MLP, whose step is all
overhead. Everyone gets the same weights, batches and fused AdamW, and keeps no logger and no
checkpoint. The hand-written loop copies from memory that was pinned beforehand, and never waits
for the device. `--only` takes contenders, workloads or both.
"""

import gc
import importlib.util
import logging
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import measurement
import models
import report
import torch
import training_data
from contenders.with_raytrainer import learner
from torch.utils.data import DataLoader
from workloads import adamw

import raytrainer as rt

LOSS_TOLERANCE = 0.02  # Kernels in bf16 need not give the same bits twice.
fused_adamw = partial(adamw, fused=True)


@dataclass(frozen=True)
class Workload:
    model: Callable
    dataset: Callable  # Given the number of samples.
    batch_size: int
    steps: int
    bf16: bool = False
    clip_norm: float | None = None


def workloads(tiny):
    shape = {"context": 1024, "width": 768, "layers": 12, "heads": 12, "vocabulary": 50304}
    if tiny:
        shape = {"context": 16, "width": 32, "layers": 2, "heads": 2}
    gpt2 = (
        partial(models.Transformer, **shape),
        partial(training_data.text, context=shape["context"]),
    )
    small = partial(models.mlp, 784, 512, 512, 10), partial(training_data.vectors, width=784)
    return {
        "gpt2": Workload(*gpt2, 16, 10 if tiny else 60, bf16=True, clip_norm=1.0),
        "small": Workload(*small, 128, 10 if tiny else 1000),
    }


def by_hand(work, model, dataset, clock, options):
    device = options.device
    tensors = [t.pin_memory() if device.type == "cuda" else t for t in dataset.tensors]
    optimizer = fused_adamw(model)
    forward = torch.compile(model) if options.compile else model
    for batch in zip(*(tensor.split(work.batch_size) for tensor in tensors), strict=True):
        with torch.autocast(device.type, torch.bfloat16, enabled=work.bf16):
            loss = models.loss_of(forward, [t.to(device, non_blocking=True) for t in batch])
        loss.backward()
        if work.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), work.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


class Ticking(rt.Callback):
    def __init__(self, clock):
        self._clock = clock

    def on_step_end(self, context):
        self._clock.tick()


def with_raytrainer(work, model, dataset, clock, options):
    settings = {"precision": "bf16" if work.bf16 else "fp32", "clip_norm": work.clip_norm}
    with tempfile.TemporaryDirectory() as folder:
        rt.Trainer(
            storage_path=folder,
            workers=0,
            device=options.device,
            loggers=[],
            checkpoints=None,
            progress="none",
            callbacks=[Ticking(clock)],
        ).fit(
            learner(model, optimizer=fused_adamw, compile=options.compile, **settings),
            DataLoader(dataset, work.batch_size),
        )


def with_lightning(work, model, dataset, clock, options):
    import lightning
    from contenders.with_lightning import QUIET, Module

    class Clipping(Module):
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        def on_before_optimizer_step(self, optimizer):
            torch.nn.utils.clip_grad_norm_(self.parameters(), work.clip_norm)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    on_gpu = options.device.type == "cuda"
    trainer = lightning.Trainer(
        accelerator=options.device.type,
        devices=[options.device.index or 0] if on_gpu else 1,
        precision="bf16-mixed" if work.bf16 else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        **QUIET,
    )
    # Whole batches, pinned beforehand, as for the hand-written loop: no collating to wait for.
    tensors = [tensor.pin_memory() if on_gpu else tensor for tensor in dataset.tensors]
    batches = list(zip(*(tensor.split(work.batch_size) for tensor in tensors), strict=True))
    forward = torch.compile(model) if options.compile else model
    module = (Clipping if work.clip_norm else Module)(forward, fused_adamw, lambda: clock)
    trainer.fit(module, DataLoader(batches, batch_size=None))


CONTENDERS = {"by-hand": by_hand, "raytrainer": with_raytrainer, "lightning": with_lightning}


def measure(name, work, options):
    """Milliseconds a step, and the loss afterwards."""
    steps = max(round(work.steps * options.length), 1)
    warmup = max(steps // 5, 5)
    dataset = work.dataset((warmup + steps) * work.batch_size)
    torch.manual_seed(0)
    model, clock = work.model().to(options.device), measurement.Clock(warmup, warmup + steps)
    gc.collect()
    CONTENDERS[name](work, model, dataset, clock, options)
    with torch.no_grad():
        batch = [tensor.to(options.device) for tensor in dataset[: work.batch_size]]
        loss = models.loss_of(model.to(options.device), batch).item()
    if options.compile:
        torch.compiler.reset()
    return clock.step_seconds * 1e3, loss


def main():
    parser = report.parser(__doc__, only=[*CONTENDERS, *workloads(False)], repeats=5)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--length", type=float, default=1.0, help="multiplies the timed steps")
    parser.add_argument("--compile", action="store_true", help="torch.compile, for everyone")
    options = parser.parse_args()
    names, works = report.chosen(CONTENDERS, options.only), workloads(options.tiny)
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU. To see the script run, use --device cpu --tiny")
        torch.cuda.set_device(options.device.index or 0)
        print(torch.cuda.get_device_name())
    if "lightning" in names and importlib.util.find_spec("lightning") is None:
        parser.error("Lightning is not installed. Install it, or use --only by-hand raytrainer")
    torch.set_float32_matmul_precision("high")
    rows, apart = [], []
    for workload in report.chosen(works, options.only):
        times, losses = defaultdict(list), defaultdict(list)
        for name in report.in_turn(names, options.repeats):
            ms, loss = measure(name, works[workload], options)
            times[name].append(ms)
            losses[name].append(loss)
        for name in names:
            share = report.ratio(times.get("raytrainer"), times[name])
            loss = median(losses[name])
            rows.append([workload, name, report.spread(times[name]), share, f"{loss:.4f}"])
            if not abs(loss / median(losses[names[0]]) - 1) <= LOSS_TOLERANCE:
                apart.append(f"The loss of {name} on {workload} differs from that of {names[0]}")
    report.table(["workload", "contender", "ms a step", "raytrainer's time over it", "loss"], rows)
    sys.exit("\n".join(apart) or None)


if __name__ == "__main__":
    main()
