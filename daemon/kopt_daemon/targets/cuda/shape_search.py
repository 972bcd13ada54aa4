"""Runs the original alone, to learn which shapes are affordable and which inputs suit it."""

import asyncio
import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError, Remedy, UnavailableError
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.shape import Shape, WeightedShape, format_shape
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents, read_piece
from kopt_daemon.gate.rejection import Cause, RejectedError
from kopt_daemon.targets.cuda.runner.client import KernelTimeoutError, Original, RunnerClient
from kopt_daemon.targets.cuda.runner.messages import Case, Observation
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.launch_range import LaunchRange
from kopt_daemon.workload.shapes import ShapeSpace

ORIGINAL_SECONDS = 60.0
QUICK_GPU_SECONDS = 10.0
"""For a launch that should take well under a second. An original whose own counter overflows there never ends."""
_HANG_SECONDS, _HANG_FACTOR, _FILLED_A_SECOND = 3.0, 200, 1 << 28
"""On a GPU, an original hangs if it takes this much, beyond so many times its usual time and that to fill its bytes."""
_MOST_HANGS = 3
_MOST_BLOCK_THREADS = 1024
_SETUP_SECONDS = 1.0
"""What a `setup` function may take for a shape that kopt chose."""
_LARGE_CPU_SECONDS = 20.0
_GIVEN_CPU_SECONDS, _GIVEN_CPU_BYTES = 20.0, 1 << 30
"""The most that the CPU device spends on one launch at a shape that the user gave."""
ANNOTATE = "Describe its launch with `// kopt: arg`, `shapes` or `assume` annotations."


class TooLargeError(UnavailableError):
    """The kernel has no launch that this device can afford."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause} {fix}".rstrip())
        self.cause = cause


@dataclass(frozen=True)
class LaunchBudget:
    seconds: float
    size: int


def thread_count(launch: Launch) -> int:
    return math.prod((*launch.geometry.grid, *launch.geometry.block))


def given_shapes_of(build: Build, shapes: Iterable[WeightedShape]) -> tuple[WeightedShape, ...]:
    """The user's shapes at which the host launches this build, which may fix some dimensions or rule a shape out."""
    found = []
    for each in (each for each in shapes if not each.may_shrink):
        shape = {name: value for name, value in each.shape.items() if name in build.plan.dimensions}
        with suppress(InputError):
            found.append(WeightedShape(shape=bind(build, shape).shape))
    return tuple(found)


