"""Why a kernel's grid and block must stay as they are: a launch that kopt cannot rewrite, or one that it cannot see.

A launch that kept the old geometry would run the new kernel wrongly, so any doubt fixes the geometry.
"""

import mmap
import os
import re
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from kopt_daemon.core.source import Kernel, Source
from kopt_daemon.source.annotations.project_tables import table_lines
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.symbols import declarations_of, symbols_of
from kopt_daemon.source.launches.calls import call_sites
from kopt_daemon.source.launches.sites import (
    MAX_FILE_BYTES,
    defines_namesake,
    find_launch_sites,
    launch_pattern,
    launch_sites_of,
    launches_by_macros,
    refused_user,
    source_files,
    users_among,
)
from kopt_daemon.source.preprocessing import headers
from kopt_daemon.source.preprocessing.headers import MAX_FOLDERS
from kopt_daemon.source.preprocessing.macros import expand
from kopt_daemon.source.preprocessing.preprocessor import File, file_stamp, mask_literals
from kopt_daemon.source.preprocessing.unit import Unit, recent_unit
from kopt_daemon.source.preprocessing.view_heading import is_view
from kopt_daemon.source.text.project_file import is_common_folder
from kopt_daemon.source.text.tokens import join, line_of, tokens

_QUERY = re.compile(r"\b(cudaFunc[SG]et\w+|cudaOccupancy\w+|decltype)\s*\([^;]*$")
_TAKES_ADDRESS = re.compile(r"([=(,{?:]|\breturn|\*\s*\))\s*&?\s*(\w+\s*::\s*)*$")
_EXPORT = re.compile(r'extern\s*"C"|dllexport|visibility\s*\(\s*"default"')


def fixed_geometry_reason(source: Source, kernel: Kernel) -> str | None:
    """Why the kernel's grid and block must stay as they are, or None if kopt can rewrite every launch.

    `source` comes from `with_users`.
    """
    if _is_exported(recent_unit(source, kernel.project), kernel):
        return "it is exported, so code that kopt cannot see may launch it by name"
    if any(line.keyword == "launch" for line, _ in table_lines(kernel)):
        return "kopt.toml gives its launch, and no candidate changes that file"
    views = source.views()
    if namesake := next((view for view in views[1:] if defines_namesake(view, kernel)), None):
        return f"{Path(namesake.path).name} has a kernel of the same name, and a launch could mean either"
    return next(filter(None, (_unrewritable_launch(view, kernel) for view in views)), None)


def place_of(source: Source, line: int, kernel: Kernel) -> str:
    return f"line {line}" + ("" if source.path == kernel.file else f" of {Path(source.path).name}")


def _unrewritable_launch(source: Source, kernel: Kernel) -> str | None:
    sites, unit = find_launch_sites(source, kernel), recent_unit(source, kernel.project)
    if hidden := next(chain((site for site in sites if site.in_macro), launches_by_macros(source, kernel)), None):
        return f"its launch at {place_of(source, hidden.line, kernel)} is inside a macro"
    on_device = [each for each in unit.declarations if each.kind is DeclarationKind.KERNEL]
    if nested := next((site for site in sites for each in on_device if each.start < site.span.start < each.end), None):
        return f"another kernel launches it, at {place_of(source, nested.line, kernel)}"
    if sites and not any(declarations_of(unit, kernel.name)):
        return f"{place_of(source, sites[0].line, kernel)} launches it without including its declaration"
    line = _indirect_use(unit, kernel) or next((site.line for site in call_sites(source, kernel)), None)
    if line := line or _unread_launch(unit, kernel) or _inactive_launch(unit.main, kernel):
        return f"{place_of(source, line, kernel)} launches it in a way that kopt cannot rewrite"
    return None


def _is_exported(unit: Unit, kernel: Kernel) -> bool:
    """A prototype's linkage carries over to the definition."""
    scopes = symbols_of(unit).scopes
    for file, each in declarations_of(unit, kernel.name, DeclarationKind.KERNEL):
        around = [scope.opening for scope in scopes[file] if scope.opening[0] < each.start < scope.closing[0]]
        written = " ".join(file.text[start:end] for start, end in [*around, (each.start, each.body or each.end)])
        if _EXPORT.search(join(expand(tokens(written), file.macros_at(each.start)))):
            return True
    return False


def _indirect_use(unit: Unit, kernel: Kernel) -> int | None:
    """The line where host code takes the kernel's address or hands it to a macro, other than to ask about it."""
    code, name = unit.main.code, re.escape(kernel.name)
    use = re.compile(rf"(?<![\w.>]){name}\b\s*(<[^;<>()]*>\s*)?(?=[,;)}}:])")
    for declaration in unit.declarations:
        text = code[declaration.start : declaration.end]
        if declaration.kind in (DeclarationKind.KERNEL, DeclarationKind.INSTANTIATION) or kernel.name not in text:
            continue
        if "__device__" in text or re.search(rf"(?<!return)(?<=[\w>])(\s*[*&]\s*|\s+){name}\s*[,;)=]", text):
            continue  # A variable of the same name.
        for match in use.finditer(text):
            before = text[max(0, match.start() - 300) : match.start()]
            if _TAKES_ADDRESS.search(before) and not _QUERY.search(before):
                return line_of(unit.main.text, declaration.start + match.start())
    return None


