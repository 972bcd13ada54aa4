"""Finds the launch site that made a captured launch, and solves for the host's variables there."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate, names_in
from kopt_daemon.core.shape import Shape
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.launches.inputs import CaptureHints
from kopt_daemon.source.launches.routes import Route, UnplannedError
from kopt_daemon.source.text.brackets import template_arguments
from kopt_daemon.source.text.tokens import tokens
from kopt_daemon.workload.binding import GEOMETRY_NAMES, run_launcher
from kopt_daemon.workload.capture.matching import DecodedArguments, KernelMatch
from kopt_daemon.workload.planning import Compiled, KernelCompiler, KernelError, Planner

_MAX_SITES = 4
"""Distinct launches of the captured instance that are tried."""
_MAX_COMPILES = 64
"""Launches that are compiled in search of it."""
_MAX_TURNS = 16
_SHARED = "shared bytes"
_PROBES = (1, 8, 20, 1 << 12, 1 << 24)
_STEPS = (0, *(1 << power for power in range(41)))
_EXPONENTS = range(64)
"""A dimension that is a shift or a power overflows between two of the steps."""

_Numbers = dict[str, int]
"""A launch's geometry and integer arguments, by name."""


@dataclass(frozen=True)
class LaunchMatch:
    planner: Planner
    compiled: Compiled
    shape: Shape
    routes: frozenset[int]
    """All that would be verified alike."""
    is_open: bool = False
    """The shape also holds loop counters and values that kopt cannot follow, so no other shape need be a real one."""


class LaunchMatcher:
    def __init__(self, target: KernelCompiler, match: KernelMatch, arguments: DecodedArguments) -> None:
        self._target, self._match, self._arguments = target, match, arguments
        self._hints = CaptureHints(match.launch.geometry.block[0], numbers=arguments.numbers)
        self.own_routes: set[int] = set()
        """Those that are known to launch the captured instance."""

    def follow(self, routes: Sequence[Route], annotations: Annotations) -> LaunchMatch | None:
        """After an edit, a site counts if it passes the captured integers, whatever its geometry has become."""
        edited, is_edited = None, self._match.predates(self._target)
        for is_open in (False, True):
            for planner, compiled, indices in self._sites(routes, annotations, is_open):
                solver = ShapeSolver(planner, compiled, self._arguments, is_open)
                if (shape := solver.solve()) is not None:
                    return LaunchMatch(planner, compiled, shape, indices, is_open)
                if is_edited and not edited and (shape := solver.from_arguments()) is not None:
                    edited = LaunchMatch(planner, compiled, shape, indices, is_open)
            if edited:
                break
        return edited or self._in_other_turn(routes, annotations)

    def _in_other_turn(self, routes: Sequence[Route], annotations: Annotations) -> LaunchMatch | None:
        """Routes hold only a few iterations of a loop. A launch from any other stands for none of them."""
        looped = {routes[index].site: index for index in sorted(self.own_routes)[::-1] if routes[index].iteration}
        for index in list(looped.values())[:_MAX_SITES]:
            with suppress(UnplannedError, KernelError):  # The loop has ended.
                for turn in range(1, _MAX_TURNS):
                    planner = Planner(self._target, routes[index].at_turn(turn), annotations, self._hints)
                    compiled = planner.compile(index)
                    if (shape := ShapeSolver(planner, compiled, self._arguments, is_open=False).solve()) is not None:
                        return LaunchMatch(planner, compiled, shape, frozenset())
        return None

    def _sites(
        self, routes: Sequence[Route], annotations: Annotations, is_open: bool
    ) -> Iterator[tuple[Planner, Compiled, frozenset[int]]]:
        """Those that launch the captured instance."""
        symbol, tries = self._match.binary.entry, 0
        for planner, indices in islice(self._planners(routes, annotations, is_open), _MAX_COMPILES):
            compiled = None
            with suppress(UnplannedError, KernelError):
                compiled = planner.compile(indices[0])
            if compiled and compiled.binary.entry != symbol:
                continue
            if compiled and compiled.launcher.attributes == self._match.launch.geometry.attributes:
                self.own_routes.update(indices)
                yield planner, compiled, frozenset(indices)
            if (tries := tries + 1) == _MAX_SITES:
                return

    def _planners(
        self, routes: Sequence[Route], annotations: Annotations, is_open: bool
    ) -> Iterator[tuple[Planner, list[int]]]:
        """One for each set of routes that would be verified alike. Only the compiler can tell which instance a
        spelling names, so likely ones go first, and the others are read only if those fail."""
        name, symbol, symbols = self._match.names[0], self._match.binary.entry, self._target.symbols
        hints, launching = self._hints._replace(is_open=is_open), self._target.routes_by_instance(annotations)
        for instance in sorted(launching, key=lambda each: _unlikeness(each, name)):
            found: dict[str, tuple[Planner, list[int]]] = {}
            for index in launching[instance] if symbols.get(instance, symbol) == symbol else ():
                with suppress(UnplannedError, KernelError):
                    if not (is_open and routes[index].iteration):
                        planner = Planner(self._target, routes[index], annotations, hints)
                        first, indices = found.setdefault(planner.identity, (planner, []))
                        first.stand_for(planner, index)
                        indices.append(index)
            yield from (each for each in found.values() if symbols.get(instance, symbol) == symbol)


