"""Removes secrets from text and data before they are stored or shown.

A secret is recognised by its place in a URI, by a name such as `api_key` that it is stored under,
by a token prefix such as `hf_`, or by being a known value. The known values come from the
environment, from Hugging Face's token file, and from whatever this process has seen stored under
such a name. A known value is never forgotten.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import mmap
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from raytrainer.config_objects import as_container
from raytrainer.text import printable

HIDDEN = "***"

_LOGIN = re.compile(r"(?<=://)(?:[^\s/@:]{0,256}:[^\s@]{0,1024}@)?(?:[^\s/@]{0,1024}@)*")
_QUERY = re.compile(
    r"(?i)([?&;#](?:code|[\w.-]{0,40}(?:token|secret|pass(?:word|wd|phrase)?|pwd|key|sig|signature"
    r"|credential|auth|authorization|jwt|sas|session)s?)=)(?!\*\*\*)[^\s&;'\"]+"
)
_SECRET = (
    r"pass(?:word|wd|phrase)s?|[_.-]pwd|(?:api|access|secret|private|account|license|auth|signing"
    r"|encryption|subscription|master|wandb|openai|anthropic|hf|huggingface|comet|aws|ssh)"
    r"[_.-]?keys?|(?:api|access|auth|bearer|session"
    r"|refresh|security|tracking|sas|hf|hub|github|databricks|slack)[_.-]?token"
)
_ALSO_PROSE = "secrets?|credentials?|authorization"  # After these, a bare colon begins no value.
_SECRET_NAME = re.compile(rf"(?i)(?:{_SECRET}|{_ALSO_PROSE})$")
_QUOTED = r"""b?'[^'\n]+'|b?"[^"\n]+\""""
_PAIR = re.compile(
    rf"""(?i)((?:{_SECRET}|{_ALSO_PROSE})(?: ?= ?|['"](?:: ?|, (?=['"])))|(?:{_SECRET}): """
    rf"|--[\w-]{{0,30}}(?:{_SECRET}) (?!-)|authorization: ?(?:bearer|basic|token) )"
    rf"""(?!\*\*\*|(?:None|True|False)\b)(?:{_QUOTED}|[^\s&;'"=]+)"""
)
# Such a name may hold a secret, but may also hold a tokenizer's special token.
_AMBIGUOUS_NAME = re.compile(r"(?:^|_)(?:token|auth|pwd|pass)$")
_AMBIGUOUS_PAIR = re.compile(rf"""(?i)\b(\w{{0,40}}token)(=|['"]: ?)({_QUOTED})""")
_SECRET_STEM = re.compile("key|token|pass|pwd|secret|author|credent")  # Every pair has one.
_TOKENIZER_NAME = re.compile(
    r"(?:^|_)(?:pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|mask|start|end|stop|special"
    r"|blank|image|audio|video|placeholder|initializer|prefix|delimiter|per|next|last)_token$"
)
_PLAIN_VALUE = re.compile(r"[<\[].*|.{0,5}|forward|backward")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ANY_SECRET_NAME = re.compile(r"(?i)key|token|pass|pwd|secret|auth|credential")
_ISSUED_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{40,}"
    r"|sk-(?:proj-|ant-)[\w-]{40,}|sk-[A-Za-z0-9]{40,}|xox[abprs]-[\w-]{24,}|glpat-[\w-]{20,})"
)
_PASSWORD_IN_URI = re.compile(r"://[^\s/@:]{0,256}:([^\s/@]{1,1024})@")
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:token|secret|password|pat|sas|jwt)(?:_|$)")
_METADATA_NAME = re.compile(
    r"^pwd$|_(?:path|file|dir|url|uri|endpoint|name|id|arn|mode|type|limit|budget|count|length)$"
)
# Such values also occur in ordinary text, so they are hidden only under a secret's name.
_COMMON_VALUE = re.compile(r"(?s).{0,5}|[A-Za-z]{0,8}|[\d.]{0,11}|.*\*\*\*.*")
_RANDOM_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{16,}")
_MAX_DEPTH = 32


class _KnownSecrets:
    """Tracks the secret values that this process knows, and a pattern that matches them."""

    def __init__(self) -> None:
        self.all: frozenset[str] = frozenset()
        self.given: frozenset[str] = frozenset()  # The values passed to `register_secrets`.
        self.pattern = re.compile("(?!)")
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def add(self, values: Iterable[str], *, given: bool) -> None:
        """Add secrets to those that redaction hides wherever they occur in a text.

        Values that may also occur in ordinary text, such as short words, are skipped. `given` is
        True for values passed to `register_secrets`, and False for this machine's environment.
        """
        known = self.given if given else self.all
        if new := {value for value in values if value not in known and _is_distinctive(value)}:
            with self._lock:
                spellings = {form for value in self.all | new for form in _spellings(value)}
                longest_first = sorted(spellings, key=len, reverse=True)
                self.pattern = re.compile("|".join(map(_as_pattern, longest_first)))
                self.all |= new
                self.given |= new if given else set()

    def refresh(self) -> None:
        """Reread secrets from the environment and Hugging Face's token file, which may change."""
        values = [
            secret for pair in os.environ.copy().items() for secret in _secrets_in_variable(*pair)
        ]
        cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
        home = os.environ.get("HF_HOME", f"{cache}/huggingface")
        path = os.path.expanduser(os.environ.get("HF_TOKEN_PATH", f"{home}/token"))
        self.add([*values, _read_token_file(path, int(time.monotonic()))], given=False)


