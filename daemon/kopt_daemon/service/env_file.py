"""Reads a `.env` file as editors and shells save it."""

import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from kopt_daemon.model.errors import InputError
from kopt_daemon.source.decoding import read_text

SIZE_LIMIT = 1_000_000


def read_env_file(path: Path, ours: re.Pattern[str]) -> dict[str, str]:
    """The values of the names that match `ours`. Lines for other programs may hold anything.

    `${NAME}` stays as written: expanding it would let a workspace's file read the user's own keys.
    """
    values = {}
    for binding in parse_stream(io.StringIO(read_text(path, SIZE_LIMIT), newline=None)):
        statement = binding.original.string
        name = re.match(r"\s*(?:(?:export|set)\s+)?(\w*)", statement)
        if not name or not ours.fullmatch(name[1]):
            continue
        if binding.error or binding.value is None:
            line = binding.original.line + statement[: name.start(1)].count("\n")
            raise InputError(f"{path}:{line}: cannot read {name[1]}. Write it as {name[1]}=value, with quotes closed.")
        values[binding.key or ""] = binding.value
    return values
