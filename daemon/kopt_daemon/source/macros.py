"""Macro definitions and their expansion."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from kopt_daemon.source.tokens import closing, split_commas, tokens

_DEFINITION = re.compile(r"\s*([\w$]+)(?:\(([^)]*)\))?(.*)", re.DOTALL)
# Bounds that keep a macro bomb from hanging the editor; what lies past them stays unexpanded.
_MAX_DEPTH = 48
_MAX_TOKENS = 200_000


class Macro(NamedTuple):
    name: str
    parameters: tuple[str, ...] | None
    body: tuple[str, ...]
    variadic: bool = False


Lookup = Callable[[str], Macro | None]


@lru_cache(maxsize=16384)
def parse_macro(definition: str) -> Macro | None:
    """The macro that `#define` followed by this text makes."""
    match = _DEFINITION.match(definition)
    if match is None:
        return None
    name, listed, body = match.groups()
    if listed is None:
        return Macro(name, None, tuple(tokens(body)))
    parameters = tuple("__VA_ARGS__" if part == ["..."] else part[0] for part in split_commas(tokens(listed)) if part)
    return Macro(name, parameters, tuple(tokens(body)), "..." in listed)


def expand(words: Sequence[str], lookup: Lookup) -> list[str]:
    return _Expansion(lookup).run(words, frozenset(), 0)


class _Expansion:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._budget = _MAX_TOKENS

    def run(self, words: Sequence[str], hidden: frozenset[str], depth: int) -> list[str]:
        result: list[str] = []
        index = 0
        while index < len(words):
            result.append(words[index])
            index += 1
            # An expansion may end in a macro's name whose arguments follow it in the text.
            rescanning = False
            while result and (macro := self._macro(result[-1], hidden, depth)):
                arguments: list[list[str]] = []
                if macro.parameters is not None and index < len(words) and words[index] == "(":
                    end = closing(words, index)
                    arguments, index = split_commas(words[index + 1 : end], "("), end + 1
                elif macro.parameters is not None or rescanning:
                    break
                body = self._substitute(macro, arguments, hidden, depth)
                self._budget -= len(body) + 1
                result[-1:] = self.run(body, hidden | {macro.name}, depth + 1)
                rescanning = True
        return result

    def _macro(self, name: str, hidden: frozenset[str], depth: int) -> Macro | None:
        return self._lookup(name) if name not in hidden and depth < _MAX_DEPTH and self._budget > 0 else None

    def _substitute(self, macro: Macro, arguments: list[list[str]], hidden: frozenset[str], depth: int) -> list[str]:
        values = _bind(macro, arguments)
        result: list[str] = []
        for before, word, after in zip(("", *macro.body), macro.body, (*macro.body[1:], ""), strict=False):
            if word == "##":
                continue
            value = values.get(word, [word])
            if before == "#" and word in values:
                result[-1] = '"' + "".join(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
            elif before == "##" and result and result[-1] != ",":
                result[-1:] = [result[-1] + "".join(value[:1]), *value[1:]]
            elif after == "##":
                result += value or [""]
            else:
                result += self.run(value, hidden, depth + 1) if word in values else value
        return [word for word in result if word]


def _bind(macro: Macro, arguments: list[list[str]]) -> dict[str, list[str]]:
    names = macro.parameters or ()
    values = {name: arguments[index] if index < len(arguments) else [] for index, name in enumerate(names)}
    if macro.variadic:
        values[names[-1]] = [word for argument in arguments[len(names) - 1 :] for word in (",", *argument)][1:]
    return values
