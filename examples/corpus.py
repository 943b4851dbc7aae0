"""Provides text for the language examples, without a download."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics


def paragraphs(file=None):
    """Return the unique paragraphs of a text file or of Python's language reference, shuffled."""
    text = Path(file).read_text(encoding="utf-8") if file else "\n\n".join(topics.values())
    # A paragraph that occurs twice must not end up in both sets.
    unique = sorted({" ".join(part.split()) for part in re.split(r"\n\s*\n", text)})
    random.Random(0).shuffle(unique)
    return unique


def split(rows):
    """Split the rows into nine tenths for training and one tenth for validation."""
    if len(rows) < 2:
        raise SystemExit("The text needs at least two paragraphs, with a blank line between them.")
    held_out = max(len(rows) // 10, 1)
    return rows[held_out:], rows[:held_out]
