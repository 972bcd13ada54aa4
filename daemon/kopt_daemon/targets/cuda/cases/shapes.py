"""Cases that vary the launch: its sizes, signs, block size and alignment."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import suppress

from kopt_daemon.core.build import Build
from kopt_daemon.core.device import CPU
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate, names_in
from kopt_daemon.core.hardware import DEFAULT_SHARED_BYTES
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents, OverlayPattern, Required
from kopt_daemon.ptx.footprint import misbehaviour, trace_footprint
from kopt_daemon.source.text.brackets import conjuncts
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.overflow import adds_shorts
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ANNOTATE, ORIGINAL_SECONDS, LaunchBudget
from kopt_daemon.workload.binding import bind
from kopt_daemon.workload.refusals import kernel_fault

_SPIKE = 48.0
_SCALES = (0.25, 0.5, 2, 4)
_ODD_WARP_SCALES = (0.375, 0.625, 3)
"""From 256 threads: 3, 5 and 24 warps, none a power of two."""
_LEAST_SHARE = 64
_FEW_ELEMENTS = 1024
_FOLD_BUDGET = LaunchBudget(6.0, 512 << 20)


async def small_sizes(context: CaseContext) -> Cases:
    for index, launch in enumerate(context.small):
        yield context.case(launch, Contents.POSITIVE if index % 2 else None, guard="start" if index % 3 == 2 else "end")


async def long_sizes(context: CaseContext) -> Cases:
    space, budget = context.space, context.shape_search.long_budget
    floats = {each.name for each in context.floats}
    for launch in await context.launches(space.long(), budget):
        yield context.case(launch)
        length = max(launch.shape.values(), default=1)
        reduces = launch.shape and any(each.count < length for each in launch.buffers if each.name in context.outputs)
        if context.on_gpu or len(space.sizes) == 1 or reduces:
            # Constant, but for large values where a long sum is likeliest to lose a term or to count one twice.
            long = [each for each in launch.buffers if each.name in floats and each.count >= length]
            yield context.case(launch, Contents.CONSTANT).with_overlay(long, OverlayPattern.ENDS, _SPIKE, length=length)
    for launch in await context.launches(space.long_and_round() if context.on_gpu else (), budget):
        yield context.case(launch, Contents.POSITIVE)


async def empty_sizes(context: CaseContext) -> Cases:
    """Size 0, in each dimension at which the original's launch is still valid."""
    for name in () if context.even.launch.setup else context.space.sizes:
        if case := await _emptied(context, context.awkward, name) or await _emptied(context, context.even, name):
            yield case


async def _emptied(context: CaseContext, usual: Case, name: str) -> Case | None:
    build = context.build
    with suppress(InputError, KernelFaultError):
        launch = bind(build, usual.launch.shape | {name: 0}, may_be_empty=True)
        if all(buffer.count for buffer in launch.buffers) or misbehaviour(build.binary, launch):
            return None
        outputs = usual.outputs & {buffer.name for buffer in launch.buffers if buffer.count}
        case = usual.changed(
            launch=launch, outputs=outputs, required=Required.FINITE, with_truth=not build.plan.reference
        )
        # A mean of nothing is NaN, so no caller asks for one.
        if not (await context.shape_search.observe(case, context.deadline)).nonfinite:
            return case
    return None


async def negative_strides(context: CaseContext) -> Cases:
    """Integers whose sign the original tests: each alone and all together, negated and at -1, and with the other
    strides as they are and contiguous."""
    space, names = context.space, context.signed
    shapes: list[Shape] = []
    for base in (case.launch.shape for case in (context.awkward, context.even) if names):
        for start in (base, space.strides.contiguous({name: base[name] for name in space.unstrided})):
            for chosen in (*([name] for name in names), names):
                shapes += [start | {name: -abs(start[name]) for name in chosen}, start | dict.fromkeys(chosen, -1)]
    for launch in map(space.launch, {format_shape(shape): shape for shape in shapes}.values()):
        # A negative step may read before a buffer's start, where no unmapped page stops it.
        if launch and not misbehaviour(context.build.binary, launch):
            yield context.case(launch)


async def past_int16(context: CaseContext) -> Cases:
    """Sizes at which a signed 16-bit index is negative, and faults. At a long one it has wrapped into its buffer."""
    if adds_shorts(context.build, context.candidate):
        for launch in await context.launches(context.space.past_int16(), context.shape_search.long_budget):
            yield context.case(launch, guard="start")


async def warp_counts(context: CaseContext) -> Cases:
    """Shapes at which the candidate's block has a number of warps that no case has given it yet."""
    search, tried = context.shape_search, [case.launch.shape for case in context.passed]
    for shape in await asyncio.to_thread(search.launch_range.other_warp_counts, context.candidate, tried):
        if launch := await search.approach(shape, search.small_budget):
            yield context.case(launch)


async def folded_grids(context: CaseContext) -> Cases:
    search, tried = context.shape_search, [case.launch.shape for case in context.passed]
    for shape in await asyncio.to_thread(search.launch_range.folded_grids, context.candidate, tried):
        if (launch := await search.approach(shape, _FOLD_BUDGET)) and launch.shape == shape:
            yield context.case(launch).changed(with_truth=False)


