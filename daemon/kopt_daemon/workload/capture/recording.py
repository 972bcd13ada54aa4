"""Builds the injection library, runs the user's program with it, and reads what it wrote in each process."""

import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kopt_daemon.core.base import Frozen, digest
from kopt_daemon.core.cache import drafted, mark_used
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.known_keys import KEY_NAMES, without_keys
from kopt_daemon.core.program import OutsideKind, OutsideTime
from kopt_daemon.toolchain.host_compiler import BuildError, find_compiler, first_error
from kopt_daemon.toolchain.toolkit import has_driver, include_folders
from kopt_daemon.workload.capture.store import Capture, CapturedKernel, CapturedLaunch, project_of, store_capture


class _JournalLaunch(CapturedLaunch):
    id: int
    symbol: str


class _Count(Frozen):
    id: int
    count: int


class _Error(Frozen):
    message: str


class _Code(Frozen):
    digest: int


class _Outside(Frozen):
    kind: OutsideKind
    count: int
    nanoseconds: int
    bytes: int


class _Wait(Frozen):
    symbol: str
    nanoseconds: int


class _Event(Frozen):
    code: _Code | None = None
    launch: _JournalLaunch | None = None
    took: _Count | None = None
    repeats: _Count | None = None
    time: CapturedKernel | None = None
    outside: _Outside | None = None
    wait: _Wait | None = None
    error: _Error | None = None


class CaptureJournal(Frozen):
    processes: int
    """How many started CUDA with the library loaded."""
    kernels: tuple[CapturedKernel, ...]
    errors: tuple[str, ...]
    code: frozenset[int]
    """A digest of each module that was loaded, and of each kernel with each of its geometries."""
    outside: tuple[OutsideTime, ...]
    waits: dict[str, int]
    """By symbol, the nanoseconds for which the GPU was idle just before that kernel's launches."""


def read_journal(folder: Path) -> CaptureJournal:
    processes = [list(_events(file)) for file in sorted(folder.glob("*.jsonl"))]
    totals: dict[str, Counter[str]] = {}
    for timed in (event.time for events in processes for event in events if event.time):
        totals.setdefault(timed.symbol, Counter()).update(timed.model_dump(exclude={"symbol", "launch", "others"}))
    recorded: defaultdict[str, list[CapturedLaunch]] = defaultdict(list)
    for _, launch in sorted((each for events in processes for each in _weighed(events)), key=lambda each: each[0]):
        recorded[launch.symbol].insert(0, CapturedLaunch.model_validate(dict(launch)))
    kernels = []
    for symbol in sorted({*totals, *recorded}):
        launches = recorded[symbol]
        counts: dict[str, Any] = {"others": launches[1:], **totals.get(symbol, Counter())}
        kernels.append(CapturedKernel(symbol=symbol, launch=next(iter(launches), None), **counts))
    errors = dict.fromkeys(event.error.message for events in processes for event in events if event.error)
    kernels.sort(key=lambda kernel: -kernel.nanoseconds)
    code = frozenset(event.code.digest for events in processes for event in events if event.code)
    waits: Counter[str] = Counter()
    for wait in (event.wait for events in processes for event in events if event.wait):
        waits[wait.symbol] += wait.nanoseconds
    outside = _summed([event.outside for events in processes for event in events if event.outside])
    return CaptureJournal(
        processes=len(processes), kernels=tuple(kernels), errors=tuple(errors), code=code, outside=outside, waits=waits
    )


def _summed(parts: Sequence[_Outside]) -> tuple[OutsideTime, ...]:
    totals: defaultdict[OutsideKind, Counter[str]] = defaultdict(Counter)
    for part in parts:
        totals[part.kind].update(part.model_dump(exclude={"kind"}))
    rows = (
        OutsideTime(kind=kind, count=total["count"], total_us=total["nanoseconds"] / 1000, bytes=total["bytes"])
        for kind, total in totals.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.total_us))


def _events(file: Path) -> Iterator[_Event]:
    with file.open("rb") as lines:
        for line in lines:
            try:
                yield _Event.model_validate_json(line)
            except ValidationError:
                continue  # A process that is killed may leave half a line.


