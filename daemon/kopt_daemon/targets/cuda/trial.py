"""A CUDA kernel as a target of the gate: its cases, its timed shapes, coverage and compute-sanitizer."""

from collections.abc import Iterator, Sequence

from kopt_daemon.core.build import CompiledKernel
from kopt_daemon.core.errors import InputError, Remedy, UnavailableError
from kopt_daemon.core.launch import Launch, Steps
from kopt_daemon.core.outcome import Check, Coverage, GateOptions, Outcome
from kopt_daemon.core.plan import LaunchPlan
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.wording import counted
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.gate.rejection import Cause, RejectedError
from kopt_daemon.gate.sampling import Combination, Estimate, aggregate, decide
from kopt_daemon.gate.trial import Speedups, describe_not_run, run_trial
from kopt_daemon.targets.cuda.baseline_cache import BaselineCache
from kopt_daemon.targets.cuda.cases.generators import When
from kopt_daemon.targets.cuda.cases.sanitized import SMALL_BYTES, looping_cases, usual_cases
from kopt_daemon.targets.cuda.coverage.measuring import (
    CoverageMeter,
    ProbedBuilds,
    idle_kernels,
    missed_by_host,
    summarize,
)
from kopt_daemon.targets.cuda.emulated_races import RaceEmulator
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.sanitizing import run_sanitizers
from kopt_daemon.targets.cuda.shape_search import ANNOTATE, ORIGINAL_SECONDS, given_shapes_of
from kopt_daemon.targets.cuda.step_profile import step_name
from kopt_daemon.targets.cuda.timing import Timer, least_difference
from kopt_daemon.targets.cuda.verification import Verified, Verifier, geometry_in, reseeded
from kopt_daemon.workload.binding import bind, geometry_of
from kopt_daemon.workload.launch_range import RefusedShape
from kopt_daemon.workload.shapes import typical_launch

_SCREENING_CASES = 2


def _subject(plan: LaunchPlan) -> str:
    return "later turns of the host's loop" if plan.turn else "other types" if plan.guess else "other shapes"


