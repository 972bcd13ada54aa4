"""Numbers that host code steps inside other expressions, as in `kept[count++] = i`."""

import re

from kopt_daemon.source.declarations.statements import Statement
from kopt_daemon.source.host.names import Names
from kopt_daemon.source.host.values import NUMBER_TYPE, HostVariable

_BEFORE = re.compile(r"(?<![\w)\]+-])(?:\+\+|--)\s*([A-Za-z_]\w*)\b(?!\s*[.\[(]|\s*->)")
_AFTER = re.compile(r"(?<![\w.>])([A-Za-z_]\w*)\s*(?:\+\+|--)")
_COUNTED_LOOP = re.compile(r"[\w\s:]*?(\w+)\s*=\s*0\s*;\s*\1\s*<(?![<=])([^;&|]+);\s*(?:\1\s*\+\+|\+\+\s*\1)\s*")


def inner_steps(text: str, names: Names, *, is_prefix: bool) -> list[str]:
    """Each `++n` or each `n++` of a local number, other than a statement's own. A lambda's are not made here."""
    if ("++" not in text and "--" not in text) or "{" in text or '"' in text:
        return []
    whole = {part.strip() for part in text.split(",")} if "(" not in text else set()
    found = (each for each in (_BEFORE if is_prefix else _AFTER).finditer(text) if each[0] not in whole)
    return [each[0] for each in found if (old := names.locals.get(each[1])) and NUMBER_TYPE.fullmatch(old.type)]


def filter_limit(loop: Statement, counter: HostVariable, names: Names) -> str | None:
    """The most that a loop can count, if it counts from 0 the items of an array that pass a test. Any less may be."""
    bound, old = _COUNTED_LOOP.fullmatch(loop.text), names.locals.get(counter.name)
    if not (bound and old and names.values.constant(old.symbol) == 0) or _has_loop(loop.body):
        return None
    uses = [each.text for each in loop.leaves() if re.search(rf"\b{re.escape(counter.name)}\b", each.text)]
    found = (each for text in uses for step in (_BEFORE, _AFTER) for each in step.finditer(text))
    steps = [each[0] for each in found if each[1] == old.name]
    is_tested = any("[" in each.name for each in names.values.free([counter.symbol]))
    return names.translate(bound[2]) if len(uses) == len(steps) == 1 and "++" in steps[0] and is_tested else None


def _has_loop(statements: tuple[Statement, ...]) -> bool:
    return any(each.kind in ("for", "while") or _has_loop(each.body + each.otherwise) for each in statements)
