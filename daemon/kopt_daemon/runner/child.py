"""Calls functions in a child process that can be killed at any moment, and that dies with its parent."""

import asyncio
import ctypes
import importlib
import io
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

from kopt_daemon.model.base import Frozen
from kopt_daemon.model.errors import KoptError
from kopt_daemon.model.home import child_environment
from kopt_daemon.runner.backend import KernelFaultError

_GRACE_SECONDS = 0.3
_PR_SET_PDEATHSIG = 1
_EXPECTED_ERRORS = (KoptError, KernelFaultError, MemoryError)


class ChildDiedError(Exception):
    pass


class ChildKilledError(Exception):
    """Someone else killed it: a person, or the system when short of memory. That says nothing of its job."""


class _DataOnly(pickle.Unpickler):
    """A child may have run untrusted code, so its replies can build kopt's data and nothing else."""

    def find_class(self, module: str, name: str) -> type:
        if module == "builtins" or module.startswith(("kopt_daemon.model.", "kopt_daemon.runner.")):
            found = getattr(importlib.import_module(module), name, None)
            if isinstance(found, type) and issubclass(found, (Frozen, Enum, *_EXPECTED_ERRORS)):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not data")


def load_data(pickled: bytes) -> Any:
    """Raises `pickle.UnpicklingError` for anything but plain values, kopt's models and its errors."""
    return _DataOnly(io.BytesIO(pickled)).load()


def frame(value: object) -> bytes:
    data = pickle.dumps(value)
    return len(data).to_bytes(4, "little") + data


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working folder's files from shadowing kopt's modules.
    return [sys.executable, "-P", "-m", module, *arguments]


class Child:
    """The parent's side. One call at a time."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._killed = False

    @classmethod
    async def start(cls, module: str, *arguments: str) -> "Child":
        pipe = asyncio.subprocess.PIPE
        environment = child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        return cls(
            await asyncio.create_subprocess_exec(
                *python_command(module, *arguments), stdin=pipe, stdout=pipe, env=environment, process_group=0
            )
        )

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.returncode is None

    @property
    def vanished(self) -> bool:
        """It ended between two calls, and not by `kill`."""
        return not self._killed and self._process.returncode is not None

    async def call(self, function: Callable[..., Any], *arguments: object, seconds: float) -> Any:
        """Kills the child on a time-out, and on a cancellation unless the answer is about to come."""
        exchange = asyncio.ensure_future(self._exchange(frame((function, arguments))))
        try:
            await asyncio.wait([exchange], timeout=seconds)
        except asyncio.CancelledError:
            await asyncio.wait([exchange], timeout=_GRACE_SECONDS)
            raise
        finally:
            finished = exchange.done()
            if not finished or exchange.result() is None:
                exchange.cancel()
                self.kill()
        if not finished:
            raise TimeoutError
        if (reply := exchange.result()) is None:
            status = await self._process.wait()
            if -status in (signal.SIGKILL, signal.SIGTERM):
                raise ChildKilledError
            raise ChildDiedError(signal.strsignal(-status) if status < 0 else f"exit status {status}")
        result, error = reply
        if error:
            raise error
        return result

    async def _exchange(self, request: bytes) -> tuple[Any, Exception | None] | None:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            requests.write(request)
            await requests.drain()
            data = await replies.readexactly(int.from_bytes(await replies.readexactly(4), "little"))
            result, error = load_data(data)
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            return None
        return result, error

    def kill(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._killed = True

    async def close(self) -> None:
        self.kill()
        await self._process.communicate()


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(invoke: Callable[..., object]) -> None:
    """The child's side: answers each request with `invoke(function, *arguments)` until the parent goes."""
    die_with_parent()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A kernel's printf must not reach the replies.
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    while header := requests.read(4):
        result: object = None
        error: Exception | None = None
        try:
            function, arguments = pickle.loads(requests.read(int.from_bytes(header, "little")))
            result = invoke(function, *arguments)
        except _EXPECTED_ERRORS as expected:
            error = expected
        except Exception as unexpected:
            traceback.print_exc()
            error = KoptError(f"kopt failed inside: {unexpected!r}. Please report it, with the daemon's log.")
        replies.write(frame((result, error)))
        replies.flush()
