"""Holds one candidate against one original, case by case."""

import asyncio
import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kopt_daemon.core.build import Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Launch, LaunchConfig
from kopt_daemon.core.shape import format_shape
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents, piece_of
from kopt_daemon.devices.child import Call
from kopt_daemon.gate.rejection import Cause, RejectedError
from kopt_daemon.ptx.block_races import block_race, overwrite_race
from kopt_daemon.ptx.traits import adds_directed_rounding, rounds_early
from kopt_daemon.source.slices.slicing import code_fingerprint
from kopt_daemon.targets.cuda.baseline_cache import BaselineCache
from kopt_daemon.targets.cuda.cases.beyond_capture import untried_size
from kopt_daemon.targets.cuda.cases.generators import When, generators
from kopt_daemon.targets.cuda.cases.in_place import hazard
from kopt_daemon.targets.cuda.overflow import (
    launches_at,
    likeliest_first,
    narrows_integers,
    overflow,
    vast_launches,
)
from kopt_daemon.targets.cuda.rounding_allowance import allow_for_rounding
from kopt_daemon.targets.cuda.runner.buffers import page_offsets
from kopt_daemon.targets.cuda.runner.client import KernelTimeoutError
from kopt_daemon.targets.cuda.runner.messages import Case, Comparison
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS, QUICK_GPU_SECONDS, LaunchBudget
from kopt_daemon.workload.binding import geometry_of, kernel_launches, steps_of
from kopt_daemon.workload.launch_range import RefusedShape
from kopt_daemon.workload.refusals import Limit, refusal, steps_refusal
from kopt_daemon.workload.refusals import kernel_fault as launch_fault

_OWN_SECONDS, _SHARED_SECONDS = 3.0, 20.0
"""The least that a candidate gets on a GPU. Other processes can stall a call for seconds, which is no hang."""
_VAST_SECONDS = 6.0
_SLOWEST_VAST_SECONDS, _FORECAST_MARGIN, _FORECAST_SHRINKS = 4.0, 4, 3
_DECIDING_SEEDS = 3
_MOST_AHEAD, _SMALL_BYTES = 12, 256 << 10
"""So few cases run ahead that a cancelled trial can wait for them, and keep its runner."""


@dataclass(frozen=True)
class Verified:
    """The candidate passed this case, which is still resident. Timing accepts nothing else."""

    case: Case
    geometry: LaunchConfig
    deadline: float


def reseeded(case: Case) -> Case:
    return case if case.keeps_seed else case.changed(seed=secrets.randbits(48))


def geometry_in(build: Build, case: Case) -> LaunchConfig:
    """An operator's steps also depend on the case's scalars and alignment."""
    if case.keeps_geometry or (build.plan.sequence and not build.launcher):
        return case.launch.geometry
    return steps_of(build, case.launch, page_offsets(case)) if build.operator else geometry_of(build, case.launch.shape)


def kernel_fault(case: Case, fault: KernelFaultError, when: str = "") -> RejectedError:
    cause = Cause.TIMEOUT if isinstance(fault, KernelTimeoutError) else Cause.FAULT
    return RejectedError(cause, f"{when}{fault}", case)


def _key(case: Case) -> str:
    return f"{case} {case.guard}"


def _is_vast(case: Case) -> bool:
    return case.timed and not case.with_truth


def _schedule(case: Case, position: int) -> int:
    return position % 2 if position % 4 < 2 else case.seed % 2**31 + 2


