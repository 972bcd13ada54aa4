"""A dry run: the kernel's program is built against the recording runtime and run in the sandbox, with no GPU.

The result is a capture that lacks times, and the contents of what kernels compute. It is cached by the saved host code,
so that editing a kernel, or typing anything, does not repeat it.
"""

import fcntl
import hashlib
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kopt_daemon.core.base import Frozen, digest
from kopt_daemon.core.cache import drafted, keep_text, mark_used
from kopt_daemon.core.confined import CommandEnding, ConfinedCommand, run_confined
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.known_keys import without_keys
from kopt_daemon.core.source import Project
from kopt_daemon.ptx.syntax import declared_variables
from kopt_daemon.ptx.variables import read_only_parameters
from kopt_daemon.source.declarations.declarators import DeclarationKind
from kopt_daemon.source.declarations.symbols import symbols_of
from kopt_daemon.source.preprocessing.makefile import readable_root
from kopt_daemon.toolchain.nvcc import ObjectFile
from kopt_daemon.workload.capture.recording import (
    describe_exit,
    read_journal,
    recorder_variables,
)
from kopt_daemon.workload.capture.store import Capture, CapturedKernel, Stored
from kopt_daemon.workload.recording.device_file import device_file
from kopt_daemon.workload.recording.program_build import PROGRAM, build_program, runtime_digest
from kopt_daemon.workload.recording.program_sources import HostProgram, program_of

SECONDS = 20.0
_RETRY_SECONDS = 60
_BUFFER_BYTES, _TOTAL_BYTES = 64 << 20, 512 << 20
"""runtime/program.cpp keeps no more of a buffer, and the files must fit in the cache."""


class DryRun(Frozen):
    capture: Capture
    ending: str = ""
    """Why a kernel that it lacks may be missing, as a clause."""
    files: tuple[str, ...] = ()
    timeouts: int = 0
    """How often in a row it has run out of time, which a busy machine can cause."""
    retry_at: float = 0.0

    def is_due_again(self, kernel: str) -> bool:
        has_kernel = any(kernel in each.symbol for each in self.capture.kernels)
        return bool(self.timeouts) and not has_kernel and time.time() >= self.retry_at

    @property
    def stored(self) -> Stored:
        """It is of the saved files, however long ago they were saved."""
        return Stored(_folder(), self.capture.model_copy(update={"started": time.time()}), is_dry=True)


def dry_run(path: str, project: Project, card: DeviceFacts, kernel: str = "") -> DryRun | None:
    """None if no program near the file launches its kernels. One that timed out before `kernel` is retried later."""
    if (program := program_of(Path(path).resolve(), project)) is None:
        return None
    key = digest(runtime_digest(), device_file(card, ()), str(program.folder), *program.command, *_inputs(program))
    # What keeps it from building may lie in a kernel.
    whole = digest(key, *(file.text for unit in program.units for file in unit.files))
    ran, unbuilt = (_folder() / f"{each}.json" for each in (key, whole))
    with ran.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each of a file's kernels asks at once.
        kept = _cached(ran) or _cached(unbuilt)
        if kept and not kept.is_due_again(kernel):
            return kept
        empty = Capture(command=program.command, folder=str(program.folder), projects=(), started=0, kernels=())
        try:
            made, file = _record(program, card, empty, kept.timeouts if kept else 0), ran
        except InputError as error:
            made, file = DryRun(capture=empty, ending=str(error)), unbuilt
        except UnavailableError as error:
            return DryRun(capture=empty, ending=str(error).removesuffix("."))  # The user may be about to fix that.
        keep_text(file, without_keys(made.model_dump_json()))
        return made


def _cached(file: Path) -> DryRun | None:
    with suppress(OSError, ValueError):
        kept = DryRun.model_validate_json(file.read_bytes())
        return kept if all(mark_used(each) for each in (file, *(_folder() / name for name in kept.files))) else None
    return None


def _folder() -> Path:
    return state_folder("cache", "dry-runs")


