"""Finds the random generators that a user's objects hold, and seeds them like the global ones."""

from __future__ import annotations

import os
import random
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from raytrainer.introspection.object_graph import GENERATOR_TYPES, walk_objects
from raytrainer.introspection.value_state import digest
from raytrainer.utils.seeding import Key, derive_seed, reseed

T = TypeVar("T")

_MAX_OBJECTS = 20_000  # The search looks at no more objects than this beneath one root.


class _TrackedGenerator(NamedTuple):
    """Holds one of the user's random generators, and the salt that is mixed into its seeds."""

    generator: Any
    salt: int  # Stands for the seed that the user gave the generator.
    # It was created while loading, so its initial state depends on the rank or the process.
    created_late: bool


class ObjectGenerators:
    """Finds, seeds and restores the random generators inside the user's objects.

    It searches `roots` and, with `code`, what their functions name. `reseed` makes each generator's
    random numbers a function of a key and of the state in which it was found, and `restore` puts
    the previous states back. So other code that uses the generators in between is not disturbed.
    """

    def __init__(self, roots: Iterable[Any], *, code: bool = False) -> None:
        self._roots, self._follows_code = list(roots), code
        self._tracked: list[_TrackedGenerator] = []
        self._saved_states: list[tuple[Any, Any]] = []  # What `restore` puts back.
        self._searched_pid: int | None = None  # The process that has searched after a load.
        self.discover()

    def __bool__(self) -> bool:
        return bool(self._tracked)

    def reseed(self, *key: int | str, device: torch.device | None = None) -> None:
        """Seed the global random generators, and those in the user's objects, from `key`."""
        reseed(*key, device=device)
        if self._tracked:
            self.reseed_objects(*key)

    def reseed_objects(self, *key: int | str) -> None:
        """Seed only the user's own random generators, and save their states for `restore`."""
        if not self._saved_states:
            self._saved_states = [
                (entry.generator, _get_state(entry.generator)) for entry in self._tracked
            ]
        salt_counts = Counter[int]()  # Equally seeded generators still draw independently.
        for generator, salt, _ in self._tracked:
            salt_counts[salt] += 1
            _seed(generator, derive_seed(*key, "own", salt, salt_counts[salt]))

    def restore(self) -> None:
        """Give the user's random generators the states that they had before the first `reseed`."""
        while self._saved_states:
            _set_state(*self._saved_states.pop())

    def run_seeded(self, key: Key, load: Callable[[], T]) -> T:
        """Seed the global and the user's random generators, and return the result of `load`.

        A process's first use after a `discover` also looks for generators that were made since, as
        by a `worker_init_fn` or on first use. If there are any, it seeds them and calls `load`
        again.
        """
        self.reseed(*key)
        try:
            loaded = load()
        finally:
            self.restore()
        if self._searched_pid == os.getpid():
            return loaded
        self._searched_pid = os.getpid()
        return self.run_seeded(key, load) if self._rescan(created_late=True) else loaded

    def discover(self, *, reseeded: bool = False) -> None:
        """Search the user's objects for random generators.

        Pass `reseeded` if the user may have given them new seeds, as in `set_epoch`.
        """
        self.restore()
        if reseeded:
            self._tracked = [entry for entry in self._tracked if entry.created_late]
        self._rescan(created_late=False)
        self._searched_pid = None

    def _rescan(self, created_late: bool) -> bool:
        """Update the list of the user's random generators, and return whether any is new."""
        known = {id(entry.generator): entry for entry in self._tracked}
        inherited = derive_seed(*(entry.salt for entry in self._tracked if not entry.created_late))
        generators = find_generators(self._roots, code=self._follows_code)
        self._tracked = [
            known.get(id(rng))
            or _TrackedGenerator(
                rng, inherited if created_late else digest(_get_state(rng)), created_late
            )
            for rng in generators
        ]
        return any(id(rng) not in known for rng in generators)


def global_generators() -> tuple[Any, ...]:
    """Return the global random generators of torch, CUDA, Python and NumPy."""
    bound_methods: tuple[Any, ...] = (random.random, np.random.rand)
    return (
        torch.default_generator,
        *torch.cuda.default_generators,
        *(f.__self__ for f in bound_methods),
    )


def find_generators(roots: Iterable[Any], *, code: bool = False) -> list[Any]:
    """Return the random generators that `roots` refer to, except global ones and samplers'."""
    seen = set(map(id, global_generators()))
    walks = (walk_objects(root, code=code, skip=(DataLoader, Sampler), seen=seen) for root in roots)
    return [value for walk in walks for _, value in islice(walk, _MAX_OBJECTS) if _can_seed(value)]


def _can_seed(value: Any) -> bool:
    """Return whether the value is a random generator that can be seeded."""
    return issubclass(type(value), GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def _get_state(generator: Any) -> Any:
    """Return the state of a torch, NumPy or Python random generator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    """Set the state of a torch, NumPy or Python random generator."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    """Seed a torch, NumPy or Python random generator in place."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        try:
            generator.seed(divmod(seed, 1 << 32))
        except TypeError:  # This `RandomState` does not use the Mersenne Twister.
            bits = getattr(np.random, _get_state(generator)["bit_generator"])(seed)
            generator.set_state(bits.state | {"has_gauss": 0, "gauss": 0.0})
