"""A source file with its flags, headers and declarations. Units are cached, since every keystroke asks for one.

A header is read after the text above its `#include` in a nearby file, since it may rely on that text.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path

from kopt_daemon.core.base import closure
from kopt_daemon.core.cache import Recent
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.outline import Declaration, outline
from kopt_daemon.source.preprocessing.flags import Flags, flags_for
from kopt_daemon.source.preprocessing.headers import INDEX_LIFE_S, HeaderSearch, nearby_folders
from kopt_daemon.source.preprocessing.preprocessor import Preprocessor, file_stamp
from kopt_daemon.source.preprocessing.view_heading import flags_of, is_view
from kopt_daemon.source.text.decoding import MAX_SOURCE_BYTES, read_bytes
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.tokens import identifiers

SOURCE_SUFFIXES = (".cu", ".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".cc", ".cpp", ".cxx")

_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]*\.\w+|(?<=")[^">\n]+)[">]')
_NAMED = (DeclarationKind.FUNCTION, DeclarationKind.TYPE, DeclarationKind.VARIABLE)
_units: Recent["Unit"] = Recent(32)


class Unit:
    def __init__(self, source: Source, project: Project, flags: Flags, context: Source | None) -> None:
        self.source, self.project, self.flags = source, project, flags
        self.search = HeaderSearch(source.path, project, flags)
        texts = {
            Path(each.path).resolve(): each.text for each in (*source.others, *(context.others if context else ()))
        }
        preprocessor = Preprocessor(flags, self.search, texts)
        forced = "".join(f'#include "{name}"\n' for name in flags.forced_includes)
        self.preludes = [preprocessor.run(source.path, forced)]
        self.preludes += [preprocessor.run(context.path, context.text)] if context else []
        self.main = preprocessor.run(source.path, source.text)
        self.files = preprocessor.files
        self.macros = preprocessor.macros
        self._stamps = preprocessor.stamps

    @cached_property
    def declarations(self) -> list[Declaration]:
        """The active top-level declarations of the main file."""
        return outline(self.main, self.main.code).declarations

    @cached_property
    def device_names(self) -> frozenset[str]:
        """The macros, and all that its files declare for device code."""
        declared = (each.declarator for file in self.files for each in outline(file, file.code).declarations)
        names = (name for each in declared if each.on_device and each.kind in _NAMED for name in each.names)
        return frozenset((*self.macros.versions, *names))

    def declaration_at(self, offset: int) -> Declaration | None:
        return next((each for each in self.declarations if each.start <= offset < each.end), None)

    def is_current(self, flags: Flags) -> bool:
        missing = ((file, include) for file in self.files for include in file.includes if not include.found)
        return (
            flags == self.flags
            and all(file_stamp(Path(path)) == stamp for path, stamp in self._stamps.items())
            and not any(include.name and self.search.find(include.spelling, file.path) for file, include in missing)
        )


def load_unit(source: Source, project: Project | None = None, context: Source | None = None) -> Unit:
    """The unit as the flags and headers on disk make it now. `context` is code that precedes the file."""
    if len(source.text) > MAX_SOURCE_BYTES:
        raise InputError(
            f"{source.path} is over the limit of {MAX_SOURCE_BYTES // 10**6} MB. Move the kernels into a smaller file."
        )
    project = project or Project()
    key = (source, project, context)
    flags = flags_for(source.path, project.model_copy(update={"flags": (*flags_of(source.text), *project.flags)}))
    unit = _units.get(key)
    if unit is None or not unit.is_current(flags):
        unit = Unit(source, project, flags, context)
    return _units.keep(key, unit)


def recent_unit(source: Source, project: Project | None = None) -> Unit:
    """The unit as it was last loaded, which touches the disk only for a text not seen before."""
    return _units.get((source, project or Project(), None)) or load_unit(source, project)


def unit_in_context(source: Source, project: Project) -> Unit:
    """A header's unit after its includer's opening lines; any other file's as it is."""
    alone = unit = load_unit(source, project)

    def after(context: Source) -> Unit:
        # The includer's macros may change which of the file's code is active only if the file cannot do without them.
        placed = load_unit(source, project, context)
        is_needed = identifiers(alone.main.code) & placed.device_names - alone.device_names
        is_same = placed.main.code == alone.main.code
        return placed if is_same or (is_needed and _kernels(alone) <= _kernels(placed)) else unit

    for includer, offset in islice(chain(includers(source.path, project), _including_users(source, project)), 1):
        unit = after(Source(path=includer.path, text=includer.text[:offset]))
    # What it relies on may come from further up a chain of headers.
    is_whole = is_view(source.text) or any(each.declarator.names == ("main",) for each in alone.declarations)
    for top in () if is_whole else islice(including_units(source.path, project), 1):
        with suppress(InputError):
            if context := _text_above(load_unit(top, project), source.path):
                used = identifiers(alone.main.code) & load_unit(context, project).device_names
                unit = after(context) if used and used - unit.device_names else unit
    return unit


