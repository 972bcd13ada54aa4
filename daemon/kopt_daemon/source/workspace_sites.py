"""Launches of a kernel that stand in other files of the project."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.source import Kernel, Project, Source
from kopt_daemon.source.files import read_source
from kopt_daemon.source.heads import Kind
from kopt_daemon.source.host_names import declarations_of
from kopt_daemon.source.launch_sites import LaunchSite, find_launch_sites
from kopt_daemon.source.preprocess import file_stamp
from kopt_daemon.source.tokens import identifiers
from kopt_daemon.source.unit import load_unit

_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".inl", ".cpp", ".cc")
_MAX_FOLDERS = 2000
_MAX_FILE_BYTES = 2_000_000
_LAUNCH_MARK = re.compile(rb"<\0?[ \0]*<\0?[ \0]*<")


def launch_sites_elsewhere(source: Source, kernel: Kernel, project: Project) -> tuple[LaunchSite, ...]:
    """Searches the project's root or, without one, the file's own folder. The nearest files come first."""
    own = Path(source.path).resolve()
    root = Path(project.root).resolve() if project.root else None
    files = _files(root, _MAX_FOLDERS) if root and own.is_relative_to(root) else _files(own.parent, 1)
    launching = [path for path in files if kernel.name in _names(path, file_stamp(path)) and path.resolve() != own]
    launching.sort(key=lambda path: -len(os.path.commonpath([path, own])))
    return tuple(site for path in launching for site in _sites_in(path, own, kernel, project))


def _files(root: Path, folders: int) -> Iterator[Path]:
    for folder, children, names in islice(os.walk(root), folders):
        children[:] = sorted(child for child in children if child[0] != "." and child not in ("node_modules", "venv"))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(_SUFFIXES))


@lru_cache(maxsize=20_000)
def _names(path: Path, stamp: tuple[int, int]) -> frozenset[str]:
    """The identifiers of a file that launches anything."""
    try:
        content = path.read_bytes() if 0 < stamp[1] <= _MAX_FILE_BYTES else b""
    except OSError:
        return frozenset()
    return identifiers(content.replace(b"\0", b"").decode("latin-1")) if _LAUNCH_MARK.search(content) else frozenset()


def _sites_in(path: Path, own: Path, kernel: Kernel, project: Project) -> tuple[LaunchSite, ...]:
    try:
        other = read_source(path)
        unit = load_unit(other, project)
    except InputError:
        return ()
    declared = [(file, each) for file, each in declarations_of(unit, kernel.name) if each.head.kind is Kind.KERNEL]
    defining = {Path(file.path).resolve() for file, each in declared if each.head.has_body}
    # A file that has its own kernel of this name launches that one.
    return find_launch_sites(other, kernel) if own in defining or (declared and not defining) else ()