class Verifier:
    def __init__(self, baseline: BaselineCache, candidate: Build, screening: bool) -> None:
        """A search adds the opt-in to large shared memory by itself, so `screening` does without it."""
        self.baseline, self.candidate, self._screening = baseline, candidate, screening
        self.runner = baseline.runner
        self.passed: list[Case] = []
        self.skipped = 0
        self.shares_card = False

    def geometry(self, case: Case) -> LaunchConfig:
        original, shape, facts = self.baseline.build, case.launch.shape, self.runner.info.facts
        if case.keeps_geometry and (fault := launch_fault(self.candidate.binary, case.launch.geometry, facts)):
            raise RejectedError(Cause.FAULT, fault, case)
        if self.candidate.operator:
            why = steps_refusal(self.candidate, case.launch, page_offsets(case), facts)
        else:
            why = refusal(self.candidate, original, shape, facts)
        # The runner always opts in, so it also runs shapes at which the original's own host code could not launch.
        if why and not (why.limit is Limit.OPT_IN and (self._screening or refusal(original, original, shape, facts))):
            raise RejectedError(Cause.FAULT, why.reason, case)
        return geometry_in(self.candidate, case)

    async def check_launch_range(self) -> RefusedShape | None:
        """Returns where the candidate's grid runs out of rows, if the original's does at a comparable size."""
        shape_search = self.baseline.shape_search
        shapes = await asyncio.to_thread(shape_search.launch_range.refused_shapes, self.candidate)
        if refused := next((each for each in shapes if not each.is_comparable), None):
            raise RejectedError(Cause.ANALYSIS, refused)
        return next(iter(shapes), None)

    def require_stand_ins(self) -> None:
        """Changed code must have run in a case for each launch that will keep its geometry and has no plan."""
        plan, ran = self.candidate.plan, {case.stands_for for case in self.passed}
        lacking = [each for each in plan.others if plan.fixed_geometry and each.name not in ran]
        if lacking and len({code_fingerprint(each.program.text) for each in (self.baseline.build, self.candidate)}) > 1:
            why = lacking[0].obstacle or "kopt could not run the original with its block and arguments"
            raise RejectedError(
                Cause.UNCHECKED,
                f"No difference was seen, but no case stands in for {lacking[0].name}: {why}. Write that launch so "
                "that kopt can evaluate it, capture the program, or describe all launches with `// kopt: launch`.",
            )

    def check_growth(self) -> None:
        if name := untried_size(self.baseline.build, self.candidate, self.passed):
            raise RejectedError(
                Cause.UNCHECKED,
                f"It changes the launch, which could not be tried with a larger `{name}` than the captured one: the "
                "original faults there, or is too large for this device. Keep the launch, or give a `setup` function.",
            )

    async def check_generated(self, when: When, timed: Launch | None = None) -> None:
        """Runs the generators of that time for this candidate, and checks the cases of each before the next runs."""
        context = replace(self.baseline, candidate=self.candidate, passed=self.passed, timed=timed)
        for generator in generators(when):
            if cases := await generator.cases(context):
                await (self._check_leniently(cases) if generator.lenient else self.check_all(map(reseeded, cases)))

    async def check_all(self, cases: Iterable[Case]) -> None:
        self.runner.use_candidate(self.candidate.runnable)
        listed = list(cases)
        for index, case in enumerate(listed):
            if await self.check(case, listed[index + 1 : index + _MOST_AHEAD]) is None:
                self.skipped += 1

    async def _check_leniently(self, cases: Iterable[Case]) -> None:
        """Large cases with contents that invite contention and drift, so only a gross difference or a fault counts."""
        for case in map(reseeded, cases):
            try:
                await self._check_once(case)
            except RejectedError as rejection:
                if rejection.cause not in (Cause.MARGINAL, Cause.TIMEOUT):
                    raise
            except MemoryError:
                return

    async def check_races(self) -> None:
        """Traces the smallest passed case in which the candidate has several blocks, the first case, and the small
        one in which it splits the original's blocks most."""
        firsts: dict[str, Case] = {}
        for case in (each for each in self.passed if not (each.in_place or each.is_stand_in)):
            firsts.setdefault(format_shape(case.launch.shape), case)
        cases = list(firsts.values())

        def blocks(case: Case) -> int:
            return math.prod(self.geometry(case).grid)

        several = sorted((case for case in cases if blocks(case) > 2), key=lambda case: case.launch.size)
        small = [case for case in cases if case.launch.size <= _SMALL_BYTES]
        small.sort(key=lambda case: math.prod(case.launch.geometry.grid) / blocks(case))
        searches = [(block_race, case) for case in several[:1]]
        searches += [(overwrite_race, case) for case in cases if case is cases[0] or case in small[:1]]
        for find, case in searches:
            # A sequence's stores and loads are in different launches, so they excuse no race within one.
            usual = case.launch.model_copy(update={"arguments": ()}) if case.launch.sequence else case.launch
            for binary, launch in kernel_launches(self.candidate, case.launch, self.geometry(case)):
                if race := await asyncio.to_thread(find, self.baseline.build.binary, usual, binary, launch):
                    raise RejectedError(Cause.FAULT, race, case)

    async def check_overflow(self) -> None:
        """Traces vast launches. If the candidate has narrowed an integer, traces more, and runs those that fit."""
        shape_search, launches = self.baseline.shape_search, self.baseline.vast
        if thorough := narrows_integers(shape_search.build, self.candidate):
            launches = await asyncio.to_thread(vast_launches, shape_search.space, thorough=True)
        if fault := await asyncio.to_thread(overflow, shape_search.build, self.candidate, launches, thorough=thorough):
            raise RejectedError(Cause.ANALYSIS, fault)
        if not thorough or not self.baseline.on_gpu:
            return
        launches = await asyncio.to_thread(likeliest_first, shape_search.build, self.candidate, launches)
        async with self.runner.holding_card():
            await self._run_vast(launches)

    async def _run_vast(self, launches: Sequence[Launch]) -> None:
        shape_search, until = self.baseline.shape_search, time.monotonic() + _VAST_SECONDS
        for launch in launches:
            free = await shape_search.free_bytes()
            fits = 2 * launch.size < free and launches_at(self.candidate, launch)
            budget = LaunchBudget(until - time.monotonic(), free)
            if fits and budget.seconds > 0 and await shape_search.approach(launch.shape, budget) == launch:
                await self.check(reseeded(self.baseline.case(launch, timed=True, with_truth=False)))
        await shape_search.free_bytes()

    async def check(self, case: Case, following: Sequence[Case] = ()) -> Verified | None:
        """Raises `RejectedError`; returns None where the original itself does not behave."""
        if _is_vast(case):
            # Slowness is no verdict here. A run that outlasts its own forecast several times over is a hang.
            async with self.runner.holding_card():
                forecast = await self._forecast(case)
                is_affordable = forecast <= _SLOWEST_VAST_SECONDS
                return await self._check_once(case, grace=_FORECAST_MARGIN * forecast) if is_affordable else None
        try:
            return await self._check_once(case, following)
        except RejectedError as rejection:
            if rejection.cause is not Cause.MARGINAL or case.timed or case.keeps_seed:
                raise
            # Hundreds of cases make some unlucky draw likely, while a loss of precision shows with most seeds.
            failures, passes = 1, 0
            while failures < _DECIDING_SEEDS:
                try:
                    verified, passes = await self._check_once(reseeded(case)), passes + 1
                except RejectedError as again:
                    if again.cause is not Cause.MARGINAL:
                        raise
                    failures += 1
                if passes == _DECIDING_SEEDS:
                    return verified
            raise

    async def _forecast(self, case: Case) -> float:
        """The candidate's seconds, in proportion to those at a 64th of the size, where no counter overflows."""
        space, shape = self.baseline.space, case.launch.shape
        for _ in range(_FORECAST_SHRINKS):
            shape = space.shrink(shape) or shape
        if shape == case.launch.shape or (launch := space.launch(shape)) is None:
            return 0.0
        smaller = self.baseline.case(launch, timed=True, with_truth=False)
        if await self._expect(smaller) is None:
            return 0.0
        geometry, start = self.geometry(smaller), time.monotonic()
        try:
            await self.runner.call(_SLOWEST_VAST_SECONDS, RunnerServer.run_candidate, geometry, 0)
        except KernelTimeoutError:
            return math.inf
        except KernelFaultError as fault:
            raise kernel_fault(smaller, fault) from fault
        return (time.monotonic() - start) * space.work(case.launch.shape) / space.work(shape)

    async def _check_once(self, case: Case, following: Sequence[Case] = (), grace: float = 0.0) -> Verified | None:
        """The candidate may take `grace` seconds beyond its usual deadline."""
        if not self.runner.is_ahead:
            self.runner.foresee(list(self._calls_to_pass([case, *following])))
        seconds = await self._expect(case)
        if seconds is None:
            return None
        geometry = self.geometry(case)
        deadline, schedule = self._deadline(seconds, geometry) + grace, _schedule(case, len(self.passed))
        try:
            comparison = await self.runner.call(deadline, RunnerServer.run_candidate, geometry, schedule)
        except KernelFaultError as fault:
            raise kernel_fault(case, fault) from fault
        if not await self.settle(case, comparison):
            return None
        if self._shows_rounding(case):
            comparison = await self.runner.call(ORIGINAL_SECONDS, RunnerServer.truncation, self._must_be_unbiased)
            if comparison.difference:
                raise RejectedError(Cause.MISMATCH, comparison.difference, case)
        if case.in_place and (found := await asyncio.to_thread(hazard, self.candidate, case, geometry)):
            raise RejectedError(Cause.FAULT, found, case)
        self.passed.append(case)
        return Verified(case, geometry, deadline)

    def _calls_to_pass(self, cases: Sequence[Case]) -> Iterator[Call]:
        """Those that `check` makes while the cases pass, up to one that needs more than the runner has."""
        for position, case in enumerate(cases, len(self.passed)):
            if _key(case) in self.baseline.excluded or case.launch.setup or case.reads_files:
                return
            if _is_vast(case):
                return
            try:
                geometry = self.geometry(case)
            except RejectedError:
                return
            yield RunnerServer.run_original, (case,)
            yield RunnerServer.run_truth, ()
            yield RunnerServer.run_candidate, (geometry, _schedule(case, position))
            if self._shows_rounding(case):
                yield RunnerServer.truncation, (self._must_be_unbiased,)
            if case.launch.size > _SMALL_BYTES or case.in_place:
                return

    async def settle(self, case: Case, comparison: Comparison, when: str = "") -> bool:
        """Whether the case counts. A difference stands unless the original's own behaviour explains it."""
        if difference := comparison.difference:
            try:
                comparison = await allow_for_rounding(self.baseline, self.candidate, case)
            except (KernelFaultError, MemoryError) as error:
                cause = Cause.TIMEOUT if isinstance(error, KernelTimeoutError) else Cause.MISMATCH
                raise RejectedError(cause, when + difference, case) from error
        racing = (each for each in case.launch.buffers if each.name in self.baseline.racing)
        if comparison.difference and (drawn := [each.name for each in racing if not piece_of(each, case.as_captured)]):
            raise RejectedError(
                Cause.UNCHECKED,
                f"Its results differ at {case}, but the original's own threads race on the indices that kopt draws "
                f"for `{drawn[0]}`, so that proves nothing. Capture the program, or give a `setup` function.",
            )
        if comparison.difference:
            cause = Cause.MARGINAL if comparison.marginal else Cause.MISMATCH
            raise RejectedError(cause, when + comparison.difference, case)
        return not comparison.unstable

    @cached_property
    def _must_be_unbiased(self) -> bool:
        """A constant rounded to 16 bits shifts all results alike, which is no fault. With no truth, either's may."""
        original, candidate = self.baseline.build.binary, self.candidate.binary
        has_truth = Element.F16 in self.baseline.shape_search.original.oracle.widened
        is_comparable = has_truth or not rounds_early(original)
        return is_comparable and (adds_directed_rounding(original, candidate) or not rounds_early(candidate))

    def _shows_rounding(self, case: Case) -> bool:
        """Only where the values are spread out, so that about half of them should be rounded up."""
        outputs = (each for each in case.launch.buffers if each.name in case.outputs)
        is_narrow = any(each.element in (Element.F16, Element.BF16) and each.count >= 1024 for each in outputs)
        is_plain = case.contents in (Contents.SIGNED, Contents.POSITIVE) and not (case.scalars or case.timed)
        return is_narrow and is_plain and not self.baseline.build.plan.tolerance

    async def _expect(self, case: Case) -> float | None:
        baseline, key = self.baseline, _key(case)
        if key in baseline.excluded:
            return None
        try:
            observation = await baseline.shape_search.observe(case, self._patience(case))
        except KernelFaultError:
            baseline.excluded.add(key)
            return None
        try:
            await self.runner.call(ORIGINAL_SECONDS, RunnerServer.run_truth)
        except KernelFaultError:
            if baseline.shape_search.original.promoted is None:
                raise
            baseline.drop_truth()
            return await self._expect(case)
        return observation.seconds

    def _patience(self, case: Case) -> float:
        """What the original may take. Only a shape that the user or the kernel's constants fix may be a slow one."""
        shape_search = self.baseline.shape_search
        is_fixed = self.baseline.cases[0].launch.size > shape_search.small_budget.size
        is_given = case.timed and not _is_vast(case) and case.contents in (self.baseline.contents, Contents.POSITIVE)
        return QUICK_GPU_SECONDS if self.baseline.on_gpu and not (is_fixed or is_given) else ORIGINAL_SECONDS

    def _deadline(self, original_seconds: float, geometry: LaunchConfig) -> float:
        if self.baseline.on_gpu:
            return (_SHARED_SECONDS if self.shares_card else _OWN_SECONDS) + 50 * original_seconds
        # The CPU device pays for every thread, however idle, and shares its cores with other work.
        return 8 + 200 * original_seconds + 2e-5 * math.prod((*geometry.grid, *geometry.block))
