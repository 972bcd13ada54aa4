"""The commands that a project's Makefile would run, from `make --dry-run`.

make still runs `$(shell …)` and marked recipes then, so it is confined.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.core.base import digest
from kopt_daemon.core.confined import ConfinedCommand, run_confined
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.source.text.project_file import private_folders
from kopt_daemon.source.text.spelling import split

_NAMES = ("GNUmakefile", "makefile", "Makefile")
_MOST_LEVELS = 3
_SECONDS = 5.0
_FOLDER = re.compile(r"\S*make(?:\[\d+\])?: (Entering|Leaving) directory '(.*)'")
_SEPARATORS = ("&&", ";", "||", "|")


class MakeCommand(NamedTuple):
    folder: Path
    words: list[str]


def makefile_of(path: Path) -> Path | None:
    """The nearest one above a file, if it has to do with CUDA."""
    for folder in list(private_folders(path.parent))[:_MOST_LEVELS]:
        for makefile in (folder / name for name in _NAMES):
            with suppress(OSError):
                return makefile if _names_cuda(makefile, makefile.stat().st_mtime_ns) else None
        if (folder / ".git").exists():
            break
    return None


@lru_cache(maxsize=64)
def _names_cuda(makefile: Path, _modified: int) -> bool:
    return bool(re.search(rb"(?i)nvcc|\.cu\b", makefile.read_bytes()))


def readable_root(folder: Path) -> Path:
    """What a confined command in the folder may read: its repository, or else the folder and its neighbours."""
    above = list(private_folders(folder))
    return next((up for up in above if (up / ".git").exists()), above[:2][-1] if above else folder)


def make_commands(makefile: Path, target: str = "") -> tuple[MakeCommand, ...]:
    """Those that build the default target from nothing, or those of another's own recipe and what is out of date."""
    files = sorted(each for pattern in (makefile.name, "*.mk", "*.inc") for each in makefile.parent.glob(pattern))
    sources = sorted(each.name for each in makefile.parent.glob("*.c*"))
    return _commands(makefile, target, digest(*(f"{each} {each.lstat().st_mtime_ns}" for each in files), *sources))


@lru_cache(maxsize=16)
def _commands(makefile: Path, target: str, _stamp: str) -> tuple[MakeCommand, ...]:
    """Never kept on disk: a command may hold a key, which a compile worker would not know for one."""
    return tuple(_read(_printed(makefile.parent, target), makefile.parent))


def _printed(folder: Path, target: str) -> str:
    if (make := shutil.which("make")) is None:
        return ""
    words = (make, "--dry-run", "--keep-going", "--print-directory", target or "--always-make")
    with tempfile.TemporaryDirectory(prefix="kopt-") as scratch, suppress(UnavailableError):
        places = {"folder": str(folder), "project": str(readable_root(folder)), "scratch": scratch}
        return run_confined(ConfinedCommand.model_validate({"words": words, "seconds": _SECONDS, **places})).output
    return ""


def _read(printed: str, top: Path) -> Iterator[MakeCommand]:
    folders = [top]
    for line in printed.replace("\\\n", " ").splitlines():
        if moved := _FOLDER.fullmatch(line):
            folders = [*folders, Path(moved[2])] if moved[1] == "Entering" else folders[:-1] or [top]
            continue
        folder, words = folders[-1], []
        with suppress(InputError):
            for word in (*split(line), ";"):
                if word not in _SEPARATORS:
                    words.append(word)
                    continue
                if words[:1] == ["cd"] and words[1:]:
                    folder /= words[1]
                elif words:
                    yield MakeCommand(folder, words)
                words = []
