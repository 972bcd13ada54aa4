"""The part of a CUDA project that a model sees: the kernel, the device code that it uses, and its launches."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePath

from kopt_daemon.core.base import closure
from kopt_daemon.core.build import CompiledKernel, compiled_path
from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.search.agent.target import CodeView
from kopt_daemon.source.declarations.kernels import counterpart, find_kernels
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.edits.file_access import file_violation
from kopt_daemon.source.edits.launch_names import LaunchNames
from kopt_daemon.source.launches.sites import LaunchSite, every_launch_site
from kopt_daemon.source.preprocessing.unit import recent_unit
from kopt_daemon.source.slices.slicing import slice_program
from kopt_daemon.source.text.tokens import line_of

_LINE_DIRECTIVE = re.compile(r'#line (\d+) "(.*)"')
_LINES_ABOVE_A_LAUNCH = 30
_LINES_BELOW_A_LAUNCH = 6
_ELIDED = "    // ..."
_STATEMENT = re.compile(r"(?=\S)(?:for\s*\([^;]*;[^;]*;|=\s*\{[^;]*|[^;{}])*+[;{}]")
_VARIABLE = re.compile(
    r"(?<![\w.>])(?!(?:const|unsigned|int|long|size_t|float|double|void|char|auto|dim3)\b)[A-Za-z_]\w*\b(?!\s*\()"
)
_SETS = (
    r"(?<![\w.>])NAME(\.\w+)?\s*(([-+*/%|&]|<<|>>)?=(?!=)|\+\+|--)|(\+\+|--|[(,)]\s*&)\s*NAME\b(?!\[)|Memset\w*\(\s*NAME\b"
    r"|^(?!return|else|delete)[\w:]+[\w:<>,* \t]*[\s*]NAME\s*[;,({]"
)
"""An assignment, a step, an address that is handed on, a memset or a declaration."""


def code_view(original: CompiledKernel, source: Source) -> CodeView:
    """`source` need not compile."""
    files = {compiled_path(file.path).replace("\\", "\\\\"): file for file in (source, *source.others)}
    # A slice inlines whatever is included, and a run that was imported or stored by 0.1.0 may hold any version.
    violation = file_violation(original.source, source, original.project)
    if violation or not (kernel := counterpart(original.kernel, source)):
        return CodeView(f"It cannot be shown. {violation or 'It has no kernel.'}", {source.path: frozenset()})
    visible: defaultdict[str, set[int]] = defaultdict(set)
    shown, path, number = [], "", 0
    names = (original.builds[0].instance, *_launch_constants(source, kernel), *_added(original, source))
    for line in slice_program(source, kernel, original.project, names).text.split("\n"):
        if directive := _LINE_DIRECTIVE.fullmatch(line):
            if directive[2] != path and (path or directive[2] not in files):
                shown += ["", f"// In {PurePath(directive[2]).name}{'' if directive[2] in files else ', read-only'}:"]
            shown += [""] * (bool(shown) and shown[-1].startswith("}"))
            path, number = directive[2], int(directive[1])
            continue
        shown.append(line)
        if path in files and line.strip():
            visible[files[path].path].add(number)
        number += 1
    launchers: dict[str, None] = {}
    for file, numbers, excerpt in _launchers(source, kernel):
        visible[file].update(numbers)
        launchers[excerpt] = None
    for old, new in zip((original.source, *original.source.others), files.values(), strict=True):
        known = set(old.text.split("\n"))
        visible[new.path].update(n for n, line in enumerate(new.text.split("\n"), 1) if line not in known)
    code = re.sub(r"\n\s*\n+", "\n\n", "\n".join(shown)).strip()
    launches = "\n\nIt is launched here:\n\n```cuda\n" + "\n\n".join(launchers) + "\n```" if launchers else ""
    return CodeView(f"```cuda\n{code}\n```{launches}", {file: frozenset(lines) for file, lines in visible.items()})


def _added(original: CompiledKernel, source: Source) -> Iterator[str]:
    """The kernels that the version's own host code launches."""
    known = {each.name for each in find_kernels(original.source, original.project)}
    return (each.name for each in find_kernels(source, original.project) if each.name not in known)


def _launch_constants(source: Source, kernel: Kernel) -> Iterator[str]:
    """The macros and constants that a launch depends on, which the kernel itself may not use."""
    symbols = symbols_of(recent_unit(source, kernel.project))
    for site in every_launch_site(source, kernel):
        names = LaunchNames(site, kernel)
        geometry = names.reads(*(each.text for each in (site.grid, site.block, site.shared) if each))
        for name in sorted(names.reads(*_read_by(site))):
            pieces = symbols.named(name) if name in geometry or names.constant(name) else ()
            if pieces and not any(each.is_function for each in pieces):
                yield name


def _launchers(source: Source, kernel: Kernel) -> Iterator[tuple[str, list[int], str]]:
    """The functions that launch the kernel, each with its file and lines. Of a long one, the lines around the launch
    and what `_needed` adds."""
    for site in every_launch_site(source, kernel):
        text, unit = site.source.text, recent_unit(site.source, kernel.project)
        lines, function = text.replace("\r\n", "\n").split("\n"), unit.declaration_at(site.span.start)
        whole = (function.start, function.end) if function and function.body else (site.span.start, site.span.end)
        top, bottom, last = (line_of(text, at) for at in (whole[0], whole[1] - 1, site.span.end - 1))
        around = range(max(site.line - _LINES_ABOVE_A_LAUNCH, top), min(last + _LINES_BELOW_A_LAUNCH, bottom) + 1)
        numbers = set(around)
        if function and function.body:
            spans = [(function.start, function.body + 1), *_needed(site, unit.main.code, function.body)]
            numbers.update(n for start, end in spans for n in range(line_of(text, start), line_of(text, end - 1) + 1))
        excerpt, ordered = [], sorted(numbers)
        for before, number in pairwise((ordered[0] - 1, *ordered)):
            excerpt += [*[_ELIDED] * (number > before + 1), lines[number - 1]]
        yield site.source.path, ordered, "\n".join(excerpt + [_ELIDED] * (ordered[-1] < bottom))


def _needed(site: LaunchSite, code: str, body: int) -> Iterator[tuple[int, int]]:
    """The heads of the loops and branches around the launch, and the statements above it that declare, change,
    allocate or clear a variable that any of these reads. `body` is where the function's body opens."""
    statements, blocks = [], []
    for found in _STATEMENT.finditer(code, body + 1, site.span.start):
        statements.append(found)
        if found[0].endswith("{"):
            blocks.append(found)
        elif found[0].endswith("}"):
            del blocks[-1:]

    # Another loop's counter may have the same name as one of these.
    statements = [each for each in statements if each in blocks or not re.match(r"for\s*\(\s*\w+\s+\w", each[0])]

    def setting(name: str) -> list[re.Match[str]]:
        pattern = re.compile(_SETS.replace("NAME", re.escape(name)))
        return [each for each in statements if pattern.search(each[0])]

    def sources(name: str) -> list[str]:
        return [other for each in setting(name) for other in _VARIABLE.findall(each[0])]

    start = _VARIABLE.findall(" ".join((*_read_by(site), *(each[0] for each in blocks))))
    names = closure(start, sources)
    yield from (each.span() for each in (*blocks, *(one for name in names for one in setting(name))))


def _read_by(site: LaunchSite) -> Iterator[str]:
    return (each.text for each in (site.grid, site.block, site.shared, *site.arguments) if each)
