"""The part of a CUDA project that a model sees: the kernel, the device code that it uses, and its launches."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePath

from kopt_daemon.core.build import CompiledKernel, compiled_path
from kopt_daemon.core.lexicon import only_code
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
    """The functions that launch the kernel, each with its file and lines. Of a long one: its signature, the variables
    that the launch reads, and the lines around the launch."""
    for site in every_launch_site(source, kernel):
        lines = site.source.text.replace("\r\n", "\n").split("\n")
        above = range(max(site.line - _LINES_ABOVE_A_LAUNCH, 0), site.line)
        below = range(site.line, min(site.line + _LINES_BELOW_A_LAUNCH, len(lines)))
        signature = max((index for index in above if re.match(r"[A-Za-z_].*\(", lines[index])), default=None)
        end = next((index for index in below if lines[index].startswith("}")), None)
        if signature and lines[signature - 1].startswith("template"):
            signature -= 1
        first, last = above.start if signature is None else signature, below.stop if end is None else end + 1
        defined = _definitions(site, kernel, "\n".join(lines[first : site.line])) if signature is None else ()
        numbers = sorted({*range(first + 1, last + 1), *defined})
        excerpt = []
        for before, number in pairwise((numbers[0] - 1, *numbers)):
            excerpt += [*[_ELIDED] * (number > before + 1), lines[number - 1]]
        yield site.source.path, numbers, "\n".join(excerpt + [_ELIDED] * (end is None))


def _definitions(site: LaunchSite, kernel: Kernel, shown: str) -> Iterator[int]:
    """The lines of the launching function's signature, and those that give the integers in `shown` their values."""
    names, function = (
        LaunchNames(site, kernel),
        recent_unit(site.source, kernel.project).declaration_at(site.span.start),
    )
    spans = [(function.start, function.body + 1)] if function and function.body else []
    for local in filter(None, map(names.locals.get, names.reads(only_code(shown), *_read_by(site)))):
        spans += [local.statement, *(each.span for each in local.assignments if each.span[0] < site.span.start)]
    for start, end in spans:
        yield from range(line_of(site.source.text, start), line_of(site.source.text, end - 1) + 1)


def _read_by(site: LaunchSite) -> Iterator[str]:
    return (each.text for each in (site.grid, site.block, site.shared, *site.arguments) if each)
