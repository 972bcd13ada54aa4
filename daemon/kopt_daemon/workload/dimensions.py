"""What a plan's dimensions stand for (sizes, sliding windows and strides), and which values they may take."""

import bisect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, combinations
from typing import NamedTuple

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import Number, evaluate, names_in, try_evaluate
from kopt_daemon.core.plan import Buffer, LaunchPlan, Layout
from kopt_daemon.core.shape import Shape, WeightedShape
from kopt_daemon.source.annotations.shapes import parse_shapes
from kopt_daemon.source.text.brackets import conjuncts
from kopt_daemon.workload.binding import run_launcher

_ROUNDS = 24
_SCANNED = 1024
_LARGE_TILES = (2**11, 2**12, 2**14, 2**16)
_LARGEST = 2**40
_COMPARISON = re.compile(r"[^<>=|?%]+(?:[<>]=?|==)[^<>=|?%]+")
_ORDERING = re.compile(r"([^<>=|?]+)([<>])=?([^<>=|?]+)")


class Constraints:
    """Moves a shape as little as it can to satisfy assumptions, such as `lda >= K` or `a * b % 256 == 0`."""

    def __init__(self, assumptions: Sequence[str]) -> None:
        self._rules = [rule for assumption in assumptions for rule in conjuncts(assumption)]

    @property
    def relate_dimensions(self) -> bool:
        return any(len(names_in(rule)) > 1 for rule in self._rules)

    def lower_bounds(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Each dimension that stands alone on the greater side of a rule, with those on the other side."""
        for match in filter(None, map(_ORDERING.fullmatch, self._rules)):
            greater, lesser = (match[1], match[3]) if match[2] == ">" else (match[3], match[1])
            try:
                above, below = names_in(greater), names_in(lesser)
            except InputError:
                continue  # The comparison is inside brackets.
            if len(above) == 1 and below:
                yield above[0], below

    def without_bounds(self) -> tuple[str, ...]:
        """The rules, less those that order or equate dimensions."""
        return tuple(rule for rule in self._rules if len(names_in(rule)) < 2 or not _COMPARISON.fullmatch(rule))

    def satisfy(self, shape: Shape) -> Shape:
        """The result still breaks a rule if no repair was found."""
        for _ in range(_ROUNDS):
            broken = [rule for rule in self._rules if not try_evaluate(rule, shape)]
            own = tuple((name, shape[name]) for name in names_in(broken[0])) if broken else ()
            if not (moves := own and _moves(broken[0], own)):
                break
            shape = self._best(shape, moves)
        return shape

    def _best(self, shape: Shape, moves: Sequence[tuple[str, int]]) -> Shape:
        """Growing comes first, so that a stride gives way to its width and not the width to the stride."""
        own = {name: [rule for rule in self._rules if names_in(rule) == (name,)] for name in shape}

        def cost(move: tuple[str, int]) -> tuple[bool, bool, float]:
            name, value = move
            is_capped = any("%" not in rule and not try_evaluate(rule, shape | {name: value}) for rule in own[name])
            return is_capped, value < shape[name], abs(value - shape[name]) / max(shape[name], 1)

        return shape | dict([min(moves, key=cost)])


@lru_cache(maxsize=16384)
def _moves(rule: str, values: tuple[tuple[str, int], ...]) -> list[tuple[str, int]]:
    """Each takes thousands of evaluations, and rules that undo each other's repairs ask for the same in every round."""
    return [(name, value) for name, _ in values for value in _repairs(rule, dict(values), name)]


def _repairs(rule: str, shape: Shape, name: str) -> Iterator[int]:
    """The nearest values of one dimension, above and below, at which the rule holds."""
    value = shape[name]
    for values in (range(value + 1, _LARGEST), range(value - 1, 0, -1)):
        # An equality is met, if at all, where one side overtakes the other.
        orderings = dict.fromkeys(rule.replace("==", sign) for sign in (">=", "<="))
        crossings = [_first(ordering, shape, name, values) for ordering in orderings]
        rounded = ((value // tile + (values.step > 0)) * tile for tile in _LARGE_TILES)
        scanned = (*values[:_SCANNED], *(each for each in rounded if each in values))
        tried = [*(scanned if re.search(r"[%&|!]", rule) else ()), *filter(None, crossings)]
        if found := next((each for each in tried if try_evaluate(rule, shape | {name: each})), None):
            yield found


def _first(rule: str, shape: Shape, name: str, values: range) -> int | None:
    place = bisect.bisect_left(values, True, key=lambda value: bool(try_evaluate(rule, shape | {name: value})))
    return values[place] if place < len(values) else None


def least_where(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The value at which `holds` becomes true, given that it is false at `low` and true at `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


_WINDOW_NAME = re.compile(r"(pad(ding)?|dil(ation)?|radius|k(ernel)?_?size|window)_?[hwxyd]?|k_?[hw]", re.IGNORECASE)
_USUALLY_ONE = re.compile(r"pad|dil|^d_?[hwxy]?$", re.IGNORECASE)
_STEP_NAME = re.compile(r"[spd][0-3hwxy]|[lr]p\d|(stride|padding|dilation|pad)_?[0-3hwxyz]", re.IGNORECASE)
_OFFSET_NAME = re.compile(r"\w*off(set|s)?", re.IGNORECASE)


def named_windows(names: Collection[str]) -> Shape:
    """Where no extent shows them: the windows, steps and offsets that their names alone give away."""
    usual = {name: 1 if _USUALLY_ONE.search(name) else 3 for name in names if _WINDOW_NAME.fullmatch(name)}
    usual |= dict.fromkeys(filter(_STEP_NAME.fullmatch, names), 1)
    return usual | dict.fromkeys(filter(_OFFSET_NAME.fullmatch, names), 0)


def usual_windows(plan: LaunchPlan) -> Shape:
    """Each window, stride, padding and dilation, with the value at which it is timed."""
    if plan.tracing:
        strides = {axis.stride for layout in plan.tracing.layouts.values() for axis in layout.axes}
        usual = named_windows([name for name in plan.dimensions if name not in strides])
        return usual if len(usual) + len(strides) < len(plan.dimensions) else {}
    extents = [each.extent for each in plan.buffers if set(names_in(each.extent)) <= set(plan.dimensions)]
    extents = [factor for extent in extents for factor in _factors(extent)]
    shrinking = {text: [name for name in names_in(text) if _shrinks(text, name)] for text in extents}
    plain = {name for text in extents if not shrinking[text] for name in names_in(text)}
    usual = {}
    for name in plan.dimensions:
        if any(name in names for names in shrinking.values()) or _WINDOW_NAME.fullmatch(name):
            divides = any(re.search(rf"/ ?{name}\b", text) for text in extents)
            usual[name] = 1 if _USUALLY_ONE.search(name) else 2 if divides else 3
        elif name not in plain and any(re.search(rf"\+ ?2 ?\* ?{name}\b", text) for text in extents if shrinking[text]):
            usual[name] = 1
    return usual if len(usual) < len(plan.dimensions) else {}


def _factors(extent: str) -> list[str]:
    """Taken one at a time, since two that are negative would multiply to a plausible extent."""
    depths = list(accumulate((mark == "(") - (mark == ")") for mark in extent))
    outer = "".join(mark if depth == 0 else " " for mark, depth in zip(extent, depths, strict=True))
    if re.search(r"[^\w *)]", outer):
        return [extent]
    return [extent[part.start() : part.end()] for part in re.finditer(r"[^*]+", outer)]


def _shrinks(extent: str, name: str) -> bool:
    """Whether it takes away from what some size adds."""

    def at(value: int, changes: Shape) -> Number:
        return evaluate(extent, dict.fromkeys(names_in(extent), value) | changes)

    try:
        return any(
            at(value, {size: 256}) > at(value, {size: value + 1}) >= at(value, {}) > 0
            and at(value, {size: 256, name: 4 * value}) < at(value, {size: 256})
            for value in (2, 8)
            for size in names_in(extent)
            if size != name
        )
    except InputError:
        return False


_STEP = 1680
"""Any unit that a stride is counted in divides it."""
_STRIDE_NAME = re.compile(r"stride|pitch|^ld\w?$|^inc_?\w$", re.IGNORECASE)
_OUTERMOST = re.compile(r"batch", re.IGNORECASE)
INNERMOST_FIRST = re.compile(r"nb\d+")


def stride_bounds(shape: Shape) -> Iterator[str]:
    """For extents that show no layout: what is named a stride must cover the largest size that it covers here."""
    sizes = {name: value for name, value in shape.items() if not _STRIDE_NAME.search(name)}
    for stride in (name for name in shape if name not in sizes):
        widest = max((value for value in sizes.values() if value <= shape[stride]), default=None)
        yield from (f"{stride} >= {name}" for name, value in sizes.items() if value == widest)


class StridedAxis(NamedTuple):
    stride: str
    unit: Fraction
    """The items that one unit of the stride covers: a quarter, for a pitch in bytes between floats."""
    step: int = 1
    """The least change that keeps rows aligned."""


class Array(NamedTuple):
    """A buffer whose extent is a contiguous run, plus `(count - 1) * stride` for each axis."""

    name: str
    extent: str
    axes: tuple[StridedAxis, ...]
    """From the innermost, as in a contiguous layout."""
    item: int = 1
    """What `extent` counts for one item."""

    def run(self, shape: Shape) -> int:
        """0 where the extent has no value, as where it divides by a size of 0. Binding judges such a shape."""
        return int(try_evaluate(self.extent, shape | {axis.stride: 0 for axis in self.axes}) or 0)

    def length(self, axis: StridedAxis, shape: Shape) -> int:
        try:
            return int(_slope(self.extent, axis.stride, shape) / axis.unit) + 1
        except InputError:
            return 1

    def in_memory_order(self, shape: Shape) -> list[StridedAxis]:
        """An axis of one item has the same stride as the next."""
        return sorted(self.axes, key=lambda axis: (shape[axis.stride] * axis.unit, self.length(axis, shape) > 1))

    def gaps(self, shape: Shape) -> Iterator[tuple[StridedAxis, int]]:
        """What each stride has beyond the axes inside it; negative where they overlap."""
        inside: Fraction | int = max(self.run(shape), 1)
        for axis in self.in_memory_order(shape):
            yield axis, shape[axis.stride] - math.ceil(inside / axis.unit)
            if (count := self.length(axis, shape)) > 1:
                inside = max(inside, shape[axis.stride] * axis.unit * count)

    def overlaps(self, shape: Shape) -> bool:
        """A negative stride lays out the same rows backwards."""
        shape = shape | {axis.stride: abs(shape[axis.stride]) for axis in self.axes}
        return any(gap < 0 and self.length(axis, shape) > 1 for axis, gap in self.gaps(shape))


class Strides:
    """Finds the dimensions that are strides, and gives them the values of real layouts."""

    def __init__(self, plan: LaunchPlan) -> None:
        self._dimensions, self._constraints = plan.dimensions, Constraints(plan.assumptions)
        extents = {each.name: each.extent for each in plan.buffers if set(names_in(each.extent)) <= {*plan.dimensions}}
        windows = usual_windows(plan)
        if plan.tracing:
            layouts = plan.tracing.layouts
            self.arrays = tuple(_laid_out(each, layouts[each.name]) for each in plan.buffers if each.name in layouts)
            self._shown = list(dict.fromkeys(axis.stride for array in self.arrays for axis in array.axes))
        else:
            self._shown = [name for name in plan.dimensions if name not in windows and _is_stride(plan, name, extents)]
            strided = {name: extent for name, extent in extents.items() if set(names_in(extent)) & set(self._shown)}
            self.arrays = tuple(_array(name, extent, self._shown, plan.dimensions) for name, extent in strided.items())
        # Under `A[M * lda]` and `lda >= K`, a stride is what must cover other dimensions, and bounds none itself.
        bounds = [(name, set(below)) for name, below in self._constraints.lower_bounds()]
        others = {*windows, *self._shown, *(width for _, below in bounds for width in below)}
        self._assumed = {name for name, below in bounds if below.isdisjoint(windows)} - others
        self.names = tuple(name for name in plan.dimensions if name in (*self._shown, *self._assumed))

    def constrained(self, shape: Shape) -> Shape:
        return self._constraints.satisfy(shape) if self._constraints.relate_dimensions else shape

    def contiguous(self, given: Shape) -> Shape:
        """With a value for each stride that is left out."""
        shape = {name: given.get(name, 1) for name in self._dimensions}
        return self.constrained(self._packed(shape, [array.axes for array in self.arrays], {}, given))

    def padded(self, shape: Shape, gap: int, transposed: Collection[str] = (), only: str | None = None) -> Shape:
        """Each stride gets another gap and another value, so that none can stand in for another, or for a size."""
        gaps = {name: gap * (2 * place + 1) for place, name in enumerate(self.names) if only in (None, name)}
        turned = {axis.stride for array in self.arrays if array.name in transposed for axis in array.axes}
        orders = [each.axes[:: -1 if {axis.stride for axis in each.axes} <= turned else 1] for each in self.arrays]
        tight = self._tight(shape)
        # A gap between single items multiplies a buffer's size, so it stays small. Aligned rows get none.
        inner = {
            order[0].stride for each, order in zip(self.arrays, orders, strict=True) if each.run(tight) == each.item
        }
        for _ in range(4 * len(gaps) + 1):
            used = gaps | {name: gap % 2 * (1 + gaps[name] % 7) for name in inner & gaps.keys()}
            laid = self._packed(tight, orders, used) | {name: tight[name] + gaps.get(name, 0) for name in self._assumed}
            if not (twins := [name for name in gaps if used[name] and [*laid.values()].count(laid[name]) > 1]):
                break
            gaps[twins[-1]] += gap
        return laid

    def resized(self, shape: Shape, changes: Shape) -> Shape:
        """Strides that are not among the changes follow the sizes: axes keep their order and their gaps."""
        if not self.names:
            return self.constrained(shape | changes)
        gaps: dict[str, int] = {}
        for axis, gap in (each for array in self.arrays for each in array.gaps(shape)):
            items = max(gap, 0) // axis.step
            gaps[axis.stride] = min(items, gaps.get(axis.stride, items))
        before, after = self._tight(shape), self._tight(shape | changes)
        laid = self._packed(after, [array.in_memory_order(shape) for array in self.arrays], gaps, changes)
        laid |= {name: after[name] + max(shape[name] - before[name], 0) for name in self._assumed}
        return self.constrained(laid | {name: changes[name] for name in self.names if name in changes})

    def _tight(self, shape: Shape) -> Shape:
        return shape | self.contiguous({name: shape[name] for name in self._dimensions if name not in self.names})

    def _packed(
        self, shape: Shape, orders: Sequence[Sequence[StridedAxis]], gaps: Mapping[str, int], kept: Collection[str] = ()
    ) -> Shape:
        shape = shape | {name: 1 for name in self._shown if name not in kept}
        # Buffers that share a stride each need it large enough, and raising one moves those outside it.
        for array, order in [*zip(self.arrays, orders, strict=True)] * 2:
            inside: Fraction | int = max(array.run(shape), 1)
            for axis in order:
                if axis.stride not in kept:
                    needed = (math.ceil(inside / axis.unit / axis.step) + gaps.get(axis.stride, 0)) * axis.step
                    shape[axis.stride] = max(shape[axis.stride], needed)
                inside = shape[axis.stride] * axis.unit * max(array.length(axis, shape), 1)
        return shape


def given_shapes(plan: LaunchPlan, text: str) -> tuple[WeightedShape, ...]:
    """The shapes that a user wrote. Strides that they leave out are contiguous."""
    strides = Strides(plan)
    return tuple(
        each.model_copy(update={"shape": strides.contiguous(each.shape) | each.shape})
        for each in parse_shapes(text, plan.dimensions, strides.names, plan.aliases)
    )


def _slope(extent: str, name: str, shape: Shape, start: int = 0) -> Fraction:
    """The items that each unit of the dimension adds."""
    low, high = (int(evaluate(extent, shape | {name: value})) for value in (start, start + _STEP))
    return Fraction(high - low, _STEP)


def _is_stride(plan: LaunchPlan, name: str, extents: Mapping[str, str]) -> bool:
    """It moves its buffers' ends in proportion, not at all where every size is 1, and leaves the grid alone."""
    own = [extent for extent in extents.values() if name in names_in(extent)]
    ones, large = dict.fromkeys(plan.dimensions, 1), dict.fromkeys(plan.dimensions, 256)

    def has_form(extent: str) -> bool:
        is_linear = _slope(extent, name, large) == _slope(extent, name, large, _STEP) > 0
        has_run = evaluate(extent, large | {name: 0}) > 0
        if not (is_linear and has_run and _counts_a_product(extent, name, large)):
            return False
        return _slope(extent, name, ones) <= 0 or bool(_STRIDE_NAME.search(name))

    try:
        if not own or not all(map(has_form, own)) or plan.launcher is None:
            return False
        return run_launcher(plan.launcher, large)[0] == run_launcher(plan.launcher, large | {name: 4096})[0]
    except InputError:
        return False


def _counts_a_product(extent: str, name: str, base: Shape) -> bool:
    """Not so for the step of a window that slides both across and down an image."""

    def count(*doubled: str) -> Fraction:
        return _slope(extent, name, base | {each: 2 * base[each] for each in doubled}) + 1

    others = [each for each in names_in(extent) if each != name and count(each) != count()]
    return all(count(a, b) * count() == count(a) * count(b) for a, b in combinations(others, 2))


def _laid_out(buffer: Buffer, layout: Layout) -> Array:
    terms = (f"({each.count} - 1) * {each.stride} * {each.unit}" for each in layout.axes)
    axes = tuple(StridedAxis(each.stride, Fraction(each.unit), each.step) for each in layout.axes)
    return Array(buffer.name, " + ".join((layout.run, *terms)), axes, buffer.element.size * buffer.lanes)


def _array(name: str, extent: str, strides: Sequence[str], dimensions: Sequence[str]) -> Array:
    sizes = [each for each in dimensions if each in names_in(extent) and each not in strides]
    ones, large = dict.fromkeys(dimensions, 1), dict.fromkeys(dimensions, 256)

    def axis(stride: str) -> StridedAxis:
        steps = (_slope(extent, stride, ones | {size: 2}) - _slope(extent, stride, ones) for size in sizes)
        unit = min((step for step in steps if step > 0), default=Fraction(1))
        return StridedAxis(stride, unit, unit.denominator)

    def counted_by(stride: str) -> list[str]:
        return [size for size in sizes if _slope(extent, stride, large | {size: 512}) != _slope(extent, stride, large)]

    array = Array(name, extent, tuple(axis(each) for each in strides if each in names_in(extent)))
    counts = {each.stride: counted_by(each.stride) for each in array.axes}
    # PyTorch lists sizes and strides from the outermost. Where the contiguous size leads, the rest follow outwards.
    leads = bool(sizes) and array.run(large | {sizes[0]: 512}) != array.run(large)
    outwards = leads or all(INNERMOST_FIRST.fullmatch(each) for each in counts)

    def depth(each: StridedAxis) -> tuple[bool, int]:
        names = [each.stride, *counts[each.stride]]
        place = dimensions.index(names[-1] if leads else each.stride)
        return any(map(_OUTERMOST.search, names)), place if outwards else -place

    return array._replace(axes=tuple(sorted(array.axes, key=depth)))
