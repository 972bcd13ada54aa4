"""How a rule makes a finding, the wording that predicted and measured ones share, and their quick fixes.

A quick fix is offered only where the text shows that it is safe.
"""

import re
from typing import Any

from kopt_daemon.core.finding import Finding, QuickFix, Severity, WastefulAccess
from kopt_daemon.core.source import Span, TextEdit
from kopt_daemon.diagnosis.access_patterns import AccessPattern
from kopt_daemon.diagnosis.evidence import StaticEvidence


def predicted(
    code: str, line: int, severity: Severity, message: str, evidence: str, fix: str, **details: Any
) -> Finding:
    """`details` are further fields of `Finding`."""
    fields = {"fix": fix, **details}
    return Finding(
        code=code, line=line, severity=severity, message=message, basis="predicted", evidence=evidence, **fields
    )


def measured(code: str, line: int, share: float, message: str, evidence: str, fix: str, **details: Any) -> Finding:
    """`share` is the part of the kernel's time at stake, from which ranking later sets the severity."""
    fields = {"fix": fix, "share": round(min(share, 0.99), 3), **details}
    return Finding(
        code=code, line=line, severity="info", message=message, basis="measured", evidence=evidence, **fields
    )


def access_message(access: WastefulAccess) -> str:
    cause = f": neighbouring threads are {access.stride} elements apart." if access.stride else "."
    if not access.is_shared:
        return f"This {access.kind} touches {access.cost} sectors a request where {access.ideal} would do{cause}"
    article = "an" if str(access.cost).startswith(("8", "11", "18")) else "a"
    return f"This shared-memory {access.kind} has {article} {access.cost}-way bank conflict{cause}"


_DOUBLE_LITERAL = re.compile(r"(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])")
_SUBSCRIPT = r"\s*\[((?:[^\[\]]|\[[^\[\]]*\])*)\]"
_ALIGNMENT = re.compile(r"\b(?:alignas|__align__|aligned)\b")
_MANGLED_LOCAL = re.compile(r"E(\d+)(?=[A-Za-z_])")


def _insert(offset: int, text: str) -> TextEdit:
    return TextEdit(span=Span(start=offset, end=offset), text=text)


def suffix_literals(static: StaticEvidence, line: int) -> QuickFix | None:
    span = static.span_of(line)
    literals = list(_DOUBLE_LITERAL.finditer(static.code_in(span)))
    if not literals or any(float(match[0]) and not 1e-37 < float(match[0]) < 1e38 for match in literals):
        return None
    edits = tuple(_insert(span.start + match.end(), "f") for match in literals)
    return QuickFix(title="Make the literals on this line float", edits=edits)


def pad_tile(static: StaticEvidence, pattern: AccessPattern) -> QuickFix | None:
    """Only for an array that the kernel always subscripts in full, since a pointer into it would see the new layout."""
    symbols = static.kernel.graph.variables_of(pattern.site)
    symbol = symbols.pop() if len(symbols) == 1 else ""
    name, span = _array_name(symbol), static.prepared.kernel.span
    if name is None or not pattern.stride or pattern.stride % 2:
        return None
    code = static.code_in(span)
    uses = list(re.finditer(rf"(&[\s(]*)?\b{name}\b((?:{_SUBSCRIPT})*)", code))
    declaration = code[: uses[0].start()].rpartition(";")[2] + code[uses[0].end() :].partition(";")[0] if uses else ""
    if "__shared__" not in declaration or _ALIGNMENT.search(declaration) or _has_vector_access(static, symbol):
        return None
    ranks = {len(re.findall(_SUBSCRIPT, use[2])) for use in uses}
    line = static.span_of(pattern.line)
    columns = [use[3] for use in uses[1:] if line.start <= span.start + use.start() < line.end]
    if len(ranks) > 1 or min(ranks) < 2 or any(use[1] for use in uses):
        return None
    if not columns or any(re.search(r"\*|<<", column) for column in columns):  # the stride may lie within a row
        return None
    padding, length = max(1, 4 // pattern.site.width), uses[0][3].rstrip()
    start = span.start + uses[0].start(3)
    edits: tuple[TextEdit, ...] = (_insert(start + len(length), f" + {padding}"),)
    if re.search(r"[<>&|^?]", length):
        edits = (_insert(start, "("), _insert(start + len(length), f") + {padding}"))
    return QuickFix(title=f"Pad the rows of `{name}` by {padding}", edits=edits)


def _has_vector_access(static: StaticEvidence, symbol: str) -> bool:
    """A cast, often hidden in a macro, reads several elements as one. Padding would leave it misaligned."""
    graph = static.kernel.graph
    element_size = graph.kernel.variables[symbol].alignment
    return any(site.width > element_size and symbol in graph.variables_of(site) for site in graph.observed)


def _array_name(symbol: str) -> str | None:
    """A function's own shared array is mangled as `_ZZ<function>E<length><name>`."""
    ends = (match for match in _MANGLED_LOCAL.finditer(symbol) if match.end() + int(match[1]) == len(symbol))
    return next((symbol[match.end() :] for match in ends), None)
