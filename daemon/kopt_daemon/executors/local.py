"""The devices of this machine, opened on demand and freed when idle."""

import asyncio
import re
import time
from pathlib import Path

from kopt_daemon.executors import jobs
from kopt_daemon.executors.base import Executor
from kopt_daemon.executors.device import DeviceExecutor
from kopt_daemon.executors.turns import Priority
from kopt_daemon.executors.workers import Workers
from kopt_daemon.model.device import CPU
from kopt_daemon.model.errors import InputError, KoptError, UnavailableError
from kopt_daemon.trial.rig import Rig

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
_NO_GPU = "No NVIDIA GPU was found, so nothing can be timed. Use a machine with one; check and compare work without."
_CPU_CHOSEN = "The CPU device verifies but measures no latency. Choose a GPU with --device."
_IDLE_SECONDS = 300.0


class LocalExecutors:
    def __init__(self) -> None:
        self._workers = Workers()
        self._executors: dict[str, DeviceExecutor] = {}
        self._opening = asyncio.Lock()
        self._last_used = time.monotonic()
        self._janitor: asyncio.Task[None] | None = None

    async def get(self, device: str) -> Executor:
        """`device` is `auto`, `cpu`, or GPU indices, of which the first is used."""
        if not re.fullmatch(r"auto|cpu|\d{1,4}(,\d{1,4})*", device):
            raise InputError(f"The device `{device}` is not understood. Use auto, cpu, or a GPU's index such as 0.")
        self._last_used = time.monotonic()
        self._janitor = self._janitor or asyncio.create_task(self._free_when_idle())
        async with self._opening:
            return await self._open(device.partition(",")[0])

    async def _open(self, device: str) -> DeviceExecutor:
        if device not in self._executors:
            if device == "auto":
                try:
                    self._executors[device] = await self._open("0")
                except KoptError as error:
                    self._executors[device] = self._cpu(str(error))
            else:
                self._executors[device] = self._cpu(_CPU_CHOSEN) if device == "cpu" else await self._gpu(device)
        return self._executors[device]

    def _cpu(self, untimed_reason: str) -> DeviceExecutor:
        return DeviceExecutor(CPU, Rig("cpu"), self._workers, untimed_reason)

    async def _gpu(self, index: str) -> DeviceExecutor:
        if not any(Path(file).exists() for file in _DRIVER_FILES):
            raise UnavailableError(_NO_GPU)
        rig = Rig(index)
        try:
            toolkit, _ = await asyncio.gather(
                self._workers.run(Priority.INTERACTIVE, jobs.toolkit_version), rig.start()
            )
        except BaseException:
            await rig.close()
            raise
        return DeviceExecutor(rig.greeting.facts.model_copy(update={"toolkit": toolkit}), rig, self._workers)

    async def _free_when_idle(self) -> None:
        while (left := max(self._last_used, self._workers.last_used) + _IDLE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._janitor = None
        await self._rest()
        # A GPU that could not be opened may be free by now.
        self._executors.pop("auto", None)

    async def _rest(self) -> None:
        await asyncio.gather(self._workers.close_idle(), *(executor.rest() for executor in self._executors.values()))

    async def close(self) -> None:
        if self._janitor:
            self._janitor.cancel()
        await self._rest()
