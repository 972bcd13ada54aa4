"""What a host function's text proves about a pointer that it passes: that nothing overlaps it, or sees its memory."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from kopt_daemon.core.lexicon import only_code
from kopt_daemon.program.fusion.neighbours import Row
from kopt_daemon.search.tuner.body import mentions
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.statements import Statement, data_members, parse_statements, read_declaration
from kopt_daemon.source.declarations.symbols import Piece, symbols_of
from kopt_daemon.source.launches.sites import launch_sites_of, source_files
from kopt_daemon.source.preprocessing.headers import nearby_folders
from kopt_daemon.source.preprocessing.preprocessor import mask_literals
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.source.text.brackets import call_arguments, closing, read_call, split_fragments, strip_casts
from kopt_daemon.source.text.tokens import identifiers, is_identifier, split_commas, tokens

_RUNTIME_CALL = re.compile(r"\b(cudaMalloc|cudaFree|cudaMemset|cudaMemcpy)(?:Async)?\s*\(")
_ADDRESS = re.compile(r"(?:\([\w\s*]+\)|\w+_cast\s*<[\w\s*]+>)?[\s(]*&\s*(\w+)[\s)]*")
_ALLOCATION = re.compile(rf"\bcudaMalloc(?:Async|Managed|Pitch)?\s*\(\s*{_ADDRESS.pattern}")
_HOST_ALLOCATION = re.compile(r"[mc]alloc\s*\([^()+]*(?:\([^()]*\)[^()+]*)*\)")
_BY_VALUE = re.compile(r"cu(?:da|blas|fft|sparse|rand|dnn)\w+|free|mem(?:cpy|set)|f?printf|if|sizeof|\w+_cast")
_INDIRECT = re.compile(r"\*\s*(?:const\s*)?\*|Object_t|::(?!u?int\d|size_t)")
"""A pointer to pointers, a texture, or a library's type, which may hold either."""
_UNSET = (None, "0", "NULL", "nullptr", "{}")


def is_private(row: Row, pointer: str) -> bool:
    """Whether it is a local variable that only `cudaMalloc` sets, and that is never copied into another."""
    return _uses(row, pointer) is not None


def is_unseen(rows: Sequence[Row], pointer: str) -> bool:
    """Whether it is private, and nothing but the rows reaches its memory."""
    spans = [(row.steps[0].start, row.steps[-1].end) for row in rows]
    found = [_uses(row, pointer) for row in rows]
    return all(uses is not None and all(any(a <= at < b for a, b in spans) for at in uses) for uses in found)


def is_whole(unit: Unit, function: Piece, pointer: str, assumed: frozenset[tuple[Piece, str]] = frozenset()) -> bool:
    """Whether it only ever points at the start of an allocation. Two such pointers are equal, or never overlap."""
    if (function, pointer) in assumed:
        return True
    declared, code = function.declaration, unit.main.code
    if not (declared and declared.body and is_identifier(pointer)) or _is_in_macro(unit, pointer):
        return False
    body, name = mask_literals(unit.main.text)[declared.body : declared.end], re.escape(pointer)
    sources = [(function, value) for value in re.findall(rf"(?<![\w.>]){name}\s*=(?!=)([^;,]*)", body)]
    for call in re.finditer(r"(?<![\w>])(\w+)\s*(?:<[^;()]*>\s*)?\(", body):
        if pointer in (arguments := call_arguments(body, call.end() - 1)) and "<<<" not in "".join(call[0].split()):
            if call[1] == "swap":
                sources += [(function, each) for each in arguments]
            elif not _takes_values(unit, call[1]):
                return False
    moves = rf"\b{name}\s*(?:\+\+|--|[-+]=|[({{])|(?:\+\+|--|&\s*\w+\s*=|(?<!&)&)[\s(]*{name}\b(?!\s*\[)"
    if re.search(moves, _ALLOCATION.sub("", body)):
        return False
    places = {
        each[-1]: at for at, each in enumerate(split_commas(declared.declarator.parameters)) if each[-2:-1] != ["&"]
    }
    if pointer in places:
        if (passed := _passed(unit, function, places[pointer])) is None:
            return False
        sources += passed
    elif not any(each.name == pointer for leaf in _statements(code, declared) for each in read_declaration(leaf.text)):
        return False
    elif any(symbols_of(unit).named(pointer)):
        return False  # It may be the global of that name.
    values = ((place, strip_casts(value)[0]) for place, value in sources)
    return all(
        value in _UNSET
        or _HOST_ALLOCATION.fullmatch(value)
        or is_whole(unit, place, value, assumed | {(function, pointer)})
        for place, value in values
    )