def _inputs(program: HostProgram) -> Iterator[str]:
    """The host code, the kernels' signatures, the flags, and the files that the command names."""
    for unit in program.units:
        yield from (unit.source.path, repr(unit.flags))
        for piece in symbols_of(unit).pieces:
            declared = piece.declaration
            if piece.kind is DeclarationKind.KERNEL and declared and declared.body:
                yield repr((declared.declarator.names, declared.declarator.template, declared.declarator.parameters))
            elif not (piece.is_function and "__device__" in piece.text and "__host__" not in piece.text):
                yield piece.fingerprint
    for word in program.command[1:]:
        with suppress(OSError):
            yield str((program.folder / word).stat().st_mtime_ns)


def _record(program: HostProgram, card: DeviceFacts, empty: Capture, timeouts: int) -> DryRun:
    with tempfile.TemporaryDirectory(prefix="kopt-") as temporary:
        scratch = Path(temporary)
        variables = _describe(build_program(program.units, card.arch, scratch), card, scratch)
        command = ConfinedCommand(
            words=(str(scratch / PROGRAM), *program.command[1:]),
            folder=str(program.folder),
            project=str(readable_root(program.folder)),
            scratch=temporary,
            seconds=SECONDS,
            variables=variables | recorder_variables(temporary, (), _BUFFER_BYTES, _TOTAL_BYTES),
        )
        ended = run_confined(command)
        ending = _ending(ended, scratch, program)
        kernels = tuple(map(_best_known, read_journal(scratch).kernels))
        manifest = empty.model_copy(update={"kernels": kernels}).model_dump_json()
        # Named by their contents, so that a plan's fingerprint outlasts an edit that changes none of them.
        names = {each.name: _keep(each) for each in scratch.glob("*.bin") if f'"{each.name}"' in manifest}
    for old, new in names.items():
        manifest = manifest.replace(f'"{old}"', f'"{new}"')
    run = DryRun(capture=Capture.model_validate_json(manifest), ending=ending, files=tuple(set(names.values())))
    later = {"timeouts": timeouts + 1, "retry_at": time.time() + _RETRY_SECONDS * 4**timeouts}
    return run.model_copy(update=later) if ended.status is None else run


def _best_known(kernel: CapturedKernel) -> CapturedKernel:
    """Of launches as large as the heaviest, the one with the most known contents comes first."""
    alike = (each for each in kernel.recorded if each.geometry == kernel.recorded[0].geometry)
    best = max(alike, key=lambda launch: sum(bool(each.saved) for each in launch.buffers), default=None)
    return kernel.model_copy(update={"launch": best, "others": tuple(a for a in kernel.recorded if a is not best)})


def _describe(objects: list[ObjectFile], card: DeviceFacts, scratch: Path) -> dict[str, str]:
    """Writes what runtime/program.cpp needs to know, and returns the variables that tell it where."""
    described, initial = device_file(card, ((each.ptx, each.log) for each in objects)), scratch / "initial"
    (scratch / "device").write_text(described, encoding="utf-8")
    initial.mkdir()
    for variable in (each for built in objects for each in declared_variables(built.ptx) if each.contents):
        with suppress(OSError):  # A name that is too long for a file is a library's.
            (initial / variable.name).write_bytes(variable.contents)
    kernels = {line.partition(" ")[0] for line in described.splitlines()[1:]}
    found = (each for built in objects for each in read_only_parameters(built.ptx).items())
    (scratch / "read-only").write_text("".join(f"{name} {place}\n" for name, places in found for place in places))
    places = {"KOPT_DEVICE": "device", "KOPT_INITIAL_VALUES": initial.name, "KOPT_READ_ONLY": "read-only"}
    return {name: str(scratch / place) for name, place in places.items()} | {"KOPT_KERNELS": str(len(kernels))}


def _ending(ending: CommandEnding, scratch: Path, program: HostProgram) -> str:
    if ending.status is None:
        return f"it was stopped after {SECONDS:.0f} s"
    if ending.status == -signal.SIGALRM:
        return "it launched every kernel that it builds"
    last = ending.output.replace(str(scratch / PROGRAM), program.command[0]).strip().rpartition("\n")[2][:160]
    printed = f", after printing `{last}`" if last else ""
    return (describe_exit(program.command[0], ending.status) or "it ended") + printed


def _keep(file: Path) -> str:
    with file.open("rb") as contents:
        name = hashlib.file_digest(contents, "sha256").hexdigest()[:32] + ".bin"
    if not mark_used(_folder() / name):
        with drafted(_folder() / name) as draft:
            shutil.move(file, draft)
    return name