def _unread_launch(unit: Unit, kernel: Kernel) -> int | None:
    """The line of a launch whose parts kopt cannot tell apart, as when one macro gives both grid and block."""
    read = {site.configuration.start for site in launch_sites_of(unit)}
    launches = launch_pattern(kernel.name).finditer(unit.main.code)
    return next((line_of(unit.main.text, each.start()) for each in launches if each.end() not in read), None)


def _inactive_launch(file: File, kernel: Kernel) -> int | None:
    """The line of a launch that other build flags would switch on."""
    launch = launch_pattern(kernel.name)
    for start, end in file.inactive:
        found = launch.search(mask_literals(file.text[start:end]))
        if found and not re.search(r"#\s*if\s+0\b.*$", file.text[max(0, start - 100) : start]):
            return line_of(file.text, start + found.start())
    return None


_MOST_FOLDERS = 20_000
_NEIGHBOURS = 200
"""The folders that are searched around a file that belongs to no known project."""
_UNITS = (".cu", ".cpp", ".cc", ".cxx")


def unseen_launch_reason(source: Source, kernel: Kernel) -> str | None:
    """Why the geometry must stay for the sake of such a launch. `source` comes from `with_users`."""
    if is_view(source.text):
        return None
    folder = Path(source.path).resolve().parent
    root = headers.project_root(folder, kernel.project)
    home = root or folder
    units = [recent_unit(view, kernel.project) for view in source.views()]
    header = _declaring_header(units, kernel)
    is_reachable = header is not None or bool(source.others)
    searched = list(headers.nearby_folders(folder, kernel.project))
    around, is_whole = _surroundings(folder, root, {name for name, _ in searched}, is_reachable)
    files = [*source_files(searched), *around]
    if large := next((path for path in files if _is_large_user(path, source, kernel)), None):
        return f"{large.name} names it, and is too large to search for launches"
    if refused := refused_user(files, source, kernel):
        return f"{refused[0]} names it, and cannot be searched for launches ({refused[1]})"
    known = {each.path for each in source.others}
    if outside := [each for each in users_among(around, source, kernel) if each.path not in known]:
        return f"{outside[0].path} uses it, from beyond the folders that kopt edits around {home}"
    if not is_reachable:
        return None
    has_main = any(each.declarator.names == ("main",) for unit in units for each in unit.declarations)
    if root is None and not (has_main and is_whole):
        return "other files can launch it, and no `.git`, CMakeLists.txt or Makefile shows where its project ends"
    if not is_whole:
        return (
            f"other files can launch it, and its project has more than the {_MOST_FOLDERS:,} folders that kopt searches"
        )
    if closed := next((path for path in files if path.exists() and not os.access(path, os.R_OK)), None):
        return f"{closed} could launch it, and cannot be read"
    if header and _is_public(header, home, source, has_main):
        return f"{header.name} declares it for code outside the project"
    return None


def _surroundings(folder: Path, root: Path | None, searched: set[str], is_reachable: bool) -> tuple[list[Path], bool]:
    """The files beyond `searched` that a wider build could compile with this one, and whether those are all."""
    outer, limit = headers.outer_root(folder), _MOST_FOLDERS if is_reachable else MAX_FOLDERS
    if root and (outer is None or outer.is_relative_to(root)):
        outer = root
    elif outer is None:
        outer, limit = (
            next((each for each in (folder.parent, folder) if not is_common_folder(each)), None),
            _NEIGHBOURS,
        )
    if outer is None or (outer == root and len(searched) < MAX_FOLDERS):
        return [], True
    folders = list(islice(headers.project_folders(outer, folder), limit + 1))
    return source_files(each for each in folders if each[0] not in searched), len(folders) <= limit


def _is_large_user(path: Path, source: Source, kernel: Kernel) -> bool:
    is_large = file_stamp(path)[1] > MAX_FILE_BYTES
    if not is_large or not os.access(path, os.R_OK) or path.resolve() == Path(source.path).resolve():
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(kernel.name.encode()) >= 0


def _declaring_header(units: Sequence[Unit], kernel: Kernel) -> Path | None:
    files = (file for unit in units for file, _ in declarations_of(unit, kernel.name, DeclarationKind.KERNEL))
    return next((Path(file.path) for file in files if Path(file.path).suffix not in _UNITS), None)


def _is_public(header: Path, home: Path, source: Source, has_main: bool) -> bool:
    """A library's header: one under `include`, or the prototype of a kernel that no program here links."""
    path = header.resolve()
    is_exported = "include" in path.relative_to(home).parts if path.is_relative_to(home) else True
    is_prototype = path != Path(source.path).resolve()
    return is_exported or (is_prototype and not has_main)
