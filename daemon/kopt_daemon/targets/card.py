"""One device of this machine, and the jobs that run on it: timing, profiling and trials, of CUDA and of Python."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kopt_daemon.core.base import digest
from kopt_daemon.core.build import Binary, Build, CompiledKernel, Program
from kopt_daemon.core.cache import keep_text
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError, KoptError, Remedy, UnavailableError
from kopt_daemon.core.finding import Ceilings, Diagnosis, Finding
from kopt_daemon.core.home import state_folder
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.outcome import GateOptions, Outcome, Timing
from kopt_daemon.core.python import Breakdown, PythonEntry, PythonOptions, PythonProblem, PythonTimings
from kopt_daemon.core.shape import Shape, WeightedShape
from kopt_daemon.core.source import Kernel
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.child import retry_if_killed
from kopt_daemon.devices.concurrency import Memo
from kopt_daemon.devices.device_lock import Priority, PriorityLock
from kopt_daemon.diagnosis.profile import profile
from kopt_daemon.source.preprocessing.preprocessor import file_stamp
from kopt_daemon.targets.compile_workers import CompileWorkers
from kopt_daemon.targets.cuda import jobs
from kopt_daemon.targets.cuda.baseline_cache import BaselineCache, learn_baseline
from kopt_daemon.targets.cuda.cases.index_contents import WorkableIndices, workable_indices
from kopt_daemon.targets.cuda.coverage.measuring import ProbedBuilds
from kopt_daemon.targets.cuda.emulated_races import RaceEmulator
from kopt_daemon.targets.cuda.runner.client import RunnerClient
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.sanitizing import replay_command
from kopt_daemon.targets.cuda.shape_search import ORIGINAL_SECONDS, ShapeSearch
from kopt_daemon.targets.cuda.step_profile import ProfiledStep, StepTimes, resident_case
from kopt_daemon.targets.cuda.timing import Timer
from kopt_daemon.targets.cuda.trial import CudaTrial, ReferenceAudit
from kopt_daemon.targets.python.profile import PythonProfiler
from kopt_daemon.targets.python.runner.messages import MemoryShortError
from kopt_daemon.targets.python.runner.processes import ForkServer
from kopt_daemon.targets.python.trial import PythonTrial
from kopt_daemon.targets.python.workers import DeviceSession
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.recording.host_process import process_of
from kopt_daemon.workload.shapes import typical_launch

R = TypeVar("R")

_MOST_PYTHON_JOBS = 4
"""Those that wait for the card have loaded their weights onto it."""


class LocalCard:
    """`untimed_reason` tells the user why the CPU device was chosen, when something asks it for a time."""

    def __init__(
        self, facts: DeviceFacts, runner: RunnerClient, workers: CompileWorkers, untimed_reason: KoptError | None = None
    ) -> None:
        self.facts, self._workers = facts, workers
        self._runner, self._untimed_reason = runner, untimed_reason or KoptError()
        self._lock = PriorityLock(1)
        self._baselines: Memo[BaselineCache] = Memo(128)
        self._probed: Memo[tuple[Binary | None]] = Memo(32)
        self._emulator = RaceEmulator(self._compile_probed)
        self._indices: Memo[WorkableIndices] = Memo(128)
        self._shapes: Memo[Shape] = Memo(256)
        self._known_ceilings: Ceilings | None = None
        self._fork_server = ForkServer(facts.id)
        self._python_slots, self._python_queue = asyncio.Semaphore(_MOST_PYTHON_JOBS), asyncio.Lock()
        self._python_jobs = 0

    @property
    def load(self) -> int:
        return max(self._lock.demand, self._python_jobs)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self, method)(*arguments)

    @asynccontextmanager
    async def _leased(self, priority: Priority) -> AsyncIterator[None]:
        """Holds the device against this daemon's other jobs, and a GPU against other daemons while the runner works."""
        async with self._lock.take(priority):
            with self._runner.leasing(self.facts.uuid) if self.facts.is_gpu else nullcontext():
                yield

    @asynccontextmanager
    async def _locked(self, priority: Priority) -> AsyncIterator[None]:
        """Holds it against both throughout."""
        async with self._leased(priority), self._runner.holding_card():
            yield

    @asynccontextmanager
    async def _device(self, priority: Priority) -> AsyncIterator[None]:
        """Sole use of the runner. Faults that no candidate answers for become errors that a person can act on."""
        async with self._leased(priority):
            await self._runner.start()
            try:
                yield
            except MemoryError as error:
                await self._runner.close()
                raise UnavailableError(f"{self.facts.name} has too little free memory.").advise(
                    Remedy.SHAPES, "Choose smaller --shapes."
                ) from error
            except KernelFaultError as fault:
                raise InputError(f"The original kernel failed: {fault}. Check it under compute-sanitizer.") from fault

    async def release(self) -> None:
        """Frees the device. The next job starts a runner again."""
        async with self._lock.take(Priority.SEARCH):
            await asyncio.gather(self._runner.close(), self._emulator.close(), self._fork_server.close())

    async def _ceilings(self) -> Ceilings:
        if self._known_ceilings is None:
            cached = state_folder("cache") / f"ceilings-{digest(self.facts.uuid, self.facts.driver)}.json"
            try:
                self._known_ceilings = Ceilings.model_validate_json(cached.read_bytes())
            except (OSError, ValueError):
                self._known_ceilings = await self._runner.call(ORIGINAL_SECONDS, RunnerServer.ceilings)
                keep_text(cached, self._known_ceilings.model_dump_json())
        return self._known_ceilings

    async def _timer(self) -> Timer:
        return Timer(self._runner, (await self._ceilings()).launch_floor_us)

    @retry_if_killed
    async def choose_shapes(self, prepared: CompiledKernel) -> tuple[WeightedShape, ...]:
        build = first_build(prepared)
        if build.plan.shapes:
            return build.plan.shapes
        if not self.facts.is_gpu:
            launch = await asyncio.to_thread(typical_launch, build, self.facts)
            return (WeightedShape(shape=launch.shape, may_shrink=True),) if launch else ()

        async def choose() -> Shape:
            async with self._device(Priority.INTERACTIVE):
                return await (await self._search(build))[0].filling_shape()

        return (WeightedShape(shape=await self._shapes.get(build.fingerprint, choose), may_shrink=True),)

    @retry_if_killed
    async def bench(self, prepared: CompiledKernel, shapes: Sequence[Shape]) -> tuple[Timing, ...]:
        build = first_build(prepared)
        launches = [bind(build, shape) for shape in shapes]
        if not self.facts.is_gpu:
            raise UnavailableError.of(self._untimed_reason)
        timings = []
        async with self._device(Priority.INTERACTIVE), self._runner.holding_card():
            timer = await self._timer()
            for launch in launches:
                timings.append(await timer.original(await self._resident_case(build, launch)))
        return tuple(timings)

    @retry_if_killed
    async def profile(
        self,
        prepared: CompiledKernel,
        timing: Timing,
        predicted: Sequence[Finding],
        publish: Callable[[Diagnosis], None],
    ) -> Diagnosis:
        build = first_build(prepared)
        launch = bind(build, timing.shape)
        if not self.facts.is_gpu:
            raise UnavailableError.of(self._untimed_reason)
        async with self._device(Priority.VERDICT), self._runner.holding_card():
            ceilings = await self._ceilings()
            case = await self._resident_case(build, launch)

            async def run(step: ProfiledStep, publish: Callable[[Diagnosis], None]) -> Diagnosis:
                await self._runner.call(ORIGINAL_SECONDS, RunnerServer.free_bytes)
                with replay_command(self.facts, [(build.binary, [step.replayed])]) as command:
                    return await profile(command, *step[1:], self.facts, ceilings, predicted, publish)

            if not build.operator:
                return await run(ProfiledStep(case, prepared, case.launch, timing), publish)
            times = await StepTimes.measured(prepared, case, await self._timer())
            if (step := times.slowest()) is None:
                return times.described(None)
            described = functools.partial(times.described, kernel=step.prepared.kernel.name)
            return described(await run(step, lambda early: publish(described(early))))

    async def _compile(self, program: Program) -> Binary | None:
        arch = self.facts.arch if self.facts.is_gpu else "cpu"
        return await self._workers.run(Priority.VERDICT, jobs.compile_for, program, arch)

    async def _compile_probed(self, program: Program, arch: str) -> Binary | None:
        async def make() -> tuple[Binary | None]:
            return (await self._workers.run(Priority.VERDICT, jobs.compile_for, program, arch),)

        return (await self._probed.get((program, arch), make))[0]

    async def _runnable(self, build: Build) -> Build:
        if build.operator:  # Another machine may have prepared it, and then its host code is built here.
            await asyncio.to_thread(process_of, build.operator)
        if self.facts.is_gpu:
            return build
        if build.binary.library:
            raise UnavailableError("The CPU device cannot run CUB's kernels.").advise(Remedy.DEVICE, "Use a GPU.")
        return build.model_copy(update={"emulated": await self._compile(build.program)})

    async def _search(self, build: Build) -> tuple[ShapeSearch, frozenset[str]]:
        """With indices that suit the original, and the buffers for which there are none. The device is held."""

        async def on_cpu(narrowed: Build) -> ShapeSearch:
            return await self._emulator.search(narrowed) if self.facts.is_gpu else ShapeSearch(self._runner, narrowed)

        search = ShapeSearch(self._runner, build)
        if build.operator:
            return search, frozenset()
        found, racing = await self._indices.get(build.fingerprint, lambda: workable_indices(search, on_cpu))
        # The rest of a plan, such as its notes, may change under one fingerprint.
        plan = build.plan.model_copy(update={"buffers": found.buffers, "assumptions": found.assumptions})
        if plan != build.plan:
            search = ShapeSearch(self._runner, build.model_copy(update={"plan": plan}))
        return search, racing

    async def _resident_case(self, build: Build, launch: Launch) -> Case:
        """With the indices that a trial draws, unless the shape has too few values for them."""
        search, _ = await self._search(build)
        with suppress(InputError):
            launch = bind(search.build, launch.shape)
        return await resident_case(search, launch)

    async def _baseline(self, build: Build, kernel: Kernel) -> BaselineCache:
        async def make() -> BaselineCache:
            search, racing = await self._search(await self._runnable(build))
            return replace(await learn_baseline(search, kernel, self._compile), racing=racing)

        functions = filter(None, (build.plan.reference, build.plan.setup.location if build.plan.setup else None))
        edited = tuple(file_stamp(Path(location.rpartition(":")[0])) for location in functions)
        return await self._baselines.get((build.fingerprint, edited), make)

    @retry_if_killed
    async def run_trial(self, original: CompiledKernel, candidate: CompiledKernel, options: GateOptions) -> Outcome:
        for timed in options.shapes:
            bind(first_build(original), timed.shape)
        if options.timed and not options.shapes:
            options = options.model_copy(update={"shapes": await self.choose_shapes(original)})
        builds = tuple([await self._runnable(build) for build in candidate.builds])
        candidate = candidate.model_copy(update={"builds": builds})
        with ProbedBuilds(original, candidate, self._compile_probed, on_gpu=self.facts.is_gpu) as probed:
            if self.facts.is_gpu and not (options.screening or options.audit):
                probed.start()  # The processors are idle while the card works.
            async with self._device(Priority.SEARCH if options.screening else Priority.VERDICT):
                baselines = [await self._baseline(build, original.kernel) for build in original.builds]
                for baseline in baselines if options.audit or not options.screening else ():
                    await baseline.complete()
                timer = await self._timer() if self.facts.is_gpu and options.timed else None
                trial = ReferenceAudit if options.audit else CudaTrial
                outcome = await trial(baselines, candidate, probed, options, timer, self._emulator).run()
        return outcome.model_copy(update={"device": self.facts})

    async def bench_python(
        self, problem: PythonProblem, entry: PythonEntry | None, options: PythonOptions
    ) -> PythonTimings:
        return await self._run_python(
            Priority.INTERACTIVE, lambda session: PythonTrial(session, problem, options).bench(entry)
        )

    async def judge_python(
        self, problem: PythonProblem, candidate: PythonEntry, options: PythonOptions, old: PythonEntry | None
    ) -> Outcome:
        priority = Priority.SEARCH if options.screening else Priority.VERDICT
        return await self._run_python(
            priority, lambda session: PythonTrial(session, problem, options).judge(candidate, old)
        )

    @retry_if_killed
    async def profile_python(
        self, problem: PythonProblem, entry: PythonEntry | None, options: PythonOptions, counters: bool
    ) -> Breakdown:
        if self.facts.is_gpu and not self._known_ceilings:
            async with self._device(Priority.VERDICT):
                await self._ceilings()
        return await self._run_python(
            Priority.VERDICT,
            lambda session: PythonProfiler(session, problem, entry, options).run(self._known_ceilings, counters),
        )

    async def _run_python(self, priority: Priority, job: Callable[[DeviceSession], Coroutine[Any, Any, R]]) -> R:
        """A job that finds the card's memory full is tried once more, alone."""
        self._python_jobs += 1
        try:
            session = DeviceSession(self._fork_server, self.facts, functools.partial(self._locked, priority))
            try:
                async with self._in_python_slots(1):
                    return await retry_if_killed(job)(session)
            except MemoryShortError:
                if self._python_jobs == 1:
                    raise
            async with self._in_python_slots(_MOST_PYTHON_JOBS):
                return await retry_if_killed(job)(session)
        finally:
            self._python_jobs -= 1

    @asynccontextmanager
    async def _in_python_slots(self, count: int) -> AsyncIterator[None]:
        async with AsyncExitStack() as taken:
            async with self._python_queue:
                for _ in range(count):
                    await taken.enter_async_context(self._python_slots)
            yield


def first_build(prepared: CompiledKernel) -> Build:
    if not prepared.builds:
        raise InputError(prepared.reason or f"`{prepared.kernel.name}` has no usable launch.")
    return prepared.builds[0]
