"""Finds, by running the original, which of the indices that kopt draws it can work with.

A trace gives only an upper bound for them. A kernel may also count from 1, have a table that ends below a guessed
bound, or need each index once, as a scatter does. Indices are narrowed only where the original fails without that.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError, KilledError, UnavailableError
from kopt_daemon.core.expression import names_in
from kopt_daemon.core.launch import Allocation, Launch
from kopt_daemon.core.plan import Buffer, LaunchPlan
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.ptx.footprint import trace_footprint
from kopt_daemon.ptx.traits import Opcodes
from kopt_daemon.source.text.brackets import wrapped
from kopt_daemon.targets.cuda.runner.client import KernelTimeoutError
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.runner.server import RunnerServer
from kopt_daemon.targets.cuda.shape_search import ShapeSearch, thread_count
from kopt_daemon.workload.binding import bind

OnCpu = Callable[[Build], Awaitable[ShapeSearch]]
"""The CPU device runs blocks and threads in any order asked for. A GPU mostly repeats one, which hides a race."""

_SECONDS = 5.0
_REPEATS = 8
_DRAWS = ((Contents.POSITIVE, Contents.POSITIVE), (Contents.SIGNED, Contents.SKEWED), (Contents.TINY, Contents.SKEWED))
"""For the other buffers, which may decide whether a store is made, and for the indices."""


class WorkableIndices(NamedTuple):
    plan: LaunchPlan
    racing: frozenset[str] = frozenset()
    """The buffers whose drawn indices make the original's threads race, even if they are distinct."""


async def workable_indices(search: ShapeSearch, on_cpu: OnCpu) -> WorkableIndices:
    build, plan = search.build, search.build.plan
    drawn = [each.name for each in plan.buffers if _is_drawn(each)]
    if plan.origin == "annotation" or plan.setup or not drawn or not (launches := await _probes(search)):
        return WorkableIndices(plan)
    uses = (await asyncio.to_thread(trace_footprint, build.binary, launches[0])).buffers
    tables = {name: uses[name].indexes for name in drawn if name in uses and uses[name].indexes}
    for name in tables:
        search = await _within_tables(search, name, tables, launches)
    stored = {name for name, use in uses.items() if use.written}
    scattering = [name for name in tables if tables[name] & stored]
    # Atomics show that indices are meant to repeat. With distinct ones, a rewrite could drop them unnoticed.
    if scattering and not Opcodes.ATOMIC.is_in(build.binary.ptx):
        updating = [name for name in scattering if any(uses[each].read for each in tables[name] & stored)]
        with suppress(KernelFaultError, MemoryError):
            try:
                return await _without_races(await on_cpu(search.build), scattering, updating)
            except UnavailableError as error:  # The CPU device cannot run every kernel.
                if isinstance(error, KilledError):
                    raise
    return WorkableIndices(search.build.plan)


def _is_drawn(buffer: Buffer) -> bool:
    is_given = buffer.given and buffer.given.shape is None
    is_range = buffer.values and not (buffer.values.offsets or buffer.values.trip_counts)
    return bool(is_range and not (is_given or buffer.symbol or buffer.element.is_float))


async def _probes(search: ShapeSearch) -> list[Launch]:
    """Two launches that are surely cheap, in which the sizes rank differently."""
    targets = (search.space.awkward(), search.space.round())
    found = [await asyncio.to_thread(search.cheapest, each) for each in targets]
    return [each for each in found if each]


def _with_values(search: ShapeSearch, name: str, *assumptions: str, **fields: object) -> ShapeSearch:
    """The search with those fields of one buffer's range changed."""
    plan = search.build.plan
    plan = plan.with_buffers(
        each.model_copy(update={"values": each.values.model_copy(update=fields)})
        if each.name == name and each.values
        else each
        for each in plan.buffers
    )
    plan = plan.model_copy(update={"assumptions": tuple(dict.fromkeys((*plan.assumptions, *assumptions)))})
    return ShapeSearch(search.runner, search.build.model_copy(update={"plan": plan}))


def _keeps_timed_shapes(search: ShapeSearch) -> bool:
    with suppress(InputError):
        return all(bind(search.build, each.shape) for each in search.build.plan.shapes)
    return False


