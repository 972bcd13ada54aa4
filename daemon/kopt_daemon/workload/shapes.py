"""The shapes at which a kernel is verified and timed, kept to those that the original can run."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain

from kopt_daemon.core.build import Build
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import names_in
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.ptx.footprint import misbehaviour, trace_footprint
from kopt_daemon.workload.binding import TraceLimitError, bind, launcher_of
from kopt_daemon.workload.dimensions import Constraints, Strides, usual_windows
from kopt_daemon.workload.overlap import StridedOutputs
from kopt_daemon.workload.refusals import kernel_fault

# A pattern gives one value to each dimension, in every rotation. Values past the third are small, to bound the volume.
_ODD = (67, 33, 19, 5, 3)
_EVEN = (64, 128, 32, 4, 2)
_PATTERNS = ((2, 3, 5, 1, 2), _ODD, _EVEN, (136, 72, 40, 4, 2), (259, 131, 74, 3, 2), (512, 256, 128, 2, 2))
_LENGTHS = (2, 3, 7, 31, 32, 33, 255, 256, 257, 1000, 1023, 1025, 4098, 16384, 65537)
_TINY, _TINY_LENGTH = (11, 13, 3, 2, 2), 131
_ODD_LENGTH, _EVEN_LENGTH = 4099, 8192
_LONG, _VERY_LONG = 70_001, 3_000_017
"""Past 2^16, where a grid's y and 16-bit counters give out; and past any grid that stays resident."""
_LONGEST = 1_114_117
"""Past 2^20, where the product of a length and a 512th of it overflows an `int`."""
_PAST_INT16 = 50_003
"""Between 2^15 and 2^16, with a remainder for any unrolling."""
_WINDOWS = (3, 2, 1, 2, 5, 1, 3, 1, 4, 2, 7)
_WIDE_WINDOWS = (9, 17, 33)
_POWERS = tuple(2**exponent for exponent in range(11))

_MOST_ALTERNATIVES = 3
_PER_SEGMENT, _PER_TOTAL = 32, 64
_FULL_BYTES, _FULL_ELEMENTS, _FULL_VOLUME = 600 << 20, 2**26, 2**33
_WIDEST = 8192
_FULL_THREADS, _RESIDENT_THREADS, _FEW_BYTES = 2**22, 2**18, 4096
_REALISTIC_BYTES = 16 << 20


