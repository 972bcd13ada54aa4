"""Cases aimed at a kernel's own comparisons: its special sizes, thresholds and tagged words."""

import itertools
import math
import random
import struct
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kopt_daemon.core.build import Binary, Build
from kopt_daemon.core.element import Element
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.launch import Allocation, Launch, Pointer, Struct, Value
from kopt_daemon.core.plan import Slot, StructSlots
from kopt_daemon.core.shape import Shape
from kopt_daemon.devices.buffer_contents import Contents, bits_of
from kopt_daemon.devices.values import decode
from kopt_daemon.ptx.comparisons import Number, ParameterField, Predicate, Solution, as_type, comparisons_of
from kopt_daemon.ptx.values import size_of
from kopt_daemon.source.preprocessing.expansion import SourceLine, expanded
from kopt_daemon.targets.cuda.cases.context import CaseContext, Cases
from kopt_daemon.targets.cuda.runner.messages import Case
from kopt_daemon.targets.cuda.shape_search import LaunchBudget
from kopt_daemon.workload.binding import bind, geometry_of, kernel_launches

_COMPARING = frozenset({"<", ">", "<=", ">=", "==", "!=", "if", "while", "switch", "case", "?"})
_SMALL = 4
"""Comparisons of a size with less come from unrolled loops, and the usual shapes have both sides of them."""
_LARGE_SIZE, _LONG = 2048, 2**16
_ORDINARY = (1e-36, 1e36)
"""Thresholds beyond these are a maximum's start, or belong to a library function's handling of subnormals."""
_MOST_LAUNCHES, _MOST_PLANTED, _PLANTED_AT_ONCE = 24, 96, 12
_MOST_MODES = 8
_CONTENTS = (None, Contents.COARSE, None, Contents.SPARSE, None, Contents.HUGE, None, Contents.CONSTANT)
_LARGE_SECONDS = 0.5


@dataclass(frozen=True)
class _CaseChange:
    """What steering may change about a case."""

    shape: Shape
    scalars: dict[str, float] = field(default_factory=dict)
    planted: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def __or__(self, change: "_CaseChange") -> "_CaseChange":
        names = self.planted | change.planted
        planted = {name: (*self.planted.get(name, ()), *change.planted.get(name, ())) for name in names}
        return _CaseChange(self.shape | change.shape, self.scalars | change.scalars, planted)


