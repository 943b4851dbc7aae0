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
# name=value, name='value' and 'name': 'value'.
_PAIR = re.compile(
    r"""(?<![\w.-])([\w.-]{3,60})(=b?|['"]: ?b?(?=['"]))"""
    r"""(?!\*\*\*)(?:'[^'\n]+'|"[^"\n]+"|(?!(?:None|True|False)\b)[^\s&;,'")}=]+)"""
)
_HEADER = re.compile(r"(?i)(authorization: ?(?:bearer|basic) )\S+")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(?:pass(?:word|wd|phrase)|secret|credential|authorization)s?$|_pwd$"
    r"|(?:api|access|secret|private|account|license|auth|signing|encryption|subscription|master"
    r"|wandb|openai)_?keys?$"
    r"|(?:api|access|auth|bearer|session|refresh|security|tracking|sas|hf|hub|github)_?token$"
)
# As a setting's name these hold a secret too, but in running text they are too common.
_SECRET_SETTING = re.compile(r"(?:^|_)(?:token|auth|pwd|(?:db|user|smtp|proxy)_pass)$|^pass$")
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|mask|start|end|stop|special"
    r"|blank|image|audio|video|placeholder|initializer|prefix|delimiter)_token$"
)


def redact(text: str) -> str:
    """Hide each URI's login and secret query values, and values under a secret's name."""
    if "://" in text:
        text = _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub("", text))
    if "=" in text or ":" in text:
        text = _HEADER.sub(rf"\1{HIDDEN}", _PAIR.sub(_hide_pair, text))
    return text


def redact_all(value: Any) -> Any:
    """Turn `value` into JSON data without secrets."""
    if isinstance(value, dict):
        return {
            redact(str(key)): HIDDEN if _is_secret(str(key), item) else redact_all(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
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
            waiting += [each.__cause__, each.__context__]
            for name in ("args", "strerror", "filename", "filename2", "msg"):
                with contextlib.suppress(Exception):  # Its class may have other ideas.
                    if (hidden := _redact_texts(found := getattr(each, name))) != found:
                        setattr(each, name, hidden)


def _redact_texts(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_redact_texts, value))
    return redact(value) if isinstance(value, str) else value


def _hide_pair(pair: re.Match[str]) -> str:
    return f"{pair[1]}{pair[2]}{HIDDEN}" if _SECRET_NAME.search(_words(pair[1])) else pair[0]


def _is_secret(name: str, value: Any) -> bool:
    name = _words(name)
    if value is None or isinstance(value, bool):
        return False
    if _SECRET_NAME.search(name):
        return True
    could_be = isinstance(value, str | bytes | tuple | Mapping)  # A number is a token's id.
    return could_be and bool(_SECRET_SETTING.search(name)) and not _VOCABULARY.search(name)


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()