_values = _KnownSecrets()


def register_secrets(secrets: Iterable[str]) -> None:
    """Add values to this process's known secrets, so that all later redaction hides them."""
    _values.add(secrets, given=True)
    _values.refresh()


def register_named_secrets(value: Any) -> None:
    """Make later redaction hide each value that `value` holds under a key such as `api_key`."""
    register_secrets(_find_named_secrets(value, "", _MAX_DEPTH))


def secrets_in(data: bytes | mmap.mmap) -> set[str]:
    """Return the known secret values that occur in `data`, such as a pickle."""
    _values.refresh()
    return {value for value in _values.all if data.find(value.encode(errors="replace")) >= 0}


def secrets_to_send(data: bytes) -> set[str]:
    """Return the secrets to send along with `data`, so that the receiving process can redact them.

    These are the known secrets that occur in `data`, and those passed to `register_secrets`. Other
    secrets in this machine's environment are left out, since the receiver could never print them.
    """
    return secrets_in(data) | _values.given


def contains_secret(text: str) -> bool:
    """Return whether `text` contains a known secret. It is fast enough for every training step."""
    return _values.pattern.search(text) is not None


def redact(text: str) -> str:
    """Hide known secrets, URI credentials and the values of pairs like `password=x` in `text`."""
    _values.refresh()
    return _redact(text)


def _redact(text: str) -> str:
    """Hide the secrets in `text`, without rereading the environment for new ones."""
    if "://" in text or "?" in text:  # Libraries also name a request by its path alone.
        text = _hide_in_uris(text)
    return "\n".join(map(_hide_pairs, _hide_values(text).split("\n")))


def _hide_pairs(line: str) -> str:
    """Hide the values of pairs like `password=x`, which never span two lines."""
    if not _SECRET_STEM.search(line.casefold()):  # The pairs' own patterns are far slower.
        return line
    return _AMBIGUOUS_PAIR.sub(_hide_pair, _PAIR.sub(rf"\1{HIDDEN}", line))


def for_display(text: str) -> str:
    """Return `text` without secrets, and without control codes that a terminal would obey."""
    return printable(redact(text))


def redact_name(name: str) -> str:
    """Hide the known secrets, access tokens and URI credentials in a name, such as a metric's.

    Unlike `redact`, this keeps text that only looks like a secret's assignment, such as `secret=1`.
    """
    return _hide_values(_hide_in_uris(name) if "://" in name else name)


def redact_all(value: Any) -> Any:
    """Convert `value` to JSON data with its secrets hidden.

    Values under keys such as `api_key` are also remembered, so that all later redaction hides them.
    """
    register_named_secrets(value)
    return _redact_all(value)


def _redact_all(value: Any) -> Any:
    """Convert `value` recursively to JSON data, hiding secrets in its keys and values."""
    if isinstance(value := as_container(value), dict):
        items = ((str(key), as_container(item)) for key, item in value.items())
        return {
            redact_name(key): HIDDEN if is_secret(key, item) else _redact_all(item)
            for key, item in items
        }
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and _SECRET_NAME.search(value[0]):
            return [value[0], HIDDEN]
        return [_redact_all(item) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    return _redact(str(value))


def redact_error(error: BaseException | None) -> None:
    """Hide the secrets in an exception and in all exceptions chained to it, in place.

    Python prints the whole chain if the exception is not caught.
    """
    pending, seen = [error], {id(None)}
    while pending:
        if id(current := pending.pop()) not in seen and current is not None:
            seen.add(id(current))
            children = (
                current.exceptions if isinstance(current, BaseExceptionGroup) else current.args
            )
            pending += [current.__cause__, current.__context__]
            pending += [part for part in children if isinstance(part, BaseException)]
            for name in ("args", "strerror", "filename", "filename2", "msg", "__notes__"):
                with contextlib.suppress(Exception):  # It may be missing or read-only.
                    if (hidden := _redact_texts(original := getattr(current, name))) != original:
                        setattr(current, name, hidden)


def _hide_in_uris(text: str) -> str:
    """Remove the login from each URI in `text`, and hide secret query values."""
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub("", text))


def _redact_texts(value: Any) -> Any:
    """Hide secrets and escape control codes in a string, or in the strings of nested sequences."""
    if type(value) in (tuple, list):
        return type(value)(map(_redact_texts, value))
    return for_display(value) if isinstance(value, str) else value


def _hide_pair(pair: re.Match[str]) -> str:
    """Return the text of a regex match like `token="abc"`, with the value hidden if secret."""
    name, between, value = pair.groups()
    return f"{name}{between}{HIDDEN}" if is_secret(name, value[1:-1]) else pair[0]


