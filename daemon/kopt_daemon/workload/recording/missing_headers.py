"""Builds a program without the headers of libraries that are not installed, which many need only to check results.

Host code that does not compile without them is replaced by an exit, so a dry run never goes on with made-up values.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from kopt_daemon.core.build import CompileFailure
from kopt_daemon.core.source import TranslationUnit
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import outline
from kopt_daemon.source.declarations.statements import Statement, parse_statements
from kopt_daemon.source.preprocessing.preprocessor import File
from kopt_daemon.source.preprocessing.unit import Unit
from kopt_daemon.toolchain.nvcc import ObjectFile, compile_object

_MOST_CUTS = 12
_CODE_LINE = re.compile(r"(?m)^(?![ \t]*#).+$")


def compile_without_missing(unit: Unit, whole: TranslationUnit, arch: str) -> ObjectFile | CompileFailure:
    """`whole` is the unit as nvcc takes it. The failure is that of its text as it is written."""
    cuts = _Cuts(unit)
    first = result = compile_object(whole, arch)
    for _ in range(_MOST_CUTS):
        if isinstance(result, ObjectFile) or not cuts.add(result):
            break
        result = compile_object(whole, arch, cuts.texts())
    return result if isinstance(result, ObjectFile) else first


class _Cuts:
    def __init__(self, unit: Unit) -> None:
        self._files = {Path(each.path).name: each for each in (*unit.files, unit.main)}
        self._headers: list[str] = []
        self._ranges: dict[File, dict[int, tuple[int, str]]] = {}
        """By its start, each range's end and what takes its place."""

    def add(self, failure: CompileFailure) -> bool:
        """Takes out what failed. False if that is device code, or no header was missing."""
        if not (failure.line and (file := self._files.get(Path(failure.file or "").name))):
            return False
        start = sum(len(line) + 1 for line in file.text.split("\n")[: failure.line - 1])
        end = start + len(file.text[start:].partition("\n")[0])
        includes = (each for each in file.includes if start < each.directive.end and each.directive.start < end)
        if include := next((each for each in includes if each.spelling.startswith("<") and not each.found), None):
            self._headers.append(include.spelling)
            return self._cut(file, start, end, "//")
        around = (each for each in outline(file, file.code).declarations if each.start < end and start < each.end)
        found = next(around, None)
        if not (found and self._headers) or found.declarator.on_device or found.kind is DeclarationKind.KERNEL:
            return False
        if found.kind is not DeclarationKind.FUNCTION or found.body is None or start <= found.body:
            return self._cut(file, found.start, found.end, "")
        rest = _rest_of_block(parse_statements(file.code, found.body + 1, found.end - 1), start, end)
        message = json.dumps(f"\nIt needs {' or '.join(self._headers)}, which is not installed.")
        return bool(rest) and self._cut(
            file, rest[0].start, rest[-1].end, f"__builtin_puts({message}), __builtin_exit(1);"
        )

    def _cut(self, file: File, start: int, end: int, instead: str) -> bool:
        ranges = self._ranges.setdefault(file, {})
        if any(at <= start and end <= stop for at, (stop, _) in ranges.items()):
            return False
        self._ranges[file] = {at: each for at, each in ranges.items() if not start <= at < end} | {
            start: (end, instead)
        }
        return True

    def texts(self) -> dict[Path, str]:
        """Each line keeps its number, and directives stay."""
        edited = {}
        for file, ranges in self._ranges.items():
            text = file.text
            for start, (end, instead) in sorted(ranges.items(), reverse=True):
                text = text[:start] + instead + _CODE_LINE.sub("", text[start:end]) + text[end:]
            edited[Path(file.path).resolve()] = text
        return edited


def _rest_of_block(statements: Sequence[Statement], start: int, end: int) -> Sequence[Statement]:
    """From the first statement on the line to the end of the innermost block around it, or to its next `case`."""
    for index, each in enumerate(statements):
        if each.start < end and start < each.end:
            inner = each.start < start and _rest_of_block(each.body + each.otherwise, start, end)
            if inner and (each.kind == "block" or inner[0] not in each.body + each.otherwise):
                return inner
            labels = (at for at in range(index + 1, len(statements)) if statements[at].kind == "case")
            return statements[index : next(labels, len(statements))]
    return ()
