"""A file's compiler flags: from compile_commands.json, then from the project's settings."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.source import Project
from kopt_daemon.source.decoding import read_text

_DATABASE = "compile_commands.json"
_MAX_DATABASE_BYTES = 500_000_000
# Flags that take a value, by every spelling. Anything else is dropped, so no flag can make a compiler run a program.
_VALUED = {
    "-D": "-D", "--define-macro": "-D", "-U": "-U", "--undefine-macro": "-U",
    "-I": "-I", "--include-path": "-I", "-isystem": "-I", "--system-include": "-I", "-iquote": "-I",
    "-include": "-include", "--pre-include": "-include",
    "--options-file": "@", "-optf": "@",
    **{dashes + name: f"--{name}" for dashes in ("-", "--")
       for name in ("std", "maxrregcount", "ftz", "fmad", "prec-div", "prec-sqrt")},
    **dict.fromkeys(("-Xcompiler", "--compiler-options", "-Xlinker", "-Xptxas", "-Xcudafe", "-ccbin", "-o"), ""),
}  # fmt: skip
_SWITCHES = {"use_fast_math", "extra-device-vectorization", "restrict"}
_NEXT_DEFINITION = re.compile(r'"[^"]*"|\([^()]*\)|\\,|(,)(?=\w+=)')
_OPTION_VALUE = re.compile(r"true|false|\d+|c\+\+(17|20)")


class Flags(NamedTuple):
    defines: tuple[str, ...] = ()
    """Each is `NAME`, `NAME=VALUE` or `NAME(x)=VALUE`."""
    include_folders: tuple[str, ...] = ()
    forced_includes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Code generation options that NVRTC and nvcc both take."""


class _Command(NamedTuple):
    folder: Path
    line: str | list[str]


def flags_for(path: str, project: Project) -> Flags:
    """Where the two sources disagree, compile_commands.json wins."""
    folder = Path(project.root) if project.root else Path(path).parent
    settings = list(_allowed([word for flag in project.flags for word in _setting_words(flag)], folder))
    command = _command_for(Path(path), project)
    recorded = list(_allowed(_split(command.line), command.folder)) if command else []
    defines: dict[str, str] = {}
    options: dict[str, str] = {}
    for flag, value in settings + recorded:
        if flag == "-D" and re.fullmatch(r"\w+(\([\w,. ]*\))?(=.*)?", value):
            defines[re.split(r"[(=]", value)[0]] = value
        elif flag == "-U":
            defines.pop(value, None)
        elif flag.startswith("--"):
            options[flag] = f"{flag}={value}" if value else flag
    folders, forced = (
        tuple(dict.fromkeys(value for flag, value in recorded + settings if flag == wanted))
        for wanted in ("-I", "-include")
    )
    return Flags(tuple(defines.values()), folders, forced, tuple(options.values()))


def _setting_words(flag: str) -> list[str]:
    """A setting may hold one flag, whose value can have spaces, or a flag and its value, or several flags."""
    return _split(flag) if re.search(r"\s-|^-(\w|isystem|include|std)\s", flag) else [flag]


def _split(line: str | list[str]) -> list[str]:
    if isinstance(line, list):
        return [str(word) for word in line]
    words = shlex.shlex(line, posix=True)
    words.commenters, words.whitespace_split = "", True
    words.whitespace += "\xa0"  # Commands get pasted from web pages.
    try:
        return list(words)
    except ValueError:
        return line.split()


def _macros(value: str) -> list[str]:
    """nvcc takes lists: `A,B` and `A=1,B=2`. Any other comma is left in the value, as other compilers leave it."""
    if bare := re.match(r"(\w+),", value):
        return [bare[1], *_macros(value[bare.end() :])]
    marked = _NEXT_DEFINITION.sub(lambda found: "\0" if found[1] else found[0].removeprefix("\\"), value)
    return marked.split("\0")


def _allowed(words: Sequence[str], folder: Path, nested: bool = False) -> Iterator[tuple[str, str]]:
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name in _VALUED:
            flag, value = _VALUED[name], value if equals else next(remaining, "")
        elif prefix := next((prefix for prefix in ("-D", "-U", "-I", "-isystem", "@") if word.startswith(prefix)), ""):
            flag, value = _VALUED.get(prefix, prefix), word.removeprefix(prefix)
        else:
            if word.startswith("-") and word.lstrip("-") in _SWITCHES:
                yield "--" + word.lstrip("-"), ""
            continue
        if flag == "@" and not nested and (folder / value).is_file():
            yield from _allowed(_split(read_text(folder / value)), folder, nested=True)
        elif flag == "-I":
            parts = [value] if (folder / value).is_dir() else value.split(",")
            yield from ((flag, os.path.normpath(folder / part)) for part in parts)
        elif flag == "-include":
            yield flag, str(folder / value) if (folder / value).is_file() else value
        elif flag in ("-D", "-U"):
            yield from ((flag, macro) for macro in _macros(value))
        elif flag.startswith("--") and _OPTION_VALUE.fullmatch(value):
            yield flag, value


def _command_for(path: Path, project: Project) -> _Command | None:
    """The file's own command, or for a header or a new file, that of the nearest CUDA file."""
    real = path.resolve()
    for database in _databases(path, project):
        status = database.stat()
        commands = _read_database(database, status.st_mtime_ns, status.st_size)
        if real in commands:
            return commands[real]
        neighbours = [file for file in commands if file.suffix == ".cu"]
        if neighbours:
            return commands[
                max(neighbours, key=lambda file: (len(os.path.commonpath([file, real])), file.stem == real.stem))
            ]
    return None


def _databases(path: Path, project: Project) -> Iterator[Path]:
    for folder in dict.fromkeys([*path.parents, *path.resolve().parents]):
        places = [folder, folder / "build"]
        is_root = str(folder) == project.root or os.path.exists(folder / ".git")  # noqa: PTH110 - never raises
        if is_root or os.path.exists(folder / "CMakeLists.txt"):  # noqa: PTH110
            places += [
                found for pattern in ("build*", "cmake-build-*", "build/*") for found in sorted(folder.glob(pattern))
            ]
        yield from (place / _DATABASE for place in dict.fromkeys(places) if os.access(place / _DATABASE, os.R_OK))
        if is_root:
            return


@lru_cache(maxsize=8)
def _read_database(database: Path, _modified: int, _size: int) -> dict[Path, _Command]:
    commands: dict[Path, _Command] = {}
    text = read_text(database, _MAX_DATABASE_BYTES)
    try:
        for entry in json.loads(text.strip() or "[]"):
            folder = database.parent / entry.get("directory", ".")
            command = _Command(folder, entry.get("arguments") or entry["command"])
            if not isinstance(command.line, str | list):
                raise TypeError
            commands.setdefault((folder / entry["file"]).resolve(), command)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = str(error) if isinstance(error, ValueError) else "each entry needs a `file` and a `command`"
        raise InputError(
            f"{database} is not a compilation database ({cause}). Generate it again or delete it."
        ) from error
    return commands
