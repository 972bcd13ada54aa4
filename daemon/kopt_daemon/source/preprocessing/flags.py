"""A file's compiler flags: from kopt's command line, compile_commands.json, the settings, kopt.toml and a Makefile.

Arguments are read as nvcc reads them, also where Windows or a container wrote them. Only the few that shape a kernel
are kept, so no flag can make a compiler run a program.
"""

# `os.path` answers False for a path that is out of reach or too long, where `Path` raises.
# ruff: noqa: PTH110, PTH113
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.hardware import ARCHITECTURE_GROUPS
from kopt_daemon.source.text.decoding import read_text
from kopt_daemon.source.text.spelling import split

if TYPE_CHECKING:  # The command splits flags before it loads pydantic.
    from kopt_daemon.core.source import Project

MAX_OPTION_FILES = 64

# Flags that take a value, by every spelling. Those named "" are listed so that their value is not taken for a flag.
_VALUED = {
    "-D": "-D", "--define-macro": "-D", "-U": "-U", "--undefine-macro": "-U",
    "-I": "-I", "--include-path": "-I", "-iquote": "-iquote",
    "-isystem": "-isystem", "--system-include": "-isystem", "-idirafter": "-idirafter",
    "-include": "-include", "--pre-include": "-include", "--include": "-include",
    "--options-file": "@", "-optf": "@",
    "-Xcompiler": "-Xcompiler", "--compiler-options": "-Xcompiler", "-Xptxas": "-Xptxas", "--ptxas-options": "-Xptxas",
    "-arch": "-arch", "--gpu-architecture": "-arch", "-gencode": "-gencode", "--generate-code": "-gencode",
    "--cuda-gpu-arch": "-gencode", "--offload-arch": "-gencode",
    **{dashes + name: f"--{name}" for dashes in ("-", "--")
       for name in ("std", "maxrregcount", "ftz", "fmad", "prec-div", "prec-sqrt")},
    **dict.fromkeys(("-Xlinker", "--linker-options", "-Xnvlink", "--nvlink-options", "-Xarchive", "--archive-options",
                     "-Xcudafe", "-Xcicc", "-Xfatbin", "-run-args", "--run-args", "-ccbin", "-o"), ""),
}  # fmt: skip
_JOINED = ("-D", "-U", "-I", "-isystem", "-iquote", "-idirafter", "@")
_PATHS = ("-I", "-iquote", "-isystem", "-idirafter")
_SWITCHES = {"use_fast_math", "extra-device-vectorization", "restrict"}
_VALUES = {
    "--std": (r"(c|gnu)\+\+\w+", "c++17"),
    "--maxrregcount": (r"[0-9]+", "64"),
    **dict.fromkeys(("--ftz", "--fmad", "--prec-div", "--prec-sqrt"), ("true|false", "true")),
}
_MACRO = re.compile(r"(?!\d)[\w$]+(\([\w,. ]*\))?(=.*)?")
_ITEM = re.compile(r'(?:\\.|"[^"]*"|\((?:[^()]|\([^()]*\))*+\)|[^,])+')
_WINDOWS_WORD = re.compile(r'(?:\\+"|"(?:\\"|[^"])*+"|\S)+')
_OTHER_COMPILER = re.compile(r"clang|[cg]\+\+|gcc")


class CompilerArgument(NamedTuple):
    flag: str
    """In the one spelling that `_VALUED` gives it."""
    value: str


def split_windows(line: str) -> list[str]:
    """As Windows would: a backslash stands for itself, unless a quote follows."""

    def unquoted(found: re.Match[str]) -> str:
        pairs, odd = divmod(len(found[1]), 2)
        return "\\" * pairs + '"' * odd

    return [re.sub(r'(\\*)"', unquoted, word) for word in _WINDOWS_WORD.findall(line)]


def read_arguments(
    words: Sequence[str], locate: Callable[[str], Path], windows: bool = False
) -> list[CompilerArgument]:
    """The arguments in the order in which they take effect. `locate` gives the place of a path as it is written."""
    compiler = " ".join(Path(word).name for word in words[:3] if not word.startswith("-"))
    is_nvcc = "nvcc" in compiler or not _OTHER_COMPILER.search(compiler)
    reader = _Reader(locate, windows)
    own = list(reader.read(words, is_nvcc))
    return [*reader.before, *own, *reader.after]


