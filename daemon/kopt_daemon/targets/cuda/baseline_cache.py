"""All that the gate learns about an original once, and reuses for each candidate."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kopt_daemon.core.build import Binary, Build, Program
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError, UnavailableError
from kopt_daemon.core.expression import names_in
from kopt_daemon.core.launch import Launch, Struct, Value
from kopt_daemon.core.outcome import Timing
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.core.source import Kernel
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.values import laid_out
from kopt_daemon.ptx.footprint import trace_footprint
from kopt_daemon.ptx.traits import compactions, has_sums
from kopt_daemon.source.slices.precision import promotions
from kopt_daemon.source.text.decoding import read_text
from kopt_daemon.targets.cuda.cases.captured_contents import with_workable_floats
from kopt_daemon.targets.cuda.cases.context import CaseContext
from kopt_daemon.targets.cuda.cases.generators import When, generators
from kopt_daemon.targets.cuda.cases.shapes import refuse_degenerate
from kopt_daemon.targets.cuda.overflow import vast_launches
from kopt_daemon.targets.cuda.runner.client import Original
from kopt_daemon.targets.cuda.runner.messages import Case, Compaction, Oracle, ReferenceFunction
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ANNOTATE, ORIGINAL_SECONDS, ShapeSearch, TooLargeError
from kopt_daemon.workload.binding import bind

Compiler = Callable[[Program], Awaitable[Binary | None]]

_FLOATS = frozenset({Element.F16, Element.BF16, Element.F32})
_SMALL_SETTING = 3
_EXACTLY = "the original, exactly but for elements that lie on a rounding boundary"


@dataclass
class BaselineCache(CaseContext):
    truth: str = ""
    """What outputs are compared with, for the report."""
    vast: list[Launch] = field(default_factory=list)
    """Launches past 2^31 elements, which are traced for index overflow."""
    excluded: set[str] = field(default_factory=set)
    """Cases at which the original itself fails."""
    racing: frozenset[str] = frozenset()
    """The buffers whose drawn indices make the original's threads race."""
    screened: dict[str, Timing] = field(default_factory=dict)
    left_out: str = ""
    """Why there are no cases."""
    compiler: Compiler | None = None
    _variants: dict[Program, Binary | None] = field(default_factory=dict)
    _is_complete: bool = False

    async def complete(self) -> None:
        """Adds the generators' cases to the first two. A screening needs none of them, and most searches end there."""
        if self._is_complete or self.left_out:
            return
        self.cases = self.cases[:2]  # An attempt that was cancelled may have left more.
        try:
            await self.start()
            for generator in generators(When.PER_ORIGINAL):
                self.cases += await generator.cases(self)
            refuse_degenerate(self)
        except (InputError, TooLargeError) as error:
            self.left_out = _why_left_out(self.build, error)
            return
        self.vast = await asyncio.to_thread(vast_launches, self.space, thorough=False)
        self._is_complete = True

    async def variants(self, programs: Sequence[Program]) -> tuple[Binary, ...]:
        """Those of these rewrites of the original that build. Few trials need any, so each is built on first use."""
        for program in programs:
            if program not in self._variants and program != self.shape_search.build.program and self.compiler:
                try:
                    self._variants[program] = await self.compiler(program)
                except UnavailableError:
                    self._variants[program] = None
        return tuple(filter(None, map(self._variants.get, programs)))

    def drop_truth(self) -> None:
        oracle = self.shape_search.original.oracle.model_copy(update={"widened": frozenset(), "reference": None})
        self.shape_search.original = Original(self.shape_search.build.runnable, oracle)
        self.truth = "the original's scale, type and own variation, since kopt could not run it in double precision"


async def learn_baseline(shape_search: ShapeSearch, kernel: Kernel, compiler: Compiler) -> BaselineCache:
    """As much as a screening needs. `BaselineCache.complete` learns the rest."""
    shape_search = await with_workable_floats(shape_search)
    try:
        baseline = await _learn_baseline(shape_search, kernel, compiler)
        if build := await _without_carried_scratch(baseline):
            return await _learn_baseline(ShapeSearch(shape_search.runner, build), kernel, compiler)
        return baseline
    except (InputError, TooLargeError) as error:
        return BaselineCache(shape_search, shape_search.build, left_out=_why_left_out(shape_search.build, error))


