"""Small models and data, the plain PyTorch loop that is the tests' oracle, and process helpers."""

import contextlib
import io
import os
import random
import subprocess
import sys
import textwrap
import time
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import raytrainer as rt

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 200


def regression(samples=22):
    """Return a fixed linear regression dataset with 4 inputs and 2 targets."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(samples, 4, generator=generator)
    return TensorDataset(inputs, inputs @ torch.randn(4, 2, generator=generator))


def loader(samples=22, batch_size=8, **options):
    """Return a `DataLoader` over `regression`. By default its batches have 8, 8 and 6 samples."""
    return DataLoader(regression(samples), batch_size, **options)


class Noisy(Dataset):
    """Adds noise to `regression` from the global generators of torch, Python and NumPy."""

    def __init__(self, samples):
        self.clean = regression(samples)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        inputs, targets = self.clean[index]
        noise = torch.randn(4) + random.random() + np.random.rand()  # noqa: NPY002
        return inputs + 0.1 * noise, targets


def noisy_model():
    """Return a small MLP with dropout, whose training depends on the random state."""
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 2))


def linear():
    """Return the linear model that fits `regression`."""
    return nn.Linear(4, 2)


def mse(model, batch):
    """Return the mean squared error of a batch, with its predictions and targets."""
    preds = model(batch[0])
    return rt.Output(F.mse_loss(preds, batch[1]), preds=preds, targets=batch[1])


def sgd(model):
    """Return SGD with momentum, so that the optimizer has state to lose."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adamw(model):
    """Return AdamW over all of the model's parameters."""
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def learner(**overrides):
    """Return a `Learner` of `linear`, `mse` and `sgd`, with any field overridden."""
    return rt.Learner(**{"model": linear, "step": mse, "optimizer": sgd, **overrides})


def scripted(losses):
    """Return a validation step whose loss in epoch n is the nth of `losses`."""
    return lambda model, batch: torch.tensor(losses[rt.context().epoch - 1], dtype=torch.float64)


def plain_loop(batches, *, model=linear, step=mse, optimizer=sgd, epochs=1, seed=0, before=None):
    """Train in a plain PyTorch loop, and return the model.

    `before(model)` runs between each backward pass and its update.
    """
    torch.manual_seed(seed)
    model = model()
    optimizer = optimizer(model)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            output = step(model, batch)
            getattr(output, "loss", output).backward()
            if before:
                before(model)
            optimizer.step()
    return model


def assert_close(model, expected, tolerance=1e-6):
    """Assert that two models, or state dicts, agree within the tolerance."""
    actual, expected = (m if isinstance(m, dict) else m.state_dict() for m in (model, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(model, expected):
    """Assert that two models, or state dicts, are exactly equal."""
    assert_close(model, expected, 0)


class At(rt.Callback):
    """Calls `action(context)` at the end of a step, on one worker or on all."""

    def __init__(self, step, action, rank=None):
        self.step, self.action, self.rank = step, action, rank

    def on_step_end(self, context):
        if context.step == self.step and self.rank in (None, context.rank):
            self.action(context)


class Counter(rt.Callback):
    """Counts the steps in its saved state, and logs the count as "counted"."""

    def __init__(self):
        self.steps = 0

    def on_step_end(self, context):
        self.steps += 1
        context.log("counted", self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def stop_at(step):
    """Return a callback that interrupts the run after a step."""
    return At(step, lambda context: context.stop("the test asked"))


def once(marker):
    """Return True to the first caller with this marker file, in whatever process."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def in_dry_run():
    """Return whether the step is being called only to inspect it, as the loss probe does."""
    try:
        return rt.context().is_trial
    except rt.ConfigError:
        return False


class Notes:
    """Collects rows of integers from any process in a file. A dry run of the step adds none."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, *row):
        if not in_dry_run():
            with self.path.open("a") as file:
                file.write(" ".join(map(str, row)) + "\n")

    def rows(self):
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]


class Events(list):
    """Collects the events that it receives as a logger or a progress display."""

    def handle(self, events):
        self.extend(events)

    def close(self):
        pass

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]


def wait_until(condition):
    """Poll a condition, and return its first true value. Fail after `PATIENCE_SECONDS`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true"
        time.sleep(0.05)
    return value


def assert_all_end(processes):
    """Wait until each of the `psutil` processes has exited."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, processes)))


def python(script, *arguments, cwd, **options):
    """Start `script` in a process group of its own, with all its output on one pipe."""
    path = Path(cwd, "script.py")
    path.write_text(textwrap.dedent(script))
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    command = [sys.executable, path, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, text=True, **(defaults | options))


def ray_things():
    """Return the ids of the connected Ray's live actors and placement groups."""
    import ray

    actors = ray._private.state.actors()
    groups = ray.util.placement_group_table()
    return {key for key, actor in actors.items() if actor["State"] != "DEAD"} | {
        key for key, group in groups.items() if group["state"] != "REMOVED"
    }


def peak_megabytes():
    """Return this process's peak memory. `getrusage` would count its parent's too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def stored_bytes(folder):
    """Return the contents of all files under a folder, concatenated."""
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def cli(*arguments, **options):
    """Run the command line in a new process, and return the completed process."""
    command = [sys.executable, "-m", "raytrainer", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def cli_in_process(*arguments, cwd="."):
    """Run the command line in this process, which saves its start. Return what `cli` returns."""
    from raytrainer.cli import main

    command, stdout, stderr = ["raytrainer", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(cwd),
        mock.patch.multiple(sys, argv=command, stdout=stdout, stderr=stderr),
    ):
        try:
            main()
        except SystemExit as ended:
            code = ended.code or 0
    return subprocess.CompletedProcess(command, code, stdout.getvalue(), stderr.getvalue())


def process_id():
    """Return a number that identifies the calling process, also one that a thread simulates."""
    from thread_processes import current_process

    process = current_process()
    return zlib.crc32(process.name.encode()) if process else os.getpid()


def file_contents(folder):
    """Return the bytes of every file under a folder, by path."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def kept_pool(keeper, workers, device):
    """Return the actor pool of a `keep_workers` block, once it has placed so many workers."""
    import ray

    from raytrainer.runtime.ray import nodes

    runtime = keeper.ray(workers)
    runtime.connect()
    pool = keeper.pool(nodes.resolve(workers, device, runtime.is_private))
    ray.get([slot.group.ready() for slot in pool.slots])
    return pool
