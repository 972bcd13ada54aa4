"""Reads a `.env` file as editors and shells save it."""

import codecs
import io
import re
from pathlib import Path

from dotenv.parser import parse_stream

from kopt_daemon.model.errors import InputError

SIZE_LIMIT = 1 << 20


def read_env_file(path: Path, ours: re.Pattern[str]) -> dict[str, str]:
    """The values of the names that match `ours`. Lines for other programs may hold anything.

    `${NAME}` stays as written: expanding it would let a workspace's file read the user's own keys.
    """
    values = {}
    for binding in parse_stream(io.StringIO(_read_text(path), newline=None)):
        statement = binding.original.string
        name = re.match(r"\s*(?:(?:export|set)\s+)?(\w*)", statement)
        if not name or not ours.fullmatch(name[1]):
            continue
        if binding.error or binding.value is None:
            line = binding.original.line + statement[: name.start(1)].count("\n")
            raise InputError(f"{path}:{line}: cannot read {name[1]}. Write it as {name[1]}=value, with quotes closed.")
        values[binding.key or ""] = binding.value
    return values


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Correct its permissions, or move it away.") from error
    if len(data) > SIZE_LIMIT:
        raise InputError(f"{path} is over the limit of {SIZE_LIMIT >> 20} MiB. Keep only settings in it.")
    # Windows PowerShell writes UTF-16. Bytes of a legacy encoding stand in comments, where they do no harm.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")
