"""What the gate and the runner say to each other."""

from collections.abc import Iterable
from typing import Literal

from kopt_daemon.core.base import Frozen
from kopt_daemon.core.device import DeviceFacts
from kopt_daemon.core.element import Element
from kopt_daemon.core.launch import Allocation, Launch
from kopt_daemon.core.plan import Tolerance
from kopt_daemon.core.shape import format_shape
from kopt_daemon.devices.buffer_contents import Contents, Overlay, OverlayPattern, Required, overlay, piece_of
from kopt_daemon.devices.values import decode

_SHOWN = 4


class Case(Frozen):
    """One launch with fully determined inputs."""

    launch: Launch
    contents: Contents
    seed: int
    as_captured: bool = False
    """Buffers hold the program's own contents where those are known, unless they are poisoned."""
    overrides: dict[str, Contents] = {}
    """Buffers that hold another kind of contents than the rest."""
    planted: dict[str, tuple[int, ...]] = {}
    """Bit patterns, in a buffer's own element type, that replace about half of its contents unless those are poison."""
    overlays: dict[str, Overlay] = {}
    required: Required = Required.ALL
    in_place: tuple[str, str] | None = None
    """An input, and the output whose pointer the launch aims at it."""
    note: str = ""
    """What else is unusual about the inputs."""
    keeps_seed: bool = False
    """The overlays hold for this seed alone."""
    is_stand_in: bool = False
    """For a launch that no plan verifies."""
    keeps_geometry: bool = False
    """A candidate gets the launch's geometry too, since its own launcher does not know this launch."""
    stands_for: str = ""
    """The `OtherLaunch` whose block and arguments it has, as far as they are known."""
    unusual: bool = False
    """It was chosen for how the original responds to it, so a reference function is not written for it."""
    outputs: frozenset[str] = frozenset()
    scalars: dict[str, float] = {}
    guard: Literal["end", "start", "exact end"] = "end"
    """Which edge of each buffer lies against an unmapped page. `exact end` gives up alignment to touch it."""
    misaligned: frozenset[str] = frozenset()
    timed: bool = False
    with_truth: bool = True

    def changed(self, **fields: object) -> "Case":
        assert fields.keys() <= Case.model_fields.keys()
        return self.model_copy(update=fields)

    def with_contents(self, buffers: Iterable[str], contents: Contents) -> "Case":
        return self.changed(overrides=self.overrides | dict.fromkeys(buffers, contents))

    def with_overlay(
        self, buffers: Iterable[Allocation], pattern: OverlayPattern, value: float, **fields: object
    ) -> "Case":
        return self.changed(overlays={each.name: overlay(pattern, each.element, value, **fields) for each in buffers})

    @property
    def reads_files(self) -> bool:
        return any(piece_of(each, self.as_captured) for each in self.launch.buffers)

    def contents_of(self, buffer: str) -> Contents:
        return self.overrides.get(buffer, self.contents)

    def __str__(self) -> str:
        parts = [f"{'captured' if self.as_captured else self.contents} inputs"]
        parts += [f"{name} {kind}" for name, kind in self.overrides.items() if kind is not Contents.POISON]
        parts += [self._planted_in(each) for each in self.launch.buffers if self.planted.get(each.name)]
        covered = (each for each in self.launch.buffers if each.name in self.overlays)
        parts += [f"{each.name} {self.overlays[each.name].describe(each.element)}" for each in covered]
        parts += [f"{self.in_place[1]} the same buffer as {self.in_place[0]}"] if self.in_place else []
        parts += [self.note] if self.note else []
        parts += [f"{name}={value:.9g}" for name, value in self.scalars.items()]
        if self.misaligned:
            parts.append(f"{' and '.join(sorted(self.misaligned))} starting one element off alignment")
        elif self.guard == "exact end":
            parts.append("pointers aligned to their element only")
        return f"{format_shape(self.launch.shape)} ({', '.join(parts)})"

    def _planted_in(self, buffer: Allocation) -> str:
        element, patterns = buffer.element, self.planted[buffer.name]
        values = [decode(element, bits.to_bytes(element.size, "little")) for bits in patterns[:_SHOWN]]
        shown = " or ".join(f"{value:.9g}" if element.is_float else str(value) for value in values)
        more = f" or {len(patterns) - _SHOWN} other values" if len(patterns) > _SHOWN else ""
        return f"{buffer.name} often {shown}{more}"


class ReferenceFunction(Frozen):
    """A PyTorch function that is the truth."""

    path: str
    text: str
    function: str
    parameters: tuple[str, ...]
    """The names of the kernel's arguments."""


class Compaction(Frozen):
    """Buffers that are filled in the order in which threads reach an atomic counter."""

    counter: str
    buffers: tuple[str, ...]


class Oracle(Frozen):
    """What outputs are held to."""

    widened: frozenset[Element] = frozenset()
    """The types that the truth computes in double. Empty if there is no truth."""
    reference: ReferenceFunction | None = None
    tolerance: Tolerance | None = None
    has_sums: bool = False
    compactions: tuple[Compaction, ...] = ()


class RunnerInfo(Frozen):
    facts: DeviceFacts
    unconfined: tuple[str, ...] = ()


class Observation(Frozen):
    """What one run of the original did."""

    seconds: float
    written: frozenset[str]
    nonfinite: bool


class Comparison(Frozen):
    difference: str | None = None
    unstable: bool = False
    """The original disagrees with itself here, so the case proves nothing."""
    marginal: bool = False
    """The difference is so little over the allowance that it may be this seed's bad luck."""


def differs(result: object) -> bool:
    return isinstance(result, Comparison) and bool(result.difference)


class Samples(Frozen):
    microseconds: tuple[tuple[float, ...], ...]
    """One series for each kernel that was timed."""
    notes: tuple[str, ...] = ()
