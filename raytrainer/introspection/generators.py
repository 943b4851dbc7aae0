"""Seeds the random generators that the user's own objects hold, as the global ones are seeded."""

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

from raytrainer.introspection.object_graph import GENERATORS, reachable
from raytrainer.introspection.value_state import digest
from raytrainer.utils.seeding import Key, mix, reseed

T = TypeVar("T")

_OBJECTS = 20_000  # The most that are looked at beneath one root.


class _Owned(NamedTuple):
    generator: Any
    salt: int  # It stands for the seed that the user gave it.
    late: bool  # It was made while loading, so its own state depends on the rank or the process.


class ObjectGenerators:
    """The generators that `roots` hold. With `code`, also those in their closures and globals.

    `reseed` makes each one's draws a function of a key and of the state in which it was found, and
    `restore` gives the states back. So whatever else draws from them in between is not disturbed.
    """

    def __init__(self, roots: Iterable[Any], *, code: bool = False) -> None:
        self._roots, self._code = list(roots), code
        self._owned: list[_Owned] = []
        self._states: list[tuple[Any, Any]] = []  # To give back.
        self._searched_by: int | None = None  # The process that has looked for late ones.
        self.find()

    def __bool__(self) -> bool:
        return bool(self._owned)

    def reseed(self, *key: int | str, device: torch.device | None = None) -> None:
        """Seed the global generators, and these."""
        reseed(*key, device=device)
        if self._owned:
            self.reseed_own(*key)

    def reseed_own(self, *key: int | str) -> None:
        """Seed these alone."""
        if not self._states:
            self._states = [(each.generator, _state(each.generator)) for each in self._owned]
        alike = Counter[int]()  # Two that the user seeded alike still draw independently.
        for generator, salt, _ in self._owned:
            alike[salt] += 1
            _seed(generator, mix(*key, "own", salt, alike[salt]))

    def restore(self) -> None:
        """Give the generators the states that they had before the first `reseed`."""
        while self._states:
            _set_state(*self._states.pop())

    def run(self, key: Key, load: Callable[[], T]) -> T:
        """Return what `load` gives while the global generators and these are seeded by `key`.

        A process's first call after a `find` also looks for generators that were made since, as by
        a `worker_init_fn` or on first use. If there are any, it seeds them and calls `load` again.
        """
        self.reseed(*key)
        try:
            loaded = load()
        finally:
            self.restore()
        if self._searched_by == os.getpid():
            return loaded
        self._searched_by = os.getpid()
        return self.run(key, load) if self._update(late=True) else loaded

    def find(self, *, reseeded: bool = False) -> None:
        """Look for generators again. With `reseeded`, the user may have given them new seeds."""
        self.restore()
        if reseeded:
            self._owned = [each for each in self._owned if each.late]
        self._update(late=False)
        self._searched_by = None

    def _update(self, late: bool) -> bool:
        """Keep the salts of the generators that are known. Return whether any is new."""
        known = {id(each.generator): each for each in self._owned}
        inherited = mix(*(each.salt for each in self._owned if not each.late))
        found = generators_in(self._roots, code=self._code)
        self._owned = [
            known.get(id(each)) or _Owned(each, inherited if late else digest(_state(each)), late)
            for each in found
        ]
        return any(id(each) not in known for each in found)


def global_generators() -> tuple[Any, ...]:
    draws: tuple[Any, ...] = (random.random, np.random.rand)
    return torch.default_generator, *torch.cuda.default_generators, *(f.__self__ for f in draws)


def generators_in(roots: Iterable[Any], *, code: bool = False) -> list[Any]:
    """Return the generators beneath `roots`, but for the global ones and those of samplers."""
    seen = set(map(id, global_generators()))
    walks = (reachable(root, code=code, skip=(DataLoader, Sampler), seen=seen) for root in roots)
    return [value for walk in walks for _, value in islice(walk, _OBJECTS) if _can_seed(value)]


def _can_seed(value: Any) -> bool:
    return issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        try:
            generator.seed(divmod(seed, 1 << 32))
        except TypeError:  # A `RandomState` over another bit generator than the Mersenne Twister.
            bits = getattr(np.random, _state(generator)["bit_generator"])(seed)
            generator.set_state(bits.state | {"has_gauss": 0, "gauss": 0.0})