def _unlikeness(instance: str, captured: str) -> tuple[int, int]:
    """How many template arguments are another number, and how many are spelled otherwise."""
    pairs = zip(*(map(_plain, template_arguments(each)) for each in (instance, captured)), strict=False)
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    return sum(own.isdecimal() and other.isdecimal() for own, other in differing), len(differing)


def _plain(argument: str) -> str:
    return "".join(word.rstrip("ul") if word[0].isdigit() else word for word in tokens(argument))


class ShapeSolver:
    """The shape at which a site gives a captured launch. Each number is taken to rise or fall with each dimension."""

    def __init__(self, planner: Planner, compiled: Compiled, arguments: DecodedArguments, is_open: bool) -> None:
        draft, integers, geometry = planner.draft, arguments.integers, arguments.geometry
        self._launcher, self._inputs, self._is_open = compiled.launcher, draft.inputs, is_open
        # A plain number is kopt's own guess, and a scalar is the caller's choice.
        texts = {name: text for name in integers if (text := draft.values.get(name)) and text not in draft.scalars}
        self._computed = {name: text for name, text in texts.items() if names_in(text)}
        self._passed = {text: integers[name] for name, text in texts.items() if text in draft.inputs.dimensions}
        self._wanted = {name: integers[name] for name in self._computed}
        self._wanted |= dict(zip(GEOMETRY_NAMES, geometry.grid + geometry.block, strict=True))
        self._wanted[_SHARED] = geometry.shared_bytes
        # Both values of a flag may give the captured numbers, as on a square matrix, and differ at other shapes.
        self._has_flags = all(value == bool(integers.get(name, value)) for name, value in draft.host_flags.items())

    def from_arguments(self) -> Shape | None:
        """With the dimensions that the kernel is not passed as the source gives them, and with any geometry."""
        shape = self._inputs.seen | self._passed
        is_whole = self._has_flags and shape.keys() == set(self._inputs.dimensions)
        return self._ordered(shape) if is_whole and self._differing(shape).isdisjoint(self._computed) else None

    def solve(self) -> Shape | None:
        if not self._has_flags:
            return None
        unknown = [name for name in self._inputs.dimensions if name not in self._passed]
        shape = {name: self._inputs.seen.get(name, 1) for name in unknown} | self._passed
        if not self._differing(shape):
            return self._ordered(shape)
        moved = {name: self._moved_by(name, unknown) for name in unknown}
        while unknown:
            # The numbers that only one unknown dimension moves decide it. With none, a dimension stays as it is.
            own = {name: moved[name].difference(*(moved[b] for b in unknown if b != name)) for name in unknown}
            name = max(unknown, key=lambda each: (bool(own[each]), each in self._inputs.seen))
            unknown.remove(name)
            shape[name] = self._value(name, shape, own[name])
        # An argument that no dimension moves is a counter of some loop, and the capture has its value.
        ignored = self._computed.keys() - set().union(*moved.values()) if self._is_open else set()
        return None if self._differing(shape) - ignored else self._ordered(shape)

    def _ordered(self, shape: Shape) -> Shape:
        return {name: shape[name] for name in self._inputs.dimensions}

    def _numbers(self, shape: Shape) -> _Numbers:
        """Empty where the host's arithmetic has no value."""
        with suppress(InputError):
            geometry, values = run_launcher(self._launcher, shape)
            found = {name: int(evaluate(text, values)) for name, text in self._computed.items()}
            return found | {name: int(values[name]) for name in GEOMETRY_NAMES} | {_SHARED: geometry.shared_bytes}
        return {}

    def _differing(self, shape: Shape) -> set[str]:
        found = self._numbers(shape)
        return {name for name, value in self._wanted.items() if name not in found or (found[name] - value) % 2**64}

    def _moved_by(self, name: str, unknown: Sequence[str]) -> set[str]:
        moved = set()
        for others in _PROBES[1:4:2]:
            base = dict.fromkeys(unknown, others) | self._passed
            found = list(filter(None, (self._numbers(base | {name: value}) for value in _PROBES)))
            moved |= {number for number in self._wanted if len({each[number] for each in found}) > 1}
        return moved

    def _value(self, name: str, shape: Shape, deciding: set[str]) -> int:
        """The source's own value if it fits, or else the roundest that does."""

        def excess(number: str, value: int) -> int | None:
            found = self._numbers(shape | {name: value})
            return found[number] - self._wanted[number] if found else None

        functions = [partial(excess, number) for number in sorted(deciding)]
        ranges = [_zeros(each, _STEPS) or _zeros(each, _EXPONENTS) for each in functions]
        low, high = max((each.start for each in ranges), default=0), min((each.stop for each in ranges), default=0)
        if low >= high or (name in self._inputs.seen and low <= shape[name] < high):
            return shape[name]
        return next(value for step in _STEPS[:0:-1] if max(low, 1) <= (value := (high - 1) // step * step) or step == 1)


def _zeros(function: Callable[[int], int | None], steps: Sequence[int]) -> range:
    """The first stretch on which it is zero."""
    known = [(at, value) for at in steps if (value := function(at)) is not None]
    for place, ((start, before), (_, after)) in enumerate(pairwise(known)):
        if before * after <= 0:
            stop = next((at for at, value in known[place + 1 :] if value), known[place + 1][0])
            sign, values = 1 if after > before else -1, range(start, stop + 1)
            if before == after:
                return range(start, stop if function(stop) else stop + 1)
            ends = (bisect_left(values, least, key=lambda at: sign * (function(at) or 0)) for least in (0, 1))
            return range(*(start + each for each in ends))
    return range(0)