class ShapeSearch:
    def __init__(self, runner: RunnerClient, build: Build) -> None:
        self.runner, self.build = runner, build
        self.space = ShapeSpace(build, runner.info.facts)
        self.launch_range = LaunchRange(build, self.space, runner.info.facts)
        self.original = Original(build.runnable)
        self.on_gpu = on_gpu = runner.info.facts.is_gpu
        least = bind(build, build.plan.sized_at).size if build.plan.sized_at else 0
        small, long = ((0.02, 64), (0.15, 256)) if on_gpu else ((0.03, 8), (1.5, 64))
        self.small_budget, self.long_budget = (LaunchBudget(time, least + (mib << 20)) for time, mib in (small, long))
        self._seconds: dict[str, float | None] = {}
        self._usual = {format_shape(shape): took / 1e6 for shape, took in build.plan.captured_us}
        """The original's seconds at a shape: in the program, or else in its first run here."""
        self._hangs = 0
        self._fault: tuple[Launch, KernelFaultError] | None = None

    async def free_bytes(self) -> int:
        """Frees what the runner holds for earlier cases, too."""
        return await self.runner.call(ORIGINAL_SECONDS, RunnerServer.free_bytes)

    async def supplied(self, case: Case) -> Case:
        """The case with the arrays of the plan's `setup` function, if it has one."""
        if case.launch.setup is None:
            return case
        return case.changed(launch=(await self.runner.setup_inputs.supply(case.launch, self.build.binary)).launch)

    async def with_inputs_held(self, case: Case) -> Case:
        """Sends the runner whatever contents the case takes from files."""
        case = await self.supplied(case)
        self.runner.use_original(self.original)
        if case.reads_files:
            for piece in await self.runner.call(ORIGINAL_SECONDS, RunnerServer.lacks, case):
                await self.runner.call(
                    ORIGINAL_SECONDS, RunnerServer.hold, piece, await asyncio.to_thread(read_piece, piece)
                )
        return case

    async def observe(self, case: Case, seconds: float = ORIGINAL_SECONDS) -> Observation:
        held = await self.with_inputs_held(case)
        observation = await self.runner.call(self.patience(case.launch, seconds), RunnerServer.run_original, held)
        if observation.written:
            self._usual.setdefault(format_shape(case.launch.shape), observation.seconds)
        return observation

    def patience(self, launch: Launch, most: float) -> float:
        """Many cases may hang an original, as drawn integers do a lock, and each would cost `most` seconds."""
        usual = self._usual.get(format_shape(launch.shape), self._from_capture(launch.shape, least=1))
        if usual is None or not self.on_gpu:
            return most
        return min(most, _HANG_SECONDS + _HANG_FACTOR * usual + launch.size / _FILLED_A_SECOND)

    def _from_capture(self, shape: Shape, least: float = 0.0) -> float | None:
        """Seconds, if they grow with the square of each size. `least` bounds what a smaller size is taken to save."""
        if not (known := self.build.plan.captured_us):
            return None
        (own, took), sizes = known[0], self.space.sizes
        ratios = (max(abs(shape.get(name, 1)) / (abs(own.get(name, 1)) or 1), least) for name in sizes)
        return took / 1e6 * math.prod(each * max(each, 1) for each in ratios)

    async def working_case(self, launch: Launch, *, timed: bool) -> tuple[Case, Observation]:
        """A case in which the original writes something, and finite values if any inputs give them."""
        name, where = f"`{self.build.instance}`", format_shape(launch.shape)
        found = None
        for contents in (Contents.SIGNED, Contents.POSITIVE, Contents.CONSTANT):
            case = await self.supplied(Case(launch=launch, contents=contents, seed=1, timed=timed))
            try:
                observation = await self.observe(case)
            except KernelFaultError as fault:
                raise self._fails(launch, fault) from fault
            except MemoryError as error:
                raise InputError(f"{name} needs {launch.size / 2**30:.1f} GiB at {where}, more than is free.").advise(
                    Remedy.SHAPES, "Use smaller --shapes."
                ) from error
            if observation.written and not observation.nonfinite:
                return case, observation
            found = found or ((case, observation) if observation.written else None)
        if found is None:
            raise InputError(f"{name} writes nothing at {where}, so there is nothing to time or compare.", ANNOTATE)
        await self.observe(found[0])
        return found

    async def timed_case(self, launch: Launch) -> Case:
        """The case to time, which is then resident: on the program's own contents, where the original runs on them."""
        if launch.has_captured:
            with suppress(KernelFaultError, MemoryError):
                case = Case(launch=launch, contents=Contents.SIGNED, seed=1, timed=True, as_captured=True)
                await self.observe(case)
                return case
        return (await self.working_case(launch, timed=True))[0]

    async def writes(self, launch: Launch) -> bool:
        """True too where it faults, which `working_case` reports."""
        with suppress(KernelFaultError, MemoryError):
            return bool((await self.observe(Case(launch=launch, contents=Contents.SIGNED, seed=1))).written)
        return True

    async def faults(self, launch: Launch) -> bool:
        """False too where it hangs, which is too slow to learn again at other shapes."""
        try:
            await self.observe(Case(launch=launch, contents=Contents.SIGNED, seed=1))
        except KernelFaultError as fault:
            return not isinstance(fault, KernelTimeoutError)
        return False

    async def instead_of(self, shape: Shape) -> Launch | None:
        """For a shape of kopt's choice at which the original faults: its sizes in another order, or smaller ones."""
        least = await asyncio.to_thread(self.cheapest, shape)
        smaller = [least.shape, *self.space.alternatives(least.shape)] if least else []
        for other in (*self.space.alternatives(shape)[:1], *smaller):
            launch = None if self._hangs else await self.approach(other, self.small_budget)
            if launch and not await self.faults(launch) and await self.writes(launch):
                return launch
        return None

    async def first_difference(self, cases: Iterable[Case]) -> RejectedError | None:
        """From the original's reference. No case is left out: where a trusted original may fail, a draft may not."""
        for case in cases:
            try:
                await self.observe(case)
                difference = (await self.runner.call(4 * ORIGINAL_SECONDS, RunnerServer.audit)).difference
            except KernelFaultError as fault:
                return RejectedError(Cause.FAULT, fault, case)
            if difference:
                return RejectedError(Cause.MISMATCH, difference, case)
        return None

    def _fails(self, launch: Launch, fault: KernelFaultError) -> InputError:
        where = f"`{self.build.instance}` itself fails at {format_shape(launch.shape)}"
        return InputError(f"{where}: {fault}.", f"Fix the kernel, or: {ANNOTATE}")

    def no_shape(self, wanted: str) -> InputError:
        """Why `approach` reached nothing."""
        if self._fault:
            return self._fails(*self._fault)
        return InputError(f"kopt found no {wanted}.", f"{self.space.failure()} {ANNOTATE}")

    @cached_property
    def _ordinary_threads(self) -> int:
        """The most threads for each unit of work that a launch ordinarily has: a block, or a grid that is fixed."""
        least = self.space.nearest(dict.fromkeys(self.build.plan.dimensions, 1))
        launch = None if least is None else self.space.bound(least)
        return max(_MOST_BLOCK_THREADS, thread_count(launch) if launch else 0)

    def _outgrows_shape(self, launch: Launch) -> bool:
        """Whether it has more threads than its shape accounts for, as where the host computes `1 << n`."""
        return thread_count(launch) > self._ordinary_threads * self.space.work(launch.shape)

    def _growth(self, smaller: Launch, larger: Launch) -> float:
        """How many times the work of one launch the other has."""
        if self._outgrows_shape(larger):
            return thread_count(larger) / thread_count(smaller)
        return self.space.work(larger.shape) / self.space.work(smaller.shape)

    def _surely_cheap(self, launch: Launch) -> bool:
        shape, work = launch.shape, self.space.work(launch.shape)
        if self._outgrows_shape(launch):
            return False
        if self.on_gpu:
            is_quick = (self._from_capture(shape) or 0) <= self.small_budget.seconds
            return is_quick and work <= 2**24 and all(shape[name] <= 2**13 for name in self.space.unstrided)
        return work <= 2**11

    def _shrunk(self, launch: Launch) -> Shape | None:
        """A shape with about a quarter of the work. For a dimension that is an exponent, that is 2 less."""
        for name in self.space.sizes if self._outgrows_shape(launch) else ():
            lower = self.space.launch(launch.shape | {name: max(launch.shape[name] - 2, 1)})
            if lower and 2 * thread_count(lower) <= thread_count(launch):
                return lower.shape
        return self.space.shrink(launch.shape)

    def _growing_launches(self, target: Shape, size_limit: int) -> list[Launch]:
        """Launches of growing size, from one that is surely cheap up to `target`."""
        steps: list[Launch] = []
        shape = self.space.nearest(target)
        while shape is not None and (launch := self.space.launch(shape)):
            if launch.size <= size_limit:
                steps.insert(0, launch)
                if self._surely_cheap(launch):
                    break
            shape = self._shrunk(launch)
        return steps

    def cheapest(self, target: Shape) -> Launch | None:
        """The first launch that `approach` would run."""
        return next(iter(self._growing_launches(target, self.small_budget.size)), None)

    async def _time(self, launch: Launch, *, is_quick: bool = False) -> float | None:
        key = format_shape(launch.shape)
        if key not in self._seconds:
            large = launch.size > self.small_budget.size
            try:
                case = Case(launch=launch, contents=Contents.POSITIVE, seed=1, timed=large)
                is_bounded = is_quick and self.on_gpu
                observation = await self.observe(case, QUICK_GPU_SECONDS if is_bounded else ORIGINAL_SECONDS)
                self._seconds[key] = observation.seconds
            except (KernelFaultError, MemoryError) as error:
                self._seconds[key] = None
                self._hangs += isinstance(error, KernelTimeoutError)
                self._fault = (launch, error) if isinstance(error, KernelFaultError) else self._fault
        return self._seconds[key]

    async def _setup_seconds(self, launch: Launch) -> float | None:
        """None at a shape that the plan's `setup` function refuses."""
        try:
            return (await self.runner.setup_inputs.supply(launch, self.build.binary)).seconds if launch.setup else 0.0
        except InputError:
            return None

    async def approach(self, target: Shape, budget: LaunchBudget) -> Launch | None:
        """The nearest launch to `target` within the budget. It times smaller ones first: work may grow as any power."""
        if self._hangs >= _MOST_HANGS and self.build.plan.sized_at:
            return None  # Its captured contents suit no other shape, as where blocks wait for each other's flags.
        steps = await asyncio.to_thread(self._growing_launches, target, budget.size)
        reached, previous = None, None
        for step, higher in pairwise(steps):
            making = await self._setup_seconds(step)
            if making is None or (seconds := await self._time(step, is_quick=reached is not None)) is None:
                return reached
            seconds = max(seconds, making * budget.seconds / _SETUP_SECONDS)
            reached = step
            growth = max(self._growth(step, higher), higher.size / max(step.size, 1))
            if seconds * max(growth, min(seconds / (previous or seconds or 1), 16)) > budget.seconds:
                return reached
            previous = seconds
        return steps[-1] if steps and await self._setup_seconds(steps[-1]) is not None else reached

    async def as_given(self, shape: Shape) -> Launch:
        """The launch at just this shape, unless it is too much for the CPU device."""
        launch, budget = bind(self.build, shape), LaunchBudget(_GIVEN_CPU_SECONDS, _GIVEN_CPU_BYTES)
        if self.on_gpu:
            return launch
        if launch.size > budget.size:
            need = f"{launch.size >> 20:,} MiB, and the CPU device takes {budget.size >> 20:,}"
        elif self.space.launch(shape) is None or await self._forecast(launch) <= budget.seconds:
            return launch  # If the original fails there, running it says how.
        else:
            need = f"over {budget.seconds:g} s a launch on the CPU device"
        raise TooLargeError(
            f"`{self.build.instance}` cannot be verified at {format_shape(shape)}: it needs {need}."
        ).advise(Remedy.SHAPES, "Use a GPU, or give smaller --shapes.")

    async def _forecast(self, launch: Launch) -> float:
        """Its seconds, in proportion to those of a smaller launch."""
        size = launch.size if self._outgrows_shape(launch) else launch.size // 4
        smaller = await self.approach(launch.shape, LaunchBudget(_GIVEN_CPU_SECONDS / 40, size))
        seconds = await self._time(smaller) if smaller else None
        return seconds * self._growth(smaller, launch) if smaller and seconds else 0.0

    async def least(self, target: Shape) -> Launch | None:
        """A small launch near `target` or, for a kernel whose text fixes large sizes, the least that it allows."""
        launch, size = await self.approach(target, self.small_budget), self.small_budget.size
        if launch or self._fault or not await asyncio.to_thread(self._growing_launches, target, sys.maxsize):
            return launch
        # Verifying holds a second copy of the outputs, and a truth up to four times as wide.
        limit = await self.free_bytes() // 8 if self.on_gpu else self.long_budget.size
        while not (steps := await asyncio.to_thread(self._growing_launches, target, size)):
            if size >= limit:
                raise self._too_large(f"more than {limit >> 20:,} MiB")
            size = min(2 * size, limit)
        if size == self.small_budget.size:
            return None  # Its size was not the obstacle.
        if not self.on_gpu and await self._is_slow(steps[0]):
            raise self._too_large(f"more than {self.long_budget.seconds} s a launch")
        return steps[0]

    async def _is_slow(self, launch: Launch) -> bool:
        case = Case(launch=launch, contents=Contents.POSITIVE, seed=1)
        try:
            observation = await self.observe(case, _LARGE_CPU_SECONDS)
        except KernelTimeoutError:
            return True
        except KernelFaultError as fault:
            raise self._fails(launch, fault) from fault
        return observation.seconds > self.long_budget.seconds

    def _too_large(self, need: str) -> TooLargeError:
        facts = self.runner.info.facts
        device, instead = (facts.name, "a larger GPU") if facts.is_gpu else ("the CPU device", "a GPU")
        return TooLargeError(
            f"At its smallest, `{self.build.instance}` needs {need}, which is too much to verify on {device}.",
            f"Use {instead}, lower its constants, or make its sizes parameters.",
        )

    async def filling_shape(self) -> Shape:
        """A shape that fills the GPU, fits its free memory, and takes well under a second."""
        free = await self.free_bytes()
        target = await asyncio.to_thread(self.space.full, free)
        launch = None if target is None else await self.approach(target, LaunchBudget(0.25, free))
        if launch is None and target is not None and (smallest := self._growing_launches(target, free)[:1]):
            # It may need its sizes in another order, as a kernel for tall matrices does.
            for other in () if self._hangs else self.space.alternatives(smallest[0].shape):
                if (found := await self.approach(other, LaunchBudget(0.25, free))) and await self._time(found):
                    return found.shape
            await self.working_case(smallest[0], timed=False)
        if launch is None:
            raise self.no_shape(f"shape at which `{self.build.instance}` stays inside its buffers")
        return launch.shape
