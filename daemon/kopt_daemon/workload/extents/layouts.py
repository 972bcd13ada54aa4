"""For a kernel whose extents no formula gives: which dimensions are strides, and how they lay its buffers out.

All is learnt by changing one dimension at a time, from a shape of powers of two. The result only guides the choice of
shapes. Each buffer's size comes from a trace at the shape that is run, so no bound or relation has to be assumed.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction

from kopt_daemon.core.build import Binary
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Launch
from kopt_daemon.core.plan import Axis, LaunchPlan, Layout, Tracing
from kopt_daemon.core.shape import Shape
from kopt_daemon.ptx.footprint import ON_CHIP, Footprint, corner_footprint, trace_footprint
from kopt_daemon.workload.binding import bind_plan
from kopt_daemon.workload.dimensions import INNERMOST_FIRST, Constraints, named_windows

_SIZES = (128, 32, 8, 4, 2, 1)
_TOTAL_SCALES = (1 << 17, 1 << 9)
_STRIDE = 48
"""A multiple of any access's width, and unlike every size."""
_STEPS = (1, 2, 4, 8, 16)
_MORE_WORK = 1.2
_PADDING = re.compile(r"p[0-3]")
"""It shifts a window as a stride shifts a row, but at a stride's size it leaves nothing to read."""

_Quantity = Callable[[Shape], Fraction | None]


def find_tracing(plan: LaunchPlan, binary: Binary) -> Tracing | None:
    """None if no shape was found at which the kernel can be traced to its end."""
    probe = _Probe(plan, binary)
    uniform = [dict.fromkeys(plan.dimensions, size) for size in _SIZES]
    windows = named_windows(plan.dimensions)
    settings: tuple[Shape, ...] = ({}, {name: 0 for name in windows if windows[name] == 0}, windows, plan.seen)
    constraints = Constraints(plan.assumptions)
    running = ([*filter(probe.runs, (constraints.satisfy(each | more) for more in settings))] for each in uniform)
    base = max(next(filter(None, running), []), key=lambda shape: len(probe.highs(shape)), default=None)
    if base is None or not _is_predictable(binary, bind_plan(plan, base)):
        return None
    moving = [name for name in base if probe.moves_grid(base, name)]
    base, totals = _with_totals(probe, base, moving)
    strides = [name for name in base if name not in moving and _is_linear(probe, base, name)]
    layouts = {each.name: _layout(probe, base, each.name, strides) for each in plan.buffers if not each.symbol}
    idle = tuple(name for name in base if name not in moving and (name in strides or not probe.adds_work(base, name)))
    is_flat = len(moving) == 1 and base.keys() <= {*moving, *idle, *windows}
    strided = {name: layout for name, layout in layouts.items() if layout}
    return Tracing(symbols=binary.symbols, layouts=strided, idle=idle, totals=tuple(moving) if is_flat else totals)


def _is_predictable(binary: Binary, launch: Launch) -> bool:
    """Whether a trace reaches as far as any contents could take the kernel."""
    footprint = trace_footprint(binary, launch)
    free = ((each, use) for each in launch.buffers if (use := footprint.buffers.get(each.name)) and not each.values)
    steers = (use.bounds_loop or (each.element.size > 1 and use.indexes - {ON_CHIP}) for each, use in free)
    return footprint.complete and not any(steers)


class _Probe:
    def __init__(self, plan: LaunchPlan, binary: Binary) -> None:
        self.plan, self._binary = plan, binary
        unsized = plan.with_buffers(each.model_copy(update={"extent": "1", "axes": ()}) for each in plan.buffers)
        self._unchecked = unsized.model_copy(update={"assumptions": (), "conditions": ()})
        self._footprints: dict[tuple[int, ...], Footprint] = {}

    def _launch(self, shape: Shape, plan: LaunchPlan | None = None) -> Launch | None:
        try:
            return bind_plan(plan or self._unchecked, shape)
        except InputError:
            return None

    def footprint(self, shape: Shape) -> Footprint:
        if (key := tuple(shape.values())) not in self._footprints:
            launch = self._launch(shape)
            self._footprints[key] = corner_footprint(self._binary, launch) if launch else Footprint(reason="")
        return self._footprints[key]

    def highs(self, shape: Shape) -> dict[str, int]:
        """The bytes up to the last that is touched. Empty if the trace does not get to its end."""
        footprint = self.footprint(shape)
        return {name: use.high for name, use in footprint.buffers.items()} if footprint.complete else {}

    def in_first_block(self, shape: Shape, buffer: str) -> int:
        if (launch := self._launch(shape)) is None:
            return 0
        alone = launch.model_copy(update={"geometry": launch.geometry.model_copy(update={"grid": (1, 1, 1)})})
        use = corner_footprint(self._binary, alone).buffers.get(buffer)
        return use.high if use else 0

    def runs(self, shape: Shape) -> bool:
        if self._launch(shape, self.plan) is None or not self.highs(shape) or self.footprint(shape).fault:
            return False
        return any(use.written for use in self.footprint(shape).buffers.values())

    def moves_grid(self, base: Shape, name: str) -> bool:
        launches = [self._launch(base | {name: base[name] * factor}) for factor in (1, 2, 64)]
        return len({each.geometry for each in launches if each}) > 1

    def adds_work(self, base: Shape, name: str) -> bool:
        return self.footprint(base | {name: 16 * base[name]}).work > _MORE_WORK * self.footprint(base).work

    def has_effect(self, base: Shape, name: str) -> bool:
        return self.highs(base | {name: 2 * base[name]}) not in (self.highs(base), {})


