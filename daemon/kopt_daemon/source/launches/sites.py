"""Finds `kernel<<<...>>>(...)` in a file and in the project's other files that use the kernel.

It reads text, since a syntax tree loses the launches inside macros and lambdas.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.base import closure
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Kernel, Parameter, Project, Source, Span
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.kernels import kernels_of, parameter_types
from kopt_daemon.source.declarations.outline import Declaration
from kopt_daemon.source.declarations.symbols import declarations_of
from kopt_daemon.source.host.elsewhere import definition_in, undefined_calls
from kopt_daemon.source.preprocessing.headers import nearby_folders
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.preprocessor import file_stamp, mask_literals
from kopt_daemon.source.preprocessing.unit import Unit, load_unit, recent_unit
from kopt_daemon.source.preprocessing.view_heading import is_view
from kopt_daemon.source.text.brackets import Fragment, closing, fragment, split_fragments
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.tokens import identifiers, joined, line_of, matching_opener, split_commas, tokens

_OPEN = re.compile(r"<[ \t]*<[ \t]*<")
_CLOSE = re.compile(r"[(\[{;]|>[ \t]*>[ \t]*>\s*(?=\()")
_NAME_BEFORE = re.compile(r"(?<![\w:])(?:::)?(?:\w+\s*::\s*)*[A-Za-z_]\w*$")
_LOOK_BACK = 2000
_SCOPE_LENGTH = 20_000


@dataclass(frozen=True)
class LaunchSite:
    source: Source
    line: int
    span: Span
    """From the kernel's name to the parenthesis that closes its arguments."""
    name: Fragment
    template_arguments: tuple[Fragment, ...]
    configuration: Span
    """What stands between `<<<` and `>>>`."""
    grid: Fragment
    block: Fragment
    shared: Fragment | None
    stream: Fragment | None
    arguments: tuple[Fragment, ...]
    in_macro: bool

    def passed(self, kernel: Kernel) -> list[tuple[Parameter, str]]:
        """Each parameter and template parameter that the launch gives a value, with that value as written."""
        pairs = [*zip(kernel.parameters, self.arguments, strict=False)]
        pairs += zip(kernel.template_parameters, self.template_arguments, strict=False)
        return [(parameter, argument.text) for parameter, argument in pairs]


def find_launch_sites(source: Source, kernel: Kernel) -> tuple[LaunchSite, ...]:
    """The launches of `kernel` in `source`, which need not be the file that defines it."""
    if kernel.name not in source.text:
        return ()
    unit = recent_unit(source, kernel.project)
    named = [site for site in launch_sites_of(unit) if _is_named(site, kernel)]
    overloads = [each for each in kernels_of(unit) if each.qualified_name == kernel.qualified_name]
    if len(overloads) > 1:
        named = [site for site in named if _matches(site, kernel) >= max(_matches(site, each) for each in overloads)]
    return tuple(site for site in named if _takes_as_many(kernel, site))


def launch_pattern(name: str) -> re.Pattern[str]:
    """Matches from a kernel's name to its `<<<`, whatever follows."""
    return re.compile(rf"{re.escape(name)}(?<!\w{re.escape(name)})\s*(<[^;]*)?<\s*<\s*<")


def _takes_as_many(kernel: Kernel, site: LaunchSite) -> bool:
    """Fewer arguments mean default ones, unless a shorter overload takes them."""
    given, wanted = len(site.arguments), len(kernel.parameters)
    if given >= wanted:
        return given == wanted
    return not any(
        given <= len(split_commas(each.declarator.parameters)) < wanted
        for _, each in declarations_of(recent_unit(site.source, kernel.project), kernel.name)
        if "::".join((*each.scope, *each.declarator.qualifiers, kernel.name)) == kernel.qualified_name
    )


def _matches(site: LaunchSite, kernel: Kernel) -> int:
    """How many arguments are variables declared with just the type of this overload's parameter."""
    if len(site.arguments) != len(kernel.parameters):
        return -1
    code = recent_unit(site.source, kernel.project).main.code[max(0, site.span.start - _SCOPE_LENGTH) : site.span.start]
    count = 0
    for argument, wanted in zip(site.arguments, parameter_types(kernel), strict=True):
        declared = re.findall(rf"\b(\w+)(?:\s*(\*)\s*|\s+){re.escape(argument.text)}\s*[,;)=]", code)
        count += bool(declared) and "".join(wanted).endswith("".join(declared[-1]))
    return count


