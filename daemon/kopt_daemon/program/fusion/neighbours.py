"""Finds the launches, memsets, device copies and synchronizes that follow each other in a host function.

Any other statement ends such a row, so a timer between two launches keeps them apart.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from kopt_daemon.core.source import Kernel, Project, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.statements import Statement, parse_statements
from kopt_daemon.source.declarations.symbols import Piece, symbols_of
from kopt_daemon.source.edits.launch_rules import side_effect
from kopt_daemon.source.launches.sites import LaunchSite, find_launch_sites, source_files
from kopt_daemon.source.preprocessing.headers import nearby_folders
from kopt_daemon.source.preprocessing.unit import Unit, load_unit
from kopt_daemon.source.text.brackets import call_arguments, closing, strip_casts
from kopt_daemon.source.text.tokens import identifiers, is_identifier, line_of, tokens

_CALL = re.compile(r"(\w+)\s*\(")
_CHECKER = re.compile(r"(?i)check|chk|err|assert|safe|call|try|verify")
_CLOCK = re.compile(r"(?i)(?<!run)time|clock|chrono|tick|rdtsc|cudaEvent|nvtx|profil")
_DEFAULT_STREAMS = ("", "0", "NULL", "nullptr", "cudaStreamDefault")
_OTHER_STREAMS = re.compile(rb"StreamCreate|StreamPerThread|PER_THREAD|per-thread|torch|ATen|\bc10\b|rmm::")
_HOST_VISIBLE = re.compile(rb"(?i)managed|HostAlloc|MallocHost|AllocHost|HostRegister|pinned|universal_|MemPrefetch")
_BUILD_FILE = re.compile(r"(?i)makefile.*|CMakeLists\.txt|setup\.py|.*\.(?:mk|cmake|sh)")

Kind = Literal["launch", "memset", "copy", "synchronize", "download", "check"]
"""A download is a copy to the host that waits. A check asks for the last error."""


@dataclass(frozen=True)
class HostStep:
    kind: Kind
    start: int
    end: int
    arguments: tuple[str, ...] = ()
    stream: str | None = ""
    """Empty for the default stream, and None for a step that is about all streams."""
    is_checked: bool = False
    site: LaunchSite | None = None
    kernel: Kernel | None = None

    @property
    def is_work(self) -> bool:
        return self.kind in ("launch", "memset", "copy")

    @property
    def pointers(self) -> Sequence[str]:
        """Those among its arguments."""
        if self.kernel:
            return [text for text, each in zip(self.arguments, self.kernel.parameters, strict=True) if "*" in each.type]
        return self.arguments[: 1 + (self.kind == "copy")]


class Row(NamedTuple):
    """Statements that start and end with work on one stream. Each synchronize between them is needless."""

    unit: Unit
    function: Piece
    steps: tuple[HostStep, ...]

    @property
    def work(self) -> list[HostStep]:
        return [each for each in self.steps if each.is_work]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(each.kernel for each in self.steps if each.kernel))

    @property
    def line(self) -> int:
        return line_of(self.unit.source.text, self.steps[0].start)

    @property
    def pointers(self) -> list[str]:
        """The variables that it mentions only to pass them as pointers, in their order."""
        passed = Counter(strip_casts(each)[0] for step in self.work for each in step.pointers)
        words = Counter(self._words)
        return [name for name, count in passed.items() if is_identifier(name) and words[name] == count]

    @property
    def form(self) -> tuple[str | int, ...]:
        """The same for rows that differ only in those variables."""
        numbers: dict[str, str | int] = {name: at for at, name in enumerate(self.pointers)}
        return tuple(numbers.get(word, word) for word in self._words)

    @property
    def _words(self) -> list[str]:
        return list(tokens(self.unit.source.text[self.steps[0].start : self.steps[-1].end]))

    def between(self, first: HostStep, last: HostStep) -> "Row":
        return self._replace(steps=tuple(each for each in self.steps if first.start <= each.start <= last.start))


def find_rows(source: Source, kernels: Sequence[Kernel], project: Project) -> Iterator[Row]:
    """Those with at least two steps of work, of which one is a launch. Only launches of `kernels` count."""
    unit = load_unit(source, project)
    sites = {site.span.start: (site, kernel) for kernel in kernels for site in find_launch_sites(source, kernel)}
    visibility = cache(partial(_visibility, unit))
    for function in symbols_of(unit).pieces:
        declared = function.declaration
        is_host = function.kind is DeclarationKind.FUNCTION and "__device__" not in function.text.partition("{")[0]
        if not (function.file is unit.main and is_host and declared and declared.body and not declared.expansion):
            continue
        for block in _blocks(parse_statements(unit.main.code, declared.body + 1, declared.end - 1)):
            steps = [_read_step(unit, function, statement, sites) for statement in block]
            for found in _unbroken(source.text, steps):
                for steps_of_row in _on_one_stream(found, visibility):
                    row = Row(unit, function, steps_of_row)
                    if len(row.work) > 1 and row.kernels:
                        yield row


def _blocks(statements: Sequence[Statement]) -> Iterator[Sequence[Statement]]:
    yield statements
    # A `do` loop lists its body twice.
    inner = dict.fromkeys(each for statement in statements for each in (statement.body, statement.otherwise) if each)
    yield from dict.fromkeys(block for each in inner for block in _blocks(each))


def _read_step(
    unit: Unit, function: Piece, statement: Statement, sites: dict[int, tuple[LaunchSite, Kernel]]
) -> HostStep | None:
    if statement.kind != "simple":
        return None
    start, end, code = statement.start, statement.end, unit.main.code
    site, kernel = sites.get(start, (None, None))
    if site and kernel:
        arguments, configuration = tuple(each.text for each in site.arguments), site.configuration
        is_whole = code[site.span.end : end].strip() == ";" and len(arguments) == len(kernel.parameters)
        if not is_whole or not _are_pure(unit, function, (*arguments, code[configuration.start : configuration.end])):
            return None
        stream = _stream(site.stream.text if site.stream else "")
        return HostStep("launch", start, end, arguments, stream, site=site, kernel=kernel)
    name, given = _call(statement.text)
    if is_checked := bool(given) and _is_checker(unit, name):
        if any(identifiers(each) - {"__FILE__", "__LINE__"} for each in given[1:]):
            return None
        name, given = _call(given[0])
    step = _runtime_call(name, given, HostStep("check", start, end, tuple(given[:3]), None, is_checked))
    return step if step and _are_pure(unit, function, given) else None


def _call(text: str) -> tuple[str, list[str]]:
    """The name and the arguments, if the text is one call."""
    call = _CALL.match(text)
    is_whole = call and closing(text, call.end() - 1) == len(text) - 1
    return (call[1], call_arguments(text, call.end() - 1)) if call and is_whole else ("", [])


def _runtime_call(name: str, given: Sequence[str], step: HostStep) -> HostStep | None:
    match name, given:
        case (("cudaGetLastError" | "cudaPeekAtLastError"), []):
            return step
        case "cudaDeviceSynchronize", []:
            return replace(step, kind="synchronize")
        case "cudaStreamSynchronize", [stream]:
            return replace(step, kind="synchronize", stream=_stream(stream))
        case (("cudaMemset" | "cudaMemsetAsync"), [_, _, _, *stream]):
            return replace(step, kind="memset", stream=_stream("".join(stream)))
        case (("cudaMemcpy" | "cudaMemcpyAsync"), [_, _, _, "cudaMemcpyDeviceToDevice", *stream]):
            return replace(step, kind="copy", stream=_stream("".join(stream)))
        case "cudaMemcpy", [_, _, _, "cudaMemcpyDeviceToHost"]:
            return replace(step, kind="download", stream="")
    return None


def _is_checker(unit: Unit, name: str) -> bool:
    """A macro or function of the project that is named like an error check, and reads no clock."""
    pieces = symbols_of(unit).needs((), f"{name}()", host=True) if _CHECKER.search(name) else set()
    code = " ".join(word for piece in pieces for word in identifiers(piece.file.all_code[piece.start : piece.end]))
    macros = " ".join(word for piece in pieces if not piece.declaration for word in identifiers(piece.text))
    return any(name in piece.names for piece in pieces) and not _CLOCK.search(f"{code} {macros}")


def _stream(text: str) -> str:
    return "" if text in _DEFAULT_STREAMS else "".join(text.split())


def _are_pure(unit: Unit, function: Piece, expressions: Iterable[str]) -> bool:
    """A method that takes nothing is taken to read, as `size()` and `data()` do."""
    for text in expressions:
        reading = set(re.findall(r"(?:\.|->)\s*(size|data|get|numel|length|data_ptr)\b", text))
        if side_effect(text, function, symbols_of(unit), {*reading, "reinterpret_cast", "raw_pointer_cast"}):
            return False
    return True


def _unbroken(text: str, steps: Sequence[HostStep | None]) -> Iterator[list[HostStep]]:
    """Split at each other statement, and at each directive, behind which other build flags may put one."""
    found: list[HostStep] = []
    for step in steps:
        if step is None or "#" in tokens(text[found[-1].end if found else step.start : step.end]):
            yield found
            found = []
        if step and "#" not in tokens(text[step.start : step.end]):
            found.append(step)
    yield found


class _Visibility(NamedTuple):
    has_streams: bool
    shares_memory: bool
    """The host may read device results, or change a copy's source, with no call in between."""


