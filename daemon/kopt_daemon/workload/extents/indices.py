"""Finds what a kernel's integer buffers hold: offsets of segments, lengths of loops, or indices into tables."""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from kopt_daemon.core.expression import names_in
from kopt_daemon.core.shape import Shape
from kopt_daemon.ptx.footprint import ON_CHIP
from kopt_daemon.workload.extents.formulas import Fit, starting_shape
from kopt_daemon.workload.extents.prober import Counts, NoFitError, Prober

_PROBED_INDICES = 256
"""The range for indices that no extent depends on: the scan has gone past it without harm."""
_TOTAL_NAME = re.compile(r"nnz|non_?zero|edge|total|entries", re.IGNORECASE)
_HUGE_INDEX = 30_000
_TOTAL = 37
_FEW_DIMENSIONS = 3
_PAGES = (8, 16, 32, 64, 128, 256)
_TRIP_COUNTS = (3, 67, 195)
_PRIMES = (17, 19)
"""Neither divides any other size of a starting shape."""


def _touched(prober: Prober, shape: Shape, buffer: str, limit: int) -> Counts:
    """What is touched when `buffer` holds the value below `limit`, or offsets that end there."""
    prober.limit_values({buffer: str(limit)})
    return prober.counts(shape) or {}


def _reach(prober: Prober, shape: Shape, buffer: str, limit: int) -> int:
    return sum(_touched(prober, shape, buffer, limit).values())


def _is_free(prober: Prober, name: str) -> bool:
    """Whether nothing has yet said which values the buffer holds."""
    return prober.buffers[name].values is None and name not in (*prober.lengths, *prober.offsets, *prober.trip_counts)


def _free_bounds(prober: Prober) -> list[str]:
    bounds = (name for name, uses in prober.uses.items() if any(use.bounds_loop for use in uses))
    return [name for name in bounds if _is_free(prober, name) and not prober.buffers[name].element.is_float]


def _find_offsets(prober: Prober) -> None:
    """Equal offsets make every segment empty, whatever their value; rising ones reach as far as the last."""
    names = [name for name in _free_bounds(prober) if not prober.is_written(name)]
    if not names:
        return
    assumed = prober.offsets = dict.fromkeys(names, str(_TOTAL))
    prober.limit_values({})

    def cuts_segments(name: str, base: Shape) -> bool:
        prober.offsets = assumed
        grows = 0 < _reach(prober, base, name, _TOTAL) < _reach(prober, base, name, 2 * _TOTAL)
        prober.offsets = {other: total for other, total in assumed.items() if other != name}
        return grows and _reach(prober, base, name, _TOTAL) == _reach(prober, base, name, 2 * _TOTAL)

    try:
        base = starting_shape(prober, prober.dimensions, {})
        names = [name for name in names if cuts_segments(name, base)]
    except NoFitError:
        names = []
    prober.offsets = dict.fromkeys(names, str(_TOTAL))
    prober.limit_values({})


def _find_lengths(prober: Prober, base: Shape) -> None:
    """Where the kernel clamps lengths to a dimension, some are drawn past it. Else they go up to a padded row's."""
    for buffer in _free_bounds(prober):
        if name := next((name for name in base if _clamps(prober, buffer, name, base)), None):
            prober.lengths[buffer] = f"{name} + {name} // 4 + 2"
        elif capacity := _paged_capacity(prober, buffer, base):
            prober.lengths[buffer] = f"{capacity} + 1"
        elif name := next((name for name in base if _pads(prober, buffer, name, base)), None):
            prober.lengths[buffer] = f"{name} + 1"
        prober.limit_values({})


def _clamps(prober: Prober, buffer: str, name: str, base: Shape) -> bool:
    for shape in (base, base | {name: 2 * base[name]}):
        reach = partial(_reach, prober, shape, buffer)
        # The farthest comes last: where nothing clamps it, its trace runs to the end of the budget.
        length = shape[name]
        if not 0 < reach(length) < reach(length + 1) == reach(2 * length) == reach(length + _HUGE_INDEX):
            return False
    return True


def _paged_capacity(prober: Prober, buffer: str, base: Shape) -> str | None:
    """The length at which a row of a page table runs out, where the table gains an entry once a page."""
    tables = [name for name, uses in prober.uses.items() if name != buffer and any(use.indexes for use in uses)]

    def entries(table: str, length: int, shape: Shape = base) -> int:
        return _touched(prober, shape, buffer, length + 1).get(table, 0)

    def ends_row(table: str, name: str, page: int) -> bool:
        counts = {size: entries(table, size * page, base | {name: size}) for size in _PRIMES}
        longer = entries(table, _PRIMES[0] * page + 1, base | {name: _PRIMES[0]})
        return all(count > size and count % size == 0 for size, count in counts.items()) and longer % _PRIMES[0] == 1

    for table in tables:
        for text, page in (*((str(size), size) for size in _PAGES), *base.items()):
            if 0 < entries(table, 1) == entries(table, page) < entries(table, page + 1):
                name = next((name for name in base if name != text and ends_row(table, name, page)), None)
                return name and f"{name} * {text}"
    return None


def _pads(prober: Prober, buffer: str, name: str, base: Shape) -> bool:
    """Whether a length of `name` ends the last row of some buffer, which then holds a whole multiple of it."""

    def filled(size: int) -> set[str]:
        short, full = (_touched(prober, base | {name: size}, buffer, length + 1) for length in (size - 1, size))
        # A buffer of only one row would fit any dimension.
        rows = {each for each in short if each in full and full[each] > size * (full[each] - short[each]) > 0}
        return {each for each in rows if full[each] % size == 0 and short[each] % size}

    return bool(filled(_PRIMES[0]) and filled(_PRIMES[0]) & filled(_PRIMES[1]))