class CudaTrial:
    """`baselines` follow the original's builds. `timer` is None on the CPU device, and for a build variant."""

    def __init__(
        self,
        baselines: Sequence[BaselineCache],
        candidate: CompiledKernel,
        probed: ProbedBuilds,
        options: GateOptions,
        timer: Timer | None,
        emulator: RaceEmulator,
    ) -> None:
        self._options, self._timer, self._emulator = options, timer, emulator
        self.epsilon = max(options.epsilon, least_difference(baselines[0].build, candidate.builds[0]))
        self.screening = options.screening
        self._runner = baselines[0].runner
        self._facts = self._runner.info.facts
        self._probed, self._kernel = probed, candidate.kernel
        self._coverage: Coverage | None = None
        self._is_of_no_use = False
        self._witnesses: dict[Verifier, list[Case]] = {}
        self._indices = [index for index, baseline in enumerate(baselines) if not baseline.left_out]
        self._verifiers = [Verifier(baselines[each], candidate.builds[each], self.screening) for each in self._indices]
        self._first = self._verifiers[0]
        """That of the build which is timed."""
        pairs = zip(baselines, candidate.builds, strict=True)
        self._left_out = [(baseline, build) for baseline, build in pairs if baseline.left_out]
        self._checks = [
            Check(name=_subject(each.build.plan), status="not run", detail=each.left_out) for each, _ in self._left_out
        ]

    async def run(self) -> Outcome:
        try:
            return await run_trial(self)
        finally:
            self._runner.use_candidate(None)

    async def verify(self) -> None:
        is_shared = self._facts.is_gpu and await self._runner.call(ORIGINAL_SECONDS, RunnerServer.is_shared)
        for verifier in reversed(self._verifiers):
            verifier.shares_card = is_shared
            await self._verify(verifier)
        self._require_same_geometry()

    def _require_same_geometry(self) -> None:
        """Of a launch that only its capture could run: one shape says too little of a new grid."""
        for baseline, build in self._left_out:
            launch = baseline.build.plan.repeats_capture and typical_launch(baseline.build, self._facts)
            if launch and (build.operator or geometry_of(build, launch.shape) != launch.geometry):
                raise RejectedError(
                    Cause.UNCHECKED,
                    f"It changes the launch, which could be tried only at the captured shape. {baseline.left_out}. "
                    "Keep the launch, or give a `setup` function.",
                )

    async def _verify(self, verifier: Verifier) -> None:
        cases = verifier.baseline.cases[: _SCREENING_CASES if self.screening else None]
        try:
            await verifier.check_all(map(reseeded, cases))
            if not self.screening:
                await verifier.check_generated(When.PER_CANDIDATE)
                if refused := await verifier.check_launch_range():
                    self._report_range(refused)
                await verifier.check_generated(When.WITHIN_LAUNCH_LIMITS)
                await verifier.check_overflow()
                await verifier.check_races()
                verifier.check_growth()
                if verifier is not self._first:
                    await self._check_own_shapes(verifier)
        except RejectedError as rejection:
            if len(self._verifiers) > 1:
                rejection.instance = verifier.candidate.instance
                rejection.host_iterations = verifier.baseline.build.plan.turn
            raise
        if len(verifier.passed) < max(verifier.skipped / 3, 1) and not verifier.candidate.plan.guess:
            raise InputError(
                f"The original `{verifier.baseline.build.instance}` itself faults or gives changing results in "
                f"{verifier.skipped} cases, leaving too few to trust. Fix the kernel, or: {ANNOTATE}"
            )

    async def measure(self) -> Speedups | None:
        if not self._timer:
            return None
        verifier, shapes = self._first, []
        for launch in self._timed_launches():
            cases = verifier.baseline.own_and_fresh(launch, timed=True)
            async with self._runner.holding_card():
                if self.screening:
                    shapes.append(await self._timer.screen(verifier, await self._require(*cases)))
                else:
                    verified = await self._require(*map(reseeded, cases))
                    shapes.append(await self._timer.compare(verifier, verified, self.epsilon))
        ratios, plan = [Estimate(each.speedup, *each.interval) for each in shapes], verifier.baseline.build.plan
        # A capture's weights are shares of the program's time.
        is_captured = plan.origin == "capture" and len(shapes) > 1 and self._options.shapes == plan.shapes
        aggregator: Combination = self._options.aggregator
        aggregator = "total time" if is_captured and aggregator == "mean" else aggregator
        overall = aggregate(ratios, [timed.weight for timed in self._options.shapes], aggregator)
        self._is_of_no_use = self._options.for_offer and decide(overall, self.epsilon) != "faster"
        return Speedups(shapes, overall, aggregator, "the original's speed")

    async def check_further(self) -> None:
        if self._timer and self.screening:
            return
        await (self._check_new_contents() if self._timer else self._check_untimed_shapes())
        await self._measure_coverage()
        for verifier in () if self.screening else self._verifiers:
            verifier.require_stand_ins()
        self._report_outputs()
        if self._facts.is_gpu:
            await self._sanitize()
            return
        if unconfined := self._runner.info.unconfined:
            self._checks.append(Check(name="isolation", status="not run", detail="; ".join(unconfined)))
        self._checks.append(Check(name="timing", status="not run", detail="the CPU device measures no latency"))

    def describe_untimed(self) -> str:
        why = "" if self._facts.is_gpu else " The CPU device does not time."
        return f"It matches the original in {self._count_cases()}.{why}"

    def complete(self, outcome: Outcome, rejection: RejectedError | None) -> Outcome:
        not_run = describe_not_run(self._checks) if outcome.shapes else []
        steps = () if rejection or self.screening else self._steps()
        listed = [Check(name="steps", status="passed", detail=", ".join(steps))] if steps else []
        own = {
            "steps": steps,
            "reason": outcome.reason + "".join(f" {each}." for each in not_run),
            "checks": (*self._checks, *listed, *outcome.checks),
            "coverage": None if rejection else self._coverage,
            "verified_shapes": () if rejection or self.screening else self._verified_shapes(),
            "device": self._facts,
            "flags": self._first.candidate.program.flags,
        }
        return outcome.model_copy(update=own)

    def _steps(self) -> tuple[str, ...]:
        verifier = self._first
        case = next((each for each in verifier.passed if each.timed and each.with_truth), verifier.passed[0])
        if not isinstance(geometry := geometry_in(verifier.candidate, case), Steps):
            return ()
        names = tuple(step_name(verifier.candidate, each) for each in geometry.steps)
        return () if names == (self._kernel.qualified_name,) else names

    def _timed_launches(self) -> Iterator[Launch]:
        return (bind(self._first.baseline.build, each.shape) for each in self._options.shapes)

    async def _check_new_contents(self) -> None:
        """At the addresses that were just timed, so that a cached result shows."""
        for launch in self._timed_launches():
            for contents in (Contents.POSITIVE, *[None] * launch.has_captured):
                await self._first.check(reseeded(self._first.baseline.case(launch, contents, timed=True)))
            await self._first.check_generated(When.AT_TIMED_SHAPE, launch)

    async def _check_untimed_shapes(self) -> None:
        baseline, shape_search = self._first.baseline, self._first.baseline.shape_search
        for timed in self._options.shapes:
            # A search ends at its first screening if the shape is too large, and not once it has found a winner.
            given = None if timed.may_shrink else await shape_search.as_given(timed.shape)
            if self.screening:
                continue
            if given:
                *own, fresh = map(reseeded, baseline.own_and_fresh(given, timed=True))
                await self._first.check_all(own)
                await self._require(fresh)
                await self._first.check_generated(When.AT_TIMED_SHAPE, given)
            elif launch := await shape_search.approach(timed.shape, shape_search.small_budget):
                for case in baseline.own_and_fresh(launch):
                    await self._first.check(reseeded(case))

    async def _check_own_shapes(self, verifier: Verifier) -> None:
        """For a build that is not timed: the user's shapes, where it is launched at them, and those captured for it."""
        baseline, search = verifier.baseline, verifier.baseline.shape_search
        captured = (each for each in baseline.build.plan.shapes if each.may_shrink)
        for each in (*given_shapes_of(baseline.build, self._options.shapes), *captured):
            if each.may_shrink and not baseline.on_gpu:
                launch = await search.approach(each.shape, search.small_budget)
            else:
                launch = await search.as_given(each.shape) if search.space.launch(each.shape) else None
            await verifier.check_all(map(reseeded, baseline.own_and_fresh(launch, timed=True) if launch else []))

    async def _require(self, *cases: Case) -> Verified:
        """The first of these, all at one launch, in which the original behaves."""
        for case in cases:
            if verified := await self._first.check(case):
                return verified
        await self._first.baseline.shape_search.working_case(case.launch, timed=True)
        raise InputError(
            f"The original gives changing results at {format_shape(case.launch.shape)}, so nothing can be compared "
            "with it there."
        ).advise(Remedy.SHAPES, "Fix its race, or choose other --shapes.")

    async def _measure_coverage(self) -> None:
        if self.screening:
            return
        meters, missed = [], []
        for index, verifier in zip(self._indices, self._verifiers, strict=True):
            before, after = (CoverageMeter(verifier, code) for code in await self._probed.of_build(index))
            idle = idle_kernels(verifier)
            await after.measure(idle.values())
            await before.measure([verifier.baseline.build.binary] if verifier.baseline.build.plan.sequence else ())
            missed += missed_by_host(verifier, idle, self._kernel)
            meters.append((before, after))
            self._witnesses[verifier] = after.witnesses
        self._runner.use_candidate(self._first.candidate.runnable)
        coverage = summarize(meters, [verifier.candidate.instance for verifier in self._verifiers])
        self._coverage = coverage.model_copy(update={"missed": (*coverage.missed, *missed)})

    async def _sanitize(self) -> None:
        if self._is_of_no_use:
            self._checks.append(Check(name="compute-sanitizer", status="not run", detail="it is not faster"))
            return
        if not self._options.sanitizer:
            self._checks.append(Check(name="compute-sanitizer", status="not run", detail="skipped by --no-sanitizer"))
            self._require_bounds_check(self._checks[-1])
            return
        originals, candidates = [], []
        for verifier in self._verifiers:
            chosen = usual_cases(verifier.passed, self._witnesses[verifier])
            if ".shared" in verifier.candidate.binary.ptx:
                for case in looping_cases(verifier.passed, verifier.baseline.space.lengths, verifier.geometry):
                    chosen += [] if case in chosen else [case]
            if not self._facts.virtual_memory:
                chosen += [case for case in verifier.passed if case not in chosen and case.launch.size <= SMALL_BYTES]
            cases = [await verifier.baseline.shape_search.supplied(case) for case in chosen]
            originals.append((verifier.baseline.build.binary, cases))
            # A replay starts each buffer with its allocation.
            geometries = (verifier.geometry(case.changed(guard="start")) for case in cases)
            launches = [case.launch.model_copy(update={"geometry": next(geometries)}) for case in cases]
            edited = [case.model_copy(update={"launch": launch}) for case, launch in zip(cases, launches, strict=True)]
            candidates.append((verifier.candidate.binary, edited))
        programs = (self._first.candidate.program, self._first.baseline.build.program)
        async with self._runner.holding_card():
            checks = await run_sanitizers(self._facts, candidates, originals, programs)
        self._checks += checks
        if failed := next((check for check in checks if check.status == "failed"), None):
            raise RejectedError(Cause.SANITIZER, f"compute-sanitizer's {failed.name} fails: {failed.detail}")
        self._require_bounds_check(next(check for check in checks if check.name == "memcheck"))
        for racecheck in (check for check in checks if (check.name, check.status) == ("racecheck", "not run")):
            for verifier, (_, before), (_, after) in zip(self._verifiers, originals, candidates, strict=True):
                if ".shared" in verifier.candidate.binary.ptx:
                    await self._emulate_races(verifier, list(zip(before, after, strict=True)), racecheck)

    async def _emulate_races(self, verifier: Verifier, cases: Sequence[tuple[Case, Case]], racecheck: Check) -> None:
        """On a GPU, a race in shared memory seldom changes a result, so some tool must have looked for one."""
        self._checks.append(check := await self._emulator.check(verifier.baseline.build, verifier.candidate, cases))
        if check.status == "failed":
            raise RejectedError(Cause.SANITIZER, f"On the CPU device, which stands in for racecheck, {check.detail}.")
        if check.status == "not run":
            raise RejectedError(
                Cause.UNCHECKED,
                f"No difference was seen, but nothing could check its shared memory for races: not racecheck "
                f"({racecheck.detail}), nor the CPU device ({check.detail}). Let either run, or pass --no-sanitizer "
                "to do without.",
            )

    def _require_bounds_check(self, memcheck: Check) -> None:
        """With no unmapped guards, only memcheck sees a stray read whose value is not used."""
        if not self._facts.virtual_memory and memcheck.status != "passed":
            raise UnavailableError(
                f"{self._facts.name} has no virtual memory management, so only memcheck can find a read out of "
                f"bounds, and it was not run ({memcheck.detail})."
            ).advise(Remedy.DEVICE, "Let it run, or use another GPU or --device cpu.")

    def _verified_shapes(self) -> tuple[Shape, ...]:
        launches = sorted((case.launch for each in self._verifiers for case in each.passed), key=lambda each: each.size)
        return tuple({format_shape(launch.shape): launch.shape for launch in launches}.values())

    def _count_cases(self) -> str:
        passed = [case for verifier in self._verifiers for case in verifier.passed]
        shapes = {format_shape(case.launch.shape) for case in passed}
        return f"{counted(len(passed), 'case')} at {counted(len(shapes), 'shape')}"

    def _report_outputs(self) -> None:
        baseline = self._first.baseline
        detail = f"{self._count_cases()}, judged against {baseline.truth}"
        if tolerance := baseline.build.plan.tolerance:
            detail += f", within the stated rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"
        if narrowings := dict.fromkeys(filter(None, (each.baseline.build.plan.narrowing for each in self._verifiers))):
            detail += f"; only where {' or '.join(narrowings)}"
        if skipped := sum(verifier.skipped for verifier in self._verifiers):
            detail += f"; {skipped} more left out, where the original itself fails"
        self._checks.insert(0, Check(name="outputs", status="passed", detail=detail))
        if count := sum(case.is_stand_in for each in self._verifiers for case in each.passed):
            detail = f"{counted(count, 'case')} for launches that kopt cannot run as they are"
            self._checks.append(Check(name="stand-ins", status="passed", detail=detail))
        for detail in self._first.candidate.plan.unverified:
            self._checks.append(Check(name="other launches", status="not run", detail=detail))

    def _report_range(self, refused: RefusedShape) -> None:
        detail = f"its grid runs out at {format_shape(refused.shape)}, as the original's does at a comparable size"
        self._checks.append(Check(name="launch limits", status="passed", detail=detail))


class ReferenceAudit(CudaTrial):
    """The check of a first draft: the original itself must match its reference, in every case and every element."""

    async def verify(self) -> None:
        for verifier in self._verifiers:
            verifier.passed = [reseeded(case) for case in verifier.baseline.cases if not case.unusual]
            if rejection := await verifier.baseline.shape_search.first_difference(verifier.passed):
                raise rejection

    async def measure(self) -> None:
        """There is no candidate to time."""

    async def check_further(self) -> None:
        """There is no changed code to cover or sanitize."""

    def describe_untimed(self) -> str:
        return f"It matches its reference in {self._count_cases()}, on {self._facts.name}."
