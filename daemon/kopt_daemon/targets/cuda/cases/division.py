"""Cases for integer division and what stands in for it: exact multiples, large divisors, and sizes past fp32."""

import asyncio
import re
from contextlib import suppress

from kopt_daemon.core.build import Build
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Allocation
from kopt_daemon.core.plan import Slot
from kopt_daemon.core.shape import Shape
from kopt_daemon.devices.buffer_contents import Contents
from kopt_daemon.ptx.footprint import misbehaviour
from kopt_daemon.ptx.traits import indexes_through_floats, integer_factors, is_only_a_divisor, launches_through_floats
from kopt_daemon.source.preprocessing.expansion import expanded
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.shape_search import LaunchBudget, thread_count
from kopt_daemon.workload.binding import bind_plan, host_run, launcher_of

_LITERAL = re.compile(r"([1-9]\d*)[uUlL]*")
_LEAST_DIVISOR, _MOST_DIVISORS = 64, 4
"""Ordinary contents hold multiples of a smaller one."""
_LARGE_DIVISORS, _SOME_LENGTH = (1_000_000_007, 998_244_353, 2**29 + 11), 4099
"""The two usual prime moduli, and one just past a power of two. The sum of two residues still fits an `int`."""
_PAST_FLOAT = 20 * 2**13 * 3 * 5 * 7 + 1
"""Just past 2^24. fp32 rounds it down to a multiple of any usual tile, so that a grid comes out one block short."""
_FLOAT_TO_INTEGER = re.compile(r"\bcvt\.r\wi\S*\.[su]\d+\.f32")
_PAST_FLOAT_BUDGET = LaunchBudget(4.0, 512 << 20)


async def multiples(context: CaseContext) -> Cases:
    """Integers on and beside the multiples of either kernel's divisors, where a floor and a truncation part ways."""
    buffers = [each for each in context.inputs if each.element.startswith(("i", "u")) and each.element.size > 1]
    divisors = dict.fromkeys((*_divisors(context.build), *_divisors(context.candidate)) if buffers else ())
    planted = {each.name: values for each in buffers if (values := _around_multiples(each, [*divisors]))}
    if planted:
        yield context.awkward.changed(planted=planted)


def _divisors(build: Build) -> list[int]:
    """The compiler turns a constant divisor into a reciprocal, so the text's constants are taken too."""
    words = expanded(build.program.text, build.binary.arch)
    if not any(word in ("/", "%", "/=", "%=") for word in words):
        return []
    literals = (int(match[1]) for match in map(_LITERAL.fullmatch, words) if match)
    return [each for each in (*integer_factors(build), *literals) if each > _LEAST_DIVISOR]


def _around_multiples(buffer: Allocation, divisors: list[int]) -> tuple[int, ...]:
    """As bit patterns, and within the half of the type's range that huge contents fill."""
    span, factors = 1 << 8 * buffer.element.size, (1, -1, 3, -3) if buffer.element.startswith("i") else (1, 3)
    largest = sorted((each for each in divisors if 3 * each + 1 < span // 4), reverse=True)[:_MOST_DIVISORS]
    return tuple((divisor * factor + step) % span for step in (0, -1, 1) for divisor in largest for factor in factors)


async def large_divisors(context: CaseContext) -> Cases:
    """A modulus or the end of a range adds no work, so no shape makes it large."""
    build, space, search = context.build, context.space, context.shape_search
    for place, slot in enumerate(build.plan.arguments):
        name = slot.value if isinstance(slot, Slot) and slot.element and slot.element.size >= 4 else None
        if name not in space.unstrided or not is_only_a_divisor(build.binary, place):
            continue
        others = {each: _SOME_LENGTH for each in space.lengths if each != name}
        usual = await search.approach(space.strides.resized(space.awkward(), others), search.small_budget)
        if usual is None:
            continue
        for launch in filter(None, (space.bound(usual.shape | {name: divisor}) for divisor in _LARGE_DIVISORS)):
            is_as_cheap = launch.size <= usual.size and thread_count(launch) <= thread_count(usual)
            if is_as_cheap and not misbehaviour(build.binary, launch):
                # The largest residues are those at which an estimate of the quotient is furthest off.
                but = {each.name: Contents.SHIFTED_UP for each in launch.buffers if each.values}
                yield context.case(launch, Contents.HUGE, but)


async def past_float(context: CaseContext) -> Cases:
    """One size past 2^24, if only the candidate computes its grid or an index in fp32."""
    search, space = context.shape_search, context.space
    for name in space.lengths:
        shape = space.strides.resized(space.round(), dict.fromkeys(space.lengths, 1) | {name: _PAST_FLOAT})
        adds_floats = await asyncio.to_thread(_adds_floats, context.build, context.candidate, shape)
        if adds_floats and (launch := await search.approach(shape, _PAST_FLOAT_BUDGET)):
            yield context.case(launch, timed=True, with_truth=False)


def _adds_floats(original: Build, candidate: Build, shape: Shape) -> bool:
    operator = candidate.operator
    has_floats = _rounds_on_host(candidate, shape) if operator else launches_through_floats(launcher_of(candidate))
    if has_floats and not launches_through_floats(launcher_of(original)):
        return True
    binaries = operator.binaries.values() if operator else [candidate.binary]
    return any(map(indexes_through_floats, binaries)) and not indexes_through_floats(original.binary)


def _rounds_on_host(candidate: Build, shape: Shape) -> bool:
    with suppress(InputError):
        return host_run(candidate, bind_plan(candidate.plan, shape)).trace.rounds_floats
    return False