def _is_trip_count(prober: Prober, buffer: str, base: Shape) -> bool:
    """Whether each step of its values adds to what is touched, as a row's length does in ELLPACK."""
    if prober.is_written(buffer) or any(use.indexes for use in prober.uses[buffer]):
        return False
    short, middle, long = (_reach(prober, base, buffer, limit) for limit in _TRIP_COUNTS)
    return 0 < short < middle < long


def index_limits(prober: Prober, known: Shape) -> dict[str, str]:
    """For each buffer of indices, the dimension that its values must stay below."""
    with suppress(NoFitError):
        starting_shape(prober, prober.dimensions, {})
    _find_offsets(prober)
    try:
        base = starting_shape(prober, prober.dimensions, {})
    except NoFitError:
        _refuse_structured_data(prober)
        # A sliding window may be larger than the image at every other starting shape, but not where all sizes are 1.
        ones = dict.fromkeys(prober.dimensions, 1)
        base = ones if prober.counts(ones) and ones else starting_shape(prober, prober.dimensions, known)
    _find_lengths(prober, base)
    prober.trip_counts = {name for name in _free_bounds(prober) if _is_trip_count(prober, name, base)}
    prober.limit_values({})
    _refuse_structured_data(prober)
    limits = {name: f"{name.replace('.', '_')}_total" for name in prober.offsets}
    limits |= {name: f"{name.replace('.', '_')}_limit" for name in sorted(prober.trip_counts)}
    for name, buffer in prober.buffers.items():
        is_integer = not buffer.element.is_float and buffer.element.size > 1
        if is_integer and _is_free(prober, name) and any(use.indexes for use in prober.uses.get(name, ())):
            limits[name] = _guarding_dimension(prober, base, name) or f"{name}_limit"
    return limits


def _refuse_structured_data(prober: Prober) -> None:
    plain = {name for name, uses in prober.uses.items() if not any(use.follows_data for use in uses)}
    steered = prober.buffers.keys() - plain
    for name, uses in prober.uses.items():
        buffer = prober.buffers[name]
        if _is_free(prober, name) and any(use.bounds_loop and not use.atomic for use in uses):
            raise NoFitError(f"the values in `{name}` decide how long a loop runs", name, *steered)
        tables = sorted({table for use in uses for table in use.indexes} - {ON_CHIP})
        if buffer.values is None and buffer.element.is_float and tables:
            reason = f"the floating-point values in `{name}` decide where it goes in `{tables[0]}`"
            raise NoFitError(reason, name, *steered)


def _guarding_dimension(prober: Prober, base: Shape, buffer: str) -> str | None:
    """The dimension that the kernel keeps indices below, or the length of a row that it goes through anyway."""

    def is_edge(shape: Shape, value: int) -> bool:
        below, at, above = (_reach(prober, shape, buffer, value + step) for step in (-1, 0, 1))
        return below == at < above or below < at >= max(above, _reach(prober, shape, buffer, _HUGE_INDEX))

    def is_edge_of_a_table(shape: Shape, value: int) -> bool:
        """Other tables, which only the indices reach, grow all the way."""
        below, at, above = (_touched(prober, shape, buffer, value + step) for step in (-1, 0, 1))
        return any(below.get(table) == at[table] < above.get(table, 0) for table in at)

    if _grows_evenly(prober, base, buffer):
        return None
    for test, (name, value) in itertools.product((is_edge, is_edge_of_a_table), base.items()):
        if test(base, value) and test(base | {name: 2 * value}, 2 * value):
            return name
    return None


def _grows_evenly(prober: Prober, base: Shape, buffer: str) -> bool:
    """Whether each step of its values, from below every dimension to far past them, adds the same to what is touched.

    Then none is an edge, which would take three traces for each to learn.
    """
    low, high = min(base.values(), default=0) - 1, max(base.values(), default=0)
    if low < 1 or len(base) <= _FEW_DIMENSIONS:
        return False
    first, second = (_touched(prober, base, buffer, value) for value in (low, low + 1))
    steps = {table: second.get(table, 0) - count for table, count in first.items()}

    def is_in_line(value: int) -> bool:
        expected = {table: count + (value - low) * steps[table] for table, count in first.items()}
        return _touched(prober, base, buffer, value) == expected

    return sum(steps.values()) > 0 and all(map(is_in_line, (_HUGE_INDEX, high + 1, (low + high) // 2)))


def settle_limits(limits: Mapping[str, str], result: Fit, prober: Prober) -> dict[str, str]:
    """Replaces a new dimension by what the fit shows it to be: an array's length, a row's, or an unused parameter."""
    dimensions = prober.dimensions
    used = {name for formula in result.formulas.values() for name in names_in(str(formula))}
    unused = [name for name in dimensions if name not in used and name not in result.pinned]
    totals = dict(zip((limits[name] for name in prober.offsets), filter(_TOTAL_NAME.search, unused), strict=False))
    unused = [name for name in unused if name not in totals.values()]
    # With no such name, a total stays a dimension of its own unless nothing else could take the parameter.
    others = [limit for name, limit in limits.items() if name not in prober.offsets]
    others = others or [limit for limit in limits.values() if limit not in totals]
    meanings = {
        **{limit: str(_PROBED_INDICES) for limit in limits.values() if limit not in used},
        **({others[0]: unused[0]} if len(unused) == len(others) == 1 and others[0] in used else {}),
        **totals,
        **{width: stride for stride, width in result.strides(result.formulas) if stride in dimensions},
        **{name: str(limit) for name, limit in result.limits.items()},
    }
    return {buffer: limit if limit in dimensions else meanings.get(limit, limit) for buffer, limit in limits.items()}
