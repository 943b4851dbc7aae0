"""Check that a folder of predictions is this job's before `predict` continues it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from raytrainer.data.feed import StepBatch
from raytrainer.data.nested import fingerprint, is_same_fingerprint
from raytrainer.data.seeding import mix
from raytrainer.errors import ConfigError
from raytrainer.identity.facts import Identity, differences, refusal
from raytrainer.identity.learner import CODE
from raytrainer.storage.files import Files


@dataclass(kw_only=True)
class PredictionIdentity:
    """What a folder's predictions depend on.

    Attributes:
        exact: The fingerprints that every release has stored, such as of the weights.
        job: The model, the code and the data, as a run's identity has them. Only rank 0 needs it.
    """

    files: Files
    exact: dict[str, Any]
    job: Identity
    if_exists: str

    def check(self, progress: dict[str, Any]) -> None:
        """Raise a `ConfigError` if the folder's progress record is that of another job."""
        stored = progress.get("identity", {})
        if other := [k for k, v in self.exact.items() if not is_same_fingerprint(stored.get(k), v)]:
            raise self.refusal(f"another {key}" for key in other)
        found = list(differences(progress.get("job", {}), self.job))
        if any(each.part != CODE for each in found):
            raise self.refusal(found)
        if found and self.if_exists != "resume" and not progress.get("failed_in_code"):
            raise self.refusal(found, "keep the rows that it has")

    def refusal(self, found: Iterable[object], resume: str | None = None) -> ConfigError:
        return refusal(f"output: {self.files} holds another job's predictions", found, resume)


@dataclass
class StreamDigest:
    """The number of a stream's batches that one rank has read, and a fingerprint of them all.

    A batch may be seen again, when the workers start over with smaller microbatches.
    """

    per_rank: bool
    batches: int = 0
    value: int = 0
    _seen: dict[int, int] = field(default_factory=dict)

    def see(self, number: int, window: StepBatch) -> None:
        held = [piece.batch for piece in window.pieces] if self.per_rank else list(window.samples)
        self._seen[number] = fingerprint([list(window.lengths), held])

    def settle(self) -> list[int]:
        """Add the batches that were seen since the last call, and return both numbers."""
        for number in sorted(self._seen):
            self.batches, self.value = number + 1, mix(self.value, self._seen.pop(number))
        return [self.batches, self.value]