async def _within_tables(
    search: ShapeSearch, name: str, indices: Collection[str], launches: list[Launch]
) -> ShapeSearch:
    """With the widest range for this buffer at both ends of which the original runs. Unchanged if there is none."""
    for option in _ranges(search, name, launches[0]):
        with suppress(InputError):
            bound = [bind(option.build, each.shape) for each in launches]
            if _keeps_timed_shapes(option) and not await _faults_at_ends(option, bound, name, indices):
                return option
    return search


def _ranges(search: ShapeSearch, name: str, launch: Launch) -> Iterator[ShapeSearch]:
    """As planned; from 1; and where the bound is a constant that no extent rests on, below each size instead."""
    yield search
    values = next(each.values for each in search.build.plan.buffers if each.name == name and each.values)
    if values.low == "0":
        yield _with_values(search, name, f"{values.high} > 1", low="1")
    for size in sorted(search.space.lengths, key=lambda size: -launch.shape[size]) if values.high.isdecimal() else ():
        yield _with_values(search, name, high=f"min({size}, {values.high})")


async def _faults_at_ends(search: ShapeSearch, launches: list[Launch], name: str, indices: Collection[str]) -> bool:
    """With the buffer's indices all at one end of their range, and then all at the other."""

    def at_end(buffer: Allocation, is_low: bool) -> Allocation:
        if buffer.name not in indices or not buffer.values or buffer.given:
            return buffer
        low, high = buffer.values
        ends = (low, low + 1) if is_low else (high - 1, high)
        return buffer.model_copy(update={"values": ends if buffer.name == name else (min(low + 1, high - 1), high)})

    for launch in launches:
        for is_low in (True, False):
            held = launch.model_copy(update={"buffers": tuple(at_end(each, is_low) for each in launch.buffers)})
            case = Case(launch=held, contents=Contents.POSITIVE, seed=1, guard="start" if is_low else "end")
            try:
                await search.observe(case, _SECONDS)
            except KernelFaultError as fault:
                if not fault.is_global_race:
                    return not isinstance(fault, KernelTimeoutError)  # Equal indices may just be slow.
    return False


async def _without_races(search: ShapeSearch, scattering: list[str], updating: list[str]) -> WorkableIndices:
    """Indices that may repeat are kept wherever the original allows them, since a rewrite must then allow them too."""
    if await _is_repeatable(search, scattering) is not False:
        return WorkableIndices(search.build.plan)
    free = [name for name in scattering if name not in updating or _has_a_thread_each(search, name)]
    for names in [[name] for name in free] + [free] * (len(free) > 1):
        if (distinct := _distinct(search, names)) and await _is_repeatable(distinct, scattering):
            return WorkableIndices(distinct.build.plan)
    return WorkableIndices(search.build.plan, frozenset(scattering))


def _has_a_thread_each(search: ShapeSearch, name: str) -> bool:
    """A thread that adds through several indices may count on repeats among its own, as in a sorted segment."""
    shape = search.space.nearest(search.space.round())
    launch = None if shape is None else search.space.bound(shape)
    return bool(launch and all(each.count <= thread_count(launch) for each in launch.buffers if each.name == name))


def _distinct(search: ShapeSearch, names: list[str]) -> ShapeSearch | None:
    """None where no formula says how many values that takes, or a captured launch has fewer."""
    plan = search.build.plan
    for buffer in (each for each in plan.buffers if each.name in names):
        assert buffer.values
        low, high = buffer.values.bounds
        least = wrapped(buffer.extent) + f" * {buffer.lanes}" * (buffer.lanes > 1) + f" + {low}" * (low != "0")
        if not set(names_in(f"{least} + {high}")) <= set(plan.dimensions):
            return None
        search = _with_values(search, buffer.name, *[f"{high} >= {least}"] * (high != least), distinct=True)
    return search if _keeps_timed_shapes(search) else None


async def _is_repeatable(search: ShapeSearch, indices: list[str]) -> bool | None:
    """Whether the original gives one result in every order of its threads. None if no small launch shows that."""
    launches = await _probes(search)
    for launch in launches:
        for contents, kind in _DRAWS:
            case = Case(launch=launch, contents=contents, seed=1).with_contents(indices, kind)
            try:
                await search.observe(case, _SECONDS)
            except KernelFaultError as fault:
                if fault.is_global_race:
                    return False
                raise
            await search.runner.call(_SECONDS, RunnerServer.run_truth)
            if not await search.runner.call(_REPEATS * _SECONDS, RunnerServer.is_repeatable):
                return False
    return True if launches else None
