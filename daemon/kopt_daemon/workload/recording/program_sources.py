"""Finds the program that launches a kernel: the files to build, and the arguments to run it with."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.source import Project, Source
from kopt_daemon.source.preprocessing.headers import is_torch_header
from kopt_daemon.source.preprocessing.makefile import make_commands, makefile_of
from kopt_daemon.source.preprocessing.unit import Unit, including_units, load_unit
from kopt_daemon.source.text.files import read_source
from kopt_daemon.source.text.project_file import read_project_file

MAX_SOURCES = 24
_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx")
_MAIN = re.compile(r"\bmain\s*\(")
_MOST_INCLUDERS = 8
_SHELL_OPERATOR = re.compile(r"\d?[<>&]")


class HostProgram(NamedTuple):
    units: list[Unit]
    """As they are saved. The first has `main`."""
    folder: Path
    command: tuple[str, ...]


def program_of(path: Path, project: Project) -> HostProgram | None:
    """None for a library's file, and for one that is not saved."""
    with suppress(InputError, OSError):
        for sources in _source_lists(path, project):
            texts = [read_source(each) for each in sources] if len(sources) <= MAX_SOURCES else []
            if units := _linked(texts, path, project):
                return HostProgram(units, *_command(Path(units[0].source.path)))
    return None


def _source_lists(path: Path, project: Project) -> Iterator[list[Path]]:
    """What the Makefile compiles; then the folder of the file, or of one that includes it; then those files alone."""
    if makefile := makefile_of(path):
        named = (each.folder / word for each in make_commands(makefile) for word in each.words)
        yield list(dict.fromkeys(each.resolve() for each in named if each.suffix in _SUFFIXES and each.is_file()))
    includers = (Path(each.path) for each in islice(including_units(str(path), project), _MOST_INCLUDERS))
    for top in chain([path] * (path.suffix in _SUFFIXES), includers):
        yield sorted(each for each in top.parent.iterdir() if each.suffix in _SUFFIXES and each.is_file())
        yield [top]


def _linked(sources: list[Source], path: Path, project: Project) -> list[Unit]:
    """One unit with `main`, and those that have none. A file that another includes is no unit."""
    if not any(_MAIN.search(each.text) for each in sources):
        return []
    units = [load_unit(each, project) for each in sources]
    files = {unit: {Path(file.path).resolve() for file in unit.files} for unit in units}
    included = {file for unit in units for file in files[unit] if file != Path(unit.source.path).resolve()}
    units = [each for each in units if Path(each.source.path).resolve() not in included]
    mains = [each for each in units if any(one.declarator.names == ("main",) for one in each.declarations)]
    others = [each for each in units if each not in mains]
    own = [each for each in mains if path in files[each]]
    if not own and len(mains) == 1 and any(path in files[each] for each in others):
        own = mains
    # With several programs in a folder, only the linker could tell which of the other files belong to this one.
    linked = [*own[:1], *others] if own else []
    is_slow = any(is_torch_header(each.name) for unit in linked for file in unit.files for each in file.includes)
    return [] if is_slow else linked


def _command(main: Path) -> tuple[Path, tuple[str, ...]]:
    """From `run` in kopt.toml, or else the Makefile's `run` target. Its first word stands for what kopt builds."""
    if (file := read_project_file(main.parent)) and (words := file.program.get("run")) and "/" in words[0]:
        return file.path.parent, tuple(words)
    makefile = makefile_of(main)
    for folder, words in make_commands(makefile, "run") if makefile else ():
        if words[0].startswith("./"):
            return folder, tuple(takewhile(lambda word: not _SHELL_OPERATOR.match(word), words))
    return main.parent, (f"./{main.stem}",)