def hides_pointers(unit: Unit, types: str, kernels: Sequence[str]) -> bool:
    """Whether kernels with parameters of these types could reach memory that no pointer among their arguments shows."""
    for piece in symbols_of(unit).needs((), " ".join((types, *kernels))):
        code = only_code(piece.text)
        if piece.kind is DeclarationKind.VARIABLE and "*" in code.partition("=")[0].partition("[")[0]:
            return True
    for piece in symbols_of(unit).needs((), types):
        head, brace, members = only_code(piece.text).partition("{")
        fields = [each.type for each in data_members(members.rpartition("}")[0])] if brace else [head]
        if piece.declaration and _INDIRECT.search(" ".join(fields).replace("*", "**")):
            return True
    return bool(_INDIRECT.search(types))


def _takes_values(unit: Unit, callee: str) -> bool:
    if known := symbols_of(unit).named(callee):
        return all(each.is_function and "&" not in each.declarator.parameters for each in known)
    return bool(_BY_VALUE.fullmatch(callee))


def _passed(unit: Unit, function: Piece, place: int) -> list[tuple[Piece, str]] | None:
    """That argument of each call, with its caller. None unless all calls are in this file, and plain."""
    name, symbols = function.names[0], symbols_of(unit)
    if "static" not in tokens(function.text.partition("(")[0]):
        files = source_files(nearby_folders(Path(unit.source.path).resolve().parent, unit.project))
        others = (each for each in files if each.is_file() and not each.samefile(unit.source.path))
        if not symbols.named("main") or any(
            re.search(rb"\b%s\b" % name.encode(), each.read_bytes()) for each in others
        ):
            return None
    if len(symbols.named(name)) > 1 or function.declarator.qualifiers or _is_in_macro(unit, name):
        return None
    found, code = [], mask_literals(unit.main.text)
    for use in re.finditer(rf"\b{re.escape(name)}\b", code):
        if not function.start <= use.start() < function.end:
            arguments = read_call(code, use.end())[1] or ()
            callers = (
                each for each in symbols.pieces if each.file is unit.main and each.start <= use.start() < each.end
            )
            if len(arguments) <= place or (caller := next(callers, None)) is None:
                return None
            found.append((caller, arguments[place]))
    return found if mentions(function.text, name) == 1 else None


def _is_in_macro(unit: Unit, name: str) -> bool:
    return any(name in macro_names(f"#define {each.argument}") for file in unit.files for each in file.definitions)


def macro_names(code: str) -> frozenset[str]:
    """What the code's macros name, other than their own parameters. It may be a variable of whoever uses them."""
    found = re.findall(r"#\s*define\s+\w+(\([^)]*\))?((?:\\\r?\n|.)*)", code)
    return frozenset(name for parameters, body in found for name in identifiers(body) - identifiers(parameters))


def _statements(code: str, function: Declaration) -> Iterator[Statement]:
    assert function.body
    return (leaf for each in parse_statements(code, function.body + 1, function.end - 1) for leaf in each.leaves())


def _uses(row: Row, name: str) -> list[int] | None:
    """Where launches, memsets and copies take it. None if any mention is not that, its declaration or its upkeep."""
    main, declared = row.unit.main, row.function.declaration
    assert declared and declared.body
    if not is_identifier(name) or _is_in_macro(row.unit, name):
        return None
    # Inactive branches count too, and none of their mentions is explained.
    text = mask_literals(main.text)[declared.start : declared.end]
    named = {declared.start + each.start() for each in re.finditer(rf"\b{re.escape(name)}\b", text)}

    def within(start: int, end: int) -> set[int]:
        return {at for at in named if start <= at < end}

    statements = _statements(main.code, declared)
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
    return uses if is_allocated and explained == named else None


def _arguments(row: Row) -> Iterator[tuple[str, int, int, int]]:
    """Each argument of the function's launches and calls of the runtime: the callee, its position and its range."""
    code, start, end = row.unit.main.code, row.function.start, row.function.end
    for site in (each for each in launch_sites_of(row.unit) if start <= each.span.start < end):
        yield from (("", index, each.span.start, each.span.end) for index, each in enumerate(site.arguments))
    for call in _RUNTIME_CALL.finditer(code, start, end):
        arguments = split_fragments(code, call.end(), closing(code, call.end() - 1))
        yield from ((call[1], index, each.span.start, each.span.end) for index, each in enumerate(arguments))
