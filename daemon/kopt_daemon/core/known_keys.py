"""The keys that this process has seen, and their removal from whatever is sent, shown or kept.

A key becomes a name that holds its length and a short hash, by which an edit finds it again in the user's own file.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

from kopt_daemon.core.choices import vendor_settings

KEY_NAMES = (*vendor_settings("API_KEY"), "EXA_API_KEY", "TAVILY_API_KEY", "SERPAPI_API_KEY")
"""kopt's own. Other programs' keys are told by their names."""
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)|(^|_)PAT|_PWD)(_?\d+)?$", re.IGNORECASE)
_DOUBTFUL_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL)S?(_|$)|(^|_)(PASS|PWD?|AUTH)$", re.IGNORECASE)
"""Such as `API_KEY_PROD` and `DB_PASS`, but also `KEY_TYPE` and `LLVM_PASS`, so the value must decide."""
# Not a number or a short word, such as the `ollama` that local servers take: those also stand in plain code.
_SECRET_VALUE = re.compile(r"(?=.*[A-Za-z])(?=.*[^A-Za-z_]|.{12})[!-~]{8,}")
_PLAIN_WORD = re.compile(r"(?:[A-Z]*|[A-Za-z][a-z]*(?:[A-Z][a-z]{2,})*)\d{0,4}")
_PATH_OR_VARIABLE = re.compile(r"(?:~|\.\.?)/|\$(?:[{(]|[A-Z_][A-Z\d_]*(?:/|$))")
_LOGIN = re.compile(r"(\b\w+://([^\s:/@]*)(?::([^\s/]+))?)@")
_FIELD = re.compile(r"(?<![^?&;\s])(\w+)=([^&;\s]+)")
_PLACEHOLDER = re.compile(r"KOPT_KEY_(\d{1,5})_[0-9a-f]{6}")

_placeholders: dict[str, str] = {}
"""By key, longest first. Replaced whole, since other threads may be reading it."""


def keys_among(variables: Mapping[str, str]) -> list[str]:
    return [key for name, value in variables.items() for key in _secrets(name, value.strip()) if is_key(key)]


def _secrets(name: str, value: str) -> Iterator[str]:
    """The value, if its name says so, and what a URL or a connection string holds, under any name."""
    if _SECRET_NAME.search(name):
        yield value
    for login, user, password in _LOGIN.findall(value):
        if password:  # With its scheme and user, even one such as `postgres` cannot be taken for code.
            yield from (login, password, unquote(password))
        elif not _is_words(user):
            yield user
    for field, text in ((name, value), *_FIELD.findall(value)):
        if (_SECRET_NAME.search(field) or _DOUBTFUL_NAME.search(field)) and not _is_words(text):
            yield text


def _is_words(value: str) -> bool:
    """As in `uint32_t`, `loop-unroll` and `certs/server.pem`."""
    return all(map(_PLAIN_WORD.fullmatch, re.split(r"[-_.,:/]", value)))


def is_key(value: str) -> bool:
    return bool(_SECRET_VALUE.fullmatch(value)) and not _leads_elsewhere(value)


def _leads_elsewhere(value: str) -> bool:
    """A path, or another variable's name. A key in base64 may start with `/` too, and a password with `$`."""
    if value.startswith(("/", ".")) and _is_words(value):
        return True
    top = re.match(r"/[^/]+", value)
    return bool(_PATH_OR_VARIABLE.match(value) or (top and os.path.lexists(top[0])))


def add_keys(keys: Iterable[str]) -> None:
    global _placeholders
    if new := {key: _placeholder(key) for key in keys if key and key not in _placeholders}:
        escaped = {json.dumps(key)[1:-1]: name for key, name in new.items()}
        _placeholders = dict(sorted((_placeholders | escaped | new).items(), key=lambda item: -len(item[0])))


def known_keys() -> list[str]:
    return list(_placeholders)


def without_keys(text: str) -> str:
    for key, placeholder in _placeholders.items():
        text = text.replace(key, placeholder)
    return text


def bytes_without_keys(data: bytes) -> bytes:
    return without_keys(data.decode("latin-1")).encode("latin-1")


def with_keys_of(original: str, text: str) -> str:
    """`text` with each placeholder replaced by its key, where `original` holds that key."""
    for placeholder, length in {match[0]: int(match[1]) for match in _PLACEHOLDER.finditer(text)}.items():
        words = re.findall(rf"[!-~]{{{length},}}", original)
        parts = {word[start : start + length] for word in words for start in range(len(word) - length + 1)}
        text = text.replace(
            placeholder, next((part for part in parts if _placeholder(part) == placeholder), placeholder)
        )
    return text


def _placeholder(key: str) -> str:
    # An identifier is at home in a string, a comment and a macro, in C++, Python and JSON.
    return f"KOPT_KEY_{len(key)}_{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:6]}"