def _why_left_out(build: Build, error: InputError | TooLargeError) -> str:
    """A later iteration of a host loop may have nothing to do, and a guessed type may not work. Any other must."""
    if not build.plan.is_optional:
        raise error
    return error.cause.removesuffix(".")


async def _learn_baseline(shape_search: ShapeSearch, kernel: Kernel, compiler: Compiler) -> BaselineCache:
    plan, targets = shape_search.build.plan, (shape_search.space.awkward(), shape_search.space.round())
    if plan.shapes and (plan.origin == "capture" or plan.setup):
        awkward, even = [await _within_capture(shape_search, shape) for shape in targets]
        # Its inputs may exist at no other shape.
        own = bind(shape_search.build, plan.shapes[0].shape)
        awkward, even = awkward or even or own, even or awkward or own
    else:
        awkward, even = [await _working(shape_search, shape) for shape in targets]
    if awkward is None or even is None:
        raise shape_search.no_shape(f"small shape at which `{shape_search.build.instance}` itself runs")
    baseline = BaselineCache(shape_search, shape_search.build, kernel.parameters, compiler=compiler)
    case, observation = await shape_search.working_case(even, timed=False)
    baseline.contents, baseline.outputs = case.contents, observation.written
    await _choose_truth(baseline, kernel, compiler, [baseline.case(awkward), baseline.case(even)])
    await _find_unread(baseline, even)
    await baseline.expect(baseline.case(even))
    # Zeros from a kernel that reads nothing are its purpose, and no sign of unsuitable inputs.
    footprint = await asyncio.to_thread(trace_footprint, shape_search.build.binary, even)
    only_writes = footprint.complete and not any(use.read for use in footprint.buffers.values())
    may_be_zeros = only_writes and not plan.guess  # With a guessed type, the compiler may have dropped the reads.
    if not await shape_search.runner.call(ORIGINAL_SECONDS, RunnerServer.rejects_blanks, may_be_zeros):
        raise InputError(
            f"At {format_shape(even.shape)}, the output of `{baseline.build.instance}` cannot be told from zeros or "
            f"from doing nothing, so no comparison with it can be trusted.",
            f"{ANNOTATE} Check any `tolerance` too.",
        )
    baseline.cases = [baseline.case(awkward), baseline.case(even)]
    try:
        refuse_degenerate(baseline)
    except InputError:  # More cases may cure that. If not, no search should begin.
        await baseline.complete()
    return baseline


async def _without_carried_scratch(baseline: BaselineCache) -> Build | None:
    """Scratch whose old contents a sequence reads may carry values from one run to the next, so it is an output."""
    build, carried = baseline.build, set()
    if baseline.left_out or not (sequence := build.plan.sequence):
        return None
    for case, at in itertools.product((baseline.awkward, baseline.even), sequence.scratch):
        for name in case.launch.buffers_at((at,)):
            await baseline.expect(case)
            with suppress(KernelFaultError):
                if await _ignores_contents(baseline, case.launch, name):
                    continue
            carried.add(at)
    kept = sequence.model_copy(update={"scratch": tuple(at for at in sequence.scratch if at not in carried)})
    return build.model_copy(update={"plan": build.plan.model_copy(update={"sequence": kept})}) if carried else None


async def _within_capture(shape_search: ShapeSearch, target: Shape) -> Launch | None:
    """Captured buffers are known to hold up to the captured shape, and may not suit every smaller one."""
    most = shape_search.build.plan.sized_at
    capped = {name: min(value, most.get(name, value)) for name, value in target.items()}
    launch = await shape_search.approach(capped, shape_search.small_budget)
    try:
        if launch and most:
            await shape_search.working_case(launch, timed=False)
    except InputError:
        return None
    return None if launch and not most and await shape_search.faults(launch) else launch


async def _working(shape_search: ShapeSearch, target: Shape) -> Launch | None:
    first = await _writing(shape_search, target)
    if first and not await shape_search.faults(first):
        return first
    return await shape_search.instead_of(first.shape if first else target) or first


