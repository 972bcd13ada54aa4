"""Signs in device code that it handles special inputs. A sign only adds a case; a run decides whether it counts."""

import re
from collections.abc import Collection
from functools import lru_cache

from kopt_daemon.source.text.tokens import tokens

_MOST = 12
_INTEGER = r"((?:- )?\d{1,9})(?![\w.])"


@lru_cache(maxsize=16)
def _spaced(code: str) -> str:
    """One space between tokens, and no comments."""
    return " ".join(tokens(re.sub(r"^#line .*", "", code, flags=re.MULTILINE)))


def _integers(pattern: str, code: str) -> list[int]:
    return sorted({int(number.replace(" ", "")) for number in re.findall(pattern, _spaced(code))}, key=abs)[:_MOST]


def tests_for_nonfinite(code: str) -> bool:
    return tests_for_nan(code) or bool(re.search(r"isinff? \(", _spaced(code)))


def tests_for_nan(code: str) -> bool:
    """By name, or by comparing a value with itself."""
    itself = r"(?:[(=?]|&&|\|\||return) ([A-Za-z_][\w .\[\]+*]*?) [!=]= \1 (?:[);?]|&&|\|\|)"
    return bool(re.search(rf"(?:is(?:nan2?|finite)f?|__hm(?:ax|in)2?_nan) \(|\.NaN\b|{itself}", _spaced(code)))


def tests_pointer(code: str, name: str) -> bool:
    name = re.escape(name)
    tests = rf"\b{name} (?:\?|&&|[!=]= (?:nullptr|NULL|0)\b)|(?:if \(|&&|\|\|) {name} \)|! {name}\b(?! \[)"
    return bool(re.search(tests, _spaced(code)))


def tests_sign(code: str, name: str, *, is_size: bool) -> bool:
    """A size that is compared as `n > 0` is tested for being empty, and not for its sign."""
    name, order = re.escape(name), "<|>=" if is_size else "[<>]=?"
    return bool(re.search(rf"\b{name} (?:{order}) 0(?![\w.])|\bl{{0,2}}abs \( (?:\w+ \. )?{name} \)", _spaced(code)))


def divides_by(code: str, name: str) -> bool:
    return bool(re.search(rf"[/%]=? (?:\( [^;]*?)?\b{re.escape(name)}\b", _spaced(code)))


def quotients(code: str, names: Collection[str]) -> dict[str, str]:
    """Each of the names that is divided by another of them, with that one. No divisor is itself divided."""
    pairs = re.findall(r"(?<![*/] )\b(\w+) / (?:\w+ \. )?(\w+)", _spaced(code))
    found = {name: divisor for name, divisor in pairs if name in names and divisor in names and name != divisor}
    return {name: divisor for name, divisor in found.items() if divisor not in found}


def compared_values(code: str, name: str) -> list[int]:
    """The integers that a parameter is tested against, and those that a `switch` or an `enum` may give it."""
    values = _integers(rf"(?:\b{re.escape(name)} (?:[=!<>]=|[<>&])|\bcase) {_INTEGER}", code)
    is_enum = re.search(rf"\b{re.escape(name)} [=!]= [A-Za-z_]|\bcase [A-Za-z_]", _spaced(code))
    return [*values, *range(8)] if is_enum else values


def negative_sentinels(code: str) -> list[int]:
    """The negative numbers that may mark an index as padding."""
    named = _integers(rf"(?:[=!]=|\b[A-Za-z]\w* =|define \w+) (?:\( )?(?=-){_INTEGER}", code)
    return sorted({*named, -1} if re.search(r"(?:<|>=) 0(?![\w.])", _spaced(code)) else named)
