"""Calls a candidate's host code in a confined process: see runtime/steps.cpp."""

import os
import select
import signal
import struct
import subprocess
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import IntEnum
from typing import NamedTuple

from kopt_daemon.core.build import CompileFailure, Operator
from kopt_daemon.core.cache import Recent
from kopt_daemon.core.errors import InputError, KilledError, UnavailableError
from kopt_daemon.workload.recording.device_file import device_file
from kopt_daemon.workload.recording.host_build import build_host_code, instance_of, recorder

_PATIENCE_SECONDS = 10
"""The recorder itself stops a loop. This is for code that waits."""
_MOST_REPLY_BYTES = 1 << 24
_Reply = IntEnum("_Reply", "RECORDED FAILED UNCONFINED", start=0)


class HostTrace(NamedTuple):
    rounds_floats: bool
    decisions: int
    """A key for how each comparison came out."""
    probes: frozenset[int]
    constants: frozenset[float]
    """What it compared with."""
    calls: tuple[int, ...]


class HostProcess:
    """Threads may share it. The process starts with the first call, and again after one that failed."""

    def __init__(self, operator: Operator) -> None:
        library = build_host_code(operator.host)
        if isinstance(library, CompileFailure):
            raise UnavailableError(f"This machine cannot build the candidate's host code: {library.message}")
        self._library, self._lock = library, threading.Lock()
        # What nvcc builds registers its own kernels.
        binaries = [library.kernels] if library.kernels else list(operator.binaries.values())[:1]
        self._device = device_file(operator.card, ((each.ptx, each.log) for each in binaries), operator.claimed_arch)
        stubs = {} if library.kernels else {instance_of(name): at for name, at in library.functions.items()}
        known = (name for name in operator.binaries if name in stubs)
        self._stubs = [part for name in known for part in (str(stubs[name]), operator.binaries[name].entry)]
        self._process: subprocess.Popen[bytes] | None = None
        self.keeps_state = False
        """Whether any call has written to a variable."""

    def call(self, stream: int, words: Sequence[int], *, is_later: bool = False) -> HostTrace:
        """As in a program that has just started, or one that has made all earlier calls for which `is_later` held.

        Raises `InputError`, with a clause, if the code fails.
        """
        request = struct.pack(f"{len(words) + 3}Q", len(words) + 2, is_later, stream, *(each % 2**64 for each in words))
        with self._lock:
            self._process = process = self._process or self._start()
            try:
                reply = _exchange(process, request)
            except BaseException:
                self._process = None
                _end(process)
                raise
        writes, rounds, decisions, probes, constants, *rest = struct.unpack(f"{len(reply) // 8}Q", reply)
        compared = frozenset(struct.unpack_from(f"{constants}d", reply, 8 * (5 + probes)))
        self.keeps_state |= bool(writes)
        calls = tuple(rest[probes + constants :])
        return HostTrace(bool(rounds), decisions, frozenset(rest[:probes]), compared, calls)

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
        raise UnavailableError(f"This system cannot confine a candidate's host code (seccomp: {reply.decode()}).")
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
    return _processes.get(operator.key) or _processes.keep(operator.key, HostProcess(operator))