def _visibility(unit: Unit) -> _Visibility:
    """By the words in all of the project's sources and build files."""
    folders = list(nearby_folders(Path(unit.source.path).resolve().parent, unit.project))
    scripts = (Path(folder, name) for folder, names in folders for name in names if _BUILD_FILE.fullmatch(name))
    try:
        text = b"\n".join(file.read_bytes() for file in (*source_files(folders), *scripts) if file.is_file())
    except OSError:
        return _Visibility(True, True)
    text += "\n".join(file.text for file in unit.files).encode(errors="replace")
    return _Visibility(bool(_OTHER_STREAMS.search(text)), bool(_HOST_VISIBLE.search(text)))


def _on_one_stream(steps: Sequence[HostStep], visibility: Callable[[], _Visibility]) -> Iterator[tuple[HostStep, ...]]:
    work = [at for at, step in enumerate(steps) if step.is_work]
    first = work[0] if work else 0
    for at, following in pairwise([*work, len(steps)]):
        stream, waits = steps[at].stream, (each for each in range(at + 1, following) if steps[each].kind != "check")
        goes_on = following < len(steps) and steps[following].stream == stream
        if not goes_on or not all(_is_needless(steps[each:], stream, visibility()) for each in waits):
            yield tuple(steps[first : at + 1])
            first = following


def _is_needless(steps: Sequence[HostStep], stream: str | None, visibility: _Visibility) -> bool:
    """For the first of the steps: a synchronize that orders only what the stream orders anyway.

    A later step must wait too, and report errors if this one did. All that follows then sees what it saw before.
    """
    own, *later = steps
    is_ordered = own.stream == stream if own.stream is not None else not (stream or visibility.has_streams)
    if own.kind != "synchronize" or not is_ordered or visibility.shares_memory:
        return False
    for step in later:
        if step.kind in ("synchronize", "download") and step.stream in (None, stream):
            if step.is_checked or not own.is_checked:
                return True
        elif step.is_work and step.stream != stream:
            break
    return False
