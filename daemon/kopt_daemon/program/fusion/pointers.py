"""What a host function's text proves about a pointer that it passes: that nothing overlaps it, or sees its memory."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from kopt_daemon.program.fusion.neighbours import Row
from kopt_daemon.source.declarations.statements import parse_statements, read_declaration
from kopt_daemon.source.launches.sites import launch_sites_of
from kopt_daemon.source.preprocessing.preprocessor import mask_literals
from kopt_daemon.source.text.brackets import closing, split_fragments, strip_casts
from kopt_daemon.source.text.tokens import identifiers, is_identifier

_RUNTIME_CALL = re.compile(r"\b(cudaMalloc|cudaFree|cudaMemset|cudaMemcpy)(?:Async)?\s*\(")
_ADDRESS = re.compile(r"(?:\([\w\s*]+\)|\w+_cast\s*<[\w\s*]+>)?[\s(]*&\s*(\w+)[\s)]*")
_UNSET = (None, "0", "NULL", "nullptr", "{}")


def is_private(row: Row, pointer: str) -> bool:
    """Whether it is a local variable that only `cudaMalloc` sets, and that is never copied into another."""
    return _uses(row, pointer) is not None


def is_unseen(rows: Sequence[Row], pointer: str) -> bool:
    """Whether it is private, and nothing but the rows reaches its memory."""
    spans = [(row.steps[0].start, row.steps[-1].end) for row in rows]
    found = [_uses(row, pointer) for row in rows]
    return all(uses is not None and all(any(a <= at < b for a, b in spans) for at in uses) for uses in found)


def _uses(row: Row, name: str) -> list[int] | None:
    """Where launches, memsets and copies take it. None if any mention is not that, its declaration or its upkeep."""
    main, declared = row.unit.main, row.function.declaration
    assert declared and declared.body
    macros = (each for file in row.unit.files for each in file.definitions)
    if not is_identifier(name) or any(name in identifiers(each.argument) for each in macros):
        return None
    # Inactive branches count too, and none of their mentions is explained.
    text = mask_literals(main.text)[declared.start : declared.end]
    mentions = {declared.start + each.start() for each in re.finditer(rf"\b{re.escape(name)}\b", text)}

    def within(start: int, end: int) -> set[int]:
        return {at for at in mentions if start <= at < end}

    statements = (
        leaf for each in parse_statements(main.code, declared.body + 1, declared.end - 1) for leaf in each.leaves()
    )
    declarations = [(each, local) for each in statements for local in read_declaration(each.text) if local.name == name]
    if len(declarations) != 1:
        return None
    statement, local = declarations[0]
    explained = within(statement.start, statement.end)
    if len(explained) != 1 or local.value not in _UNSET or re.search(r"\bextern\b|[&\[]", statement.text):
        return None
    depths = accumulate(
        1 if each == "{" else -1 for each in main.code[statement.end : row.steps[0].start] if each in "{}"
    )
    if statement.end > row.steps[0].start or min(depths, default=0) < 0:
        return None  # The row means another variable of that name.
    uses, is_allocated = [], False
    for call, index, start, end in _arguments(row):
        argument = main.code[start:end]
        if call == "cudaMalloc" and not index and (address := _ADDRESS.fullmatch(argument)) and address[1] == name:
            is_allocated = True
        elif call == "cudaMalloc" or strip_casts(argument)[0] != name:
            continue
        elif call != "cudaFree":
            uses.append(start)
        explained |= within(start, end)
    return uses if is_allocated and explained == mentions else None


def _arguments(row: Row) -> Iterator[tuple[str, int, int, int]]:
    """Each argument of the function's launches and calls of the runtime: the callee, its position and its range."""
    code, start, end = row.unit.main.code, row.function.start, row.function.end
    for site in (each for each in launch_sites_of(row.unit) if start <= each.span.start < end):
        yield from (("", index, each.span.start, each.span.end) for index, each in enumerate(site.arguments))
    for call in _RUNTIME_CALL.finditer(code, start, end):
        arguments = split_fragments(code, call.end(), closing(code, call.end() - 1))
        yield from ((call[1], index, each.span.start, each.span.end) for index, each in enumerate(arguments))