class ShapeSpace:
    def __init__(self, build: Build, facts: DeviceFacts) -> None:
        self._build, self._facts, self._dimensions = build, facts, build.plan.dimensions
        self._launches: dict[tuple[int, ...], Launch | None] = {}
        self.too_long, self._constraints = list[Shape](), Constraints(build.plan.assumptions)
        self._windows, self._tracing = usual_windows(build.plan), build.plan.tracing
        self.strides = Strides(build.plan)
        self.unstrided = tuple(name for name in self._dimensions if name not in self.strides.names)
        self._outputs = StridedOutputs(build, self.strides, self._usual_launch)

    def _from_pattern(self, pattern: tuple[int, ...], rotation: int = 0) -> Shape:
        count = len(self._free)
        values = [*pattern, *[2] * count][:count]
        sizes = {name: values[(index - rotation) % count] for index, name in enumerate(self._free)}
        # A flat index reaches its outer axes only past the product of the inner ones.
        totals = (name for name in self._tracing.totals if name in sizes) if self._tracing else ()
        return self._shaped(sizes | {name: sizes[name] * (_PER_TOTAL - sizes[name] % 2) for name in totals})

    def work(self, shape: Shape) -> int:
        """The product of all but the strides, and what tracing has shown to add no work."""
        idle = self._tracing.idle if self._tracing else self.strides.names
        return math.prod(max(value, 1) for name, value in shape.items() if name not in idle)

    @cached_property
    def _free(self) -> tuple[str, ...]:
        """The dimensions that are neither strides nor windows."""
        free = [name for name in self.unstrided if name not in self._windows]
        return tuple(sorted(free, key=lambda name: bool(self._tracing and name in self._tracing.idle)))

    @cached_property
    def _totals(self) -> set[str]:
        """The dimensions at which offsets end, such as a sparse matrix's count of entries."""
        ranges = (buffer.values for buffer in self._build.plan.buffers if buffer.values)
        return {each.high for each in ranges if each.offsets} & set(self._dimensions)

    @cached_property
    def _idle(self) -> set[str]:
        """The dimensions that add no work: strides, the tables that indices reach, and a total's segments."""
        plan = self._build.plan
        offsets = [each for each in plan.buffers if each.values and each.values.high in self._totals]
        tables = {each.values.high for each in plan.buffers if each.values and not each.values.trip_counts}
        passed = {name for _, value in launcher_of(self._build).inputs for name in names_in(value)}
        passed |= {name for each in plan.slots if each.element and each.value for name in names_in(each.value)}
        segments = {name for each in offsets for name in names_in(each.extent)}
        return {*self.strides.names, *((tables if offsets else tables - passed) | segments) - self._totals}

    def _usual_launch(self) -> Launch | None:
        return self.bound(self._from_pattern(_ODD)) or self.bound(self._from_pattern(_EVEN))

    def _satisfying(self, shape: Shape) -> Shape:
        shape = self.strides.constrained(shape)
        return self.strides.resized(shape, {}) if self._outputs.overlap(shape) else shape

    def _shaped(self, sizes: Shape) -> Shape:
        """The sizes, with the usual windows and with no gap between rows."""
        values = sizes | self._windows
        return self.strides.contiguous({name: values[name] for name in self.unstrided})

    def _varied(self, shape: Shape, rotation: int) -> Shape:
        count = len(_WINDOWS)
        windows = {
            name: _WINDOWS[(rotation + place * (1 + rotation // count)) % count]
            for place, name in enumerate(self._windows)
        }
        transposed = [each.name for place, each in enumerate(self.strides.arrays) if rotation // 2 >> place % 3 & 1]
        return self.strides.padded(shape | windows, (0, 1, 8)[rotation % 3], transposed)

    def _other_layouts(self) -> Iterator[Shape]:
        """One stride or buffer at a time, since a fast path may test only some of them."""
        odd, even, arrays = self._from_pattern(_ODD), self.round(), self.strides.arrays
        for shape in (odd, even):
            yield from (self.strides.padded(shape, 5, only=name) for name in self.strides.names)
            yield from (self.strides.padded(shape, 0, [each.name]) for each in arrays if len(each.axes) > 1)
            yield self.strides.padded(shape, 0, [each.name for each in arrays])
        # An input's rows may overlap, as sliding windows do, or be one row that is broadcast.
        overlapping = (odd | {name: value} for name in self.strides.names for value in (0, odd[name] // 2))
        yield from filter(self.launch, overlapping)

    def bound(self, shape: Shape) -> Launch | None:
        key = tuple(shape[name] for name in self._dimensions)
        if key not in self._launches:
            try:
                launch = bind(self._build, shape)
                self._launches[key] = None if kernel_fault(self._build.binary, launch.geometry, self._facts) else launch
            except InputError as error:
                self._launches[key] = None
                self.too_long += [shape] * isinstance(error, TraceLimitError)
        return self._launches[key]

    @cached_property
    def _checks_bounds(self) -> bool:
        """If not, every shape is traced before it runs, since a fault costs a process."""
        if self._build.plan.is_traced:
            return True  # Binding has traced it.
        if self._windows:
            return False
        launches = [self.bound(self._from_pattern(pattern)) for pattern in _PATTERNS[:2]]
        return all(launch and not misbehaviour(self._build.binary, launch) for launch in launches)

    def launch(self, shape: Shape) -> Launch | None:
        launch = None if self._outputs.overlap(shape) else self.bound(shape)
        if launch and self._outputs.collide(launch):
            return None
        if self._build.plan.setup:
            return launch  # Its extents are not known yet.
        return launch if launch and (self._checks_bounds or not misbehaviour(self._build.binary, launch)) else None

    @cached_property
    def _base(self) -> Shape | None:
        """Some shape that works, for the others to fall back towards."""
        plan = self._build.plan
        uniform = [dict.fromkeys(self._dimensions, size) for size in (*_POWERS[5:], *reversed(_POWERS[:5]))]
        guesses = [*uniform, *(shape | plan.seen for shape in uniform), *(timed.shape for timed in plan.shapes)]
        if self._windows or self.strides.names or self._constraints.relate_dimensions:
            guesses = [*map(self._shaped, uniform), *map(self._satisfying, guesses)]
        return next(filter(self.launch, chain(guesses, map(self._allowed, guesses[:1]))), None)

    def _allowed(self, shape: Shape) -> Shape:
        """The nearest that meets the assumptions, also those about one dimension alone."""
        allowed = self._constraints.satisfy(shape)
        return self.strides.resized(shape, {name: allowed[name] for name in shape if allowed[name] != shape[name]})

    def failure(self) -> str:
        """A shape that was tried, and why it does not do."""
        shape = self.awkward()
        try:
            launch = bind(self._build, self._constraints.satisfy(shape))
        except InputError as error:
            return error.cause
        why = kernel_fault(self._build.binary, launch.geometry, self._facts) or misbehaviour(self._build.binary, launch)
        return f"At {format_shape(launch.shape)}, for one, {why or 'it faults or takes too long'}."

    @cached_property
    def steps(self) -> Shape:
        """For each dimension, the least power of two that it must be a multiple of."""
        base = self._base or {}

        def moved(name: str, by: int) -> Shape:
            change = {name: base[name] + by}
            return (self.strides.resized(base, change) if self.strides.names else base) | change

        def step(name: str) -> int:
            works = (p for p in _POWERS if any(self.launch(moved(name, k * p)) for k in (1, -1)))
            return next(works, 1)

        return {name: step(name) for name in base}

    def nearest(self, shape: Shape) -> Shape | None:
        """The shape itself if the original can run it, else a close one that it can."""
        shape = self._satisfying(shape)
        if self.launch(shape):
            return shape
        if self._base is None:
            return None
        rounded = {name: -(-value // self.steps[name]) * self.steps[name] for name, value in shape.items()}
        repairs = [rounded, *([self._shaped(rounded)] if self._windows or self.strides.names else ())]
        repairs += [self._allowed(rounded)] if self._build.plan.assumptions and not self.launch(rounded) else []
        # Each failure costs a whole trace's budget there, so the largest size is the first to be given up.
        names = sorted(self._base, key=lambda name: (name in self.strides.names, -shape[name]))
        repairs += [rounded | {name: self._base[name]} for name in (names if shape in self.too_long else self._base)]
        repairs += [self._base | {name: rounded[name]} for name in sorted(shape, key=lambda name: -shape[name])]
        return next((repair for repair in map(self._satisfying, (*repairs, self._base)) if self.launch(repair)), None)

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        """The dimensions that change a buffer or the geometry. The others are strides, flags, offsets or seeds."""
        base = self._base or {}

        def extent(shape: Shape) -> object:
            launch = self.bound(shape)
            return launch and (launch.buffers, launch.geometry)

        def is_size(name: str) -> bool:
            return not base or any(extent(base | {name: value}) != extent(base) for value in (3, 1031))

        return tuple(filter(is_size, self.unstrided))

    @property
    def lengths(self) -> list[str]:
        """The sizes that are no windows, and so may be of any length."""
        return [name for name in self.sizes if name in self._free]

    def _typical(self, length: int, pattern: tuple[int, ...]) -> Shape:
        patterned = self._from_pattern(pattern)
        return next(self._thin(length, 3), patterned) if len(self.sizes) == 1 else patterned

    def awkward(self) -> Shape:
        return self.strides.padded(self._typical(_ODD_LENGTH, _ODD), 3)

    def tiny(self) -> Shape:
        """As awkward, with so few elements that each can be tried on its own."""
        return self.strides.padded(self._typical(_TINY_LENGTH, _TINY), 3)

    def round(self) -> Shape:
        """A shape that takes a candidate's vectorized, full-tile paths."""
        return self._typical(_EVEN_LENGTH, _EVEN)

    def alternatives(self, shape: Shape) -> list[Shape]:
        """Its lengths in other orders."""
        names = self.lengths
        turns = range(1, min(len(names), _MOST_ALTERNATIVES + 1))
        return [self.strides.resized(shape, {a: shape[names[at - by]] for at, a in enumerate(names)}) for by in turns]

    def _thin(self, length: int, others: int) -> Iterator[Shape]:
        return (self._shaped(dict.fromkeys(self._dimensions, others) | {name: length}) for name in self.lengths)

    def small(self) -> list[Shape]:
        shapes = [dict.fromkeys(self._dimensions, 1)]
        if len(self.sizes) == 1:
            shapes += [shape for length in _LENGTHS for shape in self._thin(length, 5)]
        if len(self._dimensions) == 1:
            return shapes
        shapes += [
            self._from_pattern(pattern, rotation) for pattern in _PATTERNS for rotation in range(len(self._free))
        ]
        shapes += [*self._thin(1, 37), *self._thin(1031, 1), *self._thin(4100, 4)]
        if not self._windows and not self.strides.names:
            return shapes
        odd = self._from_pattern(_ODD)
        alone = [odd | {name: size} for name in self._windows for size in _WIDE_WINDOWS]
        alone += self._other_layouts()
        varied = (self._varied(shape, rotation) for rotation, shape in enumerate(shapes))
        return [odd, self.strides.padded(self.round(), 16), *varied, *alone]

    def long(self) -> list[Shape]:
        return list(self._thin(_VERY_LONG if len(self.sizes) == 1 else _LONG, 3))

    def longest(self) -> list[Shape]:
        return list(self._thin(_VERY_LONG if len(self.sizes) == 1 else _LONGEST, 3))

    def long_and_round(self) -> list[Shape]:
        return list(self._thin(2**22 if len(self.sizes) == 1 else 2**16 + 2**12, 8))

    def past_int16(self) -> list[Shape]:
        return list(self._thin(_PAST_INT16, 3))

    def shrink(self, shape: Shape) -> Shape | None:
        """A shape about a quarter the size, if there is one. An odd size stays odd, and so keeps its partial tile."""
        working = (name for name in self.unstrided if not (self._tracing and name in self._tracing.idle))
        for name in sorted(working, key=lambda name: (name in self._windows, -shape[name])):
            smaller = self.nearest(self.strides.resized(shape, {name: max(shape[name] // 4 | shape[name] % 2, 1)}))
            if smaller and self.work(smaller) < self.work(shape):
                return smaller
        return None

    def full(self, free_bytes: int) -> Shape | None:
        """The program's own shape if it is big enough to time, else one grown to several times a GPU's L2."""
        seen = self._build.plan.seen
        shape = self.nearest(self.strides.contiguous(dict.fromkeys(self.unstrided, 32) | self._windows | seen))
        if shape is None or (launch := self.bound(shape)) is None:
            return None
        # Verifying holds a second copy of the outputs, and a truth up to four times as wide.
        limit = min(_FULL_BYTES, free_bytes // 8)
        while launch.size > (limit if self._tracing else free_bytes // 8) and (smaller := self.shrink(shape)):
            shape, launch = smaller, self.bound(smaller) or launch
        if shape == seen and launch.size >= _REALISTIC_BYTES:
            return shape
        if self._tracing:
            return self._traced_full(launch, limit)
        # A small constant in the program is more likely a radius or a count of channels than a size.
        growing = [name for name in self._free if name not in seen or seen[name] >= min(64, max(seen.values()))]
        ranges = (each.values for each in self._build.plan.buffers if each.values)
        growing = sorted({*growing} - {each.high for each in ranges if each.trip_counts}, key=growing.index)
        grids = [name for name in growing if name not in seen and self._only_adds_blocks(launch, name)]
        if grids == growing:
            grids = []
        shape = self._with_blocks(shape, grids, 2, lambda larger: self._threads(larger) <= _FULL_ELEMENTS)
        growing = [name for name in growing if name not in grids]
        while growing:
            progress = {name: shape[name] / (_PER_SEGMENT if name in self._totals else 1) for name in growing}
            name = min(progress, key=progress.__getitem__)
            larger = self.strides.resized(shape, {name: shape[name] * 2})
            grown = self.bound(larger)
            if grown and launch.size < grown.size <= limit and self._is_moderate(grown, grids) and self.launch(larger):
                shape, launch = larger, grown
            elif name in self._totals:  # More segments would only make each shorter.
                growing = [other for other in growing if other != name and other not in self._idle]
            else:
                growing.remove(name)
        shape = self._with_blocks(shape, grids, 0.5, partial(self._does_as_much, launch))
        return shape if launch.size > _FEW_BYTES else self._with_enough_threads(shape)

    def _only_adds_blocks(self, launch: Launch, name: str) -> bool:
        """As a count of blocks does that the launcher is handed. It must then be made to cover the other sizes."""
        larger = self.bound(launch.shape | {name: 2 * launch.shape[name]})
        is_alike = larger and (larger.buffers, larger.arguments) == (launch.buffers, launch.arguments)
        return bool(larger and is_alike and math.prod(larger.geometry.grid) > math.prod(launch.geometry.grid))

    def _with_blocks(self, shape: Shape, names: Iterable[str], by: float, holds: Callable[[Shape], bool]) -> Shape:
        for name in names:
            while self.launch(scaled := shape | {name: int(shape[name] * by)}) and holds(scaled):
                shape = scaled
        return shape

    def _does_as_much(self, launch: Launch, fewer: Shape) -> bool:
        other = self.bound(fewer)
        traces = (trace_footprint(self._build.binary, each).buffers for each in (launch, other) if each)
        before, after = ({name: use.high for name, use in each.items()} for each in traces)
        return self._threads(fewer) >= _RESIDENT_THREADS and before == after

    def _traced_full(self, launch: Launch, limit: int) -> Shape:
        """Nothing relates an input's sizes to the output's, so all grow alike at first. One that adds no work would
        only add gaps if it grew alone."""
        assert self._tracing

        def grown(names: Iterable[str]) -> Launch | None:
            larger = self.launch(self.strides.resized(launch.shape, {name: 2 * launch.shape[name] for name in names}))
            is_fuller = larger and (
                launch.size < larger.size or self._threads(launch.shape) < self._threads(larger.shape) <= _FULL_THREADS
            )
            return larger if larger and is_fuller and larger.size <= limit and self._is_moderate(larger) else None

        totals = [name for name in self._free if name in self._tracing.totals]
        while (totals or all(launch.shape[name] < _WIDEST for name in self._free)) and (
            larger := grown(totals or self._free)
        ):
            launch = larger
        growing = [name for name in self._free if name not in self._tracing.idle]
        while growing and launch.size < limit // 4:
            name = min(growing, key=launch.shape.__getitem__)
            if larger := grown([name]):
                launch = larger
            else:
                growing.remove(name)
        return launch.shape

    def _with_enough_threads(self, shape: Shape) -> Shape:
        """For a kernel that only computes, as one that counts primes does: its sizes show in its grid alone."""
        for name in (name for name in self._free if name not in self._build.plan.seen):
            larger = shape
            for _ in range(_FULL_THREADS.bit_length()):
                larger = self._satisfying(larger | {name: larger[name] * 2})
                is_fuller = self._threads(shape) < self._threads(larger) <= _FULL_THREADS
                if is_fuller and (launch := self.launch(larger)) and launch.size <= _REALISTIC_BYTES:
                    shape = larger
        return shape

    def _threads(self, shape: Shape) -> int:
        launch = self.bound(shape)
        return math.prod((*launch.geometry.grid, *launch.geometry.block)) if launch else 0

    def _is_moderate(self, launch: Launch, idle: Collection[str] = ()) -> bool:
        work = self.work({name: launch.shape[name] for name in self.sizes if name not in (*self._idle, *idle)})
        return work <= _FULL_VOLUME and all(buffer.count <= _FULL_ELEMENTS for buffer in launch.buffers)


def typical_launch(build: Build, facts: DeviceFacts) -> Launch | None:
    """A launch like the one that would be timed, found without running anything."""
    space = ShapeSpace(build, facts)
    shape = build.plan.shapes[0].shape if build.plan.shapes else space.full(8 * _FULL_BYTES)
    return None if shape is None else space.bound(shape)
