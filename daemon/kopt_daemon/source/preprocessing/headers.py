"""Finds the project's headers and root, and knows what the toolkit's headers provide, so a slice includes few."""

import os
import re
import time
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from kopt_daemon.core.source import Project
from kopt_daemon.source.preprocessing.flags import Flags
from kopt_daemon.source.text.project_file import PROJECT_FILE, private_folders


class HeaderGroup(NamedTuple):
    headers: re.Pattern[str]
    names: re.Pattern[str]
    default: str | None
    """The header to add when the names are used and arrive through a header that the slice drops."""
    implicit: bool
    """Whether nvcc supplies these names with no `#include` at all."""


@cache
def _library() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("library.toml").read_text(encoding="utf-8"))


@cache
def _any_of(alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives.split()))


@cache
def _providers() -> tuple[HeaderGroup, ...]:
    return tuple(
        HeaderGroup(_any_of(row["headers"]), _any_of(row["names"]), row.get("default"), row.get("implicit", False))
        for row in _library()["provider"]
    )


@lru_cache(maxsize=4096)
def providers_of_header(name: str) -> tuple[HeaderGroup, ...]:
    return tuple(provider for provider in _providers() if provider.headers.fullmatch(name))


@lru_cache(maxsize=65536)
def providers_of_name(name: str) -> tuple[HeaderGroup, ...]:
    return tuple(provider for provider in _providers() if provider.names.fullmatch(name))


def is_toolkit_header(name: str) -> bool:
    """Whether the header comes with the C++ library or the CUDA toolkit, and kopt knows what it provides."""
    return ".." not in name and bool(_any_of(_library()["standard"]).fullmatch(name) or providers_of_header(name))


def is_library_header(name: str) -> bool:
    return is_toolkit_header(name) or is_torch_header(name) or bool(_any_of(_library()["host"]).fullmatch(name))


def is_torch_header(name: str) -> bool:
    return bool(_any_of(_library()["torch"]).fullmatch(name))


def is_library_setting(macro: str) -> bool:
    return is_library_switch(macro) or bool(_any_of(_library()["settings"]).fullmatch(macro))


def is_library_namespace(name: str) -> bool:
    return bool(_any_of(_library()["namespaces"]).fullmatch(name))


def is_library_switch(macro: str) -> bool:
    return bool(_any_of(_library()["switches"]).fullmatch(macro))


_USUAL_FOLDERS = ("", "include", "inc", "src", "csrc", "common", "Common")
_ROOT_MARKS = (".git", ".hg", PROJECT_FILE, "compile_commands.json", "pyproject.toml", "setup.py")
_BUILD_FILES = ("Makefile", "makefile", "GNUmakefile", "meson.build", "MODULE.bazel", "WORKSPACE", "xmake.lua")
_SKIPPED = re.compile(r"\..*|node_modules|site-packages|__pycache__|venv")
_MAX_INDEXED_FOLDERS = 5000
INDEX_LIFE_S = 10

MAX_FOLDERS = 2000


class HeaderSearch:
    """Looks beside the including file, then along the flags' include path, then by the project's layout."""

    def __init__(self, path: str, project: Project, flags: Flags) -> None:
        self._folder = Path(path).resolve().parent
        self._marked_root = project_root(self._folder, project)
        self.root = self._marked_root or self._folder
        self._listed = list(map(Path, flags.include_folders))
        self.guessed_folders: dict[str, None] = {}
        """The folders that the layout supplied, which a compiler would need as `-I`."""

    def find(self, spelling: str, includer: str) -> Path | None:
        """The project's file for `"name"` or `<name>`; None for a library's header or a missing one."""
        name = spelling[1:-1].replace("\\", "/")
        beside = [Path(includer).parent, Path(includer).resolve().parent] if spelling.startswith('"') else []
        if found := _first_file(beside, name):
            return found
        if is_library_header(name):
            return None
        if found := _first_file(self._listed, name):
            in_toolkit = _exists(Path(str(found).removesuffix(name), "cuda_runtime_api.h"))
            return None if in_toolkit else found
        if found := _first_file(self._layout(), name) or self._nearest(name):
            self.guessed_folders[str(found).removesuffix(name) or "."] = None
            return found
        return _first_file(_system_folders(), name) if _any_of(_library()["macros"]).fullmatch(name) else None

    def _layout(self) -> list[Path]:
        top = self._marked_root or self._folder.parent
        folders = [folder for folder in [self._folder, *self._folder.parents] if folder.is_relative_to(top)]
        return [folder / usual for folder in folders for usual in _USUAL_FOLDERS]

    def _nearest(self, name: str) -> Path | None:
        if self._marked_root is None:
            return None
        index = _files_by_name(self._marked_root, int(time.monotonic() / INDEX_LIFE_S))
        matches = [path for path in index.get(Path(name).name, ()) if path.endswith("/" + name)]
        nearest = max(matches, key=lambda path: len(os.path.commonpath([path, self._folder])), default=None)
        return Path(nearest) if nearest else None


