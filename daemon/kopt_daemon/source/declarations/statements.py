"""The statements of a host function's body. Only control flow is parsed, so unknown macros and syntax cost nothing."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from kopt_daemon.source.declarations.declarators import QUALIFIERS, declared_name
from kopt_daemon.source.text.brackets import closing, split_list
from kopt_daemon.source.text.tokens import is_identifier, spell, split_commas, tokens

_NEXT = re.compile(r"[^\s;]")
_CONTROL = re.compile(r"(if|for|while|switch)\b\s*(?:constexpr\s*)?\(")
_DO = re.compile(r"do\b")
_WHILE = re.compile(r"\s*while\s*\(")
_PREFIX = re.compile(r"(?:try|else)\b|catch\s*\([^)]*\)")
_LABEL = re.compile(r"case\b((?:[^:]|::)*+):|default\s*:")
_ELSE = re.compile(r"\s*else\b")
_MARK = re.compile(r"[;(\[{]")
_MACRO_CALL = re.compile(r"(?:[A-Z][A-Z_\d]{3,}|\w*[cC]heck\w*)\s*\(")
_NEW_STATEMENT = re.compile(r"\s*(?:[A-Za-z_]|$)")
_LISTED = re.compile(r"\[[^\]]*\]\s*=?\s*\{([^{}]*)\}")
_MAX_DEPTH = 80
_NOT_TYPES = frozenset({"return", "delete", "throw", "goto", "new", "using", "typedef", "break", "continue"})
_STORAGE = frozenset({"static", "constexpr", "const", "inline", "extern", "volatile", "register", "&", "thread_local"})


class Statement(NamedTuple):
    kind: Literal["simple", "block", "if", "for", "while", "switch", "case"]
    start: int
    end: int
    text: str
    """A simple statement's text, a control statement's parentheses' text, or a case's value."""
    body: tuple["Statement", ...] = ()
    otherwise: tuple["Statement", ...] = ()

    def leaves(self) -> Iterator["Statement"]:
        if self.kind == "simple":
            yield self
        for inner in self.body + self.otherwise:
            yield from inner.leaves()


class Declared(NamedTuple):
    name: str
    type: str
    value: str | None
    constant: bool
    items: tuple[str, ...] = ()
    """An array's initializer."""
    is_array: bool = False


@lru_cache(maxsize=1024)
def parse_statements(code: str, start: int, end: int, depth: int = 0) -> tuple[Statement, ...]:
    statements = []
    while found := _NEXT.search(code, start, end):
        statements.append(_statement(code, found.start(), end, depth))
        start = statements[-1].end
    return tuple(statements)


def _statement(code: str, start: int, end: int, depth: int) -> Statement:
    while start < end and code[start].isspace():
        start += 1
    if depth > _MAX_DEPTH:
        return _simple(code, start, end)
    if code.startswith("{", start):
        last = min(closing(code, start), end)
        return Statement("block", start, last + 1, "", parse_statements(code, start + 1, last, depth + 1))
    if label := _LABEL.match(code, start, end):
        return Statement("case", start, label.end(), (label[1] or "").strip())
    if _DO.match(code, start, end):
        return _do_loop(code, start, end, depth)
    if prefix := _PREFIX.match(code, start, end):
        return _statement(code, prefix.end(), end, depth + 1)
    if not (control := _CONTROL.match(code, start, end)):
        return _simple(code, start, end)
    last = min(closing(code, control.end() - 1), end)
    body = _statement(code, last + 1, end, depth + 1)
    following = _ELSE.match(code, body.end, end) if control[1] == "if" else None
    otherwise = (_statement(code, following.end(), end, depth + 1),) if following else ()
    kind: Literal["if", "for", "while", "switch"] = control[1]  # type: ignore[assignment]
    return Statement(kind, start, (body, *otherwise)[-1].end, code[control.end() : last], (body,), otherwise)


def _do_loop(code: str, start: int, end: int, depth: int) -> Statement:
    """As its body, and then a `while` loop with the same body."""
    body = _statement(code, start + len("do"), end, depth + 1)
    if not (test := _WHILE.match(code, body.end, end)):
        return body
    last = min(closing(code, test.end() - 1), end)
    condition, after = code[test.end() : last], _simple(code, last + 1, end).end
    if condition.strip() in ("0", "false"):
        return Statement("block", start, after, "", (body,))
    return Statement("block", start, after, "", (body, Statement("while", body.end, after, condition, (body,))))