class _Reader:
    def __init__(self, locate: Callable[[str], Path], windows: bool) -> None:
        self._locate, self._windows = locate, windows
        self._files_read = 0
        self.before: list[CompilerArgument] = []
        """nvcc puts what it passes on ahead of its own flags, wherever that stood."""
        self.after: list[CompilerArgument] = []
        """What `-Wp,` hands to the preprocessor comes last."""

    def read(self, words: Iterable[str], is_nvcc: bool) -> Iterator[CompilerArgument]:
        remaining = iter(words)
        for word in remaining:
            name, equals, value = word.partition("=")
            if name in _VALUED:
                yield from self._valued(_VALUED[name], value if equals else next(remaining, ""), is_nvcc)
            elif prefix := next(filter(word.startswith, _JOINED), ""):
                yield from self._valued(prefix, word.removeprefix(prefix), is_nvcc)
            elif self._windows and not is_nvcc and word.startswith(("/D", "/U", "/I")):
                yield from self._valued(f"-{word[1]}", word[2:] or next(remaining, ""), is_nvcc)
            elif word.startswith("-Wp,"):
                self.after += list(self.read(word.split(",")[1:], is_nvcc=False))
            elif word.startswith("-") and word.lstrip("-") in _SWITCHES:
                yield CompilerArgument("--" + word.lstrip("-"), "")
            elif word.startswith(("\u2013", "\u2014", "\u2212")):
                raise InputError(f"The flag `{word[:80]}` starts with a typographic dash. Write it with `-`.")

    def _valued(self, flag: str, value: str, is_nvcc: bool) -> Iterator[CompilerArgument]:
        if flag == "-Xcompiler":
            self.before += list(self.read(self._passed_on(value), is_nvcc=False))
        elif flag == "-Xptxas":
            passed = self.read(self._passed_on(value), is_nvcc=False)
            self.before += [each for each in passed if each.flag in ("--maxrregcount", "--fmad")]
        elif flag in ("-D", "-U"):
            yield from (CompilerArgument(flag, macro) for macro in _macros(flag, value, is_nvcc))
        elif flag in _PATHS:
            yield from (CompilerArgument(flag, str(self._locate(path))) for path in self._paths(value, is_nvcc))
        elif flag == "-include":
            for name in self._paths(value, is_nvcc):
                yield CompilerArgument(flag, str(path) if os.path.exists(path := self._locate(name)) else name)
        elif flag == "@":
            for name in self._paths(value, is_nvcc):
                yield from self.read(self._option_file(self._locate(name)), is_nvcc)
        elif flag in _VALUES and not re.fullmatch(_VALUES[flag][0], value):
            raise InputError(f"`{flag}={value[:80]}` is not valid. Write it like `{flag}={_VALUES[flag][1]}`.")
        elif flag:
            yield CompilerArgument(flag, value)

    def _passed_on(self, value: str) -> list[str]:
        """nvcc pastes the items into a shell's command."""
        if self._windows:
            return split_windows(value.replace(",", " "))
        return split(" ".join(map(_unescaped, _ITEM.findall(value))))

    def _paths(self, value: str, is_nvcc: bool) -> list[str]:
        if not is_nvcc or os.path.exists(self._locate(value)):
            return [value]
        return [item.strip('"') for item in re.findall(r'(?:"[^"]*"|[^,])+', value)]

    def _option_file(self, path: Path) -> list[str]:
        self._files_read += 1
        if self._files_read > MAX_OPTION_FILES:
            raise InputError(f"The flags name over {MAX_OPTION_FILES} option files, the last {path}. Break the cycle.")
        if not os.path.exists(self._locate(".")):
            return []  # The database outlived its build folder, where CMake lists the include folders.
        if not os.path.exists(path):
            raise InputError(f"The flags are continued in {path}, which does not exist. Configure the build again.")
        text = read_text(path)
        return split_windows(text) if self._windows else split(text, quotes='"')


def _unescaped(item: str) -> str:
    return re.sub(r"\\(.)", r"\1", item)


def _macros(flag: str, value: str, is_nvcc: bool) -> list[str]:
    """nvcc takes lists, such as `A=1,B`. Where that would make no sense, as in `SIZES=1,2`, the commas stay."""
    macros = [_unescaped(item) for item in _ITEM.findall(value)] if is_nvcc else [value]
    if macros and all(map(_MACRO.fullmatch, macros)):
        return macros
    if not _MACRO.fullmatch(whole := ",".join(macros)):
        raise InputError(f"`{flag}{value[:80]}` names no macro. Write `{flag}NAME{'=VALUE' * (flag == '-D')}`.")
    return [whole]


_DATABASE = "compile_commands.json"
_MAX_DATABASE_BYTES = 500_000_000
_MAX_FILES_SOUGHT = 200
_WINDOWS_PATH = re.compile(r"[A-Za-z]:[\\/]|.*\\")
_DRIVE = re.compile(r"[A-Za-z]:/")


class _Move(NamedTuple):
    """The folder that the database calls `written` is `here` on this machine."""

    written: str
    here: Path


