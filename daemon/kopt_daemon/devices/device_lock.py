"""Gives one job at a time the use of a device: within a daemon by priority, and between daemons by a file lock."""

import asyncio
import fcntl
import heapq
import itertools
import os
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Self

_POLL_SECONDS = 0.005
_IDLE_SECONDS = 0.06


class Priority(IntEnum):
    INTERACTIVE = 0
    VERDICT = 1
    SEARCH = 2


class PriorityLock:
    """A semaphore whose most urgent waiter goes first."""

    def __init__(self, slots: int) -> None:
        self._slots = self._free = slots
        self._waiting: list[tuple[Priority, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @property
    def demand(self) -> int:
        """How many hold a slot or wait for one."""
        return self._slots - self._free + len(self._waiting)

    @asynccontextmanager
    async def take(self, priority: Priority) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            granted = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (priority, next(self._arrivals), granted))
            try:
                await granted
            except asyncio.CancelledError:
                if not granted.cancelled():
                    self._release()
                raise
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        while self._waiting:
            granted = heapq.heappop(self._waiting)[2]
            if not granted.done():
                granted.set_result(None)
                return
        self._free += 1


class GpuLease:
    """One job's hold on a GPU, against every other daemon on this machine, whatever its user or its KOPT_HOME.

    The job gives the card up once it has left it idle for a moment, as when it compiles or traces, and gets it back
    ahead of jobs that have not begun. `is_busy` tells of work that goes on outside `held`.
    """

    def __init__(self, uuid: str, is_busy: Callable[[], bool] = lambda: False) -> None:
        self._uuid, self._is_busy = uuid, is_busy
        self._users, self._last_used = 0, 0.0
        self._is_held = self._has_begun = False
        self._mutex, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._card, self._resuming = (
                stack.enter_context(_lock_file(f"kopt-{self._uuid}.{suffix}")) for suffix in ("lock", "resuming")
            )
            # A thread, since the work that leaves the card idle may be blocking the event loop.
            watcher = threading.Thread(target=self._release_when_idle, daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(self._ended.set)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """May be nested."""
        with self._mutex:
            self._users += 1
        try:
            if not self._is_held:
                await (self._resume() if self._has_begun else self._begin())
                self._is_held = self._has_begun = True
            yield
        finally:
            with self._mutex:
                self._users, self._last_used = self._users - 1, time.monotonic()

    async def _begin(self) -> None:
        while True:
            if _try_lock(self._resuming, fcntl.LOCK_EX):
                fcntl.flock(self._resuming, fcntl.LOCK_UN)
                if _try_lock(self._card, fcntl.LOCK_EX):
                    return
            await asyncio.sleep(_POLL_SECONDS)

    async def _resume(self) -> None:
        try:
            while not _try_lock(self._card, fcntl.LOCK_EX):
                _try_lock(self._resuming, fcntl.LOCK_SH)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            fcntl.flock(self._resuming, fcntl.LOCK_UN)

    def _release_when_idle(self) -> None:
        while not self._ended.wait(_IDLE_SECONDS / 4):
            with self._mutex:
                is_idle = not self._users and time.monotonic() > self._last_used + _IDLE_SECONDS
                if self._is_held and is_idle and not self._is_busy():
                    self._is_held = False
                    fcntl.flock(self._card, fcntl.LOCK_UN)


@asynccontextmanager
async def lock_gpu(uuid: str) -> AsyncIterator[None]:
    """Holds a GPU for the whole block."""
    with GpuLease(uuid) as lease:
        async with lease.held():
            yield


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _lock_file(name: str) -> Iterator[int]:
    # Not TMPDIR, which batch systems set for each job.
    folders = (os.environ.get("KOPT_LOCK_DIR", ""), "/tmp")
    folder = next((each for each in folders if os.access(each, os.W_OK)), None) or tempfile.gettempdir()
    path = Path(folder, name)
    # NFS locks only a file that is open for writing. Another user's is not, which a local disk allows.
    is_readonly = os.path.lexists(path) and not os.access(path, os.W_OK)
    flags = (os.O_RDONLY if is_readonly else os.O_RDWR) | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        # Linux refuses O_CREAT on another user's file in a shared folder, even one that exists.
        descriptor = os.open(path, flags)
    except FileNotFoundError:
        descriptor = os.open(path, flags | os.O_CREAT)
        os.fchmod(descriptor, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
