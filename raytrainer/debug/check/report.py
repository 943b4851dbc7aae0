"""Defines the report that `Trainer.check` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from raytrainer.redaction import redact
from raytrainer.text import printable


class Finding(NamedTuple):
    """Describes one problem that `Trainer.check` has found.

    Attributes:
        kind: What changed the result: `"cutting"` (splitting a batch into microbatches),
            `"workers"` or `"resume"`. It is `"error"` if the code did not run at all.
        message: What went wrong, and how to fix it.
    """

    kind: str
    message: str


@dataclass
class Report:
    """Holds what `Trainer.check` has found. `str(report)` gives a readable summary.

    Attributes:
        findings: The problems that make results depend on microbatching, the worker count or a
            resume. Each has a `kind`, and a `message` that includes the fix.
        notes: Warnings from the check's runs, and comparisons that could not be made.
    """

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Return whether the check has found no problem. Notes do not count as problems."""
        return not self.findings

    def __str__(self) -> str:
        title = "The check found no problem in the steps tried." if self.ok else "The check failed."
        lines = [*self.findings, *(("note", note) for note in dict.fromkeys(self.notes))]
        return printable(redact("\n".join([title, *(f"  {kind}: {text}" for kind, text in lines)])))
