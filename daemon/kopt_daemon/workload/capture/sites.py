"""Finds the launch site that made a captured launch, and solves for the host's variables there."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate, names_in
from kopt_daemon.core.shape import Shape
from kopt_daemon.source.annotations.parser import Annotations
from kopt_daemon.source.launches.inputs import CaptureHints
from kopt_daemon.source.launches.routes import Route, UnplannedError
from kopt_daemon.source.text.tokens import tokens
from kopt_daemon.workload.binding import GEOMETRY_NAMES, run_launcher
from kopt_daemon.workload.capture.matching import DecodedArguments, KernelMatch
from kopt_daemon.workload.planning import Compiled, KernelCompiler, KernelError, Planner

_MAX_COMPILES = 4
_SHARED = "shared bytes"
_PROBES = (1, 8, 20, 1 << 12, 1 << 24)
_STEPS = (0, *(1 << power for power in range(41)))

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
        return edited

    def _sites(
        self, routes: Sequence[Route], annotations: Annotations, is_open: bool
    ) -> Iterator[tuple[Planner, Compiled, frozenset[int]]]:
        """Those that launch the captured instance. Ones that spell it most like the capture are compiled first."""
        found: dict[str, tuple[Planner, list[int]]] = {}
        hints = CaptureHints(self._match.launch.geometry.block[0], is_open)
        for index, route in enumerate(routes):
            with suppress(UnplannedError, KernelError):
                if not (is_open and route.iteration):
                    planner = Planner(self._target, route, annotations, hints)
                    first, indices = found.setdefault(planner.identity, (planner, []))
                    first.stand_for(planner, index)
                    indices.append(index)
        wanted = _words(self._match.names[0])
        for planner, indices in sorted(found.values(), key=lambda each: len(_words(each[0].instance) ^ wanted))[
            :_MAX_COMPILES
        ]:
            try:
                compiled = planner.compile(indices[0])
            except (UnplannedError, KernelError):
                continue
            is_alike = compiled.launcher.attributes == self._match.launch.geometry.attributes
            if is_alike and compiled.binary.entry == self._match.binary.entry:
                self.own_routes.update(indices)
                yield planner, compiled, frozenset(indices)


def _words(instance: str) -> set[tuple[int, str]]:
    return {(index, word.rstrip("ul") if word[0].isdigit() else word) for index, word in enumerate(tokens(instance))}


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

    def from_arguments(self) -> Shape | None:
        """With the dimensions that the kernel is not passed as the source gives them, and with any geometry."""
        shape = self._inputs.seen | self._passed
        is_whole = shape.keys() == set(self._inputs.dimensions)
        return self._ordered(shape) if is_whole and self._differing(shape).isdisjoint(self._computed) else None

    def solve(self) -> Shape | None:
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

        ranges = [_zeros(partial(excess, number)) for number in sorted(deciding)]
        low, high = max((each.start for each in ranges), default=0), min((each.stop for each in ranges), default=0)
        if low >= high or (name in self._inputs.seen and low <= shape[name] < high):
            return shape[name]
        return next(value for step in _STEPS[:0:-1] if max(low, 1) <= (value := (high - 1) // step * step) or step == 1)


def _zeros(function: Callable[[int], int | None]) -> range:
    """The first stretch on which it is zero."""
    known = [(at, value) for at in _STEPS if (value := function(at)) is not None]
    for place, ((start, before), (_, after)) in enumerate(pairwise(known)):
        if before * after <= 0:
            stop = next((at for at, value in known[place + 1 :] if value), known[place + 1][0])
            sign, values = 1 if after > before else -1, range(start, stop + 1)
            if before == after:
                return range(start, stop if function(stop) else stop + 1)
            ends = (bisect_left(values, least, key=lambda at: sign * (function(at) or 0)) for least in (0, 1))
            return range(*(start + each for each in ends))
    return range(0)
