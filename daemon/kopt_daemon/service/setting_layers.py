"""Where a setting's text comes from: a flag beats the environment, which beats `.env`."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.home import expanded

SETTING_NAMES = re.compile(
    r"(OPENAI|ANTHROPIC)_(API_KEY|MODEL|BASE_URL)|KOPT_\w+|LLM_PROVIDER|GPU_IDS|ACCEPT_EPSILON|MAX_ITERATIONS"
    r"|HP_CANDIDATE_COUNT|MULTI_SHAPE_AGGREGATOR|(EXA|TAVILY|SERPAPI)_API_KEY"
)


class _Layer(NamedTuple):
    origin: str
    base: Path
    """What relative paths start from."""
    values: Mapping[str, str]


class Layers:
    """The `.env` is the nearest one, up to its repository's root, of the first of `folders` that has any."""

    def __init__(self, overrides: Mapping[str, object], *folders: Path) -> None:
        env_file = next(filter(None, map(_nearest_env_file, folders)), None)
        self.flags = _layer("a flag or an editor setting", Path(), overrides)
        self.file = _file_layer(env_file) if env_file else None
        self._layers = [self.flags, _layer("the environment", Path(), os.environ), *filter(None, [self.file])]

    def source(self, name: str) -> _Layer:
        return next((layer for layer in self._layers if name in layer.values), self._layers[1])

    def text(self, name: str) -> str | None:
        return self.source(name).values.get(name)

    def path(self, name: str, text: str) -> str:
        return os.path.normpath((self.source(name).base / expanded(text)).absolute())

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        if (text := self.text(name)) is None:
            return None
        return text.lower() if text.lower() in choices else self.refuse(name, f"one of {', '.join(choices)}")

    def number(self, name: str, below: float = math.inf) -> float | None:
        if (text := self.text(name)) is None:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        limit = f" and below {below}" if below < math.inf else ""
        return number if 0 <= number < below else self.refuse(name, f"a number of at least 0{limit}")

    def count(self, name: str, least: int, most: int) -> int | None:
        if (text := self.text(name)) is None:
            return None
        valid = re.fullmatch(r"[0-9]{1,18}", text) and least <= int(text) <= most
        return int(text) if valid else self.refuse(name, f"a whole number from {least} to {most}")

    def refuse(self, name: str, expected: str) -> NoReturn:
        shown = "not valid" if name.endswith("_KEY") else f"`{(self.text(name) or '')[:80]}`"
        raise InputError(f"{name} is {shown} (from {self.source(name).origin}). Set it to {expected}.")


def _layer(origin: str, base: Path, values: Mapping[str, object]) -> _Layer:
    texts = {name: str(value).strip() for name, value in values.items() if value is not None}
    return _Layer(origin, base, {name: text for name, text in texts.items() if text})


def _file_layer(env_file: Path) -> _Layer:
    from kopt_daemon.service.env_file import read_env_file

    return _layer(str(env_file), env_file.parent, read_env_file(env_file, SETTING_NAMES))


def _root(folder: Path) -> Path:
    return next((parent for parent in (folder, *folder.parents) if os.path.lexists(parent / ".git")), folder)


def _nearest_env_file(folder: Path) -> Path | None:
    root = _root(folder)
    candidates = (parent / ".env" for parent in (folder, *folder.parents) if parent.is_relative_to(root))
    # A folder of that name is someone's virtual environment.
    return next(filter(os.path.isfile, candidates), None)
