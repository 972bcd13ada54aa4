"""The integer and dim3 variables in a launcher that exist only to feed a launch's geometry."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kopt_daemon.source.fragments import Fragment, closing, split_fragments
from kopt_daemon.source.preprocess import Range

_INTEGER = r"(?:(?:unsigned|signed|short|long|int)\b\s*)++|(?:std::)?(?:size_t|ptrdiff_t|u?int\d+_t)\b|uint\b"
_QUALIFIERS = r"(?:(?:static|const|constexpr)\s+)*"
_STATEMENT_START = r"(?<=[;{}])\s*+"
_AFTER_MACRO = r"(?<=\))[ \t\r]*+\n\s*+"
_DECLARATION = re.compile(
    rf"(?:{_STATEMENT_START}|{_AFTER_MACRO})({_QUALIFIERS})({_INTEGER}|dim3\b|auto\b)\s*(?:const\s+)?([^;]*+);"
)
_DECLARATOR = re.compile(r"(\w+)\s*(?:=\s*(.+)|([({].*[)}]))?", re.DOTALL)
_BRACE = re.compile(r"[{}]")


@dataclass(eq=False)
class Local:
    name: str
    qualifiers: str
    type: str
    statement: Range
    declarator: Range
    siblings: tuple[Fragment, ...]
    """All the declarators of its statement."""
    value: str
    scope_end: int
    assignments: list[Range] = field(default_factory=list)
    """Later statements such as `grid.y = rows;`, in the same block."""

    @property
    def ranges(self) -> list[Range]:
        return [self.declarator, *self.assignments]


def declared_locals(code: str, function: Range) -> list[Local]:
    """`code` has its comments and literals blanked."""
    found = []
    for statement in _DECLARATION.finditer(code, *function):
        declarators = split_fragments(code, *statement.span(3))
        matches = [match for each in declarators if (match := _DECLARATOR.fullmatch(each.text))]
        if len(matches) < len(declarators):
            continue
        scope_end = _block_end(code, statement.end(), function[1])
        for each, match in zip(declarators, matches, strict=True):
            extent, value = (statement.start(1), statement.end()), match[2] or match[3] or ""
            span = (each.span.start, each.span.end)
            local = Local(match[1], statement[1], statement[2].strip(), extent, span, declarators, value, scope_end)
            local.assignments = _assignments(code, local)
            found.append(local)
    return found


def used_only_in(code: str, candidates: Sequence[Local], holes: Sequence[Range]) -> list[Local]:
    """The locals that nothing reads except the `holes` and each other."""
    uses = {local: uses_of(code, local) for local in candidates}
    private = list(candidates)
    while True:
        ranges = [*holes, *(each for local in private for each in local.ranges)]
        kept = [local for local in private if all(_within(offset, ranges) for offset in uses[local])]
        if len(kept) == len(private):
            return kept
        private = kept


def feeding(code: str, candidates: Sequence[Local], holes: Sequence[Range]) -> list[Local]:
    """The locals that the `holes` read, directly or through each other."""
    ranges, found = list(holes), []
    for local in reversed(candidates):
        if any(_within(offset, ranges) for offset in uses_of(code, local)):
            found.append(local)
            ranges += local.ranges
    return found[::-1]


def uses_of(code: str, local: Local) -> list[int]:
    pattern = re.compile(rf"(?<![\w.]){local.name}\b")
    return [use.start() for use in pattern.finditer(code, local.declarator[1], local.scope_end)]


def ranges_to_delete(unwanted: Sequence[Local]) -> list[Range]:
    """Whole statements where all their declarators go; otherwise the declarator and one comma."""
    starts = {local.declarator[0] for local in unwanted}
    ranges = {each for local in unwanted for each in local.assignments}
    for local in unwanted:
        staying = [each.span for each in local.siblings if each.span.start not in starts]
        start, end = local.declarator
        if not staying:
            ranges.add(local.statement)
        elif staying[-1].start > start:
            ranges.add((start, min(each.span.start for each in local.siblings if each.span.start > start)))
        else:
            ranges.add((max(each.span.end for each in local.siblings if each.span.end < start), end))
    return sorted(ranges)


def _assignments(code: str, local: Local) -> list[Range]:
    pattern = re.compile(rf"{_STATEMENT_START}({local.name}\s*(?:\.\s*[xyz]\s*)?[-+*/]?=(?!=)[^;]*+;)")
    start = local.statement[1]
    found = (match.span(1) for match in pattern.finditer(code, start, local.scope_end))
    return [span for span in found if code.count("{", start, span[0]) == code.count("}", start, span[0])]


def _block_end(code: str, position: int, limit: int) -> int:
    while (brace := _BRACE.search(code, position, limit)) and brace[0] == "{":
        position = closing(code, brace.start()) + 1
    return brace.start() if brace else limit


def _within(offset: int, ranges: Sequence[Range]) -> bool:
    return any(start <= offset < end for start, end in ranges)
