"""Reads text in the encoding that its author saved it in."""

import codecs
import re
from pathlib import Path

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.home import expanded

MAX_SOURCE_BYTES = 16_000_000

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def source_data(path: str | Path) -> dict[str, str]:
    """A `Source` as plain data."""
    file = expanded(path).absolute()
    if (shown := str(file).encode(errors="replace").decode()) != str(file):
        raise InputError(f"The path {shown} is not text in this locale. Rename the file or its folder, or set LANG.")
    return {"path": str(file), "text": read_text(file)}


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    """Any text file that a user wrote, decoded, with its own line ends and no BOM."""
    return read_decoded(path, limit)[0]


def saved_encoding(path: Path) -> tuple[bytes, str]:
    """The file's byte order mark and encoding; plain UTF-8 if it can no longer be read."""
    try:
        return read_decoded(path)[1:]
    except InputError:
        return b"", "utf-8"


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a source file.")
        if size > limit:
            raise InputError(
                f"{path} is {size / 1e6:.1f} MB, over the limit of {limit / 1e6:.0f} MB. "
                "Move the kernels into a smaller file."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_decoded(path: Path, limit: int = MAX_SOURCE_BYTES) -> tuple[str, bytes, str]:
    """The text, the byte order mark and an encoding that gives the same bytes back."""
    data = _read_bytes(path, limit)
    mark, marked = next(((mark, name) for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), (b"", None))
    body = data[len(mark) :]
    for encoding in [marked] if marked and marked != "utf-8" else _likely_encodings(body):
        try:
            text = body.decode(encoding)
        except UnicodeDecodeError:
            continue
        if not _looks_binary(text) and text.encode(encoding) == body:
            return text, mark, encoding
    raise InputError(f"{path} is not a text file, or is cut short. Name a source file, or save it again as UTF-8.")


def _looks_binary(text: str) -> bool:
    """Compilers skip a stray NUL. Compressed data has few of those, but many other control characters."""
    controls = len(re.findall(r"[\x01-\x08\x0e-\x1a]", text[:4096]))
    return text.rstrip("\0").count("\0") > len(text) // 200 or controls > 8 + min(len(text), 4096) // 25


def _likely_encodings(data: bytes) -> list[str]:
    sample = data[:4096]
    if sample.count(0) > len(sample) // 8:
        return ["utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"]
    # Chinese text comes in runs of high bytes, where Western accents stand alone.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", data)]
    chinese = ["gb18030"] if sum(runs) >= 2 * len(runs) else []
    return ["utf-8", *chinese, "cp1252", "latin-1"]
