"""Small models and data, and the plain PyTorch loop that is the tests' oracle."""

import random
import subprocess
import sys
import textwrap
import time
from pathlib import Path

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
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(samples, 4, generator=generator)
    return TensorDataset(inputs, inputs @ torch.randn(4, 2, generator=generator))


def loader(samples=22, batch_size=8, **options):
    return DataLoader(regression(samples), batch_size, **options)


class Noisy(Dataset):
    """Augmented from each of the three global generators."""

    def __init__(self, samples):
        self.clean = regression(samples)

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        inputs, targets = self.clean[index]
        noise = torch.randn(4) + random.random() + np.random.rand()  # noqa: NPY002
        return inputs + 0.1 * noise, targets


def noisy_model():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 2))


def linear():
    return nn.Linear(4, 2)


def mse(model, batch):
    preds = model(batch[0])
    return rt.Output(F.mse_loss(preds, batch[1]), preds=preds, targets=batch[1])


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def learner(**overrides):
    return rt.Learner(**{"model": linear, "step": mse, "optimizer": sgd, **overrides})


def scripted(losses):
    """A validation step whose loss in epoch n is the nth of `losses`."""
    return lambda model, batch: torch.tensor(losses[rt.context().epoch - 1], dtype=torch.float64)


def plain_loop(batches, *, model=linear, step=mse, optimizer=sgd, epochs=1, seed=0, before=None):
    """The trained model. `before(model)` runs between each backward pass and its update."""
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
    actual, expected = (m if isinstance(m, dict) else m.state_dict() for m in (model, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(model, expected):
    assert_close(model, expected, 0)


class At(rt.Callback):
    """Calls `action(context)` at the end of a step, on one worker or on all."""

    def __init__(self, step, action, rank=None):
        self.step, self.action, self.rank = step, action, rank

    def on_step_end(self, context):
        if context.step == self.step and self.rank in (None, context.rank):
            self.action(context)


class Counter(rt.Callback):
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
    return At(step, lambda context: context.stop("the test asked"))


def once(marker):
    """True for the first caller only, in whatever process."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def in_dry_run():
    """Whether the step is being called only to learn about it, as by the probe."""
    try:
        return rt.context()._is_muted
    except rt.ConfigError:
        return False


class Notes:
    """Rows of whole numbers that any process can add to. A dry run of the step adds none."""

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
    """A listener that keeps what it hears."""

    def handle(self, events):
        self.extend(events)

    def close(self):
        pass

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]


def wait_until(condition):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true"
        time.sleep(0.05)
    return value


def assert_all_end(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, processes)))


def python(script, *arguments, cwd, **options):
    """Starts `script` in a process group of its own, with all its output on one pipe."""
    path = Path(cwd, "script.py")
    path.write_text(textwrap.dedent(script))
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    command = [sys.executable, path, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, text=True, **(defaults | options))


def ray_things():
    """The ids of the connected Ray's live actors and placement groups."""
    import ray

    actors = ray._private.state.actors()
    groups = ray.util.placement_group_table()
    return {key for key, actor in actors.items() if actor["State"] != "DEAD"} | {
        key for key, group in groups.items() if group["state"] != "REMOVED"
    }


def peak_megabytes():
    """Of this program alone. `getrusage` would count the process that started it."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def cli(*arguments, **options):
    command = [sys.executable, "-m", "raytrainer", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def kept_pool(keeper, workers, device):
    """The actors inside `keep_workers`, once there is room for so many workers."""
    import ray

    from raytrainer.runtime.ray import nodes

    runtime = keeper.ray(workers)
    runtime.connect()
    pool = keeper.pool(nodes.resolve(workers, device, runtime.own))
    ray.get([slot.group.ready() for slot in pool.slots])
    return pool
