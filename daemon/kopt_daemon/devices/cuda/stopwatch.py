"""Times launches with no host gaps, and with a cold or a warm L2."""

import ctypes
import statistics
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from kopt_daemon.core.finding import Ceilings
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.devices.cuda.backend import CudaBackend
from kopt_daemon.devices.cuda.calls import checked, event_timer

Step = Callable[[], None]

_ONE_THREAD = LaunchConfig(grid=(1, 1, 1), block=(1, 1, 1))
_HOLD_LIMIT_NS = 100_000_000
_BATCH = 32
"""Few enough launches that the driver's queue never fills while the stream is held."""
_IDLE_SECONDS = 0.5
_WAKE_SECONDS = 0.02


def _words(*values: int) -> list[bytes]:
    return [struct.pack("<Q", value) for value in values]


class Stopwatch:
    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend
        self._evictor = backend.allocate(max(backend.facts.l2_bytes * 5 // 2, 16 << 20))
        backend.memset(self._evictor.address, 0, self._evictor.size)
        self._sweep = LaunchConfig(grid=(backend.facts.multiprocessors * 8, 1, 1), block=(256, 1, 1))
        host = checked(driver.cuMemHostAlloc(4, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        self._released = ctypes.c_uint32.from_address(int(host))
        self._released_address = int(checked(driver.cuMemHostGetDevicePointer(host, 0)))
        self._events: list[tuple[Any, Any]] = [
            (checked(driver.cuEventCreate(0)), checked(driver.cuEventCreate(0))) for _ in range(_BATCH)
        ]
        self._elapsed = event_timer()
        self._last_busy = 0.0
        self._allocations: dict[tuple[int, ...], float] = {(): 0.0}

    def _read(self, address: int, size: int) -> None:
        start = address // 16 * 16
        arguments = _words(start, (address + size - start) // 16, self._evictor.address)
        self._backend.support.launch("kopt_flush", self._sweep, arguments)

    def _flush(self) -> None:
        self._read(self._evictor.address, self._evictor.size)

    def _warm(self, spans: Sequence[tuple[int, int]]) -> None:
        """More than L2 holds is left as the launch before left it."""
        if sum(size for _, size in spans) <= self._backend.facts.l2_bytes:
            for span in spans:
                self._read(*span)

    def _wake(self) -> None:
        """An idle card needs a moment of work to reach its running clocks."""
        started = time.monotonic()
        if started - self._last_busy > _IDLE_SECONDS:
            while time.monotonic() - started < _WAKE_SECONDS:
                self._flush()
                self._backend.synchronize()

    def time(self, launches: Sequence[tuple[Step, Step]], warm: Sequence[tuple[int, int]] = ()) -> list[float]:
        """Microseconds for each (reset, launch). Each kernel must have run once, or its loading would be timed.

        L2 is emptied before each launch, or else holds the `warm` addresses and sizes.
        """
        self._wake()
        driver.cuCtxResetPersistingL2Cache()  # Older cards have no such cache, and say so.
        microseconds: list[float] = []
        for first in range(0, len(launches), _BATCH):
            batch = list(zip(launches[first : first + _BATCH], self._events, strict=False))
            self._released.value = 0
            self._backend.support.launch("kopt_hold", _ONE_THREAD, _words(self._released_address, _HOLD_LIMIT_NS))
            try:
                for (reset, launch), (start, end) in batch:
                    reset()
                    self._warm(warm) if warm else self._flush()
                    checked(driver.cuEventRecord(start, 0))
                    launch()
                    checked(driver.cuEventRecord(end, 0))
            finally:
                self._released.value = 1
            self._backend.synchronize()
            microseconds += [1000 * self._elapsed(*events) for _, events in batch]
        self._last_busy = time.monotonic()
        return microseconds

    def allocation_us(self, sizes: tuple[int, ...]) -> float:
        """What the host takes to allocate and free these from a warm pool, which events do not see."""
        if sizes not in self._allocations:
            seconds = []
            for _ in range(_BATCH):
                started = time.perf_counter()
                for address in [checked(driver.cuMemAllocAsync(max(size, 1), 0)) for size in sizes]:
                    checked(driver.cuMemFreeAsync(address, 0))
                seconds.append(time.perf_counter() - started)
            self._backend.synchronize()
            self._allocations[sizes] = 1e6 * statistics.median(seconds)
        return self._allocations[sizes]

    def _median_seconds(self, kernel: str, geometry: LaunchConfig, arguments: list[bytes]) -> float:
        def launch() -> None:
            self._backend.support.launch(kernel, geometry, arguments)

        launch()
        return statistics.median(self.time([(lambda: None, launch)] * 9)) / 1e6

    def ceilings(self) -> Ceilings:
        size = min(512 << 20, self._backend.free_bytes() // 4) // 4096 * 4096
        region = self._backend.allocate(2 * size)
        try:
            grid = LaunchConfig(grid=(size // 4096, 1, 1), block=(256, 1, 1))
            copying = self._median_seconds("kopt_copy", grid, _words(region.address, region.address + size))
            steps = 4096
            arguments = [*_words(region.address), struct.pack("<i", steps), struct.pack("<f", 0.5)]
            computing = self._median_seconds("kopt_multiply_add", self._sweep, arguments)
        finally:
            region.close()
        return Ceilings(
            bytes_per_second=2 * size / copying,
            fp32_per_second=self._sweep.grid[0] * self._sweep.block[0] * steps * 16 * 2 / computing,
            launch_floor_us=self._median_seconds("kopt_empty", _ONE_THREAD, []) * 1e6,
        )
