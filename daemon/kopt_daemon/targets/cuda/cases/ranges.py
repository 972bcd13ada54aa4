"""Cases at the ends of a type's range, where products overflow or underflow, and with high bits set in a key."""

import asyncio
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kopt_daemon.core.build import Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Allocation, Launch, Pointer
from kopt_daemon.devices.backend import KernelFaultError
from kopt_daemon.devices.buffer_contents import Contents, Required
from kopt_daemon.gate.tolerance import FORMATS
from kopt_daemon.ptx.footprint import BufferUse, trace_footprint
from kopt_daemon.ptx.traits import Opcodes, overflow_shows
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases, Outputs, close, with_buffer
from kopt_daemon.targets.cuda.runner.messages import Case

_MOST_LEFT_OUT = 3
_FIELD_VALUES, _MOST_TABLE_BYTES = 64, 1 << 20
_MOST_OPPOSED = 3
_AGREEING = 0.98
_EXPONENTS = {Contents.SIGNED: 0.0, Contents.HUGE: math.log2(1e5), Contents.TINY: math.log2(1e-6)}
"""The power of two by which kernels/elements.cuh scales the same draws."""


async def overflowing_floats(context: CaseContext) -> Cases:
    """Floats whose products, squares or sums overflow their type, where the original's results are still right."""
    ptx, has_truth = context.build.binary.ptx, bool(context.shape_search.original.oracle.widened)
    if Opcodes.HALF_ARITHMETIC.is_in(ptx) and not has_truth:
        return  # Nothing tells whether the original overflows too.
    # Wide products overflow only at sizes that nobody has, but a norm may be written to survive that.
    types = {Element.F16, Element.BF16, *([Element.F32] if Opcodes.ROOT.is_in(ptx) else [])}
    halves = [each.name for each in context.floats if each.element is Element.F16]
    names = halves or [each.name for each in context.floats if each.element in types]
    if not names or not (halves or has_truth):
        return
    usual, even = await context.results(context.even), context.even.changed(required=Required.FINITE)

    async def fits(case: Case) -> bool:
        with suppress(KernelFaultError):
            for name, values in (await context.results(case)).items():
                if np.isfinite(values).sum() < (0.25 if halves else 1) * np.isfinite(usual[name]).sum():
                    return False
            return await context.expect(case, context.deadline)
        return False

    if await fits(case := even.with_contents(names, Contents.OVERFLOWING)):
        yield case
    elif len(halves) > 2:  # A third factor may be what brings the product back into range.
        for rest in itertools.islice(itertools.combinations(halves, len(halves) - 1), _MOST_LEFT_OUT):
            if await fits(case := even.with_contents(rest, Contents.OVERFLOWING)):
                yield case
    if halves and await fits(case := even.with_contents(halves, Contents.NEAR_LIMIT)):
        yield case


async def opposed_signs(context: CaseContext) -> Cases:
    """Any two float inputs have opposite signs in one of these, so that all their products lie far below zero."""
    names, usual = [each.name for each in context.floats], context.awkward
    for bit in range(min(max(len(names) - 1, 0).bit_length(), _MOST_OPPOSED)):
        kinds = {name: Contents.HUGE_NEGATIVE if at >> bit & 1 else Contents.POSITIVE for at, name in enumerate(names)}
        yield usual.changed(overrides=usual.overrides | kinds, required=Required.FINITE)


async def scaled_floats(context: CaseContext) -> Cases:
    """Floats whose squares leave their type's range, where scaling the inputs only scales the original's results.
    That shows without a truth that those are right."""
    doubles = [each for each in context.floats if each.element is Element.F64]
    floats = doubles or [each for each in context.floats if each.element is not Element.F16]
    if not floats:
        return
    ptx, usual = context.build.binary.ptx, context.awkward.changed(required=Required.FINITE)
    choices = [floats, [max(floats, key=lambda each: each.count)]] if len(floats) > 1 else [floats]
    smallest = FORMATS[floats[0].element].smallest
    # These lose a term as the inputs grow, as hypot(x, 1) and floor(x) do, and only then scale with them.
    # So does a softmax, which turns into a maximum, but nobody wrote it for such inputs.
    has_root, rounds = (each.is_in(ptx) and not Opcodes.EXP.is_in(ptx) for each in (Opcodes.ROOT, Opcodes.TO_WHOLE))
    for far, near, sign in ((Contents.VAST, Contents.HUGE, 1), (Contents.MINUTE, Contents.TINY, -1)):
        base = near if has_root or rounds else Contents.SIGNED
        shift = sign * (600 if doubles else 80) - _EXPONENTS[base]
        for names in ([each.name for each in chosen] for chosen in choices):
            with suppress(KernelFaultError):
                before, after = [await context.results(usual.with_contents(names, kind)) for kind in (base, far)]
                degrees = _degrees(before, after, shift, smallest)
                # A result that has only saturated says nothing about a conversion to an integer so far out.
                if degrees and (has_root or not rounds or any(degrees)):
                    yield usual.with_contents(names, far)
                    break


