"""Text for the language examples, which needs no download."""

import random
import re
from pydoc_data.topics import topics


def paragraphs(file=None):
    """A text file's, or else those of Python's language reference. Each once, and shuffled."""
    text = file.read_text(encoding="utf-8") if file else "\n\n".join(topics.values())
    # A paragraph that occurs twice must not end up in both sets.
    found = sorted({" ".join(part.split()) for part in re.split(r"\n\s*\n", text)})
    random.Random(0).shuffle(found)
    return found


def split(rows):
    """Those to train on, and a tenth to validate on."""
    if len(rows) < 2:
        raise SystemExit("The text needs at least two paragraphs, with a blank line between them.")
    held_out = max(len(rows) // 10, 1)
    return rows[held_out:], rows[:held_out]
