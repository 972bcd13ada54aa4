"""The functions and macros that a piece of a kernel uses, and whether a recipe may run that piece in other threads."""

import re

from kopt_daemon.core.base import closure
from kopt_daemon.search.tuner.effects import has_side_effects, names_in, reads_position
from kopt_daemon.source.text.brackets import closing

_CONVERSION_IN_PTX = re.compile(r'\basm\s*(volatile\s*)?\(\s*"\s*(cvt|ex2|lg2|rcp|rsqrt|tanh)\.[^";\[]*;\s*"[^;]*;')


def definitions_of(helpers: str, name: str) -> list[str]:
    """Each overload of a function from its name on, or the macro or class."""
    found = re.findall(rf"#\s*define\s+{re.escape(name)}\b(?:\\\n|.)*", helpers)
    word = re.escape(name)
    heads = rf"\b(?:struct|class)\s+{word}\b[^;{{()]*\{{|(?<=[>*&\s]){word}\s*(<[^;(){{}}]*>\s*)?\("
    for head in re.finditer(heads, helpers) if name not in ("if", "for", "while", "switch", "constexpr") else ():
        start = head.end() - 1
        if helpers[start] == "(":
            if not (rest := re.compile(r"\s*(const\s*|noexcept\s*)*\{").match(helpers, closing(helpers, start) + 1)):
                continue
            start = rest.end() - 1
        found.append(helpers[head.start() : closing(helpers, start) + 1])
    return found


def used_by(code: str, helpers: str) -> str:
    """The definitions that the code reaches."""
    names = closure(names_in(code), lambda name: names_in("\n".join(definitions_of(helpers, name))))
    return "\n".join(f"auto {each}" for name in sorted(names) for each in definitions_of(helpers, name))


def can_move(code: str, helpers: str) -> bool:
    """Whether the code does no more than its assignments show, and calls nothing that knows which thread runs it."""
    used = _CONVERSION_IN_PTX.sub("", used_by(code, helpers))
    return not (reads_position(used) or has_side_effects(code, used) or re.search(r"\bassert\b", code))
