"""Finds and reads `kopt.toml`: a project's flags, hint and program, and annotations for code that is not edited.

It comes with a cloned repository, so reading it runs nothing, and its flags and annotations go through the same
readers as any others. The result is plain data, since the command sends its request before it loads pydantic.
"""

import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kopt_daemon.core.errors import InputError
from kopt_daemon.source.text.spelling import split

PROJECT_FILE = "kopt.toml"

_KEYS = {"": ("flags", "hint", "program", "kernels"), "program": ("run", "build", "check"), "kernels": ("annotations",)}
_HOMES = {"flags": "above the first table", "hint": "above the first table", "annotations": "under `[kernels.NAME]`"}
_HOMES |= dict.fromkeys(_KEYS["program"], "under `[program]`")
_KERNEL = re.compile(r"(?:(?P<file>[^\0]*[^:\0]):(?!:))?(?P<name>(?:[\w$]+::)*[\w$]+)")
_TOKEN = re.compile(r'''#.*|"""(?s:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\\n])*"|'{3}(?s:.*?)'{3,5}|'[^'\n]*'|[\w-]+''')
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\n]|^\s*\w+=")


class ProjectFile(NamedTuple):
    path: Path
    hint: str
    program: dict[str, list[str]]
    """Those of `run`, `build` and `check` that are given, each as arguments to run in the file's folder."""
    compiling: dict[str, Any]
    """A `ProjectSettings`."""


def is_common_folder(folder: Path) -> bool:
    """Whether unrelated projects lie side by side in it."""
    return folder in _common_folders(os.environ.get("HOME"), tempfile.gettempdir())


@lru_cache(maxsize=1)
def _common_folders(_home: str | None, temporary: str) -> frozenset[Path]:
    return frozenset(up for each in (Path.home(), Path(temporary)) for up in (each.resolve(), *each.resolve().parents))


def private_folders(folder: Path) -> Iterator[Path]:
    return takewhile(lambda up: not is_common_folder(up), [folder, *folder.parents])


def read_project_file(folder: Path) -> ProjectFile | None:
    """The nearest one in the folder or above it, so that a project's file also covers its submodules."""
    folder = Path(os.path.realpath(folder))
    path = next(filter(os.path.lexists, (up / PROJECT_FILE for up in (folder, *private_folders(folder)))), None)
    if path is None:
        return None
    stamp = path.stat() if os.path.exists(path) else path.lstat()  # noqa: PTH110 - never raises
    return _read(path, stamp.st_ctime_ns, stamp.st_size)


@lru_cache(maxsize=8)
def _read(path: Path, *_stamp: int) -> ProjectFile:
    from kopt_daemon.source.text.structured import parse_fields, read_pasted

    text = read_pasted(path)
    return _ProjectFileReader(path, text).read(parse_fields(path, text))


def command_words(line: str) -> list[str]:
    """A command as arguments. One that needs a shell gets one."""
    return ["sh", "-c", line] if _SHELL_SYNTAX.search(line) else split(line)


def did_you_mean(name: str, known: Collection[str]) -> str:
    from difflib import get_close_matches

    folded = {each.lower(): each for each in known}
    return "".join(f" Did you mean `{folded[each]}`?" for each in get_close_matches(name.lower(), folded, 1, 0))


class _ProjectFileReader:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._words = list(_located_words(text))

    def read(self, fields: dict[str, Any]) -> ProjectFile:
        self._check_keys(fields, ())
        program = self._check_keys(fields.get("program", {}), ("program",))
        if not isinstance(kernels := fields.get("kernels", {}), dict):
            self._refuse(["kernels"], "`kernels` needs a kernel's name. Write `[kernels.NAME]`.")
        compiling = {
            "path": str(self._path),
            "flags": self._texts(fields, "flags"),
            "kernels": [self._kernel(name, table) for name, table in kernels.items()],
        }
        hint = "\n".join(self._texts(fields, "hint")).strip()
        return ProjectFile(self._path, hint, {name: self._command(program, name) for name in program}, compiling)

    def _check_keys(self, table: object, at: tuple[str, ...]) -> dict[str, Any]:
        known = _KEYS[at[0] if at else ""]
        if at[1:] == ("annotations",) and not isinstance(table, dict):
            self._refuse(at, f"`annotations` belongs {_HOMES['annotations']}. Move it there.")
        if not isinstance(table, dict):
            self._refuse(
                at, f"`{at[-1][:80]}` must be a table. Write `[{'.'.join(at)[:80]}]`, then `{known[0]} = ...`."
            )
        for key in (key for key in table if key not in known):
            if key in _HOMES:
                self._refuse([*at, key], f"`{key}` belongs {_HOMES[key]}. Move it there.")
            where = f"`[{'.'.join(at)[:80]}]`" if at else PROJECT_FILE
            self._refuse([*at, key], f"`{key[:80]}` is not a key of {where}.{did_you_mean(key[:80], known)}")
        return table

    def _texts(self, table: dict[str, Any], *at: str) -> list[str]:
        value = table.get(at[-1], [])
        texts = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) and "\0" not in each for each in texts):
            self._refuse(at, f"`{at[-1]}` must be a string or a list of strings. Put each value in quotes.")
        return texts

    def _command(self, program: dict[str, Any], name: str) -> list[str]:
        words = self._texts(program, "program", name)
        if not any(word.strip() for word in words[:1]):
            self._refuse(["program", name], f"`{name}` names no command. Give one, or remove the key.")
        if isinstance(program[name], list):
            return words
        try:
            return command_words(words[0])
        except InputError:
            self._refuse(["program", name], f"`{name}` leaves a quote open. Close it.")

    def _kernel(self, key: str, table: object) -> dict[str, Any]:
        at = ("kernels", key)
        texts = self._texts(self._check_keys(table, at), *at, "annotations")
        if not (named := _KERNEL.fullmatch(key.strip())):
            self._refuse(at, f"`{key[:80]}` is not a kernel's name. Write it with no template arguments or parameters.")
        annotations, place = [], self._find(at)
        for text in texts:
            place = self._find([text], place)
            line, _, opening = self._words[place]
            annotations += [(each, line + opening + row) for row, each in enumerate(text.split("\n")) if each.strip()]
        file = named["file"] and os.path.realpath(self._path.parent / named["file"].replace("\\", "/"))
        return {"name": named["name"], "file": file, "line": self._words[self._find(at)][0], "annotations": annotations}

    def _find(self, words: Iterable[str], after: int = -1) -> int:
        """The last of these keys or strings, where they first stand in this order."""
        for word in words:
            places = range(after + 1, len(self._words))
            after = next((place for place in places if self._words[place][1] == word), after)
        return after

    def _refuse(self, at: Iterable[str], message: str) -> NoReturn:
        raise InputError(f"{self._path}:{self._words[self._find(at)][0]}: {message}")


def _located_words(text: str) -> Iterator[tuple[int, str, bool]]:
    """Each key and string with its line, which tomllib does not give, and whether its text starts on the next."""
    import tomllib

    line, position = 1, 0
    for token in _TOKEN.finditer(text):
        line, position = line + text.count("\n", position, token.start()), token.start()
        if token[0][0] != "#":
            word = tomllib.loads(f"x={token[0]}")["x"] if token[0][0] in "\"'" else token[0]
            yield line, word, token[0][3:4] == "\n"