async def _writing(shape_search: ShapeSearch, target: Shape) -> Launch | None:
    """An integer that is no size may be an exponent or an offset, and so large that the kernel has nothing to do."""
    sizes = {name for each in shape_search.build.plan.buffers for name in names_in(each.extent)}
    launch, settings = await shape_search.least(target), [name for name in target if name not in sizes]
    if launch is None or not settings or await shape_search.writes(launch):
        return launch
    return await shape_search.least(target | dict.fromkeys(settings, _SMALL_SETTING)) or launch


def _reference(location: str, kernel: Kernel) -> ReferenceFunction:
    path, _, function = location.rpartition(":")
    try:
        text = read_text(Path(path))
    except InputError as error:
        raise InputError("The reference cannot be read.", f"{error} Or fix the `reference` annotation.") from error
    return ReferenceFunction(
        path=path, text=text, function=function, parameters=tuple(p.name for p in kernel.parameters)
    )


async def _choose_truth(baseline: BaselineCache, kernel: Kernel, compiler: Compiler, cases: list[Case]) -> None:
    shape_search, build = baseline.shape_search, baseline.build
    plain = Oracle(tolerance=build.plan.tolerance, has_sums=has_sums(build.binary))

    async def agrees(oracle: Oracle, promoted: Binary | None = None) -> bool:
        shape_search.original = Original(build.runnable, oracle, promoted)
        try:
            return all([await baseline.expect(case) for case in cases])
        except KernelFaultError:
            return False

    launch = cases[0].launch
    if build.plan.reference:
        reference = _reference(build.plan.reference, kernel)
        if not await agrees(plain.model_copy(update={"widened": _FLOATS, "reference": reference})):
            where = fault.sentence() if (fault := await shape_search.first_difference(cases)) else ""
            raise InputError(
                f"`{kernel.name}` disagrees with {build.plan.reference}.", f"{where} Fix one of them first."
            )
        baseline.truth = f"the reference {reference.function}"
        return
    if found := compactions(build.binary, launch):
        # A build in double precision would give its records in yet another order.
        unordered = tuple(Compaction(counter=counter, buffers=buffers) for counter, buffers in found)
        shape_search.original = Original(build.runnable, plain.model_copy(update={"compactions": unordered}))
        baseline.truth = "the original, in any order where an atomic counter sets the order"
        return
    shape_search.original = Original(build.runnable, plain)
    has_floats = any(buffer.element.is_float for buffer in launch.buffers if buffer.name in baseline.outputs)
    # Integers have no truth, but 16-bit inputs can be nudged across a rounding boundary only once they are wide.
    is_narrow = any(buffer.element in (Element.F16, Element.BF16) for buffer in launch.buffers)
    if (has_floats or is_narrow) and _can_be_promoted(launch):
        for program, widened in promotions(build.program):
            try:
                promoted = await compiler(program)
            except UnavailableError:
                continue
            if promoted and await agrees(plain.model_copy(update={"widened": widened}), promoted):
                baseline.truth = "the original built in double precision" if has_floats else _EXACTLY
                return
    baseline.drop_truth()
    if not has_floats:
        baseline.truth = _EXACTLY


def _can_be_promoted(launch: Launch) -> bool:
    """A float field that widens moves those after it, which kopt can follow only in a plain struct argument.

    A texture keeps its format, and where several pointers share a buffer, their distances would have to grow.
    """
    if not launch.model_copy(update={"relocations": ()}).has_plain_pointers:
        return False
    structs = (each for each in launch.arguments if isinstance(each, Struct) and each != laid_out(each))
    has_floats = any(
        isinstance(field, Value) and field.element.is_float for each in structs for _, field in each.fields
    )
    return not has_floats and not any(buffer.integer_lanes for buffer in launch.buffers)


async def _ignores_contents(baseline: BaselineCache, launch: Launch, buffer: str) -> bool:
    """In the resident case, which is of this launch. A poisoned flag may keep the original waiting for ever."""
    seconds = baseline.shape_search.patience(launch, ORIGINAL_SECONDS)
    return await baseline.runner.call(seconds, RunnerServer.ignores_contents, buffer)


async def _find_unread(baseline: BaselineCache, launch: Launch) -> None:
    for buffer in launch.buffers:
        if buffer.name in baseline.outputs and buffer.values is None:
            await baseline.expect(baseline.case(launch))
            try:
                if await _ignores_contents(baseline, launch, buffer.name):
                    baseline.unread |= {buffer.name}
            except KernelFaultError:
                continue