def is_secret(name: str, value: Any) -> bool:
    """Return whether `value` is a secret, judging by the `name` that it is stored under."""
    if not _ANY_SECRET_NAME.search(name):
        return False
    name = _to_snake_case(name)
    if value is None or isinstance(value, bool) or name.startswith(("n_", "num_")):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not isinstance(value, str | bytes | tuple | Mapping) or _PLAIN_VALUE.fullmatch(str(value)):
        return False
    return bool(_AMBIGUOUS_NAME.search(name)) and not _TOKENIZER_NAME.search(name)


def _to_snake_case(name: str) -> str:
    """Convert a name in any case style to lower-case words joined by underscores."""
    return "_".join(_WORD.findall(name)).lower()


def _hide_values(text: str) -> str:
    """Hide the known secret values in `text`, and access tokens with a prefix such as `hf_`."""
    return _ISSUED_TOKEN.sub(HIDDEN, _values.pattern.sub(HIDDEN, text))


def _is_distinctive(value: str) -> bool:
    """Return whether a secret is unusual enough to redact everywhere without garbling other text.

    Short words, numbers and the paths of existing files are not.
    """
    is_path = value.startswith(("/", "~", ".")) and os.path.exists(os.path.expanduser(value))
    return not (is_path or _COMMON_VALUE.fullmatch(value))


def _spellings(value: str) -> set[str]:
    """Return the forms that a secret may take in text: plain, URL-quoted, or repr- or JSON-escaped.

    Each random-looking line of a multi-line secret is included too.
    """
    lines = (line.strip() for line in value.splitlines())
    quoted = quote(value, safe="", errors="backslashreplace")
    forms = {value, quoted, repr(value)[1:-1], json.dumps(value)[1:-1]}
    return forms | set(filter(_RANDOM_VALUE.fullmatch, lines))


def _as_pattern(value: str) -> str:
    """Return a regex that finds the secret `value` in text.

    A short secret that has only letters is not matched inside a longer word.
    """
    is_word = value.isalpha() and len(value) < 12
    return rf"(?<![a-z]){re.escape(value)}(?![a-z])" if is_word else re.escape(value)


@functools.lru_cache(maxsize=16384)
def _secrets_in_variable(name: str, value: str) -> tuple[str, ...]:
    """Return an environment variable's value if it looks secret, and any URI passwords in it."""
    words, value = _to_snake_case(name), value.strip()
    passwords = tuple(map(unquote, _PASSWORD_IN_URI.findall(value)))
    if _METADATA_NAME.search(words) or _TOKENIZER_NAME.search(words):
        return passwords
    is_key = words.endswith("key") and _RANDOM_VALUE.fullmatch(value)
    if is_key or _SECRET_VARIABLE.search(words) or is_secret(name, value):
        return (value, *passwords)
    return passwords


@functools.lru_cache(maxsize=1)
def _read_token_file(path: str, second: int) -> str:
    """Read a token file. `second` is only a cache key, which limits reads to one a second."""
    try:
        return Path(path).read_text().strip()
    except (OSError, ValueError):
        return ""


def _find_named_secrets(value: Any, name: str, depth: int, inside: bool = False) -> Iterator[str]:
    """Yield the strings in `value` that are stored under names like `api_key`, and URI passwords.

    `name` is the key of `value` itself, and `depth` limits the recursion. `inside` says that an
    enclosing mapping is stored under such a name, which makes any random-looking string a secret.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        if is_secret(name, value) or (inside and _RANDOM_VALUE.fullmatch(value)):
            yield value.strip()
        if "://" in value:
            yield from map(unquote, _PASSWORD_IN_URI.findall(value))
        return
    parts: Iterable[tuple[Any, Any]] = ()
    if is_dataclass(value) and hasattr(value, "__dict__"):  # This includes its hidden fields.
        parts = vars(value).items()
    elif isinstance(value := _readable(value), Mapping):
        parts, inside = value.items(), inside or is_secret(name, value)
    elif isinstance(value, list | tuple | set | frozenset):
        items = list(value)
        is_pair = len(items) == 2 and isinstance(value, tuple) and isinstance(items[0], str)
        if is_pair:  # A name and its value, or a user and a password.
            parts = [(name if is_secret(name, value) else items[0], items[1]), ("", items[0])]
        else:
            parts = ((name, item) for item in items if not isinstance(item, int | float))
    with contextlib.suppress(Exception):  # A configuration object may fail to resolve a value.
        for key, item in parts if depth else ():
            yield from _find_named_secrets(item, str(key), depth - 1, inside)


def _readable(value: Any) -> Any:
    """Return a configuration object's contents, or the object itself if reading it fails."""
    try:
        return as_container(value)
    except Exception:
        return value


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Redact a log record in place. As a logging filter, it lets every record through."""
    record.msg, record.args = for_display(record.getMessage()), None
    return True


logging.getLogger("raytrainer").addFilter(_redact_log_record)
