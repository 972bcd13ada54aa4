"""What a launch touches, learnt by tracing the addresses of its PTX."""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from kopt_daemon.core.build import Binary
from kopt_daemon.core.launch import Dim3, Launch, LaunchConfig, Pointer, Value
from kopt_daemon.ptx.machine import LOCAL, NOWHERE, SHARED
from kopt_daemon.ptx.sites import AccessSite
from kopt_daemon.ptx.sliced import SlicedKernel, slice_kernel
from kopt_daemon.ptx.tracer import BoundsTracer, Fill, Touch, blocks_at

ON_CHIP = "shared or local memory"
"""Stands among `BufferUse.indexes` for any array that is not a buffer."""
TOO_LONG = "its loops run too long to trace"

_BUDGET = 60_000
_QUICK_BUDGET = 2_500
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_STRAY_BYTES = 2**14
_MOST_KEYS = 8
_LANES = 4096
_DEEP_LANES = 1 << 16
_MOST_LANES = 1 << 20
_MOST_VALUES = 1 << 27
"""Each instruction may keep a value for each lane, so this bounds a trace's memory."""


class AccessFault(NamedTuple):
    text: str
    kind: Literal["before start", "outside shared", "other"] = "other"


@dataclass
class BufferUse:
    low: int
    high: int
    """In bytes; one past the last that is touched."""
    read: bool = False
    written: bool = False
    atomic: bool = False
    widest: int = 0
    indexes: frozenset[str] = frozenset()
    """The buffers whose addresses come from this one's values."""
    bounds_loop: bool = False
    follows_data: bool = field(default=False, compare=False)
    """Whether the contents of buffers decide what is touched of this one."""


@dataclass
class Footprint:
    buffers: dict[str, BufferUse] = field(default_factory=dict)
    reason: str | None = None
    """Why the kernel may touch more than this."""
    unreached: tuple[str, ...] = ()
    """The buffers that the reason is about, if it is that no trace got to them."""
    keys: dict[str, float] = field(default_factory=dict)
    """For buffers that the kernel tests for equality with an argument, that argument's value."""
    fault: AccessFault | None = None
    """What the launch does wrong however large its buffers are."""
    work: float = 0.0
    """A measure of what the trace cost that, unlike time, is the same on every run."""

    @property
    def complete(self) -> bool:
        return self.reason is None


