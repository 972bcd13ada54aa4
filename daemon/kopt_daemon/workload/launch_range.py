"""Evaluates a candidate's launch along each dimension, far past the sizes that run, to see if CUDA would refuse it."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from kopt_daemon.core.build import Build
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.ptx.entry import StepLimitError
from kopt_daemon.ptx.footprint import misbehaviour
from kopt_daemon.ptx.syntax import parse_module
from kopt_daemon.workload.binding import bind_plan, host_run, launcher_of, request_of, run_launcher
from kopt_daemon.workload.dimensions import least_where
from kopt_daemon.workload.refusals import Limit, Refusal, refusal
from kopt_daemon.workload.shapes import ShapeSpace

_MOST_ELEMENTS = 2**31 - 2**24
"""Short of where rounding up to a tile overflows an `int`."""
_MOST_BESIDE_OTHERS = 2**24
_MOST_WORK = 2**48
_TILED_ROWS, _COMPARABLE_ROWS, _TURNED_ROWS = 2**18, 10**6, 2 * 10**6
"""Tiles of 16 rows reach the second, and tiles of 32 the third."""
_MOST_CONSTANTS, _MOST_EDGES = 12, 3
_LARGEST_FOLD, _PAST_FOLD = 2**27, 1000
_IMMEDIATE = re.compile(r"(?m)^\s*(?:(?:setp|min|max)\.[^;]*, |add\.[^;]*, -)(\d+);")
"""A test for a band of sizes compiles to a subtraction of its lower end."""
_WARP_SIZES = sorted({32 * warps * items for warps in (3, 5, 6, 7) for items in (1, 2, 4, 8, 16)})


class RefusedShape(NamedTuple):
    """A shape at which the original launches and the candidate does not."""

    shape: Shape
    refusal: Refusal
    is_comparable: bool = False
    """The original's grid runs out of rows at such a size too, along this dimension or another."""

    def __str__(self) -> str:
        return (
            f"At {format_shape(self.shape)} (evaluated, not run): {self.refusal.reason}. The original launches there."
        )


