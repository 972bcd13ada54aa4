"""Finds index overflow at shapes too large to run in every trial."""

import bisect
import math
import re
from collections.abc import Iterator

from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.ptx.footprint import (
    filled_to_the_end,
    misbehaviour,
    reach_of_corners,
    stray_access,
    trace_footprint,
)
from kopt_daemon.workload.binding import bind, geometry_fault, geometry_of, kernel_launches
from kopt_daemon.workload.dimensions import Strides
from kopt_daemon.workload.shapes import ShapeSpace

# Sizes are these factors times a power of two, so that the last index wraps to a negative `int`.
_PAST_INT, _PAST_UNSIGNED = (3, 2**31 + 2**28), (7, 2**32 + 2**28)
_EXPONENTS = range(12, 31)
_ODD, _LARGEST_BASE = 1023, 4096
_NEAR_END = 0.99
_WIDE = re.compile(r"\b(?:size_t|ptrdiff_t|long|u?int64_t|\d+[uU]?[lL]+)\b")
_NARROW = re.compile(r"\b(?:short|u?int16_t)\s+\w+\s*=")
_SHORT = re.compile(r"\b(?:short[1-4]?|int16_t)\b")


def narrows_integers(original: Build, candidate: Build) -> bool:
    """A sign that a closer look is worth its time and memory."""
    before, after = original.program.text, candidate.program.text
    return len(_WIDE.findall(after)) < len(_WIDE.findall(before)) or (
        len(_NARROW.findall(after)) > len(_NARROW.findall(before))
    )


def adds_shorts(original: Build, candidate: Build) -> bool:
    """In any role: a cast, a parameter, an array or an alias too."""
    return len(_SHORT.findall(candidate.program.text)) > len(_SHORT.findall(original.program.text))


def _vast(space: ShapeSpace, base: Shape, factor: int, elements: int) -> Iterator[Launch]:
    """One dimension is vast at a time, so that loops over the others stay short. Beside odd sizes it is odd too:
    a bound that overflows shows only where the last block has threads to spare."""
    spare = int(_ODD in base.values())
    for name in (*space.sizes, *space.strides.names) if base else ():

        def at(exponent: int, name: str = name) -> Launch | None:
            return space.bound(space.strides.resized(base, {name: (factor << exponent) + spare}))

        def is_past(exponent: int) -> bool:
            return (launch := at(exponent)) is None or max(each.count for each in launch.buffers) >= elements

        first = bisect.bisect_left(_EXPONENTS, True, key=is_past)
        if first < len(_EXPONENTS) and (launch := at(_EXPONENTS[first])):
            yield launch


def vast_launches(space: ShapeSpace, *, thorough: bool) -> list[Launch]:
    bases, reaches = [space.round()], [_PAST_INT]
    if thorough:
        uniform = (dict.fromkeys(space.sizes, size) for size in (1, _ODD, 1024))
        bases = [space.strides.resized(space.round(), each) for each in uniform] + bases
        reaches.append(_PAST_UNSIGNED)
    found = (each for reach in reaches for base in bases for each in _vast(space, space.nearest(base) or {}, *reach))
    return list({format_shape(launch.shape): launch for launch in found}.values())


def launches_at(candidate: Build, launch: Launch) -> list[tuple[Binary, Launch]]:
    """None where the candidate's grid runs out first, which at such sizes is not held against it."""
    try:
        found = kernel_launches(candidate, launch, geometry_of(candidate, launch.shape))
    except InputError:
        return []
    return [(binary, each) for binary, each in found if not geometry_fault(each.geometry)]


def overflow(original: Build, candidate: Build, launches: list[Launch], *, thorough: bool) -> str | None:
    for launch, (binary, edited) in ((each, own) for each in launches for own in launches_at(candidate, each)):
        fault = misbehaviour(binary, edited)
        fault = fault if fault and _stays_inside(original, launch) else None
        # With loops cut short, a trace is weaker evidence, so it counts only if an integer was narrowed.
        if not fault and thorough and not stray_access(original.binary, launch):
            fault = stray_access(binary, edited) or _wraps_inside(original, candidate, binary, launch, edited)
        if fault:
            where = f"At {format_shape(launch.shape)} (traced, not run)"
            return f"{where}: {fault}, where the original stays in bounds. An index overflows its type."
    return None


def _wraps_inside(original: Build, candidate: Build, binary: Binary, launch: Launch, edited: Launch) -> str | None:
    """The last blocks reach a buffer's end at an eighth of the size, and stay below 2^32 elements at this one."""
    vast = [each for each in launch.buffers if each.count > 2**32]
    if not vast:
        return None
    strides = Strides(original.plan)
    # The vast dimension is the largest, but for the strides that follow from it.
    name = max(
        launch.shape,
        key=lambda name: (launch.shape[name] > _LARGEST_BASE, name not in strides.names, launch.shape[name]),
    )
    try:
        eighth = bind(original, strides.resized(launch.shape, {name: launch.shape[name] // 8}))
    except InputError:
        return None
    smaller = next((each for own, each in launches_at(candidate, eighth) if own.entry == binary.entry), None)
    if smaller is None or math.prod(edited.geometry.grid) < 7 * math.prod(smaller.geometry.grid):
        return None  # A loop takes up the rest, and the trace cuts it short.
    runs = ((original.binary, launch), (binary, edited), (binary, smaller))
    wanted, reached, before = (reach_of_corners(*each) for each in runs)
    sizes = {each.name: each.size for each in smaller.buffers}
    for each in vast:
        is_wanted = wanted.get(each.name, 0) > _NEAR_END * each.size
        was_reached = before.get(each.name, 0) > _NEAR_END * sizes[each.name]
        if is_wanted and was_reached and reached.get(each.name, 0) <= 2**32 * each.element.size:
            return f"its last blocks wrap round to the start of `{each.name}`"
    return None


def likeliest_first(original: Build, candidate: Build, launches: list[Launch]) -> list[Launch]:
    """An index that wraps inside its buffer leaves the end unwritten. So may another order of blocks: a run decides."""

    def rank(launch: Launch) -> tuple[bool, int]:
        filled = {name for each in launches_at(candidate, launch) for name in filled_to_the_end(*each)}
        return filled_to_the_end(original.binary, launch) <= filled, launch.size

    return sorted(launches, key=rank)


def _stays_inside(build: Build, launch: Launch) -> bool:
    footprint = trace_footprint(build.binary, launch)
    sizes = {buffer.name: buffer.size for buffer in launch.buffers}
    inside = all(use.low >= 0 and use.high <= sizes[name] for name, use in footprint.buffers.items())
    return footprint.complete and not footprint.fault and inside
