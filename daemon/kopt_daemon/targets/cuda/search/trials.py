"""The trials of a CUDA kernel."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Build, CompiledKernel
from kopt_daemon.core.errors import InputError, KilledError, KoptError, UnavailableError
from kopt_daemon.core.launch import LaunchConfig
from kopt_daemon.core.outcome import GateOptions, Outcome
from kopt_daemon.core.run import Version
from kopt_daemon.core.shape import Shape
from kopt_daemon.core.source import Source
from kopt_daemon.devices.concurrency import gather_or_cancel
from kopt_daemon.devices.executor import Executor
from kopt_daemon.search.journal import Journal, gain
from kopt_daemon.search.trials import Origin, Trials, retry_after_pause
from kopt_daemon.search.tuner.constants import set_at, value_places
from kopt_daemon.source.edits.rewrite import add_shared_opt_in
from kopt_daemon.targets.cuda.operators import without_lines
from kopt_daemon.targets.cuda.search.shared_formulas import bypassed_formula
from kopt_daemon.workload.binding import geometry_of, launcher_of
from kopt_daemon.workload.launch_range import LaunchRange, RefusedShape
from kopt_daemon.workload.refusals import Limit, refusal
from kopt_daemon.workload.shapes import ShapeSpace


class KernelTrials(Trials[CompiledKernel]):
    """Also the `SweepTarget`."""

    def __init__(self, original: CompiledKernel, executor: Executor, journal: Journal) -> None:
        super().__init__(original.source, original.project, executor, journal)
        self.original = original
        # The CPU device may have no timed shape, yet launches still need one to be told apart.
        any_shape = dict.fromkeys(original.builds[0].plan.dimensions, 64)
        self.shapes = [timed.shape for timed in journal.shapes] or [any_shape]
        self._builds[original.source] = original
        self._timed = original
        """With the builds that a variant is first screened on. A template may have dozens, and one is timed."""
        if executor.facts.is_gpu and not original.builds[0].plan.is_optional:
            self._timed = original.model_copy(update={"builds": original.builds[:1]})
        self._timed_builds: dict[Source, CompiledKernel | Outcome] = {}
        self._leading_gain, self._leading = 1.0, asyncio.Lock()
        self._by_binary = {self._identity(original): 0}

    async def screen(self, source: Source, origin: Origin, deadline: float = math.inf) -> Version | None:
        """Also skips variants that do not fit the GPU, or that compile to the same code as an earlier one."""
        if known := self.journal.find(source):
            return known
        try:
            async with asyncio.timeout(None if math.isinf(deadline) else deadline - time.monotonic()):
                built = await self._build_timed(source)
        except TimeoutError:
            return None
        if isinstance(built, CompiledKernel) and not await asyncio.to_thread(self._fits, built):
            return None
        identity = self._identity(built) if isinstance(built, CompiledKernel) else ""
        async with self._device:
            if time.monotonic() > deadline:
                return None
            if (twin := self._by_binary.get(identity)) is not None:
                return self.journal.versions[twin]
            version = await self._next_version(source, built, origin, screening=True)
        await self.journal.record(version)  # Meanwhile the next variant has the device.
        is_partial = isinstance(built, CompiledKernel) and len(built.builds) < len(self.original.builds)
        return await self._screen_every_build(version, identity) if is_partial else version

    async def _screen_every_build(self, version: Version, identity: str) -> Version:
        """For a variant that takes the lead, since the search goes on from it."""
        async with self._leading:
            if gain(version) <= self._leading_gain * self.journal.noise:
                return version
            built = await self.build(self.source_of(version))
            if isinstance(built, Outcome):
                outcome = built
            elif not await asyncio.to_thread(self._fits, built):
                outcome = Outcome(verdict="invalid", reason="One of its other instances or launches cannot start.")
            else:
                async with self._device:
                    outcome = await retry_after_pause(partial(self._judge, built, screening=True))
            if outcome.rejected:
                self._by_binary.pop(identity, None)  # The timed code is not at fault.
                await self.journal.record(version := version.model_copy(update={"outcome": outcome}))
            self._leading_gain = max(self._leading_gain, gain(version))
            return version

    async def _build_timed(self, source: Source) -> CompiledKernel | Outcome:
        if len(self._timed.builds) == len(self.original.builds):
            return await self.build(source)
        if source not in self._timed_builds:
            self._timed_builds[source] = await retry_after_pause(partial(self._build_as, self._timed, source))
        return self._timed_builds[source]

    async def build_for_layout(self, source: Source) -> CompiledKernel | Outcome:
        """Only the timed builds are compiled. The others are the original's, which have the same plans."""
        if isinstance(built := await self._build_timed(source), Outcome):
            return built
        return built.model_copy(update={"builds": (*built.builds, *self.original.builds[len(built.builds) :])})

    async def warm_up(self) -> None:
        async with self._device:
            with suppress(KilledError):  # Then the first screening does it.
                await self.executor.judge(self._timed, self._timed, self._options(screening=True))

    async def why_not_launched(self, source: Source) -> str:
        built = await self._build_timed(source)
        assert isinstance(built, CompiledKernel), "a variant that does not build is a version"
        try:
            geometry = geometry_of(built.builds[0], self.shapes[0])
        except InputError as error:
            return str(error)
        used = built.builds[0].binary.resources
        return (
            f"A block of {math.prod(geometry.block)} threads with {used.registers} registers each and "
            f"{geometry.shared_bytes + used.shared_bytes:,} bytes of shared memory does not fit {built.arch}."
        )

    async def constant_setter(self, names: Iterable[str]) -> Callable[[dict[str, str]], Source]:
        places = await asyncio.to_thread(value_places, self.source, self.original.kernel, names)
        return partial(set_at, self.source, places)

    async def unchanged_fingerprint(self) -> str | None:
        """An original is built with more than a candidate is, so its own fingerprint matches none of theirs."""
        built = await self.executor.prepare_candidate(self._timed, self.source.text, self.source.others)
        return built.builds[0].fingerprint if isinstance(built, CompiledKernel) else None

    async def _build(self, source: Source) -> CompiledKernel | Outcome:
        return await self._build_as(self.original, source)

    async def _build_as(self, original: CompiledKernel, source: Source) -> CompiledKernel | Outcome:
        built = await self._prepare(original, source)
        is_plain = isinstance(built, CompiledKernel) and not built.builds[0].operator
        if isinstance(built, CompiledKernel) and is_plain and await asyncio.to_thread(self._needs_opt_in, built):
            return await self._prepare(original, await asyncio.to_thread(add_shared_opt_in, built.source, built.kernel))
        return built

    async def _prepare(self, original: CompiledKernel, source: Source) -> CompiledKernel | Outcome:
        try:
            return await self.executor.prepare_candidate(original, source.text, source.others)
        except KilledError:
            raise
        except KoptError as error:
            # The original built, so a compiler that crashes or hangs now is this candidate's doing.
            return Outcome(verdict="invalid", reason=f"It could not be built: {error}")

    def _identify(self, built: CompiledKernel) -> tuple[Source, str]:
        return built.source, built.builds[0].fingerprint

    async def _next_version(
        self, source: Source, built: CompiledKernel | Outcome, origin: Origin, screening: bool
    ) -> Version:
        version = await super()._next_version(source, built, origin, screening)
        if isinstance(built, CompiledKernel):
            self._by_binary.setdefault(self._identity(built), version.number)
        return version

    async def _judge_winner(self, built: CompiledKernel, version: Version) -> Version:
        source = built.source  # A build that was not screened may have added an opt-in to shared memory.
        steps: list[Coroutine[Any, Any, Any]] = [
            self._judge(built, screening=False, sanitizer=self.journal.settings.sanitizer),
            self.executor.breaks_build(self.original, source),
            self._fingerprint_once_applied(built),
        ]
        outcome, broken, fingerprint = await gather_or_cancel(steps)
        if version.author == "model" and not (broken or outcome.rejected):
            broken = await bypassed_formula(self.executor, self.original, source, self._options(screening=True))
        if broken and not outcome.rejected:
            outcome = Outcome(verdict="invalid", reason=broken)
        update = {"outcome": outcome, "fingerprint": fingerprint or version.fingerprint}
        return version.model_copy(update={**update, "text": source.text, "others": source.others})

    async def _fingerprint_once_applied(self, built: CompiledKernel) -> str | None:
        """A candidate runs under the original's plan, but the user's file is planned afresh. The store finds a
        measurement's author by that fingerprint."""
        with suppress(KoptError):
            applied = await self.executor.prepare(built.source, built.kernel, built.project)
            return applied.builds[0].fingerprint if applied.builds else None
        return None

    def _options(self, screening: bool, sanitizer: bool = False) -> GateOptions:
        comparing = self.journal.settings.model_dump(include={"epsilon", "aggregator"})
        return GateOptions(
            shapes=self.journal.shapes, sanitizer=sanitizer, for_offer=sanitizer, screening=screening, **comparing
        )

    async def _judge(self, built: CompiledKernel, screening: bool, sanitizer: bool = False) -> Outcome:
        original = self.original if len(built.builds) == len(self.original.builds) else self._timed
        try:
            return await self.executor.judge(original, built, self._options(screening, sanitizer))
        except KilledError:
            raise
        except (InputError, UnavailableError) as error:
            # Raises again if the trouble is the device's or the original's, which ends the run.
            await self.executor.judge(original, original, self._options(screening=True))
            return Outcome(verdict="invalid", reason=f"It could not be run here: {error}")

    def _fits(self, built: CompiledKernel) -> bool:
        """Whether it launches at the timed shapes, and wherever else the original does."""
        original = self.original.builds[0]
        timed = [refusal(built.builds[0], original, shape, built.card) for shape in self.shapes]
        if any(why and why.limit is not Limit.OPT_IN for why in timed) and all(self._geometries(self.original.builds)):
            return False
        return all(each.is_comparable or each.refusal.limit is Limit.OPT_IN for each in self._refused_shapes(built))

    def _needs_opt_in(self, built: CompiledKernel) -> bool:
        pairs = zip(built.builds, self.original.builds, strict=False)
        timed = [
            refusal(*pair, shape, built.card) for pair in pairs for shape in self.shapes if _geometry(pair[0], shape)
        ]
        refusals = (*timed, *(each.refusal for each in self._refused_shapes(built)))
        return any(why and why.limit is Limit.OPT_IN for why in refusals)

    def _refused_shapes(self, built: CompiledKernel) -> list[RefusedShape]:
        return [
            found
            for each, build in zip(self._ranges, built.builds, strict=False)
            for found in each.refused_shapes(build)
        ]

    @cached_property
    def _ranges(self) -> list[LaunchRange]:
        card = self.original.card
        return [LaunchRange(build, ShapeSpace(build, card), card) for build in self.original.builds]

    def _identity(self, built: CompiledKernel) -> str:
        """The same for two texts whose timed builds have the same instructions and launch them alike."""
        builds = built.builds[: len(self._timed.builds)]
        code = (without_lines(build.binary.ptx) or build.binary.image for build in builds)
        host = (build.operator.key if build.operator else without_lines(launcher_of(build).ptx) for build in builds)
        return digest(*code, *host, *map(str, self._geometries(builds)))

    def _geometries(self, builds: Iterable[Build]) -> list[LaunchConfig | None]:
        return [_geometry(build, shape) for build in builds for shape in self.shapes]


def _geometry(build: Build, shape: Shape) -> LaunchConfig | None:
    """None where CUDA would refuse the launch."""
    try:
        return geometry_of(build, shape)
    except InputError:
        return None
