"""Cases that pass one buffer as an input and as an output, where the original gives the same results that way."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from kopt_daemon.core.build import Build
from kopt_daemon.core.launch import Allocation, LaunchConfig, Pointer
from kopt_daemon.core.source import Parameter
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.ptx.in_place import Ordering, flows_into, trace_ordering
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases, close, with_buffer, with_pointer
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.workload.binding import kernel_launches

_MOST_PAIRS = 4
_CLAMPED = 1 / 8
"""Threads past the end often load the last element or row again and discard it. That races, and does no harm."""
_SAFE = Ordering(racing=0, unaccounted=False, reorderable=False)


async def in_place(context: CaseContext) -> Cases:
    build, even, found = context.build, context.even, []
    is_restricted = any(flag.lstrip("-") == "restrict" for flag in build.program.flags)
    if even.launch.setup or is_restricted or not even.launch.has_plain_pointers:
        return
    for source, target in itertools.islice(_pairs(build, even, context.parameters), 2 * _MOST_PAIRS):
        pairs = [(usual, case) for usual in (context.awkward, even) if (case := _aliased(usual, source, target))]
        with suppress(KernelFaultError):
            if pairs and all([await _works(context, usual, case) for usual, case in pairs]):
                found.append([case for _, case in pairs])
    for place, cases in enumerate(found[:_MOST_PAIRS]):
        for case in cases[: 1 if place else None]:
            yield case


def _pairs(build: Build, case: Case, parameters: Sequence[Parameter]) -> Iterator[tuple[str, str]]:
    """Inputs, each with an output that is made from it. `__restrict__` on either says that callers keep them apart."""
    places = {
        argument.buffer: place
        for place, (argument, parameter) in enumerate(zip(case.launch.arguments, parameters, strict=False))
        if isinstance(argument, Pointer) and argument.buffer and "restrict" not in parameter.type.lower()
    }
    if sequence := case.launch.sequence:
        places = {name: place for name, place in places.items() if place not in sequence.private}
    targets = [name for name in places if name in case.outputs and case.contents_of(name) is Contents.POISON]
    for source, target in itertools.product([name for name in places if name not in case.outputs], targets):
        if _aliased(case, source, target) and flows_into(build.binary, places[source], places[target]):
            yield source, target


def _aliased(case: Case, source: str, target: str) -> Case | None:
    launch, buffers = case.launch, {buffer.name: buffer for buffer in case.launch.buffers}
    if _layout(buffers[source]) != _layout(buffers[target]) or any(each.buffer == target for each in launch.memsets):
        return None
    alignment = max(buffers[source].alignment, buffers[target].alignment)
    launch = with_pointer(with_buffer(launch, buffers[source], alignment=alignment), target, source)
    shared = launch.model_copy(update={"buffers": tuple(each for each in launch.buffers if each.name != target)})
    return case.changed(launch=shared, outputs=case.outputs - {target} | {source}, in_place=(source, target))


def _layout(buffer: Allocation) -> object:
    return buffer.element, buffer.count, buffer.lead, buffer.integer_lanes, buffer.symbol


async def _works(context: CaseContext, usual: Case, case: Case) -> bool:
    assert case.in_place
    source, target = case.in_place
    apart, together = await context.results(usual), await context.results(case)
    for name, wanted in apart.items():
        # What the original leaves alone is poison in one run, and the input in the other.
        if not (close(together[source if name == target else name], wanted, wanted) | np.isnan(wanted)).all():
            return False
    if case.launch.sequence:  # The end of a launch orders its loads before the next one's stores.
        return True
    return await asyncio.to_thread(trace_ordering, context.build.binary, case.launch, source) == _SAFE


def hazard(candidate: Build, case: Case, geometry: LaunchConfig) -> str | None:
    """How a candidate whose results were right in place may still go wrong there."""
    assert case.in_place
    source, target = case.in_place
    launches = kernel_launches(candidate, case.launch, geometry)
    found = (_hazard(trace_ordering(*each, source), source, target) for each in launches)
    return next(filter(None, found), None)


def _hazard(ordering: Ordering | None, source: str, target: str) -> str | None:
    if ordering and ordering.racing > _CLAMPED:
        return (
            f"threads load elements of `{source}` that others overwrite through `{target}`, with no barrier in between"
        )
    if ordering and ordering.reorderable:
        return (
            f"__restrict__ or __ldg lets the compiler load an element of `{source}` after the store to `{target}` that "
            "overwrites it, since that store does not need its value"
        )
    return None
