"""Calls host code in a confined process: see runtime/steps.cpp."""

import os
import select
import signal
import struct
import subprocess
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from kopt_daemon.core.build import CompileFailure, Operator
from kopt_daemon.core.cache import Recent
from kopt_daemon.core.errors import InputError, KilledError, UnavailableError
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.workload.recording.device_file import device_file
from kopt_daemon.workload.recording.host_build import HostLibrary, build_host_code, instance_of, recorder

_PATIENCE_SECONDS = 10
"""The recorder itself stops a loop. This is for code that waits."""
_MOST_REPLY_BYTES = 1 << 24
_Reply = IntEnum("_Reply", "RECORDED FAILED UNCONFINED", start=0)


class HostTrace(NamedTuple):
    rounds_floats: bool
    decisions: int
    """A key for how each comparison came out."""
    operands: int
    """A key for all that it compared."""
    probes: frozenset[int]
    constants: frozenset[float]
    """What it compared with."""
    calls: tuple[int, ...]


class CallMode(IntEnum):
    FIRST = 0
    """As in a program that has just started."""
    LATER = 1
    """As in one that has made all earlier calls of this mode."""
    ORIGINAL = 2
    """As `FIRST`, but the code may keep state and set any attribute of a launch."""


CallKind = IntEnum("CallKind", "LAUNCH ALLOCATE FREE SET COPY FAIL")
_CALL_WORDS: dict[int, int] = {CallKind.ALLOCATE: 2, CallKind.FREE: 1, CallKind.SET: 3, CallKind.COPY: 3}


class RecordedLaunch(NamedTuple):
    stream: int
    symbol: str
    geometry: LaunchConfig
    overlaps: bool
    opt_in: int
    arguments: tuple[bytes, ...]


class MemoryCall(NamedTuple):
    stream: int
    kind: int
    words: tuple[int, ...]


def recorded_calls(calls: Sequence[int]) -> Iterator[RecordedLaunch | MemoryCall]:
    words = iter(calls)

    def take(count: int) -> tuple[int, ...]:
        if len(taken := tuple(islice(words, count))) < count:
            raise InputError("it writes to memory that is not its own")
        return taken

    def take_bytes() -> bytes:
        (size,) = take(1)
        return b"".join(word.to_bytes(8, "little") for word in take(-(-size // 8)))[:size]

    for kind in words:
        (stream,) = take(1)
        if kind == CallKind.FAIL:
            raise InputError(take_bytes().decode(errors="replace")[:300])
        if kind != CallKind.LAUNCH:
            yield MemoryCall(stream, kind, take(_CALL_WORDS.get(kind, len(calls))))
            continue
        *sizes, shared, is_cooperative, overlaps, opt_in, count = take(14)
        attributes = {"cluster": sizes[6:] if sizes[6] else None, "cooperative": bool(is_cooperative)}
        geometry = LaunchConfig.model_validate(
            {"grid": sizes[:3], "block": sizes[3:6], "shared_bytes": shared, "attributes": attributes}
        )
        symbol, *arguments = (take_bytes() for _ in range(count + 1))
        yield RecordedLaunch(stream, symbol.decode(errors="replace"), geometry, bool(overlaps), opt_in, (*arguments,))


class HostProcess:
    """Threads may share it. The process starts with the first call, and again after one that failed."""

    def __init__(self, library: HostLibrary, device: str, stubs: Mapping[str, int]) -> None:
        """`stubs` has the offset of each kernel that the library does not register by itself."""
        self._library, self._device, self._lock = library, device, threading.Lock()
        self._stubs = [part for symbol, offset in stubs.items() for part in (str(offset), symbol)]
        self._process: subprocess.Popen[bytes] | None = None
        self.keeps_state = False
        """Whether any call has written to a variable."""

    def call(self, stream: int, words: Sequence[int], mode: CallMode = CallMode.FIRST) -> HostTrace:
        """Raises `InputError`, with a clause, if the code fails."""
        request = struct.pack(f"{len(words) + 3}Q", len(words) + 2, mode, stream, *(each % 2**64 for each in words))
        with self._lock:
            self._process = process = self._process or self._start()
            try:
                reply = _exchange(process, request)
            except BaseException:
                self._process = None
                _end(process)
                raise
        writes, rounds, decisions, operands, probes, constants, *rest = struct.unpack(f"{len(reply) // 8}Q", reply)
        compared = frozenset(struct.unpack_from(f"{constants}d", reply, 8 * (6 + probes)))
        self.keeps_state |= bool(writes)
        calls = tuple(rest[probes + constants :])
        return HostTrace(bool(rounds), decisions, operands, frozenset(rest[:probes]), compared, calls)

    def _start(self) -> subprocess.Popen[bytes]:
        with ExitStack() as files:
            image, device = (files.enter_context(os.fdopen(os.memfd_create("kopt"), "wb", 0)) for _ in range(2))
            image.write(self._library.image)
            device.write(self._device.encode())
            paths = [f"/proc/self/fd/{each.fileno()}" for each in (image, device)]
            process = subprocess.Popen(
                [recorder(), paths[0], *self._stubs],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"KOPT_DEVICE": paths[1], "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                pass_fds=(image.fileno(), device.fileno()),
                process_group=0,
            )
        weakref.finalize(self, _end, process)
        return process


def _exchange(process: subprocess.Popen[bytes], request: bytes) -> bytes:
    assert process.stdin
    with suppress(BrokenPipeError):  # Its last reply says why.
        process.stdin.write(request)
    kind, size = struct.unpack("2Q", _receive(process, 16))
    reply = _receive(process, min(size, _MOST_REPLY_BYTES))
    if kind == _Reply.UNCONFINED:
        raise UnavailableError(f"This system cannot confine host code (seccomp: {reply.decode()}).")
    if kind != _Reply.RECORDED:
        raise InputError(reply.decode(errors="replace")[:300])
    return reply


def _receive(process: subprocess.Popen[bytes], size: int) -> bytes:
    assert process.stdout
    data, waiting = b"", select.poll()
    waiting.register(process.stdout, select.POLLIN)
    while len(data) < size:
        if not waiting.poll(1000 * _PATIENCE_SECONDS):
            raise InputError(f"it was still running after {_PATIENCE_SECONDS} s")
        if not (more := process.stdout.read(size - len(data))):
            if process.wait() == -signal.SIGKILL:
                raise KilledError("The recorder of host code was killed, as happens when memory is short. Free some.")
            raise InputError("it ends the program")
        data += more
    return data


def _end(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


_processes: Recent[HostProcess] = Recent(16)


def process_of(operator: Operator) -> HostProcess:
    if known := _processes.get(operator.key):
        return known
    library = build_host_code(operator.host)
    if isinstance(library, CompileFailure):
        raise UnavailableError(f"This machine cannot build the candidate's host code: {library.message}")
    # What nvcc builds registers its own kernels.
    binaries = [library.kernels] if library.kernels else list(operator.binaries.values())[:1]
    device = device_file(operator.card, ((each.ptx, each.log) for each in binaries), operator.claimed_arch)
    offsets = {} if library.kernels else {instance_of(name): at for name, at in library.functions.items()}
    stubs = {binary.entry: offsets[name] for name, binary in operator.binaries.items() if name in offsets}
    return _processes.keep(operator.key, HostProcess(library, device, stubs))