class _Command(NamedTuple):
    folder: str
    file: str
    line: str | list[str]
    move: _Move | None = None

    @property
    def windows(self) -> bool:
        return any(map(_WINDOWS_PATH.match, (self.folder, self.file)))

    @property
    def words(self) -> list[str]:
        if isinstance(self.line, list):
            return [str(word) for word in self.line]
        return split_windows(self.line) if self.windows else split(self.line)

    def written(self, path: str) -> str:
        """The path in full, with slashes. A drive is a folder under the root."""
        parts = [each.replace("\\", "/") if self.windows else each for each in (self.folder, path)]
        return os.path.normpath(PurePosixPath(*("/" + each if _DRIVE.match(each) else each for each in parts)))

    def locate(self, path: str) -> Path:
        full, move = self.written(path), self.move
        fold = str.lower if self.windows else str
        if move and fold(full + "/").startswith(fold(move.written + "/")):
            return move.here / full[len(move.written) + 1 :]
        return Path(full)


def recorded_arguments(path: Path, project: "Project") -> list[CompilerArgument]:
    """From the file's own command, or for a header or a new file, that of the nearest CUDA file."""
    real = path.resolve()
    for database in _databases(path, project):
        status = database.stat()
        commands = _read_database(database, status.st_mtime_ns, status.st_size)
        if command := commands.get(real) or _nearest(commands, real):
            try:
                return read_arguments(command.words, command.locate, command.windows)
            except InputError as error:
                raise InputError(f"In {database}, the command for {command.file}: {error}") from None
    return []


def _in_makefile(path: Path) -> list[CompilerArgument]:
    """Its architecture is mostly a default that each user overrides, so only one with a suffix counts."""
    from kopt_daemon.source.preprocessing.makefile import make_commands, makefile_of

    if path.suffix == ".py" or (makefile := makefile_of(real := path.resolve())) is None:
        return []
    commands = {
        (folder / word).resolve(): _Command(str(folder), word, words)
        for folder, words in make_commands(makefile)
        if any(Path(word).name == "nvcc" for word in words[:2])
        for word in words
        if word.endswith((".cu", ".c", ".cc", ".cpp"))
    }
    with suppress(InputError):
        if command := commands.get(real) or _nearest(commands, real):
            arguments = read_arguments(command.words, command.locate)
            return [each for each in arguments if each.flag not in ("-arch", "-gencode") or each.value[-1:] in "af"]
    return []


def _nearest(commands: dict[Path, _Command], path: Path) -> _Command | None:
    def nearness(file: Path) -> tuple[int, bool, int]:
        same_end = takewhile(bool, map(operator.eq, file.parent.parts[::-1], path.parent.parts[::-1]))
        return len(os.path.commonpath([file, path])), file.stem == path.stem, sum(same_end)

    nearest = max((file for file in commands if file.suffix == ".cu"), key=nearness, default=None)
    return commands[nearest] if nearest else None


def _databases(path: Path, project: "Project") -> Iterator[Path]:
    for folder in dict.fromkeys([*path.parents, *path.resolve().parents]):
        places = [folder, folder / "build"]
        is_root = str(folder) == project.root or os.path.exists(folder / ".git")
        if is_root or os.path.exists(folder / "CMakeLists.txt"):
            patterns = ("build*", "cmake-build-*", "build/*", "out/build/*")
            places += [found for pattern in patterns for found in sorted(folder.glob(pattern))]
        yield from (place / _DATABASE for place in dict.fromkeys(places) if os.access(place / _DATABASE, os.R_OK))
        if is_root:
            return


