"""Reads text in the encoding that its author saved it in."""

import codecs
from pathlib import Path

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.home import expanded

MAX_SOURCE_BYTES = 16_000_000

# Each of these gives the same bytes back. Latin-1 takes any byte, so a file in a code page not listed here still opens.
_ENCODINGS = (
    "ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "cp1252", "latin-1",
)  # fmt: skip
_PLAIN_ASCII = bytes(range(0x20, 0x7F)) + b"\t\n\f\r"


def source_path(path: str | Path) -> Path:
    """Absolute, and text that JSON and the store can carry."""
    file = expanded(path).absolute()
    if (shown := str(file).encode(errors="replace").decode()) != str(file):
        raise InputError(f"The path {shown} is not text in this locale. Rename the file or its folder, or set LANG.")
    return file


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    """Any text file that a user wrote, decoded, with its own line ends and no BOM."""
    return read_decoded(path, limit)[0]


def saved_encoding(path: Path) -> tuple[bytes, str]:
    """The file's byte order mark and encoding; plain UTF-8 if it can no longer be read."""
    try:
        return read_decoded(path)[1:]
    except InputError:
        return b"", "utf-8"


def read_bytes(path: Path, limit: int = MAX_SOURCE_BYTES) -> bytes:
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
    return decode(path, read_bytes(path, limit))


def decode(path: Path, data: bytes) -> tuple[str, bytes, str]:
    """The text, the byte order mark and an encoding that gives the same bytes back. `path` is only for the error."""
    if not data.translate(None, _PLAIN_ASCII):
        return data.decode(), b"", "utf-8"
    import chardet  # It takes 0.1 s to start, in each process.

    # Editors put UTF-8's mark on files that hold other bytes too.
    body = data.removeprefix(codecs.BOM_UTF8)
    # DOS ends a file with a control character, which would make a short one look binary. The line end tells chardet
    # that the file is whole: it would pass over half a character at the very end, which then fails to decode.
    # UTF-32 must keep a length that divides by four.
    whole = body.rstrip(b"\x1a") + (b"" if body.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else b"\n")
    found = chardet.detect(whole, max_bytes=len(whole), include_encodings=_ENCODINGS, compat_names=False)
    # ASCII may gain other characters, and "utf-16" would be written in this machine's byte order.
    order = "be" if body.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "le"
    name = found["encoding"] or ""
    encoding = {"ascii": "utf-8", "utf-16": f"utf-16-{order}", "utf-32": f"utf-32-{order}"}.get(name, name)
    try:
        text = body.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeDecodeError):
        raise InputError(
            f"{path} is not a text file, or is cut short. Name a source file, or save it again as UTF-8."
        ) from None
    return text, data[: len(data) - len(text.encode(encoding))], encoding


def encoded(text: str, encoding: str) -> bytes:
    """A character that the encoding lacks is written as `\\u2264`, which C++ and Python strings read as the same."""
    return text.encode(encoding, "backslashreplace")
