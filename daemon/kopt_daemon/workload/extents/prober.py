"""Traces a kernel at one shape after another, within one budget, and remembers what it saw."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from kopt_daemon.core.build import Binary
from kopt_daemon.core.errors import InputError
from kopt_daemon.core.expression import evaluate
from kopt_daemon.core.launch import Allocation, Launch
from kopt_daemon.core.shape import Shape, format_shape
from kopt_daemon.ptx.footprint import (
    TOO_LONG,
    AccessFault,
    BufferUse,
    Footprint,
    footprints_at_other_thresholds,
    is_sampled,
    last_busy_footprint,
    misbehaviour,
    trace_footprint,
)
from kopt_daemon.workload.binding import with_counts

Counts: TypeAlias = dict[str, int]
"""For each buffer, the elements up to the last that is touched."""

NoFitKind: TypeAlias = Literal["refused", "too long", "no formula", "before start", "outside shared", "other"]


UNBOUNDED = 1 << 40
"""A count of elements that no kernel reaches the end of."""

LaunchAt: TypeAlias = Callable[[Shape], Launch]
"""Raises `InputError` at a shape that it refuses."""
_WORK = 1_500_000
_WORK_PER_TRACE = 500


class NoFitError(Exception):
    """Why no extents were found. Its message is a clause about the kernel."""

    def __init__(self, reason: str, *buffers: str, kind: NoFitKind = "other") -> None:
        super().__init__(reason)
        self.kind = kind
        self.buffers = frozenset(buffers)
        """Those that it is about; none if it may be about any."""


def _with_offset_counts(launch: Launch, counts: Counts) -> Launch:
    return with_counts(launch, {each.name: counts.get(each.name, 2) for each in launch.buffers if each.offsets})


def _failure_of(footprint: Footprint, shape: Shape) -> NoFitError:
    """A fault says more than the endless loop that it leads to."""
    is_too_long = footprint.reason is TOO_LONG
    if footprint.reason and not (is_too_long and footprint.fault):
        return NoFitError(footprint.reason, kind="too long" if is_too_long else "other")
    fault = footprint.fault or AccessFault("it touches no buffer")
    return NoFitError(f"{fault.text} at {format_shape(shape)}", kind=fault.kind)


class Prober:
    def __init__(
        self, binary: Binary, launch_at: LaunchAt, dimensions: tuple[str, ...], ignored: frozenset[str]
    ) -> None:
        self.binary, self.launch_at, self.dimensions = binary, launch_at, dimensions
        self.buffers: dict[str, Allocation] = {}
        self.uses: dict[str, list[BufferUse]] = {}
        self.failure = NoFitError("it runs at too few shapes")
        """Why the latest shape gave no counts."""
        self.unfinished: set[tuple[int, ...]] = set()
        self.unreached: set[str] = set()
        """Buffers that only some contents of the inputs make the kernel touch."""
        self.keys: dict[str, float] = {}
        """As `Footprint.keys`."""
        self.ignored = ignored
        """Buffers that count as untouched."""
        self.lengths: dict[str, str] = {}
        """For each buffer of loop lengths, the expression that its values stay below."""
        self.offsets: dict[str, str] = {}
        """For each buffer of sorted offsets, where they end unless a limit says otherwise."""
        self.trip_counts: set[str] = set()
        """Buffers of loop lengths that no dimension bounds."""
        self._deep = False
        self._limits: dict[str, str] = {}
        self._seen: dict[tuple[tuple[str, int], ...], Counts | None] = {}
        self._footprints: dict[object, Footprint] = {}
        """These outlast a change of limits, after which many launches are the same as before."""
        self.work = 0.0

    def limit_values(self, limits: Mapping[str, str]) -> None:
        """From now on, each of these buffers holds values below the named dimension, or number."""
        self._limits, self._seen = dict(limits), {}

    def renew_budget(self) -> None:
        self.work = 0.0

    @property
    def samples(self) -> list[tuple[Shape, Counts]]:
        return [(dict(shape), counts) for shape, counts in self._seen.items() if counts]

    def is_written(self, buffer: str) -> bool:
        return any(use.written for use in self.uses.get(buffer, ()))

    def launch(self, shape: Shape) -> Launch | None:
        try:
            launch = self.launch_at({name: shape[name] for name in self.dimensions})
        except InputError as error:
            self.failure = NoFitError(f"its launch is refused ({str(error).rstrip('.')})", kind="refused")
            return None
        geometry = launch.geometry
        if min(*geometry.grid, *geometry.block) < 1 or math.prod(geometry.block) > 1024:
            self.failure = NoFitError(f"its launch is refused ({geometry} at {format_shape(shape)})", kind="refused")
            return None
        ranges = {
            name: {"values": (0, evaluate(limit, shape)), "offsets": name in self.offsets}
            for name, limit in (self.lengths | self.offsets | self._limits).items()
        }
        buffers = (item.model_copy(update=ranges.get(item.name)) for item in launch.buffers)
        return launch.model_copy(update={"buffers": tuple(buffers)}) if ranges else launch

    def counts(self, shape: Shape) -> Counts | None:
        """None at a shape where the kernel cannot run, or does nothing."""
        key = tuple(shape.items())
        if key not in self._seen:
            launch = self.launch(shape)
            self._seen[key] = self._trace(launch, shape) if launch else None
        return self._seen[key]

    def counts_in_depth(self, shape: Shape) -> Counts | None:
        """For a footprint that seems to stop growing. If only idle blocks were traced, all later traces go deep too."""
        shallow, launch = self.counts(shape), self.launch(shape)
        if shallow and launch and not self._deep:
            self._deep = True
            self._seen[tuple(shape.items())] = self._trace(launch, shape) or shallow
            self._deep = self.counts(shape) != shallow
        return self.counts(shape)

    def faults(self, shape: Shape) -> bool:
        """Whether the kernel goes wrong there however large its buffers are."""
        return self.overruns(shape, dict.fromkeys(self.buffers, UNBOUNDED))

    def overruns(self, shape: Shape, counts: Counts) -> bool:
        launch = self.launch(shape)
        if launch is None:
            return False
        counts = {each.name: 1 for each in launch.buffers} | counts | dict.fromkeys(self.ignored, UNBOUNDED)
        return misbehaviour(self.binary, with_counts(launch, counts)) is not None

    def _spread_out(self, launch: Launch, footprint: Footprint) -> list[Footprint]:
        """The first trace puts every item in the first segment, and so learns how many there are to share them."""
        offsets = (each for each in launch.buffers if each.offsets and each.name in footprint.buffers)
        counts = {each.name: footprint.buffers[each.name].high // each.element.size for each in offsets}
        return [trace_footprint(self.binary, _with_offset_counts(launch, counts))] if counts else []

    def _at_last_positions(self, launch: Launch, footprint: Footprint) -> list[Footprint]:
        """Integers that are only compared, such as a window's centre, may select the end of any dimension."""
        uses = [(each, use) for each in launch.buffers if (use := footprint.buffers.get(each.name))]
        free = [(each, use) for each, use in uses if not (each.values or each.element.is_float or use.written)]
        compared = {each.name for each, use in free if each.element.size > 1 and not (use.indexes or use.bounds_loop)}
        if not compared or not any(use.follows_data for _, use in uses) or any(use.bounds_loop for _, use in uses):
            return []
        traces = []
        for size in sorted(set(launch.shape.values())):
            last = {"values": (size - 1, size)}
            buffers = tuple(each.model_copy(update=last) if each.name in compared else each for each in launch.buffers)
            traces.append(trace_footprint(self.binary, launch.model_copy(update={"buffers": buffers})))
        return [each for each in traces if each.complete and not each.fault]

    def _at_least_indices(self, launch: Launch, footprint: Footprint) -> list[Footprint]:
        """A trace takes each index at its largest, but in `x[(n + i - 1) % n]` the least one reaches farthest."""
        uses = ((each, footprint.buffers.get(each.name)) for each in launch.buffers if each.name in self._limits)
        indices = {each.name for each, use in uses if use and use.indexes and not (use.bounds_loop or each.offsets)}
        if not indices:
            return []
        least = (
            each.model_copy(update={"values": (0, 1)}) if each.name in indices else each for each in launch.buffers
        )
        traced = self._footprint(launch.model_copy(update={"buffers": tuple(least)}))
        return [traced] if traced.complete and not traced.fault else []

    def _footprint(self, launch: Launch) -> Footprint:
        key = (launch.buffers, launch.arguments, launch.geometry, self._deep)
        if key not in self._footprints:
            self._footprints[key] = trace_footprint(
                self.binary, _with_offset_counts(launch, {}), self.ignored, self._deep
            )
            self.work += self._footprints[key].work + _WORK_PER_TRACE
        return self._footprints[key]

    def _trace(self, launch: Launch, shape: Shape) -> Counts | None:
        if self.work > _WORK:
            raise NoFitError(TOO_LONG, kind="too long")
        footprint = self._footprint(launch)
        self.unreached.update(footprint.unreached)
        self.keys |= footprint.keys
        self.buffers = self.buffers or {buffer.name: buffer for buffer in launch.buffers}
        for name, use in footprint.buffers.items():
            self.uses.setdefault(name, []).append(use)
        if footprint.reason and not footprint.fault:
            self.unfinished.add(tuple(shape.values()))
        if footprint.fault or footprint.reason or not footprint.buffers:
            self.failure = _failure_of(footprint, shape)
            return None
        highs: dict[str, int] = {}
        others = [*footprints_at_other_thresholds(self.binary, launch), *self._spread_out(launch, footprint)]
        others += self._at_last_positions(launch, footprint)
        if not self.dimensions and is_sampled(launch.geometry):  # No fit over shapes would show a missed block.
            others.append(last_busy_footprint(self.binary, _with_offset_counts(launch, {})))
        self.work += sum(each.work for each in others)
        for each in (footprint, *others, *self._at_least_indices(launch, footprint)):
            highs |= {name: max(use.high, highs.get(name, 0)) for name, use in each.buffers.items()}
        highs |= dict.fromkeys(self.ignored, 0)
        return {buffer.name: -(-highs.get(buffer.name, 0) // buffer.element.size) for buffer in launch.buffers}
