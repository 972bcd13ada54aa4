"""Looks for a GPU candidate's shared-memory races on the CPU device, where racecheck cannot run."""

import time
from collections.abc import Sequence

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import KilledError, UnavailableError
from kopt_daemon.core.outcome import Check
from kopt_daemon.core.wording import counted
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.targets.cuda.coverage.measuring import Compiler
from kopt_daemon.targets.cuda.runner.client import KernelTimeoutError, RunnerClient
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import ShapeSearch

_NAME = "races on the CPU device"
_USUAL, _USUAL_SECONDS = 2, 30.0
"""A verdict needs one of the first cases, which have ordinary sizes."""
_FURTHER_SECONDS = 10.0


class RaceEmulator:
    """Its runner starts on first use."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._runner = compiler, RunnerClient("cpu")

    async def close(self) -> None:
        await self._runner.close()

    async def search(self, build: Build) -> ShapeSearch:
        """For running a GPU's original on the CPU device."""
        if build.binary.library or (emulated := await self._compiler(build.program, "cpu")) is None:
            raise UnavailableError(f"The CPU device cannot run `{build.instance}`.")
        await self._runner.start()
        return ShapeSearch(self._runner, build.model_copy(update={"emulated": emulated}))

    async def check(self, original: Build, candidate: Build, cases: Sequence[tuple[Case, Case]]) -> Check:
        """`cases` holds each under the original's geometry and the candidate's. As in any trial on the CPU device,
        one at which the original faults too is left out."""
        pairs = [*cases[:_USUAL], *sorted(cases[_USUAL:], key=lambda pair: pair[0].launch.size)]
        clean, why, until = 0, "", 0.0
        for index, (before, after) in enumerate(pairs):
            if index == _USUAL:
                until = time.monotonic() + _FURTHER_SECONDS
            if index >= _USUAL and (not clean or time.monotonic() > until):
                break
            seconds = _USUAL_SECONDS if index < _USUAL else _FURTHER_SECONDS
            try:
                if (fault := await self._fault(original, candidate, after, seconds)) is None:
                    clean += 1
                elif await self._fault(original, original, before, seconds) is None:
                    return Check(name=_NAME, status="failed", detail=f"at {after}: {fault}")
                else:
                    why = f"the original fails there too, which hides any new race: {fault}"
            except KilledError:
                raise
            except (UnavailableError, KernelTimeoutError, MemoryError) as error:
                why = str(error).removesuffix(".") or "it has too little memory"
        if not clean:
            return Check(name=_NAME, status="not run", detail=why)
        return Check(name=_NAME, status="passed", detail=f"{counted(clean, 'case')}, in place of racecheck")

    async def _fault(self, original: Build, build: Build, case: Case, seconds: float) -> KernelFaultError | None:
        """Runs either build's code alone, under the original's plan."""
        emulated = await self._compiler(build.program, "cpu")
        await self._runner.start()
        search = ShapeSearch(self._runner, original.model_copy(update={"emulated": emulated}))
        try:
            await search.observe(case.changed(guard="start"), seconds)
        except KernelTimeoutError:
            raise
        except KernelFaultError as fault:
            return fault
        return None