def _kernels(unit: Unit) -> set[int]:
    return {each.start for each in unit.declarations if each.kind is DeclarationKind.KERNEL}


def including_unit(unit: Unit) -> Unit | None:
    """The nearest that includes the unit's file, unless that is a whole program."""
    return _including_unit(unit, time.monotonic() // INDEX_LIFE_S)


@lru_cache(maxsize=8)
def _including_unit(unit: Unit, _period: float) -> Unit | None:
    is_whole = is_view(unit.source.text) or any(each.declarator.names == ("main",) for each in unit.declarations)
    for top in () if is_whole else islice(including_units(unit.source.path, unit.project), 1):
        with suppress(InputError):
            return load_unit(top, unit.project)
    return None


def _text_above(top: Unit, path: str) -> Source | None:
    """The unit's source up to where it enters that file. The headers on the way are its `others`, cut there too."""
    entries = {each.file: (file, each.directive) for file in top.files for each in file.includes if each.file}
    file = next((each for each in entries if each.path == str(Path(path).resolve())), None)
    cut: list[Source] = []
    while file in entries:
        file, directive = entries[file]
        cut.append(Source(path=file.path, text=file.text[: directive.end if cut else directive.start]))
    return Source(path=top.source.path, text=cut[-1].text, others=tuple(cut[:-1])) if cut else None


def _including_users(source: Source, project: Project) -> Iterator[tuple[Source, int]]:
    """A `.cu` file is seldom included, so only the files known to launch its kernel are looked at."""
    path = Path(source.path).resolve()
    for other in (each for each in source.others if path.suffix == ".cu" and path.name in each.text):
        yield from _inclusions(other, path, project)


def includers(path: str, project: Project) -> Iterator[tuple[Source, int]]:
    """The CUDA files near a header that include it, each with the offset of its `#include`."""
    header = Path(path).resolve()
    folders = [] if header.suffix == ".cu" else [header.parent, header.parent.parent, header.parent.parent / "src"]
    for file in (file for folder in folders for suffix in ("cu", "cuh") for file in sorted(folder.glob(f"*.{suffix}"))):
        with suppress(InputError):
            source = read_source(file)
            if file != header and re.search(rf"include.*{re.escape(header.name)}", source.text):
                yield from _inclusions(source, header, project)


def including_units(path: str, project: Project) -> Iterator[Source]:
    """The project's `.cu` files that seem to include a file, through any others: the nearest, then the smallest."""
    header = Path(path).resolve()
    for unit in _including_paths(header, project.root, time.monotonic() // INDEX_LIFE_S):
        with suppress(InputError):
            yield read_source(unit)


@lru_cache(maxsize=16)
def _including_paths(header: Path, root: str | None, _period: float) -> list[Path]:
    by_name = defaultdict(list)
    for folder, names in nearby_folders(header.parent, Project(root=root)):
        for path in (Path(folder, name) for name in names if name.endswith(SOURCE_SUFFIXES)):
            for name in _included_names(path, file_stamp(path)):
                by_name[name].append(path)
    units = (each for each in closure([header], lambda file: by_name[file.name]) - {header} if each.suffix == ".cu")
    return sorted(units, key=lambda unit: (-len(os.path.commonpath([unit, header])), file_stamp(unit)[1], unit))


@lru_cache(maxsize=20_000)
def _included_names(path: Path, _stamp: tuple[int, int]) -> frozenset[str]:
    with suppress(InputError):
        return frozenset(Path(name).name for name in _INCLUDE.findall(read_bytes(path).decode("latin-1")))
    return frozenset()


def included_sources(source: Source, project: Project | None = None) -> Iterator[Source]:
    """The project's files that the source brings in under names that no search for `SOURCE_SUFFIXES` finds."""
    if any(not name.endswith(SOURCE_SUFFIXES) for name in _INCLUDE.findall(source.text)):
        unit = load_unit(source, project)
        files = (each.file for file in unit.files for each in file.includes if each.file and each.found)
        yield from (Source(path=file.path, text=file.text) for file in files if not file.path.endswith(SOURCE_SUFFIXES))


def _inclusions(source: Source, header: Path, project: Project) -> list[tuple[Source, int]]:
    includes = load_unit(source, project).main.includes
    return [(source, each.directive.start) for each in includes if each.file and each.file.path == str(header)]
