"""Cases that stand in for launches that kopt has no plan for, does not verify, or cannot see."""

import asyncio
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.hardware import DEFAULT_SHARED_BYTES, WARP
from kopt_daemon.core.launch import Dim3, Launch, LaunchConfig, Struct, Value
from kopt_daemon.core.plan import LaunchPlan, OtherLaunch, Slot
from kopt_daemon.core.shape import Shape
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.ptx.footprint import trace_footprint
from kopt_daemon.source.slices import special_values
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases, agree
from kopt_daemon.targets.cuda.cases.in_place import hazard
from kopt_daemon.targets.cuda.cases.shapes import resized
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import thread_count
from kopt_daemon.workload.binding import bind_plan, geometry_fault, geometry_of, with_counts
from kopt_daemon.workload.refusals import kernel_fault

_ODD_BLOCK = 3 * WARP
_MOST_SHAPES = 6


async def other_launches(context: CaseContext) -> Cases:
    """A candidate that changes the geometry has had every launch rewritten, and owes nothing under the old one."""
    plan, candidate = context.candidate.plan, context.candidate  # The original's cached plan may predate a launch.
    others = plan.others or [OtherLaunch(name="other launches")] * bool(plan.unverified)
    for other in (each for each in others if not each.obstacle):
        if (key := repr(other)) not in context.stand_ins:
            context.stand_ins[key] = [case.changed(is_stand_in=True) async for case in _standing_in(context, other)]
        for case in context.stand_ins[key]:
            with suppress(InputError):
                shape = case.launch.shape
                if not case.keeps_geometry or (
                    not (candidate.operator or plan.sequence)
                    and geometry_of(candidate, shape) == geometry_of(context.build, shape)
                ):
                    yield case


async def _standing_in(context: CaseContext, other: OtherLaunch) -> Cases:
    bases, shape = [context.awkward, context.even], context.awkward.launch.shape | other.shape
    if other.shape and (own := await _at_shape(context, context.build.plan, shape)):
        bases = [own] if other.arguments else [*bases, own]  # Its constants may suit its own sizes alone.
    for base in bases:
        if (usual := await _with_arguments(context, await context.ready(base), other.arguments)) is None:
            continue
        usual = usual.changed(keeps_geometry=True, note=f"standing in for {other.name}", stands_for=other.name)
        yield usual if other.block in (None, usual.launch.geometry.block) else usual.changed(stands_for="")
        for geometry in _geometries(context, usual.launch.geometry, other.block):
            if case := await _with_geometry(context, usual, geometry):
                yield case
        for name, value in _open_values(context.build, usual.launch, other) if base is bases[0] else ():
            if (varied := await _with_arguments(context, usual, {**other.arguments, name: str(value)})) is None:
                continue
            if await asyncio.to_thread(_grid_suffices, context.build, usual.launch, varied.launch):
                yield varied.changed(stands_for="")
    async for case in _beyond_assumptions(context, other):
        yield case.changed(note=f"standing in for {other.name}")