@lru_cache(maxsize=8)
def _read_database(database: Path, _modified: int, _size: int) -> dict[Path, _Command]:
    text = read_text(database, _MAX_DATABASE_BYTES).strip(" \t\r\n\0\x1a")
    try:
        entries = [_command(entry, database.parent) for entry in json.loads(text or "[]")]
        move = _find_move(entries, database.parent)
        moved = (entry._replace(move=move) for entry in reversed(entries))
        return dict(reversed({command.locate(command.file).resolve(): command for command in moved}.items()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = str(error) if isinstance(error, ValueError) else "each entry needs a `file` and a `command`"
        raise InputError(
            f"{database} is not a compilation database ({cause}). Generate it again or delete it."
        ) from error


def _command(entry: dict[str, str], beside: Path) -> _Command:
    folder, line = entry.get("directory", "."), entry.get("arguments") or entry["command"]
    if not isinstance(line, str | list):
        raise TypeError
    is_full = _DRIVE.match(folder.replace("\\", "/")) or folder.startswith("\\")
    return _Command(folder if is_full else str(beside / folder), entry["file"], line)


def _find_move(commands: list[_Command], beside: Path) -> _Move | None:
    """Where the files are, if they are not where the database says: under its own folder or the nearest one above."""
    sought = list(islice(sorted(commands, key=lambda each: not each.file.endswith(".cu")), _MAX_FILES_SOUGHT))
    files = [PurePosixPath(each.written(each.file)) for each in sought]
    if any(map(os.path.exists, files)):
        return None
    for here in (beside, *beside.parents):
        found = [top for file in files for top in file.parents if os.path.isfile(here / file.relative_to(top))]
        if found:
            written = min(found, key=lambda top: len(top.parts))
            # Folders of the same name above it have moved too, as from `C:\\` to `/mnt/c`.
            while written.name == here.name and len(written.parts) > 2:
                written, here = written.parent, here.parent
            return _Move(str(written).rstrip("/"), here)
    return None


_STANDARDS = ("c++17", "c++20")
_SEARCH_ORDER = ("-iquote", "-I", "-isystem", "-idirafter")
_ARCHITECTURE = re.compile(r"(?:sm|compute|lto)_([0-9]{1,4}[af]?)\b")


class Flags(NamedTuple):
    defines: tuple[str, ...] = ()
    """Each is `NAME`, `NAME=VALUE` or `NAME(x)=VALUE`."""
    include_folders: tuple[str, ...] = ()
    forced_includes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Code generation options that NVRTC and nvcc both take."""
    architectures: tuple[str, ...] = ()


def flags_for(path: str, project: "Project") -> Flags:
    sources = _sources(path, project)
    defines: dict[str, str] = {}
    options: dict[str, str] = {}
    for flag, value in (argument for source in reversed(sources) for argument in source):
        if flag == "-D":
            defines[re.split(r"[(=]", value)[0]] = value
        elif flag == "-U":
            defines.pop(value, None)
        elif flag == "--std" and value not in _STANDARDS:
            options.pop(flag, None)
        elif flag.startswith("--"):
            options[flag] = f"{flag}={value}" if value else flag
    folders = (folder for source in sources for folder in _search_path(source))
    forced = (name for source in sources for name in _values(source, "-include"))
    lists = (defines.values(), dict.fromkeys(folders), dict.fromkeys(forced), options.values(), _named(sources))
    return Flags(*map(tuple, lists))


def architectures_for(path: str, project: "Project") -> tuple[str, ...]:
    """What the project compiles the file for, oldest first, such as `("sm_80", "sm_90a")`.

    These are the virtual architectures, since they set `__CUDA_ARCH__`. `native` adds none: it is the card at hand.
    """
    return _named(_sources(path, project))


def _named(sources: Iterable[list[CompilerArgument]]) -> tuple[str, ...]:
    for source in sources:
        if named := _values(source, "-arch")[-1:] + _values(source, "-gencode"):
            numbers = {number for value in named for number in _architectures(value)}
            return tuple(f"sm_{each}" for each in sorted(numbers, key=lambda each: (int(each.rstrip("af")), each)))
    return ()


def _architectures(value: str) -> list[str]:
    if value in ARCHITECTURE_GROUPS:
        return [str(number) for number in ARCHITECTURE_GROUPS[value]]
    return _ARCHITECTURE.findall(" ".join(re.findall(r"arch=(\S+?)\b", value)) or value)


def _sources(path: str, project: "Project") -> tuple[list[CompilerArgument], ...]:
    """The one that wins comes first."""
    folder = Path(project.root) if project.root else Path(path).parent

    recorded, settings = recorded_arguments(Path(path), project), _typed(_setting_words(project.flags), folder)
    made = [] if recorded else _in_makefile(Path(path))
    return _typed(project.overrides, folder), recorded, settings, _in_project_file(project), made


def _typed(words: Sequence[str], folder: Path) -> list[CompilerArgument]:
    return read_arguments(words, lambda name: Path(os.path.normpath(folder / name)))


def _in_project_file(project: "Project") -> list[CompilerArgument]:
    if (file := project.settings) is None:
        return []
    try:
        return _typed(_setting_words(file.flags), Path(file.path).parent)
    except InputError as error:
        raise InputError(f"In {file.path}, `flags`: {error}") from None


def _setting_words(flags: Sequence[str]) -> list[str]:
    """Each may hold one flag, whose value can have spaces, or a flag and its value, or several flags."""
    holds_several = re.compile(r"\s-|^(-\w|-(?![DIU])[\w-]+)\s").search
    return [word for flag in flags for word in (split(flag) if holds_several(flag) else [flag.strip()])]


def _values(arguments: list[CompilerArgument], flag: str) -> list[str]:
    return [each.value for each in arguments if each.flag == flag]


def _search_path(arguments: list[CompilerArgument]) -> list[str]:
    """As for gcc, a folder that is also named as a system folder is searched as one."""
    system = set(_values(arguments, "-isystem"))
    listed = ((flag, folder) for flag in _SEARCH_ORDER for folder in _values(arguments, flag))
    return [folder for flag, folder in listed if flag != "-I" or folder not in system]