class Steering:
    """`build` is the original's or the candidate's. Either way, the original's plan makes the cases."""

    @classmethod
    def each_kernel(cls, context: CaseContext, build: Build) -> list["Steering"]:
        return [cls(context, build, each) for each in (build.operator.binaries.values() if build.operator else [None])]

    def __init__(self, context: CaseContext, build: Build, binary: Binary | None = None) -> None:
        """`binary` is one of an operator's."""
        self._context, self._build, self._plan, self._binary = context, build, build.plan, binary or build.binary
        self._solver = comparisons_of(self._binary.ptx, self._binary.entry)
        # Library functions compare too, on the line of their call.
        words = expanded(build.program.text, build.binary.arch)
        places = {w.place for w in words if w in _COMPARING or "min" in w or "max" in w}
        lines = {(place.path, place.line) for place in places}
        self._comparisons = [e for e in self._solver.found if (e.file, e.line) in lines or not e.reads_memory]
        self._bases = [case.launch for case in context.cases[:2]]
        self._slots = dict(_slots(self._plan.arguments)) if binary is None else dict(self._passed_on())

    def _own(self, launch: Launch) -> Launch:
        """The original's launch as this kernel gets it. It has no arguments where an operator does not launch it."""
        with suppress(InputError):
            found = kernel_launches(self._build, launch, geometry_of(self._build, launch.shape))
            none = launch.model_copy(update={"arguments": ()})
            return next((each for binary, each in found if binary.entry == self._binary.entry), none)
        return launch.model_copy(update={"arguments": ()}) if self._build.operator else launch

    def _passed_on(self) -> Iterator[tuple[ParameterField, Slot]]:
        """What an operator passes to this kernel: one of the original's arguments, or a number of its own."""
        base = self._bases[0]
        known = list(zip(base.arguments, self._plan.arguments, strict=True))
        for position, argument in enumerate(self._own(base).arguments):
            same = next((slot for each, slot in known if each == argument and isinstance(slot, Slot)), None)
            if isinstance(argument, Pointer):
                yield ParameterField(position, 0), Slot(name="", element=None, value=argument.buffer)
            elif isinstance(argument, Value):
                yield ParameterField(position, 0), same or Slot(name="", element=argument.element, value="")

    async def at(self, shape: Shape) -> Case | None:
        """A case at just this shape, if the device can afford one."""
        case = await self._affordable(_CaseChange(shape), self._bases[0], None)
        return case if case and case.launch.shape == shape else None

    async def at_thresholds(self) -> list[Case]:
        """Either side of each constant that an input is compared with, and each value that one is tested for."""
        base = self._bases[0]
        planted, exact, others = _CaseChange(base.shape), list[_CaseChange](), list[_CaseChange]()
        for comparison in filter(_is_notable, self._comparisons):
            for change in self._changes(comparison, base):
                if change.planted:
                    planted |= change
                elif not comparison.varies or change.scalars or abs(comparison.constant or 0) >= _LONG:
                    (exact if comparison.is_equality else others).append(change)
        fresh = [change for change in (*exact, *others) if self._is_new(change)]
        tested, sizes = [item for change in exact for item in change.shape.items()], self._context.space.sizes
        # A path for one shape tests several dimensions at once.
        shapes = _combinations((item for item in tested if item[1] > _SMALL), _SMALL)
        changes = list({str(change): change for change in (*shapes, *fresh)}.values())
        # A fast path tests several strides or flags at once, and each may pass with several values, as under `abs`.
        modes = filter(self._is_new, _combinations((item for item in tested if item[0] not in sizes), _MOST_LAUNCHES))
        changes = [*changes[:_MOST_LAUNCHES], *itertools.islice(modes, _MOST_MODES)]
        wanted = [replace(change, shape=self._beside(base, change.shape)) for change in changes]
        cases = [await self._affordable(inputs, base, None) for inputs in wanted]
        return [*filter(None, cases), *self._planted_cases(planted.planted)]

    async def towards(self, guards: Sequence[frozenset[SourceLine]], attempts: int) -> AsyncIterator[Case]:
        """Cases that may pass all the guards of a statement. Each solves a random choice of them, one by one."""
        choice, tried = random.Random(0), set[str]()
        lines = {(place.path, place.line) for guard in guards for place in guard}
        own = [each for each in self._comparisons if (each.file, each.line) in lines]
        # A comparison of arguments alone may have been moved out of its loop, and have lost its line.
        hoisted = [e for e in self._comparisons if e not in own and not (e.varies or e.reads_memory) and _is_notable(e)]
        for attempt in range(attempts):
            base = self._bases[attempt % 2]
            inputs, launch = _CaseChange(base.shape), base
            # Equalities go last, since one on a remainder can be met without undoing a bound.
            relevant = [*own, *hoisted] if attempt % 4 < 3 else own
            for comparison in sorted(choice.sample(relevant, len(relevant)), key=lambda each: each.is_equality):
                changes = list(self._changes(comparison, launch))
                if changes and choice.random() < (1 if attempt < attempts // 2 else 0.6):
                    change = choice.choice(changes)
                    changed = replace(inputs | change, shape=self._resized(inputs.shape, change.shape))
                    if moved := self._context.space.bound(changed.shape):
                        inputs, launch = changed, moved
            kind = _CONTENTS[attempt % len(_CONTENTS)] if attempt >= _SMALL else None
            if (key := f"{inputs} {kind}") not in tried:
                tried.add(key)
                if case := await self._affordable(inputs, base, kind):
                    is_misaligned = attempt % 3 == 2 and not case.timed
                    names = frozenset(each.name for each in case.launch.buffers if is_misaligned and not each.symbol)
                    yield case.changed(misaligned=names)

    async def _affordable(self, inputs: _CaseChange, base: Launch, kind: Contents | None) -> Case | None:
        """As asked or else with the other sizes small, and at last with most of a GPU's memory."""
        search, space = self._context.shape_search, self._context.space
        changed = {name: inputs.shape[name] for name in space.unstrided if inputs.shape[name] != base.shape[name]}
        thin = replace(inputs, shape=self._beside(base, changed))
        case = await self._case(inputs, search.long_budget, kind) or await self._case(thin, search.long_budget, kind)
        launch = space.bound(thin.shape)
        if case or not search.on_gpu or not launch or launch.size <= search.small_budget.size:
            return case
        free = await search.free_bytes()
        case = await self._case(thin, LaunchBudget(_LARGE_SECONDS, free // 3), kind)
        return case and case.changed(timed=True, with_truth=False)

    def _beside(self, base: Launch, change: Shape) -> Shape:
        """The base's shape with the change, and with the other sizes small if that makes one large."""
        is_large = math.prod(change.values()) > _LARGE_SIZE
        others = {name: min(base.shape[name], 3) for name in self._context.space.sizes if is_large}
        return self._resized(base.shape, others | change)

    def _resized(self, shape: Shape, change: Shape) -> Shape:
        """Strides follow the sizes, unless they are what changes."""
        return self._context.space.strides.resized(shape, change) | change

    def _is_new(self, change: _CaseChange) -> bool:
        tried = (case.launch.shape.items() for case in self._context.cases)
        return bool(change.scalars) or not any(change.shape.items() <= shape for shape in tried)

    async def _case(self, inputs: _CaseChange, budget: LaunchBudget, kind: Contents | None = None) -> Case | None:
        shape_search = self._context.shape_search
        if not shape_search.space.launch(inputs.shape) and inputs.shape in shape_search.space.too_long:
            return None  # Any shape near it that can be traced has lost the size that was aimed at.
        shape = shape_search.space.nearest(inputs.shape) if self._plan.dimensions else inputs.shape
        launch = None if shape is None else shape_search.space.launch(shape)
        if launch is None or (launch.size > budget.size and launch not in self._bases):
            return None
        if launch not in self._bases and await shape_search.approach(launch.shape, budget) != launch:
            return None
        try:
            launch = bind(shape_search.build, launch.shape, inputs.scalars) if inputs.scalars else launch
        except InputError:
            return None
        return self._context.case(launch, kind, scalars=inputs.scalars, planted=inputs.planted)

    def _planted_cases(self, planted: dict[str, tuple[int, ...]]) -> Iterator[Case]:
        values = {name: tuple(dict.fromkeys(patterns))[:_MOST_PLANTED] for name, patterns in planted.items()}
        for start in range(0, max(map(len, values.values()), default=0), _PLANTED_AT_ONCE):
            some = {name: part for name, each in values.items() if (part := each[start : start + _PLANTED_AT_ONCE])}
            yield from (self._context.case(launch, planted=some) for launch in self._bases)

    def _changes(self, comparison: Predicate, launch: Launch) -> Iterator[_CaseChange]:
        """Each is one way to put the comparison on its threshold."""
        slots, sizes = self._slots, self._context.space.sizes
        for solution in self._solver.solve(comparison, self._known(launch)):
            named = [slots[each] for each in solution.parameters if each in slots]
            if solution.in_memory:
                pointed = {slot.value for slot in named if slot.element is None}
                buffers = (each for each in launch.buffers if each.name in pointed or not pointed)
                found = {b.name: _patterns(b, solution) for b in buffers if b.name not in self._context.unread}
                if planted := {name: patterns for name, patterns in found.items() if patterns}:
                    yield _CaseChange({}, planted=planted)
            for slot in () if solution.in_memory else named:
                yield from self._argument_changes(slot, solution, launch)
        # An index or a loop's counter passes a constant once some size does.
        if comparison.varies and isinstance(limit := comparison.constant, int) and limit > _SMALL:
            for name, factor in itertools.product(sizes, (1, 1024) if limit < 2**20 else (1,)):
                yield _CaseChange({name: (limit + 2) * factor + 1})

    def _argument_changes(self, slot: Slot, solution: Solution, launch: Launch) -> Iterator[_CaseChange]:
        if slot.element is None:
            return
        if any(scalar.name == slot.value for scalar in self._plan.scalars):
            bits = _neighbours(slot.element, solution)
            values = (decode(slot.element, each.to_bytes(slot.element.size, "little")) for each in bits)
            yield from (_CaseChange({}, {slot.value or "": value}) for value in values if math.isfinite(value))
        elif isinstance(solution.value, int):
            space, (parameter,) = self._context.space, solution.parameters
            for name in [slot.value] if slot.value in self._plan.dimensions else self._plan.dimensions:
                for value in self._dimension_values(name or "", parameter, solution.value, launch):
                    if value > 0 or name not in space.sizes or (value < 0 and name in self._context.signed):
                        yield _CaseChange({name or "": value})

    def _dimension_values(self, name: str, parameter: ParameterField, target: int, launch: Launch) -> set[int]:
        """The host may compute the argument, as in `n / 4` or `rows * cols`. That is taken to be linear."""
        start, step = launch.shape[name], 1024
        if self._slots[parameter].value == name:
            return {target}
        moved = self._context.space.bound(launch.shape | {name: start + step})
        before, after = (dict(_arguments(self._own(each or launch))).get(parameter, 0) for each in (launch, moved))
        if before == after:
            return set()
        exact = start + (target - before) * step / (after - before)
        return {math.floor(exact), math.ceil(exact)}

    def _known(self, launch: Launch) -> dict[ParameterField | str, Number]:
        """The arguments, and the first thread."""
        own = self._own(launch)
        known: dict[ParameterField | str, Number] = dict(_arguments(own))
        geometry = own.geometry
        for axis, blocks, threads in zip("xyz", geometry.grid, geometry.block, strict=True):
            known |= {f"%nctaid.{axis}": blocks, f"%ntid.{axis}": threads, f"%ctaid.{axis}": 0, f"%tid.{axis}": 0}
        return known


async def thresholds(context: CaseContext) -> Cases:
    """From the comparisons of both kernels, since a candidate may drop a special path as well as add one."""
    if (key := context.build.fingerprint) not in context.thresholds:
        context.thresholds[key] = await Steering(context, context.build).at_thresholds()
    cases = list(context.thresholds[key])
    for steering in Steering.each_kernel(context, context.candidate):
        cases += await steering.at_thresholds()
    for case in {f"{case} {case.planted}": case for case in cases}.values():
        yield case


def _is_notable(comparison: Predicate) -> bool:
    constant = comparison.constant
    if constant is None:
        return not comparison.varies or (comparison.reads_memory and comparison.is_equality)
    if isinstance(constant, float):
        return _ORDINARY[0] < abs(constant) < _ORDINARY[1] or (constant == 0 and not comparison.reads_memory)
    return comparison.reads_memory or comparison.is_equality or abs(constant) > _SMALL


def _combinations(values: Iterable[tuple[str, int]], most: int) -> Iterator[_CaseChange]:
    """Each sets all the names at once, if there are several."""
    options: dict[str, dict[int, None]] = {}
    for name, value in values:
        options.setdefault(name, {})[value] = None
    for chosen in itertools.islice(itertools.product(*options.values()) if len(options) > 1 else (), most):
        yield _CaseChange(dict(zip(options, chosen, strict=True)))


def _slots(arguments: Sequence[Slot | StructSlots]) -> Iterator[tuple[ParameterField, Slot]]:
    for position, argument in enumerate(arguments):
        for slot in argument.fields if isinstance(argument, StructSlots) else (argument,):
            yield ParameterField(position, slot.offset), slot


def _arguments(launch: Launch) -> Iterator[tuple[ParameterField, Number]]:
    for position, argument in enumerate(launch.arguments):
        for offset, value in argument.fields if isinstance(argument, Struct) else ((0, argument),):
            if isinstance(value, Value):
                yield ParameterField(position, offset), value.value


def _neighbours(element: Element, solution: Solution) -> list[int]:
    """The solution as bit patterns of an element. A float comes with the one above and the one below it."""
    span = 2 ** (8 * element.size)
    try:
        if element.is_float and isinstance(solution.value, float):
            bits = bits_of(element, solution.value)
            return [bits] if solution.value == 0 else [bits, (bits + 1) % span, (bits - 1) % span]
        word = int(as_type(solution.value, "b64", solution.type))
    except (OverflowError, struct.error):
        return []
    # A load that is wider than an element takes several at once.
    parts = max(size_of(solution.type) // element.size, 1) if not -span // 2 <= word < span else 1
    return [(word >> 8 * element.size * part) % span for part in range(parts)]


def _patterns(buffer: Allocation, solution: Solution) -> tuple[int, ...]:
    """Those that the buffer may hold."""
    element, (low, high) = buffer.element, buffer.values or (-math.inf, math.inf)
    is_guess = not solution.parameters and element.is_float != isinstance(solution.value, float)
    if buffer.offsets or buffer.distinct or buffer.integer_lanes or is_guess:
        return ()
    values = {bits: decode(element, bits.to_bytes(element.size, "little")) for bits in _neighbours(element, solution)}
    is_boolean = element is Element.BOOL
    return tuple(bits for bits, value in values.items() if low <= value < high and not (is_boolean and bits > 1))