def _geometries(context: CaseContext, usual: LaunchConfig, shown: Dim3 | None) -> Iterator[LaunchConfig]:
    """One block, fewer and more, along each axis that the kernel reads; and other blocks, unless one is `shown`."""
    binary, (x, y, z) = context.build.binary, usual.block
    blocks = [(x // 2, y, z), (2 * x, y, z), *([(x, y // 2, z), (x, 2 * y, z)] if y > 1 else [(_ODD_BLOCK, 1, z)])]
    is_read = [f"ctaid.{axis}" in binary.ptx for axis in "xyz"]
    pairs: list[tuple[tuple[int, ...], Dim3]] = []
    for block in (
        [shown] if shown else [usual.block, *(each for each in blocks if min(each) and math.prod(each) % WARP == 0)]
    ):
        axes = zip(usual.grid, usual.block, block, is_read, strict=True)
        covering = tuple(-(-count * old // new) if read else count for count, old, new, read in axes)
        pairs += [(covering, block), (usual.grid, block)]
        for axis, count in enumerate(covering if block in (shown, usual.block) else ()):
            counts = (1, -(-count // 3), 2 * count + 1) if is_read[axis] else ()
            pairs += [
                ((1, 1, 1), block),
                *(((*covering[:axis], each, *covering[axis + 1 :]), block) for each in counts),
            ]
    for grid, block in dict.fromkeys(pairs):
        shared = usual.shared_bytes * -(-math.prod(block) // math.prod(usual.block))
        geometry = usual.model_copy(update={"grid": grid, "block": block, "shared_bytes": shared})
        is_refused = geometry_fault(geometry) or kernel_fault(binary, geometry, context.runner.info.facts)
        if geometry != usual and not is_refused and shared <= max(usual.shared_bytes, DEFAULT_SHARED_BYTES):
            yield geometry


async def _with_geometry(context: CaseContext, usual: Case, geometry: LaunchConfig) -> Case | None:
    """The original must give its usual results, except in outputs that have a small part for each block."""
    moved = usual.launch.model_copy(update={"geometry": geometry})
    if (launch := await asyncio.to_thread(resized, context.build, usual.launch, moved)) is None:
        return None
    parts = [old for old, new in zip(moved.buffers, launch.buffers, strict=True) if old != new]
    if any(each.name not in context.unread or 2 * each.count > thread_count(usual.launch) for each in parts):
        return None
    case, names = usual.changed(launch=launch, note=f"{geometry}, {usual.note}"), {each.name for each in parts}
    with suppress(KernelFaultError):
        before, after = await context.results(usual), await context.results(case)
        if agree({name: values for name, values in after.items() if name not in names}, before):
            return case.changed(with_truth=False) if parts and context.build.plan.reference else case
    return None


async def _with_arguments(context: CaseContext, usual: Case, arguments: Mapping[str, str | None]) -> Case | None:
    """The case with these in place of the plan's own, if the original runs so."""
    if not arguments:
        return usual

    def changed(slot: Slot) -> Slot:
        return slot.model_copy(update={"value": arguments.get(slot.name, slot.value)})

    plan, buffers = context.build.plan, {each.name for each in usual.launch.buffers}
    try:
        passed = bind_plan(plan.with_slots(changed), usual.launch.shape).arguments
    except InputError:
        return None
    shown = {name: float(value or 0) for name, value in arguments.items() if value not in buffers}
    launch = usual.launch.model_copy(update={"arguments": passed})
    if case := await _fitted(context, usual.changed(launch=launch, scalars=shown)):
        for name, source in arguments.items():
            shared = case.changed(in_place=(source, name))
            if source in case.outputs and not await asyncio.to_thread(hazard, context.build, shared, launch.geometry):
                return shared
    return case


def _grid_suffices(build: Build, usual: Launch, varied: Launch) -> bool:
    """A value may be a size that calls for more blocks. That shows where more would touch more, unlike before."""

    def is_covered(launch: Launch) -> bool:
        geometry = launch.geometry.model_copy(update={"grid": tuple(each + 1 for each in launch.geometry.grid)})
        larger = launch.model_copy(update={"geometry": geometry})
        return resized(build, launch, larger) == larger

    return is_covered(varied) or not is_covered(usual)


def _open_values(build: Build, launch: Launch, other: OtherLaunch) -> Iterator[tuple[str, float]]:
    """A neighbour of each value that the other launch need not pass, and those that the kernel tests it against."""
    code = build.program.text
    passed = (
        value for each in launch.arguments for _, value in (each.fields if isinstance(each, Struct) else [(0, each)])
    )
    for slot, usual in zip(build.plan.slots, passed, strict=False):
        if slot.name in other.open_arguments and isinstance(usual, Value):
            name = slot.name.rpartition(".")[2]
            values = {usual.value + 1, *special_values.compared_values(code, name)}
            values |= {usual.value - 1, usual.value // 2 + 1} if usual.value > WARP else set()
            values |= {0} if usual.value == 1 and not special_values.divides_by(code, name) else set()
            yield from ((slot.name, value) for value in sorted(values - {usual.value}))


async def _beyond_assumptions(context: CaseContext, other: OtherLaunch) -> Cases:
    """Shapes that only the planned launch rules out: next to the usual one, and to the numbers in the rules."""
    plan, usual = context.build.plan, context.even.launch.shape
    assumptions = tuple(each for each in plan.assumptions if each not in other.unmet)
    conditions = tuple(each for each in plan.conditions if each.holds not in other.unmet)
    freed = plan.model_copy(update={"assumptions": assumptions, "conditions": conditions})
    rules = " ".join([*other.unmet, *(each.text for each in plan.conditions if each.holds in other.unmet)])
    numbers = [int(each) for each in re.findall(r"\b\d+\b", rules)]
    for name in plan.dimensions if other.unmet else ():
        values = sorted({max(each + step, 1) for each, step in product((usual[name], *numbers), (1, -1, 2))})
        shapes = [usual | {name: value} for value in values if not _binds(plan, usual | {name: value})]
        for shape in shapes[:: -(-len(shapes) // _MOST_SHAPES) or 1]:
            if case := await _at_shape(context, freed, shape):
                yield case


def _binds(plan: LaunchPlan, shape: Shape) -> Launch | None:
    with suppress(InputError):
        return bind_plan(plan, shape)
    return None


async def _at_shape(context: CaseContext, plan: LaunchPlan, shape: Shape) -> Case | None:
    launch = _binds(plan, shape)
    return await _fitted(context, context.case(launch)) if launch and not launch.setup else None


async def _fitted(context: CaseContext, case: Case) -> Case | None:
    """The plan's extents and outputs need not hold for this launch, so they are traced and observed."""
    launch = case.launch
    footprint = await asyncio.to_thread(trace_footprint, context.build.binary, launch)
    uses = [(each, use) for each in launch.buffers if not each.symbol and (use := footprint.buffers.get(each.name))]
    if footprint.fault or any(use.low < 0 for _, use in uses):
        return None
    launch = with_counts(launch, {each.name: max(each.count, -(-use.high // each.element.size)) for each, use in uses})
    if launch.size > max(context.shape_search.small_budget.size, 2 * context.even.launch.size):
        return None
    overrides = {name: kind for name, kind in case.overrides.items() if kind is not Contents.POISON}
    case = case.changed(launch=launch, overrides=overrides, with_truth=not context.build.plan.reference)
    try:
        written = (await context.shape_search.observe(case, context.deadline)).written
    except KernelFaultError:
        return None
    return case.changed(outputs=written)
