"""Formats text for messages and tables: short, and without terminal control codes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows them instead of acting on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Collapse all whitespace to single spaces, and escape control characters."""
    return printable(" ".join(text.split()))


def join_names(names: Iterable[str]) -> str:
    """Join the first three distinct names with commas, and say how many more there are."""
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:3]) + (f" and {len(unique) - 3} more" if len(unique) > 3 else "")


def as_markdown_code(text: str) -> str:
    """Indent text as a Markdown code block, so that it is not interpreted as markup."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def join_problems(problems: Sequence[str]) -> str:
    """Join the first three problems with semicolons, and say how many more there are."""
    more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
    return "; ".join(problems[:3]) + more


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, such as "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: Any) -> str:
    """Format a number to five significant digits, and any other value as "-"."""
    return f"{value:.5g}" if isinstance(value, int | float) else "-"


def format_table(table: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Format a table as lines. The first `left` columns are aligned left, and the rest right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    ]
