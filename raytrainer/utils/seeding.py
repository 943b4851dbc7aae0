"""Derives random seeds from the run's progress, so that checkpoints need no generator state."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import os
import random
from collections.abc import Iterator

import numpy as np
import torch

from raytrainer.utils.device import accelerator_for

Key = tuple[int | str, ...]

_HASHER = hashlib.blake2b(digest_size=8)
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# The device that `seeding_device` has chosen, and the process in which it did.
_default_device: contextvars.ContextVar[tuple[torch.device, int] | None] = contextvars.ContextVar(
    "default_device", default=None
)


def derive_seed(*key: int | str) -> int:
    """Hash a key, such as `(seed, "train", epoch)`, into a 63-bit random seed.

    Keys that differ anywhere give unrelated seeds.
    """
    hasher = _HASHER.copy()
    hasher.update("/".join(map(str, key)).encode())
    return int.from_bytes(hasher.digest(), "little") >> 1


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seed the global random generators of torch, NumPy and `random` from a hash of `key`."""
    seed = reseed_torch(*key, device=device)
    random.seed(seed)
    np.random.seed(seed >> 31)  # noqa: NPY002 - users' code draws from the global generator.


def reseed_torch(*key: int | str, device: torch.device | None = None) -> int:
    """Seed torch's generators for the CPU and `device` from a hash of `key`, and return the seed.

    `torch.manual_seed`, which seeds every device, costs a hundred times as much.
    """
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)
    if device is None and (default := _default_device.get()) and default[1] == os.getpid():
        device = default[0]
    if device is not None:
        accelerator_for(device).seed(seed)
    return seed


def draw_seed() -> int:
    """Draw a seed from torch's generator for the CPU, without waiting for any device."""
    return int(torch.randint(1 << 62, (), device="cpu"))


@contextlib.contextmanager
def seeding_device(device: torch.device) -> Iterator[None]:
    """Make `reseed` also seed `device` in the block, except in processes that are forked there."""
    token = _default_device.set((device, os.getpid()))
    try:
        yield
    finally:
        _default_device.reset(token)


def seeded_like(generator: object, seed: int) -> object | None:
    """Return a new random generator of the same type as `generator`, seeded from `seed`.

    Return None if `generator` is not a torch, NumPy or Python random generator.
    """
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(
            derive_seed(seed, generator.initial_seed())
        )
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(seed)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(seed >> 31)
    return random.Random(seed) if isinstance(generator, random.Random) else None


def seed_everything(seed: int) -> None:
    """Seed torch, NumPy and `random` with `seed` itself, as a plain PyTorch script would.

    A model that is built next gets the same initial weights as in such a script.
    """
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002


@contextlib.contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators of torch, NumPy and `random` when the block ends."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with accelerator_for(device).fork_rng():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
