"""What a check has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from raytrainer.redaction import redact
from raytrainer.text import printable


class Finding(NamedTuple):
    kind: str  # "cutting", "workers", "resume" or "error".
    message: str


@dataclass
class Report:
    """
    Attributes:
        findings: What breaks the promise. Each has a `kind`, and a `message` with the fix.
        notes: What the promise excepts, and what could not be tried.
    """

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        title = "The promise holds in the steps tried." if self.ok else "The promise does not hold."
        lines = [*self.findings, *(("note", note) for note in dict.fromkeys(self.notes))]
        return printable(redact("\n".join([title, *(f"  {k}: {text}" for k, text in lines)])))