def _is_named(site: LaunchSite, kernel: Kernel) -> bool:
    if kernel.name not in site.name.text:
        return False
    written = "".join(site.name.text.split()).removeprefix("::")
    return f"::{kernel.qualified_name}".endswith(f"::{written}")


@lru_cache(maxsize=32)
def launch_sites_of(unit: Unit) -> tuple[LaunchSite, ...]:
    file, source = unit.main, unit.source
    sites = [_read_site(source, file.code, opening, in_macro=False) for opening in _OPEN.finditer(file.code)]
    for definition in file.definitions:
        if _OPEN.search(definition.argument):
            code = " " * definition.start + file.text[definition.start : definition.end].replace("\\", " ")
            sites += [_read_site(source, code, opening, in_macro=True) for opening in _OPEN.finditer(code)]
    return tuple(sorted(filter(None, sites), key=lambda site: site.span.start))


def _read_site(source: Source, code: str, opening: re.Match[str], in_macro: bool) -> LaunchSite | None:
    callee = _callee(code, opening.start())
    close = _CLOSE.search(code, opening.end())
    while close and close[0] in "([{":
        close = _CLOSE.search(code, closing(code, close.start()) + 1)
    if not callee or not close or close[0] == ";":
        return None
    configuration, end = split_fragments(code, opening.end(), close.start()), closing(code, close.end())
    if not 2 <= len(configuration) <= 4 or end == len(code):
        return None
    name, template_arguments = callee
    return LaunchSite(
        source=source,
        line=line_of(source.text, name.span.start),
        span=Span(start=name.span.start, end=end + 1),
        name=name,
        template_arguments=template_arguments,
        configuration=Span(start=opening.end(), end=close.start()),
        grid=configuration[0],
        block=configuration[1],
        shared=configuration[2] if len(configuration) > 2 else None,
        stream=configuration[3] if len(configuration) > 3 else None,
        arguments=split_fragments(code, close.end() + 1, end),
        in_macro=in_macro,
    )


def _callee(code: str, end: int) -> tuple[Fragment, tuple[Fragment, ...]] | None:
    start = max(0, end - _LOOK_BACK)
    end = start + len(code[start:end].rstrip())
    template_arguments: tuple[Fragment, ...] = ()
    if code[start:end].endswith(">"):
        opening = start + matching_opener(code[start:end], end - 1 - start)
        template_arguments = split_fragments(code, opening + 1, end - 1)
        end = start + len(code[start:opening].rstrip())
    name = _NAME_BEFORE.search(code, max(start, end - 300), end)
    return (fragment(code, name.start(), end), template_arguments) if name else None


_MAX_USES = 128


class MacroUse(NamedTuple):
    start: int
    end: int
    expansion: str
    names: frozenset[str]


def launches_by_macros(source: Source, kernel: Kernel) -> Iterator[LaunchSite]:
    """A macro may paste the kernel's name together, so each stands in a copy of the file with that use expanded."""
    uses = (use for use in macro_uses(recent_unit(source, kernel.project), "<<<") if kernel.name in use.names)
    for start, end, expansion, _ in islice(uses, _MAX_USES):
        copy = source.edited(source.text[:start] + expansion + source.text[end:])
        yield from (each for each in find_launch_sites(copy, kernel) if 0 <= each.span.start - start < len(expansion))


@lru_cache(maxsize=32)
def macro_uses(unit: Unit, held: str) -> list[MacroUse]:
    """The uses of macros whose body holds a word or a run of signs, or names a macro that does."""
    file, bodies = unit.main, _macro_bodies(unit)
    holders = (name for name, body in bodies.items() if held in (body if held.isidentifier() else "".join(body)))
    names = closure(holders, lambda used: (name for name, body in bodies.items() if used in body))
    uses: list[MacroUse] = []
    for call in re.finditer(rf"\b({'|'.join(map(re.escape, names))})\b(\s*\()?", file.code) if names else ():
        if not uses or call.start() >= uses[-1].end:
            end = closing(file.code, call.end() - 1) + 1 if call[2] else call.end()
            words = expand(tokens(file.code[call.start() : end]), file.macros_at(call.start()))
            uses.append(MacroUse(call.start(), end, joined(words), frozenset(words)))
    return uses


@lru_cache(maxsize=32)
def _macro_bodies(unit: Unit) -> dict[str, Collection[str]]:
    return {name: unit.macros.words_of(name) for name in unit.macros.versions}


