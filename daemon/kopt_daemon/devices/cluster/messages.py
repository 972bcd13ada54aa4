"""What a client and a worker send to each other: jobs, their status, and the files that a plan names by path.

No message has a field for settings, and so none for a key. The files are references, setup functions and captured
contents; headers are already inside the programs. A worker caches them by content, so each is sent once.
"""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from kopt_daemon.core.base import Frozen, digest
from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, KilledError, ReferenceFunctionError, UnavailableError
from kopt_daemon.core.finding import Diagnosis
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.launch import Given
from kopt_daemon.core.plan import LaunchPlan

Method = Literal["choose_shapes", "bench", "profile", "run_trial"]
ERROR_KINDS = (ReferenceFunctionError, InputError, KilledError, UnavailableError)
"""Those that a client tells apart. The first that fits counts, or else the last."""
_CODE = (".py", ".cu", ".cuh", ".cpp", ".h")
Move = Callable[[str], str]


class WorkerInfo(Frozen):
    """What the scheduler's list says of a worker. Every version must be able to read it."""

    version: str
    facts: DeviceFacts


class JobRequest(Frozen):
    """A call of a card's method."""

    method: Method
    arguments: tuple[Any, ...]
    files: dict[str, str] = {}
    """A digest of each file that the arguments name, by its path on the client."""


class JobStatus(Frozen):
    """What became of a job since the client last asked."""

    lacking: tuple[str, ...] = ()
    """The files to send before the job is requested again."""
    diagnoses: tuple[Diagnosis, ...] = ()
    """The early results of `profile`."""
    done: bool = False
    result: Any = None
    error: str | None = None
    error_kind: int = -1
    """An index into `ERROR_KINDS`. The error itself cannot travel: Dask changes how exceptions are pickled."""
    load: int = 0


@cache
def code_version() -> str:
    """The same wherever one kopt is installed. Another's gate could give other verdicts."""
    files = [file for file in Path(__file__).parents[2].rglob("*") if file.suffix in _CODE]
    return digest(*(file.read_bytes() for file in sorted(files)))[:12]


def with_paths(argument: object, move: Move) -> object:
    """A job's argument, with each path in its plans replaced."""
    if not isinstance(argument, CompiledKernel):
        return argument
    builds = (build.model_copy(update={"plan": _moved(build.plan, move)}) for build in argument.builds)
    return argument.model_copy(update={"builds": tuple(builds)})


def _moved(plan: LaunchPlan, move: Move) -> LaunchPlan:
    def function(location: str) -> str:
        path, _, name = location.rpartition(":")
        return f"{move(path)}:{name}"

    def moved(given: Given) -> Given:
        return given.model_copy(update={"path": move(given.path)})

    buffers = (
        each.model_copy(
            update={"given": each.given and moved(each.given), "captured": tuple(map(moved, each.captured))}
        )
        for each in plan.buffers
    )
    setup = plan.setup and plan.setup.model_copy(update={"location": function(plan.setup.location)})
    reference = plan.reference and function(plan.reference)
    return plan.model_copy(update={"buffers": tuple(buffers), "setup": setup, "reference": reference})


def file_digests(arguments: Iterable[object]) -> dict[str, str]:
    """A digest of each file's contents, by its path here."""
    digests: dict[str, str] = {}
    for argument in arguments:
        with_paths(argument, lambda path: digests.setdefault(path, _checksum(Path(path))))
    return digests


def _checksum(file: Path) -> str:
    try:
        status = file.stat()
        return _content_digest(file, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"Cannot send {file}: {error.strerror}. Fix its annotation, or capture again.") from error


@lru_cache(maxsize=256)
def _content_digest(file: Path, *_stamp: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def received_path(path: str, checksum: str) -> Path:
    """Where a worker keeps a client's file. A setup function may read its folder, so each gets its own."""
    return state_folder("cache", "received", digest(path, checksum)) / Path(path).name
