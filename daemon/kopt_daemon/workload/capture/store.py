"""The captures under KOPT_HOME: a folder for each, which appears whole or not at all.

`Capture` and its parts are a released format: see docs/capture.md.
"""

import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.home import home_path, state_folder
from kopt_daemon.core.launch import LaunchConfig, Texture

CAPTURE_FORMAT = 1


class Saved(Frozen):
    file: str | None = None
    """In the capture's folder: the first `saved` bytes, as they were just before the launch."""
    saved: int = 0


class CapturedBuffer(Saved):
    address: int
    base: int
    """Where the driver's allocation starts. A pool puts many buffers in one."""
    reach: int
    """The bytes from `address` to the end of that allocation."""
    before: Saved = Saved()
    """The bytes of that allocation that end at `address`."""


class CapturedTexture(Saved):
    """A texture or surface object, with its texels."""

    handle: int
    is_surface: bool = False
    layout: Texture
    size: int


class CapturedVariable(Saved):
    symbol: str
    size: int
    address: int = 0
    has_pointer: bool = False


class CapturedArgument(Frozen):
    hex: Annotated[str, Field(pattern=r"^([0-9a-fA-F]{2})*$")]

    @property
    def data(self) -> bytes:
        return bytes.fromhex(self.hex)


class CapturedLaunch(Frozen):
    geometry: LaunchConfig
    arguments: tuple[CapturedArgument, ...]
    buffers: tuple[CapturedBuffer, ...] = ()
    """One for each distinct device address among the arguments, those inside structs included."""
    variables: tuple[CapturedVariable, ...] = ()
    pointees: tuple[CapturedBuffer, ...] = ()
    """What pointers in those buffers and variables lead to, from the lowest address in each allocation."""
    is_unfollowed: bool = False
    """There were more such pointers."""
    textures: tuple[CapturedTexture, ...] = ()
    needs: Literal["", "cooperative", "cluster"] = ""
    in_graph: bool = False
    """It was being added to a graph, so no memory could be read."""
    after_graph: bool = False
    """It is a later node of a graph, and memory was read once that had run."""
    nanoseconds: int = 0
    """The time of all launches like it."""
    count: int = 0
    """How many those were."""

    @property
    def mean_us(self) -> float:
        """Zero if it is not known."""
        return self.nanoseconds / self.count / 1000 if self.count else 0.0

    @property
    def files(self) -> set[str]:
        memory = (*self.buffers, *self.pointees)
        saved = (*memory, *(each.before for each in memory), *self.variables, *self.textures)
        return {each.file for each in saved if each.file}


class CapturedKernel(Frozen):
    """One instance of a kernel."""

    symbol: str
    launches: int = 0
    nanoseconds: int = 0
    in_graphs: int = 0
    launch: CapturedLaunch | None = None
    """Of the launches that were recorded, the one that accounts for the most time."""
    others: tuple[CapturedLaunch, ...] = ()
    """The rest of them, which differ in geometry or in a number. The most time first."""

    @property
    def recorded(self) -> tuple[CapturedLaunch, ...]:
        return (self.launch, *self.others) if self.launch else ()


class Capture(Frozen):
    format: int = CAPTURE_FORMAT
    command: tuple[str, ...]
    folder: Annotated[str, Field(pattern="^/")]
    """Where the command ran."""
    projects: tuple[str, ...]
    """The folders whose kernels it applies to."""
    started: float
    kernels: tuple[CapturedKernel, ...]
    """The most GPU time first."""


MAX_CAPTURES = 16
MAX_EARLIER_BYTES = 8 << 30
_MANIFEST = "capture.json"
_log = logging.getLogger(__name__)


class Stored(NamedTuple):
    path: Path
    capture: Capture
    is_dry: bool = False
    """It is from a dry run, in which no kernel ran."""

    @property
    def name(self) -> str:
        return f"{'a dry run of ' * self.is_dry}`{shlex.join(self.capture.command):.120}`"


class _Versioned(Frozen):
    format: int


class _CapturePlace(Frozen):
    folder: str
    projects: tuple[str, ...]


class _Damaged(NamedTuple):
    scope: _CapturePlace | None
    """None where too little is left to tell whose it was."""


