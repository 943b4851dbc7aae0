"""Finds the random generators that a user's objects hold, and reseeds them reproducibly.

As with the global generators, each seed is derived from the run's seed and its position.
"""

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

from raytrainer.introspection.object_graph import MAX_WALKED_OBJECTS, walk_objects
from raytrainer.introspection.value_state import digest
from raytrainer.utils.seeding import GENERATOR_TYPES, Key, derive_seed, reseed

T = TypeVar("T")


class _TrackedGenerator(NamedTuple):
    """Holds one of the user's random generators, and a number to mix into each new seed for it.

    That number, the salt, stands for the user's own seed, which thus still affects the results.
    """

    generator: Any
    salt: int  # Stands for the seed that the user gave the generator.
    # It was created while loading, so its initial state depends on the rank or the process.
    created_late: bool


class ObjectGenerators:
    """Finds, seeds and restores the random generators inside the user's objects.

    It searches the objects in `roots` and, with `code`, the closures and globals of their
    functions. `reseed` derives each generator's seed from a key, such as `(seed, epoch, index)`,
    and from the state in which the generator was found. `restore` puts the previous states back, so
    that other code which uses the same generators is not disturbed.
    """

    def __init__(self, roots: Iterable[Any], *, code: bool = False) -> None:
        self._roots, self._follows_code = list(roots), code
        self._tracked: list[_TrackedGenerator] = []
        self._saved_states: list[tuple[Any, Any]] = []  # What `restore` puts back.
        self._searched_pid: int | None = None  # The process in which `run_seeded` last searched.
        self.discover()

    def __bool__(self) -> bool:
        return bool(self._tracked)

    def reseed(self, *key: int | str, device: torch.device | None = None) -> None:
        """Seed the global random generators, and also the generators inside the user's objects.

        The seeds are derived from the positional arguments, `key`, such as `(seed, epoch, index)`.
        """
        reseed(*key, device=device)
        if self._tracked:
            self.reseed_objects(*key)

    def reseed_objects(self, *key: int | str) -> None:
        """Seed the random generators inside the user's objects, but not the global generators.

        The seeds are derived from the arguments, `key`, such as `(seed, epoch, index)`. The
        generators' previous states are saved for `restore`.
        """
        if not self._saved_states:
            self._saved_states = [
                (entry.generator, get_generator_state(entry.generator)) for entry in self._tracked
            ]
        salt_counts = Counter[int]()  # Equally seeded generators still draw independently.
        for generator, salt, _ in self._tracked:
            salt_counts[salt] += 1
            _seed(generator, derive_seed(*key, "own", salt, salt_counts[salt]))

    def restore(self) -> None:
        """Undo `reseed` for the random generators in the user's objects, by restoring their states.

        After several calls of `reseed`, these are the states from before the first call.
        """
        while self._saved_states:
            set_generator_state(*self._saved_states.pop())

    def get_states(self) -> list[tuple[Any, Any]]:
        """Return the states of these generators and of `random`'s and NumPy's global ones."""
        generators = [*_global_host_generators(), *(entry.generator for entry in self._tracked)]
        return [(generator, get_generator_state(generator)) for generator in generators]

    @staticmethod
    def set_states(states: Iterable[tuple[Any, Any]]) -> None:
        """Put the generators back into the states that `get_states` returned."""
        for generator, state in states:
            set_generator_state(generator, state)

    def run_seeded(self, key: Key, load: Callable[[], T]) -> T:
        """Return `load()`, run with the global and the user's random generators seeded from `key`.

        The user's objects may create generators late, as in a `worker_init_fn` or on first use. So
        the first call in each process, and the first after `discover`, searches the objects again
        afterwards. If it finds new generators, it seeds them too and repeats `load`.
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
        """Search the user's objects for random generators, so that `reseed` will seed them.

        Pass `reseeded` if the user's code may have given the generators new seeds, as in
        `set_epoch`. Later seeds are then derived from the generators' current states.
        """
        self.restore()
        if reseeded:
            self._tracked = [entry for entry in self._tracked if entry.created_late]
        self._rescan(created_late=False)
        self._searched_pid = None

    def _rescan(self, created_late: bool) -> bool:
        """Find and track the user's random generators, and return whether any of them is new.

        Pass `created_late` if the search follows the loading of data, which may itself have created
        generators. A new generator's seeds then depend on the generators that were found before
        loading, and not on its own state.
        """
        known = {id(entry.generator): entry for entry in self._tracked}
        inherited = derive_seed(*(entry.salt for entry in self._tracked if not entry.created_late))
        generators = find_generators(self._roots, code=self._follows_code)
        self._tracked = [
            known.get(id(rng))
            or _TrackedGenerator(
                rng, inherited if created_late else digest(get_generator_state(rng)), created_late
            )
            for rng in generators
        ]
        return any(id(rng) not in known for rng in generators)


def global_generators() -> tuple[Any, ...]:
    """Return the global random generators of torch, CUDA, Python and NumPy."""
    return (torch.default_generator, *torch.cuda.default_generators, *_global_host_generators())


def _global_host_generators() -> list[Any]:
    """Return the global random generators of Python and NumPy."""
    bound_methods: tuple[Any, ...] = (random.random, np.random.rand)
    return [method.__self__ for method in bound_methods]


def find_generators(roots: Iterable[Any], *, code: bool = False) -> list[Any]:
    """Return the random generators that can be reached from the objects in `roots`.

    The global generators are left out, and so are those inside a nested `Sampler` or `DataLoader`.
    With `code`, the closures and globals of the user's functions are searched too.
    """
    seen = set(map(id, global_generators()))
    walks = (walk_objects(root, code=code, skip=(DataLoader, Sampler), seen=seen) for root in roots)
    return [
        value for walk in walks for _, value in islice(walk, MAX_WALKED_OBJECTS) if _can_seed(value)
    ]


def _can_seed(value: Any) -> bool:
    """Return whether the value is a random generator that can be seeded."""
    return issubclass(type(value), GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def get_generator_state(generator: Any) -> Any:
    """Return the state of a torch, NumPy or Python random generator."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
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
            bits = getattr(np.random, get_generator_state(generator)["bit_generator"])(seed)
            generator.set_state(bits.state | {"has_gauss": 0, "gauss": 0.0})