def _degrees(before: Outputs, after: Outputs, shift: float, smallest: float) -> list[float] | None:
    """The power of the inputs' scale that each output follows, if all follow one."""
    degrees = [_degree(before[name], after[name], shift, smallest) for name in before.keys() & after.keys()]
    return None if None in degrees else [each or 0.0 for each in degrees]


def _degree(before: NDArray[Any], after: NDArray[Any], shift: float, smallest: float) -> float | None:
    if before.dtype.kind != "f":
        return 0.0 if not before.size or (before == after).mean() >= _AGREEING else None
    before, after = before[np.isfinite(before)], after[np.isfinite(before)]
    low, high = (float(np.abs(values).max(initial=0)) for values in (before, after))
    if low == high == 0:
        return 0.0
    if not low or not math.isfinite(high) or high < smallest * 2**30:
        return None
    growth = math.log2(high) - math.log2(low)
    degree = round(2 * growth / shift) / 2
    scaled = before / low
    follows = abs(growth - degree * shift) < 0.02 and close(after / high, scaled, scaled).mean() >= _AGREEING
    return degree if follows else None


def full_range_buffers(context: CaseContext) -> list[Allocation]:
    """The signed integers on which the original's own arithmetic would not overflow and show it."""
    usual, binary = context.awkward, context.build.binary
    places = {each.buffer: place for place, each in enumerate(usual.launch.arguments) if isinstance(each, Pointer)}
    signed = [each for each in context.inputs if each.element in (Element.I16, Element.I32, Element.I64)]
    return [b for b in signed if b.name in places and not overflow_shows(binary, places[b.name], b.element.size)]


async def full_range_integers(context: CaseContext) -> Cases:
    if buffers := await asyncio.to_thread(full_range_buffers, context):
        yield context.awkward.with_contents((each.name for each in buffers), Contents.FULL_RANGE)


async def wide_keys(context: CaseContext) -> Cases:
    """An inferred index is small, so a key whose high bits are the index would always give 0."""
    build, usual = context.build, context.awkward
    for keys in usual.launch.buffers if build.plan.origin == "inferred" else ():
        if keys.values and not (keys.offsets or keys.distinct or keys.element.is_float or keys.given):
            for launch in await asyncio.to_thread(list, _with_wide_keys(build, usual.launch, keys)):
                yield usual.changed(launch=launch, note=f"{keys.name} with high bits set")


def _with_wide_keys(build: Build, launch: Launch, keys: Allocation) -> Iterator[Launch]:
    """Sorted keys, as a search for the starts of buckets needs; and random ones, unless they would race."""

    def tables(high: float) -> dict[str, BufferUse]:
        footprint = trace_footprint(build.binary, with_buffer(launch, keys, values=(0, high)))
        uses = footprint.buffers if footprint.complete and not footprint.fault else {}
        return {name: use for name, use in uses.items() if keys.name in uses and name in uses[keys.name].indexes}

    assert keys.values
    first = tables(1)
    stuck = [name for name, use in tables(keys.values[1]).items() if name in first and use.high == first[name].high]
    for high in (2**bits for bits in range(3, 8 * keys.element.size, 2)) if stuck and keys.values[1] > 1 else ():
        reached = tables(high)
        if not reached or any(use.high > _MOST_TABLE_BYTES for use in reached.values()):
            return
        if any(reached[name].high >= _FIELD_VALUES * first[name].high for name in stuck):
            yield _grown(with_buffer(launch, keys, values=(0, high - high // 1024), offsets=True), reached)
            if not any(use.written and not use.atomic for use in reached.values()):
                yield _grown(with_buffer(launch, keys, values=(0, high)), reached)
            return


def _grown(launch: Launch, uses: Mapping[str, BufferUse]) -> Launch:
    def grown(buffer: Allocation) -> Allocation:
        needed = -(-uses[buffer.name].high // buffer.element.size) if buffer.name in uses and not buffer.symbol else 0
        return buffer.model_copy(update={"count": max(buffer.count, needed)})

    return launch.model_copy(update={"buffers": tuple(map(grown, launch.buffers))})