def trace_footprint(binary: Binary, launch: Launch, sized: Collection[str] = (), deep: bool = False) -> Footprint:
    """The sizes of `launch.buffers` play no part. It does not matter if the trace never gets to those in `sized`.

    Of a large grid only the edges are traced. `deep` makes them wide, for a grid whose last blocks are idle.
    """
    kernel = slice_kernel(binary.ptx, binary.entry)
    if kernel is None:
        return Footprint(reason="the compiler gave no PTX for it")
    footprint, lanes = Footprint(), _LANES
    most_lanes = min(_MOST_LANES, _MOST_VALUES // len(kernel.graph.kernel.instructions))
    while True:
        blocks, before = _sample(launch.geometry, lanes, kernel.reads_grid_size), _highs(footprint)
        blocks = sorted({*blocks, *_wide_edges(launch.geometry)}) if deep else blocks
        tracers = _trace(footprint, kernel, binary, launch, blocks, 2 * _BUDGET)
        # A grid-stride loop may end in any block, so take more of them until that finds nothing new.
        is_settled = not kernel.reads_grid_size or len(blocks) == math.prod(launch.geometry.grid)
        if is_settled or before == _highs(footprint) or lanes >= most_lanes or not footprint.complete:
            break
        lanes *= 2
    footprint.reason = footprint.reason or next(_doubts(tracers), None)
    unreached = [name for name in _unreached(footprint, tracers, launch) if name not in sized]
    if unreached and footprint.complete:
        footprint.reason = f"only some contents of its inputs make it touch `{unreached[0]}`"
        footprint.unreached = tuple(unreached)
    return footprint


def is_sampled(geometry: LaunchConfig) -> bool:
    """Whether `trace_footprint` may leave some blocks out."""
    return len(_sample(geometry, _LANES, with_leading=False)) < math.prod(geometry.grid)


def last_busy_footprint(binary: Binary, launch: Launch) -> Footprint:
    """Of the last blocks that touch anything, which a bisection finds in a grid that is far larger than its work."""
    grid = launch.geometry.grid

    def is_idle(rank: int) -> bool:
        return not _of_blocks(binary, launch, blocks_at(grid, [rank])).buffers

    total = math.prod(grid)
    end = bisect.bisect_left(range(total), True, key=is_idle) if is_idle(total - 1) else total
    return _of_blocks(binary, launch, blocks_at(grid, range(max(end - 2, 0), max(end, 1))))


def corner_footprint(binary: Binary, launch: Launch) -> Footprint:
    """As `trace_footprint`, of the blocks at the grid's corners alone."""
    return _of_blocks(binary, launch, _edges(launch.geometry.grid, 1))


def covering_footprint(binary: Binary, launch: Launch) -> Footprint:
    """One to allocate by. Of a large grid it traces the edges and a sample, and leaves room where the sample wins."""
    grid, threads = launch.geometry.grid, math.prod(launch.geometry.block)
    total, kernel = math.prod(grid), slice_kernel(binary.ptx, binary.entry)
    if kernel is None or total * max(threads, 32) <= 2 * _LANES:
        return _of_blocks(binary, launch, blocks_at(grid, range(total)))
    footprint = _of_blocks(binary, launch, [(max(x - back, 0), y, z) for x, y, z in _edges(grid, 1) for back in (0, 1)])
    if kernel.reads_grid_size and footprint.complete:
        _trace_last_sweep(footprint, kernel, binary, launch)
    if footprint.complete:
        count = max(8, min(24, 2 * _LANES // threads))
        ranks = [int(total * (index * _GOLDEN_RATIO % 1)) for index in range(count)]
        ranks += [int(total ** (index / count)) for index in range(count)]  # A small input may lie at the start.
        sample = _of_blocks(binary, launch, blocks_at(grid, ranks))
        footprint.fault = footprint.fault or sample.fault
        for name, use in sample.buffers.items():
            if name not in footprint.buffers or use.high > footprint.buffers[name].high:
                footprint.buffers[name] = replace(use, high=2 * use.high)
    return footprint


def _of_blocks(binary: Binary, launch: Launch, blocks: Iterable[Dim3]) -> Footprint:
    if (kernel := slice_kernel(binary.ptx, binary.entry)) is None:
        return Footprint(reason="the compiler gave no PTX for it")
    footprint = Footprint()
    tracers = _trace(footprint, kernel, binary, launch, sorted(set(blocks)), _BUDGET)
    footprint.reason = footprint.reason or next(_doubts(tracers), None)
    return footprint


def _trace_last_sweep(footprint: Footprint, kernel: SlicedKernel, binary: Binary, launch: Launch) -> None:
    """A grid-stride loop ends in the last block that takes as many steps as the first, which a bisection finds."""
    grid = launch.geometry.grid

    def steps(block: Dim3) -> int:
        return _trace(footprint, kernel, binary, launch, [block], _BUDGET)[0].steps_taken

    most, found = steps((0, 0, 0)), [0, 0, 0]
    for axis, size in enumerate(grid):

        def is_shorter(index: int, axis: int = axis) -> bool:
            x, y, z = (index if each == axis else 0 for each in range(3))
            return steps((x, y, z)) < most

        is_even = size == 1 or not is_shorter(size - 1)
        found[axis] = size - 1 if is_even else bisect.bisect_left(range(size), True, key=is_shorter) - 1
    if found != [size - 1 for size in grid]:
        steps((found[0], found[1], found[2]))


def footprints_at_other_thresholds(binary: Binary, launch: Launch) -> Iterator[Footprint]:
    """A float argument that only steers branches, as a dropout's probability does, hides accesses at most values."""
    kernel = slice_kernel(binary.ptx, binary.entry)
    for value in (0.0, 1.0) if kernel and kernel.has_thresholds else ():
        arguments = tuple(
            Value(element=each.element, value=value) if isinstance(each, Value) and each.element.is_float else each
            for each in launch.arguments
        )
        yield trace_footprint(binary, launch.model_copy(update={"arguments": arguments}))


def conditional_buffers(binary: Binary, launch: Launch) -> set[str]:
    """Those with an access that only some contents reach, at an address that contents do not move."""
    if (kernel := slice_kernel(binary.ptx, binary.entry)) is None:
        return set()
    sites = (each for each in kernel.graph.observed if not kernel.is_surely_reached(each.index))
    roots = {root for site in sites if not kernel.address_guesses(site) for root in kernel.graph.roots(site)}
    pairs = zip(kernel.graph.kernel.parameters, launch.arguments, strict=False)
    return {each.buffer for at, each in pairs if at.name in roots and isinstance(each, Pointer) and each.buffer}


def misbehaviour(binary: Binary, launch: Launch) -> str | None:
    """How the launch certainly goes wrong, whatever its buffers hold. None promises nothing."""
    if tracer := _trace_corners(binary, launch, _QUICK_BUDGET):
        return next(_overruns(tracer), None) or next((each.text for each in _faults(tracer, only_certain=True)), None)
    return None


def overrun_of(binary: Binary, launch: Launch) -> str | None:
    """The part of `misbehaviour` that larger buffers would cure."""
    tracer = _trace_corners(binary, launch, _QUICK_BUDGET)
    return next(_overruns(tracer), None) if tracer else None


def _overruns(tracer: BoundsTracer) -> Iterator[str]:
    for site, buffer, touch in tracer.buffer_touches():
        if touch.high > buffer.size and tracer.kernel.is_certain(site):
            yield f"a {site.kind} ends {touch.high - buffer.size:,} bytes past the end of `{buffer.name}`"


def stray_access(binary: Binary, launch: Launch) -> str | None:
    """An access before a buffer's start, in a trace with each loop cut short. Loaded values are guessed."""
    if tracer := _trace_corners(binary, launch, _BUDGET, loop_limit=2):
        for (site, region), touch in tracer.touches.items():
            if region in tracer.buffers and touch.low < -_STRAY_BYTES and not tracer.kernel.address_guesses(site):
                return fault.text if (fault := _fault_of(tracer, site, region, touch)) else None
    return None


def filled_to_the_end(binary: Binary, launch: Launch) -> set[str]:
    """The buffers whose last byte a corner block writes, in a trace with each loop cut short."""
    tracer = _trace_corners(binary, launch, _QUICK_BUDGET, loop_limit=2)
    touches = tracer.buffer_touches() if tracer else ()
    return {buffer.name for site, buffer, touch in touches if site.kind != "load" and touch.high == buffer.size}


def reach_of_corners(binary: Binary, launch: Launch) -> dict[str, int]:
    """For each buffer, the bytes up to the last that a corner block certainly touches, with each loop cut short."""
    highs: dict[str, int] = {}
    if tracer := _trace_corners(binary, launch, _QUICK_BUDGET, loop_limit=2, must_finish=True):
        for site, buffer, touch in tracer.buffer_touches():
            if tracer.kernel.is_certain(site):
                highs[buffer.name] = max(highs.get(buffer.name, 0), touch.high)
    return highs


def bytes_moved(binary: Binary, launch: Launch) -> int | None:
    """The least traffic: each buffer once if it is read and once if it is written. None if data decides how much."""
    tracer = _trace_corners(binary, launch, _BUDGET, loop_limit=2, must_finish=True)
    if tracer is None or tracer.kernel.has_untraceable:
        return None
    passes: dict[tuple[str, str], int] = {}
    for site, buffer, _ in tracer.buffer_touches():
        if tracer.kernel.address_guesses(site) and buffer.size > launch.size / 100:
            return None
        passes |= {(buffer.name, kind): buffer.size for kind in ("load", "store") if site.kind in (kind, "atomic")}
    return sum(passes.values()) or None


def _trace_corners(
    binary: Binary, launch: Launch, budget: int, loop_limit: int | None = None, must_finish: bool = False
) -> BoundsTracer | None:
    """Runs the blocks at the grid's corners. None without PTX, or if it `must_finish` and the budget runs out."""
    if (kernel := slice_kernel(binary.ptx, binary.entry)) is None:
        return None
    tracer = BoundsTracer(kernel, binary, launch, _edges(launch.geometry.grid, 1), "usual")
    return tracer if tracer.run(kernel.blocks, budget, loop_limit) or not must_finish else None


def _highs(footprint: Footprint) -> dict[str, int]:
    return {name: use.high for name, use in footprint.buffers.items()}


def _edges(grid: Dim3, depth: int) -> list[Dim3]:
    x, y, z = (sorted({0, *range(max(size - depth, 0), size)}) for size in grid)
    return list(itertools.product(x, y, z))


def _wide_edges(geometry: LaunchConfig) -> list[Dim3]:
    most, depth = _DEEP_LANES // max(math.prod(geometry.block), 32), 2
    while depth < max(geometry.grid) and math.prod(min(size, 2 * depth) for size in geometry.grid) <= most:
        depth *= 2
    return _edges(geometry.grid, depth)


def _sample(geometry: LaunchConfig, lanes: int, with_leading: bool) -> list[Dim3]:
    total, count = math.prod(geometry.grid), max(1, lanes // max(math.prod(geometry.block), 32))
    leading = range(min(count, total)) if with_leading or total <= count else ()
    return sorted({*blocks_at(geometry.grid, leading), *_edges(geometry.grid, 2)})


def _trace(
    footprint: Footprint, kernel: SlicedKernel, binary: Binary, launch: Launch, blocks: Sequence[Dim3], budget: int
) -> list[BoundsTracer]:
    """Where data decides what runs, tries the extremes too, unless they would be taken for indices or loop bounds."""
    fills: list[Fill] = ["usual"]
    tracers: list[BoundsTracer] = []
    for fill in fills:
        tracers.append(tracer := BoundsTracer(kernel, binary, launch, blocks, fill))
        weight = 1 + tracer.lane_count / _LANES
        if not tracer.run(kernel.blocks, int(budget / weight)):
            footprint.reason = TOO_LONG
        footprint.work += tracer.steps_taken * weight
        tested = [name for name, use in footprint.buffers.items() if not use.written]
        known = len(footprint.buffers)
        _record(footprint, tracer)
        if not isinstance(fill, str):
            footprint.keys |= dict.fromkeys(tested if len(footprint.buffers) > known else (), fill)
        elif fill == "usual":
            footprint.fault = footprint.fault or next(_faults(tracer, only_certain=False), None)
            uses = [(buffer, footprint.buffers.get(buffer.name)) for buffer in launch.buffers]
            steers = any(use and (use.bounds_loop or (use.indexes and not buffer.values)) for buffer, use in uses)
            if kernel.has_guessed_branches and footprint.complete and not steers:
                fills += ["low", "high"]
        elif fill == "high" and any(_unreached(footprint, tracers, launch)):  # As behind `mask[i] == key`.
            keys = (each.value for each in launch.arguments if isinstance(each, Value) and math.isfinite(each.value))
            fills += list(dict.fromkeys(keys))[:_MOST_KEYS]
    return tracers


def _record(footprint: Footprint, tracer: BoundsTracer) -> None:
    loaded: dict[int, list[BufferUse]] = {}
    for site, buffer, touch in tracer.buffer_touches():
        use = footprint.buffers.setdefault(buffer.name, BufferUse(touch.low, touch.high))
        use.low, use.high = min(use.low, touch.low), max(use.high, touch.high)
        use.widest = max(use.widest, site.width)
        use.read |= site.kind != "store"
        use.written |= site.kind != "load"
        use.atomic |= site.kind == "atomic"
        use.bounds_loop |= site.index in tracer.kernel.loop_bounds
        use.follows_data |= not tracer.kernel.is_certain(site)
        loaded.setdefault(site.index, []).append(use)
    for site, region in tracer.touches:
        for guess in tracer.kernel.index_guesses(site):
            for use in loaded.get(guess, ()):
                use.indexes |= {tracer.buffers[region].name if region in tracer.buffers else ON_CHIP}


def _faults(tracer: BoundsTracer, only_certain: bool) -> Iterator[AccessFault]:
    kernel = tracer.kernel
    for index in tracer.stopped:
        if kernel.graph.kernel.instructions[index].opcode == "trap" and kernel.is_surely_reached(index):
            yield AccessFault("it fails an assertion")
    if any(map(kernel.is_surely_computed, tracer.zero_divisions)):
        yield AccessFault("an index or a branch comes from a division by zero")
    for (site, region), touch in tracer.touches.items():
        fault = _fault_of(tracer, site, region, touch)
        if fault and (not only_certain or kernel.is_certain(site)):
            yield fault


def _fault_of(tracer: BoundsTracer, site: AccessSite, region: int, touch: Touch) -> AccessFault | None:
    if buffer := tracer.buffers.get(region):
        if touch.low < 0:
            return AccessFault(f"a {site.kind} starts {-touch.low:,} bytes before `{buffer.name}`", "before start")
        misaligned = AccessFault(f"a {site.kind} of {site.width} bytes in `{buffer.name}` is misaligned")
        return misaligned if touch.misaligned else None
    if region not in tracer.sizes:
        is_null = region == NOWHERE and tracer.kernel.is_certain(site)
        return AccessFault(f"a {site.kind} goes through a null pointer") if is_null else None
    # Reductions often read a little past a shared array and discard the value, which a GPU lets pass.
    is_harmless = site.kind == "load" and region in (SHARED, LOCAL) and not tracer.kernel.address_guesses(site)
    # The tracer makes up what a counter returns, and does not start it again in each block.
    instructions = tracer.kernel.graph.kernel.instructions
    is_counted = any(instructions[index].opcode == "atom" for index in tracer.kernel.address_guesses(site))
    if is_harmless or is_counted or (touch.low >= 0 and touch.high <= tracer.sizes[region]):
        return None
    space = "shared" if region == SHARED else "local" if region == LOCAL else "static"
    return AccessFault(
        f"a {site.kind} leaves the kernel's {space} memory", "outside shared" if region == SHARED else "other"
    )


def _unknown_positions(tracer: BoundsTracer) -> Iterator[str]:
    """A position that a counter or a search gives is harmless only below what the kernel touches anyway."""
    kernel = tracer.kernel
    known: dict[int, int] = {}
    unknown: dict[int, int] = {}
    for (site, region), touch in tracer.touches.items():
        guesses = kernel.address_guesses(site)
        if region in tracer.buffers:
            is_known = guesses == kernel.index_guesses(site) and all(map(kernel.is_plain_load, guesses))
            highs = known if is_known else unknown
            highs[region] = max(highs.get(region, 0), touch.high)
        elif guesses and region not in tracer.sizes:
            yield "it follows pointers that it loads from memory"
    for region, high in unknown.items():
        if high > known.get(region, 0):
            yield f"its position in `{tracer.buffers[region].name}` is only known as it runs"


def _doubts(tracers: Sequence[BoundsTracer]) -> Iterator[str]:
    kernel = tracers[0].kernel
    if any(kernel.graph.kernel.instructions[index].opcode != "trap" for tracer in tracers for index in tracer.stopped):
        yield "it uses a tensor map or an indirect call, which cannot be traced"
    yield from _unknown_positions(tracers[0])


def _unreached(footprint: Footprint, tracers: Sequence[BoundsTracer], launch: Launch) -> Iterator[str]:
    kernel = tracers[0].kernel
    reached = {site for tracer in tracers for site, _ in tracer.touches}
    unreached = [site for site in kernel.graph.observed if site not in reached]
    roots = {
        root for site in unreached if not kernel.is_surely_reached(site.index) for root in kernel.graph.roots(site)
    }
    for parameter, argument in zip(kernel.graph.kernel.parameters, launch.arguments, strict=False):
        name = argument.buffer if isinstance(argument, Pointer) else None
        if name and parameter.name in roots and name not in footprint.buffers:
            yield name
