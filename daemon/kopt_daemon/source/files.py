"""Reads and writes files in the encoding that their author saved them in."""

import codecs
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from kopt_daemon.model.errors import InputError
from kopt_daemon.model.source import FileChange, Source

MAX_SOURCE_BYTES = 16_000_000

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def read_source(path: str | Path) -> Source:
    file = Path(path).expanduser().absolute()
    if (shown := str(file).encode(errors="replace").decode()) != str(file):
        raise InputError(f"The path {shown} is not text in this locale. Rename the file or its folder, or set LANG.")
    return Source(path=str(file), text=read_text(file))


def read_text(path: Path, limit: int = MAX_SOURCE_BYTES) -> str:
    """Any text file that a user wrote, decoded, with its own line ends and no BOM."""
    return _decode(path, _read_bytes(path, limit))[0]


def saved_encoding(path: Path) -> tuple[bytes, str]:
    """The file's byte order mark and encoding; plain UTF-8 if it can no longer be read."""
    try:
        return _decode(path, _read_bytes(path, MAX_SOURCE_BYTES))[1:]
    except InputError:
        return b"", "utf-8"


def write_changes(changes: Sequence[FileChange]) -> None:
    """Replaces all the files or none, through any symlinks, unless one has changed since its `before`."""
    with ExitStack() as folders:
        drafts = [draft for change in changes if (draft := _draft(change, folders))]
        for done, (folder, path) in enumerate(drafts):
            try:
                (folder / "after").replace(path)
            except OSError as error:
                for earlier, replaced in drafts[:done]:
                    (earlier / "before").replace(replaced)
                raise _unwritable(path, error) from error


def _draft(change: FileChange, folders: ExitStack) -> tuple[Path, Path] | None:
    """A folder beside the file with its contents before and after, and the file; None if they are the same."""
    path = Path(change.path).resolve()
    text, mark, encoding = _decode(path, _read_bytes(path, MAX_SOURCE_BYTES))
    if text != change.before:
        raise InputError(f"{change.path} changed on disk after kopt read it, so no file was changed. Run kopt again.")
    if change.after == text:
        return None
    if not os.access(path, os.W_OK):
        raise InputError(f"{change.path} is read-only, so no file was changed. Make it writable and try again.")
    try:
        folder = Path(folders.enter_context(tempfile.TemporaryDirectory(dir=path.parent, prefix=".kopt-")))
        shutil.copy2(path, folder / "before")
        # Only a proposal's comments can hold characters that the file's encoding lacks.
        (folder / "after").write_bytes(mark + change.after.encode(encoding, "replace"))
        shutil.copymode(path, folder / "after")
    except OSError as error:
        raise _unwritable(path, error) from error
    return folder, path


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror}. No file was changed. Check its folder and try again.")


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


def _decode(path: Path, data: bytes) -> tuple[str, bytes, str]:
    """The text, the byte order mark and an encoding that gives the same bytes back."""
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