def _weighed(events: list[_Event]) -> Iterator[tuple[tuple[int, ...], _JournalLaunch]]:
    """A launch stands for all those like it. Where the program died before its time was known, its threads count."""
    took = {event.took.id: event.took.count for event in events if event.took}
    repeats = {event.repeats.id: event.repeats.count for event in events if event.repeats}
    for launch in (event.launch for event in events if event.launch):
        count, threads = repeats.get(launch.id, 1), math.prod((*launch.geometry.grid, *launch.geometry.block))
        weighed = launch.model_copy(update={"nanoseconds": took.get(launch.id, 0) * count, "count": count})
        yield (not launch.in_graph, weighed.nanoseconds, threads * count), weighed


DEFAULT_BUFFER_BYTES = 1 << 30
NO_KERNEL = ("?",)
"""As `only`, since no name holds it: launches are timed, and none is recorded."""
_TOTAL_BYTES = 2 << 30
_STDERR = 2
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
LIBRARY_PREFIXES = (
    "*at::native::",
    *("at::", "at_cuda_detail::", "c10::", "cub::", "thrust::", "cutlass::", "cudnn::", "cublas", "cusparse::"),
    *("ncclDevKernel", "nvjet_", "triton_", "ampere_", "sm80_", "sm86_", "sm89_", "sm90_", "sm100_", "sm120_"),
)
"""Kernels that are ranked but not recorded unless named: their buffers would crowd out the user's.
One that starts with `*` may stand anywhere in the name: PyTorch has kernels outside its own namespaces."""


@dataclass(frozen=True)
class Recording:
    capture: Capture
    path: Path
    failure: str | None
    """How the program ended, unless it ended well."""
    warnings: tuple[str, ...]


def record(command: Sequence[str], only: Sequence[str], buffer_bytes: int, *, keep_stdout: bool) -> Recording:
    """Unless `keep_stdout`, the program's output goes to stderr."""
    if not shutil.which(command[0]):
        hint = f"Write `./{command[0]}`." if shutil.which(f"./{command[0]}") else "Check its path and permissions."
        raise InputError(f"`{command[0]}` is not a program that can be run. {hint}")
    with Injection(only, buffer_bytes) as injection:
        failure = _run(command, user_environment() | injection.variables, keep_stdout)
        return injection.keep(command, Path.cwd(), failure)


def user_environment() -> dict[str, str]:
    """All that the user's own commands may need: everything but the model's keys, and what kopt set for itself."""
    own = (*KEY_NAMES, "PYDANTIC_DISABLE_PLUGINS")
    return {name: value for name, value in os.environ.items() if name not in own}


def require_capture() -> Path:
    """The injection library, if this machine can use it."""
    if not has_driver():
        raise UnavailableError("No NVIDIA GPU was found, so the program cannot be captured. Use a machine with one.")
    if os.environ.get("CUDA_INJECTION64_PATH"):
        raise UnavailableError("CUDA_INJECTION64_PATH is already set, and CUDA loads only one such tool. Unset it.")
    return injection_library()


def recorder_variables(folder: str, only: Sequence[str], buffer_bytes: int, total_bytes: int) -> dict[str, str]:
    """The settings that injection/recorder.h reads. `total_bytes` is for floats, and again for all else."""
    return {
        "KOPT_CAPTURE_FOLDER": folder,
        "KOPT_CAPTURE_BUFFER_BYTES": str(buffer_bytes),
        "KOPT_CAPTURE_TOTAL_BYTES": str(total_bytes),
        "KOPT_CAPTURE_ONLY": "\n".join(only),
        "KOPT_CAPTURE_SKIPPED": "\n".join(LIBRARY_PREFIXES),
    }


class Injection(AbstractContextManager["Injection"]):
    """What one run of a program writes, if it has `variables` in its environment."""

    def __init__(self, only: Sequence[str] = (), buffer_bytes: int = DEFAULT_BUFFER_BYTES) -> None:
        library, self._started = require_capture(), time.time()
        self._draft = tempfile.TemporaryDirectory(dir=state_folder("captures"), prefix="draft-")
        self.variables = {"CUDA_INJECTION64_PATH": str(library)}
        self.variables |= recorder_variables(self._draft.name, only, buffer_bytes, max(_TOTAL_BYTES, 2 * buffer_bytes))

    def __exit__(self, *_: object) -> None:
        self._draft.cleanup()

    def journal(self) -> CaptureJournal:
        return read_journal(Path(self._draft.name))

    def keep(
        self, command: Sequence[str], folder: Path, failure: str | None = None, journal: CaptureJournal | None = None
    ) -> Recording:
        """Stores the capture, or an amended `journal` of it, as that of a command in `folder`."""
        journal = journal or self.journal()
        require_launches(journal, command[0], failure)
        where, *projects = _storable([str(each) for each in (folder, *_projects(command, folder))])
        fields: dict[str, Any] = {"folder": where, "projects": projects, "started": self._started}
        capture = Capture(command=_storable(command), kernels=journal.kernels, **fields)
        return Recording(capture, store_capture(capture, Path(self._draft.name)), failure, journal.errors)


