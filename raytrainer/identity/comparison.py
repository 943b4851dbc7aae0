"""Represents the fingerprints of a run's model, code and data as JSON, and compares two sets.

Such a set is an `Identity`. It maps each part, such as `"model"` or `"train"` for the training
data, to named facts. A fact is a plain value that a message can show, or a dict of digests. A fact
that either identity lacks, or that is `None`, is unknown and is not compared.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrainer.errors import ConfigError
from raytrainer.text import one_line

Facts = dict[str, Any]
Identity = dict[str, Facts]

# Another CPU may round differently. This is the tolerance, as a fraction of the values' norm.
_ROUNDING = 3e-5
# Floats are projected onto sine waves of these frequencies, so that their order matters.
_FREQUENCIES = (1.6180339887, 2.2360679775, 2.7182818285)
_PATH = re.compile(r"(?:[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]|\w+://)\S|\S+/[^\s/]+\.[A-Za-z]\w{1,6}$")
_MAX_PATH_LENGTH = 1024
_MAX_LISTED = 6


class Difference(NamedTuple):
    """Holds one way in which the current model, code, data or settings differ from a stored run's.

    An example is the training data's length, with its stored value in `was` and its current value
    in `now`.
    """

    part: str
    name: str
    was: Any
    now: Any

    def __str__(self) -> str:
        if isinstance(self.was, dict) or isinstance(self.now, dict):
            return f"{self.part}: {self.name} differs"
        return f"{self.part}: {self.name} was {self.was}, and is now {self.now}"


def digest(value: Any) -> dict[str, str]:
    """Hash a JSON value into `{"sha256": hash}`, to compare the value without storing it."""
    text = json.dumps(value, sort_keys=True, default=repr)
    return {"sha256": hashlib.sha256(text.encode()).hexdigest()[:16]}


def is_valid_identity(stored: Any) -> bool:
    """Return whether a value read from JSON is a well-formed set of a run's fingerprints.

    Such an `Identity` maps each part of the run, such as `"model"`, to a dict of named
    fingerprints.
    """
    return isinstance(stored, dict) and all(map(are_valid_facts, stored.values()))


def are_valid_facts(stored: Any) -> bool:
    """Return whether a value read from JSON is a dict that maps names to valid fingerprints."""
    return isinstance(stored, dict) and all(map(_is_valid_fact, stored.values()))


def _is_valid_fact(fact: Any) -> bool:
    """Return whether a fingerprint that was read from JSON has a form that can be compared.

    The only invalid form is a fingerprint of floats, from `SeriesFingerprint`, whose `sums` or
    `norm` entry is malformed.
    """
    if not isinstance(fact, dict) or "sums" not in fact:
        return True
    sums = fact["sums"]
    if not isinstance(sums, list) or len(sums) != len(_FREQUENCIES):
        return False
    return all(isinstance(number, int | float) for number in (*sums, fact.get("norm")))


def is_path(text: str) -> bool:
    """Return whether the text looks like a path or a URI, which may differ between machines."""
    return len(text) < _MAX_PATH_LENGTH and bool(_PATH.match(text))


class SeriesFingerprint:
    """Fingerprints a series of values. Floats are compared up to rounding, all else exactly."""

    def __init__(self, numbers_per_array: int) -> None:
        self._numbers_per_array = numbers_per_array
        self._exact = hashlib.sha256()
        self._floats: list[np.ndarray] = []

    def add(self, value: Any) -> None:
        """Extend the fingerprint with a tensor, an array, a list, a number or a string.

        Of a string that looks like a file path, only the base name counts.
        """
        if isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._add_array(value.shape, value.flat[:: self._stride(value.size)])
        elif isinstance(value, np.ndarray | np.generic):
            self.add(value.tolist())
        elif isinstance(value, list):
            for item in value:
                self.add(item)
        elif isinstance(value, float):
            self._floats.append(np.array([value]))
        elif isinstance(value, str) and is_path(value):
            self._hash_exactly(re.split(r"[/\\]", value.partition("?")[0])[-1])
        else:
            self._hash_exactly(
                value if isinstance(value, int | str | bytes) else type(value).__name__
            )

    def fact(self) -> dict[str, Any]:
        """Return the fingerprint of all the added values, as a dict that can be stored as JSON.

        Values other than floats are covered by a hash. Floats are covered by a few weighted sums
        and a norm, which can be compared with a tolerance for rounding.
        """
        fact: dict[str, Any] = {"sha256": self._exact.hexdigest()[:16]}
        if self._floats:
            # The arcsinh keeps a column of large numbers from hiding the others.
            values = np.concatenate(self._floats)
            values = np.arcsinh(np.nan_to_num(values, nan=0.5, posinf=1e30, neginf=-1e30))
            positions = np.arange(1, len(values) + 1, dtype=np.float64)
            fact["sums"] = [float(np.sum(values * np.sin(positions * f))) for f in _FREQUENCIES]
            fact["norm"] = float(np.sqrt(np.sum(values * values)))
        return fact

    def _stride(self, size: int) -> int:
        """Return the stride at which to sample a flattened array of `size` elements.

        The stride shares no factor with `size`, so that the sample does not keep to a few columns.
        """
        return next(n for n in count(size // self._numbers_per_array + 1) if math.gcd(n, size) == 1)

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        """Add a tensor's shape and evenly spaced elements to the fingerprint.

        Meta, nested and quantized tensors are skipped.
        """
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if tensor.is_sparse:
            self.add([tensor.coalesce().indices(), tensor.coalesce().values()])
        elif is_dense and not tensor.is_meta and type(tensor.detach()) is torch.Tensor:
            flat = tensor.detach().reshape(-1)[:: self._stride(tensor.numel())].cpu()
            flat = torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat
            self._add_array(
                tuple(tensor.shape), (flat.double() if flat.is_floating_point() else flat).numpy()
            )
        elif is_dense and not tensor.is_meta:
            self._add_tensor(tensor.as_subclass(torch.Tensor))

    def _add_array(self, shape: tuple[int, ...], values: np.ndarray) -> None:
        """Add an array's shape and sampled elements to the fingerprint.

        Integers are hashed. Floats are kept aside, to be compared up to rounding.
        """
        self._hash_exactly(shape)
        if values.dtype.kind == "f":
            self._floats.append(values.astype(np.float64).reshape(-1))
        else:
            self._exact.update(values.astype("<i8").tobytes())

    def _hash_exactly(self, value: Any) -> None:
        """Add a value's `repr` to the fingerprint's hash, which covers everything but floats."""
        self._exact.update(f"{value!a};".encode())


def fingerprint_values(values: Iterable[Any], numbers_per_array: int = 4096) -> dict[str, Any]:
    """Return one JSON fingerprint of a series of tensors, arrays, numbers or strings."""
    fingerprint = SeriesFingerprint(numbers_per_array)
    for value in values:
        fingerprint.add(value)
    return fingerprint.fact()


def facts_match(was: Any, now: Any) -> bool:
    """Return whether a stored value or fingerprint matches the current one, up to rounding.

    None means unknown, and matches anything. A fingerprint may be a dict of alternative digests,
    such as one for this Python version and one for all versions. Then only the first key that both
    `was` and `now` have is compared.
    """
    if was is None or now is None:
        return True
    if not (isinstance(was, dict) and isinstance(now, dict)):
        return bool(was == now)
    if (key := next((key for key in now if key in was), None)) is None or was[key] != now[key]:
        return False
    if "sums" not in was or "sums" not in now:
        return ("sums" in was) == ("sums" in now)
    return bool(np.allclose(was["sums"], now["sums"], rtol=0, atol=_ROUNDING * was["norm"]))


def differences(was: Mapping[str, Facts], now: Mapping[str, Facts]) -> Iterator[Difference]:
    """Yield each way in which the current model, code and data differ from a stored result's.

    `was` has the stored fingerprints and `now` the current ones. A fingerprint that only one of the
    two has is not compared.
    """
    for part, facts in now.items():
        before = was.get(part, {})
        for name, fact in facts.items():
            if not facts_match(before.get(name), fact):
                yield Difference(part, name, before[name], fact)


def merge_identities(base: Mapping[str, Facts], newer: Mapping[str, Facts]) -> Identity:
    """Return the union of two sets of fingerprints of a run's model, code and data.

    Where both have a fingerprint of the same name, that of `newer` wins, unless it is None.
    """
    return {
        part: base.get(part, {}) | {k: v for k, v in newer.get(part, {}).items() if v is not None}
        for part in {**base, **newer}
    }


def format_differences(mismatches: Iterable[object]) -> str:
    """Format the first few differences from a stored run as one line of a message."""
    texts = list(map(str, mismatches))
    more = f"; and {len(texts) - _MAX_LISTED:,} more" if len(texts) > _MAX_LISTED else ""
    return one_line("; ".join(texts[:_MAX_LISTED]) + more)


def mismatch_error(
    problem: str, mismatches: Iterable[object], resume_effect: str | None
) -> ConfigError:
    """Return the error for a stored result that came from a different model, code or data.

    The message lists the `mismatches` and the user's options. `resume_effect` says what
    `if_exists="resume"` would do. It is None if resuming is not an option.
    """
    resume_hint = (
        f'; or if_exists="resume" to {resume_effect}'
        if resume_effect
        else '. Not even "resume" can mix them'
    )
    return ConfigError(
        f"{one_line(problem)} ({format_differences(mismatches)}). Nothing was changed. "
        "Choose a new name; or pass "
        f'if_exists="restart" to move it aside and start over{resume_hint}.'
    )