async def alignments(context: CaseContext) -> Cases:
    names = [buffer.name for buffer in context.even.launch.buffers if not buffer.symbol]
    yield context.awkward.changed(guard="exact end")
    yield context.even.changed(misaligned=frozenset(names))
    for launch in context.small[:1]:  # It ends before the first aligned address.
        yield context.case(launch).changed(misaligned=frozenset(names))
    for name in names if len(names) > 1 else ():
        yield context.even.changed(misaligned=frozenset({name}))


async def block_sizes(context: CaseContext) -> Cases:
    """Other block sizes, where the launcher leaves that to its caller and the original works with them."""
    for usual in (context.awkward, context.even):
        for launch in _at_other_block_sizes(context.build, usual.launch):
            with suppress(KernelFaultError):
                if await _works(context, usual, varied := usual.changed(launch=launch)):
                    yield varied


def _at_other_block_sizes(build: Build, usual: Launch) -> Iterator[Launch]:
    plan = build.plan
    if plan.launcher is None or plan.setup or plan.origin == "capture":
        return
    met = {(usual.geometry, usual.arguments)}
    for key, name in plan.launcher.block_sizes:
        chosen = int(dict(plan.launcher.inputs)[key])
        for scale in (*_SCALES, *_ODD_WARP_SCALES):
            with suppress(InputError):
                # A flag that is off is tried on.
                launch = bind(build, usual.shape | {name: int(chosen * scale) if chosen else 1})
                is_whole = scale in _SCALES or math.prod(launch.geometry.block) % 32 == 0
                fits = launch.geometry.shared_bytes <= DEFAULT_SHARED_BYTES
                if is_whole and fits and (launch.geometry, launch.arguments) not in met:
                    met.add((launch.geometry, launch.arguments))
                    if not kernel_fault(build.binary, launch.geometry, CPU) and (
                        fitted := resized(build, usual, launch)
                    ):
                        yield fitted


def resized(build: Build, usual: Launch, launch: Launch) -> Launch | None:
    """It must touch what the usual launch does, except for buffers with a part for each block."""
    before, after = (trace_footprint(build.binary, each) for each in (usual, launch))
    if after.fault:
        return None
    if not (before.complete and after.complete):
        return launch
    old_blocks, new_blocks = (math.prod(each.geometry.grid) for each in (usual, launch))
    buffers = []
    for buffer in launch.buffers:
        old, new = (each.buffers[buffer.name].high if buffer.name in each.buffers else 0 for each in (before, after))
        if old != new and old * new_blocks != new * old_blocks:
            return None
        buffers.append(buffer if old == new else buffer.model_copy(update={"count": -(-new // buffer.element.size)}))
    return launch.model_copy(update={"buffers": tuple(buffers)})


async def _works(context: CaseContext, usual: Case, varied: Case) -> bool:
    """It must give the usual results. Where those are not comparable, it must at least give finite ones."""
    runner, launch = context.runner, varied.launch
    if (launch.buffers, launch.arguments) != (usual.launch.buffers, usual.launch.arguments):
        return not (await context.shape_search.observe(varied)).nonfinite
    await context.expect(usual)
    runner.use_candidate(context.build.runnable)
    try:
        seconds = context.shape_search.patience(launch, ORIGINAL_SECONDS)
        return not (await runner.call(seconds, RunnerServer.run_candidate, launch.geometry, 0)).difference
    finally:
        runner.use_candidate(None)


def refuse_degenerate(context: CaseContext) -> None:
    """Raises `InputError` if the cases show too little of a kernel for a verdict to hold in general."""
    build, space, even = context.build, context.space, context.even.launch
    for name in () if build.plan.setup else space.lengths:  # A `setup` function chooses which shapes there are.
        if all(case.launch.shape[name] <= 1 for case in context.cases) and not _is_held_at_one(build, name):
            raise InputError(
                f"kopt found no shape with `{name}` above 1 at which `{build.instance}` runs, so a verdict would say "
                f"nothing about other sizes.",
                f"{ANNOTATE} If it is always 1, add `// kopt: assume {name} == 1`.",
            )
    if build.plan.origin == "annotation" and _touches_little(build, even):
        raise InputError(
            f"At {format_shape(even.shape)}, `{build.instance}` touches only the start of each buffer, so a "
            "verdict would say nothing about the rest.",
            "Check the `// kopt: launch` and `arg` annotations.",
        )


def _is_held_at_one(build: Build, name: str) -> bool:
    """By a rule about it alone, which the verdict shows."""
    rules = (rule for each in build.plan.assumptions for rule in conjuncts(each) if names_in(rule) == (name,))
    return any(not evaluate(rule, {name: 2}) for rule in rules)


def _touches_little(build: Build, launch: Launch) -> bool:
    """An inferred extent ends where the kernel does, but a stated one may lie far beyond what its launch covers."""
    large = [each for each in launch.buffers if each.count >= _FEW_ELEMENTS and not each.symbol]
    footprint = trace_footprint(build.binary, launch) if large and not launch.setup else None
    if footprint is None or not footprint.complete:
        return False
    uses = [(use, each) for each in large if (use := footprint.buffers.get(each.name))]
    return bool(uses) and all(use.high * _LEAST_SHARE < each.size and not use.follows_data for use, each in uses)
