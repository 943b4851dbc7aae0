"""Takes secrets out of what is stored or shown. They are known by their place or their name."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

_LOGIN = re.compile(r"(?<=://)(?:[^\s/@:]{0,256}:[^\s@]{0,1024}@)?(?:[^\s/@]{0,1024}@)*")
_QUERY = re.compile(
    r"(?i)([?&;#](?:code|[\w.-]{0,40}(?:token|secret|pass(?:word|wd|phrase)?|pwd|key|sig|signature"
    r"|credential|auth|authorization|jwt|sas|session)s?)=)(?!\*\*\*)[^\s&;'\"]+"
)
_SECRET = (
    r"pass(?:word|wd|phrase)s?|[_.-]pwd|(?:api|access|secret|private|account|license|auth|signing"
    r"|encryption|subscription|master|wandb|openai)[_.-]?keys?|(?:api|access|auth|bearer|session"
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
# Such a name may hold a secret, or a word of a tokenizer's.
_MAYBE_NAME = re.compile(r"(?:^|_)(?:token|auth|pwd|pass)$")
_MAYBE_PAIR = re.compile(rf"""(?i)\b(\w{{0,40}}token)(=|['"]: ?)({_QUOTED})""")
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|mask|start|end|stop|special"
    r"|blank|image|audio|video|placeholder|initializer|prefix|delimiter|per|next|last)_token$"
)
_PLAIN_VALUE = re.compile(r"[<\[].*|.{0,5}|forward|backward")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def redact(text: str) -> str:
    """Hide each URI's login and secret query values, and values under a secret's name."""
    if "://" in text or "?" in text:  # Libraries also name a request by its path alone.
        text = _hide_in_uris(text)
    return _MAYBE_PAIR.sub(_hide_pair, _PAIR.sub(rf"\1{HIDDEN}", text))


def redact_name(name: str) -> str:
    """Of a metric, in which only a URI holds a secret."""
    return _hide_in_uris(name) if "://" in name else name


def redact_all(value: Any) -> Any:
    """Turn `value` into JSON data without secrets."""
    if isinstance(value, dict):
        return {
            redact_name(str(key)): HIDDEN if _is_secret(str(key), item) else redact_all(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and _SECRET_NAME.search(value[0]):
            return [value[0], HIDDEN]
        return [redact_all(item) for item in value]
    if value is None or isinstance(value, bool | int | float):
        return value
    return redact(str(value))


def redact_error(error: BaseException | None) -> None:
    """In place, along its whole chain, since Python prints that when nobody catches it."""
    waiting, seen = [error], {id(None)}
    while waiting:
        if id(each := waiting.pop()) not in seen and each is not None:
            seen.add(id(each))
            inside = each.exceptions if isinstance(each, BaseExceptionGroup) else each.args
            waiting += [each.__cause__, each.__context__]
            waiting += [part for part in inside if isinstance(part, BaseException)]
            for name in ("args", "strerror", "filename", "filename2", "msg", "__notes__"):
                with contextlib.suppress(Exception):  # Its class may have other ideas.
                    if (hidden := _redact_texts(found := getattr(each, name))) != found:
                        setattr(each, name, hidden)


def _hide_in_uris(text: str) -> str:
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub("", text))


def _redact_texts(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_redact_texts, value))
    return redact(value) if isinstance(value, str) else value


def _hide_pair(pair: re.Match[str]) -> str:
    name, between, value = pair.groups()
    return f"{name}{between}{HIDDEN}" if _is_secret(name, value[1:-1]) else pair[0]


def _is_secret(name: str, value: Any) -> bool:
    name = _words(name)
    if value is None or isinstance(value, bool) or name.startswith(("n_", "num_")):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not isinstance(value, str | bytes | tuple | Mapping) or _PLAIN_VALUE.fullmatch(str(value)):
        return False
    return bool(_MAYBE_NAME.search(name)) and not _VOCABULARY.search(name)


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()