def _with_totals(probe: _Probe, base: Shape, moving: Sequence[str]) -> tuple[Shape, tuple[str, ...]]:
    """The outer axes of a flat index show only once its count exceeds the product of the inner sizes."""
    totals = []
    for name in moving:
        longer = base | {name: 4 * base[name]}
        hidden = [each for each in base if each not in moving and not probe.has_effect(base, each)]
        if len(moving) > 1:  # One that only has to pass another size, as in a concatenation, is no total.
            hidden = [each for each in hidden if probe.highs(longer) and not probe.has_effect(longer, each)]
        scaled = (base | {name: base[name] * scale} for scale in _TOTAL_SCALES if hidden)
        larger = next((each for each in scaled if probe.highs(each) and not probe.footprint(each).fault), None)
        if larger and any(probe.has_effect(larger, each) for each in hidden):
            base = larger
            totals.append(name)
    return base, tuple(totals)


def _is_linear(probe: _Probe, base: Shape, name: str) -> bool:
    """Whether it moves the ends of buffers in proportion, and changes nothing else."""
    if not probe.has_effect(base, name) or probe.adds_work(base, name):
        return False
    # Far out, one thread reaches furthest whatever the other strides are.
    zero, low, middle, high = (probe.highs(base | {name: 16 * _STRIDE * factor}) for factor in range(4))
    if not zero.keys() == low.keys() == middle.keys() == high.keys() == probe.highs(base).keys():
        return False
    return high != low and all(high[each] - middle[each] == middle[each] - low[each] >= 0 for each in low)


def _layout(probe: _Probe, base: Shape, buffer: str, strides: Sequence[str]) -> Layout | None:
    packed, sizes = base | dict.fromkeys(strides, 0), [name for name in base if name not in strides]

    def run(shape: Shape) -> Fraction | None:
        return Fraction(high) if (high := probe.highs(shape).get(buffer)) else None

    placing = (name for name in strides if not _PADDING.fullmatch(name))
    axes = [axis for name in placing for axis in _axis(probe, packed, sizes, buffer, name, run)]
    if not axes:
        return None
    text = _formula(run, packed, sizes)
    names = [each.stride for each in axes]
    if text.isdecimal():  # The innermost axis is the one that the threads of a block go along.
        first, last = (probe.in_first_block(packed | {names[end]: _STRIDE}, buffer) for end in (0, -1))
        outwards = first >= last
    else:  # PyTorch lists sizes and strides from the outermost. Where the contiguous size leads, the rest follow.
        outwards = bool(re.search(rf"\b{sizes[0]}\b", text))
    outwards = outwards or all(map(INNERMOST_FIRST.fullmatch, names))
    return Layout(run=text, axes=tuple(axes if outwards else axes[::-1]))


def _axis(
    probe: _Probe, packed: Shape, sizes: Sequence[str], buffer: str, stride: str, run: _Quantity
) -> Iterator[Axis]:
    """Nothing for a stride of other buffers, or for an offset."""

    def slope(shape: Shape) -> Fraction | None:
        low, high = run(shape), run(shape | {stride: _STRIDE})
        return (high - low) / _STRIDE if low and high else None

    if not (usual := slope(packed)):
        return
    step = next((each for each in _STEPS if not probe.footprint(packed | {stride: each}).fault), 1)
    item = next(each.element.size * each.lanes for each in probe.plan.buffers if each.name == buffer)
    # The slope is `unit * (count - 1)`, so doubling the count shows the unit.
    doubled = (slope(packed | {name: 2 * packed[name]}) or 0 for name in sizes)
    units = [each - 2 * usual for each in doubled if each > 2 * usual]
    # Where the count is a constant, a stride in bytes shows in moving nothing until it covers an item.
    in_bytes = not units and item > 1 and run(packed | {stride: item - 1}) == run(packed)
    if not units and usual <= (1 if in_bytes else item) and not probe.footprint(packed | {stride: 1}).fault:
        return
    unit = int(min(units)) if units and min(units).denominator == 1 else 1 if step > 1 or in_bytes else item

    def count(shape: Shape) -> Fraction | None:
        return None if (found := slope(shape)) is None else found / unit + 1

    whole = item // unit if item % unit == 0 else 1  # The host may divide a stride in bytes by the item's size.
    yield Axis(stride=stride, count=_formula(count, packed, sizes), unit=unit, step=max(step, whole))


def _formula(quantity: _Quantity, base: Shape, sizes: Sequence[str]) -> str:
    """A quotient of products of sizes, or else a sum of them."""
    usual = quantity(base) or Fraction(1)
    ratios = {name: (quantity(base | {name: 2 * base[name]}) or usual) / usual for name in sizes}
    if any(1.1 < each < 1.8 for each in ratios.values()):
        slopes = {name: math.ceil((each - 1) * usual / base[name]) for name, each in ratios.items() if each > 1}
        rest = math.ceil(usual - sum(factor * base[name] for name, factor in slopes.items()))
        return " + ".join((*(f"{factor} * {name}" for name, factor in slopes.items()), str(max(rest, 0))))
    above = [name for name, ratio in ratios.items() if ratio >= 1.8]
    below = [name for name, ratio in ratios.items() if ratio <= 0.56 and above]
    if not above:  # The lesser of two equal sizes grows with neither.
        halved = (name for name in sizes if (quantity(base | {name: base[name] // 2}) or usual) * 1.8 <= usual)
        above = [*halved][:1]
    return _quotient(usual, base, above, below) if above else str(math.ceil(usual))


def _quotient(value: Fraction, base: Mapping[str, int], above: Sequence[str], below: Sequence[str]) -> str:
    factor = value * math.prod(base[name] for name in below) / math.prod(base[name] for name in above)
    top, bottom = (
        " * ".join((*names, *[str(number)] * (number > 1)))
        for names, number in ((above, factor.numerator), (below, factor.denominator))
    )
    return f"ceil_div({top}, {bottom})" if bottom else top
