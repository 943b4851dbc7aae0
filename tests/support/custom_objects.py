"""Custom loaders, samplers, optimizers and modules, with state in unusual places."""

import random

import helpers
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

import raytrainer as rt


def seen_by(trainer, data, rows=lambda batch: batch, resume_from=None, **options):
    """Fit in this process. Return the numbers that the steps saw, and the result."""
    seen = []

    def step(model, batch):
        seen.extend(torch.as_tensor(rows(batch)).flatten().tolist())
        return model.weight.sum()

    return seen, trainer.fit(helpers.learner(step=step, **options), data, resume_from=resume_from)


def resumed(trainer, learner, stop=4, callbacks=list, data=helpers.loader, **settings):
    """Stop a run after a step, resume it, and return the result.

    `learner`, `callbacks` and `data` are factories, since a restarted script has new objects.
    """
    settings = {"name": "resumed", "epochs": 3, **settings}
    trainer(callbacks=[*callbacks(), helpers.stop_at(stop)], **settings).fit(learner(), data())
    return trainer(callbacks=callbacks(), **settings).fit(learner(), data())


class Scaled(DataLoader):
    """Halves the inputs in its own `__iter__`."""

    def __iter__(self):
        return ((inputs / 2, targets) for inputs, targets in super().__iter__())


class Passing(DataLoader):
    """Overrides `__iter__` without changing a batch, so that the trainer must call it."""

    def __iter__(self):
        yield from super().__iter__()


class Fading(DataLoader):
    """Divides the inputs by the number of epochs that it has begun."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((inputs / self.passes, targets) for inputs, targets in super().__iter__())


class InPlace(Sampler):
    """Shuffles its list in place, so each epoch's order depends on all earlier ones."""

    def __init__(self, samples):
        self.order = list(range(samples))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Rotating(InPlace):
    """Rotates its order at the end of each epoch."""

    def __iter__(self):
        yield from self.order
        self.order = self.order[5:] + self.order[:5]


class Counting(Sampler):
    """Seeds its shuffle with its own count of epochs."""

    def __init__(self, samples):
        self.samples, self.passes, self.generator = samples, 0, torch.Generator()

    def __len__(self):
        return self.samples

    def __iter__(self):
        self.generator.manual_seed(self.passes)
        self.passes += 1
        return iter(torch.randperm(self.samples, generator=self.generator).tolist())


class Drawing(IterableDataset):
    """Streams rows that its own generator draws."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        rows = helpers.regression()
        return (rows[self.generator.integers(22)] for _ in range(22))


class Rows(IterableDataset):
    """Streams rows, saves its position in `state_dict`, and rewinds at its end."""

    def __init__(self, samples=22):
        self.samples, self.next = samples, 0

    def __iter__(self):
        while self.next < self.samples:
            self.next += 1
            yield helpers.regression(self.samples)[self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Buffered(IterableDataset):
    """Shuffles through a buffer. Its saved position omits the buffer, and never rewinds."""

    def __init__(self):
        self.read, self.start = 0, 0

    def __iter__(self):
        self.read, self.start, buffer, generator = self.start, 0, [], random.Random(0)
        for row in list(helpers.regression())[self.read :]:
            self.read += 1
            buffer.append(row)
            if len(buffer) > 5:
                yield buffer.pop(generator.randrange(5))
        yield from buffer

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = self.read = state["read"]


class Again:
    """Calls `make` for a new iterable in each epoch."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def _two_copies(make):
    return lambda: (make(), make())


def _shards():
    """Return `Shards` whose closure reshuffles in each epoch, and its plain equivalent."""

    def shuffler():
        batches, generator = list(helpers.loader()), random.Random(0)

        def shard(_=None):
            generator.shuffle(batches)
            return list(batches)

        return shard

    return rt.Shards(shuffler()), Again(shuffler())


# Each entry builds data for the trainer and equal data for the plain loop, of three batches.
SOURCES = {
    "plain": _two_copies(helpers.loader),
    "subclass": _two_copies(lambda: Fading(helpers.regression(), 8)),
    "rotating sampler": _two_copies(lambda: helpers.loader(sampler=Rotating(22))),
    "counting sampler": _two_copies(lambda: helpers.loader(sampler=Counting(22))),
    "own generator": _two_copies(lambda: DataLoader(Drawing(), 8)),
    "own position": _two_copies(lambda: DataLoader(Rows(), 8)),
    "lossy position": _two_copies(lambda: DataLoader(Buffered(), 8)),
    "whole": lambda: (
        rt.WholeBatches(helpers.loader(sampler=Rotating(22))),
        helpers.loader(sampler=Rotating(22)),
    ),
    "shards": _shards,
}


class Lookahead(torch.optim.Optimizer):
    """Wraps Adam. Its `state_dict` holds neither the inner optimizer nor its own step count."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.inner, self.steps = torch.optim.Adam(self.param_groups), 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.steps += 1
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.grad is not None:
                slow = self.state[parameter].setdefault("slow", parameter.clone())
                if self.steps % 3 == 0:
                    parameter.copy_(slow.lerp_(parameter, 0.5))


class Nested:
    """Acts as an optimizer without being an `Optimizer`, and has its own `state_dict` format."""

    def __init__(self, parameters):
        self.inner, self.history = torch.optim.SGD(parameters, 0.05, 0.9), [1.0]
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

    def step(self):
        self.history.append(self.history[-1] * 0.9)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None if parameter.grad is None else parameter.grad * self.history[-1]
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "history": self.history}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.history = state["history"]


class Normalized(torch.optim.SGD):
    """Divides by the norm of all gradients, so its parameters cannot be updated apart."""

    def step(self, closure=None):
        gradients = [p.grad for p in self.param_groups[0]["params"] if p.grad is not None]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients).item())
        super().step()


OPTIMIZERS = {
    "sgd": helpers.sgd,
    "wrapper": lambda model: Lookahead(model.parameters()),
    "nested": lambda model: Nested(model.parameters()),
    "coupled": lambda model: Normalized(model.parameters(), 0.05, 0.9),
}


def masked():
    """Return a model with a hook that masks its gradient."""
    model = helpers.linear()
    model.weight.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0, 1, 0]))
    return model


def frozen_norm():
    """Return a model whose BatchNorm is in eval mode."""
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Linear(4, 2))


def frozen_part():
    """Return a model whose first block is frozen and in eval mode."""
    part = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()
    return nn.Sequential(part, nn.Linear(4, 2))


class Versioned(nn.Linear):
    """Negates a weight that was saved by a module version before 3."""

    _version = 3

    def __init__(self):
        super().__init__(4, 2)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 0) < 3:
            state[f"{prefix}weight"] = -state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


MODULES = {
    "linear": helpers.linear,
    "hook": masked,
    "frozen norm": frozen_norm,
    "frozen part": frozen_part,
    "versioned": Versioned,
}

BACKBONE = nn.Linear(4, 4)


def on_backbone():
    """Return a model that contains a module-level layer, as an imported backbone is."""
    return nn.Sequential(BACKBONE, nn.Linear(4, 2))