def _system_folders() -> list[Path]:
    """Where the host compiler looks after the `-I` folders."""
    listed = (each for name in ("CPATH", "CPLUS_INCLUDE_PATH") for each in os.environ.get(name, "").split(":") if each)
    return [*map(Path, listed), Path("/usr/local/include"), Path("/usr/include")]


def _exists(path: Path) -> bool:
    return os.access(path, os.R_OK)


def _first_file(folders: list[Path], name: str) -> Path | None:
    return next((path for folder in folders if _exists(path := folder / name) and path.is_file()), None)


def project_root(folder: Path, project: Project) -> Path | None:
    if project.root and folder.is_relative_to(root := Path(project.root).resolve()):
        return root
    marked = (up for up in [folder, *folder.parents] if any(_exists(up / mark) for mark in _ROOT_MARKS))
    return next(marked, None) or next((up for up in private_folders(folder) if _starts_a_build(up)), None)


def outer_root(folder: Path) -> Path | None:
    """The widest folder whose build could take in this one: a root may be one part of a larger project."""
    found = None
    for up in private_folders(folder):
        if any(_exists(up / mark) for mark in (*_ROOT_MARKS, *_BUILD_FILES, "CMakeLists.txt")):
            found = up
        if (up / ".git").is_dir() or _exists(up / ".hg"):  # A submodule's `.git` is a file.
            break
    return found


def _starts_a_build(folder: Path) -> bool:
    """Of CMake's files, only the top one names a project."""
    with suppress(OSError):
        if re.search(rb"(?im)^\s*project\s*\(", (folder / "CMakeLists.txt").read_bytes()):
            return True
    return any(_exists(folder / name) for name in _BUILD_FILES)


def project_of_file(file: str) -> Path:
    """The folder within which a file's code may be shared. A home folder under git is no project."""
    folder = Path(os.path.realpath(file))
    folder = folder if os.path.isdir(folder) else folder.parent  # noqa: PTH112 - it may lie out of reach.
    root = project_root(folder, Project())
    return folder if root is None or Path.home().resolve().is_relative_to(root) else root


def nearby_folders(near: Path, project: Project) -> Iterator[tuple[str, list[str]]]:
    """The project's folders in which kopt looks for a kernel's users. With no root, that is `near` alone."""
    root = project_root(near, project)
    return islice(project_folders(root or near, near), MAX_FOLDERS if root else 1)


def project_folders(root: Path, near: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder with its files' names. Those around `near` come first, since callers stop early in a large tree."""
    towards = {str(folder) for folder in (near, *near.parents)}
    for folder, children, names in os.walk(root):
        kept = (child for child in children if not _SKIPPED.fullmatch(child) or f"{folder}/{child}" in towards)
        children[:] = sorted(kept, key=lambda child: (f"{folder}/{child}" not in towards, child))
        yield folder, names


@lru_cache(maxsize=4)
def _files_by_name(root: Path, _period: int) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for folder, names in islice(project_folders(root, root), _MAX_INDEXED_FOLDERS):
        for name in names:
            index.setdefault(name, []).append(f"{folder}/{name}")
    return index
