"""The gate's handle on a runner process, which it replaces after a fault or a hang."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar, cast

from kopt_daemon.core.build import Binary
from kopt_daemon.core.errors import UnavailableError
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.child import Batch, Call, Child, ChildDiedError, ChildKilledError
from kopt_daemon.devices.device_lock import GpuLease
from kopt_daemon.targets.cuda.runner.messages import Oracle, RunnerInfo, differs
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.workload.setup_inputs import SetupInputs

P = ParamSpec("P")
R = TypeVar("R")

_SETUP_SECONDS = 180.0


class KernelTimeoutError(KernelFaultError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"it did not finish in {seconds:.0f} s: it hangs, or is far too slow", fatal=True)


@dataclass(frozen=True)
class Original:
    binary: Binary
    oracle: Oracle = field(default_factory=Oracle)
    promoted: Binary | None = None


class RunnerClient:
    """One caller at a time. A new process gets the current original and candidate again by itself."""

    info: RunnerInfo

    def __init__(self, device: str) -> None:
        self._device = device
        self.setup_inputs = SetupInputs()
        self._child: Child | None = None
        self._starting: asyncio.Task[None] | None = None
        self._original: Original | None = None
        self._candidate: Binary | None = None
        self._original_loaded = self._candidate_loaded = self._with_torch = False
        self._foreseen: Sequence[Call] = ()
        self._lease: GpuLease | None = None

    @contextmanager
    def leasing(self, uuid: str) -> Iterator[None]:
        """For one job on a GPU. Each call then takes the card, which other daemons may use in the longer pauses."""
        with GpuLease(uuid, lambda: self.is_ahead) as self._lease:
            try:
                yield
            finally:
                self._lease = None

    def holding_card(self) -> AbstractAsyncContextManager[None]:
        """For work that no other daemon may interrupt, or that uses the card by another process."""
        return self._lease.held() if self._lease else nullcontext()

    def use_original(self, original: Original) -> None:
        if original is not self._original:
            self._original, self._original_loaded = original, False
        if original.oracle.reference and not self._with_torch:
            self._with_torch = True
            if self._child:
                self._child.kill()

    def use_candidate(self, candidate: Binary | None) -> None:
        """Always loads afresh, so that no `__device__` variable outlives a trial."""
        self._candidate, self._candidate_loaded = candidate, False

    @property
    def is_ahead(self) -> bool:
        return self._child is not None and self._child.is_ahead

    def foresee(self, calls: Sequence[Call]) -> None:
        """The next calls, which the runner then makes without a pause. An error or a difference drops the rest."""
        self._foreseen = calls

    async def start(self) -> Child:
        if self._starting is None and not (self._child and self._child.alive):
            self._starting = asyncio.create_task(self._replace())
        if starting := self._starting:
            try:
                await asyncio.shield(starting)
            finally:
                if starting.done():
                    self._starting = None
        assert self._child
        return self._child

    async def _replace(self) -> None:
        if self._child:
            await self._child.close()
        modules = ["kopt_daemon.targets.cuda.runner.reference"] if self._with_torch else []
        self._child = child = await Child.start("kopt_daemon.targets.cuda.runner.main", self._device, *modules)
        self._original_loaded = self._candidate_loaded = False
        try:
            self.info = await child.call(RunnerServer.describe, seconds=_SETUP_SECONDS)
        except (TimeoutError, ChildDiedError, KernelFaultError, MemoryError) as error:
            await child.close()
            raise UnavailableError(
                f"The runner for device {self._device} did not start ({error!r}). Run `kopt doctor`."
            ) from error
        except BaseException:
            self._with_torch = False
            await child.close()
            raise

    async def call(
        self, seconds: float, method: Callable[Concatenate[RunnerServer, P], R], *arguments: P.args, **_: P.kwargs
    ) -> R:
        """Raises `KernelFaultError` if a kernel faults, crashes the process, or outlasts `seconds`."""
        foreseen, self._foreseen = self._foreseen, ()
        if self._child and self._child.vanished:
            raise ChildKilledError  # A new one would lack the case that this job has set up.
        child = await self.start()
        async with self.holding_card():
            return cast(R, await self._call(child, seconds, (method, arguments), foreseen))

    async def _call(self, child: Child, seconds: float, call: Call, foreseen: Sequence[Call]) -> object:
        try:
            if self._original and not self._original_loaded:
                parts = (self._original.binary, self._original.oracle, self._original.promoted)
                await child.call(RunnerServer.set_original, *parts, seconds=_SETUP_SECONDS)
                self._original_loaded = True
            if self._candidate and not self._candidate_loaded:
                await child.call(RunnerServer.set_candidate, self._candidate, seconds=_SETUP_SECONDS)
                self._candidate_loaded = True
            if foreseen:
                child.send_ahead(Batch(foreseen, differs))
            return await child.call(call[0], *call[1], seconds=seconds)
        except TimeoutError:
            fault: KernelFaultError = KernelTimeoutError(seconds)
        except ChildDiedError as death:
            fault = KernelFaultError(f"it crashed the runner ({death})", fatal=True)
        except KernelFaultError as reported:
            fault = reported
        if fault.fatal:
            child.kill()
            self._starting = asyncio.create_task(self._replace())
        raise fault

    async def close(self) -> None:
        await self.setup_inputs.close()
        if starting := self._starting:
            self._starting = None
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        if self._child:
            await self._child.close()
