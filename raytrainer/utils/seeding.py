"""Randomness as a function of the position, so that a checkpoint needs no generator state."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from raytrainer.utils.device import accelerator_for

Key = tuple[int | str, ...]

_HASHER = hashlib.blake2b(digest_size=8)


def mix(*key: int | str) -> int:
    """A 63-bit seed. Keys that differ anywhere give unrelated seeds."""
    hasher = _HASHER.copy()
    hasher.update("/".join(map(str, key)).encode())
    return int.from_bytes(hasher.digest(), "little") >> 1


def reseed(*key: int | str, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`."""
    seed = reseed_torch(*key, device=device)
    random.seed(seed)
    np.random.seed(seed >> 31)  # noqa: NPY002 - users' code draws from the global generator.


def reseed_torch(*key: int | str, device: torch.device | None = None) -> int:
    """Seed only the generators in use: `torch.manual_seed` costs a hundred times as much."""
    seed = mix(*key)
    torch.default_generator.manual_seed(seed)
    if device is not None:
        accelerator_for(device).seed(seed)
    return seed


def seeded_like(generator: object, seed: int) -> object | None:
    """A new generator of the same kind, or `None` if `generator` is none."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(mix(seed, generator.initial_seed()))
    if isinstance(generator, np.random.Generator):
        return np.random.default_rng(seed)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(seed >> 31)
    return random.Random(seed) if isinstance(generator, random.Random) else None


def seed_everything(seed: int) -> None:
    """What a plain script does before it builds its model, so both build the same one."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Give the caller's generators back as they were."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with accelerator_for(device).keeping_generators():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