def _projects(command: Sequence[str], folder: Path) -> list[Path]:
    """That of the working folder, and that of the script or else the program."""
    files = [word for word in command if word.endswith(".py")][:1] or [word for word in command[:1] if "/" in word]
    return list(dict.fromkeys(map(project_of, (folder, *((folder / file).resolve().parent for file in files)))))


def _storable(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(without_keys(os.fsencode(word).decode(errors="replace")) for word in words)


def _run(command: Sequence[str], environment: dict[str, str], keep_stdout: bool) -> str | None:
    try:
        process = subprocess.Popen(command, env=environment, stdout=None if keep_stdout else _STDERR)
    except OSError as error:
        raise InputError(f"`{command[0]}` cannot be run: {error.strerror}. Check that it runs by itself.") from None
    # Ctrl-C reaches the program from the terminal. It is the way to end a long run, so kopt stays to keep the record.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    ends = {each: signal.signal(each, lambda number, _: process.send_signal(number)) for each in _ENDING_SIGNALS}
    try:
        status = process.wait()
    finally:
        for number, handler in {signal.SIGINT: interrupt, **ends}.items():
            signal.signal(number, handler)
    return describe_exit(command[0], status)


def describe_exit(command: str, status: int) -> str | None:
    """None for success."""
    if status < 0:
        return f"`{command}` was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"`{command}` failed with exit status {status}" if status else None


def require_launches(journal: CaptureJournal, program: str, failure: str | None) -> None:
    if journal.kernels:
        return
    if journal.errors:
        raise UnavailableError(
            f"CUPTI would not watch `{program}` ({journal.errors[0]}). Turn off any other profiler in or around it."
        )
    if failure:
        raise InputError(f"{failure} before it launched a kernel. Make it run by itself first.")
    cause = "launched no kernel" if journal.processes else "never started CUDA, or cleared its environment first"
    raise InputError(f"`{program}` {cause}, so there is nothing to keep. Capture a command that uses the GPU.")


_SOURCES = Path(__file__).with_name("injection")
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
# A conda environment may bring a libstdc++ older than the compiler's, and the driver then ignores the library.
_OWN_RUNTIME = ("-static-libstdc++", "-Wl,--exclude-libs,ALL")


def injection_library() -> Path:
    headers, cupti = find_cupti()
    compiler = find_compiler("Capture")
    includes = [f"-I{folder}" for folder in (headers, *include_folders())]
    arguments = [*_FLAGS, *includes, str(_SOURCES / "injection.cpp"), str(cupti), f"-Wl,-rpath,{cupti.parent}", "-ldl"]
    key = digest(compiler.version, *arguments, *(path.read_bytes() for path in sorted(_SOURCES.iterdir())))
    target = state_folder("cache") / f"capture-{key}.so"
    if mark_used(target):
        return target
    for runtime in (_OWN_RUNTIME, ()):
        try:
            with drafted(target) as draft:
                compiler.run(*arguments, *runtime, "-o", draft)
            return target
        except BuildError as error:
            cause = first_error(str(error))
    raise UnavailableError(f"kopt cannot build its capture library: {cause}. It needs g++ 11 and CUPTI 13 or later.")


def find_cupti() -> tuple[Path, Path]:
    """The folder of its headers, and its library."""
    for root in (each for folder in include_folders() for each in (folder.parent, folder.parent / "extras" / "CUPTI")):
        libraries = sorted(root.glob("lib*/libcupti.so.13"))
        if libraries and (root / "include" / "cupti.h").is_file():
            return root / "include", libraries[0]
    raise UnavailableError(
        "Capture needs CUPTI 13, and none was found. Install `kopt-lsp[capture]`, or set CUDA_HOME to a toolkit."
    )