_CUDA_SUFFIXES = (".cu", ".cuh")
_UNIT_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c", ".hip")
_SUFFIXES = (*_CUDA_SUFFIXES, *_UNIT_SUFFIXES, ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc", ".ipp", ".tpp", ".tcc")
MAX_FILE_BYTES = 2_000_000
_MAX_PASSERS = 4
_PASTE = "##"
_LAUNCH_MARK = re.compile(r"< *< *<|Launch\w*Kernel|KernelNodeParams")


def with_users(source: Source, kernel: Kernel) -> Source:
    """With the other files that use the kernel, nearest first, or that give its grid. One with others keeps them."""
    if source.others or is_view(source.text):
        return source
    own = Path(source.path).resolve()
    files = source_files(nearby_folders(own.parent, kernel.project))
    ordered = sorted(users_among(files, source, kernel), key=lambda other: -_nearness(own, other.path))
    using = Source(path=source.path, text=source.text, others=tuple(ordered))
    others = {
        each.path: each
        for each in (*ordered, *_grid_definers(files, using, kernel), *_grid_passers(files, using, kernel))
    }
    return Source(path=source.path, text=source.text, others=tuple(others.values()))


def _grid_definers(files: list[Path], source: Source, kernel: Kernel) -> Iterator[Source]:
    """The files that define what the launching functions compute with. The plan depends on their text too."""
    names: set[str] = set()
    for site in every_launch_site(source, kernel):
        unit = recent_unit(site.source, kernel.project)
        if function := unit.declaration_at(site.span.start):
            names.update(undefined_calls(unit, unit.main.code[function.start : site.configuration.end]))
    for name in sorted(names):
        heading = re.compile(rb"\b%s\s*\([^;{}()]*\)\s*\{" % name.encode())
        holders = (each for each in files if each.suffix in _UNIT_SUFFIXES and _holds(each, file_stamp(each), name))
        paths = [each.resolve() for each in holders if heading.search(_content(each, file_stamp(each)))]
        with suppress(InputError):
            if len(paths) == 1 and definition_in(other := read_source(paths[0]), name, kernel.project):
                yield from [other] * (paths[0] != Path(source.path).resolve())


def takes_geometry(function: Declaration) -> bool:
    """Whether code in other files can call it, and gives it a `dim3`."""
    return "dim3" in function.declarator.parameters and not (
        function.declarator.template or function.scope[-1:] == ("",)
    )


def _grid_passers(files: list[Path], source: Source, kernel: Kernel) -> Iterator[Source]:
    """The files that call a launcher which takes its geometry, and which its own file does not call."""
    for site in every_launch_site(source, kernel):
        unit = recent_unit(site.source, kernel.project)
        function, own = unit.declaration_at(site.span.start), Path(site.source.path).resolve()
        if not (function and function.declarator.names and takes_geometry(function)):
            continue
        name = function.declarator.names[0]
        if "static" in unit.main.code[function.start : function.body] or unit.main.code.count(name) > 1:
            continue
        call = re.compile(rb"[;{})]\s*(?://.*\s*)*(?:\w+::)*%s\s*\(" % name.encode())
        paths = (each.resolve() for each in files if _holds(each, file_stamp(each), name))
        for path in islice((a for a in paths if a != own and call.search(_content(a, file_stamp(a)))), _MAX_PASSERS):
            with suppress(InputError):
                yield read_source(path)


def source_files(folders: Iterable[tuple[str, list[str]]]) -> list[Path]:
    return [Path(folder, name) for folder, names in folders for name in names if name.endswith(_SUFFIXES)]


def users_among(files: Iterable[Path], source: Source, kernel: Kernel) -> list[Source]:
    own = Path(source.path).resolve()
    found: list[tuple[Source, set[Path]]] = []
    for path in _naming(files, source, kernel):
        with suppress(InputError):  # `refused_user` reports it, which fixes the geometry.
            found += _with_definers(path, source, kernel)
    namesakes = {path for _, definers in found for path in definers} - {own}
    users: list[Source] = []
    for other, definers in found:
        # A file that sees no definition is taken to mean the nearest. A tie brings both, which fixes the geometry.
        lead = {path: _nearness(path, other.path) - _nearness(own, other.path) for path in namesakes if not definers}
        if (own in definers or not definers) and max(lead.values(), default=0) <= 0:
            users += [other, *(read_source(path) for path in sorted(lead) if lead[path] == 0)]
    return list(dict.fromkeys(users))


def refused_user(files: Iterable[Path], source: Source, kernel: Kernel) -> tuple[Path, InputError] | None:
    """The first file that names the kernel, and whose text, flags or headers kopt cannot take."""
    for path in _naming(files, source, kernel):
        try:
            list(_with_definers(path, source, kernel))
        except InputError as error:
            return path, error
    return None


def every_launch_site(source: Source, kernel: Kernel) -> tuple[LaunchSite, ...]:
    """The launches in the kernel's file, then those in `source.others`."""
    return tuple(site for view in using_views(source, kernel) for site in find_launch_sites(view, kernel))


def using_views(source: Source, kernel: Kernel) -> list[Source]:
    return [view for view in source.views() if view is source or not defines_namesake(view, kernel)]


def defines_namesake(other: Source, kernel: Kernel) -> bool:
    """Whether a file other than the kernel's has a kernel of its own by that name."""
    found = (each.declarator for each in recent_unit(other, kernel.project).declarations)
    return any(each.kind is DeclarationKind.KERNEL and each.has_body and each.names == (kernel.name,) for each in found)


def _nearness(path: Path, other: str) -> int:
    return len(os.path.commonpath([path, other]))


def _naming(files: Iterable[Path], source: Source, kernel: Kernel) -> list[Path]:
    return sorted({path.resolve() for path in files if _may_name(path, kernel.name)} - {Path(source.path).resolve()})


def _may_name(path: Path, name: str) -> bool:
    """Whether the name is in the file, or a macro there could paste it together from the file's words."""
    stamp = file_stamp(path)
    words = _names(path, stamp) if _holds(path, stamp, name) else frozenset()
    if _PASTE not in words:
        return name in words
    ends = {0}
    for end in range(1, len(name) + 1):
        if any(name[start:end] in words or name[start:end].isdecimal() for start in ends):
            ends.add(end)
    return len(name) in ends


@lru_cache(maxsize=100_000)
def _holds(path: Path, stamp: tuple[int, int], name: str) -> bool:
    """A search of the bytes, which rules out most files at a small part of the cost of splitting them into words."""
    content = _content(path, stamp)
    return name.encode() in content or _PASTE.encode() in content


def _content(path: Path, stamp: tuple[int, int]) -> bytes:
    try:
        return path.read_bytes().replace(b"\0", b"") if 0 < stamp[1] <= MAX_FILE_BYTES else b""
    except OSError:
        return b""


@lru_cache(maxsize=20_000)
def _names(path: Path, stamp: tuple[int, int]) -> frozenset[str]:
    """The identifiers of a file that could launch anything, and `##` if it has one."""
    text = _content(path, stamp).decode("latin-1")
    if path.suffix not in _CUDA_SUFFIXES and not _LAUNCH_MARK.search(text):
        return frozenset()
    code = mask_literals(text)
    return identifiers(code) | ({_PASTE} if _PASTE in code else set())


def _with_definers(path: Path, source: Source, kernel: Kernel) -> Iterator[tuple[Source, set[Path]]]:
    """The file, if the name means a kernel in it, with the files whose definitions of that name it sees."""
    other = read_source(path)
    view = Source(path=other.path, text=other.text, others=(source,))
    unit = load_unit(view, kernel.project)
    declared = list(declarations_of(unit, kernel.name, DeclarationKind.KERNEL))
    # A header may leave the declaration to the file that includes it.
    if declared or (path.suffix not in _UNIT_SUFFIXES and find_launch_sites(view, kernel)):
        yield other, {Path(file.path).resolve() for file, each in declared if each.declarator.has_body}


def units_using(header: str, name: str, project: Project) -> Iterator[Unit]:
    """The CUDA files that include a header and name one of its functions. Only they can instantiate a launcher."""
    own = Path(header).resolve()
    if own.suffix == ".cu":
        return
    paths = (each for each in source_files(nearby_folders(own.parent, project)) if each.name.endswith(_CUDA_SUFFIXES))
    for path in sorted(each for each in paths if each.resolve() != own and _mentions(each, file_stamp(each), name)):
        with suppress(InputError):
            unit = load_unit(read_source(path), project)
            if any(Path(file.path).resolve() == own for file in unit.files):
                yield unit


@lru_cache(maxsize=20_000)
def _mentions(path: Path, _stamp: tuple[int, int], name: str) -> bool:
    try:
        return name in read_source(path).text
    except InputError:
        return False
