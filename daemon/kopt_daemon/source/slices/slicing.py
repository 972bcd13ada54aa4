"""Cuts a kernel and what it needs out of its file, and says when that has changed.

A slice holds the device functions, types, constants and macros that the kernel names, with `#line` directives that
keep errors and profiles on the real lines. Host code is left out, and with it the need for host libraries.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice

from kopt_daemon.core.base import closure, digest
from kopt_daemon.core.build import MISSING_HEADER_NOTE, Libraries, Program, compiled_path
from kopt_daemon.core.source import Kernel, Project, Source, TranslationUnit
from kopt_daemon.source.annotations.lines import lines_for
from kopt_daemon.source.annotations.project_tables import table_lines
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.symbols import Piece, Symbols, names_in_expansion, symbols_of, usage_of
from kopt_daemon.source.preprocessing.headers import (
    HeaderGroup,
    is_library_setting,
    is_library_switch,
    is_toolkit_header,
    is_torch_header,
    providers_of_header,
    providers_of_name,
)
from kopt_daemon.source.preprocessing.macros import ExpansionBudget, Lookup, expand, parse_macro
from kopt_daemon.source.preprocessing.preprocessor import File, Include, define_as_directive
from kopt_daemon.source.preprocessing.unit import Unit, includers, load_unit, recent_unit, unit_in_context
from kopt_daemon.source.slices.linking import LinkedUnit, linked_texts, linked_units
from kopt_daemon.source.text.limits import MAX_NESTING, locating, too_deep
from kopt_daemon.source.text.tokens import closing, identifiers, join, line_of, line_start, located_tokens, tokens

_DEPTH_CHANGES = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:define|undef)\b(?:\\\r?\n|.)*", re.MULTILINE)


@lru_cache(maxsize=16)
def _check_size(pieces: frozenset[Piece]) -> None:
    """Raises `LimitError` at the line that goes past a limit."""
    budget = ExpansionBudget()
    for piece in sorted(pieces, key=lambda piece: (piece.file.path, piece.start)):
        words = tokens(_DIRECTIVE.sub("", piece.device_text))
        with locating(piece.file.path, piece.file.text, piece.start):
            if not piece.file.macros.versions.keys().isdisjoint(usage_of(piece.device_text).names):
                words = expand(words, _macros_within(piece), budget)
            if max(accumulate(filter(None, map(_DEPTH_CHANGES.get, words))), default=0) > MAX_NESTING:
                raise too_deep("Brackets")


def _macros_within(piece: Piece) -> Lookup:
    """A function may define macros of its own, and undefine them before it ends."""
    definitions, before = piece.file.definitions, piece.file.macros_at(piece.start)
    first, last = (bisect_left(definitions, (offset,)) for offset in (piece.start, piece.end))
    parsed = (parse_macro(each.argument) for each in definitions[first:last] if each.keyword == "define")
    own = {macro.name: macro for macro in parsed if macro}
    return lambda name: own.get(name) or before(name)


_LINE_DIRECTIVE = re.compile(r"^#line .*", re.MULTILINE)
_DIRECTIVE_END = re.compile(r"^[ \t]*#(?:\\\r?\n|.)*", re.MULTILINE)
_LAUNCH = re.compile(r"(?<![\w$])([\w$]+) (?:< [^;{}]*?)?<<< [^;]*;")
_PLAIN_MACRO = re.compile(r"\w+( +\w*)?")
_HEADER_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_MAX_INCLUDERS = 3


def slice_program(
    source: Source, kernel: Kernel, project: Project, names: Sequence[str], appendix: str = ""
) -> Program:
    """The kernel, all that it, `names` and `appendix` need, and then `appendix`. Other host code is cut away."""
    unit = unit_in_context(source, project)
    symbols = symbols_of(unit)
    others = (re.findall(r"\w+", name.partition("<")[0])[-1] for name in names[1:])
    launched = [piece for name in others for piece in symbols.named(name, DeclarationKind.KERNEL)]
    return _sliced(unit, kernel, [*symbols.definition(kernel), *launched], names, appendix)


def slice_appendix(source: Source, kernel: Kernel, project: Project, appendix: str) -> Program:
    """As `slice_program`, without the kernel."""
    return _sliced(unit_in_context(source, project), kernel, [], (), appendix)


def _sliced(unit: Unit, kernel: Kernel, roots: Sequence[Piece], names: Sequence[str], appendix: str) -> Program:
    symbols, extra_code = symbols_of(unit), "\n".join((*names, appendix))
    # The macros that open conditions test must reach the compiler too.
    conditions = "\n".join(each.argument for file in unit.files for group in file.open_groups for each in group)
    kept = symbols.needs(roots, conditions)
    kept |= symbols.needs((), extra_code, host=True)
    while pasted := symbols.needs((), tested_around(unit, kept)) - kept:
        kept |= pasted
    _check_size(frozenset(piece for piece in kept if piece.declaration))
    text = Renderer(unit, symbols, kept, extra_code).text()
    if appendix:
        text += f'#line 1 "launch of {kernel.name}"\n{appendix}\n'
    for index, linked in enumerate(linked_units(unit, kept)):
        text += _linked_text(linked, index, text)
    context = {"libraries": libraries_of(unit), "architectures": unit.flags.architectures}
    return Program.model_validate({"text": text, "names": names, "flags": unit.flags.options, **context})


def _linked_text(linked: LinkedUnit, index: int, earlier: str) -> str:
    """Another unit's part, free of the `earlier` macros and names."""
    text = Renderer(linked.unit, symbols_of(linked.unit), linked.pieces, "").text()
    for piece, written in linked.called.items():
        text = text.replace(piece.device_text, written)
    lines = [f"#undef {name}\n" for name in dict.fromkeys(re.findall(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)", earlier))]
    return "".join([*lines, *(f"#define {name} {name}_of_unit{index}\n" for name in linked.clashes), text])


@lru_cache(maxsize=8)
def libraries_of(unit: Unit) -> Libraries:
    """Left out are a name that could leave the include folders, and a value that a library could take for a path."""
    names = dict.fromkeys(each.name for file in unit.files for each in file.includes if not each.found)
    written = (each.argument for file in unit.files for each in file.definitions if each.keyword == "define")
    defines = (*map(define_as_directive, unit.flags.defines), *written)
    return Libraries(
        defines=tuple(each for each in defines if _PLAIN_MACRO.fullmatch(each) and is_library_setting(each.split()[0])),
        headers=tuple(name for name in names if _HEADER_NAME.fullmatch(name) and not is_torch_header(name)),
        folders=unit.flags.include_folders,
    )


def tested_around(unit: Unit, pieces: Collection[Piece]) -> str:
    """The macros behind the open conditions that these pieces or a namespace stand in. Some have pasted names."""
    scopes = symbols_of(unit).scopes
    starts = defaultdict(list, {file: [each.opening[0] for each in scopes[file]] for file in unit.files})
    for piece in pieces:
        starts[piece.file].append(piece.start)
    groups = ((file, group) for file in unit.files for group in file.open_groups)
    around = (
        (file, group) for file, group in groups if any(group[0].start < at < group[-1].end for at in starts[file])
    )
    tests = ((each.argument, file.macros_at(each.start)) for file, group in around for each in group)
    return " ".join(name for test in tests for name in names_in_expansion(*test) if name in unit.macros.versions)


def code_fingerprint(text: str) -> str:
    """A key that comments, layout and `#line` directives leave alone."""
    text = _LINE_DIRECTIVE.sub("", text)
    return digest("\0".join(tokens(_DIRECTIVE_END.sub(lambda directive: directive[0] + "\n@", text))))


def dependency_stamp(source: Source, project: Project) -> str:
    """A key for all that a compile reads besides the source itself: its flags and the project's headers."""
    units = [unit_in_context(source, project), *(load_unit(view, project) for view in source.views()[1:])]
    headers = {file.path: file.text for unit in units for file in unit.files if file is not unit.main}
    headers |= linked_texts(units[0])
    return digest(*(repr(unit.flags) for unit in units), *(part for header in headers.items() for part in header))


def translation_units(source: Source, project: Project) -> list[TranslationUnit]:
    """What an edit of this source could stop building: its files, and the nearest that include it."""
    files = {view.path: view for view in source.views()}
    for includer, _ in islice(includers(source.path, project), _MAX_INCLUDERS):
        files.setdefault(includer.path, includer)
    return [translation_unit(file, project) for file in files.values()]


def translation_unit(source: Source, project: Project) -> TranslationUnit:
    unit = load_unit(source, project)
    flags = [f"-D{define}" for define in unit.flags.defines]
    flags += [f"-I{folder}" for folder in (*unit.flags.include_folders, *unit.search.guessed_folders)]
    flags += [f"-include={name}" for name in unit.flags.forced_includes]
    included = (each for file in unit.files for each in file.includes if each.found)
    headers = tuple(dict.fromkeys(each.file.path for each in included if each.file))
    return TranslationUnit(path=source.path, text=source.text, flags=(*flags, *unit.flags.options), headers=headers)


def kernel_key(source: Source, kernel: Kernel) -> str:
    """A key for what this file says about the kernel: its code, what it uses, its launches and its annotations."""
    return _cached_keys(recent_unit(source, kernel.project)).key(kernel)


def launches_key(source: Source, name: str, project: Project | None) -> str:
    """A key for what a file that does not define the kernel of this name does with it."""
    keys = _Keys(recent_unit(source, project), name)
    return digest(keys.shared, *keys.launches.get(name, ()))


class _Keys:
    """Shares the work among a file's kernels, so that keying them all takes linear time."""

    def __init__(self, unit: Unit, *defined_elsewhere: str) -> None:
        self._source = unit.source
        self._symbols: Symbols = symbols_of(unit, with_headers=False)
        self.launches: dict[str, list[str]] = defaultdict(list)
        self._kernels = {piece.names[0] for piece in self._symbols.pieces if piece.kind is DeclarationKind.KERNEL}
        self._kernels.update(defined_elsewhere)
        for piece in self._symbols.pieces:
            if piece.kind is not DeclarationKind.KERNEL and not self._kernels.isdisjoint(usage_of(piece.text).names):
                self._add_launcher(piece)
        last_header = max((each.directive.start for each in unit.main.includes if each.file), default=0)
        # A header can use anything that stands above it.
        above = (piece for piece in self._symbols.pieces if piece.end <= last_header and piece.declarator.on_device)
        self.shared = _fingerprint(above) + " ".join(each.spelling for each in unit.main.includes)

    def key(self, kernel: Kernel) -> str:
        lines = (*lines_for(self._source, kernel), *(line for line, _ in table_lines(kernel)))
        annotations = " ; ".join(f"{each.keyword} {each.body}" for each in lines)
        needed = self._symbols.needs(self._symbols.definition(kernel), annotations)
        launches = self.launches.get(kernel.name, ())
        return digest(kernel.qualified_name, self.shared, _fingerprint(needed), *launches, *annotations.split())

    def _add_launcher(self, piece: Piece) -> None:
        """A launcher counts for each kernel that it names, less the launches of the others."""
        rest, launches = _split_launches(piece.text)
        context = usage_of(rest).fingerprint + _fingerprint(self._symbols.needs((), rest, host=True) - {piece})
        for name in self._kernels & usage_of(piece.text).names:
            self.launches[name].append(context)
        for name, launch in launches:
            self.launches[name].append(launch + _fingerprint(self._symbols.needs((), launch, host=True)))


_cached_keys = lru_cache(maxsize=8)(_Keys)


@lru_cache(maxsize=4096)
def _split_launches(launcher: str) -> tuple[str, list[tuple[str, str]]]:
    code = join(tokens(launcher))
    return _LAUNCH.sub("", code), [(match[1], match[0]) for match in _LAUNCH.finditer(code)]


def _fingerprint(pieces: Iterable[Piece]) -> str:
    ordered = sorted(pieces, key=lambda piece: (piece.start, piece.names))
    return "".join(usage_of(piece.device_text).fingerprint for piece in ordered)


_Part = tuple[int, int, str]
_USING = re.compile(r"using\s[^=]*$")
"""As in `using std::size_t;`, which needs the header that declares the name."""


class Renderer:
    """Writes the chosen pieces of a unit as one text, in their order."""

    def __init__(self, unit: Unit, symbols: Symbols, kept: Collection[Piece], extra_code: str) -> None:
        self._unit, self._symbols = unit, symbols
        self._kept: dict[File, list[Piece]] = defaultdict(list)
        for piece in symbols.pieces:
            if piece in kept:
                self._kept[piece.file].append(piece)
        self._opened = {name for piece in kept if piece.kind is DeclarationKind.USING_NAMESPACE for name in piece.names}
        used = set(usage_of(extra_code).names).union(*(usage_of(piece.device_text).names for piece in kept))
        self._defines = _used_defines(unit.flags.defines, used)
        used |= identifiers(" ".join(self._defines))
        types = (piece for piece in kept if piece.kind is DeclarationKind.TYPE and not _USING.match(piece.text))
        used -= {name for piece in types for name in piece.names}
        if "std" in used:
            code = " ".join((extra_code, *self._defines, *(piece.device_text for piece in kept)))
            in_std = used if "std" in self._opened else re.findall(r"\bstd\s*::\s*(\w+)", code)
            used |= {f"std::{name}" for name in in_std}
        self._wanted = {provider for name in used for provider in providers_of_name(name)}
        self._included: set[HeaderGroup] = set()

    def text(self) -> str:
        body = "".join(map(self._file, (*self._unit.preludes, self._unit.main)))
        includes = (include for file in self._unit.files for include in file.includes)
        dropped = sorted({each.name for each in includes if not each.found and not is_toolkit_header(each.name)})
        # A header is compiled after whatever its includer brought in, and a dropped header may have brought anything.
        borrows = bool(dropped) or not self._unit.main.path.endswith(".cu")
        added = {each.default for each in self._wanted - self._included if each.default and (each.implicit or borrows)}
        lines = [f"{MISSING_HEADER_NOTE}{name}" for name in dropped]
        lines += [f"#define {define_as_directive(define)}" for define in self._defines]
        lines += [f"#include <{name}>" for name in sorted(added)]
        return "".join(line + "\n" for line in lines) + body.replace("\r\n", "\n")

    def _file(self, file: File) -> str:
        parts = [(piece.start, piece.end, self._piece(piece)) for piece in self._kept.get(file, ())]
        parts += [(each.directive.start, each.directive.end, self._include(file, each)) for each in file.includes]
        parts += [_verbatim(file, each.start, each.end) for each in file.pragmas if each.argument.startswith("pack")]
        parts = [part for part in parts if part[2]]
        starts = sorted(part[0] for part in parts)
        for scope in self._symbols.scopes[file]:
            if _any_between(starts, scope.opening[0], scope.closing[1]) or not self._opened.isdisjoint(scope.names):
                opening = "".join(f"namespace {name} {{\n" for name in scope.names)
                if file.text[scope.opening[1] - 1] == "{":
                    parts += [_verbatim(file, *scope.opening), (*scope.closing, "}\n")]
                else:
                    parts += [(*scope.opening, opening), (*scope.closing, "}\n" * len(scope.names))]
        ends, starts = sorted(part[1] for part in parts), sorted(part[0] for part in parts)
        for group in file.open_groups:
            if _any_between(starts, group[0].start, group[-1].end) or _any_between(ends, group[0].end, group[-1].end):
                parts += [_verbatim(file, directive.start, directive.end) for directive in group]
        return "".join(_outermost(parts))

    def _piece(self, piece: Piece) -> str:
        file, text = piece.file, piece.device_text
        for include in reversed(file.includes if "include" in text else ()):
            start, end = include.directive.start - piece.start, include.directive.end - piece.start
            if 0 < start < len(text) and include.file:
                inlined = located(include.file, 0, include.file.live_text) + located(file, include.directive.end, "")
                text = f"{text[:start]}\n{inlined[:-1]}{text[end:]}"
        if _is_undefined_procedure(piece, self._symbols):
            text = text.rstrip("; \r\n") + " { __trap(); }"
        return located(file, piece.start, text if piece.declarator.on_device else _marked_for_device(text, piece.kind))

    def _include(self, file: File, include: Include) -> str:
        if include.file:
            return self._file(include.file)
        providers = self._wanted.intersection(() if include.found else providers_of_header(include.name))
        self._included |= providers
        return located(file, include.directive.start, f"#include {include.spelling}") if providers else ""


def _used_defines(defines: tuple[str, ...], used: set[str]) -> list[str]:
    """The command line's macros that the code names, directly or through each other."""
    by_name = {define.partition("=")[0].partition("(")[0]: define for define in defines}
    named = (name for name in by_name if name in used or is_library_switch(name))
    names = closure(named, lambda name: identifiers(by_name.get(name, "")))
    return [define for name, define in by_name.items() if name in names]


def _any_between(ordered: list[int], start: int, end: int) -> bool:
    return bisect_left(ordered, start) < bisect_left(ordered, end)


def _outermost(parts: list[_Part]) -> Iterator[str]:
    """The texts in order. A directive inside a declaration has already been written with it."""
    last = (0, 0)
    for start, end, text in sorted(parts, key=lambda part: (part[0], -part[1])):
        if start >= last[1] or (start, end) == last:
            last = (start, end)
            yield text


def _verbatim(file: File, start: int, end: int) -> _Part:
    return start, end, located(file, start, file.live_text[start:end] or "#endif")


def located(file: File, offset: int, text: str) -> str:
    path = compiled_path(file.path).replace("\\", "\\\\").replace("\n", "\\n")
    indent = " " * min(offset - line_start(file.text, offset), 200)
    return f'#line {line_of(file.text, offset)} "{path}"\n{indent}{text}\n'


def _is_undefined_procedure(piece: Piece, symbols: Symbols) -> bool:
    """Such as what a host helper calls when an assertion fails. A launch that gets there has no value."""
    declarator = piece.declarator
    if declarator.kind is not DeclarationKind.FUNCTION or declarator.on_device or declarator.has_body:
        return False
    returns_nothing = re.search(rf"\bvoid\s+{re.escape(piece.names[0])}\b", piece.text)
    return bool(returns_nothing) and symbols.named(piece.names[0]) == [piece]


def _marked_for_device(text: str, kind: DeclarationKind) -> str:
    """A host helper or variable that a launch's arithmetic uses, so that the device compiler can evaluate it."""
    found = located_tokens(text)
    words = [match[0] for match in found]
    first = closing(words, 1) + 1 if words[:2] == ["template", "<"] else 2 if text.startswith('extern "') else 0
    offset = found[min(first, len(found) - 1)].start()
    mark = "__device__ " if kind is DeclarationKind.VARIABLE or "__host__" in words else "__host__ __device__ "
    return text[:offset] + mark + text[offset:]
