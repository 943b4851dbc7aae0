"""Measure a training step on one GPU, against a tuned hand-written loop and Lightning.

`gpt2` is GPT-2's smallest size, in bf16 with gradient clipping; `small` is an MLP, whose step is
all overhead. Every contender gets the same weights, batches and fused AdamW, and has no logger and
no checkpoints. The hand-written loop copies from memory that was pinned beforehand, and never waits
for the device. `--only` takes contenders, workloads or both. The script needs neither Ray nor
MLflow, and leaves Lightning out if that is not installed.

    python benchmarks/gpu.py --only gpt2
    python benchmarks/gpu.py --device cpu --tiny  # Only checks that the script runs.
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
    """Holds the model, data and training settings of one GPU benchmark task."""

    model: Callable
    dataset: Callable  # Takes the number of samples.
    batch_size: int
    steps: int
    bf16: bool = False
    clip_norm: float | None = None


def make_workloads(tiny):
    """Return the workloads by name, shrunk to a quick check if `tiny`."""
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


def with_pytorch(workload, model, dataset, clock, options):
    """Train one epoch in a hand-written loop that never waits for the device."""
    device = options.device
    tensors = [t.pin_memory() if device.type == "cuda" else t for t in dataset.tensors]
    optimizer = fused_adamw(model)
    forward = torch.compile(model) if options.compile else model
    for batch in zip(*(tensor.split(workload.batch_size) for tensor in tensors), strict=True):
        with torch.autocast(device.type, torch.bfloat16, enabled=workload.bf16):
            loss = models.loss_of(forward, [t.to(device, non_blocking=True) for t in batch])
        loss.backward()
        if workload.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), workload.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


class TickClock(rt.Callback):
    """Ticks a `StepClock` after each step."""

    def __init__(self, clock):
        self._clock = clock

    def on_step_end(self, context):
        self._clock.tick()


def with_raytrainer(workload, model, dataset, clock, options):
    """Train one epoch with raytrainer, in this process."""
    settings = {"precision": "bf16" if workload.bf16 else "fp32", "clip_norm": workload.clip_norm}
    with tempfile.TemporaryDirectory() as folder:
        rt.Trainer(
            storage_path=folder,
            workers=0,
            device=options.device,
            loggers=[],
            checkpoints=None,
            progress="none",
            callbacks=[TickClock(clock)],
        ).fit(
            learner(model, optimizer=fused_adamw, compile=options.compile, **settings),
            DataLoader(dataset, workload.batch_size),
        )


def with_lightning(workload, model, dataset, clock, options):
    """Train one epoch with Lightning, in this process."""
    import lightning
    from contenders.with_lightning import QUIET, TimedModule
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class ClippingModule(TimedModule):
        """Clips the gradient norm, which Lightning refuses to do for a fused optimizer in bf16."""

        def on_before_optimizer_step(self, optimizer):
            torch.nn.utils.clip_grad_norm_(self.parameters(), workload.clip_norm)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    on_gpu = options.device.type == "cuda"
    trainer = lightning.Trainer(
        accelerator=options.device.type,
        devices=[options.device.index or 0] if on_gpu else 1,
        precision="bf16-mixed" if workload.bf16 else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        plugins=[LightningEnvironment()],  # Else it starts MPI if mpi4py is installed.
        **QUIET,
    )
    # Like the hand-written loop, Lightning gets ready, pinned batches and waits for no collation.
    tensors = [tensor.pin_memory() if on_gpu else tensor for tensor in dataset.tensors]
    batches = list(zip(*(tensor.split(workload.batch_size) for tensor in tensors), strict=True))
    forward = torch.compile(model) if options.compile else model
    module = (ClippingModule if workload.clip_norm else TimedModule)(
        forward, fused_adamw, lambda: clock
    )
    trainer.fit(module, DataLoader(batches, batch_size=None))


CONTENDERS = {"by-hand": with_pytorch, "raytrainer": with_raytrainer, "lightning": with_lightning}


def measure(name, workload, options):
    """Train the contender `name`, and return its milliseconds per step and its final loss."""
    steps = max(round(workload.steps * options.length), 1)
    warmup = max(steps // 5, 5)
    dataset = workload.dataset((warmup + steps) * workload.batch_size)
    torch.manual_seed(0)
    model, clock = (
        workload.model().to(options.device),
        measurement.StepClock(warmup, warmup + steps),
    )
    gc.collect()
    CONTENDERS[name](workload, model, dataset, clock, options)
    with torch.no_grad():
        batch = [tensor.to(options.device) for tensor in dataset[: workload.batch_size]]
        loss = models.loss_of(model.to(options.device), batch).item()
    if options.compile:
        torch.compiler.reset()
    return clock.step_seconds * 1e3, loss


def main():
    """Time each contender on each workload, and fail if the losses differ or a target is missed."""
    parser = report.parser(__doc__, only=[*CONTENDERS, *make_workloads(False)], repeats=5)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--length", type=float, default=1.0, help="multiplies the timed steps")
    parser.add_argument("--compile", action="store_true", help="torch.compile every contender")
    parser.add_argument(
        "--target", type=float, help="fail if raytrainer's time over the loop's exceeds this"
    )
    options = parser.parse_args()
    names, by_name = report.chosen(CONTENDERS, options.only), make_workloads(options.tiny)
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no GPU. To see the script run, use --device cpu --tiny")
        torch.cuda.set_device(options.device.index or 0)
        print(f"- Device: {torch.cuda.get_device_name()}")
    if options.target and not {"by-hand", "raytrainer"} <= set(names):
        parser.error("--target needs the contenders by-hand and raytrainer")
    if options.tiny:
        print("- The models are tiny, so the times say nothing about speed.")
    if "lightning" in names and importlib.util.find_spec("lightning") is None:
        if "lightning" in options.only:
            parser.error("Lightning is not installed")
        names.remove("lightning")
        print("- Lightning is not installed, so it is left out.")
    torch.set_float32_matmul_precision("high")
    rows, failures = [], []
    for workload in report.chosen(by_name, options.only):
        times, losses = defaultdict(list), defaultdict(list)
        for name in report.alternating_order(names, options.repeats):
            ms, loss = measure(name, by_name[workload], options)
            print(f"- {workload}, {name}: {ms:.2f} ms a step", flush=True)
            times[name].append(ms)
            losses[name].append(loss)
        for name in names:
            time_ratio = report.ratio(times.get("raytrainer"), times[name])
            loss = median(losses[name])
            rows.append([workload, name, report.spread(times[name]), time_ratio, f"{loss:.4f}"])
            if not abs(loss / median(losses[names[0]]) - 1) <= LOSS_TOLERANCE:
                failures.append(f"The loss of {name} on {workload} differs from that of {names[0]}")
        if options.target:
            ratio = median(times["raytrainer"]) / median(times["by-hand"])
            verdict = f"{workload}: raytrainer takes {ratio:.4f} times as long as the loop"
            print(f"- {verdict}. The target is {options.target}.")
            if ratio > options.target:
                failures.append(f"The target is missed on {verdict}")
    report.table(["workload", "contender", "ms a step", "raytrainer's time over it", "loss"], rows)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