def captures_stamp() -> str:
    """Changes whenever a capture comes or goes."""
    return " ".join(path.name for path in _folders())


def stored_captures() -> Iterator[Stored]:
    """The newest first."""
    return (Stored(path, capture) for path in _folders() if isinstance(capture := _read(path), Capture))


def project_of(folder: Path) -> Path:
    """Its repository, or the folder that holds its CMake build, or else itself."""
    above = (folder, *folder.parents)
    repositories = (each for each in above if (each / ".git").exists())
    builds = (each.parent for each in above if (each / "CMakeCache.txt").exists())
    return next(repositories, None) or next(builds, folder)


def captures_for(file: str, root: str | None) -> list[Stored]:
    """Only those of the file's own project, since kernels of one name abound. The nearest come first.

    A damaged one that may be this project's is an `InputError`: inference would verify on other inputs than it did.
    """
    path = Path(file).resolve()
    own = Path(root).resolve() if root else path.parent

    def is_related(capture: Capture | _CapturePlace) -> bool:
        return any(map(path.is_relative_to, capture.projects)) or Path(capture.folder).is_relative_to(own)

    for folder in _folders():
        if isinstance(found := _read(folder), _Damaged) and (found.scope is None or is_related(found.scope)):
            raise InputError(f"The capture in {folder} is damaged. Delete that folder, and capture again.")
    related = [each for each in stored_captures() if is_related(each.capture)]
    return sorted(related, key=lambda each: -len(os.path.commonpath([path, each.capture.folder])))


def store_capture(capture: Capture, draft: Path) -> Path:
    """Moves the files of `draft` that the capture names into place. It replaces earlier runs of its command."""
    launches = [launch for kernel in capture.kernels for launch in kernel.recorded]
    whole = draft / "capture"
    whole.mkdir()
    for name in {name for launch in launches for name in launch.files}:
        (draft / name).rename(whole / name)
    (whole / _MANIFEST).write_text(capture.model_dump_json(indent=1), encoding="utf-8")
    earlier = list(stored_captures())
    target = whole.rename(state_folder("captures") / f"{int(capture.started * 1e6):020}")
    run = capture.command, capture.folder
    others = [each for each in earlier if (each.capture.command, each.capture.folder) != run]
    sizes = accumulate(_size_of(each.path) for each in others[: MAX_CAPTURES - 1])
    kept = {each.path for each, size in zip(others, sizes, strict=False) if size <= MAX_EARLIER_BYTES}
    for path in {each.path for each in earlier} - kept:
        shutil.rmtree(path, ignore_errors=True)
    return target


def forget_captures(folder: Path) -> int:
    """Removes those made in a folder or below it, and says how many."""
    paths = [each.path for each in stored_captures() if Path(each.capture.folder).is_relative_to(folder)]
    for path in paths:
        shutil.rmtree(path)
    return len(paths)


def _size_of(folder: Path) -> int:
    with suppress(FileNotFoundError):  # It is being deleted.
        return sum(file.stat().st_size for file in folder.iterdir())
    return 0


def _folders() -> list[Path]:
    return sorted((home_path() / "captures").glob("[0-9]*"), reverse=True)


@lru_cache(maxsize=2 * MAX_CAPTURES)
def _read(path: Path) -> Capture | _Damaged | None:
    text = b""
    try:
        text = (path / _MANIFEST).read_bytes()
        if (version := _Versioned.model_validate_json(text).format) == CAPTURE_FORMAT:
            return Capture.model_validate_json(text)
        _log.warning(
            "%s is in format %d, and this kopt reads %d. Update kopt to use it.", path, version, CAPTURE_FORMAT
        )
    except FileNotFoundError:
        pass  # It is being deleted.
    except (OSError, ValueError):
        return _Damaged(_scope(text))
    return None


def _scope(manifest: bytes) -> _CapturePlace | None:
    try:
        fields = TypeAdapter(dict[str, Any]).validate_json(manifest, experimental_allow_partial=True)
        # A later field shows that the list of projects was not cut short.
        return _CapturePlace(folder=fields["folder"], projects=fields["projects"]) if "started" in fields else None
    except (ValueError, LookupError, TypeError):
        return None