def _simple(code: str, start: int, end: int) -> Statement:
    call = _MACRO_CALL.match(code, start, end)
    position = min(closing(code, call.end() - 1) + 1, end) if call else start
    if call and _NEW_STATEMENT.match(code, position, end):  # A macro that brings its own `;` or braces.
        return Statement("simple", start, position, code[start:position])
    while (mark := _MARK.search(code, position, end)) and mark[0] != ";":
        position = closing(code, mark.start()) + 1
    last = mark.start() if mark else max(end, start)
    return Statement("simple", start, last + 1, code[start:last].strip())


@lru_cache(maxsize=8192)
def read_declaration(text: str) -> list[Declared]:
    """The variables that a simple statement or a parameter declares; none if it is something else."""
    parts = split_list(text)
    words = tokens(parts[0]) if parts else []
    index = declared_name(words)
    if not index or words[0] in _NOT_TYPES or not _is_type(words[:index]):
        return []
    base = [word for word in words[:index] if word not in _STORAGE | QUALIFIERS]
    while base[-1:] == ["*"]:
        base.pop()
    constant = not {"const", "constexpr"}.isdisjoint(words[:index])
    first = _declarator(spell(base), words[:index].count("*"), parts[0], words[index], constant)
    rest = (re.match(r"([\s*&]*)(\w+)", part) for part in parts[1:])
    others = (_declarator(spell(base), each[1].count("*"), each.string, each[2], constant) for each in rest if each)
    return [first, *others] if base else []


def _is_type(words: list[str]) -> bool:
    outer = re.sub(r"<.*>|decltype \(.*\)", "", " ".join(words)).split()
    return bool(outer) and words[-1] != "::" and all(is_identifier(word) or word in ("*", "&", "::") for word in outer)


def _declarator(base: str, stars: int, text: str, name: str, constant: bool) -> Declared:
    found = re.search(rf"\b{re.escape(name)}\s*(?=[=(\[{{]|$)", text)
    rest = text[found.end() :].strip() if found else ""
    if rest.startswith("["):
        listed = _LISTED.fullmatch(rest)
        items = tuple(split_list(listed[1]) if listed else ())
        return Declared(name, base + "*" * (stars + 1), None, constant, items, is_array=True)
    value = rest.removeprefix("=").strip()
    if value.startswith("{") or rest.startswith("("):
        inner = value[1:-1]
        single = base != "dim3" and len(split_commas(tokens(inner))) == 1 and rest.startswith(("(", "{"))
        value = f"dim3({inner})" if base == "dim3" else inner if single else f"{{{inner}}}"
    return Declared(name, base + "*" * stars, value or None, constant)


_NESTED_TYPE = re.compile(r"\b(?:struct|union|enum|class)\b[^;()]*$")


def data_members(body: str) -> list[Declared]:
    """The fields in the body of a class, without its static ones."""
    while (opening := body.find("{")) >= 0:
        before, after = body[:opening], body[closing(body, opening) + 1 :]
        if nested := _NESTED_TYPE.search(before):  # Fields of that type may follow its definition.
            body = before[: nested.start()] + ("" if after.lstrip()[:1] == ";" else "nested_type ") + after
        else:
            body = f"{before};{after}"
    parts = re.sub(r"\b(public|private|protected)\s*:", "", body).split(";")
    fields = (part.strip() for part in parts if not re.search(r"\(|\bstatic\b", part.partition("=")[0]))
    return [each for field in fields for each in read_declaration(field)]


def labels_that_miss(cases: tuple[Statement, ...], target: int) -> list[str]:
    """A `switch`'s labels after the target, and those from which a `break` or a `return` comes first."""
    before = (each for each in cases if each.end <= target and each.kind == "simple")
    exits = (each for each in before if re.match(r"(break|return)\b", each.text))
    start = max((each.end for each in exits), default=0)
    return [each.text for each in cases if each.kind == "case" and not start <= each.start <= target]
