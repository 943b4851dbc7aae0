"""Converts users' names into keys that experiment trackers accept."""

from __future__ import annotations

import hashlib
import re

_MAX_KEY_LENGTH = 250


def sanitize_key(name: str, allowed: str = r"\w\-. :/", length: int = _MAX_KEY_LENGTH) -> str:
    """Convert a name into a key that is safe as a path. A changed name gets a unique suffix."""
    parts = re.sub(f"[^{allowed}]", "_", name).split("/")
    key = "/".join(part if part.strip(".") else "_" for part in parts).replace("..", "__")
    if key == name and len(key) <= length:
        return key
    suffix = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:4]
    return f"{key[: length - 5]}-{suffix}"