class _DimensionSweep:
    """The shapes that differ from `base` in one dimension."""

    def __init__(self, space: ShapeSpace, base: Shape, name: str) -> None:
        self._space, self._base, self.name = space, base, name
        self.top = _MOST_ELEMENTS if len(space.lengths) == 1 else _MOST_BESIDE_OTHERS
        self._shapes: dict[int, Shape] = {}

    def at(self, value: int) -> Shape:
        if value not in self._shapes:
            step = self._space.steps.get(self.name, 1)
            self._shapes[value] = self._space.strides.resized(self._base, {self.name: max(value // step, 1) * step})
        return self._shapes[value]

    def values(self, extra: Sequence[int] = ()) -> list[int]:
        return sorted({self.top, *(each for each in (*(4**k for k in range(16)), *extra) if 0 < each < self.top)})


class LaunchRange:
    """One for each build of an original. It keeps what it learns for the next candidate."""

    def __init__(self, original: Build, space: ShapeSpace, facts: DeviceFacts) -> None:
        self._original, self._space, self._facts = original, space, facts
        self._found: dict[str, list[RefusedShape]] = {}

    def refused_shapes(self, candidate: Build) -> list[RefusedShape]:
        """The first along each dimension."""
        if candidate.fingerprint not in self._found:
            constants = self._constants(candidate)
            found = (self._first_refused(sweep, candidate, constants) for sweep in self._sweeps)
            self._found[candidate.fingerprint] = list(filter(None, found))
        return self._found[candidate.fingerprint]

    def other_warp_counts(self, candidate: Build, tried: Sequence[Shape]) -> list[Shape]:
        """Where the block grows with a size, shapes at which a part for each warp leaves shared memory misaligned."""
        if len({request_of(candidate, shape).geometry.block for shape in tried}) < 2:
            return []

        def kind(shape: Shape, name: str) -> tuple[str, int, bool]:
            warps = -(-math.prod(request_of(candidate, shape).geometry.block) // 32)
            return name, warps % 4 if warps > 1 else 0, shape[name] % 8 == 0

        shapes = []
        for sweep in self._sweeps[: len(self._space.lengths)]:
            met = {kind(shape, sweep.name) for shape in tried}
            for shape in (each for each in map(sweep.at, _WARP_SIZES) if self._space.launch(each)):
                with suppress(InputError):
                    shapes += [] if (new := kind(shape, sweep.name)) in met else [shape]
                    met.add(new)
        return shapes

    def folded_grids(self, candidate: Build, tried: Sequence[Shape]) -> list[Shape]:
        """Where either grid first spills into an axis that it used at no tried shape, as past 65,535 blocks."""

        def axes(shape: Shape) -> set[tuple[int, int]]:
            with suppress(InputError):
                grids = enumerate(request_of(each, shape).geometry.grid for each in (self._original, candidate))
                return {(side, axis) for side, grid in grids for axis in (1, 2) if grid[axis] > 1}
            return set()

        shapes, used = [], {axis for shape in tried for axis in axes(shape)}
        for sweep in self._sweeps[: len(self._space.lengths)]:
            if new := axes(sweep.at(min(sweep.top, _LARGEST_FOLD))) - used:

                def spills(value: int, sweep: _DimensionSweep = sweep, new: set[tuple[int, int]] = new) -> bool:
                    return not new.isdisjoint(axes(sweep.at(value)))

                shapes.append(sweep.at(least_where(1, min(sweep.top, _LARGEST_FOLD), spills) + _PAST_FOLD))
                used |= new
        return list(filter(self._is_in_range, shapes))

    def edges(self, candidate: Build, behaviour: Callable[[Shape], object]) -> list[Shape]:
        """For each way in which the behaviour changes as a size grows, the shapes just before and after it does."""
        found: dict[tuple[object, object], list[Shape]] = {}
        constants = self._constants(candidate)
        for sweep in self._sweeps:
            for low, high in pairwise(sweep.values(constants)):
                for _ in range(_MOST_EDGES):
                    if (before := behaviour(sweep.at(low))) == behaviour(sweep.at(high)):
                        break

                    def has_changed(value: int, sweep: _DimensionSweep = sweep, before: object = before) -> bool:
                        return behaviour(sweep.at(value)) != before

                    low = least_where(low, high, has_changed)
                    found.setdefault((before, behaviour(sweep.at(low))), [sweep.at(low - 1), sweep.at(low)])
        shapes = {format_shape(shape): shape for pair in found.values() for shape in pair}
        return list(filter(self._is_in_range, shapes.values()))

    def _constants(self, candidate: Build) -> list[int]:
        """Either side of what its launch compares with. The compiler has resolved macros and folded most arithmetic."""
        found: set[int] = set()
        if not candidate.operator:
            launcher = launcher_of(candidate)
            found.update(map(int, _IMMEDIATE.findall(parse_module(launcher.ptx).functions[launcher.entry].text)))
        for sweep in self._sweeps if candidate.operator else ():
            for value in sweep.values():
                with suppress(InputError):
                    constants = host_run(candidate, bind_plan(candidate.plan, sweep.at(value))).trace.constants
                    found.update(int(each) for each in constants if 0 <= each < sweep.top and each.is_integer())
        return [each + step for each in sorted(found, reverse=True)[:_MOST_CONSTANTS] for step in (-1, 0, 1)]

    @cached_property
    def _sweeps(self) -> list[_DimensionSweep]:
        """First those where the other sizes are tiny, then those where they are round."""
        space = self._space
        thin = space.strides.resized(space.round(), dict.fromkeys(space.lengths, 3))
        bases = filter(None, map(space.nearest, [thin, space.round()][: len(space.lengths)]))
        sweeps = [_DimensionSweep(space, base, name) for base in bases for name in space.lengths]
        for sweep in sweeps:
            if end := next((value for value in sweep.values()[1:] if self._loops_too_long(sweep.at(value))), None):
                sweep.top = end // 4
        return sweeps

    def _loops_too_long(self, shape: Shape) -> bool:
        """Whether a loop in the original's host code does. Each larger size would take as long to say nothing."""
        try:
            run_launcher(launcher_of(self._original), shape)
        except InputError as error:
            return isinstance(error, StepLimitError)
        return False

    def _refusal(self, build: Build, shape: Shape) -> Refusal | None:
        return refusal(build, self._original, shape, self._facts)

    def _is_in_range(self, shape: Shape) -> bool:
        """Whether the original launches there, with buffers that a real card could hold."""
        launch = self._space.bound(shape)
        if launch is None or self._refusal(self._original, shape):
            return False
        return self._space.work(shape) <= _MOST_WORK and all(each.count <= _MOST_ELEMENTS for each in launch.buffers)

    def _first_refused(self, sweep: _DimensionSweep, candidate: Build, constants: Sequence[int]) -> RefusedShape | None:
        def is_refused(value: int) -> bool:
            return self._refusal(candidate, sweep.at(value)) is not None

        values = sweep.values(constants)
        for before, value in pairwise([1, *sorted({*values, *_peaks(sweep, candidate, values)})]):
            if not is_refused(value):
                continue
            edge = value if is_refused(before) else least_where(before, value, is_refused)
            for size in dict.fromkeys((edge, value)):
                shape = sweep.at(size)
                if self._is_in_range(shape) and self._works(shape) and (why := self._refusal(candidate, shape)):
                    return RefusedShape(shape, why, why.limit is Limit.GRID_ROWS and self._is_comparable(sweep, size))
        return None

    def _works(self, shape: Shape) -> bool:
        launch = self._space.bound(shape)
        return bool(launch and (launch.setup or not misbehaviour(self._original.binary, launch)))

    def _is_comparable(self, sweep: _DimensionSweep, size: int) -> bool:
        """A grid of 2-D tiles runs out of rows along one dimension or the other, and a rewrite may change which.
        The new one must then reach further: a table that is never wide may well be tall."""
        return bool(self._tiled) and size >= (_COMPARABLE_ROWS if sweep.name in self._tiled else _TURNED_ROWS)

    @cached_property
    def _tiled(self) -> set[str]:
        """The dimensions along which the original's own tiles run out of rows."""

        def has_run_out(shape: Shape) -> bool:
            why = self._refusal(self._original, shape)
            return why is not None and why.limit is Limit.GRID_ROWS

        ending = (each for each in self._sweeps if has_run_out(each.at(each.top)))
        return {each.name for each in ending if not has_run_out(each.at(_TILED_ROWS))}


def _peaks(sweep: _DimensionSweep, candidate: Build, values: Sequence[int]) -> Iterator[int]:
    """A demand that drops as the size grows has passed a threshold, and is greatest just before it."""

    def demands(value: int) -> tuple[int, ...]:
        geometry = request_of(candidate, sweep.at(value)).geometry
        return *geometry.grid[1:], math.prod(geometry.block), geometry.shared_bytes

    for low, high in pairwise(values):
        with suppress(InputError):

            def has_dropped(value: int, before: tuple[int, ...] = demands(low)) -> bool:
                return any(map(int.__lt__, demands(value), before))

            if has_dropped(high):
                yield least_where(low, high, has_dropped) - 1
